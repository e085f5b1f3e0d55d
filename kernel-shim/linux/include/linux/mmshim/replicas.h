/* SPDX-License-Identifier: GPL-2.0 */
/*
 * Hooks by which CPUs walk replicas of the page tables, and flushes empty them.
 */
#ifndef _LINUX_MMSHIM_REPLICAS_H
#define _LINUX_MMSHIM_REPLICAS_H

#ifdef CONFIG_MMSHIM_REPLICAS

#include <linux/jump_label.h>
#include <linux/mm.h>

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

#else

#define mmshim_replicated(mm)		false
#define mmshim_choose_root(mm)		((mm)->pgd)
#define mmshim_loaded_root(mm)		((mm)->pgd)
#define mmshim_replica_missed(regs, error_code, addr)	false
#define mmshim_fault_served(regs, error_code, addr)	do { } while (0)
#define mmshim_flush_replicas(mm, start, end)		false
#define mmshim_forget_in_replicas(mm, addr, size)	do { } while (0)
#define mmshim_end_replicas(mm)		do { } while (0)

#endif /* CONFIG_MMSHIM_REPLICAS */

#endif /* _LINUX_MMSHIM_REPLICAS_H */
