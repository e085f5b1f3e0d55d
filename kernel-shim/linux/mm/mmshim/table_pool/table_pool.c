// SPDX-License-Identifier: GPL-2.0
/*
 * A pool of blocks from which chosen processes get their page tables, so that
 * a hypervisor can back the tables with huge pages, or put a replica on a node
 * that we cannot see.
 *
 * A block is split into base pages. Tables are freed as ordinary pages, by way
 * of mmu_gather, so the page allocator hands back any page of a listed block.
 * A block leaves the pool at once: its tables are ordinary pages from then on.
 */
#include <linux/cpuset.h>
#include <linux/jump_label.h>
#include <linux/memory_hotplug.h>
#include <linux/mempolicy.h>
#include <linux/mmshim/table_pool.h>
#include <linux/page-isolation.h>
#include <linux/sched/signal.h>
#include <linux/slab.h>
#include <linux/xarray.h>

#include "../../internal.h"
#include "../tables/table.h"

#define MAX_STEP	64

/* May compact, but an ordinary table is better than a long wait or an OOM kill. */
#define GFP_BLOCK	(GFP_KERNEL | __GFP_THISNODE | __GFP_NORETRY | __GFP_NOWARN)

struct table_block {
	struct list_head link;		/* while it has a free page */
	struct page *first;
	unsigned int subpool;
	unsigned int nr_free;
	DECLARE_BITMAP(free, BLOCK_FRAMES);
};

struct subpool {
	struct list_head open;		/* blocks with a free page */
	unsigned int nr_blocks;
};

DEFINE_STATIC_KEY_FALSE(mmshim_pools_tables);

/* Indexed by block number. The xa_lock covers the blocks and the subpools too. */
static DEFINE_XARRAY_FLAGS(blocks, XA_FLAGS_LOCK_IRQ);

/* Covers the owner, and is held to resize. Isolation removes blocks without it. */
static DEFINE_MUTEX(resize_lock);
static struct mmshim_client *owner;
static struct subpool subpools[MMSHIM_GROUP_SUBPOOL(MMSHIM_MAX_GROUPS)];

static unsigned long number_of(struct page *page)
{
	return page_to_pfn(page) / BLOCK_FRAMES;
}

bool mmshim_table_pooled(struct page *page)
{
	return xa_load(&blocks, number_of(page));
}

/* @page is as free_pages_prepare() leaves it. Returns whether the pool took it. */
bool __mmshim_recapture_table(struct page *page)
{
	struct table_block *block;
	unsigned long flags;

	if (!mmshim_table_pooled(page))
		return false;

	xa_lock_irqsave(&blocks, flags);
	block = xa_load(&blocks, number_of(page));
	if (block) {
		__set_bit(page_to_pfn(page) % BLOCK_FRAMES, block->free);
		if (!block->nr_free++)
			list_add_tail(&block->link, &subpools[block->subpool].open);
	}
	xa_unlock_irqrestore(&blocks, flags);
	return block;
}

static struct page *prep_pool_page_noprof(struct page *page, gfp_t gfp)
{
	/* The page was hwpoisoned while it was free. */
	if (PageHWPoison(page))
		return NULL;

	post_alloc_hook(page, 0, gfp);
	set_page_refcounted(page);
	return page;
}

/* Marks an aligned run of @nr pages as used, and returns the first, or NULL. */
static struct page *take_run(struct table_block *block, unsigned int nr)
{
	unsigned int index;

	for_each_set_bit(index, block->free, BLOCK_FRAMES) {
		if (!IS_ALIGNED(index, nr) ||
		    find_next_zero_bit(block->free, index + nr, index) < index + nr)
			continue;

		bitmap_clear(block->free, index, nr);
		block->nr_free -= nr;
		if (!block->nr_free)
			list_del_init(&block->link);
		return block->first + index;
	}
	return NULL;
}

/* Returns zeroed base pages that are charged to nobody, or NULL. It never sleeps. */
struct page *mmshim_take_pooled_pages(unsigned int subpool, unsigned int order)
{
	unsigned long flags, prepared = 0;
	struct table_block *block;
	struct page *page = NULL;
	unsigned int i, nr = BIT(order);

	xa_lock_irqsave(&blocks, flags);
	list_for_each_entry(block, &subpools[subpool].open, link) {
		/* A table that appears now would hold up offlining until it is freed. */
		if (is_migrate_isolate_page(block->first))
			continue;
		page = take_run(block, nr);
		if (page)
			break;
	}
	xa_unlock_irqrestore(&blocks, flags);
	if (!page)
		return NULL;

	for (i = 0; i < nr; i++)
		if (alloc_hooks(prep_pool_page_noprof(page + i, GFP_NOWAIT | __GFP_ZERO)))
			prepared |= BIT(i);
	if (hweight_long(prepared) == nr)
		return page;

	for_each_set_bit(i, &prepared, nr)
		__free_page(page + i);
	return NULL;
}

/* A table for a fault, or NULL to leave it to the page allocator. */
struct page *__mmshim_pooled_table(unsigned int level)
{
	struct page *page;
	int nid = numa_mem_id();

#ifdef CONFIG_NUMA
	nid = mempolicy_slab_node();
#endif
	if (nid == NUMA_NO_NODE || !node_isset(nid, cpuset_current_mems_allowed))
		return NULL;

	page = mmshim_take_pooled_pages(nid, 0);
	return page && mmshim_make_table(page, level, GFP_TABLE) == MMSHIM_DONE ? page : NULL;
}

static bool add_block(unsigned int subpool, int nid)
{
	struct table_block *block = kzalloc(sizeof(*block), GFP_KERNEL);
	struct page *first = NULL;
	bool added = false;
	unsigned int i;

	/* Offlining would isolate a block that is still being zeroed, and never vacate it. */
	get_online_mems();
	/* Zeroing makes the hypervisor back all of it. */
	if (block)
		first = __alloc_pages_node(nid, GFP_BLOCK | __GFP_ZERO, HPAGE_PMD_ORDER);
	if (first) {
		split_page(first, HPAGE_PMD_ORDER);
		INIT_LIST_HEAD(&block->link);
		block->first = first;
		block->subpool = subpool;
		xa_lock_irq(&blocks);
		added = !__xa_insert(&blocks, number_of(first), block, GFP_KERNEL);
		subpools[subpool].nr_blocks += added;
		xa_unlock_irq(&blocks);
		for (i = 0; i < BLOCK_FRAMES; i++)
			__free_page(first + i);
	}
	put_online_mems();
	if (!added)
		kfree(block);
	return added;
}

/* Returns its number, or ULONG_MAX if the subpool has none. */
static unsigned long emptiest_block(unsigned int subpool)
{
	unsigned long number, best = ULONG_MAX;
	struct table_block *block;
	unsigned int most = 0;

	xa_lock_irq(&blocks);
	xa_for_each(&blocks, number, block) {
		if (block->subpool == subpool && (best == ULONG_MAX || block->nr_free > most)) {
			best = number;
			most = block->nr_free;
		}
	}
	xa_unlock_irq(&blocks);
	return best;
}

static void remove_block(unsigned long number)
{
	struct table_block *block;
	struct page *page;
	unsigned int i;

	xa_lock_irq(&blocks);
	block = __xa_erase(&blocks, number);
	if (block) {
		list_del(&block->link);
		subpools[block->subpool].nr_blocks--;
	}
	xa_unlock_irq(&blocks);
	if (!block)
		return;

	for_each_set_bit(i, block->free, BLOCK_FRAMES) {
		page = alloc_hooks(prep_pool_page_noprof(block->first + i, GFP_KERNEL));
		if (page)
			__free_page(page);
	}
	kfree(block);
}

/* Removes the blocks of a range of whole pageblocks that is being isolated. */
void mmshim_vacate_table_pool(unsigned long start_pfn, unsigned long end_pfn)
{
	struct table_block *block;
	unsigned long number;

	xa_for_each_range(&blocks, number, block, start_pfn / BLOCK_FRAMES,
			  (end_pfn - 1) / BLOCK_FRAMES) {
		remove_block(number);
		cond_resched();
	}
}

/* Only while there is a block does freeing a page cost anything more. */
static void set_owner(struct mmshim_client *client)
{
	owner = client;
	if (client)
		static_branch_enable(&mmshim_pools_tables);
	else
		static_branch_disable(&mmshim_pools_tables);
}

static int resize_pool(struct mmshim_client *client, void *data)
{
	struct mmshim_resize *arg = data;
	bool group = arg->flags & MMSHIM_POOL_GROUPS;
	unsigned int index, step, nr;
	struct subpool *subpool;

	if ((arg->flags & ~MMSHIM_POOL_GROUPS) || arg->node < 0 ||
	    arg->node >= (group ? MMSHIM_MAX_GROUPS : nr_node_ids) ||
	    (!group && !node_state(arg->node, N_MEMORY)))
		return -EINVAL;

	guard(mutex)(&resize_lock);
	if (owner && owner != client)
		return -EBUSY;
	set_owner(client);

	index = group ? MMSHIM_GROUP_SUBPOOL(arg->node) : arg->node;
	subpool = &subpools[index];
	for (step = 0; step < MAX_STEP && !fatal_signal_pending(current); step++) {
		nr = READ_ONCE(subpool->nr_blocks);
		if (nr > arg->blocks)
			remove_block(emptiest_block(index));
		else if (nr == arg->blocks || !add_block(index, group ? numa_mem_id() : arg->node))
			break;
		cond_resched();
	}

	arg->blocks = READ_ONCE(subpool->nr_blocks);
	if (xa_empty(&blocks))
		set_owner(NULL);
	return fatal_signal_pending(current) ? -EINTR : 0;
}

static void release_pool(struct mmshim_client *client)
{
	guard(mutex)(&resize_lock);
	if (owner != client)
		return;

	mmshim_vacate_table_pool(0, ULONG_MAX);
	set_owner(NULL);
}

static bool describe_next(struct mmshim_pooled *item, unsigned long *number, bool groups)
{
	struct table_block *block;

	guard(spinlock_irq)(&blocks.xa_lock);
	xa_for_each_start(&blocks, *number, block, *number) {
		bool of_group = block->subpool >= MMSHIM_GROUP_SUBPOOL(0);

		if (of_group != groups)
			continue;

		*item = (struct mmshim_pooled) {
			.frame = page_to_pfn(block->first),
			.node = block->subpool - (groups ? MMSHIM_GROUP_SUBPOOL(0) : 0),
			.free = block->nr_free,
		};
		return true;
	}
	return false;
}

static int list_pool(struct mmshim_client *client, void *data)
{
	struct mmshim_frames *arg = data;
	unsigned long number = arg->first;
	struct mmshim_array array;
	struct mmshim_pooled item;
	int err;

	if (arg->flags & ~MMSHIM_POOL_GROUPS)
		return -EINVAL;
	err = mmshim_array_init(&array, arg->items, arg->nr_items, arg->item_size,
				sizeof(item));
	arg->nr_done = 0;

	for (; !err && arg->nr_done < arg->nr_items && describe_next(&item, &number, arg->flags);
	     number++)
		err = mmshim_array_put(&array, arg->nr_done++, &item);
	return err;
}

static const struct mmshim_ioctl ioctls[] = {
	MMSHIM_IOCTL(RESIZE_POOL, struct mmshim_resize, resize_pool),
	MMSHIM_IOCTL(LIST_POOL, struct mmshim_frames, list_pool),
	{}
};

static struct mmshim_layer layer = {
	.capabilities = MMSHIM_CAP_TABLE_POOL,
	.ioctls = ioctls,
	.release = release_pool,
};

static int __init mmshim_table_pool_init(void)
{
	unsigned int i;

	for (i = 0; i < ARRAY_SIZE(subpools); i++)
		INIT_LIST_HEAD(&subpools[i].open);
	mmshim_register(&layer);
	return 0;
}
subsys_initcall(mmshim_table_pool_init);
