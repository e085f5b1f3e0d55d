/* SPDX-License-Identifier: GPL-2.0 */
/*
 * 1 GiB leaves over 512 huge pages. pud_shim_leaf() explains how they are
 * hidden from software page table walkers.
 */
#ifndef _MM_MMSHIM_LEAF_H
#define _MM_MMSHIM_LEAF_H

#include <linux/mm.h>

#ifdef CONFIG_MMSHIM

#include <linux/mmu_notifier.h>
#include <uapi/linux/mmshim.h>

/* leaf.c */
bool mmshim_leaf_supported(void);
bool mmshim_gigabyte_mapped(unsigned long index);
int mmshim_leaf_prepare(unsigned long index);
bool mmshim_leaf_detach(struct mm_struct *mm, pud_t *pudp);
void mmshim_leaf_show_young(struct mm_struct *mm, pud_t *pudp);
void mmshim_leaf_relink(pud_t *pudp, pud_t tagged, pmd_t *table);

/* leaf.c, under the lock of the PMD table */
bool mmshim_leaf_ready(unsigned long index, pmd_t *table);
void mmshim_leaf_install(struct mm_struct *mm, unsigned long addr, pud_t *pudp);
bool mmshim_leaf_covers(pmd_t *pmdp);
bool mmshim_leaf_young(pmd_t *pmdp);
bool mmshim_leaf_clear_young(pmd_t *pmdp);

/* pmdp_clear_young_notify(), but it keeps any leaf. */
static inline bool mmshim_pmdp_clear_young(struct vm_area_struct *vma,
					   unsigned long addr, pmd_t *pmdp)
{
	if (mmshim_leaf_covers(pmdp))
		return mmshim_leaf_clear_young(pmdp);
	return pmdp_clear_young_notify(vma, addr, pmdp);
}

/* attach.c */
enum mmshim_status mmshim_leaf_attach(struct vm_area_struct *vma,
				      unsigned long addr);
int mmshim_attach(struct mmshim_batch *arg);
int mmshim_detach(struct mmshim_batch *arg);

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

#else

#define mmshim_leaf_detach(mm, pudp)	do { } while (0)
#define mmshim_leaf_show_young(mm, pudp)	do { } while (0)
#define mmshim_pmdp_clear_young		pmdp_clear_young_notify

#endif /* CONFIG_MMSHIM */

#endif /* _MM_MMSHIM_LEAF_H */
