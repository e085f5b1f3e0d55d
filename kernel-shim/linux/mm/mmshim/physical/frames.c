// SPDX-License-Identifier: GPL-2.0
/*
 * MMSHIM_IOC_FRAMES: count the free, movable and unmovable frames of each
 * physical gigabyte.
 *
 * Reading the memmap on demand costs the allocator nothing. We hold no
 * reference and no zone lock, so any page may change as we look at it, and
 * the counts are hints.
 */
#include <linux/memory_hotplug.h>
#include <linux/sched/signal.h>
#include <linux/swap.h>

#include "../../internal.h"
#include "physical.h"

/*
 * Returns the counter that @page belongs in, judging much as
 * has_unmovable_pages() does, and the order of the buddy or compound page it is in.
 */
static unsigned int *classify(struct mmshim_census *counts, struct page *page,
			      unsigned int *order)
{
	struct page *head = compound_head(page);

	if (PageBuddy(page)) {
		*order = buddy_order_unsafe(page);
		if (*order > MAX_PAGE_ORDER)
			*order = 0;
		return &counts->free;
	}

	*order = compound_order(head);
	if (*order > PUD_ORDER)
		*order = 0;

	/* Evacuation leaves hugetlb's pool alone. */
	if (PageReserved(page) || PageHWPoison(page) || PageHuge(head))
		return &counts->unmovable;

	/* On a per-CPU free list, most likely. */
	if (!page_ref_count(head))
		return &counts->free;

	/* A slab's list pointer overlays ->mapping, and can look movable. */
	if (PageSlab(head))
		return &counts->unmovable;

	if (PageLRU(head) || __folio_test_movable(page_folio(page)) ||
	    page_zonenum(page) == ZONE_MOVABLE)
		return &counts->movable;

	/* Reclaim or migration has isolated the folio, or it is being read in. */
	if (READ_ONCE(head->mapping) &&
	    (folio_test_swapbacked(page_folio(page)) || PageUptodate(head) || PageLocked(head)))
		return &counts->movable;
	return &counts->unmovable;
}

bool mmshim_frame_unmovable(struct page *page)
{
	struct mmshim_census counts;
	unsigned int order;

	return classify(&counts, page, &order) == &counts.unmovable;
}

/* Each mapping has a reference, and those are safer to read than mapcounts. */
static bool is_clean_cache(struct folio *folio, unsigned int order)
{
	return folio_test_lru(folio) && !folio_test_anon(folio) &&
	       !folio_test_swapbacked(folio) && !folio_test_unevictable(folio) &&
	       !folio_test_dirty(folio) && !folio_test_writeback(folio) &&
	       folio_ref_count(folio) <= BIT(order) + folio_test_private(folio);
}

/* Is the block at @frame the upper half of a free MAX_PAGE_ORDER page? */
static bool in_free_run(unsigned long frame)
{
	struct page *first = pfn_to_page(ALIGN_DOWN(frame, MAX_ORDER_NR_PAGES));

	return PageBuddy(first) && buddy_order_unsafe(first) == MAX_PAGE_ORDER;
}

/*
 * The caller holds get_online_mems(). A block in a reserve counts like any kernel
 * allocation: as unmovable, except in ZONE_MOVABLE.
 */
void mmshim_count_block(struct mmshim_census *census, unsigned long frame)
{
	struct page *page = pfn_to_online_page(frame);
	unsigned int done, order, pages, *counter;

	/* Memory hotplug works in units of at least a block. */
	*census = (struct mmshim_census) { .node = NUMA_NO_NODE };
	if (!page)
		return;
	census->node = page_to_nid(page);

	if (is_migrate_cma_page(page) ||
	    (IS_ENABLED(CONFIG_MMSHIM_TABLE_POOL) && mmshim_table_pooled(page))) {
		census->unmovable = BLOCK_FRAMES;
		return;
	}
	if (in_free_run(frame)) {
		census->free = BLOCK_FRAMES;
		return;
	}

	for (done = 0; done < BLOCK_FRAMES; done += pages, page += pages) {
		counter = classify(census, page, &order);
		pages = ALIGN(done + 1, BIT(umin(order, HPAGE_PMD_ORDER))) - done;
		*counter += pages;
		if (counter != &census->movable)
			continue;

		census->huge = pages == BLOCK_FRAMES;
		if (is_clean_cache(page_folio(page), order))
			census->clean += pages;
	}
}

static void count_gigabyte(struct mmshim_gigabyte *counts, unsigned long index)
{
	DECLARE_BITMAP(held, GIGABYTE_BLOCKS);
	struct mmshim_census census;
	int i;

	*counts = (struct mmshim_gigabyte) { .node = NUMA_NO_NODE };
	if (IS_ENABLED(CONFIG_MMSHIM_GIGANTIC) && mmshim_gigabyte_mapped(index))
		counts->flags |= MMSHIM_GIGABYTE_MAPPED;
	mmshim_pools_held(index, held);

	get_online_mems();
	for (i = 0; i < GIGABYTE_BLOCKS; i++) {
		cond_resched();
		mmshim_count_block(&census, index * GIGABYTE_FRAMES + i * BLOCK_FRAMES);
		if (counts->node == NUMA_NO_NODE)
			counts->node = census.node;

		if (test_bit(i, held)) {
			counts->held += BLOCK_FRAMES;
			continue;
		}
		if (census.free + census.movable != BLOCK_FRAMES)
			counts->spoilt[i / 64] |= BIT_ULL(i % 64);
		counts->free += census.free;
		counts->movable += census.movable;
		counts->unmovable += census.unmovable;
		counts->clean += census.clean;
		counts->free_blocks += census.free == BLOCK_FRAMES;
		counts->huge_blocks += census.huge;
	}
	put_online_mems();
}

int mmshim_frames(struct mmshim_client *client, void *data)
{
	struct mmshim_frames *arg = data;
	unsigned long index, nr_gigabytes = mmshim_nr_gigabytes();
	struct mmshim_gigabyte counts;
	struct mmshim_array array;
	int err;

	if (arg->flags || arg->first >= nr_gigabytes)
		return -EINVAL;
	err = mmshim_array_init(&array, arg->items, arg->nr_items,
				arg->item_size, offsetof(struct mmshim_gigabyte, held));
	if (err)
		return err;
	array.kernel_size = umin(arg->item_size, sizeof(counts));
	arg->nr_done = 0;

	/* Pages on their way to an LRU list would look unmovable. */
	lru_add_drain_all();

	for (index = arg->first;
	     index < nr_gigabytes && arg->nr_done < arg->nr_items; index++) {
		if (fatal_signal_pending(current))
			return -EINTR;

		count_gigabyte(&counts, index);
		err = mmshim_array_put(&array, arg->nr_done++, &counts);
		if (err)
			return err;
	}
	return 0;
}
