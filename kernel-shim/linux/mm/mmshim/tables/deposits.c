// SPDX-License-Identifier: GPL-2.0
/*
 * Replacing the PTE tables deposited by pgtable_trans_huge_deposit().
 *
 * Nothing walks them and they hold nothing, so the PMD table's lock is enough.
 */
#include <linux/list.h>
#include <linux/pgtable.h>

#include "table.h"

/* Returns the number of deposits that are misplaced, or -1 if there is none at all. */
static int count_misplaced(const struct mmshim_target *target, const struct mmshim_migration *item)
{
	struct mm_struct *mm = target->mm;
	struct page *first, *page;
	struct mmshim_link link;
	int nr = 0;

	if (!mmshim_find_table(&link, mm, item->addr, MMSHIM_LEVEL_DEPOSIT))
		return -1;

	guard(spinlock)(pmd_lockptr(mm, link.table));
	first = pmd_huge_pte(mm, (pmd_t *)link.table);
	for (page = first; page; page = mmshim_next_deposit(page, first))
		nr += !mmshim_table_is_there(page, target, item->node);
	return first ? nr : -1;
}

/* Replaces misplaced deposits from @fresh while it lasts, and lists them on @misplaced. */
static void replace_deposits(const struct mmshim_target *target, pmd_t *table,
			     struct mmshim_migration *item, struct list_head *fresh,
			     struct list_head *misplaced)
{
	struct mm_struct *mm = target->mm;
	struct page *page, *next;
	LIST_HEAD(kept);

	guard(spinlock)(pmd_lockptr(mm, table));
	while (pmd_huge_pte(mm, table)) {
		page = pgtable_trans_huge_withdraw(mm, table);
		if (mmshim_table_is_there(page, target, item->node) || list_empty(fresh)) {
			list_add(&page->lru, &kept);
		} else {
			list_add(&page->lru, misplaced);
			list_move(fresh->next, &kept);
			item->moved++;
		}
	}

	list_for_each_entry_safe(page, next, &kept, lru)
		pgtable_trans_huge_deposit(mm, table, page);
}

int mmshim_move_deposits(const struct mmshim_target *target,
			 struct mmshim_migration *item)
{
	struct mm_struct *mm = target->mm;
	struct mmshim_link link;
	struct page *page, *next;
	LIST_HEAD(misplaced);
	LIST_HEAD(fresh);
	int nr, err;

	if (mmap_read_lock_killable(mm))
		return -EINTR;
	nr = count_misplaced(target, item);
	mmap_read_unlock(mm);
	if (nr <= 0) {
		item->status = nr ? MMSHIM_UNMAPPED : MMSHIM_ALREADY_THERE;
		return 0;
	}

	do {
		item->status = mmshim_alloc_table(&page, target, item->level, item->node);
		if (item->status == MMSHIM_DONE)
			list_add(&page->lru, &fresh);
	} while (item->status == MMSHIM_DONE && --nr);
	if (list_empty(&fresh))
		return 0;

	err = mmap_read_lock_killable(mm);
	if (!err) {
		if (mmshim_find_table(&link, mm, item->addr, MMSHIM_LEVEL_DEPOSIT))
			replace_deposits(target, link.table, item, &fresh, &misplaced);
		/* The process may have made or dropped huge pages since we counted. */
		if (item->status == MMSHIM_DONE &&
		    (!item->moved || count_misplaced(target, item) > 0))
			item->status = MMSHIM_BUSY;
		mmap_read_unlock(mm);
	}

	list_splice(&fresh, &misplaced);
	list_for_each_entry_safe(page, next, &misplaced, lru)
		mmshim_free_table(mm, page, item->level);
	return err;
}
