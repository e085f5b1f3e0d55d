// SPDX-License-Identifier: GPL-2.0
/*
 * MMSHIM_PLACE_CLAIM: place a region in a block that the reserve does not hold.
 */
#include <linux/memory_hotplug.h>

#include "../../internal.h"
#include "move.h"

/* Returns MMSHIM_DONE if the block is worth emptying. */
static enum mmshim_status check_huge(struct vm_area_struct *vma, unsigned long addr,
				     unsigned long *frame)
{
	enum mmshim_status status = MMSHIM_DONE;
	struct folio *folio;

	if (mmshim_get_page(vma, addr, &folio, frame) != MMSHIM_DONE)
		return MMSHIM_BUSY;

	if (folio_likely_mapped_shared(folio))
		status = MMSHIM_SHARED;
	else if (mmshim_folio_pinned(folio, 1))
		status = MMSHIM_PINNED;
	folio_put(folio);
	return status;
}

/* mmap_lock was dropped while the block was emptied, so revalidate the VMA. */
static enum mmshim_status place_in(struct mmshim_job *job, struct mmshim_item *item,
				   struct folio *block)
{
	struct mmshim_loan loan = { .block = block, .zeroed = want_init_on_alloc(GFP_USER) };
	struct mm_struct *mm = job->mm;
	struct mmshim_region_info info = {};
	struct vm_area_struct *vma;
	enum mmshim_status status;

	if (mmap_read_lock_killable(mm))
		return MMSHIM_BUSY;
	vma = vma_lookup(mm, item->addr);
	status = mmshim_check_vma(vma, item->addr + PMD_SIZE);
	if (status != MMSHIM_DONE) {
		mmap_read_unlock(mm);
		return status;
	}

	mmshim_region_info(&info, vma, item->addr, mm_find_pmd(mm, item->addr));
	status = mmshim_place_loan(vma, &info, item, &loan, job->flags);
	if (status == MMSHIM_DONE)
		mmshim_restore_mlock(block);
	return status;
}

static enum mmshim_status claim(struct mmshim_job *job, struct mmshim_placement *placement,
				unsigned long source_pfn)
{
	unsigned long frame = placement->frame;
	struct mmshim_eviction eviction = { .start = frame, .source_pfn = frame };
	enum mmshim_status status;
	struct folio *block;

	/* A loose block serves as well once it is free. */
	if (mmshim_pool_holds(job->client->pool, frame))
		mmshim_pools_evict_at(frame);
	if (!mmshim_zone_has_room(frame, source_pfn, BLOCK_FRAMES))
		return MMSHIM_NO_MEMORY;

	status = mmshim_evict_block(&eviction, &block);
	if (status != MMSHIM_DONE)
		return status;

	status = place_in(job, &placement->item, block);
	folio_put(block);
	return status;
}

/* An action for a batch, so it releases mmap_lock. */
enum mmshim_status mmshim_place_claiming(struct mmshim_job *job, struct vm_area_struct *vma,
					 const struct mmshim_region_info *info,
					 struct mmshim_placement *placement)
{
	struct page *first = pfn_to_online_page(placement->frame);
	bool huge = info->region.page_shift == PMD_SHIFT;
	struct mmshim_item *item = &placement->item;
	unsigned long source_pfn = 0;
	enum mmshim_status status;

	status = huge ? check_huge(vma, item->addr, &source_pfn) :
			mmshim_may_collapse(vma, info, item);
	/* A border between nodes can lie within a block. */
	if (status == MMSHIM_DONE &&
	    (!first || page_zone(first) != page_zone(first + BLOCK_FRAMES - 1)))
		status = MMSHIM_UNMOVABLE;
	if (status == MMSHIM_DONE &&
	    !mmshim_node_allowed(job->task, vma, item->addr, page_to_nid(first)))
		status = MMSHIM_WRONG_NODE;
	mmap_read_unlock(job->mm);
	if (status != MMSHIM_DONE)
		return status;

	get_online_mems();
	status = huge ? MMSHIM_SCATTERED : mmshim_fuse(job->mm, placement, job->flags);
	if (status == MMSHIM_SCATTERED)
		status = claim(job, placement, source_pfn);
	put_online_mems();
	return status;
}
