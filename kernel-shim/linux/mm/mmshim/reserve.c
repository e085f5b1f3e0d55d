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

int mmshim_reserve(struct mmshim_pool *pool, struct mmshim_reserve *arg)
{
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
