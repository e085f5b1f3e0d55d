// SPDX-License-Identifier: GPL-2.0
/*
 * MMSHIM_IOC_ATTACH and MMSHIM_IOC_DETACH: map 512 huge pages that are already
 * in place with one 1 GiB leaf, or stop doing so. Nothing is copied.
 */
#include <linux/mmu_notifier.h>
#include <linux/pagemap.h>
#include <linux/rmap.h>
#include <linux/swap.h>
#include <linux/swapops.h>
#include <linux/userfaultfd_k.h>

#include "leaf.h"

static enum mmshim_status check_mapping(struct vm_area_struct *vma,
					unsigned long addr)
{
	if (addr < vma->vm_start || addr + PUD_SIZE > vma->vm_end)
		return MMSHIM_UNMAPPED;
	if (!mmshim_vma_suitable(vma) || (vma->vm_flags & VM_EXEC))
		return MMSHIM_UNSUITABLE;
	if (userfaultfd_armed(vma))
		return MMSHIM_USERFAULTFD;
	if (vma->vm_flags & VM_NOHUGEPAGE)
		return MMSHIM_NOHUGEPAGE;
	if (test_bit(MMF_DISABLE_THP, &vma->vm_mm->flags) || !mmshim_has(MMSHIM_CAP_GIGANTIC))
		return MMSHIM_THP_DISABLED;
	if (!(vma->vm_flags & VM_WRITE))
		return MMSHIM_READ_ONLY;
	return MMSHIM_DONE;
}

static enum mmshim_status check_layout(pmd_t *table)
{
	unsigned long first = 0;
	bool scattered = false;
	int i;

	for (i = 0; i < PTRS_PER_PMD; i++) {
		pmd_t pmd = pmdp_get(table + i);

		if (is_pmd_migration_entry(pmd))
			return MMSHIM_BUSY;
		if (!pmd_trans_huge(pmd) || is_huge_zero_pmd(pmd))
			return MMSHIM_NOT_HUGE;
		if (!i)
			first = ALIGN_DOWN(pmd_pfn(pmd), PUD_SIZE >> PAGE_SHIFT);
		scattered |= pmd_pfn(pmd) != first + i * HPAGE_PMD_NR;
	}
	return scattered ? MMSHIM_SCATTERED : MMSHIM_DONE;
}

/* Make a page that fork shared PageAnonExclusive again, as do_huge_pmd_wp_page() does. */
static enum mmshim_status make_exclusive(struct vm_area_struct *vma,
					 struct folio *folio)
{
	enum mmshim_status status = MMSHIM_PINNED;

	if (PageAnonExclusive(&folio->page))
		return MMSHIM_DONE;
	if (folio_likely_mapped_shared(folio))
		return MMSHIM_SHARED;
	if (!folio_trylock(folio))
		return MMSHIM_BUSY;

	if (folio_test_swapcache(folio) &&
	    folio_ref_count(folio) == 1 + folio_nr_pages(folio))
		folio_free_swap(folio);
	if (folio_ref_count(folio) == 1) {
		folio_move_anon_rmap(folio, vma);
		SetPageAnonExclusive(&folio->page);
		status = MMSHIM_DONE;
	} else if (folio_test_swapcache(folio)) {
		/* Under writeback, or another process has its swap entries. */
		status = folio_test_writeback(folio) ? MMSHIM_BUSY : MMSHIM_SHARED;
	}
	folio_unlock(folio);
	return status;
}

static enum mmshim_status make_pages_exclusive(struct vm_area_struct *vma, pmd_t *table)
{
	enum mmshim_status status = MMSHIM_DONE;
	int i;

	for (i = 0; i < PTRS_PER_PMD && status == MMSHIM_DONE; i++) {
		pmd_t pmd = pmdp_get(table + i);
		struct folio *folio = pmd_folio(pmd);

		if (folio_test_has_hwpoisoned(folio))
			return MMSHIM_POISONED;
		if (pmd_uffd_wp(pmd))
			return MMSHIM_USERFAULTFD;
		/* Dirtying a lazyfree folio would undo the process's MADV_FREE. */
		if (!folio_test_swapbacked(folio) && !pmd_dirty(pmd))
			return MMSHIM_BUSY;
		status = make_exclusive(vma, folio);
	}
	return status;
}

/*
 * Do what a NUMA hinting fault and then a write fault would. That only adds
 * permissions and sets both bits that hardware might set meanwhile, so the
 * entries need neither pmdp_invalidate() nor a TLB flush.
 */
static void make_pmds_writable(struct vm_area_struct *vma, unsigned long addr,
			       pmd_t *table)
{
	int i;

	for (i = 0; i < PTRS_PER_PMD; i++, addr += PMD_SIZE) {
		pmd_t pmd = pmd_modify(pmdp_get(table + i), vma->vm_page_prot);

		pmd = pmd_mkwrite(pmd_mkdirty(pmd_mkyoung(pmd)), vma);
		set_pmd_at(vma->vm_mm, addr, table + i, pmd);
	}
}

/* Sets @unprepared if the only obstacle needs mmshim_leaf_prepare(). */
static enum mmshim_status attach_locked(struct vm_area_struct *vma,
					unsigned long addr, pud_t *pudp,
					long *unprepared)
{
	pmd_t *table = pmd_offset(pudp, addr);
	enum mmshim_status status;
	unsigned long index;

	if (pud_shim_leaf(pudp_get(pudp)))
		return MMSHIM_ALREADY_HUGE;
	status = check_layout(table);
	if (status == MMSHIM_DONE)
		status = make_pages_exclusive(vma, table);
	if (status != MMSHIM_DONE)
		return status;

	index = mmshim_pmd_gigabyte(pmdp_get(table));
	if (!mmshim_leaf_ready(index, table)) {
		*unprepared = index;
		return MMSHIM_BUSY;
	}

	make_pmds_writable(vma, addr, table);
	mmshim_leaf_install(vma->vm_mm, addr, pudp);
	return MMSHIM_DONE;
}

static enum mmshim_status try_attach(struct vm_area_struct *vma,
				     unsigned long addr, pud_t *pudp,
				     long *unprepared)
{
	guard(spinlock)(pmd_lockptr(vma->vm_mm, pmd_offset(pudp, addr)));
	return attach_locked(vma, addr, pudp, unprepared);
}

/* KVM chooses the size of an entry only when it faults. */
static void refault_secondary_mmus(struct mm_struct *mm, unsigned long addr)
{
	struct mmu_notifier_range range;

	mmu_notifier_range_init(&range, MMU_NOTIFY_CLEAR, 0, mm, addr, addr + PUD_SIZE);
	mmu_notifier_invalidate_range_start(&range);
	mmu_notifier_invalidate_range_end(&range);
}

/**
 * mmshim_leaf_attach() - map a gigabyte of huge pages with one leaf
 * @vma: the VMA that holds the gigabyte
 * @addr: a PUD-aligned address
 *
 * Context: The caller holds mmap_lock or the VMA's lock for reading, and keeps
 * it. May sleep, for an RCU grace period if the frames just had another leaf.
 * Return: MMSHIM_DONE, or the obstacle.
 */
enum mmshim_status mmshim_leaf_attach(struct vm_area_struct *vma,
				      unsigned long addr)
{
	enum mmshim_status status = check_mapping(vma, addr);
	long unprepared = -1;
	pud_t *pudp;

	if (status != MMSHIM_DONE)
		return status;
	pudp = mmshim_find_pud(vma->vm_mm, addr);
	if (!pudp || !pud_present(pudp_get(pudp)))
		return MMSHIM_NOT_HUGE;

	status = try_attach(vma, addr, pudp, &unprepared);
	if (unprepared >= 0) {
		if (mmshim_leaf_prepare(unprepared))
			return MMSHIM_NO_MEMORY;
		status = try_attach(vma, addr, pudp, &unprepared);
	}

	if (status == MMSHIM_DONE)
		refault_secondary_mmus(vma->vm_mm, addr);
	return status;
}

static enum mmshim_status attach(struct mmshim_job *job, struct vm_area_struct *vma,
				 const struct mmshim_region_info *info, struct mmshim_item *item)
{
	enum mmshim_status status = mmshim_leaf_attach(vma, item->addr);

	mmap_read_unlock(vma->vm_mm);
	return status;
}

static enum mmshim_status detach(struct mmshim_job *job, struct vm_area_struct *vma,
				 const struct mmshim_region_info *info, struct mmshim_item *item)
{
	enum mmshim_status status = MMSHIM_NOT_HUGE;
	struct mm_struct *mm = vma->vm_mm;
	pud_t *pudp = mmshim_find_pud(mm, item->addr);

	if (pudp && mmshim_leaf_detach(mm, pudp)) {
		refault_secondary_mmus(mm, item->addr);
		status = MMSHIM_DONE;
	}

	mmap_read_unlock(mm);
	return status;
}

static int mmshim_attach(struct mmshim_client *client, void *data)
{
	static const struct mmshim_batch_ops ops = {
		.item_size = sizeof(struct mmshim_item),
		.valid = mmshim_item_valid,
		.run = mmshim_run_item,
		.gigabytes = true,
		.act = attach,
	};

	return mmshim_run_batch(client, data, &ops);
}

static int mmshim_detach(struct mmshim_client *client, void *data)
{
	static const struct mmshim_batch_ops ops = {
		.item_size = sizeof(struct mmshim_item),
		.valid = mmshim_item_valid,
		.run = mmshim_run_item,
		.gigabytes = true,
		.act = detach,
	};

	return mmshim_run_batch(client, data, &ops);
}

static const struct mmshim_ioctl ioctls[] = {
	MMSHIM_IOCTL(ATTACH, struct mmshim_batch, mmshim_attach),
	MMSHIM_IOCTL(DETACH, struct mmshim_batch, mmshim_detach),
	{}
};

static struct mmshim_layer layer = {
	.ioctls = ioctls,
};

static int __init mmshim_gigantic_init(void)
{
	/* Without NX, changing the page size risks the iTLB multihit erratum. */
	if (boot_cpu_has(X86_FEATURE_GBPAGES) && (__supported_pte_mask & _PAGE_NX))
		layer.capabilities = MMSHIM_CAP_GIGANTIC;
	mmshim_register(&layer);
	return 0;
}
subsys_initcall(mmshim_gigantic_init);
