// SPDX-License-Identifier: GPL-2.0
/*
 * Serving a fault with a whole gigabyte of the reserve.
 */
#include <linux/hash.h>

#include "leaf.h"

/* What a node must still have available once a gigabyte has become anonymous. */
#define HEADROOM	(GIGABYTE_FRAMES / 8)
#define GIGABYTE_LOCK_BITS	5

/*
 * Threads tend to touch new memory together. Unless they wait for the one
 * that is filling the gigabyte, their 2 MiB pages get in its way.
 */
static struct mutex gigabyte_locks[1 << GIGABYTE_LOCK_BITS];

/*
 * Can @pgdat do without a gigabyte of its reserve? Reclaim cannot have that
 * back, however little of it the process uses. Counted much as MemAvailable is.
 */
static bool node_can_spend_gigabyte(pg_data_t *pgdat)
{
	unsigned long available = mmshim_pools_count(pgdat->node_id) * BLOCK_FRAMES;
	int zone;

	for (zone = 0; zone < MAX_NR_ZONES; zone++)
		available += zone_page_state(&pgdat->node_zones[zone], NR_FREE_PAGES);
	available += (node_page_state(pgdat, NR_ACTIVE_FILE) +
		      node_page_state(pgdat, NR_INACTIVE_FILE)) / 2;

	return available >= pgdat->totalreserve_pages + GIGABYTE_FRAMES + HEADROOM;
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

static bool fill_gigabyte(struct mmshim_fault *fault)
{
	struct mmshim_install install = {
		.nr_blocks = GIGABYTE_BLOCKS,
		.gfp = GFP_TRANSHUGE_LIGHT,
		.below_high = true,
	};
	struct vm_fault *vmf = fault->vmf;
	enum mmshim_status status;

	/* Each block comes with a page table. */
	if (!mmshim_cgroup_has_room(vmf->vma->vm_mm, GIGABYTE_FRAMES + GIGABYTE_BLOCKS))
		return false;

	if (!node_can_spend_gigabyte(NODE_DATA(fault->nid)))
		return false;

	install.first = mmshim_pool_lend_gigabyte(fault->pool, fault->nid, fault->highest);
	if (!install.first)
		return false;
	if (!mmshim_grant_blocks(vmf->vma->vm_mm, GIGABYTE_BLOCKS))
		return mmshim_end_fault(fault, &install, MMSHIM_FAILED);

	status = mmshim_install(vmf->vma, vmf->address & PUD_MASK, table_of(vmf), &install);
	return mmshim_end_fault(fault, &install, status);
}

/* Returns whether the fault is over. */
bool mmshim_fault_gigabyte(struct mmshim_fault *fault)
{
	struct vm_fault *vmf = fault->vmf;
	struct mutex *lock = &gigabyte_locks[hash_ptr(table_of(vmf), GIGABYTE_LOCK_BITS)];
	bool empty, filled;

	if (!wants_gigabyte(vmf))
		return false;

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

static int __init init_gigabyte_locks(void)
{
	int i;

	for (i = 0; i < ARRAY_SIZE(gigabyte_locks); i++)
		mutex_init(&gigabyte_locks[i]);
	return 0;
}
subsys_initcall(init_gigabyte_locks);
