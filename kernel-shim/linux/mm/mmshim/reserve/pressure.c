// SPDX-License-Identifier: GPL-2.0
/*
 * Shrinking the reserve: from reclaim, in place of an OOM kill, and for
 * whoever isolates its blocks.
 */
#include <linux/cpuset.h>
#include <linux/oom.h>
#include <linux/swap.h>

#include "pool.h"

/* Blocks freed per zone in place of one kill. The allocation retries if it needs more. */
#define OOM_BLOCKS	16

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

/* Returns whether it has freed memory that the allocation can use. */
bool mmshim_shrink_for_oom(struct oom_control *oc)
{
	bool freed = false;
	struct zoneref *z;
	struct zone *zone;
	int i;

	if (!oc->zonelist)
		return false;

	for_each_zone_zonelist_nodemask(zone, z, oc->zonelist, gfp_zone(oc->gfp_mask),
					oc->nodemask) {
		if (!cpuset_zone_allowed(zone, oc->gfp_mask))
			continue;
		for (i = 0; i < OOM_BLOCKS && mmshim_pools_evict(zone); i++) {
			count_vm_event(THP_RESERVE_SHRINK);
			freed = true;
		}
	}
	return freed;
}

/* Frees the blocks of a range of whole pageblocks that is being isolated. */
void mmshim_vacate_reserve(unsigned long start_pfn, unsigned long end_pfn)
{
	if (!global_node_page_state(NR_KERNEL_MISC_RECLAIMABLE))
		return;

	for (; start_pfn < end_pfn; start_pfn += BLOCK_FRAMES) {
		mmshim_pools_evict_at(start_pfn);
		cond_resched();
	}
}
