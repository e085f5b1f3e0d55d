/* SPDX-License-Identifier: GPL-2.0 */
/*
 * Hooks for the few walkers that must know of a 1 GiB leaf. See pud_shim_leaf().
 */
#ifndef _LINUX_MMSHIM_GIGANTIC_H
#define _LINUX_MMSHIM_GIGANTIC_H

#ifdef CONFIG_MMSHIM_GIGANTIC

#include <linux/mm.h>
#include <linux/mmu_notifier.h>

bool mmshim_leaf_detach(struct mm_struct *mm, pud_t *pudp);
void mmshim_leaf_show_young(struct mm_struct *mm, pud_t *pudp);

/* Under the lock of the PMD table */
bool mmshim_leaf_covers(pmd_t *pmdp);
bool mmshim_leaf_clear_pmd_young(pmd_t *pmdp);

/* pmdp_clear_young_notify(), but it keeps any leaf. */
static inline bool mmshim_pmdp_clear_young(struct vm_area_struct *vma,
					   unsigned long addr, pmd_t *pmdp)
{
	if (mm_has_shim_leaves(vma->vm_mm) && mmshim_leaf_covers(pmdp))
		return mmshim_leaf_clear_pmd_young(pmdp);
	return pmdp_clear_young_notify(vma, addr, pmdp);
}

#else

#define mmshim_leaf_detach(mm, pudp)		do { } while (0)
#define mmshim_leaf_show_young(mm, pudp)	do { } while (0)
#define mmshim_pmdp_clear_young			pmdp_clear_young_notify

#endif /* CONFIG_MMSHIM_GIGANTIC */

#endif /* _LINUX_MMSHIM_GIGANTIC_H */
