// SPDX-License-Identifier: GPL-2.0
/*
 * MMSHIM_IOC_EVACUATE: bring chosen blocks into the reserve, moving their pages
 * to where the caller says.
 *
 * alloc_contig_range() would drop page cache, pick its own destinations, split
 * huge pages and hide the whole range's free memory from the allocator. This
 * isolates one pageblock at a time.
 */
#include <linux/memory_hotplug.h>
#include <linux/migrate.h>
#include <linux/mm_inline.h>
#include <linux/page-isolation.h>
#include <linux/sched/signal.h>
#include <linux/slab.h>
#include <linux/swap.h>

#include "../../internal.h"
#include "destination.h"

#define EVACUATE_FLAGS	(MMSHIM_EVACUATE_DROP_CLEAN | \
			 (IS_ENABLED(CONFIG_MMSHIM_GUESTS) ? MMSHIM_EVACUATE_TRADE : 0))

/* Retries, for pages that are briefly isolated or were split during migration. */
#define MAX_ROUNDS	5

/* Two evacuations would fill each other's ranges. */
static DEFINE_MUTEX(evacuation_lock);

bool mmshim_block_can_be_had(unsigned long frame, const struct mmshim_census *census)
{
	return census->free + census->movable == BLOCK_FRAMES &&
	       page_zone(pfn_to_page(frame)) ==
	       page_zone(pfn_to_page(frame + BLOCK_FRAMES - 1));
}

static bool range_is_movable(struct mmshim_evacuation *ev)
{
	DECLARE_BITMAP(held, GIGABYTE_BLOCKS);
	struct mmshim_census census;
	unsigned long frame;

	for (frame = ev->arg->start; frame < ev->arg->end; frame += BLOCK_FRAMES) {
		if (mmshim_pool_holds(ev->pool, frame))
			continue;

		/* Read this second, or a block just reclaimed from us would look like another's. */
		mmshim_pools_held(frame / GIGABYTE_FRAMES, held);
		mmshim_count_block(&census, frame);
		if (test_bit(mmshim_block_index(frame), held) ||
		    !mmshim_block_can_be_had(frame, &census))
			return false;
		cond_resched();
	}
	return true;
}

/*
 * Holding one more block takes that much from free memory, in the end, unless
 * page cache is dropped for it. A node full of page cache is always near its watermarks.
 */
bool mmshim_block_watermark_ok(struct page *page, u32 flags)
{
	struct zone *zone = page_zone(page);

	if (!(flags & MMSHIM_EVACUATE_DROP_CLEAN) &&
	    mmshim_node_short(zone->zone_pgdat, ZONE_MOVABLE, BLOCK_FRAMES))
		return false;

	return zone_watermark_ok(zone, 0, min_wmark_pages(zone) + BLOCK_FRAMES,
				 ZONE_MOVABLE, 0);
}

static enum mmshim_status add_to_reserve(struct mmshim_evacuation *ev, struct folio *block)
{
	return mmshim_pool_add(ev->pool, block, false) ? MMSHIM_DONE : MMSHIM_NO_MEMORY;
}

void mmshim_claim_free_blocks(struct mmshim_evacuation *ev)
{
	unsigned long frame;
	struct folio *block;
	struct page *page;

	for (frame = ev->arg->start;
	     frame < ev->arg->end && !fatal_signal_pending(current);
	     frame += BLOCK_FRAMES) {
		page = pfn_to_online_page(frame);
		if (mmshim_pool_fix(ev->pool, frame) || !page ||
		    !mmshim_block_watermark_ok(page, 0))
			continue;

		block = mmshim_alloc_at(page, HPAGE_PMD_ORDER, false);
		if (block)
			add_to_reserve(ev, block);
		cond_resched();
	}
}

/* Isolates what it can of the block's pages, unless one is plainly pinned. */
static enum mmshim_status isolate_block_folios(unsigned long frame, struct list_head *folios)
{
	unsigned long end = frame + BLOCK_FRAMES;
	bool pinned = false;
	struct folio *folio;

	for (; frame < end && !pinned; frame++) {
		folio = folio_get_nontail_page(pfn_to_page(frame));
		if (!folio)
			continue;

		if (!folio_test_hugetlb(folio) && !folio_test_slab(folio) &&
		    (folio_test_lru(folio) || __folio_test_movable(folio)) &&
		    isolate_folio_to_list(folio, folios)) {
			pinned = folio_maybe_dma_pinned(folio);
			frame += folio_nr_pages(folio) - 1;
		}
		folio_put(folio);
	}
	return pinned ? MMSHIM_PINNED : MMSHIM_DONE;
}

static unsigned int drop_clean(struct zone *zone, struct list_head *folios)
{
	struct folio *folio, *next;
	unsigned int dropped;
	LIST_HEAD(unmapped);

	list_for_each_entry_safe(folio, next, folios, lru)
		if (!folio_test_anon(folio) && !__folio_test_movable(folio) &&
		    !folio_mapped(folio))
			list_move(&folio->lru, &unmapped);

	dropped = reclaim_clean_pages_from_list(zone, &unmapped);
	list_splice(&unmapped, folios);
	return dropped;
}

/* A huge page must be alone on the list. What stays is left isolated. */
enum mmshim_status mmshim_migrate_away(struct mmshim_destinations *to,
				       struct list_head *folios)
{
	struct folio *folio = list_first_entry(folios, struct folio, lru);

	/* Migration splits a folio for which it gets no destination. */
	if (folio_test_pmd_mappable(folio) && folio_entire_mapcount(folio) &&
	    !mmshim_destinations_secure(to, HPAGE_PMD_ORDER))
		return MMSHIM_NO_MEMORY;

	/* The MIGRATE_SYNC modes wait uninterruptibly for locks or I/O. */
	if (migrate_pages(folios, mmshim_destination_get, mmshim_destination_put,
			  (unsigned long)to, MIGRATE_ASYNC,
			  MR_MMSHIM, NULL) == -ENOMEM &&
	    !mmshim_destinations_secure(to, 0))
		return MMSHIM_NO_MEMORY;

	return list_empty(folios) ? MMSHIM_DONE : mmshim_why_unmoved(folios);
}

/* Returns MMSHIM_DONE if every page that could be isolated has left. */
static enum mmshim_status empty_block(struct mmshim_destinations *to, unsigned long frame,
				      u32 *dropped)
{
	enum mmshim_status status;
	LIST_HEAD(folios);

	status = isolate_block_folios(frame, &folios);
	if (status == MMSHIM_DONE && dropped)
		*dropped += drop_clean(to->zone, &folios);
	if (status == MMSHIM_DONE && !list_empty(&folios))
		status = mmshim_migrate_away(to, &folios);

	putback_movable_pages(&folios);
	return status;
}

/* Allocates the block at @frame. With @dropped, clean page cache is not copied. */
enum mmshim_status mmshim_take_block(struct mmshim_destinations *to, unsigned long frame,
				     bool may_move, u32 *dropped, struct folio **taken)
{
	unsigned long end = frame + BLOCK_FRAMES;
	struct page *page = pfn_to_page(frame);
	int type = get_pageblock_migratetype(page);
	enum mmshim_status status = MMSHIM_DONE;
	struct folio *block = NULL;

	BUILD_BUG_ON(pageblock_order != HPAGE_PMD_ORDER);
	if (is_migrate_isolate(type) ||
	    start_isolate_page_range(frame, end, type, 0, GFP_KERNEL))
		return MMSHIM_BUSY;

	if (may_move)
		status = empty_block(to, frame, dropped);
	if (status == MMSHIM_DONE) {
		block = mmshim_alloc_at(page, HPAGE_PMD_ORDER, true);
		if (!block) {
			drain_all_pages(page_zone(page));
			block = mmshim_alloc_at(page, HPAGE_PMD_ORDER, true);
		}
		status = MMSHIM_BUSY;
	}

	/* The zone keeps count of its MIGRATE_HIGHATOMIC blocks. */
	if (block && migratetype_is_mergeable(type))
		type = MIGRATE_MOVABLE;
	undo_isolate_page_range(frame, end, type);
	*taken = block;
	return block ? MMSHIM_DONE : status;
}

static enum mmshim_status try_block(struct mmshim_evacuation *ev, unsigned long frame,
				    bool may_move)
{
	u32 *dropped = ev->arg->flags & MMSHIM_EVACUATE_DROP_CLEAN ? &ev->arg->dropped : NULL;
	struct folio *block;

	return mmshim_take_block(ev->to, frame, may_move, dropped, &block) ?:
	       add_to_reserve(ev, block);
}

/* Returns MMSHIM_DONE also for a block that is left to a later call. */
static enum mmshim_status claim_block(struct mmshim_evacuation *ev, unsigned long frame)
{
	bool may_move = ev->to->used < ev->arg->max_copied;
	enum mmshim_status status = MMSHIM_BUSY;
	struct mmshim_census census;
	int round;

	if (!pfn_to_online_page(frame))
		return may_move ? MMSHIM_UNMOVABLE : MMSHIM_DONE;

	for (round = 0; round < MAX_ROUNDS; round++) {
		mmshim_destinations_begin_block(ev->to, frame);
		mmshim_count_block(&census, frame);
		if (!may_move && census.free != BLOCK_FRAMES)
			return MMSHIM_DONE;
		if (!mmshim_block_can_be_had(frame, &census))
			status = MMSHIM_UNMOVABLE;
		else if (!mmshim_block_watermark_ok(pfn_to_page(frame),
						    may_move ? ev->arg->flags : 0))
			status = MMSHIM_NO_MEMORY;
		else
			status = try_block(ev, frame, may_move);

		if (status == MMSHIM_DONE || status == MMSHIM_NO_MEMORY ||
		    fatal_signal_pending(current))
			break;
		/* Give transient page references and locks time to be released. */
		if (round)
			schedule_timeout_killable(1);
	}
	return may_move || status == MMSHIM_NO_MEMORY ? status : MMSHIM_DONE;
}

static enum mmshim_status evacuate(struct mmshim_evacuation *ev)
{
	enum mmshim_status status = MMSHIM_DONE;
	unsigned long frame;

	if (ev->arg->max_copied && !range_is_movable(ev))
		return MMSHIM_UNMOVABLE;

	mmshim_claim_free_blocks(ev);
	if (IS_ENABLED(CONFIG_MMSHIM_GUESTS) && (ev->arg->flags & MMSHIM_EVACUATE_TRADE))
		mmshim_evacuate_trading(ev);
	for (frame = ev->arg->start;
	     frame < ev->arg->end && status == MMSHIM_DONE &&
	     !fatal_signal_pending(current);
	     frame += BLOCK_FRAMES) {
		if (!mmshim_pool_fix(ev->pool, frame))
			status = claim_block(ev, frame);
		cond_resched();
	}
	return status;
}

static void evacuate_quiesced(struct mmshim_evacuation *ev)
{
	bool copying = ev->arg->max_copied;

	get_online_mems();
	/* Pages in per-CPU batches can be neither moved nor taken. */
	if (copying)
		lru_cache_disable();
	drain_all_pages(NULL);

	ev->arg->status = evacuate(ev);

	if (copying)
		lru_cache_enable();
	put_online_mems();
}

int mmshim_evacuate(struct mmshim_client *client, void *data)
{
	struct mmshim_pool *pool = client->pool;
	struct mmshim_evacuate *arg = data;
	struct mmshim_evacuation ev = { .pool = pool, .arg = arg };

	if ((arg->flags & ~EVACUATE_FLAGS) || arg->reserved ||
	    !mmshim_range_valid(arg->start, arg->end))
		return -EINVAL;
	ev.to = mmshim_destinations_create(arg);
	if (IS_ERR(ev.to))
		return PTR_ERR(ev.to);

	arg->dropped = 0;
	arg->status = MMSHIM_BUSY;
	if (!mutex_lock_killable(&evacuation_lock)) {
		evacuate_quiesced(&ev);
		mutex_unlock(&evacuation_lock);
	}

	arg->copied = ev.to->used - ev.traded;
	arg->held = mmshim_pool_fixed(pool, arg->start, arg->end).held;
	mmshim_destinations_destroy(ev.to);
	return fatal_signal_pending(current) ? -EINTR : 0;
}

/* Why migration left these isolated folios behind. */
enum mmshim_status mmshim_why_unmoved(struct list_head *folios)
{
	struct folio *folio;

	list_for_each_entry(folio, folios, lru)
		if (!__folio_test_movable(folio) && !folio_test_locked(folio) &&
		    !folio_test_writeback(folio) &&
		    folio_ref_count(folio) > folio_expected_ref_count(folio) + 1)
			return MMSHIM_PINNED;
	return MMSHIM_BUSY;
}
