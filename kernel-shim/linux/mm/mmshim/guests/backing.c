// SPDX-License-Identifier: GPL-2.0
/*
 * The host's half of a trade: two regions of one mapping swap their huge pages.
 * It follows move_pages_huge_pmd(), which requires an empty destination.
 */
#include <linux/export.h>
#include <linux/mmu_notifier.h>
#include <linux/pagemap.h>
#include <linux/rmap.h>

#include <asm/kvm_mmshim.h>
#include <asm/pgalloc.h>

#include "guests.h"

/* One region. Without a folio it is empty. */
struct side {
	unsigned long addr;
	pmd_t *pmdp;
	pmd_t pmd;
	struct folio *folio;		/* locked, with a reference */
};

static bool under_leaf(const struct side *side)
{
	return IS_ENABLED(CONFIG_MMSHIM_GIGANTIC) && mmshim_leaf_covers(side->pmdp);
}

/* Any other reference may be a DMA pin or GUP, whose holder would see the swap. */
static bool is_exclusive(const struct side *side)
{
	struct folio *folio = side->folio;

	return !folio ||
	       (folio_test_anon(folio) && PageAnonExclusive(&folio->page) &&
		folio_test_swapbacked(folio) && !folio_test_swapcache(folio) &&
		!folio_contain_hwpoisoned_page(folio) &&
		folio_mapcount(folio) == 1 && folio_ref_count(folio) == 2);
}

static bool lock_region(struct mm_struct *mm, struct side *side)
{
	struct folio *folio;

	side->pmdp = mmshim_alloc_pmd(mm, side->addr);
	if (!side->pmdp)
		return false;

	guard(spinlock)(pmd_lockptr(mm, side->pmdp));
	side->pmd = pmdp_get(side->pmdp);
	if (pmd_none(side->pmd))
		return true;

	/* A 1 GiB leaf is worth more than a copy costs. */
	if (!pmd_trans_huge(side->pmd) || is_huge_zero_pmd(side->pmd) || under_leaf(side))
		return false;

	folio = pmd_folio(side->pmd);
	if (!folio_trylock(folio))
		return false;
	folio_get(folio);
	side->folio = folio;
	return is_exclusive(side);
}

static void unlock_region(struct side *side)
{
	if (side->folio) {
		folio_unlock(side->folio);
		folio_put(side->folio);
	}
}

/* Hardware may have set the accessed or dirty bit meanwhile. */
static bool is_unchanged(const struct side *side)
{
	pmd_t now = pmdp_get(side->pmdp);

	if (!side->folio)
		return pmd_none(now);
	return pmd_trans_huge(now) && pmd_pfn(now) == pmd_pfn(side->pmd) && !under_leaf(side);
}

static void unmap(struct vm_area_struct *vma, struct side *side)
{
	if (side->folio)
		side->pmd = pmdp_huge_clear_flush(vma, side->addr, side->pmdp);
}

static void restore(struct vm_area_struct *vma, const struct side *side)
{
	if (side->folio)
		set_pmd_at(vma->vm_mm, side->addr, side->pmdp, side->pmd);
}

static void map_at(struct vm_area_struct *vma, const struct side *from, const struct side *to)
{
	struct mm_struct *mm = vma->vm_mm;
	pmd_t pmd;

	if (!from->folio)
		return;
	if (!to->folio)
		pgtable_trans_huge_deposit(mm, to->pmdp,
					   pgtable_trans_huge_withdraw(mm, from->pmdp));

	folio_move_anon_rmap(from->folio, vma);
	from->folio->index = linear_page_index(vma, to->addr);
	pmd = mk_huge_pmd(&from->folio->page, vma->vm_page_prot);
	set_pmd_at(mm, to->addr, to->pmdp, pmd_mkwrite(pmd_mkdirty(pmd), vma));
}

static bool swap_entries(struct vm_area_struct *vma, struct side *a, struct side *b)
{
	if (!is_unchanged(a) || !is_unchanged(b))
		return false;

	/*
	 * Only once the entries are gone can GUP-fast take no new reference. A
	 * racing MADV_DONTNEED may skip the cleared PMDs, as if the guest had refaulted.
	 */
	unmap(vma, a);
	unmap(vma, b);
	if (!is_exclusive(a) || !is_exclusive(b)) {
		restore(vma, a);
		restore(vma, b);
		return false;
	}

	map_at(vma, a, b);
	map_at(vma, b, a);
	return true;
}

static bool swap_locked(struct vm_area_struct *vma, struct side *a, struct side *b)
{
	spinlock_t *first = pmd_lockptr(vma->vm_mm, a->pmdp);	/* by address */
	spinlock_t *second = pmd_lockptr(vma->vm_mm, b->pmdp);	/* or the same */
	bool swapped;

	if (first > second)
		swap(first, second);

	/* For rmap walks that take no folio lock. Both folios share this root. */
	anon_vma_lock_write(vma->anon_vma);
	spin_lock(first);
	if (second != first)
		spin_lock_nested(second, SINGLE_DEPTH_NESTING);

	swapped = swap_entries(vma, a, b);

	if (second != first)
		spin_unlock(second);
	spin_unlock(first);
	anon_vma_unlock_write(vma->anon_vma);
	return swapped;
}

static bool swap_sides(struct vm_area_struct *vma, struct side *a, struct side *b)
{
	struct mmu_notifier_range range_a, range_b;
	bool swapped;

	mmu_notifier_range_init(&range_a, MMU_NOTIFY_CLEAR, 0, vma->vm_mm,
				a->addr, a->addr + PMD_SIZE);
	mmu_notifier_range_init(&range_b, MMU_NOTIFY_CLEAR, 0, vma->vm_mm,
				b->addr, b->addr + PMD_SIZE);

	mmu_notifier_invalidate_range_start(&range_a);
	mmu_notifier_invalidate_range_start(&range_b);
	swapped = swap_locked(vma, a, b);
	mmu_notifier_invalidate_range_end(&range_b);
	mmu_notifier_invalidate_range_end(&range_a);
	return swapped;
}

/**
 * mmshim_swap_backing() - swap the contents of two regions without copying
 * @mm: the caller's address space
 * @from: a region that has a huge page
 * @to: another of the same mapping, that has one or is empty
 *
 * Return: whether they were swapped. Otherwise both are as they were.
 */
bool mmshim_swap_backing(struct mm_struct *mm, unsigned long from, unsigned long to)
{
	struct side a = { .addr = from }, b = { .addr = to };
	struct vm_area_struct *vma;
	bool swapped = false;

	if (!IS_ALIGNED(from | to, PMD_SIZE) || from == to || mmap_read_lock_killable(mm))
		return false;

	vma = vma_lookup(mm, min(from, to));
	if (mmshim_check_vma(vma, max(from, to) + PMD_SIZE) == MMSHIM_DONE &&
	    (vma->vm_flags & VM_WRITE) && lock_region(mm, &a) && a.folio && lock_region(mm, &b))
		swapped = swap_sides(vma, &a, &b);

	unlock_region(&b);
	unlock_region(&a);
	mmap_read_unlock(mm);
	return swapped;
}
EXPORT_SYMBOL_GPL(mmshim_swap_backing);
