// SPDX-License-Identifier: GPL-2.0
/*
 * Shrinking the reserve: from reclaim, from the OOM notifier, and for memory
 * offlining.
 */
#include <linux/memory.h>
#include <linux/oom.h>
#include <linux/swap.h>

#include "hooks.h"
#include "pool.h"
#include "table.h"

/* Blocks freed per zone and OOM notification. The allocation retries if it needs more. */
#define OOM_BLOCKS	16
/* What a node must still have available once a gigabyte has become anonymous. */
#define HEADROOM	(GIGABYTE_FRAMES / 8)

/*
 * Would @pgdat be short of base pages, for allocations up to zone @highest,
 * with @taken fewer? The mark is twice kswapd's high watermark, so
 * the reserve goes before the page cache does.
 */
bool mmshim_node_short(pg_data_t *pgdat, enum zone_type highest,
		       unsigned long taken)
{
	struct zone *zone;

	for (zone = pgdat->node_zones; zone <= pgdat->node_zones + highest; zone++)
		if (managed_zone(zone) &&
		    zone_watermark_ok(zone, 0, 2 * high_wmark_pages(zone) + taken,
				      highest, 0))
			return false;
	return true;
}

/*
 * Can @pgdat do without a gigabyte of its reserve? Reclaim cannot have that
 * back, however little of it the process uses. Counted much as MemAvailable is.
 */
bool mmshim_node_can_spend_gigabyte(pg_data_t *pgdat)
{
	unsigned long available = mmshim_pools_count(pgdat->node_id) * BLOCK_FRAMES;
	int zone;

	for (zone = 0; zone < MAX_NR_ZONES; zone++)
		available += zone_page_state(&pgdat->node_zones[zone], NR_FREE_PAGES);
	available += (node_page_state(pgdat, NR_ACTIVE_FILE) +
		      node_page_state(pgdat, NR_INACTIVE_FILE)) / 2;

	return available >= pgdat->totalreserve_pages + GIGABYTE_FRAMES + HEADROOM;
}

/**
 * mmshim_shrink_reserve() - free blocks for as long as a node is short
 * @pgdat: the node under reclaim
 * @highest: the highest zone that the allocation can use
 *
 * Reclaim also runs when only large pages are lacking. That is no shortage.
 *
 * Return: the number of pages freed.
 */
unsigned long mmshim_shrink_reserve(pg_data_t *pgdat, int highest)
{
	unsigned long freed = 0;
	int zone;

	if (!node_page_state(pgdat, NR_KERNEL_MISC_RECLAIMABLE))
		return 0;

	for (zone = MAX_NR_ZONES - 1; zone >= 0; zone--) {
		while (mmshim_node_short(pgdat, max(zone, highest), 0) &&
		       mmshim_pools_evict(&pgdat->node_zones[zone])) {
			count_vm_event(THP_RESERVE_SHRINK);
			freed += BLOCK_FRAMES;
			cond_resched();
		}
	}
	return freed;
}

/* We are not told which nodes the allocation may use, so shrink every zone. */
static int evict_for_oom(struct notifier_block *notifier, unsigned long unused,
			 void *data)
{
	unsigned long *freed = data;
	struct zone *zone;
	int i;

	for_each_populated_zone(zone) {
		for (i = 0; i < OOM_BLOCKS && mmshim_pools_evict(zone); i++) {
			count_vm_event(THP_RESERVE_SHRINK);
			*freed += BLOCK_FRAMES;
		}
	}
	return NOTIFY_OK;
}

static int evict_for_offlining(struct notifier_block *notifier,
			       unsigned long action, void *data)
{
	struct memory_notify *range = data;
	unsigned long frame;

	if (action != MEM_GOING_OFFLINE)
		return NOTIFY_DONE;

	for (frame = ALIGN(range->start_pfn, BLOCK_FRAMES);
	     frame < range->start_pfn + range->nr_pages; frame += BLOCK_FRAMES) {
		struct page *page = pfn_to_online_page(frame);

		/* The pool's spare pages look free, and offlining would wait for them forever. */
		if (page && mmshim_table_pooled(page))
			return notifier_from_errno(-EBUSY);
		mmshim_pools_evict_at(frame);
		cond_resched();
	}
	return NOTIFY_OK;
}

int __init mmshim_pressure_init(void)
{
	static struct notifier_block oom = { .notifier_call = evict_for_oom };

	hotplug_memory_notifier(evict_for_offlining, DEFAULT_CALLBACK_PRI);
	return register_oom_notifier(&oom);
}
