// SPDX-License-Identifier: GPL-2.0
/*
 * Finding frames for the pages that an evacuation moves.
 */
#include <linux/memory_hotplug.h>
#include <linux/sched/signal.h>
#include <linux/slab.h>
#include <linux/uaccess.h>

#include "../../internal.h"
#include "destination.h"

static int get_targets(struct mmshim_destinations *to, u64 address)
{
	unsigned int i;

	if (copy_from_user(to->targets, u64_to_user_ptr(address),
			   flex_array_size(to, targets, to->nr_targets)))
		return -EFAULT;

	for (i = 0; i < to->nr_targets; i++)
		if (to->targets[i] >= mmshim_nr_gigabytes())
			return -EINVAL;
	return 0;
}

struct mmshim_destinations *mmshim_destinations_create(const struct mmshim_evacuate *arg)
{
	struct mmshim_destinations *to;
	int i, err;

	if (arg->nr_targets > MMSHIM_MAX_ITEMS)
		return ERR_PTR(-E2BIG);
	to = kvzalloc(struct_size(to, targets, arg->nr_targets), GFP_KERNEL);
	if (!to)
		return ERR_PTR(-ENOMEM);

	to->start = arg->start;
	to->end = arg->end;
	to->nr_targets = arg->nr_targets;
	for (i = 0; i < ARRAY_SIZE(to->spare); i++)
		INIT_LIST_HEAD(&to->spare[i]);

	err = to->nr_targets ? get_targets(to, arg->targets) : 0;
	if (err) {
		kvfree(to);
		return ERR_PTR(err);
	}
	return to;
}

static void free_lists(struct list_head *list, unsigned int nr_lists)
{
	struct folio *folio, *next;

	for (; nr_lists--; list++) {
		list_for_each_entry_safe(folio, next, list, lru) {
			list_del(&folio->lru);
			folio_put(folio);
		}
		cond_resched();
	}
}

void mmshim_destinations_destroy(struct mmshim_destinations *to)
{
	free_lists(to->spare, ARRAY_SIZE(to->spare));
	kvfree(to);
}

/* The block at @frame is about to be emptied. */
void mmshim_destinations_begin_block(struct mmshim_destinations *to,
				     unsigned long frame)
{
	struct zone *zone = page_zone(pfn_to_page(frame));

	if (zone == to->zone)
		return;

	to->zone = zone;
	free_lists(to->spare, ARRAY_SIZE(to->spare));
	memset(to->cursors, 0, sizeof(to->cursors));
}

/* As in alloc_migration_target(), only what is in ZONE_MOVABLE may go there. */
static gfp_t gfp_for(struct mmshim_destinations *to)
{
	gfp_t gfp = GFP_TRANSHUGE_LIGHT | __GFP_THISNODE;

	return zone_idx(to->zone) == ZONE_MOVABLE ? gfp : gfp & ~__GFP_HIGHMEM;
}

static bool is_evacuated(struct mmshim_destinations *to, unsigned long frame)
{
	return frame >= to->start && frame < to->end;
}

/* Whether the allocator would take from @zone, which keeps its lowmem reserve. */
bool mmshim_destinations_may_use(struct mmshim_destinations *to, struct zone *zone,
				 unsigned int order)
{
	unsigned long mark = to->for_eviction ? min_wmark_pages(zone) : low_wmark_pages(zone);
	enum zone_type highest = gfp_zone(gfp_for(to));

	return zone->zone_pgdat == to->zone->zone_pgdat &&
	       zone_idx(zone) <= highest &&
	       zone_watermark_ok(zone, 0, mark + BIT(order), highest, 0);
}

/*
 * Try to allocate at @frame. Sets @step to the order of the page there, which
 * is read without a lock and so only says how far to skip.
 */
static struct folio *try_frame(struct mmshim_destinations *to, unsigned long frame,
			       unsigned int order, bool break_blocks,
			       unsigned int *step)
{
	struct page *page = pfn_to_online_page(frame);
	struct folio *folio;

	*step = HPAGE_PMD_ORDER;
	if (!page || is_evacuated(to, frame) ||
	    page_pgdat(page) != to->zone->zone_pgdat)
		return NULL;

	if (!PageBuddy(page)) {
		*step = umin(compound_order(page), HPAGE_PMD_ORDER);
		return NULL;
	}

	*step = umin(buddy_order_unsafe(page), MAX_PAGE_ORDER);
	if (*step < order || (*step >= HPAGE_PMD_ORDER && !break_blocks) ||
	    !mmshim_destinations_may_use(to, page_zone(page), order))
		return NULL;
	/* As in compaction, leave the gaps in a partly used pageblock that is not movable. */
	if (*step < pageblock_order && get_pageblock_migratetype(page) != MIGRATE_MOVABLE)
		return NULL;

	folio = mmshim_alloc_at(page, order, false);
	if (folio)
		*step = order;
	return folio;
}

/*
 * Each target is swept twice: for gaps in used blocks, then for free blocks.
 * If the caller named none, every gigabyte is one.
 */
static struct folio *alloc_in_targets(struct mmshim_destinations *to,
				      unsigned int order)
{
	unsigned long nr_targets = to->nr_targets ?: mmshim_nr_gigabytes();
	struct mmshim_cursor *cursor = &to->cursors[order];
	struct folio *folio = NULL;
	unsigned long number;
	unsigned int step;

	while (!folio && cursor->target < nr_targets) {
		if (IS_ALIGNED(cursor->offset, BLOCK_FRAMES)) {
			if (fatal_signal_pending(current))
				break;
			cond_resched();
		}

		number = to->nr_targets ? to->targets[cursor->target] : cursor->target;
		folio = try_frame(to, number * GIGABYTE_FRAMES + cursor->offset, order,
				  cursor->break_blocks, &step);

		cursor->offset = ALIGN(cursor->offset + 1, BIT(max(step, order)));
		if (cursor->offset == GIGABYTE_FRAMES) {
			cursor->offset = 0;
			cursor->target += cursor->break_blocks;
			cursor->break_blocks = !cursor->break_blocks;
		}
	}
	return folio;
}

static struct folio *alloc_anywhere(struct mmshim_destinations *to,
				    unsigned int order)
{
	gfp_t gfp = gfp_for(to);
	struct folio *folio;
	LIST_HEAD(inside);

	if (!to->for_eviction && mmshim_node_short(to->zone->zone_pgdat, gfp_zone(gfp), BIT(order)))
		return NULL;

	folio = __folio_alloc_node(gfp, order, zone_to_nid(to->zone));
	/* An eviction's range is at most a block, so the allocator soon runs out of it. */
	while (to->for_eviction && folio && is_evacuated(to, folio_pfn(folio))) {
		list_add(&folio->lru, &inside);
		folio = __folio_alloc_node(gfp, order, zone_to_nid(to->zone));
	}
	free_lists(&inside, 1);
	if (!folio || !is_evacuated(to, folio_pfn(folio)))
		return folio;

	/* The allocator would return this folio again, and holding it hides it from reclaim. */
	folio_put(folio);
	return alloc_in_targets(to, order);
}

/* If this returns true, the next request for @order cannot fail. */
bool mmshim_destinations_secure(struct mmshim_destinations *to, unsigned int order)
{
	struct folio *folio;

	if (order >= ARRAY_SIZE(to->spare))
		return false;
	if (!list_empty(&to->spare[order]))
		return true;

	folio = to->nr_targets ? alloc_in_targets(to, order) : alloc_anywhere(to, order);
	if (folio)
		list_add(&folio->lru, &to->spare[order]);
	return folio;
}

struct folio *mmshim_destination_get(struct folio *source, unsigned long data)
{
	struct mmshim_destinations *to = (struct mmshim_destinations *)data;
	unsigned int order = folio_order(source);
	struct folio *folio;

	if (!mmshim_destinations_secure(to, order))
		return NULL;

	folio = list_first_entry(&to->spare[order], struct folio, lru);
	list_del(&folio->lru);
	to->used += folio_nr_pages(folio);
	return folio;
}

void mmshim_destination_put(struct folio *folio, unsigned long data)
{
	struct mmshim_destinations *to = (struct mmshim_destinations *)data;

	to->used -= folio_nr_pages(folio);
	list_add(&folio->lru, &to->spare[folio_order(folio)]);
}
