/* SPDX-License-Identifier: GPL-2.0 */
/*
 * The steps that bring pages to chosen frames, for MMSHIM_IOC_MOVE and
 * MMSHIM_PLACE_CLAIM. Callers hold get_online_mems().
 */
#ifndef _MM_MMSHIM_MOVE_H
#define _MM_MMSHIM_MOVE_H

#include <linux/mmshim/coalesce.h>

#include "../physical/destination.h"

/* Retries, for pages that are on their way to a free list or an LRU list. */
#define MMSHIM_MOVE_ROUNDS	4

/**
 * struct mmshim_eviction - making room in a range of one block
 * @start: the first frame
 * @end: the frame after the last
 * @source_pfn: the current frame of the page that is moving into the range
 * @folios: the occupants that are isolated and not yet migrated
 * @evicted: the number of pages migrated away
 */
struct mmshim_eviction {
	unsigned long start;
	unsigned long end;
	unsigned long source_pfn;
	struct list_head folios;
	unsigned int evicted;
};

/* Has @folio a reference that neither a mapping nor the caller's @own explain? */
static inline bool mmshim_folio_pinned(struct folio *folio, int own)
{
	return folio_ref_count(folio) > folio_expected_ref_count(folio) + own;
}

/* lookup.c */
enum mmshim_status mmshim_get_page(struct vm_area_struct *vma, unsigned long addr,
				   struct folio **folio, unsigned long *frame);
enum mmshim_status mmshim_get_occupant(unsigned long frame, struct folio **folio);
enum mmshim_status mmshim_get_cached_page(struct vm_area_struct *vma, unsigned long addr,
					  struct folio **folio, unsigned long *frame);
bool mmshim_folio_mapped_by(struct folio *folio, struct mm_struct *mm);
enum mmshim_status mmshim_split(struct folio *folio);

/* exchange.c */
bool mmshim_exchangeable(struct folio *source, struct folio *occupant);
enum mmshim_status mmshim_exchange(struct folio *a, struct folio *b);

/* evict.c */
bool mmshim_zone_has_room(unsigned long frame, unsigned long source_pfn, unsigned int nr_pages);
enum mmshim_status mmshim_evict_folio(struct mmshim_eviction *eviction,
				      struct folio *folio);
enum mmshim_status mmshim_evict_finish(struct mmshim_eviction *eviction);
enum mmshim_status mmshim_evict_block(struct mmshim_eviction *eviction,
				      struct folio **block);

/* fuse.c */
enum mmshim_status mmshim_fuse(struct mm_struct *mm, struct mmshim_placement *placement,
			       u32 flags);

/* move.c */
int mmshim_move(struct mmshim_client *client, void *data);

/* anchors.c */
int mmshim_anchor(struct mmshim_client *client, void *data);
void mmshim_anchors_release(struct mmshim_client *client);

#endif /* _MM_MMSHIM_MOVE_H */
