/* SPDX-License-Identifier: GPL-2.0 */
#ifndef _MM_MMSHIM_DESTINATION_H
#define _MM_MMSHIM_DESTINATION_H

#include "physical.h"

/* How far the search for free pages of one order has come. */
struct mmshim_cursor {
	unsigned int target;
	bool break_blocks;		/* the target's used blocks are full */
	unsigned long offset;		/* in frames */
};

/**
 * struct mmshim_destinations - where the pages of one evacuation go
 * @start: the first frame that is being evacuated
 * @end: the frame after the last
 * @zone: the zone being evacuated
 * @for_eviction: the move frees as much as it takes, so mmshim_node_short() is skipped
 * @used: pages that were handed to migration and not handed back
 * @cursors: by order
 * @spare: by order, folios that are allocated and not in use
 * @nr_targets: 0 for ordinary allocation
 * @targets: numbers of gigabytes
 */
struct mmshim_destinations {
	unsigned long start;
	unsigned long end;
	struct zone *zone;
	bool for_eviction;
	unsigned int used;
	struct mmshim_cursor cursors[HPAGE_PMD_ORDER + 1];
	struct list_head spare[HPAGE_PMD_ORDER + 1];
	unsigned int nr_targets;
	u32 targets[] __counted_by(nr_targets);
};

struct mmshim_destinations *mmshim_destinations_create(const struct mmshim_evacuate *arg);
void mmshim_destinations_destroy(struct mmshim_destinations *to);
void mmshim_destinations_begin_block(struct mmshim_destinations *to,
				     unsigned long frame);
bool mmshim_destinations_may_use(struct mmshim_destinations *to, struct zone *zone,
				 unsigned int order);
bool mmshim_destinations_secure(struct mmshim_destinations *to, unsigned int order);

/* For migrate_pages() */
struct folio *mmshim_destination_get(struct folio *source, unsigned long data);
void mmshim_destination_put(struct folio *folio, unsigned long data);

#endif /* _MM_MMSHIM_DESTINATION_H */
