/* SPDX-License-Identifier: GPL-2.0 */
/*
 * Hooks by which faults use the reserve of blocks, and others take it back.
 */
#ifndef _LINUX_MMSHIM_RESERVE_H
#define _LINUX_MMSHIM_RESERVE_H

#ifdef CONFIG_MMSHIM_RESERVE

#include <linux/mmshim/core.h>

struct oom_control;

void mmshim_vacate_reserve(unsigned long start_pfn, unsigned long end_pfn);
bool mmshim_shrink_for_oom(struct oom_control *oc);
unsigned long mmshim_shrink_reserve(pg_data_t *pgdat, int highest);
bool __mmshim_fault_from_reserve(struct vm_fault *vmf);

/* Has the reserve served this anonymous huge fault? */
static inline bool mmshim_fault_from_reserve(struct vm_fault *vmf)
{
	return test_bit(MMF_SHIM_FAULT_HUGE, &vmf->vma->vm_mm->flags) &&
	       __mmshim_fault_from_reserve(vmf);
}

#ifdef CONFIG_NUMA
/* In mm/mempolicy.c. */
int huge_fault_node(struct vm_area_struct *vma, unsigned long addr, gfp_t gfp,
		    bool *interleaved);
#else
static inline int huge_fault_node(struct vm_area_struct *vma, unsigned long addr,
				  gfp_t gfp, bool *interleaved)
{
	*interleaved = false;
	return 0;
}
#endif

#else

#define mmshim_vacate_reserve(start_pfn, end_pfn)	do { } while (0)
#define mmshim_shrink_for_oom(oc)			false
#define mmshim_fault_from_reserve(vmf)			false

#endif /* CONFIG_MMSHIM_RESERVE */

#endif /* _LINUX_MMSHIM_RESERVE_H */
