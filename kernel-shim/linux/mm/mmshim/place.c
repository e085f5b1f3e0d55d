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
#include <linux/slab.h>

#include "../internal.h"
#include "pool.h"
#include "trade.h"

/* The huge pages of a MMSHIM_PLACE_TRADE batch, which move together at its end. */
struct mmshim_deferred {
	const struct mmshim_batch *batch;
	struct mmshim_trades trades;
	struct {
		u32 index;
		struct mmshim_placement placement;
		struct mmshim_loan loan;
	} items[MMSHIM_MAX_TRADES];
};

/* Returns the huge page at @addr with a reference, or NULL if there is none. */
static struct folio *get_huge_page(struct vm_area_struct *vma, unsigned long addr)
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
		      MIGRATE_ASYNC, MR_CONTIG_RANGE, NULL);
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

static enum mmshim_status borrow(struct mmshim_job *job, struct vm_area_struct *vma,
				 struct mmshim_loan *loan)
{
	unsigned long frame = job->placement.frame;

	loan->block = mmshim_pool_lend_fixed(job->pool, frame, &loan->zeroed);
	if (!loan->block)
		return mmshim_pool_fixed(job->pool, frame, frame + BLOCK_FRAMES).held ?
		       MMSHIM_BUSY : MMSHIM_NOT_HELD;

	return mmshim_node_allowed(job->task, vma, folio_nid(loan->block)) ?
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

	source = get_huge_page(vma, item->addr);
	mmap_read_unlock(vma->vm_mm);
	return source ? mmshim_migrate_into(source, loan) : MMSHIM_BUSY;
}

/* Returns MMSHIM_DONE if the huge page at @addr lies elsewhere than at @frame. */
static enum mmshim_status check_huge(struct vm_area_struct *vma, unsigned long addr,
				     unsigned long frame)
{
	struct folio *source = get_huge_page(vma, addr);
	bool in_place;

	if (!source)
		return MMSHIM_BUSY;
	in_place = folio_pfn(source) == frame;
	folio_put(source);
	return in_place ? MMSHIM_ALREADY_HUGE : MMSHIM_DONE;
}

/* Returns whether the region's huge page, and @loan with it, wait for the trade. */
static bool defer_trade(struct mmshim_job *job, struct vm_area_struct *vma,
			const struct mmshim_loan *loan)
{
	struct folio *source = get_huge_page(vma, job->placement.item.addr);
	struct mmshim_deferred *pending = job->deferred;
	unsigned int nr = pending->trades.nr;
	bool isolated;

	if (!source)
		return false;
	isolated = mmshim_trade_isolate(source);
	folio_put(source);
	if (!isolated)
		return false;

	folio_get(loan->block);
	pending->trades.items[nr] = (struct mmshim_trade) { .from = source, .to = loan->block };
	pending->items[nr].index = pending->batch->nr_done;
	pending->items[nr].placement = job->placement;
	pending->items[nr].loan = *loan;
	pending->trades.nr++;
	return true;
}

/* The deferred items were reported as MMSHIM_DONE, and now get their real status. */
static int trade_deferred(struct mmshim_deferred *pending, struct mmshim_pool *pool)
{
	const struct mmshim_batch *batch = pending->batch;
	struct mmshim_array array;
	unsigned int i;
	int err;

	mmshim_trade(&pending->trades);

	err = mmshim_array_init(&array, batch->items, batch->nr_items, batch->item_size,
				sizeof(struct mmshim_placement));
	for (i = 0; i < pending->trades.nr; i++) {
		struct mmshim_placement *placement = &pending->items[i].placement;
		struct mmshim_trade *trade = &pending->trades.items[i];
		struct mmshim_loan *loan = &pending->items[i].loan;

		loan->used = trade->status == MMSHIM_DONE;
		if (loan->used)
			loan->zeroed = false;
		else
			folio_put(loan->block);
		mmshim_end_loan(pool, loan);

		placement->item.status = trade->status;
		placement->item.pages = loan->used && !trade->copied ? HPAGE_PMD_NR : 0;
		err = err ?: mmshim_array_put(&array, pending->items[i].index, placement);
	}
	return err;
}

static enum mmshim_status place(struct vm_area_struct *vma,
				const struct mmshim_region_info *info,
				struct mmshim_item *item, u32 flags)
{
	struct mmshim_job *job = mmshim_job_of(item);
	unsigned long frame = job->placement.frame;
	enum mmshim_status status = MMSHIM_DONE;
	struct mmshim_loan loan = {};

	if (info->region.page_shift == PMD_SHIFT)
		status = check_huge(vma, item->addr, frame);
	status = status ?: borrow(job, vma, &loan);
	if (status == MMSHIM_NOT_HELD && (flags & MMSHIM_PLACE_CLAIM))
		return mmshim_place_claiming(vma, info, item, flags);

	if (status == MMSHIM_DONE && job->deferred && defer_trade(job, vma, &loan)) {
		mmap_read_unlock(vma->vm_mm);
		return MMSHIM_DONE;
	}

	if (status == MMSHIM_DONE)
		status = mmshim_place_loan(vma, info, item, &loan, flags);
	else
		mmap_read_unlock(vma->vm_mm);

	mmshim_end_loan(job->pool, &loan);
	return status;
}

int mmshim_place(struct mmshim_pool *pool, struct mmshim_batch *arg)
{
	struct mmshim_deferred *pending __free(kfree) = NULL;
	struct mmshim_action action = {
		.flags = MMSHIM_PROMOTE_NO_RECLAIM | MMSHIM_PLACE_CLAIM | MMSHIM_PLACE_TRADE,
		.max_limit = HPAGE_PMD_NR,
		.placements = true,
		.pool = pool,
		.act = place,
	};
	int err;

	if (!(arg->flags & MMSHIM_PLACE_TRADE))
		return mmshim_run_batch(arg, &action);

	if (arg->nr_items > MMSHIM_MAX_TRADES)
		return -E2BIG;
	pending = kzalloc(sizeof(*pending), GFP_KERNEL);
	if (!pending)
		return -ENOMEM;
	pending->batch = arg;
	action.deferred = pending;

	err = mmshim_run_batch(arg, &action);
	return trade_deferred(pending, pool) ?: err;
}
