// SPDX-License-Identifier: GPL-2.0
/*
 * The entries of a replica, which behaves as one more level of TLB.
 *
 * The process's own tables, the master, stay authoritative, and no writer of
 * them knows about replicas. A fault loads a missing entry, and marks the master
 * accessed and dirty as hardware would have. A TLB flush first drops its range.
 * So a replica is stale only where a TLB may be, and:
 *
 * - An entry is present only while the master's is accessed.
 * - An entry is writable only while the master's is dirty.
 *
 * The replica's lock makes a load atomic with respect to a flush. It also keeps
 * the master's tables alive for the walk, since they are freed only after one.
 *
 * When no table can be allocated, an entry points at the master's: it is borrowed.
 */
#include <linux/mm.h>

#include <asm/trap_pf.h>

#include "replica.h"

/* Levels count from the PTEs, as 1, to the root, as 4 or 5. */
#define MAX_LEVELS	5
/* In an entry above the leaves: the table is the replica's, and not borrowed. */
#define OWN_TABLE	_PAGE_SOFTW1
/* The neighbours that a fault loads too. File fault-around maps as many. */
#define FAULT_AROUND_PTES		16

/* The master's entries for an address, by level, down to the level where they end. */
struct walk {
	pteval_t *slots[MAX_LEVELS + 1];
	pteval_t entries[MAX_LEVELS + 1];
	unsigned int end;
};

/* A kprobe or tracer inside the lock may fault on user memory, and must not take it again. */
static DEFINE_PER_CPU(bool, holds_lock);

static unsigned long lock_replica(struct replica *replica)
{
	unsigned long flags;

	local_irq_save(flags);
	this_cpu_write(holds_lock, true);
	raw_spin_lock(&replica->lock);
	return flags;
}

static void unlock_replica(struct replica *replica, unsigned long flags)
{
	raw_spin_unlock(&replica->lock);
	this_cpu_write(holds_lock, false);
	local_irq_restore(flags);
}

DEFINE_LOCK_GUARD_1(replica, struct replica, _T->flags = lock_replica(_T->lock),
		    unlock_replica(_T->lock, _T->flags), unsigned long flags)

static unsigned int root_level(void)
{
	return pgtable_l5_enabled() ? 5 : 4;
}

static unsigned int entry_shift(unsigned int level)
{
	return PAGE_SHIFT + (level - 1) * (PMD_SHIFT - PAGE_SHIFT);
}

static unsigned int index_of(unsigned long addr, unsigned int level)
{
	return (addr >> entry_shift(level)) % PTRS_PER_PTE;
}

static unsigned long entry_end(unsigned long addr, unsigned int level)
{
	return ALIGN(addr + 1, BIT(entry_shift(level)));
}

/* These helpers decode entries as hardware does, so a shim leaf is a leaf. */
static bool is_leaf(pteval_t entry, unsigned int level)
{
	return (entry & _PAGE_PRESENT) && (level == 1 || (entry & _PAGE_PSE));
}

static bool is_table(pteval_t entry, unsigned int level)
{
	return (entry & _PAGE_PRESENT) && !is_leaf(entry, level);
}

static bool is_own_table(pteval_t entry, unsigned int level)
{
	return is_table(entry, level) && (entry & OWN_TABLE);
}

static pteval_t *table_of(pteval_t entry)
{
	return __va(entry & PTE_PFN_MASK);
}

/* A tree that is no longer in use is listed by its top table, which holds its level. */
static void set_entry(struct replica *replica, pteval_t *slot, unsigned int level,
		      pteval_t entry)
{
	if (is_own_table(*slot, level)) {
		struct ptdesc *tree = virt_to_ptdesc(table_of(*slot));

		tree->pt_index = level - 1;
		list_add(&tree->pt_list, &replica->unlinked);
	}

	/* PTI writes both halves, and forbids execution only in the kernel's. */
	if (level == root_level())
		native_set_pgd((pgd_t *)slot, native_make_pgd(entry & ~_PAGE_NX));
	else
		WRITE_ONCE(*slot, entry);
}

/* Hardware would mark only our copy dirty, so the first write has to fault. */
static pteval_t copy_of(pteval_t leaf)
{
	return leaf & _PAGE_DIRTY ? leaf : leaf & ~_PAGE_RW;
}

/* Copies the leaves that need no change to the master, and replaces nothing. */
static void copy_accessed(pteval_t *slots, pteval_t *master, unsigned int nr,
			  unsigned int level)
{
	unsigned int i;

	for (i = 0; i < nr; i++) {
		pteval_t entry = READ_ONCE(master[i]);

		if (!slots[i] && is_leaf(entry, level) && (entry & _PAGE_ACCESSED))
			WRITE_ONCE(slots[i], copy_of(entry));
	}
}

/* Reads an entry of the master, and sets those of @marks that hardware would. */
static pteval_t read_and_mark(pteval_t *slot, unsigned int level, pteval_t marks)
{
	pteval_t old = READ_ONCE(*slot), new;

	do {
		if (!(old & _PAGE_PRESENT))
			return 0;
		new = old | (marks & _PAGE_ACCESSED);
		if (is_leaf(old, level) && (old & _PAGE_RW))
			new |= marks & _PAGE_DIRTY;
	} while (new != old && !try_cmpxchg(slot, &old, new));
	return new;
}

static void walk_master(struct walk *walk, struct replica *replica, unsigned long addr,
			pteval_t marks)
{
	pteval_t *table = (pteval_t *)replica->mm->pgd;
	unsigned int level;

	for (level = root_level(); ; level--) {
		walk->slots[level] = table + index_of(addr, level);
		walk->entries[level] = read_and_mark(walk->slots[level], level, marks);
		if (!is_table(walk->entries[level], level))
			break;
		table = table_of(walk->entries[level]);
	}
	walk->end = level;
}

static pteval_t *take_spare(struct replica *replica)
{
	struct page *page = list_first_entry_or_null(&replica->spares, struct page, lru);

	if (!page)
		return NULL;
	list_del(&page->lru);
	WRITE_ONCE(replica->nr_spares, replica->nr_spares - 1);
	return page_address(page);
}

/* Returns the replica's slot for the end of @walk, or NULL if it had to borrow. */
static pteval_t *walk_replica(struct replica *replica, const struct walk *walk, unsigned long addr)
{
	pteval_t *slot = (pteval_t *)replica->root + index_of(addr, root_level());
	unsigned int level;
	pteval_t *table;

	for (level = root_level(); level > walk->end; level--) {
		if (!is_own_table(*slot, level)) {
			table = take_spare(replica);
			if (!table) {
				replica->borrowed += !is_table(*slot, level);
				set_entry(replica, slot, level, walk->entries[level]);
				return NULL;
			}
			copy_accessed(table, table_of(walk->entries[level]), PTRS_PER_PTE,
				      level - 1);
			set_entry(replica, slot, level, __pa(table) | _PAGE_TABLE | OWN_TABLE);
		}
		slot = table_of(*slot) + index_of(addr, level - 1);
	}
	return slot;
}

static void copy_around(pteval_t *slot, const struct walk *walk, unsigned int nr)
{
	size_t bytes = nr * sizeof(*slot);

	copy_accessed(PTR_ALIGN_DOWN(slot, bytes), PTR_ALIGN_DOWN(walk->slots[walk->end], bytes),
		      nr, walk->end);
}

/* What hardware does on a TLB miss. Returns the master's leaf, or 0. */
static pteval_t load(struct replica *replica, unsigned long addr, bool write)
{
	pteval_t leaf, *slot;
	struct walk walk;

	walk_master(&walk, replica, addr, _PAGE_ACCESSED | (write ? _PAGE_DIRTY : 0));
	leaf = walk.entries[walk.end];
	slot = leaf ? walk_replica(replica, &walk, addr) : NULL;
	if (slot) {
		set_entry(replica, slot, walk.end, copy_of(leaf));
		copy_around(slot, &walk, FAULT_AROUND_PTES);
	}
	return leaf;
}

/* Keeps enough spares for one walk. It never sleeps, but takes the allocator's locks. */
void mmshim_replica_top_up(struct replica *replica)
{
	struct page *page;

	while (READ_ONCE(replica->nr_spares) < MAX_LEVELS - 1) {
		page = mmshim_replica_alloc_table(replica);
		if (!page)
			return;

		guard(replica)(replica);
		list_add(&page->lru, &replica->spares);
		WRITE_ONCE(replica->nr_spares, replica->nr_spares + 1);
	}
}

/*
 * Returns whether to try the access again. Only the rights that a copy may lack
 * are judged here: if the master denies the access, hardware will say so next,
 * with the error code that the process would have seen without replicas.
 */
bool mmshim_replica_fault(struct replica *replica, unsigned long addr,
			  unsigned long error_code)
{
	const pteval_t writable = _PAGE_RW | _PAGE_USER;
	pteval_t leaf;

	if (in_nmi() || this_cpu_read(holds_lock))
		return false;

	guard(replica)(replica);
	leaf = load(replica, addr, error_code & X86_PF_WRITE);
	if (!leaf)
		return false;
	if ((error_code & X86_PF_PROT) &&
	    ((error_code & ~X86_PF_USER) != (X86_PF_PROT | X86_PF_WRITE) ||
	     (leaf & writable) != writable))
		return false;

	replica->faults++;
	count_vm_event(TABLE_REPLICA_FAULT);
	return true;
}

/* For an access that is about to happen. */
void mmshim_replica_load(struct replica *replica, unsigned long addr, bool write)
{
	guard(replica)(replica);
	load(replica, addr, write);
}

/* Copies one table's accessed leaves, and changes no master. Returns where to go on. */
unsigned long mmshim_replica_fill(struct replica *replica, unsigned long addr)
{
	struct walk walk;
	pteval_t *slot;

	guard(replica)(replica);
	walk_master(&walk, replica, addr, 0);
	if (walk.end == 1 || walk.entries[walk.end]) {
		slot = walk_replica(replica, &walk, addr);
		if (slot)
			copy_around(slot, &walk, walk.end == 1 ? PTRS_PER_PTE : 1);
	}
	return entry_end(addr, max(walk.end, 2U));
}

/*
 * With @master, the tables go too if the range covers them or the master no
 * longer has them. Without it, all stay.
 */
static void zap_range(struct replica *replica, pteval_t *table, pteval_t *master,
		      unsigned int level, unsigned long addr, unsigned long end)
{
	unsigned long next;

	for (; addr < end; addr = next) {
		unsigned int index = index_of(addr, level);
		pteval_t entry = table[index], master_entry;

		next = min(entry_end(addr, level), end);
		if (!entry)
			continue;

		master_entry = master ? READ_ONCE(master[index]) : 0;
		if (!is_own_table(entry, level))
			set_entry(replica, table + index, level, 0);
		else if (!master)
			zap_range(replica, table_of(entry), NULL, level - 1, addr, next);
		else if (is_table(master_entry, level) && next - addr < BIT(entry_shift(level)))
			zap_range(replica, table_of(entry), table_of(master_entry), level - 1,
				  addr, next);
		else
			set_entry(replica, table + index, level, 0);
	}
}

static void zap_from_root(struct replica *replica, pgd_t *master, unsigned long start,
			  unsigned long end)
{
	zap_range(replica, (pteval_t *)replica->root, (pteval_t *)master, root_level(), start,
		  min(end, ALIGN(TASK_SIZE_MAX, PGDIR_SIZE)));
}

/*
 * Returns whether tables will be freed. The caller must then flush every CPU's
 * paging caches before it enables preemption.
 */
bool mmshim_replica_flush(struct replica *replica, unsigned long start, unsigned long end)
{
	scoped_guard(replica, replica) {
		if (replica->stopped)
			return false;
		replica->flushes++;
		zap_from_root(replica, replica->mm->pgd, start, end);
		if (list_empty(&replica->unlinked))
			return false;
		list_splice_init(&replica->unlinked, &replica->flushed);
	}
	queue_work(system_unbound_wq, &replica->reap_work);
	return true;
}

/* Drops the leaves of a range that is flushed later, or never. */
void mmshim_replica_forget(struct replica *replica, unsigned long start, unsigned long end)
{
	guard(replica)(replica);
	zap_from_root(replica, NULL, start, end);
}

static void free_tree(struct replica *replica, pteval_t *table, unsigned int level)
{
	unsigned int i;

	for (i = 0; level > 1 && i < PTRS_PER_PTE; i++)
		if (is_own_table(table[i], level))
			free_tree(replica, table_of(table[i]), level - 1);
	mmshim_replica_free_table(replica, virt_to_page(table));
	cond_resched();
}

static void free_trees(struct replica *replica, struct list_head *trees)
{
	struct ptdesc *tree, *next;

	list_for_each_entry_safe(tree, next, trees, pt_list)
		free_tree(replica, ptdesc_address(tree), tree->pt_index);
}

void mmshim_replica_reap(struct work_struct *reap_work)
{
	struct replica *replica = container_of(reap_work, struct replica, reap_work);
	LIST_HEAD(trees);

	scoped_guard(replica, replica)
		list_splice_init(&replica->flushed, &trees);
	/* Wait for the TLB flushes of these trees, which run without preemption. */
	synchronize_rcu();
	free_trees(replica, &trees);
}

/* Once flushes can miss the replica, its lock no longer keeps the master's tables alive. */
void mmshim_replica_stop(struct replica *replica)
{
	guard(replica)(replica);
	replica->stopped = true;
}

/* Frees all but the root. No CPU and no hook can reach the replica any more. */
void mmshim_replica_empty(struct replica *replica)
{
	pteval_t *spare;

	/* Waiting for a reap_work that is only queued could fill our own workqueue. */
	cancel_work_sync(&replica->reap_work);
	free_trees(replica, &replica->flushed);
	zap_from_root(replica, replica->mm->pgd, 0, ULONG_MAX);
	free_trees(replica, &replica->unlinked);
	while ((spare = take_spare(replica)))
		mmshim_replica_free_table(replica, virt_to_page(spare));
}
