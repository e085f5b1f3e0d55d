// SPDX-License-Identifier: GPL-2.0
/*
 * Reading the page table of one region. Scan, promote and demote all look
 * through this, so they agree on what is a hole and what is shared.
 */
#include <linux/bitmap.h>
#include <linux/mmu_notifier.h>
#include <linux/page_idle.h>
#include <linux/swap.h>
#include <linux/swapops.h>
#include <linux/userfaultfd_k.h>

#include "mmshim.h"

#define SCAN_AGE_FLAGS	(MMSHIM_SCAN_ACCESSED | MMSHIM_SCAN_CLEAR)

bool mmshim_vma_suitable(struct vm_area_struct *vma)
{
	return vma_is_anonymous(vma) &&
	       !(vma->vm_flags & (VM_SHARED | VM_SPECIAL | VM_SHADOW_STACK));
}

static u16 mapping_flags(struct vm_area_struct *vma, unsigned long addr)
{
	u16 flags = 0;

	if (vma->vm_flags & VM_NOHUGEPAGE)
		flags |= MMSHIM_REGION_NOHUGEPAGE;
	if (vma->vm_flags & VM_GROWSDOWN)
		flags |= MMSHIM_REGION_GROWSDOWN;
	if (userfaultfd_armed(vma))
		flags |= MMSHIM_REGION_USERFAULTFD;
	if (!(vma->vm_flags & VM_WRITE))
		flags |= MMSHIM_REGION_READ_ONLY;
	if (vma->vm_flags & VM_LOCKED)
		flags |= MMSHIM_REGION_LOCKED;
	if (vma->vm_flags & VM_EXEC)
		flags |= MMSHIM_REGION_EXECUTABLE;
	if (IS_ALIGNED(addr, PUD_SIZE) && addr + PUD_SIZE <= vma->vm_end)
		flags |= MMSHIM_REGION_HEAD;
	return flags;
}

static void count_folio(struct mmshim_region_info *info, struct folio *folio,
			unsigned int nr_pages, bool dirty)
{
	struct mmshim_region *region = &info->region;
	u16 *pages = info->node_pages;
	int nid = folio_nid(folio);

	region->present += nr_pages;
	/* As smaps counts LazyFree: a write since MADV_FREE shows only in the entry. */
	if (!folio_test_swapbacked(folio) && !dirty && !folio_test_dirty(folio))
		region->lazy_free += nr_pages;
	/* Exact under a huge entry, and the same test that collapse applies. */
	if (folio_likely_mapped_shared(folio))
		region->shared += nr_pages;
	if (folio_test_ksm(folio))
		region->flags |= MMSHIM_REGION_KSM;

	if (!pages)
		return;
	pages[nid] += nr_pages;
	if (region->node == NUMA_NO_NODE || pages[nid] > pages[region->node])
		region->node = nid;
}

static void count_non_present(struct mmshim_region_info *info, swp_entry_t entry)
{
	if (is_migration_entry(entry))
		info->region.present++;
	else if (is_hwpoison_entry(entry) || is_poisoned_swp_entry(entry))
		info->poisoned = true;
	else if (!is_pte_marker_entry(entry))
		info->region.swapped++;
}

/*
 * We share the accessed bit with reclaim, as page_idle and DAMON do. When we
 * clear it, PG_young tells reclaim; when reclaim clears it, it clears PG_idle.
 */
static bool note_young(struct folio *folio, bool young)
{
	if (young)
		folio_set_young(folio);
	return young;
}

/* A large folio has one PG_idle, so set none until all have been read. */
static void mark_table_idle(struct vm_area_struct *vma, unsigned long addr,
			    pte_t *pte)
{
	struct folio *folio;
	int i;

	for (i = 0; i < PTRS_PER_PTE; i++, pte++, addr += PAGE_SIZE) {
		pte_t entry = ptep_get(pte);

		folio = pte_present(entry) ? vm_normal_folio(vma, addr, entry) : NULL;
		if (folio)
			folio_set_idle(folio);
	}
}

static bool pte_was_young(struct mmshim_region_info *info,
			  struct vm_area_struct *vma, unsigned long addr,
			  pte_t *pte, struct folio *folio)
{
	if (!(info->flags & MMSHIM_SCAN_CLEAR))
		return pte_young(ptep_get(pte)) ||
		       mmu_notifier_test_young(vma->vm_mm, addr);

	return note_young(folio, ptep_clear_young_notify(vma, addr, pte));
}

static bool pmd_was_young(struct mmshim_region_info *info,
			  struct vm_area_struct *vma, unsigned long addr,
			  pmd_t *pmd, struct folio *folio)
{
	bool leaf = IS_ENABLED(CONFIG_MMSHIM_GIGANTIC) &&
		    (info->region.flags & MMSHIM_REGION_GIGANTIC);
	bool young;
	int i;

	if (info->flags & MMSHIM_SCAN_CLEAR) {
		if (leaf)
			young = mmshim_leaf_clear_young(pmd);
		else
			young = pmdp_clear_young_notify(vma, addr, pmd);
		note_young(folio, young);
		folio_set_idle(folio);
		return young;
	}

	young = pmd_young(pmdp_get(pmd)) || (leaf && mmshim_leaf_young(pmd));
	if (!mm_has_notifiers(vma->vm_mm))
		return young;

	/* A guest may map our huge page with small entries. */
	for (i = 0; i < HPAGE_PMD_NR && !young; i++, addr += PAGE_SIZE)
		young = mmu_notifier_test_young(vma->vm_mm, addr);
	return young;
}

static void scan_huge_pmd(struct mmshim_region_info *info,
			  struct vm_area_struct *vma, unsigned long addr,
			  pmd_t *pmd)
{
	struct mmshim_region *region = &info->region;
	pmd_t entry = pmdp_get(pmd);
	struct folio *folio;
	bool idle;

	if (is_huge_zero_pmd(entry))
		return;

	region->page_shift = PMD_SHIFT;
	if (!pmd_present(entry)) {
		/* Under migration: still resident, but the folio must not be touched. */
		region->present = HPAGE_PMD_NR;
		return;
	}

	if (IS_ENABLED(CONFIG_MMSHIM_GIGANTIC) && mmshim_leaf_covers(pmd))
		region->flags |= MMSHIM_REGION_GIGANTIC;

	folio = pmd_folio(entry);
	count_folio(info, folio, HPAGE_PMD_NR, pmd_dirty(entry));
	if (!(info->flags & SCAN_AGE_FLAGS))
		return;

	idle = folio_test_idle(folio);
	if (pmd_was_young(info, vma, addr, pmd, folio) || !idle)
		region->accessed = HPAGE_PMD_NR;
}

static void scan_pte_table(struct mmshim_region_info *info,
			   struct vm_area_struct *vma, unsigned long addr,
			   pte_t *pte)
{
	struct mmshim_region *region = &info->region;
	DECLARE_BITMAP(accessed, PTRS_PER_PTE) = {};
	struct folio *folio;
	int i;

	for (i = 0; i < PTRS_PER_PTE; i++, pte++, addr += PAGE_SIZE) {
		pte_t entry = ptep_get(pte);

		if (pte_none(entry))
			continue;
		if (!pte_present(entry)) {
			count_non_present(info, pte_to_swp_entry(entry));
			continue;
		}
		if (is_zero_pfn(pte_pfn(entry))) {
			info->zero_mapped++;
			continue;
		}

		folio = vm_normal_folio(vma, addr, entry);
		if (!folio)
			continue;
		count_folio(info, folio, 1, pte_dirty(entry));
		if (!(info->flags & SCAN_AGE_FLAGS))
			continue;

		if (pte_was_young(info, vma, addr, pte, folio) ||
		    !folio_test_idle(folio)) {
			__set_bit(i, accessed);
			region->accessed++;
		}
	}

	if (!region->accessed)
		return;
	for (i = 1; i < PTRS_PER_PTE; i++)
		region->edges += test_bit(i - 1, accessed) != test_bit(i, accessed);
}

/**
 * mmshim_region_info() - describe one region
 * @info: says what is wanted, and receives the answer
 * @vma: a suitable VMA that holds the whole region, with mmap_lock held
 * @addr: the region's address
 * @pmd: its entry, or NULL if an upper level is empty
 */
void mmshim_region_info(struct mmshim_region_info *info, struct vm_area_struct *vma,
			unsigned long addr, pmd_t *pmd)
{
	struct mmshim_region *region = &info->region;
	spinlock_t *ptl;	/* of the huge entry, or of the table */
	pte_t *pte;

	*region = (struct mmshim_region) {
		.addr = addr,
		.flags = mapping_flags(vma, addr),
		.node = NUMA_NO_NODE,
		.page_shift = PAGE_SHIFT,
	};
	info->zero_mapped = 0;
	info->poisoned = false;
	if (info->node_pages)
		memset16(info->node_pages, 0, nr_node_ids);

	/* A fault, a split or a zap may change the entry's kind under us. */
	while (pmd && !pmd_none(pmdp_get_lockless(pmd))) {
		ptl = pmd_trans_huge_lock(pmd, vma);
		if (ptl) {
			scan_huge_pmd(info, vma, addr, pmd);
			spin_unlock(ptl);
			break;
		}

		pte = pte_offset_map_lock(vma->vm_mm, pmd, addr, &ptl);
		if (pte) {
			scan_pte_table(info, vma, addr, pte);
			if (info->flags & MMSHIM_SCAN_CLEAR)
				mark_table_idle(vma, addr, pte);
			pte_unmap_unlock(pte, ptl);
			break;
		}
	}

	info->stale_tlb = (info->flags & MMSHIM_SCAN_CLEAR) && region->accessed;
	if (!(info->flags & MMSHIM_SCAN_ACCESSED)) {
		region->accessed = 0;
		region->edges = 0;
	}
}
