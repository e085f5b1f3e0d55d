// SPDX-License-Identifier: GPL-2.0
/*
 * MMSHIM_IOC_PLACE: make a held block the huge page of a region, by collapse,
 * by migration or by filling, as the region's state requires.
 */
#include <linux/memcontrol.h>
#include <linux/migrate.h>
#include <linux/pagewalk.h>
#include <linux/rmap.h>
#include <linux/sched/mm.h>

#include "../../internal.h"
#include "physical.h"

/* Returns the huge page at @addr with a reference, or NULL if there is none. */
struct folio *mmshim_get_huge_page(struct vm_area_struct *vma, unsigned long addr)
{
	struct folio_walk fw;
	struct folio *folio = folio_walk_start(&fw, vma, addr, 0);

	if (!folio)
		return NULL;

	if (fw.level == FW_LEVEL_PMD)
		folio_get(folio);
	else
		folio = NULL;
	folio_walk_end(&fw, vma);
	return folio;
}

static struct folio *get_target_block(struct folio *source, unsigned long data)
{
	struct mmshim_loan *loan = (struct mmshim_loan *)data;

	/* The source was partly unmapped meanwhile, and migration has split it. */
	if (folio_order(source) != HPAGE_PMD_ORDER)
		return NULL;

	/* Migration copies before its last chance to fail. */
	loan->zeroed = false;
	loan->used = true;
	folio_get(loan->block);
	return loan->block;
}

static void put_target_block(struct folio *block, unsigned long data)
{
	struct mmshim_loan *loan = (struct mmshim_loan *)data;

	loan->used = false;
	folio_put(block);
}

/* Drops the caller's reference on @source. */
enum mmshim_status mmshim_migrate_into(struct folio *source, struct mmshim_loan *loan)
{
	enum mmshim_status status = MMSHIM_DONE;
	LIST_HEAD(folios);

	if (folio_likely_mapped_shared(source))
		status = MMSHIM_SHARED;
	else if (folio_maybe_dma_pinned(source))
		status = MMSHIM_PINNED;
	else if (!isolate_folio_to_list(source, &folios))
		status = MMSHIM_BUSY;
	folio_put(source);
	if (status != MMSHIM_DONE)
		return status;

	/* The MIGRATE_SYNC modes wait uninterruptibly for the folio lock. */
	migrate_pages(&folios, get_target_block, put_target_block, (unsigned long)loan,
		      MIGRATE_ASYNC, MR_MMSHIM, NULL);
	if (!loan->used)
		status = mmshim_why_unmoved(&folios);
	putback_movable_pages(&folios);
	return status;
}

static enum mmshim_status fill(struct vm_area_struct *vma, unsigned long addr,
			       struct mmshim_loan *loan, u32 flags)
{
	struct mmshim_install install = {
		.first = loan->block,
		.nr_blocks = 1,
		.gfp = flags & MMSHIM_PROMOTE_NO_RECLAIM ? GFP_TRANSHUGE_LIGHT : GFP_TRANSHUGE,
	};
	struct mem_cgroup *target, *caller;
	enum mmshim_status status;
	pmd_t *pmd;

	/* In a full cgroup, allocating the upper tables could end in an OOM kill. */
	pmd = mm_find_pmd(vma->vm_mm, addr);
	if (!pmd) {
		if (mem_cgroup_charge(loan->block, vma->vm_mm, install.gfp))
			return MMSHIM_CGROUP_FULL;
		mem_cgroup_uncharge(loan->block);
	}

	if (!loan->zeroed)
		mmshim_zero_block(loan->block);
	loan->zeroed = true;

	/* Charge the page tables to the target's memcg. */
	target = get_mem_cgroup_from_mm(vma->vm_mm);
	caller = set_active_memcg(target);
	pmd = pmd ?: mmshim_alloc_pmd(vma->vm_mm, addr);
	status = pmd ? mmshim_install(vma, addr, pmd, &install) : MMSHIM_NO_MEMORY;
	set_active_memcg(caller);
	mem_cgroup_put(target);

	loan->used = status == MMSHIM_DONE;
	return status;
}

/* For a region without a huge page. Releases mmap_lock. */
static enum mmshim_status collapse_or_fill(struct vm_area_struct *vma,
					   const struct mmshim_region_info *info,
					   struct mmshim_item *item,
					   struct mmshim_loan *loan, u32 flags)
{
	enum mmshim_status status = mmshim_may_collapse(vma, info, item);
	pmd_t *pmd = mm_find_pmd(vma->vm_mm, item->addr);

	if (status == MMSHIM_DONE && anon_vma_prepare(vma))
		status = MMSHIM_NO_MEMORY;
	if (status != MMSHIM_DONE)
		goto unlock;

	if (pmd && !mmshim_pmds_empty(pmd, 1)) {
		/* Collapse needs a PTE table, so split the huge zero PMD. */
		if (is_huge_zero_pmd(pmdp_get_lockless(pmd)))
			split_huge_pmd(vma, pmd, item->addr);
		status = mmshim_collapse(vma, item, flags, loan, true);
		/* A huge page that a fault made meanwhile is not in its place. */
		return status == MMSHIM_ALREADY_HUGE ? MMSHIM_BUSY : status;
	}

	/* The region may have been emptied since the scan. */
	if (item->max_holes < HPAGE_PMD_NR)
		status = MMSHIM_TOO_MANY_HOLES;
	else
		status = fill(vma, item->addr, loan, flags);
	if (status == MMSHIM_DONE)
		item->pages = HPAGE_PMD_NR;
unlock:
	mmap_read_unlock(vma->vm_mm);
	return status;
}

/* The caller ends the loan, whatever this returns. */
enum mmshim_status mmshim_borrow_fixed(struct mmshim_job *job, struct vm_area_struct *vma,
				       unsigned long frame, struct mmshim_loan *loan)
{
	struct mmshim_pool *pool = job->client->pool;

	loan->block = mmshim_pool_lend_fixed(pool, frame, &loan->zeroed);
	if (!loan->block)
		return mmshim_pool_fixed(pool, frame, frame + BLOCK_FRAMES).held ?
		       MMSHIM_BUSY : MMSHIM_NOT_HELD;

	return mmshim_node_allowed(job->task, vma, vma->vm_start, folio_nid(loan->block)) ?
	       MMSHIM_DONE : MMSHIM_WRONG_NODE;
}

/* Makes @loan's block the region's huge page. Releases mmap_lock. */
enum mmshim_status mmshim_place_loan(struct vm_area_struct *vma,
				     const struct mmshim_region_info *info,
				     struct mmshim_item *item,
				     struct mmshim_loan *loan, u32 flags)
{
	struct folio *source;

	if (info->region.page_shift != PMD_SHIFT)
		return collapse_or_fill(vma, info, item, loan, flags);

	source = mmshim_get_huge_page(vma, item->addr);
	mmap_read_unlock(vma->vm_mm);
	return source ? mmshim_migrate_into(source, loan) : MMSHIM_BUSY;
}

/* Returns MMSHIM_DONE if the huge page at @addr lies elsewhere than at @frame. */
static enum mmshim_status check_huge(struct vm_area_struct *vma, unsigned long addr,
				     unsigned long frame)
{
	struct folio *source = mmshim_get_huge_page(vma, addr);
	bool in_place;

	if (!source)
		return MMSHIM_BUSY;
	in_place = folio_pfn(source) == frame;
	folio_put(source);
	return in_place ? MMSHIM_ALREADY_HUGE : MMSHIM_DONE;
}

static enum mmshim_status place(struct mmshim_job *job, struct vm_area_struct *vma,
				const struct mmshim_region_info *info, struct mmshim_item *item)
{
	struct mmshim_placement *placement = container_of(item, struct mmshim_placement, item);
	enum mmshim_status status = MMSHIM_DONE;
	struct mmshim_loan loan = {};

	if (info->region.page_shift == PMD_SHIFT)
		status = check_huge(vma, item->addr, placement->frame);
	status = status ?: mmshim_borrow_fixed(job, vma, placement->frame, &loan);
	if (IS_ENABLED(CONFIG_MMSHIM_COALESCE) && status == MMSHIM_NOT_HELD &&
	    (job->flags & MMSHIM_PLACE_CLAIM))
		return mmshim_place_claiming(job, vma, info, placement);

	if (status == MMSHIM_DONE)
		status = mmshim_place_loan(vma, info, item, &loan, job->flags);
	else
		mmap_read_unlock(vma->vm_mm);

	mmshim_end_loan(job->client->pool, &loan);
	return status;
}

static bool placement_valid(const struct mmshim_batch_ops *ops, const void *data)
{
	const struct mmshim_placement *placement = data;

	return mmshim_item_valid(ops, data) && IS_ALIGNED(placement->frame, BLOCK_FRAMES);
}

static int run_placements(struct mmshim_job *job, void *items, u32 nr)
{
	if (IS_ENABLED(CONFIG_MMSHIM_GUESTS) && (job->flags & MMSHIM_PLACE_TRADE))
		return mmshim_place_trading(job, items, nr);
	return mmshim_run_item(job, items, nr);
}

int mmshim_place(struct mmshim_client *client, void *data)
{
	static const struct mmshim_batch_ops ops = {
		.flags = MMSHIM_PROMOTE_NO_RECLAIM |
			 (IS_ENABLED(CONFIG_MMSHIM_COALESCE) ? MMSHIM_PLACE_CLAIM : 0) |
			 (IS_ENABLED(CONFIG_MMSHIM_GUESTS) ? MMSHIM_PLACE_TRADE : 0),
		.item_size = sizeof(struct mmshim_placement),
		.valid = placement_valid,
		.run = run_placements,
		.max_limit = HPAGE_PMD_NR,
		.may_be_empty = true,
		.act = place,
	};
	struct mmshim_batch *arg = data;

	if ((arg->flags & ops.flags & MMSHIM_PLACE_TRADE) && arg->nr_items > MMSHIM_MAX_TRADES)
		return -E2BIG;
	return mmshim_run_batch(client, arg, &ops);
}
