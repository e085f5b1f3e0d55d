// SPDX-License-Identifier: GPL-2.0
/*
 * MMSHIM_IOC_DEMOTE: split huge pages. The split itself frees the pages that
 * hold only zeroes, and maps the shared zero page in their place.
 */
#include <linux/pagemap.h>
#include <linux/pagewalk.h>
#include <linux/swap.h>

#include "../../internal.h"
#include "mmshim.h"

/* Returns MMSHIM_DONE with the folio locked and referenced. */
static enum mmshim_status trylock_for_split(struct folio *folio, struct folio_walk *fw,
					    struct vm_area_struct *vma)
{
	if (fw->level != FW_LEVEL_PMD)
		return MMSHIM_NOT_HUGE;
	/* Splitting an mlocked folio would free no zero-filled pages. */
	if ((vma->vm_flags & VM_LOCKED) || folio_test_mlocked(folio))
		return MMSHIM_LOCKED;
	/* The folio cannot become shared later: fork needs mmap_lock for writing. */
	if (folio_likely_mapped_shared(folio))
		return MMSHIM_SHARED;
	if (!folio_trylock(folio))
		return MMSHIM_BUSY;

	folio_get(folio);
	return MMSHIM_DONE;
}

static enum mmshim_status split(struct vm_area_struct *vma, unsigned long addr)
{
	enum mmshim_status status;
	struct folio_walk fw;
	struct folio *folio;
	int err;

	folio = folio_walk_start(&fw, vma, addr, 0);
	if (!folio)
		return MMSHIM_BUSY;
	status = trylock_for_split(folio, &fw, vma);
	folio_walk_end(&fw, vma);
	if (status != MMSHIM_DONE)
		return status;

	err = split_folio(folio);
	folio_unlock(folio);
	/* Release the head page as the split released the tail pages. */
	free_page_and_swap_cache(&folio->page);

	switch (err) {
	case 0:
		return MMSHIM_DONE;
	case -EAGAIN:
		return MMSHIM_PINNED;
	case -EBUSY:
		return MMSHIM_BUSY;
	default:
		return MMSHIM_FAILED;
	}
}

static enum mmshim_status demote(struct mmshim_job *job, struct vm_area_struct *vma,
				 const struct mmshim_region_info *info, struct mmshim_item *item)
{
	enum mmshim_status status = MMSHIM_NOT_HUGE;
	struct mm_struct *mm = vma->vm_mm;
	struct mmshim_region_info after = {};

	if (info->region.page_shift == PMD_SHIFT)
		status = split(vma, item->addr);

	if (status == MMSHIM_DONE) {
		mmshim_region_info(&after, vma, item->addr, mm_find_pmd(mm, item->addr));
		item->pages = after.zero_mapped;
	}

	mmap_read_unlock(mm);
	return status;
}

int mmshim_demote(struct mmshim_client *client, void *data)
{
	static const struct mmshim_batch_ops ops = {
		.item_size = sizeof(struct mmshim_item),
		.valid = mmshim_item_valid,
		.run = mmshim_run_item,
		.act = demote,
	};

	return mmshim_run_batch(client, data, &ops);
}
