// SPDX-License-Identifier: GPL-2.0
/*
 * Mapping zeroed blocks into empty PMDs: the end of an anonymous huge fault,
 * for one block or many.
 */
#include <linux/memcontrol.h>
#include <linux/oom.h>
#include <linux/rmap.h>
#include <linux/swap.h>
#include <asm/pgalloc.h>

#include "../../internal.h"
#include "pool.h"

bool mmshim_pmds_empty(pmd_t *pmd, unsigned int nr)
{
	while (nr--)
		if (!pmd_none(pmdp_get_lockless(pmd++)))
			return false;
	return true;
}

/* Would @pages more keep @mm's cgroups within memory.high and memory.max? */
bool mmshim_cgroup_has_room(struct mm_struct *mm, unsigned long pages)
{
	bool room = true;
#ifdef CONFIG_MEMCG
	struct mem_cgroup *own = get_mem_cgroup_from_mm(mm), *memcg;

	for (memcg = own; memcg && room; memcg = parent_mem_cgroup(memcg))
		room = page_counter_read(&memcg->memory) + pages <=
		       min(READ_ONCE(memcg->memory.high), READ_ONCE(memcg->memory.max));
	mem_cgroup_put(own);
#endif
	return room;
}

/* Charges each block, and allocates the page table that a PMD split will need. */
static enum mmshim_status prepare(struct mm_struct *mm,
				  const struct mmshim_install *install,
				  struct list_head *tables)
{
	gfp_t table_gfp = GFP_PGTABLE_USER | __GFP_NOWARN | __GFP_RETRY_MAYFAIL;
	struct folio *block;
	pgtable_t table;
	unsigned int i;

	if (!gfpflags_allow_blocking(install->gfp))
		table_gfp &= ~__GFP_DIRECT_RECLAIM;

	for (i = 0; i < install->nr_blocks; i++) {
		block = mmshim_nth_block(install->first, i);
		if (mem_cgroup_charge(block, mm, install->gfp))
			return MMSHIM_CGROUP_FULL;
		folio_throttle_swaprate(block, install->gfp);

		table = __pte_alloc_one(mm, table_gfp);
		if (!table)
			return MMSHIM_NO_MEMORY;
		list_add(&table->lru, tables);
		cond_resched();
	}

	if (install->below_high && !mmshim_cgroup_has_room(mm, 0))
		return MMSHIM_CGROUP_FULL;
	return MMSHIM_DONE;
}

static pgtable_t pop_table(struct list_head *tables)
{
	pgtable_t table = list_first_entry(tables, struct page, lru);

	list_del(&table->lru);
	return table;
}

/* Takes over a reference and @table. The caller holds the PMD's lock. */
void mmshim_map_block(struct vm_area_struct *vma, unsigned long addr, pmd_t *pmd,
		      struct folio *block, pgtable_t table)
{
	pmd_t entry = mk_huge_pmd(&block->page, vma->vm_page_prot);
	struct mm_struct *mm = vma->vm_mm;

	__folio_mark_uptodate(block);
	folio_add_new_anon_rmap(block, vma, addr, RMAP_EXCLUSIVE);
	folio_add_lru_vma(block, vma);
	pgtable_trans_huge_deposit(mm, pmd, table);
	set_pmd_at(mm, addr, pmd, maybe_pmd_mkwrite(pmd_mkdirty(entry), vma));
	update_mmu_cache_pmd(vma, addr, pmd);
	deferred_split_folio(block, false);
}

static void map_block(struct vm_area_struct *vma, unsigned long addr, pmd_t *pmd,
		      struct folio *block, pgtable_t table)
{
	folio_get(block);
	mmshim_map_block(vma, addr, pmd, block, table);
	add_mm_counter(vma->vm_mm, MM_ANONPAGES, HPAGE_PMD_NR);
	mm_inc_nr_ptes(vma->vm_mm);
}

/**
 * mmshim_install() - map all of some blocks, or none
 * @vma: locked for reading, with an anon_vma and no userfaultfd
 * @addr: where the first block goes
 * @pmd: its entry. The others follow in the same table.
 * @install: the blocks
 *
 * Return: MMSHIM_DONE, or why not; MMSHIM_BUSY if an entry is not empty. The
 * caller ends the loans either way.
 */
enum mmshim_status mmshim_install(struct vm_area_struct *vma, unsigned long addr,
				  pmd_t *pmd, const struct mmshim_install *install)
{
	struct mm_struct *mm = vma->vm_mm;
	enum mmshim_status status;
	spinlock_t *ptl;	/* one covers the whole PMD table */
	LIST_HEAD(tables);
	unsigned int i;

	status = prepare(mm, install, &tables);
	if (status != MMSHIM_DONE)
		goto free_tables;

	ptl = pmd_lock(mm, pmd);
	if (!mmshim_pmds_empty(pmd, install->nr_blocks))
		status = MMSHIM_BUSY;
	else if (check_stable_address_space(mm))
		status = MMSHIM_FAILED;
	else
		for (i = 0; i < install->nr_blocks; i++)
			map_block(vma, addr + i * PMD_SIZE, pmd + i,
				  mmshim_nth_block(install->first, i),
				  pop_table(&tables));
	spin_unlock(ptl);

free_tables:
	while (!list_empty(&tables))
		pte_free(mm, pop_table(&tables));
	return status;
}

pmd_t *mmshim_alloc_pmd(struct mm_struct *mm, unsigned long addr)
{
	p4d_t *p4d = p4d_alloc(mm, pgd_offset(mm, addr), addr);
	pud_t *pud = p4d ? pud_alloc(mm, p4d, addr) : NULL;

	return pud ? pmd_alloc(mm, pud, addr) : NULL;
}
