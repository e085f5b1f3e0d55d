// SPDX-License-Identifier: GPL-2.0
/*
 * MMSHIM_IOC_CENSUS: say where each page table is, and where its children are.
 *
 * A table is reported at the last region of it that is in the range, so after
 * all below it. The cursor is that region's address plus a step, which tells
 * apart the tables that end there. It is all the state that a walk has, so
 * mmap_lock can be dropped between any two items.
 */
#include <linux/hugetlb.h>
#include <linux/memory_hotplug.h>
#include <linux/slab.h>
#include <linux/uaccess.h>

#include "table.h"

#define CENSUS_MAX_NODES	1024
static_assert(MAX_NUMNODES <= CENSUS_MAX_NODES);

enum step {
	STEP_PTE,
	STEP_DEPOSITS,		/* plus the node */
	STEP_PMD = STEP_DEPOSITS + CENSUS_MAX_NODES,
	STEP_PUD,
	STEP_P4D,
	STEP_PGD,
};

#define COST_LOOKUP	32

struct census {
	struct mmshim_walk walk;	/* its item @nr is the one being counted */
	unsigned int step;
	unsigned int nr_nodes;
	void __user *rows;		/* where the histograms go */
	struct mmshim_table items[MMSHIM_CHUNK_ITEMS];
	u16 histograms[];
};

static void count_child(struct census *census, unsigned long pfn)
{
	struct page *page = pfn_to_online_page(pfn);

	/* MMIO and ZONE_DEVICE memory have no online page. */
	if (!page)
		return;

	census->items[census->walk.nr].children++;
	if (page_to_nid(page) < census->nr_nodes)
		census->histograms[census->walk.nr * census->nr_nodes + page_to_nid(page)]++;
}

static void record_table_node(struct mmshim_table *item, struct page *table)
{
	item->node = page_to_nid(table);
	item->count = 1;
	item->flags &= ~MMSHIM_TABLE_POOLED;
	if (mmshim_in_table_pool(table))
		item->flags |= MMSHIM_TABLE_POOLED;
}

/* Returns false if the PTE table has just been removed. */
static bool count_ptes(struct census *census, pmd_t *pmdp)
{
	spinlock_t *ptl;	/* of the table */
	pte_t *table = pte_offset_map_lock(census->walk.mm, pmdp, census->walk.next, &ptl);
	int i;

	if (!table)
		return false;

	record_table_node(&census->items[census->walk.nr], virt_to_page(table));
	for (i = 0; i < PTRS_PER_PTE; i++) {
		pte_t pte = ptep_get(table + i);

		if (pte_present(pte) && !is_zero_pfn(pte_pfn(pte)))
			count_child(census, pte_pfn(pte));
	}
	pte_unmap_unlock(table, ptl);
	return true;
}

static void count_pmds(struct census *census, pmd_t *table, bool only_huge)
{
	int i;

	for (i = 0; i < PTRS_PER_PMD; i++) {
		pmd_t pmd = pmdp_get_lockless(table + i);

		if (pmd_present(pmd) && !is_huge_zero_pmd(pmd) &&
		    (pmd_leaf(pmd) || !only_huge))
			count_child(census, pmd_pfn(pmd));
	}
}

static void count_puds(struct census *census, pud_t *table)
{
	int i;

	/* For pmd_offset() on copies. A leaf's child is the table behind it. */
	guard(rcu)();
	for (i = 0; i < PTRS_PER_PUD; i++) {
		pud_t pud = pudp_get(table + i);

		if (pud_present(pud))
			count_child(census, pud_leaf(pud) ? pud_pfn(pud) :
					    PHYS_PFN(__pa(pmd_offset(&pud, 0))));
	}
}

/* Also for the user half of the PGD, whose entries have the same format. */
static void count_p4ds(struct census *census, p4d_t *table, unsigned int nr)
{
	unsigned int i;

	for (i = 0; i < nr; i++) {
		p4d_t p4d = p4dp_get(table + i);

		if (p4d_present(p4d))
			count_child(census, p4d_pfn(p4d));
	}
}

/* Counts the deposited tables on the lowest node that the cursor has not passed, if any. */
static bool count_deposits(struct census *census, pmd_t *table)
{
	struct mmshim_table *item = &census->items[census->walk.nr];
	int lowest = census->step - STEP_DEPOSITS;
	struct page *first, *page;

	item->node = CENSUS_MAX_NODES;
	scoped_guard(spinlock, pmd_lockptr(census->walk.mm, table)) {
		first = pmd_huge_pte(census->walk.mm, table);
		for (page = first; page; page = mmshim_next_deposit(page, first)) {
			int nid = page_to_nid(page);

			if (nid < lowest || nid > item->node)
				continue;
			if (nid < item->node) {
				record_table_node(item, page);
				continue;
			}
			item->count++;
			if (!mmshim_in_table_pool(page))
				item->flags &= ~MMSHIM_TABLE_POOLED;
		}
	}
	if (item->node == CENSUS_MAX_NODES)
		return false;

	count_pmds(census, table, true);
	return true;
}

static bool count_children(struct census *census, const struct mmshim_link *link,
			   unsigned int level)
{
	switch (level) {
	case MMSHIM_LEVEL_PTE:
		return count_ptes(census, link->entry);
	case MMSHIM_LEVEL_DEPOSIT:
		return count_deposits(census, link->table);
	case MMSHIM_LEVEL_PMD:
		count_pmds(census, link->table, false);
		break;
	case MMSHIM_LEVEL_PUD:
		count_puds(census, link->table);
		break;
	case MMSHIM_LEVEL_P4D:
		count_p4ds(census, link->table, PTRS_PER_P4D);
		break;
	default:
		count_p4ds(census, link->table, PTRS_PER_PGD / 2);
	}
	return true;
}

static bool add_item(struct census *census, const struct mmshim_link *link,
		     unsigned int level)
{
	struct mmshim_table *item = &census->items[census->walk.nr];

	*item = (struct mmshim_table) {
		.addr = ALIGN_DOWN(census->walk.next, mmshim_level_span(level)),
		.level = level,
	};
	record_table_node(item, virt_to_page(link->table));
	if (level > MMSHIM_LEVEL_PUD || mmshim_table_shared(link, level) ||
	    (level != MMSHIM_LEVEL_DEPOSIT && mmshim_table_special(link, item->addr, level)))
		item->flags |= MMSHIM_TABLE_UNMOVABLE;
	if (link->under_leaf)
		item->flags |= MMSHIM_TABLE_GIGANTIC;

	census->walk.spent += MMSHIM_COST_TABLE;
	if (!count_children(census, link, level))
		return false;
	census->walk.nr++;
	return true;
}

/* Returns whether the cursor's region has an item of this level. */
static bool report(struct census *census, unsigned int level)
{
	struct vm_area_struct *vma;
	struct mmshim_link link;
	bool added;

	census->walk.spent += COST_LOOKUP;
	if (!mmshim_find_table(&link, census->walk.mm, census->walk.next, level))
		return false;
	vma = link.vma;
	if (level != MMSHIM_LEVEL_PMD || !is_vm_hugetlb_page(vma))
		return add_item(census, &link, level);

	/* Without this lock, a shared table could be unshared and then freed. */
	hugetlb_vma_lock_read(vma);
	added = mmshim_find_table(&link, census->walk.mm, census->walk.next, level) &&
		add_item(census, &link, level);
	hugetlb_vma_unlock_read(vma);
	return added;
}

/* The last region of the table that covers @addr, within the range. */
static unsigned long last_region(struct census *census, unsigned long addr,
				 unsigned int level)
{
	return min(ALIGN(addr + 1, mmshim_level_span(level)), census->walk.end) - PMD_SIZE;
}

/* The first region from @addr on at which a table may end. */
static unsigned long next_stop(struct census *census, unsigned long addr)
{
	struct vm_area_struct *vma = find_vma(census->walk.mm, addr);
	unsigned long next = vma ? max(addr, vma->vm_start & PMD_MASK) : census->walk.end;
	unsigned int level = MMSHIM_LEVEL_PMD;
	struct mmshim_link link;
	unsigned long last;

	/* Nothing ends inside an absent table. The PGD ends this loop. */
	for (; !mmshim_find_table(&link, census->walk.mm, addr, level); level++)
		next = max(next, last_region(census, addr, level) + PMD_SIZE);
	census->walk.spent += level * COST_LOOKUP;

	last = last_region(census, addr, level);
	if (next >= last || level != MMSHIM_LEVEL_PMD)
		return min(next, last);

	/* A hugetlb VMA has no PTE tables, and its PMD table is not safe to read here. */
	if (is_vm_hugetlb_page(vma))
		return min(vma->vm_end, last);

	for (; next < last; next += PMD_SIZE, census->walk.spent++)
		if (mmshim_pmd_is_table(pmdp_get_lockless((pmd_t *)link.table + pmd_index(next))))
			break;
	return next;
}

static unsigned int level_of(unsigned int step)
{
	if (step >= STEP_PMD)
		return MMSHIM_LEVEL_PMD + step - STEP_PMD;
	return step == STEP_PTE ? MMSHIM_LEVEL_PTE : MMSHIM_LEVEL_DEPOSIT;
}

/* Adds at most one item, and moves the cursor on. */
static void census_step(struct mmshim_walk *walk)
{
	struct census *census = container_of(walk, struct census, walk);
	unsigned int level = level_of(census->step);
	unsigned long after = census->walk.next + PMD_SIZE;

	if (census->walk.next == last_region(census, census->walk.next, level)) {
		bool added = report(census, level);

		if (level != MMSHIM_LEVEL_DEPOSIT)
			census->step++;
		else if (added)
			census->step = STEP_DEPOSITS + census->items[census->walk.nr - 1].node + 1;
		else
			census->step = STEP_PMD;
		if (census->step <= STEP_PGD)
			return;
	}

	census->walk.next = after < census->walk.end ? next_stop(census, after) : after;
	census->step = STEP_PTE;
}

static int copy_histograms(struct mmshim_walk *walk, u32 index)
{
	struct census *census = container_of(walk, struct census, walk);
	size_t row = census->nr_nodes * sizeof(u16);

	if (row && copy_to_user(census->rows + index * row, census->histograms, walk->nr * row))
		return -EFAULT;
	memset(census->histograms, 0, MMSHIM_CHUNK_ITEMS * row);
	return 0;
}

int mmshim_table_census(struct mmshim_client *client, void *data)
{
	struct mmshim_tables *arg = data;
	struct census *census __free(kvfree) = NULL;
	struct mmshim_array array;
	int err;

	if (arg->flags || arg->reserved || (arg->start & ~PMD_MASK) > STEP_PGD ||
	    !IS_ALIGNED(arg->end, PMD_SIZE) || arg->start > arg->end ||
	    arg->start >= TASK_SIZE_MAX || arg->end > MMSHIM_MAX_END)
		return -EINVAL;
	if (arg->nr_nodes > CENSUS_MAX_NODES)
		return -E2BIG;

	err = mmshim_array_init(&array, arg->items, arg->nr_items,
				arg->item_size, sizeof(struct mmshim_table));
	if (err)
		return err;
	if (arg->nr_nodes && !access_ok(u64_to_user_ptr(arg->histograms),
					arg->nr_items * arg->nr_nodes * sizeof(u16)))
		return -EFAULT;
	arg->nr_done = 0;
	arg->next = arg->start;

	census = kvzalloc(struct_size(census, histograms, MMSHIM_CHUNK_ITEMS * arg->nr_nodes),
			  GFP_KERNEL);
	if (!census)
		return -ENOMEM;
	census->walk.next = arg->start & PMD_MASK;
	census->step = arg->start & ~PMD_MASK;
	census->walk.end = min_t(u64, arg->end, mmshim_level_span(MMSHIM_LEVEL_PGD));
	census->walk.items = census->items;
	census->walk.step = census_step;
	census->walk.copy_extra = copy_histograms;
	census->nr_nodes = arg->nr_nodes;
	census->rows = u64_to_user_ptr(arg->histograms);

	census->walk.mm = mmshim_get_mm(arg->pidfd);
	if (IS_ERR(census->walk.mm))
		return PTR_ERR(census->walk.mm);

	err = mmshim_walk(&census->walk, &array, arg->nr_items, &arg->nr_done);
	arg->next = census->walk.next < census->walk.end ?
		    census->walk.next + census->step : arg->end;

	mmshim_put_mm(census->walk.mm);
	return err;
}
