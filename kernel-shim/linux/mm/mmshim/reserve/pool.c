// SPDX-License-Identifier: GPL-2.0
/*
 * The bookkeeping of the reserve. Bitmaps find a block by its PFN, and
 * lists find one that is not lent by its zone.
 */
#include <linux/bitmap.h>
#include <linux/kref.h>
#include <linux/memcontrol.h>
#include <linux/page-isolation.h>
#include <linux/slab.h>
#include <linux/vmstat.h>
#include <linux/xarray.h>

#include "pool.h"

/* In the order of eviction: what took the least work to get goes first. */
enum block_type { LOOSE, LOOSE_ZEROED, FIXED, FIXED_ZEROED, NR_BLOCK_TYPES };

struct pool_gigabyte {
	DECLARE_BITMAP(fixed, GIGABYTE_BLOCKS);
	DECLARE_BITMAP(loose, GIGABYTE_BLOCKS);
	DECLARE_BITMAP(zeroed, GIGABYTE_BLOCKS);
	DECLARE_BITMAP(lent, GIGABYTE_BLOCKS);
};

struct pool_node {
	unsigned int held[NR_BLOCK_TYPES];	/* lent or not */
	struct list_head idle[MAX_NR_ZONES][NR_BLOCK_TYPES];
};

struct mmshim_pool {
	struct kref users;
	struct list_head link;
	/* Entries stay until the end, so that a return never allocates. */
	struct xarray gigabytes;
	struct pool_node nodes[];
};

/* Protects the list and all that is in a pool. Reclaim takes it. */
static DEFINE_SPINLOCK(pools_lock);
static LIST_HEAD(pools);

static struct pool_gigabyte *gigabyte_of(struct mmshim_pool *pool,
					 unsigned long frame)
{
	return xa_load(&pool->gigabytes, frame / GIGABYTE_FRAMES);
}

static enum block_type block_type_of(struct pool_gigabyte *gigabyte, unsigned int index)
{
	bool zeroed = test_bit(index, gigabyte->zeroed);

	if (test_bit(index, gigabyte->loose))
		return zeroed ? LOOSE_ZEROED : LOOSE;
	return zeroed ? FIXED_ZEROED : FIXED;
}

static void add_block(struct mmshim_pool *pool, struct folio *block, bool loose,
		      bool zeroed, bool lent)
{
	struct pool_gigabyte *gigabyte = gigabyte_of(pool, folio_pfn(block));
	unsigned int index = mmshim_block_index(folio_pfn(block));
	struct pool_node *node = &pool->nodes[folio_nid(block)];
	enum block_type block_type;

	__set_bit(index, loose ? gigabyte->loose : gigabyte->fixed);
	__assign_bit(index, gigabyte->zeroed, zeroed);
	__assign_bit(index, gigabyte->lent, lent);

	block_type = block_type_of(gigabyte, index);
	node->held[block_type]++;
	/* Newest first, so that eviction finishes one gigabyte before the next. */
	if (!lent)
		list_add(&block->lru, &node->idle[folio_zonenum(block)][block_type]);
}

static enum block_type del_block(struct mmshim_pool *pool, struct folio *block)
{
	struct pool_gigabyte *gigabyte = gigabyte_of(pool, folio_pfn(block));
	unsigned int index = mmshim_block_index(folio_pfn(block));
	enum block_type block_type = block_type_of(gigabyte, index);

	pool->nodes[folio_nid(block)].held[block_type]--;
	if (!__test_and_clear_bit(index, gigabyte->lent))
		list_del(&block->lru);
	__clear_bit(index, gigabyte->fixed);
	__clear_bit(index, gigabyte->loose);
	__clear_bit(index, gigabyte->zeroed);
	return block_type;
}

static struct folio *lend(struct mmshim_pool *pool, struct folio *block)
{
	unsigned long frame = folio_pfn(block);

	__set_bit(mmshim_block_index(frame), gigabyte_of(pool, frame)->lent);
	list_del(&block->lru);
	return block;
}

/* Memory failure can only flag a page that the kernel holds. */
static bool poisoned(struct folio *block)
{
	int i;

	if (!IS_ENABLED(CONFIG_MEMORY_FAILURE) ||
	    !atomic_long_read(&num_poisoned_pages))
		return false;

	for (i = 0; i < BLOCK_FRAMES; i++)
		if (PageHWPoison(folio_page(block, i)))
			return true;
	return false;
}

static void account(struct folio *block, long pages)
{
	mod_node_page_state(folio_pgdat(block), NR_KERNEL_MISC_RECLAIMABLE, pages);
}

/* Undoes prep_compound_page(), as free_pages_prepare() would, and frees each page. */
static void free_as_base_pages(struct folio *block)
{
	struct page *head = &block->page;
	int i;

	/* The block was never mapped, so any other reference is a PFN walker's, and brief. */
	while (!folio_ref_freeze(block, 1))
		cond_resched();

	set_mask_bits(&head[1].flags, PAGE_FLAGS_SECOND, 0);
	for (i = 1; i < BLOCK_FRAMES; i++) {
		head[i].mapping = NULL;
		clear_compound_head(head + i);
	}
	ClearPageCompound(head);
	page_ref_unfreeze(head, 1);

	split_page(head, HPAGE_PMD_ORDER);
	for (i = 0; i < BLOCK_FRAMES; i++)
		__free_page(head + i);
}

static void free_block(struct folio *block)
{
	account(block, -BLOCK_FRAMES);
	/* The allocator withholds a poisoned page only if it is freed alone. */
	if (poisoned(block))
		free_as_base_pages(block);
	else
		folio_put(block);
}

/* Whoever has isolated a block waits for it, and has emptied the reserve there already. */
static bool is_isolated(struct folio *block)
{
	return is_migrate_isolate_page(&block->page);
}

struct mmshim_pool *mmshim_pool_create(void)
{
	struct mmshim_pool *pool;
	int nid, zone, block_type;

	pool = kvzalloc(struct_size(pool, nodes, nr_node_ids), GFP_KERNEL_ACCOUNT);
	if (!pool)
		return NULL;

	kref_init(&pool->users);
	xa_init(&pool->gigabytes);
	for (nid = 0; nid < nr_node_ids; nid++)
		for (zone = 0; zone < MAX_NR_ZONES; zone++)
			for (block_type = 0; block_type < NR_BLOCK_TYPES; block_type++)
				INIT_LIST_HEAD(&pool->nodes[nid].idle[zone][block_type]);

	guard(spinlock)(&pools_lock);
	list_add(&pool->link, &pools);
	return pool;
}

static bool evict_at(struct mmshim_pool *pool, unsigned long frame)
{
	struct pool_gigabyte *gigabyte = gigabyte_of(pool, frame);
	unsigned int index = mmshim_block_index(frame);

	if (!gigabyte || test_bit(index, gigabyte->lent) ||
	    !(test_bit(index, gigabyte->fixed) || test_bit(index, gigabyte->loose)))
		return false;

	del_block(pool, pfn_folio(frame));
	return true;
}

/* The pool stays listed while it empties, for the OOM killer to find. */
static void destroy(struct kref *users)
{
	struct mmshim_pool *pool = container_of(users, struct mmshim_pool, users);
	struct pool_gigabyte *gigabyte;
	unsigned long number, frame;
	bool evicted;
	int i;

	xa_for_each(&pool->gigabytes, number, gigabyte) {
		for (i = 0; i < GIGABYTE_BLOCKS; i++) {
			frame = number * GIGABYTE_FRAMES + i * BLOCK_FRAMES;
			scoped_guard(spinlock, &pools_lock)
				evicted = evict_at(pool, frame);
			if (evicted)
				free_block(pfn_folio(frame));
			cond_resched();
		}
	}

	scoped_guard(spinlock, &pools_lock)
		list_del(&pool->link);
	xa_for_each(&pool->gigabytes, number, gigabyte)
		kfree(gigabyte);
	xa_destroy(&pool->gigabytes);
	kvfree(pool);
}

void mmshim_pool_get(struct mmshim_pool *pool)
{
	kref_get(&pool->users);
}

void mmshim_pool_put(struct mmshim_pool *pool)
{
	kref_put(&pool->users, destroy);
}

static bool alloc_gigabyte_entry(struct mmshim_pool *pool, unsigned long frame)
{
	struct pool_gigabyte *gigabyte;
	int err;

	if (gigabyte_of(pool, frame))
		return true;

	gigabyte = kzalloc(sizeof(*gigabyte), GFP_KERNEL);
	if (!gigabyte)
		return false;
	err = xa_insert(&pool->gigabytes, frame / GIGABYTE_FRAMES, gigabyte,
			GFP_KERNEL);
	if (err)
		kfree(gigabyte);
	return err != -ENOMEM;
}

/* Takes over @block, fresh from the allocator. On failure it is freed. */
bool mmshim_pool_add(struct mmshim_pool *pool, struct folio *block, bool loose)
{
	/* Under init_on_alloc, the allocator has just cleared the block. */
	bool zeroed = want_init_on_alloc(GFP_TRANSHUGE_LIGHT);
	bool added = alloc_gigabyte_entry(pool, folio_pfn(block));

	account(block, BLOCK_FRAMES);
	spin_lock(&pools_lock);
	added = added && !is_isolated(block);
	if (added)
		add_block(pool, block, loose, zeroed, false);
	spin_unlock(&pools_lock);

	if (!added)
		free_block(block);
	return added;
}

/* Returns whether the block at @frame is held. A loose block becomes fixed. */
bool mmshim_pool_fix(struct mmshim_pool *pool, unsigned long frame)
{
	struct pool_gigabyte *gigabyte = gigabyte_of(pool, frame);
	unsigned int index = mmshim_block_index(frame);

	if (!gigabyte)
		return false;

	guard(spinlock)(&pools_lock);
	if (test_bit(index, gigabyte->loose)) {
		bool lent = test_bit(index, gigabyte->lent);
		bool zeroed = del_block(pool, pfn_folio(frame)) == LOOSE_ZEROED;

		add_block(pool, pfn_folio(frame), false, zeroed, lent);
	}
	return test_bit(index, gigabyte->fixed);
}

bool mmshim_pool_holds(struct mmshim_pool *pool, unsigned long frame)
{
	struct pool_gigabyte *gigabyte = gigabyte_of(pool, frame);
	unsigned int index = mmshim_block_index(frame);

	guard(spinlock)(&pools_lock);
	return gigabyte &&
	       (test_bit(index, gigabyte->fixed) || test_bit(index, gigabyte->loose));
}

struct mmshim_block_counts mmshim_pool_fixed(struct mmshim_pool *pool,
					     unsigned long start, unsigned long end)
{
	struct pool_gigabyte *gigabyte = gigabyte_of(pool, start);
	unsigned int index = mmshim_block_index(start);
	struct mmshim_block_counts counts = {};

	if (!gigabyte)
		return counts;

	guard(spinlock)(&pools_lock);
	for_each_set_bit_from(index, gigabyte->fixed, mmshim_block_index(end - 1) + 1) {
		counts.held++;
		counts.zeroed += test_bit(index, gigabyte->zeroed);
	}
	return counts;
}

struct mmshim_block_counts mmshim_pool_loose(struct mmshim_pool *pool, int nid)
{
	unsigned int *held = pool->nodes[nid].held;

	guard(spinlock)(&pools_lock);
	return (struct mmshim_block_counts) {
		.held = held[LOOSE] + held[LOOSE_ZEROED],
		.zeroed = held[LOOSE_ZEROED],
	};
}

static struct folio *discard_if_poisoned(struct mmshim_pool *pool, struct folio *block)
{
	if (!block || !poisoned(block))
		return block;

	mmshim_pool_discard(pool, block);
	return NULL;
}

struct folio *mmshim_pool_lend_fixed(struct mmshim_pool *pool,
				     unsigned long frame, bool *zeroed)
{
	struct pool_gigabyte *gigabyte = gigabyte_of(pool, frame);
	unsigned int index = mmshim_block_index(frame);
	struct folio *block = NULL;

	spin_lock(&pools_lock);
	if (gigabyte && test_bit(index, gigabyte->fixed) &&
	    !test_bit(index, gigabyte->lent)) {
		*zeroed = test_bit(index, gigabyte->zeroed);
		block = lend(pool, pfn_folio(frame));
	}
	spin_unlock(&pools_lock);
	return discard_if_poisoned(pool, block);
}

struct folio *mmshim_pool_lend_loose(struct mmshim_pool *pool, int nid,
				     enum zone_type highest, bool zeroed)
{
	enum block_type block_type = zeroed ? LOOSE_ZEROED : LOOSE;
	struct folio *block = NULL;
	int zone;

	spin_lock(&pools_lock);
	for (zone = highest; zone >= 0 && !block; zone--)
		block = list_first_entry_or_null(&pool->nodes[nid].idle[zone][block_type],
						 struct folio, lru);
	if (block)
		lend(pool, block);
	spin_unlock(&pools_lock);
	return discard_if_poisoned(pool, block);
}

static struct folio *find_gigabyte(struct mmshim_pool *pool, int nid,
				   enum zone_type highest)
{
	struct pool_gigabyte *gigabyte;
	struct folio *first, *last;
	unsigned long number;

	if (pool->nodes[nid].held[FIXED_ZEROED] < GIGABYTE_BLOCKS)
		return NULL;

	xa_for_each(&pool->gigabytes, number, gigabyte) {
		if (!bitmap_full(gigabyte->fixed, GIGABYTE_BLOCKS) ||
		    !bitmap_full(gigabyte->zeroed, GIGABYTE_BLOCKS) ||
		    !bitmap_empty(gigabyte->lent, GIGABYTE_BLOCKS))
			continue;

		first = pfn_folio(number * GIGABYTE_FRAMES);
		last = mmshim_nth_block(first, GIGABYTE_BLOCKS - 1);
		if (folio_nid(first) == nid && folio_nid(last) == nid &&
		    folio_zonenum(last) <= highest)
			return first;
	}
	return NULL;
}

/* Lends every block of a gigabyte that is all zeroed, and returns the first. */
struct folio *mmshim_pool_lend_gigabyte(struct mmshim_pool *pool, int nid,
					enum zone_type highest)
{
	struct folio *first;
	int i, bad;

	spin_lock(&pools_lock);
	first = find_gigabyte(pool, nid, highest);
	for (i = 0; first && i < GIGABYTE_BLOCKS; i++)
		lend(pool, mmshim_nth_block(first, i));
	spin_unlock(&pools_lock);
	if (!first)
		return NULL;

	for (bad = 0; bad < GIGABYTE_BLOCKS; bad++)
		if (!discard_if_poisoned(pool, mmshim_nth_block(first, bad)))
			break;
	if (bad == GIGABYTE_BLOCKS)
		return first;

	for (i = 0; i < GIGABYTE_BLOCKS; i++)
		if (i != bad)
			mmshim_pool_return(pool, mmshim_nth_block(first, i), true);
	return NULL;
}

/* Takes back a block that was never mapped, and undoes any charge. */
void mmshim_pool_return(struct mmshim_pool *pool, struct folio *block, bool zeroed)
{
	bool loose, kept;

	mem_cgroup_uncharge(block);

	spin_lock(&pools_lock);
	loose = del_block(pool, block) < FIXED;
	kept = !is_isolated(block);
	if (kept)
		add_block(pool, block, loose, zeroed, false);
	spin_unlock(&pools_lock);

	if (!kept)
		free_block(block);
}

/* The block is a process's huge page now. */
void mmshim_pool_spend(struct mmshim_pool *pool, struct folio *block)
{
	enum block_type block_type;

	spin_lock(&pools_lock);
	block_type = del_block(pool, block);
	spin_unlock(&pools_lock);

	count_vm_event(THP_RESERVE_ALLOC);
	if (block_type == LOOSE_ZEROED || block_type == FIXED_ZEROED)
		count_vm_event(THP_RESERVE_ZEROED_ALLOC);
	account(block, -BLOCK_FRAMES);
	folio_put(block);
}

void mmshim_pool_discard(struct mmshim_pool *pool, struct folio *block)
{
	scoped_guard(spinlock, &pools_lock)
		del_block(pool, block);
	free_block(block);
}

/* Borrows a loose block of @loan's node if there is one, by preference as @zeroed says. */
void mmshim_borrow_loose(struct mmshim_pool *pool, struct mmshim_loan *loan, bool zeroed)
{
	loan->block = mmshim_pool_lend_loose(pool, loan->nid, ZONE_MOVABLE, zeroed);
	if (!loan->block) {
		zeroed = !zeroed;
		loan->block = mmshim_pool_lend_loose(pool, loan->nid, ZONE_MOVABLE, zeroed);
	}
	loan->zeroed = loan->block && zeroed;
}

void mmshim_end_loan(struct mmshim_pool *pool, const struct mmshim_loan *loan)
{
	if (loan->used)
		mmshim_pool_spend(pool, loan->block);
	else if (loan->block)
		mmshim_pool_return(pool, loan->block, loan->zeroed);
}

/* Fills the bitmap @blocks with those of gigabyte @number that anyone holds. */
void mmshim_pools_held(unsigned long number, unsigned long *blocks)
{
	struct pool_gigabyte *gigabyte;
	struct mmshim_pool *pool;

	bitmap_zero(blocks, GIGABYTE_BLOCKS);

	guard(spinlock)(&pools_lock);
	list_for_each_entry(pool, &pools, link) {
		gigabyte = xa_load(&pool->gigabytes, number);
		if (!gigabyte)
			continue;
		bitmap_or(blocks, blocks, gigabyte->fixed, GIGABYTE_BLOCKS);
		bitmap_or(blocks, blocks, gigabyte->loose, GIGABYTE_BLOCKS);
	}
}

unsigned long mmshim_pools_count(int nid)
{
	struct mmshim_pool *pool;
	unsigned long blocks = 0;
	int block_type;

	guard(spinlock)(&pools_lock);
	list_for_each_entry(pool, &pools, link)
		for (block_type = 0; block_type < NR_BLOCK_TYPES; block_type++)
			blocks += pool->nodes[nid].held[block_type];
	return blocks;
}

static struct folio *del_cheapest_block(struct zone *zone)
{
	struct mmshim_pool *pool;
	struct list_head *idle;
	struct folio *block;
	int block_type;

	guard(spinlock)(&pools_lock);
	for (block_type = 0; block_type < NR_BLOCK_TYPES; block_type++) {
		list_for_each_entry(pool, &pools, link) {
			idle = pool->nodes[zone_to_nid(zone)].idle[zone_idx(zone)];
			block = list_first_entry_or_null(&idle[block_type], struct folio, lru);
			if (block) {
				del_block(pool, block);
				return block;
			}
		}
	}
	return NULL;
}

/* Frees one block of @zone, if there is one that is not lent. */
bool mmshim_pools_evict(struct zone *zone)
{
	struct folio *block = del_cheapest_block(zone);

	if (block)
		free_block(block);
	return block;
}

void mmshim_pools_evict_at(unsigned long frame)
{
	struct mmshim_pool *pool;
	bool evicted = false;

	spin_lock(&pools_lock);
	list_for_each_entry(pool, &pools, link)
		evicted |= evict_at(pool, frame);
	spin_unlock(&pools_lock);

	if (evicted)
		free_block(pfn_folio(frame));
}
