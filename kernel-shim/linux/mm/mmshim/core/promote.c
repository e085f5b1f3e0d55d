// SPDX-License-Identifier: GPL-2.0
/*
 * MMSHIM_IOC_PROMOTE: collapse regions into huge pages, on the caller's terms.
 */
#include <linux/sched/coredump.h>

#include "../../collapse.h"
#include "mmshim.h"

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

static enum mmshim_status promote(struct mmshim_job *job, struct vm_area_struct *vma,
				  const struct mmshim_region_info *info, struct mmshim_item *item)
{
	enum mmshim_status status = mmshim_may_collapse(vma, info, item);
	struct mmshim_loan loan = {};

	/* All of the region's pages are under migration. */
	if (status == MMSHIM_DONE && info->region.node == NUMA_NO_NODE)
		status = MMSHIM_BUSY;
	if (status != MMSHIM_DONE) {
		mmap_read_unlock(vma->vm_mm);
		return status;
	}

	loan.nid = mmshim_node_for(job->task, vma, item->addr, info->region.node);
	/* A region without holes gains nothing from a zeroed block. */
	if (IS_ENABLED(CONFIG_MMSHIM_RESERVE))
		mmshim_borrow_loose(job->client->pool, &loan, info->region.present < HPAGE_PMD_NR);
	status = mmshim_collapse(vma, item, job->flags, &loan, false);
	if (IS_ENABLED(CONFIG_MMSHIM_RESERVE))
		mmshim_end_loan(job->client->pool, &loan);
	return status;
}

int mmshim_promote(struct mmshim_client *client, void *data)
{
	static const struct mmshim_batch_ops ops = {
		.flags = MMSHIM_PROMOTE_NO_RECLAIM,
		.item_size = sizeof(struct mmshim_item),
		.valid = mmshim_item_valid,
		.run = mmshim_run_item,
		.max_limit = HPAGE_PMD_NR,
		.act = promote,
	};

	return mmshim_run_batch(client, data, &ops);
}
