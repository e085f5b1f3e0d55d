/* SPDX-License-Identifier: GPL-2.0 */
/*
 * Hooks that the rest of the kernel calls for a governed address space.
 * Without CONFIG_MMSHIM, each is a constant or a no-op.
 */
#ifndef _LINUX_MMSHIM_CORE_H
#define _LINUX_MMSHIM_CORE_H

#include <linux/mm.h>

/*
 * Bits of mm->flags that <linux/sched/coredump.h> leaves free. Those above 31
 * would not do: MMF_INIT_MASK is a negative int, so fork and exec keep them.
 */
#define MMF_SHIM_POOL_TABLES	11
#define MMF_SHIM_GOVERNED	12
#define MMF_SHIM_NO_KHUGEPAGED	13
#define MMF_SHIM_FAULT_HUGE	14
#define MMF_SHIM_FAULT_BASE	15

/* The last two bits together say what a fault gets. */
#define MMSHIM_FAULT_HUGE	BIT(MMF_SHIM_FAULT_HUGE)
#define MMSHIM_FAULT_BASE	BIT(MMF_SHIM_FAULT_BASE)
#define MMSHIM_FAULT_MASK	(MMSHIM_FAULT_HUGE | MMSHIM_FAULT_BASE)
#define MMSHIM_FAULT_GIGANTIC	MMSHIM_FAULT_MASK

#ifdef CONFIG_MMSHIM

static inline unsigned long mmshim_fault_mode(struct mm_struct *mm)
{
	return READ_ONCE(mm->flags) & MMSHIM_FAULT_MASK;
}

static inline bool mmshim_no_khugepaged(struct mm_struct *mm)
{
	return test_bit(MMF_SHIM_NO_KHUGEPAGED, &mm->flags);
}

/* Must an anonymous fault here fall back to a base page? */
static inline bool mmshim_fault_base(struct vm_area_struct *vma)
{
	return mmshim_fault_mode(vma->vm_mm) == MMSHIM_FAULT_BASE &&
	       vma_is_anonymous(vma);
}

/* Should a fault here try for a PMD-sized page, whatever sysfs says? */
static inline bool mmshim_fault_huge(struct vm_area_struct *vma)
{
	return test_bit(MMF_SHIM_FAULT_HUGE, &vma->vm_mm->flags) &&
	       vma_is_anonymous(vma) &&
	       thp_vma_allowable_order(vma, vma->vm_flags, TVA_IN_PF, PMD_ORDER);
}

bool mmshim_grant_blocks(struct mm_struct *mm, unsigned int nr_blocks);

/*
 * Would this THP fault exceed MMSHIM_GOVERN_LIMIT_FAULTS? Only faults that the
 * host's settings would not allow are limited, and counted if granted.
 */
static inline bool mmshim_fault_over_limit(struct vm_area_struct *vma)
{
	return test_bit(MMF_SHIM_GOVERNED, &vma->vm_mm->flags) &&
	       !thp_vma_allowable_order(vma, vma->vm_flags,
					TVA_IN_PF | TVA_ENFORCE_SYSFS, PMD_ORDER) &&
	       !mmshim_grant_blocks(vma->vm_mm, 1);
}

bool mmshim_client_is_open(u32 id);

/* Should this task's new shmem mapping be PMD-aligned, whatever sysfs says? */
static inline bool mmshim_align_shmem(unsigned long len)
{
	u32 id = READ_ONCE(current->mm->mmshim_aligner);

	return id && len >= PMD_SIZE && mmshim_client_is_open(id);
}

/* In mm/mempolicy.c. */
int huge_interleave_node(struct mempolicy *pol, struct vm_area_struct *vma,
			 unsigned long addr);

#else

#define mmshim_no_khugepaged(mm)	false
#define mmshim_fault_base(vma)		false
#define mmshim_fault_huge(vma)		false
#define mmshim_fault_over_limit(vma)	false
#define mmshim_align_shmem(len)		false

#endif /* CONFIG_MMSHIM */

#endif /* _LINUX_MMSHIM_CORE_H */
