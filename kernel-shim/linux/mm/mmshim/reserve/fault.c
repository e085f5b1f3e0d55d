// SPDX-License-Identifier: GPL-2.0
/*
 * Serving a governed process's huge faults from its manager's reserve.
 */
#include <linux/memcontrol.h>
#include <linux/sched/mm.h>
#include <linux/userfaultfd_k.h>

#include "pool.h"

/* Ends the loans, and returns whether the blocks were mapped. */
bool mmshim_end_fault(struct mmshim_fault *fault, const struct mmshim_install *install,
		      enum mmshim_status status)
{
	struct folio *block;
	unsigned int i;

	for (i = 0; i < install->nr_blocks; i++) {
		block = mmshim_nth_block(install->first, i);
		if (status != MMSHIM_DONE) {
			mmshim_pool_return(fault->pool, block, true);
			continue;
		}

		mmshim_pool_spend(fault->pool, block);
		count_vm_event(THP_FAULT_ALLOC);
		count_mthp_stat(HPAGE_PMD_ORDER, MTHP_STAT_ANON_FAULT_ALLOC);
		count_memcg_event_mm(fault->vmf->vma->vm_mm, THP_FAULT_ALLOC);
	}
	return status == MMSHIM_DONE;
}

static bool fill_region(struct mmshim_fault *fault, gfp_t gfp)
{
	struct mmshim_install install = { .nr_blocks = 1, .gfp = gfp };
	struct vm_fault *vmf = fault->vmf;
	enum mmshim_status status;

	install.first = mmshim_pool_lend_loose(fault->pool, fault->nid,
					       fault->highest, true);
	if (!install.first)
		return false;
	status = mmshim_install(vmf->vma, vmf->address & PMD_MASK, vmf->pmd, &install);
	return mmshim_end_fault(fault, &install, status);
}

/**
 * __mmshim_fault_from_reserve() - try to serve a huge fault from the reserve
 * @vmf: an anonymous fault on an empty PMD, whose VMA has an anon_vma
 *
 * Return: true if the fault is over. Otherwise nothing has changed.
 */
bool __mmshim_fault_from_reserve(struct vm_fault *vmf)
{
	struct vm_area_struct *vma = vmf->vma;
	gfp_t gfp = vma_thp_gfp_mask(vma);
	struct mmshim_fault fault = {
		.vmf = vmf,
		.highest = gfp_zone(current_gfp_context(gfp)),
	};
	bool interleaved, done;

	if (!mmshim_vma_suitable(vma) || userfaultfd_armed(vma))
		return false;

	fault.nid = huge_fault_node(vma, vmf->address & PMD_MASK, gfp, &interleaved);
	if (fault.nid == NUMA_NO_NODE)
		return false;
	fault.pool = mmshim_governing_pool(vma->vm_mm);
	if (!fault.pool)
		return false;

	done = (IS_ENABLED(CONFIG_MMSHIM_GIGANTIC) && !interleaved &&
		mmshim_fault_gigabyte(&fault)) ||
	       fill_region(&fault, gfp);
	mmshim_pool_put(fault.pool);
	return done;
}
