// SPDX-License-Identifier: GPL-2.0
/*
 * MMSHIM_IOC_PROMOTE: collapse regions into huge pages, on the caller's terms.
 */
#include <linux/sched/coredump.h>

#include "../collapse.h"
#include "pool.h"

/* Returns MMSHIM_DONE if a collapse is worth allocating for. */
enum mmshim_status mmshim_may_collapse(struct vm_area_struct *vma,
				       const struct mmshim_region_info *info,
				       const struct mmshim_item *item)
{
	const struct mmshim_region *region = &info->region;

	if (region->page_shift == PMD_SHIFT)
		return MMSHIM_ALREADY_HUGE;
	if (test_bit(MMF_DISABLE_THP, &vma->vm_mm->flags) || thp_disabled_by_hw())
		return MMSHIM_THP_DISABLED;
	if (region->flags & MMSHIM_REGION_NOHUGEPAGE)
		return MMSHIM_NOHUGEPAGE;
	if (region->flags & MMSHIM_REGION_READ_ONLY)
		return MMSHIM_READ_ONLY;
	if (info->poisoned)
		return MMSHIM_POISONED;
	if (region->swapped)
		return MMSHIM_SWAPPED;
	if (HPAGE_PMD_NR - region->present > item->max_holes)
		return MMSHIM_TOO_MANY_HOLES;
	if (region->shared > item->max_shared)
		return MMSHIM_SHARED;
	return MMSHIM_DONE;
}

static enum mmshim_status to_status(enum scan_result result)
{
	switch (result) {
	case SCAN_SUCCEED:
		return MMSHIM_DONE;
	case SCAN_PMD_MAPPED:
		return MMSHIM_ALREADY_HUGE;
	case SCAN_PMD_NONE:
	case SCAN_VMA_NULL:
	case SCAN_ADDRESS_RANGE:
		return MMSHIM_UNMAPPED;
	case SCAN_PAGE_ANON:
	case SCAN_PAGE_NULL:
		return MMSHIM_UNSUITABLE;
	case SCAN_ANY_PROCESS:
		return MMSHIM_THP_DISABLED;
	case SCAN_PTE_UFFD_WP:
		return MMSHIM_USERFAULTFD;
	case SCAN_PAGE_RO:
		return MMSHIM_READ_ONLY;
	case SCAN_EXCEED_NONE_PTE:
		return MMSHIM_TOO_MANY_HOLES;
	case SCAN_EXCEED_SHARED_PTE:
		return MMSHIM_SHARED;
	case SCAN_PAGE_COUNT:
		return MMSHIM_PINNED;
	case SCAN_PAGE_LOCK:
	case SCAN_PAGE_LRU:
	case SCAN_DEL_PAGE_LRU:
	/* Under migration, or changed since the scan; a retry will tell how. */
	case SCAN_PTE_NON_PRESENT:
	case SCAN_PMD_NULL:
	case SCAN_VMA_CHECK:
		return MMSHIM_BUSY;
	case SCAN_ALLOC_HUGE_PAGE_FAIL:
		return MMSHIM_NO_MEMORY;
	case SCAN_CGROUP_CHARGE_FAIL:
		return MMSHIM_CGROUP_FULL;
	case SCAN_COPY_MC:
		return MMSHIM_POISONED;
	default:
		return MMSHIM_FAILED;
	}
}

/* Collapses into @loan's block, or a new page if none. Releases mmap_lock. */
enum mmshim_status mmshim_collapse(struct vm_area_struct *vma,
				   struct mmshim_item *item, u32 flags,
				   struct mmshim_loan *loan, bool may_be_empty)
{
	struct collapse_request request = {
		.max_holes = item->max_holes,
		.max_shared = item->max_shared,
		.no_reclaim = flags & MMSHIM_PROMOTE_NO_RECLAIM,
		.may_be_empty = may_be_empty,
		.nid = loan->nid,
		.folio = loan->block,
		.zeroed = loan->zeroed,
	};
	enum scan_result result = collapse_on_request(vma, item->addr, &request);

	if (result == SCAN_SUCCEED) {
		item->pages = request.holes;
		loan->used = loan->block;
	}
	loan->zeroed = request.zeroed;
	return to_status(result);
}

/* A region without holes gains nothing from a zeroed block. */
static struct mmshim_loan borrow(struct mmshim_pool *pool,
				 const struct mmshim_region *region, int nid)
{
	bool zeroed = region->present < HPAGE_PMD_NR;
	struct folio *block;

	block = mmshim_pool_lend_loose(pool, nid, ZONE_MOVABLE, zeroed);
	if (!block) {
		zeroed = !zeroed;
		block = mmshim_pool_lend_loose(pool, nid, ZONE_MOVABLE, zeroed);
	}
	return (struct mmshim_loan) { .block = block, .nid = nid, .zeroed = block && zeroed };
}

static enum mmshim_status promote(struct vm_area_struct *vma,
				  const struct mmshim_region_info *info,
				  struct mmshim_item *item, u32 flags)
{
	enum mmshim_status status = mmshim_may_collapse(vma, info, item);
	struct mmshim_job *job = mmshim_job_of(item);
	int nid = info->region.node;
	struct mmshim_loan loan;

	/* All of the region's pages are under migration. */
	if (status == MMSHIM_DONE && nid == NUMA_NO_NODE)
		status = MMSHIM_BUSY;
	if (status != MMSHIM_DONE) {
		mmap_read_unlock(vma->vm_mm);
		return status;
	}

	nid = mmshim_node_for(job->task, vma, item->addr, nid);
	loan = borrow(job->pool, &info->region, nid);
	status = mmshim_collapse(vma, item, flags, &loan, false);
	mmshim_end_loan(job->pool, &loan);
	return status;
}

int mmshim_promote(struct mmshim_pool *pool, struct mmshim_batch *arg)
{
	const struct mmshim_action action = {
		.flags = MMSHIM_PROMOTE_NO_RECLAIM,
		.max_limit = HPAGE_PMD_NR,
		.pool = pool,
		.act = promote,
	};

	return mmshim_run_batch(arg, &action);
}
