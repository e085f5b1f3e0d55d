/* SPDX-License-Identifier: GPL-2.0 */
/*
 * Hooks that the rest of the kernel calls for a governed or replicated address space.
 * Without CONFIG_MMSHIM, each is a constant or a no-op.
 */
#ifndef _MM_MMSHIM_HOOKS_H
#define _MM_MMSHIM_HOOKS_H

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

#include <linux/jump_label.h>
#include <uapi/linux/mmshim.h>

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

unsigned long mmshim_shrink_reserve(pg_data_t *pgdat, int highest);
bool __mmshim_fault_from_reserve(struct vm_fault *vmf);

/* Has the reserve served this anonymous huge fault? */
static inline bool mmshim_fault_from_reserve(struct vm_fault *vmf)
{
	return test_bit(MMF_SHIM_FAULT_HUGE, &vmf->vma->vm_mm->flags) &&
	       __mmshim_fault_from_reserve(vmf);
}

DECLARE_STATIC_KEY_FALSE(mmshim_pools_tables);
struct page *__mmshim_pooled_table(unsigned int level);
bool __mmshim_recapture_table(struct page *page);

/* A new page table from the pool, or NULL. */
static inline struct page *mmshim_pooled_table(struct mm_struct *mm, unsigned int level)
{
	return test_bit(MMF_SHIM_POOL_TABLES, &mm->flags) ? __mmshim_pooled_table(level) : NULL;
}

static inline void *mmshim_pooled_directory(struct mm_struct *mm, unsigned int level)
{
	struct page *page = mmshim_pooled_table(mm, level);

	return page ? page_address(page) : NULL;
}

/* Has the pool of page tables taken this page back? */
static inline bool mmshim_recapture_table(struct page *page, unsigned int order)
{
	return static_branch_unlikely(&mmshim_pools_tables) && !order &&
	       __mmshim_recapture_table(page);
}

DECLARE_STATIC_KEY_FALSE(mmshim_replicates);
pgd_t *__mmshim_choose_root(struct mm_struct *mm);
pgd_t *__mmshim_loaded_root(struct mm_struct *mm);
bool __mmshim_replica_missed(struct pt_regs *regs, unsigned long error_code,
			     unsigned long addr);
void __mmshim_fault_served(struct pt_regs *regs, unsigned long error_code, unsigned long addr);
bool __mmshim_flush_replicas(struct mm_struct *mm, unsigned long start, unsigned long end);
void __mmshim_forget_in_replicas(struct mm_struct *mm, unsigned long addr, unsigned long size);
void __mmshim_end_replicas(struct mm_struct *mm);
/* In arch/x86/mm/tlb.c. */
void mmshim_reload_root(void *mm);

static inline bool mmshim_replicated(struct mm_struct *mm)
{
	return static_branch_unlikely(&mmshim_replicates) && READ_ONCE(mm->context.replicas);
}

/* The PGD for this CPU's CR3. The caller loads it before enabling interrupts. */
static inline pgd_t *mmshim_choose_root(struct mm_struct *mm)
{
	return static_branch_unlikely(&mmshim_replicates) ? __mmshim_choose_root(mm) : mm->pgd;
}

/* The PGD in this CPU's CR3, given the address space that it has loaded. */
static inline pgd_t *mmshim_loaded_root(struct mm_struct *mm)
{
	return static_branch_unlikely(&mmshim_replicates) ? __mmshim_loaded_root(mm) : mm->pgd;
}

/* Returns true if only a replica caused this fault, and is now fixed. Interrupts are still off. */
static inline bool mmshim_replica_missed(struct pt_regs *regs, unsigned long error_code,
					 unsigned long addr)
{
	return static_branch_unlikely(&mmshim_replicates) &&
	       __mmshim_replica_missed(regs, error_code, addr);
}

/* Loads the new entry into this CPU's replica, to avoid a second fault. */
static inline void mmshim_fault_served(struct pt_regs *regs, unsigned long error_code,
				       unsigned long addr)
{
	if (static_branch_unlikely(&mmshim_replicates))
		__mmshim_fault_served(regs, error_code, addr);
}

/* Called before a TLB flush. Returns whether it must be a full flush that reaches lazy CPUs. */
static inline bool mmshim_flush_replicas(struct mm_struct *mm, unsigned long start,
					 unsigned long end)
{
	return mmshim_replicated(mm) && __mmshim_flush_replicas(mm, start, end);
}

/* Called after a change to the entry that covers @size, with no TLB flush to follow soon. */
static inline void mmshim_forget_in_replicas(struct mm_struct *mm, unsigned long addr,
					     unsigned long size)
{
	if (mmshim_replicated(mm))
		__mmshim_forget_in_replicas(mm, addr, size);
}

/* The caller keeps new replicas from being made. */
static inline void mmshim_end_replicas(struct mm_struct *mm)
{
	if (mmshim_replicated(mm))
		__mmshim_end_replicas(mm);
}

#ifdef CONFIG_NUMA
int huge_fault_node(struct vm_area_struct *vma, unsigned long addr, gfp_t gfp,
		    bool *interleaved);
int huge_interleave_node(struct mempolicy *pol, struct vm_area_struct *vma,
			 unsigned long addr);
#else
static inline int huge_fault_node(struct vm_area_struct *vma, unsigned long addr,
				  gfp_t gfp, bool *interleaved)
{
	*interleaved = false;
	return 0;
}
#endif

#else

#define mmshim_no_khugepaged(mm)	false
#define mmshim_fault_base(vma)		false
#define mmshim_fault_huge(vma)		false
#define mmshim_fault_over_limit(vma)	false
#define mmshim_align_shmem(len)		false
#define mmshim_fault_from_reserve(vmf)	false
#define mmshim_pooled_table(mm, level)	NULL
#define mmshim_pooled_directory(mm, level)	NULL
#define mmshim_recapture_table(page, order)	false
#define mmshim_replicated(mm)		false
#define mmshim_choose_root(mm)		((mm)->pgd)
#define mmshim_loaded_root(mm)		((mm)->pgd)
#define mmshim_replica_missed(regs, error_code, addr)	false
#define mmshim_fault_served(regs, error_code, addr)	do { } while (0)
#define mmshim_flush_replicas(mm, start, end)		false
#define mmshim_forget_in_replicas(mm, addr, size)	do { } while (0)
#define mmshim_end_replicas(mm)		do { } while (0)

#endif /* CONFIG_MMSHIM */

#endif /* _MM_MMSHIM_HOOKS_H */
