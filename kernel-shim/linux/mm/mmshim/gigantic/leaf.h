/* SPDX-License-Identifier: GPL-2.0 */
/*
 * 1 GiB leaves over 512 huge pages. pud_shim_leaf() explains how they are
 * hidden from software page table walkers.
 */
#ifndef _MM_MMSHIM_LEAF_H
#define _MM_MMSHIM_LEAF_H

#include <linux/mmshim/gigantic.h>

#include "../physical/physical.h"

/* leaf.c */
int mmshim_leaf_prepare(unsigned long index);

/* leaf.c, under the lock of the PMD table */
bool mmshim_leaf_ready(unsigned long index, pmd_t *table);
void mmshim_leaf_install(struct mm_struct *mm, unsigned long addr, pud_t *pudp);

/* attach.c */
enum mmshim_status mmshim_leaf_attach(struct vm_area_struct *vma,
				      unsigned long addr);

/* The number of the physical gigabyte that a huge entry points into. */
static inline unsigned long mmshim_pmd_gigabyte(pmd_t pmd)
{
	return pmd_pfn(pmd) >> (PUD_SHIFT - PAGE_SHIFT);
}

/* Returns NULL if an upper level is empty. */
static inline pud_t *mmshim_find_pud(struct mm_struct *mm, unsigned long addr)
{
	pgd_t *pgd = pgd_offset(mm, addr);
	p4d_t *p4d;

	if (!pgd_present(pgdp_get(pgd)))
		return NULL;
	p4d = p4d_offset(pgd, addr);
	return p4d_present(p4dp_get(p4d)) ? pud_offset(p4d, addr) : NULL;
}

#endif /* _MM_MMSHIM_LEAF_H */
