/* SPDX-License-Identifier: GPL-2.0 */
/*
 * Counting, emptying and filling chosen blocks of physical memory.
 */
#ifndef _MM_MMSHIM_PHYSICAL_H
#define _MM_MMSHIM_PHYSICAL_H

#include "../reserve/pool.h"

struct mmshim_destinations;

/* The frames of one block. Those in no count are absent or offline. */
struct mmshim_census {
	unsigned int free;
	unsigned int movable;
	unsigned int unmovable;
	unsigned int clean;		/* of the movable */
	bool huge;			/* the block is one movable folio */
	int node;
};

/* One call of MMSHIM_IOC_EVACUATE. */
struct mmshim_evacuation {
	struct mmshim_pool *pool;
	struct mmshim_evacuate *arg;
	struct mmshim_destinations *to;
	unsigned int traded;		/* of the pages in to->used */
};

/* Is this one or more whole blocks of one gigabyte? */
static inline bool mmshim_range_valid(u64 start, u64 end)
{
	return IS_ALIGNED(start | end, BLOCK_FRAMES) && start < end &&
	       start / GIGABYTE_FRAMES == (end - 1) / GIGABYTE_FRAMES &&
	       start / GIGABYTE_FRAMES < mmshim_nr_gigabytes();
}

static inline bool mmshim_blocks_valid(const struct mmshim_blocks *arg)
{
	return !arg->flags && arg->max_blocks <= GIGABYTE_BLOCKS &&
	       mmshim_range_valid(arg->start, arg->end);
}

/* Does a huge entry map @folio? */
static inline bool mmshim_folio_huge(struct folio *folio)
{
	return folio_order(folio) == HPAGE_PMD_ORDER && folio_entire_mapcount(folio);
}

/* buddy.c */
struct folio *mmshim_alloc_at(struct page *page, unsigned int order, bool isolated);
bool mmshim_borrow_free_block(struct page *page);
void mmshim_return_free_block(struct page *page);

/* frames.c */
int mmshim_frames(struct mmshim_client *client, void *data);
bool mmshim_frame_unmovable(struct page *page);
void mmshim_count_block(struct mmshim_census *census, unsigned long frame);

/* evacuate.c */
int mmshim_evacuate(struct mmshim_client *client, void *data);
bool mmshim_block_can_be_had(unsigned long frame, const struct mmshim_census *census);
bool mmshim_block_watermark_ok(struct page *page, u32 flags);
void mmshim_claim_free_blocks(struct mmshim_evacuation *ev);
enum mmshim_status mmshim_migrate_away(struct mmshim_destinations *to,
				       struct list_head *folios);
enum mmshim_status mmshim_take_block(struct mmshim_destinations *to, unsigned long frame,
				     bool may_move, u32 *dropped, struct folio **taken);
enum mmshim_status mmshim_why_unmoved(struct list_head *folios);

/* zero.c and release.c */
int mmshim_zero(struct mmshim_client *client, void *data);
int mmshim_release(struct mmshim_client *client, void *data);

/* place.c */
int mmshim_place(struct mmshim_client *client, void *data);
struct folio *mmshim_get_huge_page(struct vm_area_struct *vma, unsigned long addr);
enum mmshim_status mmshim_borrow_fixed(struct mmshim_job *job, struct vm_area_struct *vma,
				       unsigned long frame, struct mmshim_loan *loan);
enum mmshim_status mmshim_migrate_into(struct folio *source, struct mmshim_loan *loan);
enum mmshim_status mmshim_place_loan(struct vm_area_struct *vma,
				     const struct mmshim_region_info *info,
				     struct mmshim_item *item,
				     struct mmshim_loan *loan, u32 flags);

/* mlock.c */
void mmshim_restore_mlock(struct folio *folio);

/* What this layer calls of later ones, if they are enabled */
bool mmshim_gigabyte_mapped(unsigned long index);
enum mmshim_status mmshim_place_claiming(struct mmshim_job *job, struct vm_area_struct *vma,
					 const struct mmshim_region_info *info,
					 struct mmshim_placement *placement);
int mmshim_place_trading(struct mmshim_job *job, struct mmshim_placement *items, u32 nr);
void mmshim_evacuate_trading(struct mmshim_evacuation *ev);

#endif /* _MM_MMSHIM_PHYSICAL_H */
