// SPDX-License-Identifier: GPL-2.0
/*
 * Swapping a table of 512 huge PMDs for a 1 GiB leaf, and back.
 *
 * The table stays live for software, and its lock protects the leaf. Going
 * back never allocates or sleeps, so any writer of a PMD can do it first.
 */
#include <linux/export.h>
#include <linux/mm.h>
#include <linux/mmu_notifier.h>
#include <linux/rcupdate.h>
#include <linux/slab.h>
#include <linux/xarray.h>

#include <asm/pgalloc.h>
#include <asm/tlbflush.h>

#include "leaf.h"

#define GIGABYTE_ORDER	(PUD_SHIFT - PAGE_SHIFT)

/**
 * struct leaf - what a leaf's entry has no room for
 * @mm: the address space, or NULL while the gigabyte has no leaf
 * @addr: where the leaf is
 * @displaced: the entry that points to @table
 * @table: outlasts the leaf, for walkers that have just read the old entry
 * @removed: the RCU state at removal; those walkers are gone once it elapses
 */
struct leaf {
	struct mm_struct *mm;
	unsigned long addr;
	pud_t displaced;
	pmd_t *table;
	unsigned long removed;
};

/*
 * By physical gigabyte, which can have only one leaf as its pages are
 * exclusive. Entries are never freed.
 */
static DEFINE_XARRAY(leaves);

bool mmshim_gigabyte_mapped(unsigned long index)
{
	struct leaf *leaf = xa_load(&leaves, index);

	return leaf && READ_ONCE(leaf->mm);
}

static struct leaf *leaf_of(pud_t pud)
{
	return xa_load(&leaves, pud_pfn(pud) >> GIGABYTE_ORDER);
}

static struct leaf *leaf_over(pmd_t *pmdp)
{
	pmd_t pmd = pmdp_get(pmdp);
	struct leaf *leaf;

	if (!pmd_trans_huge(pmd))
		return NULL;
	leaf = xa_load(&leaves, mmshim_pmd_gigabyte(pmd));
	if (!leaf || !READ_ONCE(leaf->mm))
		return NULL;
	return READ_ONCE(leaf->table) == PTR_ALIGN_DOWN(pmdp, PAGE_SIZE) ? leaf : NULL;
}

static pud_t *leaf_entry(struct leaf *leaf)
{
	return mmshim_find_pud(leaf->mm, leaf->addr);
}

/* The slow path of pmd_offset(). Any context, NMI included. */
pmd_t *mmshim_leaf_table(pud_t *pudp)
{
	pud_t pud;

	guard(rcu)();
	pud = pudp_get(pudp);
	if (!pud_shim_leaf(pud))
		return pud_pgtable(pud);

	/* Pairs with smp_wmb() in mmshim_leaf_install(). */
	smp_rmb();
	return READ_ONCE(leaf_of(pud)->table);
}
EXPORT_SYMBOL(mmshim_leaf_table);

/* A difference means that some writer of PMDs left the leaf in place. */
static void check_leaf(struct leaf *leaf)
{
	const pmdval_t ignored = _PAGE_ACCESSED | _PAGE_SHIM_LEAF;
	pud_t pud;
	int i;

	if (!IS_ENABLED(CONFIG_DEBUG_VM))
		return;
	lockdep_assert_held(pmd_lockptr(leaf->mm, leaf->table));

	pud = pudp_get(leaf_entry(leaf));
	for (i = 0; i < PTRS_PER_PMD; i++) {
		pmdval_t expected = pud_val(pud) + i * PMD_SIZE;
		pmdval_t found = pmd_val(pmdp_get(leaf->table + i));

		if (WARN_ONCE(!pud_shim_leaf(pud) || ((expected ^ found) & ~ignored),
			      "mmshim: leaf %lx at %lx, but PMD %d is %lx\n",
			      pud_val(pud), leaf->addr, i, found))
			return;
	}
}

/*
 * Leave the entry present to software only, so that no TLB ever holds both
 * sizes. A fault meanwhile waits for the table's lock, and is then spurious.
 * set_pud_at() would make page_table_check count the pages twice.
 */
static pud_t invalidate(struct leaf *leaf, pud_t *pudp, pud_t tagged)
{
	pud_t old = xchg(pudp, pud_mkinvalid(tagged));

	/* As for freed tables, so that it reaches lazy CPUs too. */
	flush_tlb_mm_range(leaf->mm, leaf->addr, leaf->addr + PUD_SIZE, PMD_SHIFT, true);
	return old;
}

/* Bypasses the per-CPU deltas, which would hide so small a number. */
static void count_leaf(pud_t tagged, long delta)
{
	node_page_state_add(delta, page_pgdat(pud_page(tagged)), NR_ANON_PUD_MAPPED);
	count_vm_event(delta > 0 ? THP_PUD_ATTACH : THP_PUD_DETACH);
}

/* Make mmshim_leaf_ready() true, unless the gigabyte gets another leaf meanwhile. */
int mmshim_leaf_prepare(unsigned long index)
{
	struct leaf *leaf = xa_load(&leaves, index);
	int err;

	if (leaf) {
		cond_synchronize_rcu(READ_ONCE(leaf->removed));
		return 0;
	}

	leaf = kzalloc(sizeof(*leaf), GFP_KERNEL);
	if (!leaf)
		return -ENOMEM;
	leaf->removed = get_completed_synchronize_rcu();

	err = xa_insert(&leaves, index, leaf, GFP_KERNEL);
	if (err)
		kfree(leaf);
	return err == -EBUSY ? 0 : err;
}

bool mmshim_leaf_ready(unsigned long index, pmd_t *table)
{
	struct leaf *leaf = xa_load(&leaves, index);

	if (!leaf || WARN_ON_ONCE(leaf->mm))
		return false;
	return leaf->table == table || poll_state_synchronize_rcu(leaf->removed);
}

/*
 * The table at @pudp maps one ready gigabyte in order, with exclusive pages,
 * and with entries that are alike, writable, dirty and young.
 */
void mmshim_leaf_install(struct mm_struct *mm, unsigned long addr, pud_t *pudp)
{
	pmd_t *table = pmd_offset(pudp, addr);
	pud_t tagged = __pud(pmd_val(pmdp_get(table)) | _PAGE_SHIM_LEAF);
	struct leaf *leaf = leaf_of(tagged);

	WRITE_ONCE(mm->context.shim_leaves, true);
	leaf->addr = addr;
	WRITE_ONCE(leaf->table, table);
	WRITE_ONCE(leaf->mm, mm);
	/* Whoever sees the tag must find the table; see mmshim_leaf_table(). */
	smp_wmb();

	leaf->displaced = invalidate(leaf, pudp, tagged);
	set_pud(pudp, tagged);
	count_leaf(tagged, 1);
	check_leaf(leaf);
}

/* Hardware does not say which region it accessed, so mark every PMD young. */
static void mark_table_young(struct leaf *leaf)
{
	pmd_t *pmdp;

	for (pmdp = leaf->table; pmdp < leaf->table + PTRS_PER_PMD; pmdp++)
		set_pmd(pmdp, pmd_mkyoung(pmdp_get(pmdp)));
}

static void remove_leaf(struct leaf *leaf)
{
	pud_t *pudp = leaf_entry(leaf);
	pud_t tagged = pudp_get(pudp);

	check_leaf(leaf);
	if (pud_young(invalidate(leaf, pudp, tagged)))
		mark_table_young(leaf);
	set_pud(pudp, leaf->displaced);

	WRITE_ONCE(leaf->removed, get_state_synchronize_rcu());
	WRITE_ONCE(leaf->mm, NULL);
	count_leaf(tagged, -1);
}

/* Called before any change to a PMD, which is under its table's lock. */
void __mmshim_leaf_before_write(pmd_t *pmdp)
{
	struct leaf *leaf = leaf_over(pmdp);

	if (leaf)
		remove_leaf(leaf);
}
EXPORT_SYMBOL(__mmshim_leaf_before_write);

/* Returns whether there was a leaf. The caller holds mmap_lock. */
bool mmshim_leaf_detach(struct mm_struct *mm, pud_t *pudp)
{
	spinlock_t *ptl;	/* of the table */
	pud_t pud;

	if (!pud_shim_leaf(pudp_get(pudp)))
		return false;

	ptl = pmd_lock(mm, pmd_offset(pudp, 0));
	pud = pudp_get(pudp);
	if (pud_shim_leaf(pud))
		remove_leaf(leaf_of(pud));
	spin_unlock(ptl);
	return pud_shim_leaf(pud);
}

/*
 * Put back a leaf that was cleared while its table was copied to @table. The
 * caller has shut out every walker, so none can have read the old table's address.
 */
void mmshim_leaf_relink(pud_t *pudp, pud_t tagged, pmd_t *table)
{
	struct leaf *leaf = leaf_of(tagged);

	pud_populate(leaf->mm, &leaf->displaced, table);
	WRITE_ONCE(leaf->table, table);
	/* Whoever sees the tag must find the table; see mmshim_leaf_table(). */
	smp_wmb();
	set_pud(pudp, tagged);
}

bool mmshim_leaf_covers(pmd_t *pmdp)
{
	struct leaf *leaf = leaf_over(pmdp);

	if (leaf && pmdp == leaf->table)
		check_leaf(leaf);
	return leaf;
}

/* Is there an access that the entries of the table do not show yet? */
bool mmshim_leaf_young(pmd_t *pmdp)
{
	struct leaf *leaf = leaf_over(pmdp);

	return leaf && pud_young(pudp_get(leaf_entry(leaf)));
}

/* After true, the caller flushes: so large an entry may never leave the TLB by itself. */
static bool move_young_to_table(struct leaf *leaf)
{
	bool young = test_and_clear_bit(_PAGE_BIT_ACCESSED, (unsigned long *)leaf_entry(leaf));

	if (young)
		mark_table_young(leaf);
	return young;
}

/* For a walker that skips PMDs which are not young. The caller holds mmap_lock. */
void mmshim_leaf_show_young(struct mm_struct *mm, pud_t *pudp)
{
	pud_t pud = pudp_get(pudp);
	struct leaf *leaf;
	spinlock_t *ptl;	/* of the table */

	if (!pud_shim_leaf(pud) || !pud_young(pud))
		return;

	ptl = pmd_lock(mm, pmd_offset(pudp, 0));
	pud = pudp_get(pudp);
	leaf = pud_shim_leaf(pud) ? leaf_of(pud) : NULL;
	if (leaf && move_young_to_table(leaf))
		flush_tlb_mm_range(mm, leaf->addr, leaf->addr + PUD_SIZE, PMD_SHIFT, false);
	spin_unlock(ptl);
}

/*
 * pmdp_clear_young_notify() for a covered region, keeping the leaf. The bits
 * in the table hold an access for the other regions until each is cleared.
 */
bool mmshim_leaf_clear_pmd_young(pmd_t *pmdp)
{
	struct leaf *leaf = leaf_over(pmdp);
	unsigned long addr = leaf->addr + (pmdp - leaf->table) * PMD_SIZE;
	unsigned long end = addr + PMD_SIZE;
	bool young;
	pmd_t pmd;

	pmd = pmdp_get(pmdp);
	set_pmd(pmdp, pmd_mkold(pmd));

	/*
	 * KVM clears a 1 GiB entry with its last region. So large an entry may
	 * never leave the guest's TLB by itself, and would then look idle.
	 */
	if (IS_ALIGNED(end, PUD_SIZE))
		young = mmu_notifier_clear_flush_young(leaf->mm, addr, end);
	else
		young = mmu_notifier_clear_young(leaf->mm, addr, end);
	return young || pmd_young(pmd);
}

/* The same for a scan, which takes the leaf's own bit too, and flushes once at its end. */
bool mmshim_leaf_clear_young(pmd_t *pmdp)
{
	move_young_to_table(leaf_over(pmdp));
	return mmshim_leaf_clear_pmd_young(pmdp);
}
