// SPDX-License-Identifier: GPL-2.0
/*
 * Migrating occupants out of the way, to free memory on their node.
 *
 * The page that takes their place leaves its own frames free, so unlike an
 * evacuation this may go on until memory is down to its min watermark.
 */
#include <linux/migrate.h>
#include <linux/sched/signal.h>
#include <linux/swap.h>

#include "../../internal.h"
#include "move.h"

#define MAX_GIGABYTES_SEARCHED	16

/*
 * May @nr_pages from @source_pfn, or new ones if that is 0, go to @frame? A low zone
 * keeps its lowmem reserve, as it does against an allocation that could go higher.
 */
bool mmshim_zone_has_room(unsigned long frame, unsigned long source_pfn, unsigned int nr_pages)
{
	struct page *page = pfn_to_online_page(frame);
	struct zone *zone = page ? page_zone(page) : NULL;

	if (!zone || !zone->lowmem_reserve[ZONE_MOVABLE] ||
	    (source_pfn && page_zone(pfn_to_page(source_pfn)) == zone))
		return true;
	return zone_watermark_ok(zone, 0, min_wmark_pages(zone) + nr_pages, ZONE_MOVABLE, 0);
}

static struct mmshim_destinations *destinations_outside(unsigned long start,
							unsigned long end)
{
	const struct mmshim_evacuate range = { .start = start, .end = end };
	struct mmshim_destinations *to = mmshim_destinations_create(&range);

	if (IS_ERR(to))
		return NULL;
	to->for_eviction = true;
	mmshim_destinations_begin_block(to, start);
	return to;
}

static enum mmshim_status take_block(struct mmshim_destinations *to, struct folio **block)
{
	enum mmshim_status status = MMSHIM_BUSY;
	struct mmshim_census census;
	int round;

	for (round = 0; round < MMSHIM_MOVE_ROUNDS && status == MMSHIM_BUSY; round++) {
		if (round == 2)
			lru_add_drain_all();
		else
			lru_add_drain();
		/* From a per-CPU list, the block's own pages would be allocated as targets. */
		drain_all_pages(to->zone);

		mmshim_count_block(&census, to->start);
		if (!mmshim_block_can_be_had(to->start, &census))
			return MMSHIM_UNMOVABLE;
		status = mmshim_take_block(to, to->start, true, NULL, block);
	}
	return status;
}

/* Of the gigabyte around @near, the block that is cheapest to empty; or 0. */
static unsigned long find_emptiest_block(struct mmshim_destinations *to,
					 unsigned long near)
{
	unsigned long frame = ALIGN_DOWN(near, GIGABYTE_FRAMES), best = 0;
	unsigned int i, least_used = BLOCK_FRAMES + 1;
	struct mmshim_census census;

	for (i = 0; i < GIGABYTE_BLOCKS; i++, frame += BLOCK_FRAMES) {
		cond_resched();
		mmshim_count_block(&census, frame);
		if (frame == to->start || census.huge || census.movable >= least_used ||
		    census.node != zone_to_nid(to->zone) ||
		    !mmshim_block_can_be_had(frame, &census) ||
		    !mmshim_destinations_may_use(to, page_zone(pfn_to_page(frame)),
						 HPAGE_PMD_ORDER))
			continue;

		best = frame;
		least_used = census.movable;
	}
	return best;
}

/* Looks near the source, near the target, then in the node's gigabytes that follow. */
static unsigned long find_block_to_empty(struct mmshim_destinations *to, unsigned long source)
{
	pg_data_t *node = to->zone->zone_pgdat;
	unsigned long frame = find_emptiest_block(to, source);
	unsigned long near = ALIGN_DOWN(to->start, GIGABYTE_FRAMES), first = near;
	int searched;

	for (searched = 0; !frame && searched < MAX_GIGABYTES_SEARCHED; searched++) {
		frame = find_emptiest_block(to, near);
		near += GIGABYTE_FRAMES;
		if (near >= pgdat_end_pfn(node))
			near = ALIGN_DOWN(node->node_start_pfn, GIGABYTE_FRAMES);
		if (near == first)
			break;
	}
	return frame;
}

/*
 * On a nearly full node, no block is free for the huge page at @to->start.
 * Compaction that may not reclaim gives up too soon there, so empty one.
 */
static void make_room_for_huge_page(struct mmshim_eviction *eviction,
				    struct mmshim_destinations *to)
{
	struct mmshim_destinations *scattered;
	struct folio *block = NULL;
	unsigned long frame;

	if (mmshim_destinations_secure(to, HPAGE_PMD_ORDER))
		return;

	frame = find_block_to_empty(to, eviction->source_pfn);
	scattered = frame ? destinations_outside(frame, frame + BLOCK_FRAMES) : NULL;
	if (!scattered)
		return;

	if (take_block(scattered, &block) == MMSHIM_DONE)
		list_add(&block->lru, &to->spare[HPAGE_PMD_ORDER]);
	eviction->evicted += scattered->used;
	mmshim_destinations_destroy(scattered);
}

/* Isolates @folio for mmshim_evict_finish(). The caller keeps its reference. */
enum mmshim_status mmshim_evict_folio(struct mmshim_eviction *eviction,
				      struct folio *folio)
{
	return isolate_folio_to_list(folio, &eviction->folios) ? MMSHIM_DONE : MMSHIM_BUSY;
}

/* Returns MMSHIM_DONE if all the isolated occupants have gone. */
enum mmshim_status mmshim_evict_finish(struct mmshim_eviction *eviction)
{
	enum mmshim_status status = MMSHIM_NO_MEMORY;
	struct mmshim_destinations *to;
	struct folio *first;

	first = list_first_entry_or_null(&eviction->folios, struct folio, lru);
	if (!first)
		return MMSHIM_DONE;

	to = destinations_outside(eviction->start, eviction->end);
	if (to) {
		if (folio_order(first) == HPAGE_PMD_ORDER) {
			to->start = folio_pfn(first);
			make_room_for_huge_page(eviction, to);
		}
		status = mmshim_migrate_away(to, &eviction->folios);
		eviction->evicted += to->used;
		mmshim_destinations_destroy(to);
	}

	putback_movable_pages(&eviction->folios);
	lru_add_drain();
	return status;
}

/* Empties the block at @eviction->start, and allocates it as @block. */
enum mmshim_status mmshim_evict_block(struct mmshim_eviction *eviction,
				      struct folio **block)
{
	struct mmshim_destinations *to;
	struct mmshim_census census;
	enum mmshim_status status;

	mmshim_count_block(&census, eviction->start);
	if (!mmshim_block_can_be_had(eviction->start, &census))
		return MMSHIM_UNMOVABLE;
	to = destinations_outside(eviction->start, eviction->start + BLOCK_FRAMES);
	if (!to)
		return MMSHIM_NO_MEMORY;

	if (census.huge)
		make_room_for_huge_page(eviction, to);
	status = take_block(to, block);

	eviction->evicted += to->used;
	mmshim_destinations_destroy(to);
	lru_add_drain();
	return status;
}
