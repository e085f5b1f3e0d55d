/* SPDX-License-Identifier: GPL-2.0 */
/*
 * The pages that hold a process's page tables, and the nodes that they are on.
 */
#ifndef _MM_MMSHIM_TABLE_H
#define _MM_MMSHIM_TABLE_H

#include "../core/mmshim.h"

/**
 * struct mmshim_link - a page table, and the entry that points to it
 * @vma: the first VMA that it serves
 * @entry: the entry that points to it, or NULL for the PGD
 * @table: the table. For deposits, the PMD table that keeps them
 * @under_leaf: whether @entry is a 1 GiB leaf, with @table behind it
 */
struct mmshim_link {
	struct vm_area_struct *vma;
	void *entry;
	void *table;
	bool under_leaf;
};

/**
 * struct mmshim_target - the process whose tables migrate or are copied
 * @mm: its address space
 * @memcg: is charged for the new tables
 * @allowed: the nodes of its cpuset that can hold tables, and have CPUs to walk them
 * @to_pool: whether they go into the pool
 */
struct mmshim_target {
	struct mm_struct *mm;
	struct mem_cgroup *memcg;
	nodemask_t allowed;
	bool to_pool;
};

/* Reclaim a little, but never OOM-kill: the old table, or an ordinary one, still works. */
#define GFP_TABLE	(GFP_KERNEL | __GFP_NORETRY | __GFP_NOWARN)

/* The pool has one subpool for each node, indexed by nid, and then one for each group. */
#define MMSHIM_GROUP_SUBPOOL(group)	(MAX_NUMNODES + (group))

/* The most live tables that one stall of the process copies. */
#define MMSHIM_ROUND_TABLES	128

static inline bool mmshim_pmd_is_table(pmd_t pmd)
{
	return pmd_present(pmd) && !pmd_leaf(pmd);
}

/* The list of deposits has no head: @first is one of its members. */
static inline struct page *mmshim_next_deposit(struct page *page, struct page *first)
{
	page = list_next_entry(page, lru);
	return page == first ? NULL : page;
}

/* With CONFIG_MMSHIM_TABLE_POOL */
struct page *mmshim_take_pooled_pages(unsigned int subpool, unsigned int order);

static inline bool mmshim_in_table_pool(struct page *table)
{
	return IS_ENABLED(CONFIG_MMSHIM_TABLE_POOL) && mmshim_table_pooled(table);
}

static inline bool mmshim_table_is_there(struct page *table,
					 const struct mmshim_target *target, int nid)
{
	return page_to_nid(table) == nid && (!target->to_pool || mmshim_in_table_pool(table));
}

/* table.c */
void mmshim_get_target(struct mmshim_target *target, struct task_struct *task,
		       struct mm_struct *mm);
void mmshim_put_target(struct mmshim_target *target);
unsigned long mmshim_level_span(unsigned int level);
bool mmshim_find_table(struct mmshim_link *link, struct mm_struct *mm,
		       unsigned long addr, unsigned int level);
bool mmshim_table_shared(const struct mmshim_link *link, unsigned int level);
bool mmshim_table_special(const struct mmshim_link *link, unsigned long addr, unsigned int level);
enum mmshim_status mmshim_make_table(struct page *page, unsigned int level, gfp_t gfp);
enum mmshim_status mmshim_alloc_table(struct page **table,
				      const struct mmshim_target *target,
				      unsigned int level, int nid);
void mmshim_free_table(struct mm_struct *mm, struct page *table, unsigned int level);

/* census.c */
int mmshim_table_census(struct mmshim_client *client, void *data);

/* migrate_tables.c, and its two ways of moving them */
int mmshim_migrate_tables(struct mmshim_client *client, void *data);
int mmshim_move_live_tables(const struct mmshim_target *target, struct mmshim_migration *items,
			    unsigned int nr_items, bool *timed_out);
int mmshim_move_deposits(const struct mmshim_target *target,
			 struct mmshim_migration *item);

/* locks.c */
struct mmshim_range_locks;
struct mmshim_range_locks *mmshim_trylock_range(struct mm_struct *mm, unsigned long start,
						unsigned long end);
void mmshim_unlock_range(struct mm_struct *mm, struct mmshim_range_locks *locks);

#endif /* _MM_MMSHIM_TABLE_H */
