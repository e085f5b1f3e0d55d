// SPDX-License-Identifier: GPL-2.0
/*
 * Where the rest of the kernel meets replicas: context switches, faults and
 * flushes. Each hook runs with preemption off, which keeps the set alive.
 */
#include <linux/uaccess.h>

#include <asm/tlbflush.h>
#include <asm/trap_pf.h>

#include "replica.h"

/* The replica whose root is in CR3, or NULL for the loaded mm's own. */
static DEFINE_PER_CPU(struct replica *, loaded);

pgd_t *__mmshim_choose_root(struct mm_struct *mm)
{
	struct mmshim_replicas *set = READ_ONCE(mm->context.replicas);
	u8 group = set ? READ_ONCE(set->group_of[smp_processor_id()]) : MMSHIM_NO_GROUP;
	struct replica *replica = set && group < set->nr ? set->of_group[group] : NULL;

	this_cpu_write(loaded, replica);
	return __mmshim_loaded_root(mm);
}

pgd_t *__mmshim_loaded_root(struct mm_struct *mm)
{
	struct replica *replica = this_cpu_read(loaded);

	return replica ? replica->root : mm->pgd;
}

/* Interrupts are off, so the replica stays loaded. */
static struct replica *replica_for(unsigned long addr)
{
	struct replica *replica = this_cpu_read(loaded);

	return replica && replica->mm == current->mm && addr < TASK_SIZE_MAX ? replica : NULL;
}

bool __mmshim_replica_missed(struct pt_regs *regs, unsigned long error_code,
			     unsigned long addr)
{
	struct replica *replica = replica_for(addr);

	if (!replica)
		return false;

	/* Allocate only if safe: an atomic access may come from the allocator itself. */
	if ((regs->flags & X86_EFLAGS_IF) && !faulthandler_disabled())
		mmshim_replica_top_up(replica);
	return mmshim_replica_fault(replica, addr, error_code);
}

void __mmshim_fault_served(struct pt_regs *regs, unsigned long error_code, unsigned long addr)
{
	struct replica *replica;

	/* A fault of user mode holds no lock. */
	if (IS_ENABLED(CONFIG_MMSHIM_DEBUG) && user_mode(regs) && !mmshim_replicated(current->mm))
		mmshim_force_replicas(current->mm);

	guard(irq)();
	replica = replica_for(addr);
	if (replica)
		mmshim_replica_load(replica, addr, error_code & X86_PF_WRITE);
}

bool __mmshim_flush_replicas(struct mm_struct *mm, unsigned long start, unsigned long end)
{
	struct mmshim_replicas *set = READ_ONCE(mm->context.replicas);
	bool frees_tables = false;
	unsigned int group;

	if (end == TLB_FLUSH_ALL)
		start = 0;
	for (group = 0; set && group < set->nr; group++)
		frees_tables |= mmshim_replica_flush(set->of_group[group], start, end);
	return frees_tables;
}

void __mmshim_forget_in_replicas(struct mm_struct *mm, unsigned long addr, unsigned long size)
{
	struct mmshim_replicas *set;
	unsigned int group;

	guard(preempt)();
	set = READ_ONCE(mm->context.replicas);
	addr = ALIGN_DOWN(addr, size);
	for (group = 0; set && group < set->nr; group++)
		mmshim_replica_forget(set->of_group[group], addr, addr + size);
}
