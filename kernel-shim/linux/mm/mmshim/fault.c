// SPDX-License-Identifier: GPL-2.0
/*
 * Serving a governed process's huge faults from its manager's reserve.
 */
#include <linux/hash.h>
#include <linux/memcontrol.h>
#include <linux/sched/mm.h>
#include <linux/userfaultfd_k.h>

#include "hooks.h"
#include "leaf.h"
#include "pool.h"

#define GIGABYTE_LOCK_BITS	5

/*
 * Threads tend to touch new memory together. Unless they wait for the one
 * that is filling the gigabyte, their 2 MiB pages get in its way.
 */
static struct mutex gigabyte_locks[1 << GIGABYTE_LOCK_BITS];

struct reserve_fault {
	struct vm_fault *vmf;
	struct mmshim_pool *pool;
	int nid;
	enum zone_type highest;
};

/* Ends the loans, and returns whether the blocks were mapped. */
static bool end_install(struct reserve_fault *fault, const struct mmshim_install *install,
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

static bool fill_region(struct reserve_fault *fault, gfp_t gfp)
{
	struct mmshim_install install = { .nr_blocks = 1, .gfp = gfp };
	struct vm_fault *vmf = fault->vmf;

	install.first = mmshim_pool_lend_loose(fault->pool, fault->nid,
					       fault->highest, true);
	return install.first &&
	       end_install(fault, &install,
			   mmshim_install(vmf->vma, vmf->address & PMD_MASK, vmf->pmd, &install));
}

static pmd_t *table_of(struct vm_fault *vmf)
{
	return vmf->pmd - pmd_index(vmf->address);
}

static bool wants_gigabyte(struct vm_fault *vmf)
{
	unsigned long addr = vmf->address & PUD_MASK;
	struct vm_area_struct *vma = vmf->vma;

	return mmshim_fault_mode(vma->vm_mm) == MMSHIM_FAULT_GIGANTIC &&
	       (vmf->flags & FAULT_FLAG_WRITE) &&
	       (vma->vm_flags & (VM_WRITE | VM_EXEC)) == VM_WRITE &&
	       range_in_vma(vma, addr, addr + PUD_SIZE) &&
	       mmshim_pmds_empty(table_of(vmf), PTRS_PER_PMD);
}

static bool fill_gigabyte(struct reserve_fault *fault)
{
	struct mmshim_install install = {
		.nr_blocks = GIGABYTE_BLOCKS,
		.gfp = GFP_TRANSHUGE_LIGHT,
		.below_high = true,
	};
	struct vm_fault *vmf = fault->vmf;

	/* Each block comes with a page table. */
	if (!mmshim_cgroup_has_room(vmf->vma->vm_mm, GIGABYTE_FRAMES + GIGABYTE_BLOCKS))
		return false;

	if (!mmshim_node_can_spend_gigabyte(NODE_DATA(fault->nid)))
		return false;

	install.first = mmshim_pool_lend_gigabyte(fault->pool, fault->nid, fault->highest);
	if (!install.first)
		return false;
	if (!mmshim_grant_blocks(vmf->vma->vm_mm, GIGABYTE_BLOCKS))
		return end_install(fault, &install, MMSHIM_FAILED);

	return end_install(fault, &install,
			   mmshim_install(vmf->vma, vmf->address & PUD_MASK, table_of(vmf),
					  &install));
}

static bool try_gigabyte(struct reserve_fault *fault)
{
	struct vm_fault *vmf = fault->vmf;
	struct mutex *lock = &gigabyte_locks[hash_ptr(table_of(vmf), GIGABYTE_LOCK_BITS)];
	bool empty, filled;

	mutex_lock(lock);
	empty = mmshim_pmds_empty(table_of(vmf), PTRS_PER_PMD);
	filled = empty && fill_gigabyte(fault);
	mutex_unlock(lock);

	if (!empty)
		return !pmd_none(pmdp_get_lockless(vmf->pmd));

	if (filled && mmshim_leaf_attach(vmf->vma, vmf->address & PUD_MASK) == MMSHIM_DONE)
		count_vm_event(THP_PUD_FAULT_ALLOC);
	else
		count_vm_event(THP_PUD_FAULT_FALLBACK);
	return filled;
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
	struct reserve_fault fault = {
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

	done = (!interleaved && wants_gigabyte(vmf) && try_gigabyte(&fault)) ||
	       fill_region(&fault, gfp);
	mmshim_pool_put(fault.pool);
	return done;
}

void __init mmshim_fault_init(void)
{
	int i;

	for (i = 0; i < ARRAY_SIZE(gigabyte_locks); i++)
		mutex_init(&gigabyte_locks[i]);
}
