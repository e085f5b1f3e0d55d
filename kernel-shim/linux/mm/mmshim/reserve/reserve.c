// SPDX-License-Identifier: GPL-2.0
/*
 * MMSHIM_IOC_RESERVE: set the number of loose blocks on a node, and zero some.
 */
#include <linux/gfp.h>
#include <linux/sched/signal.h>

#include "pool.h"

#define MAX_STEP	GIGABYTE_BLOCKS

static void grow(struct mmshim_pool *pool, int nid, unsigned int blocks)
{
	struct folio *block, *next;
	LIST_HEAD(rejected);

	while (blocks-- && !fatal_signal_pending(current) &&
	       !mmshim_node_short(NODE_DATA(nid), ZONE_MOVABLE, BLOCK_FRAMES)) {
		block = __folio_alloc_node(GFP_TRANSHUGE_LIGHT | __GFP_THISNODE,
					   HPAGE_PMD_ORDER, nid);
		if (!block)
			break;

		/* CMA pages must stay migratable, and a block in the reserve is not. */
		if (is_migrate_cma_page(&block->page))
			list_add(&block->lru, &rejected);
		else if (!mmshim_pool_add(pool, block, true))
			break;
		cond_resched();
	}

	list_for_each_entry_safe(block, next, &rejected, lru) {
		list_del(&block->lru);
		folio_put(block);
	}
}

static void shrink(struct mmshim_pool *pool, int nid, unsigned int blocks)
{
	struct folio *block;

	while (blocks-- && !fatal_signal_pending(current)) {
		block = mmshim_pool_lend_loose(pool, nid, ZONE_MOVABLE, false) ?:
			mmshim_pool_lend_loose(pool, nid, ZONE_MOVABLE, true);
		if (!block)
			break;

		mmshim_pool_discard(pool, block);
		cond_resched();
	}
}

/* Nobody is about to read the block, so keep it out of the caches. */
void mmshim_zero_block(struct folio *block)
{
	unsigned long *line = folio_address(block);
	unsigned long *end = line + PMD_SIZE / sizeof(*line);

	for (; line < end; line += 8)
		asm volatile("movnti %1,   (%0)\n\t"
			     "movnti %1,  8(%0)\n\t"
			     "movnti %1, 16(%0)\n\t"
			     "movnti %1, 24(%0)\n\t"
			     "movnti %1, 32(%0)\n\t"
			     "movnti %1, 40(%0)\n\t"
			     "movnti %1, 48(%0)\n\t"
			     "movnti %1, 56(%0)"
			     : : "r" (line), "r" (0UL) : "memory");

	/* No lock orders non-temporal stores before the block is marked as zeroed. */
	wmb();
}

static void zero(struct mmshim_pool *pool, int nid, unsigned int blocks)
{
	struct folio *block;

	while (blocks-- && !fatal_signal_pending(current)) {
		block = mmshim_pool_lend_loose(pool, nid, ZONE_MOVABLE, false);
		if (!block)
			break;

		mmshim_zero_block(block);
		mmshim_pool_return(pool, block, true);
		cond_resched();
	}
}

static int mmshim_reserve(struct mmshim_client *client, void *data)
{
	struct mmshim_pool *pool = client->pool;
	struct mmshim_reserve *arg = data;
	struct mmshim_block_counts counts;
	int nid = arg->node;

	if (arg->flags || arg->reserved || arg->max_zeroed > MAX_STEP ||
	    nid < 0 || nid >= nr_node_ids || !node_state(nid, N_MEMORY))
		return -EINVAL;

	counts = mmshim_pool_loose(pool, nid);
	if (arg->blocks > counts.held)
		grow(pool, nid, umin(arg->blocks - counts.held, MAX_STEP));
	else
		shrink(pool, nid, counts.held - arg->blocks);
	zero(pool, nid, arg->max_zeroed);

	counts = mmshim_pool_loose(pool, nid);
	arg->held = counts.held;
	arg->zeroed = counts.zeroed;
	return fatal_signal_pending(current) ? -EINTR : 0;
}

static int open_reserve(struct mmshim_client *client)
{
	client->pool = mmshim_pool_create();
	return client->pool ? 0 : -ENOMEM;
}

static void release_reserve(struct mmshim_client *client)
{
	if (client->pool)
		mmshim_pool_put(client->pool);
}

static const struct mmshim_ioctl ioctls[] = {
	MMSHIM_IOCTL(RESERVE, struct mmshim_reserve, mmshim_reserve),
	{}
};

static struct mmshim_layer layer = {
	.capabilities = MMSHIM_CAP_LOOSE_BLOCKS,
	.ioctls = ioctls,
	.open = open_reserve,
	.release = release_reserve,
};

static int __init mmshim_reserve_init(void)
{
	mmshim_register(&layer);
	return 0;
}
subsys_initcall(mmshim_reserve_init);
