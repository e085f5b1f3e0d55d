// SPDX-License-Identifier: GPL-2.0
/*
 * Finding, making and freeing the pages of page tables, at any level.
 */
#include <linux/cpuset.h>
#include <linux/hugetlb.h>
#include <linux/memcontrol.h>
#include <linux/sched/mm.h>

#include <asm/pgalloc.h>

#include "table.h"

/* @mm is @task's, and the caller keeps it. */
void mmshim_get_target(struct mmshim_target *target, struct task_struct *task,
		       struct mm_struct *mm)
{
	target->mm = mm;
	target->memcg = get_mem_cgroup_from_mm(mm);
	target->allowed = cpuset_mems_allowed(task);
	/* A table cannot go in ZONE_MOVABLE, which may be all that a node has. */
	nodes_and(target->allowed, target->allowed, node_states[N_NORMAL_MEMORY]);
	/* A node without CPUs, such as CXL memory, is remote to every walk. */
	nodes_and(target->allowed, target->allowed, node_states[N_CPU]);
}

void mmshim_put_target(struct mmshim_target *target)
{
	mem_cgroup_put(target->memcg);
}

/* The bytes of address space that one table covers. */
unsigned long mmshim_level_span(unsigned int level)
{
	switch (level) {
	case MMSHIM_LEVEL_PTE:
		return PMD_SIZE;
	case MMSHIM_LEVEL_DEPOSIT:
	case MMSHIM_LEVEL_PMD:
		return PUD_SIZE;
	case MMSHIM_LEVEL_PUD:
		return P4D_SIZE;
	case MMSHIM_LEVEL_P4D:
		return PGDIR_SIZE;
	default:
		return ALIGN(TASK_SIZE_MAX, PGDIR_SIZE);
	}
}

static bool set_link(struct mmshim_link *link, void *entry, void *in_table)
{
	link->entry = entry;
	link->table = PTR_ALIGN_DOWN(in_table, PAGE_SIZE);
	return true;
}

static bool descend(struct mmshim_link *link, pgd_t *pgdp, unsigned long addr,
		    unsigned int level)
{
	p4d_t *p4dp;
	pud_t *pudp, pud;
	pmd_t *pmdp, pmd;

	if (!pgd_present(pgdp_get(pgdp)))
		return false;
	p4dp = p4d_offset(pgdp, addr);
	if (level == MMSHIM_LEVEL_P4D)
		return pgtable_l5_enabled() && set_link(link, pgdp, p4dp);

	if (!p4d_present(p4dp_get(p4dp)))
		return false;
	pudp = pud_offset(p4dp, addr);
	if (level == MMSHIM_LEVEL_PUD)
		return set_link(link, p4dp, pudp);

	/* For pmd_offset() on a copy of the entry. */
	guard(rcu)();
	pud = pudp_get(pudp);
	if (!pud_present(pud) || pud_leaf(pud))
		return false;
	pmdp = pmd_offset(&pud, addr);
	if (level != MMSHIM_LEVEL_PTE) {
		link->under_leaf = pud_shim_leaf(pud);
		return set_link(link, pudp, pmdp);
	}

	pmd = pmdp_get_lockless(pmdp);
	return mmshim_pmd_is_table(pmd) && set_link(link, pmdp, pte_offset_kernel(&pmd, addr));
}

/**
 * mmshim_find_table() - look up the table of a level that covers an address
 * @link: filled in if there is one
 * @mm: the address space
 * @addr: any address that the table covers
 * @level: MMSHIM_LEVEL_*
 *
 * Context: The caller holds mmap_lock. If only for reading, a PTE table may be
 * retracted meanwhile, and so may a PMD table that hugetlb shares.
 * Return: whether there is one.
 */
bool mmshim_find_table(struct mmshim_link *link, struct mm_struct *mm,
		       unsigned long addr, unsigned int level)
{
	unsigned long span = mmshim_level_span(level);

	addr = ALIGN_DOWN(addr, span);
	link->under_leaf = false;
	link->vma = find_vma_intersection(mm, addr, addr + span);
	if (level == MMSHIM_LEVEL_PGD)
		return set_link(link, NULL, mm->pgd);

	/* munmap() frees tables that serve no VMA with mmap_lock read-locked. */
	if (!link->vma)
		return false;

	/* A hugetlb VMA has no PTE tables or deposits, and its PMD table may be shared. */
	if (level <= MMSHIM_LEVEL_PTE && is_vm_hugetlb_page(link->vma) &&
	    range_in_vma(link->vma, addr, addr + span))
		return false;

	return descend(link, pgd_offset(mm, addr), addr, level);
}

bool mmshim_table_shared(const struct mmshim_link *link, unsigned int level)
{
#ifdef CONFIG_HUGETLB_PMD_PAGE_TABLE_SHARING
	if (level == MMSHIM_LEVEL_PMD && is_vm_hugetlb_page(link->vma))
		return ptdesc_pmd_is_shared(virt_to_ptdesc(link->table));
#endif
	return false;
}

/*
 * Does the table at @addr serve a driver's mapping? A driver may walk it under
 * none of the locks that we take, as a BPF arena does to zap its entries.
 */
bool mmshim_table_special(const struct mmshim_link *link, unsigned long addr, unsigned int level)
{
	unsigned long end = addr + mmshim_level_span(level);
	struct vm_area_struct *vma;
	struct vma_iterator vmi;

	vma_iter_init(&vmi, link->vma->vm_mm, addr);
	/* The vDSO and its kin have no file, and keep to the rules, as hugetlb does. */
	for_each_vma_range(vmi, vma, end)
		if ((vma->vm_flags & VM_SPECIAL) && vma->vm_file && !is_vm_hugetlb_page(vma))
			return true;
	return false;
}

static bool table_ctor(struct ptdesc *ptdesc, unsigned int level)
{
	switch (level) {
	case MMSHIM_LEVEL_PUD:
		pagetable_pud_ctor(ptdesc);
		return true;
	case MMSHIM_LEVEL_PMD:
		return pagetable_pmd_ctor(ptdesc);
	default:
		return pagetable_pte_ctor(ptdesc);
	}
}

/* Makes a zeroed page a table of the active cgroup's, or else frees it. */
enum mmshim_status mmshim_make_table(struct page *page, unsigned int level, gfp_t gfp)
{
	enum mmshim_status status;

	/* The charge comes first, as it decides whose statistics count the page. */
	if (memcg_kmem_charge_page(page, gfp, 0))
		status = MMSHIM_CGROUP_FULL;
	else if (!table_ctor(page_ptdesc(page), level))
		status = MMSHIM_NO_MEMORY;
	else
		return MMSHIM_DONE;

	__free_page(page);
	return status;
}

/* Sets @table to an empty one on @nid, if it returns MMSHIM_DONE. May reclaim. */
enum mmshim_status mmshim_alloc_table(struct page **table,
				      const struct mmshim_target *target,
				      unsigned int level, int nid)
{
	enum mmshim_status status;
	struct mem_cgroup *old_memcg;

	if (!node_isset(nid, target->allowed))
		return MMSHIM_WRONG_NODE;
	if (IS_ENABLED(CONFIG_MMSHIM_TABLE_POOL) && target->to_pool)
		*table = mmshim_take_pooled_pages(nid, 0);
	else
		*table = __alloc_pages_node(nid, GFP_TABLE | __GFP_THISNODE | __GFP_ZERO, 0);
	if (!*table)
		return MMSHIM_NO_MEMORY;

	old_memcg = set_active_memcg(target->memcg);
	status = mmshim_make_table(*table, level, GFP_TABLE);
	set_active_memcg(old_memcg);
	return status;
}

/* No entry points to @table, and no walker that needs mmap_lock or IRQs off is in it. */
void mmshim_free_table(struct mm_struct *mm, struct page *table, unsigned int level)
{
	switch (level) {
	case MMSHIM_LEVEL_PUD:
		pud_free(mm, page_address(table));
		break;
	case MMSHIM_LEVEL_PMD:
		pmd_free(mm, page_address(table));
		break;
	case MMSHIM_LEVEL_PTE:
		/* pte_offset_map() promises that a removed table lingers, empty. */
		clear_page(page_address(table));
		pte_free_defer(mm, table);
		break;
	default:
		pte_free(mm, table);
	}
}
