// SPDX-License-Identifier: GPL-2.0
/*
 * Keeping an anonymous huge page mlocked when it moves.
 */
#include <linux/rmap.h>

#include "../../internal.h"
#include "physical.h"

static bool mlock_if_locked(struct folio *folio, struct vm_area_struct *vma,
			    unsigned long addr, void *arg)
{
	DEFINE_FOLIO_VMA_WALK(walk, folio, vma, addr, 0);

	if (!(vma->vm_flags & VM_LOCKED) || !page_vma_mapped_walk(&walk))
		return true;

	if (!walk.pte && !folio_test_mlocked(folio))
		mlock_vma_folio(folio, vma);
	page_vma_mapped_walk_done(&walk);
	return true;
}

/* Migration leaves it to reclaim to notice that a huge page was mlocked. */
void mmshim_restore_mlock(struct folio *folio)
{
	struct rmap_walk_control control = {
		.rmap_one = mlock_if_locked,
		.anon_lock = folio_lock_anon_vma_read,
	};

	if (folio_test_large(folio))
		rmap_walk(folio, &control);
}
