// SPDX-License-Identifier: GPL-2.0
/*
 * Replacing page tables that are in use with copies on other nodes.
 *
 * Three kinds of walker must be out of a table before it is copied:
 *
 * - Those that hold mmap_lock, a VMA's lock or an rmap lock. We hold them all.
 * - Hardware, which writes accessed and dirty bits. We unlink the table and flush.
 * - Those that only disable interrupts, as GUP-fast does. We send an IPI.
 *
 * A driver may be a fourth kind, so the tables of its mappings stay.
 *
 * The process faults on an unlinked table, waits for mmap_lock, and then finds
 * nothing to do. No translation changes, so KVM is not told, though a guest's
 * fault meanwhile may map a huge page with small entries.
 */
#include <linux/slab.h>

#include <asm/pgalloc.h>
#include <asm/tlb.h>
#include <asm/tlbflush.h>

#include "table.h"

/**
 * struct move - the migration of one page table
 * @item: what user space asked for, and is told
 * @link: the old table
 * @spare: the page that is not in use: first the new table, then the old one
 * @leaf: the entry that was cleared, if @link is under a 1 GiB leaf
 */
struct move {
	struct mmshim_migration *item;
	struct mmshim_link link;
	struct page *spare;
	pud_t leaf;
};

/* Returns whether the table should move, and says why not in its item. */
static bool check_table(const struct mmshim_target *target, struct move *move)
{
	struct mmshim_migration *item = move->item;

	if (!mmshim_find_table(&move->link, target->mm, item->addr, item->level))
		item->status = MMSHIM_UNMAPPED;
	else if (mmshim_table_is_there(virt_to_page(move->link.table), target, item->node))
		item->status = MMSHIM_ALREADY_THERE;
	else if (item->level > MMSHIM_LEVEL_PUD ||
		 mmshim_table_special(&move->link, item->addr, item->level))
		item->status = MMSHIM_UNMOVABLE;
	else if (mmshim_table_shared(&move->link, item->level))
		item->status = MMSHIM_SHARED;
	else
		item->status = MMSHIM_DONE;
	return item->status == MMSHIM_DONE;
}

static spinlock_t *parent_lock(struct mm_struct *mm, const struct move *move)
{
	if (move->item->level == MMSHIM_LEVEL_PTE)
		return pmd_lockptr(mm, move->link.entry);
	return &mm->page_table_lock;
}

/* The pages stay mapped, so page_table_check must be bypassed. */
static void unlink_table(struct mm_struct *mm, struct move *move)
{
	guard(spinlock)(parent_lock(mm, move));

	switch (move->item->level) {
	case MMSHIM_LEVEL_PTE:
		pmd_clear(move->link.entry);
		break;
	case MMSHIM_LEVEL_PMD:
		/* Atomically, as hardware may be marking a leaf accessed. */
		move->leaf = native_pudp_get_and_clear(move->link.entry);
		break;
	default:
		/* With four levels, this and p4d_populate() write both of PTI's roots. */
		p4d_clear(move->link.entry);
	}
}

static void copy_table(struct mm_struct *mm, struct move *move)
{
	void *old = move->link.table, *new = page_address(move->spare);

	copy_page(new, old);
	if (move->item->level == MMSHIM_LEVEL_PMD)
		swap(pmd_huge_pte(mm, (pmd_t *)new), pmd_huge_pte(mm, (pmd_t *)old));
}

static void link_copy(struct mm_struct *mm, struct move *move)
{
	void *entry = move->link.entry, *new = page_address(move->spare);

	guard(spinlock)(parent_lock(mm, move));
	/* Whoever sees the entry must see the copy; see pmd_install(). */
	smp_wmb();

	if (move->item->level == MMSHIM_LEVEL_PTE)
		pmd_populate(mm, entry, move->spare);
	else if (move->item->level == MMSHIM_LEVEL_PUD)
		p4d_populate(mm, entry, new);
	else if (IS_ENABLED(CONFIG_MMSHIM_GIGANTIC) && move->link.under_leaf)
		mmshim_leaf_relink(entry, move->leaf, new);
	else
		pud_populate(mm, entry, new);
}

/*
 * The process stalls for this long. Each of @moves has its new table. Returns
 * false if the stall was in vain.
 */
static bool replace_tables(const struct mmshim_target *target, struct move *moves,
			   unsigned int nr)
{
	struct mm_struct *mm = target->mm;
	struct mmshim_migration *first = moves[0].item, *last = moves[nr - 1].item;
	unsigned long start = first->addr, end = last->addr + mmshim_level_span(last->level);
	struct mmshim_range_locks *locks = mmshim_trylock_range(mm, start, end);
	bool unlinked = false;
	struct move *move;

	if (IS_ERR(locks)) {
		for (move = moves; move < moves + nr; move++)
			move->item->status = locks == ERR_PTR(-ENOMEM) ? MMSHIM_NO_MEMORY :
									 MMSHIM_BUSY;
		return locks != ERR_PTR(-ETIMEDOUT);
	}

	for (move = moves; move < moves + nr; move++) {
		if (check_table(target, move)) {
			unlink_table(mm, move);
			unlinked = true;
		}
	}

	if (unlinked) {
		/* As for freed tables, since a lazy CPU may walk them speculatively. */
		flush_tlb_mm_range(mm, start, end, PAGE_SHIFT, true);
		/* A hypervisor may have done that flush without IPIs. */
		tlb_remove_table_sync_one();
	}

	for (move = moves; move < moves + nr; move++) {
		if (move->item->status != MMSHIM_DONE)
			continue;
		copy_table(mm, move);
		link_copy(mm, move);
		move->spare = virt_to_page(move->link.table);
		move->item->moved = 1;
	}

	mmshim_unlock_range(mm, locks);
	return true;
}

/*
 * The items are of one level, at rising addresses. An error leaves them all undone.
 * Sets @timed_out if it has stalled the process in vain.
 */
int mmshim_move_live_tables(const struct mmshim_target *target, struct mmshim_migration *items,
			    unsigned int nr_items, bool *timed_out)
{
	struct move *moves __free(kfree) = kmalloc_array(nr_items, sizeof(*moves), GFP_KERNEL);
	struct mmshim_migration *item;
	struct mm_struct *mm = target->mm;
	unsigned int nr = 0;

	if (!moves)
		return -ENOMEM;

	/* Check under the read lock first, so that no-op items do not stall the process. */
	if (mmap_read_lock_killable(mm))
		return -EINTR;
	for (item = items; item < items + nr_items; item++)
		check_table(target, &(struct move) { .item = item });
	mmap_read_unlock(mm);

	/* Reclaim takes rmap locks, so allocate before we do. */
	for (item = items; item < items + nr_items; item++) {
		if (item->status == MMSHIM_DONE)
			item->status = mmshim_alloc_table(&moves[nr].spare, target,
							  item->level, item->node);
		if (item->status == MMSHIM_DONE)
			moves[nr++].item = item;
	}
	if (!nr)
		return 0;

	*timed_out = !replace_tables(target, moves, nr);
	while (nr--)
		mmshim_free_table(mm, moves[nr].spare, items->level);
	return 0;
}
