// SPDX-License-Identifier: GPL-2.0
/*
 * Making a huge page of base pages that already lie in one block, in order.
 *
 * The PMD is cleared as for a collapse. Then each page's refcount is frozen and
 * it is reset as if it were freed, and the block is prepared as if it were
 * allocated. So a PFN walker that holds no reference sees nothing that the
 * page allocator would not show it too.
 */
#include <linux/highmem.h>
#include <linux/ksm.h>
#include <linux/memcontrol.h>
#include <linux/migrate.h>
#include <linux/mmu_notifier.h>
#include <linux/page_owner.h>
#include <linux/pagemap.h>
#include <linux/pgalloc_tag.h>
#include <linux/rmap.h>
#include <linux/swap.h>
#include <asm/pgalloc.h>
#include <asm/tlb.h>

#include "../../internal.h"
#include "move.h"

struct fusion {
	struct mm_struct *mm;
	struct mmshim_item *item;
	unsigned long frame;
	unsigned int nr_holes;			/* before any split made more */
	bool has_large;
	DECLARE_BITMAP(holes, BLOCK_FRAMES);
	DECLARE_BITMAP(claimed, BLOCK_FRAMES);	/* of the holes: we own the frame */
};

static struct folio *nth_folio(struct fusion *fusion, unsigned int i)
{
	return pfn_folio(fusion->frame + i);
}

static unsigned long nth_addr(struct fusion *fusion, unsigned int i)
{
	return fusion->item->addr + i * PAGE_SIZE;
}

/* Notes the holes. Large folios are split, but only after a first pass has checked every PTE. */
static enum mmshim_status scan_ptes(struct fusion *fusion, struct vm_area_struct *vma,
				    bool split)
{
	enum mmshim_status status;
	struct folio *folio;
	unsigned long frame;
	unsigned int i;

	for (i = 0; i < BLOCK_FRAMES; i++) {
		status = mmshim_get_page(vma, nth_addr(fusion, i), &folio, &frame);
		__assign_bit(i, fusion->holes, status == MMSHIM_UNMAPPED);
		if (status == MMSHIM_UNMAPPED)
			continue;
		if (status != MMSHIM_DONE)
			return status;

		if (frame != fusion->frame + i || folio_test_ksm(folio) ||
		    folio_likely_mapped_shared(folio)) {
			status = MMSHIM_SCATTERED;
		} else if (mmshim_folio_huge(folio)) {
			status = MMSHIM_ALREADY_HUGE;
		} else if (split && folio_test_large(folio)) {
			status = mmshim_split(folio);
			folio = NULL;
			/* The page may be a hole now. */
			i--;
		} else if (folio_test_large(folio)) {
			fusion->has_large = true;
		}
		if (folio)
			folio_put(folio);
		if (status != MMSHIM_DONE)
			return status;
	}
	return bitmap_full(fusion->holes, BLOCK_FRAMES) ? MMSHIM_SCATTERED : MMSHIM_DONE;
}

static enum mmshim_status find_holes(struct fusion *fusion)
{
	struct vm_area_struct *vma;
	enum mmshim_status status;

	if (mmap_read_lock_killable(fusion->mm))
		return MMSHIM_BUSY;
	vma = vma_lookup(fusion->mm, fusion->item->addr);
	status = mmshim_check_vma(vma, fusion->item->addr + PMD_SIZE) ?:
		 scan_ptes(fusion, vma, false);
	fusion->nr_holes = bitmap_weight(fusion->holes, BLOCK_FRAMES);
	if (status == MMSHIM_DONE && fusion->nr_holes > fusion->item->max_holes)
		status = MMSHIM_TOO_MANY_HOLES;
	if (status == MMSHIM_DONE && fusion->has_large)
		status = scan_ptes(fusion, vma, true);
	mmap_read_unlock(fusion->mm);
	return status;
}

/* Takes the frame of hole @i if it is free, or else isolates its occupant. */
static enum mmshim_status claim_hole(struct fusion *fusion, unsigned int i,
				     struct mmshim_eviction *eviction)
{
	enum mmshim_status status;
	struct folio *occupant;

	status = mmshim_get_occupant(fusion->frame + i, &occupant);
	if (occupant) {
		if (folio_maybe_dma_pinned(occupant))
			status = MMSHIM_PINNED;
		else
			mmshim_evict_folio(eviction, occupant);
		folio_put(occupant);
	} else if (status == MMSHIM_DONE &&
		   mmshim_alloc_at(pfn_to_page(fusion->frame + i), 0, false)) {
		__set_bit(i, fusion->claimed);
	}
	return status == MMSHIM_BUSY ? MMSHIM_DONE : status;
}

static enum mmshim_status claim_holes(struct fusion *fusion)
{
	struct mmshim_eviction eviction = {
		.start = fusion->frame,
		.end = fusion->frame + BLOCK_FRAMES,
		.folios = LIST_HEAD_INIT(eviction.folios),
	};
	enum mmshim_status status = MMSHIM_DONE, evicted = MMSHIM_DONE;
	unsigned int i, round;

	if (fusion->nr_holes && !mmshim_zone_has_room(fusion->frame, 0, fusion->nr_holes))
		return MMSHIM_NO_MEMORY;

	for (round = 0; round < MMSHIM_MOVE_ROUNDS; round++) {
		for_each_andnot_bit(i, fusion->holes, fusion->claimed, BLOCK_FRAMES)
			status = status ?: claim_hole(fusion, i, &eviction);
		if (status != MMSHIM_DONE) {
			putback_movable_pages(&eviction.folios);
			return status;
		}
		if (bitmap_equal(fusion->holes, fusion->claimed, BLOCK_FRAMES))
			return MMSHIM_DONE;

		evicted = mmshim_evict_finish(&eviction);
		drain_all_pages(page_zone(pfn_to_page(fusion->frame)));
	}
	return evicted ?: MMSHIM_BUSY;
}

static enum mmshim_status prepare_holes(struct fusion *fusion, u32 flags)
{
	gfp_t gfp = flags & MMSHIM_PROMOTE_NO_RECLAIM ? GFP_TRANSHUGE_LIGHT : GFP_TRANSHUGE;
	unsigned int i;

	for_each_set_bit(i, fusion->claimed, BLOCK_FRAMES) {
		/* Unlike a huge page's, a base page's charge could end in an OOM kill. */
		if (mem_cgroup_charge(nth_folio(fusion, i), fusion->mm, gfp | __GFP_RETRY_MAYFAIL))
			return MMSHIM_CGROUP_FULL;
		if (!want_init_on_alloc(gfp))
			clear_highpage(pfn_to_page(fusion->frame + i));
		cond_resched();
	}
	return MMSHIM_DONE;
}

/* Locks, isolates and freezes a page, and removes it from the rmap. */
static enum mmshim_status freeze_mapped_page(struct folio *folio, struct vm_area_struct *vma,
					     unsigned long addr)
{
	enum mmshim_status status = MMSHIM_BUSY;

	if (folio_test_large(folio) || !folio_trylock(folio))
		return MMSHIM_BUSY;

	if (folio_test_writeback(folio))
		goto unlock;
	if (folio_test_ksm(folio) || folio_mapcount(folio) != 1 ||
	    (folio_test_swapcache(folio) && !folio_free_swap(folio))) {
		status = MMSHIM_SCATTERED;
		goto unlock;
	}
	if (mmshim_folio_pinned(folio, 0)) {
		status = MMSHIM_PINNED;
		goto unlock;
	}
	if (!folio_isolate_lru(folio))
		goto unlock;

	/* munlock takes a reference, so this cannot wait until the refcount is frozen. */
	folio_remove_rmap_pte(folio, &folio->page, vma);
	if (vma->vm_flags & VM_LOCKED)
		mlock_drain_local();
	if (folio_ref_freeze(folio, 2))
		return MMSHIM_DONE;

	folio_add_anon_rmap_pte(folio, &folio->page, vma, addr, RMAP_NONE);
	folio_putback_lru(folio);
unlock:
	folio_unlock(folio);
	return status;
}

static enum mmshim_status freeze_subpage(struct fusion *fusion, struct vm_area_struct *vma,
					 unsigned int i, pte_t entry)
{
	bool hole = pte_none(entry) || (pte_present(entry) && is_zero_pfn(pte_pfn(entry)));
	struct page *page = pfn_to_page(fusion->frame + i);

	if (hole != test_bit(i, fusion->claimed) ||
	    (!hole && (!pte_present(entry) || pte_pfn(entry) != fusion->frame + i)))
		return MMSHIM_BUSY;
	if (PageHWPoison(page))
		return MMSHIM_POISONED;

	if (hole)
		return page_ref_freeze(page, 1) ? MMSHIM_DONE : MMSHIM_BUSY;
	return freeze_mapped_page(page_folio(page), vma, nth_addr(fusion, i));
}

static void unfreeze_subpage(struct fusion *fusion, struct vm_area_struct *vma, unsigned int i)
{
	struct folio *folio = nth_folio(fusion, i);

	if (test_bit(i, fusion->claimed)) {
		folio_ref_unfreeze(folio, 1);
		return;
	}

	folio_ref_unfreeze(folio, 2);
	folio_putback_lru(folio);
	if (vma->vm_flags & VM_LOCKED)
		lru_add_drain();
	folio_add_anon_rmap_pte(folio, &folio->page, vma, nth_addr(fusion, i), RMAP_NONE);
	folio_unlock(folio);
}

/* A folio has one cgroup, and charges cannot move once we are committed. */
static bool same_memcg(struct fusion *fusion)
{
	unsigned int i;

	for (i = 1; i < BLOCK_FRAMES; i++)
		if (folio_memcg(nth_folio(fusion, i)) != folio_memcg(nth_folio(fusion, 0)))
			return false;
	return true;
}

static enum mmshim_status freeze_subpages(struct fusion *fusion, struct vm_area_struct *vma,
					  pte_t *table)
{
	enum mmshim_status status = MMSHIM_DONE;
	unsigned int nr_frozen;

	for (nr_frozen = 0; nr_frozen < BLOCK_FRAMES; nr_frozen++) {
		status = freeze_subpage(fusion, vma, nr_frozen, ptep_get(table + nr_frozen));
		if (status != MMSHIM_DONE)
			break;
	}
	if (status == MMSHIM_DONE && !same_memcg(fusion))
		status = MMSHIM_SCATTERED;

	while (status != MMSHIM_DONE && nr_frozen--)
		unfreeze_subpage(fusion, vma, nr_frozen);
	return status;
}

/* Resets the struct page as free_pages_prepare() would, but keeps its memcg charge. */
static void reset_subpage(struct folio *folio, bool keep_cgroup)
{
	struct page *page = &folio->page;

	if (folio_test_clear_mlocked(folio))
		zone_stat_sub_folio(folio, NR_MLOCK);
	if (folio_test_locked(folio))
		folio_unlock(folio);
#ifdef CONFIG_MEMCG
	if (!keep_cgroup) {
		mem_cgroup_put(folio_memcg(folio));
		folio->memcg_data = 0;
	}
#endif
	WRITE_ONCE(folio->mapping, NULL);
	set_mask_bits(&folio->flags, PAGE_FLAGS_CHECK_AT_PREP, 0);
	page_cpupid_reset_last(page);
	reset_page_owner(page, 0);
	pgalloc_tag_sub(page, 1);
}

static struct folio *prep_huge_folio_noprof(struct page *head)
{
	prep_compound_page(head, HPAGE_PMD_ORDER);
	set_page_owner(head, HPAGE_PMD_ORDER, GFP_TRANSHUGE_LIGHT);
	pgalloc_tag_add(head, current, HPAGE_PMD_NR);
	page_rmappable_folio(head);
	page_ref_unfreeze(head, 1);
	return page_folio(head);
}

/* Turns the frozen pages into one PMD-order folio. This cannot be undone. */
static struct folio *merge(struct fusion *fusion, pte_t *table)
{
	unsigned int i;

	for (i = 0; i < BLOCK_FRAMES; i++) {
		pte_t entry = ptep_get(table + i);

		if (!pte_none(entry)) {
			ksm_might_unmap_zero_page(fusion->mm, entry);
			ptep_clear(fusion->mm, nth_addr(fusion, i), table + i);
		}
		reset_subpage(nth_folio(fusion, i), i == 0);
	}

	fusion->item->pages = fusion->nr_holes;
	add_mm_counter(fusion->mm, MM_ANONPAGES, bitmap_weight(fusion->claimed, BLOCK_FRAMES));
	bitmap_zero(fusion->claimed, BLOCK_FRAMES);
	return alloc_hooks(prep_huge_folio_noprof(pfn_to_page(fusion->frame)));
}

/* After this, no CPU, guest or GUP-fast reaches the pages through the table. */
static pmd_t clear_pmd_and_flush(struct vm_area_struct *vma, unsigned long addr, pmd_t *pmd)
{
	struct mmu_notifier_range range;
	spinlock_t *ptl;	/* of the PMD */
	pmd_t old;

	mmu_notifier_range_init(&range, MMU_NOTIFY_CLEAR, 0, vma->vm_mm, addr, addr + PMD_SIZE);
	mmu_notifier_invalidate_range_start(&range);
	ptl = pmd_lock(vma->vm_mm, pmd);
	old = pmdp_collapse_flush(vma, addr, pmd);
	spin_unlock(ptl);
	mmu_notifier_invalidate_range_end(&range);
	tlb_remove_table_sync_one();
	return old;
}

static enum mmshim_status replace_table(struct fusion *fusion, struct vm_area_struct *vma,
					pmd_t *pmd)
{
	unsigned long addr = fusion->item->addr;
	enum mmshim_status status = MMSHIM_BUSY;
	pmd_t old = clear_pmd_and_flush(vma, addr, pmd);
	struct folio *block = NULL;
	spinlock_t *ptl;	/* of the table, then of the PMD */
	pte_t *table;

	table = pte_offset_map_lock(fusion->mm, &old, addr, &ptl);
	if (table) {
		status = freeze_subpages(fusion, vma, table);
		if (status == MMSHIM_DONE)
			block = merge(fusion, table);
		pte_unmap_unlock(table, ptl);
	}

	ptl = pmd_lock(fusion->mm, pmd);
	if (block)
		mmshim_map_block(vma, addr, pmd, block, pmd_pgtable(old));
	else
		pmd_populate(fusion->mm, pmd, pmd_pgtable(old));
	spin_unlock(ptl);
	return status;
}

static enum mmshim_status fuse_locked(struct fusion *fusion)
{
	unsigned long addr = fusion->item->addr;
	struct vm_area_struct *vma = vma_lookup(fusion->mm, addr);
	enum mmshim_status status = mmshim_check_vma(vma, addr + PMD_SIZE);
	pmd_t *pmd, entry;

	if (status != MMSHIM_DONE)
		return status;
	/* The caller's checks passed, so a retry will tell what has changed. */
	if (!vma->anon_vma || !(vma->vm_flags & VM_WRITE) ||
	    !thp_vma_allowable_order(vma, vma->vm_flags, 0, PMD_ORDER))
		return MMSHIM_BUSY;

	vma_start_write(vma);
	anon_vma_lock_write(vma->anon_vma);
	pmd = mm_find_pmd(fusion->mm, addr);
	entry = pmd ? pmdp_get_lockless(pmd) : __pmd(0);
	if (pmd_present(entry) && !pmd_trans_huge(entry))
		status = replace_table(fusion, vma, pmd);
	else
		status = MMSHIM_BUSY;
	anon_vma_unlock_write(vma->anon_vma);
	return status;
}

/**
 * mmshim_fuse() - promote a region without a copy
 * @mm: its address space, whose mmap_lock is not held
 * @placement: the region, its limit on holes, and the block
 * @flags: MMSHIM_PROMOTE_NO_RECLAIM, for the charge of the holes
 *
 * Return: MMSHIM_DONE; MMSHIM_SCATTERED if only a copy can do it, because the
 * pages lie elsewhere, are shared or belong to several cgroups; or a refusal.
 */
enum mmshim_status mmshim_fuse(struct mm_struct *mm, struct mmshim_placement *placement,
			       u32 flags)
{
	struct fusion fusion = { .mm = mm, .item = &placement->item, .frame = placement->frame };
	enum mmshim_status status;
	unsigned int i;

	status = find_holes(&fusion) ?: claim_holes(&fusion) ?: prepare_holes(&fusion, flags);
	if (status == MMSHIM_DONE) {
		lru_add_drain();
		if (mmap_write_lock_killable(mm)) {
			status = MMSHIM_BUSY;
		} else {
			status = fuse_locked(&fusion);
			mmap_write_unlock(mm);
		}
	}

	for_each_set_bit(i, fusion.claimed, BLOCK_FRAMES)
		folio_put(nth_folio(&fusion, i));
	return status;
}
