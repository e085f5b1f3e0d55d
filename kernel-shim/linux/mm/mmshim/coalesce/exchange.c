// SPDX-License-Identifier: GPL-2.0
/*
 * Exchanging the frames of two anonymous folios, with no third.
 *
 * This is two migrations at once. Both folios are replaced by migration
 * entries, their contents and identities are swapped, and each one's entries
 * are then pointed at the other. Whoever touches either waits, as for any
 * migration, on the lock of the folio that the entry names.
 */
#include <linux/highmem.h>
#include <linux/memcontrol.h>
#include <linux/mm_inline.h>
#include <linux/page-isolation.h>
#include <linux/pagemap.h>
#include <linux/rmap.h>
#include <linux/swap.h>
#include <linux/uaccess.h>

#include "../../internal.h"
#include "move.h"

/* The size of the bounce buffer, which is on the stack. */
#define CHUNK_BYTES	512

/* The page flags that describe the data rather than the frame. Both folios are up to date. */
#define DATA_FLAGS	(BIT(PG_referenced) | BIT(PG_dirty) | BIT(PG_active) |	   \
			 BIT(PG_unevictable) | BIT(PG_workingset) | BIT(PG_reclaim) | \
			 BIT(PG_swapbacked) | BIT(PG_young) | BIT(PG_idle) |	   \
			 LRU_REFS_MASK)

/* One folio's data, with its source and destination. */
struct side {
	struct folio *from;
	struct folio *to;
	struct anon_vma *anon_vma;
	bool queued;			/* for a deferred split */
	bool partially_mapped;
};

/* As in migration, a page goes to ZONE_MOVABLE or CMA only if it came from such memory. */
static bool can_migrate_to(struct folio *frame, struct folio *occupant)
{
	return folio_nid(frame) == folio_nid(occupant) &&
	       !is_migrate_isolate_page(&frame->page) &&
	       (folio_is_longterm_pinnable(frame) ||
		!folio_is_longterm_pinnable(occupant));
}

/* Could @occupant take the frames of @source, which is a base or a huge page? */
bool mmshim_exchangeable(struct folio *source, struct folio *occupant)
{
	return folio_test_anon(occupant) && !folio_test_ksm(occupant) &&
	       folio_order(occupant) == folio_order(source) &&
	       (!folio_test_large(occupant) || mmshim_folio_huge(occupant)) &&
	       folio_mapcount(occupant) == 1 && can_migrate_to(source, occupant);
}

/* On a memory error, both chunks are left as they were. */
static bool swap_chunk(void *a, void *b)
{
	u8 saved[CHUNK_BYTES];

	if (copy_mc_to_kernel(saved, a, CHUNK_BYTES))
		return false;
	if (copy_mc_to_kernel(a, b, CHUNK_BYTES)) {
		memcpy(a, saved, CHUNK_BYTES);
		return false;
	}
	memcpy(b, saved, CHUNK_BYTES);
	return true;
}

static bool swap_contents(struct folio *a, struct folio *b)
{
	size_t done;

	if (folio_contain_hwpoisoned_page(a) || folio_contain_hwpoisoned_page(b))
		return false;

	for (done = 0; done < folio_size(a); done += CHUNK_BYTES) {
		if (!swap_chunk(folio_address(a) + done, folio_address(b) + done))
			goto undo;
		if (done && PAGE_ALIGNED(done))
			cond_resched();
	}
	return true;

undo:
	/* A second memory error must not keep the other chunks from going back. */
	while (done) {
		done -= CHUNK_BYTES;
		WARN_ON_ONCE(!swap_chunk(folio_address(a) + done, folio_address(b) + done));
	}
	return false;
}

static void swap_metadata(struct folio *a, struct folio *b)
{
	unsigned long a_flags = READ_ONCE(a->flags), b_flags = READ_ONCE(b->flags);
	struct address_space *a_mapping = a->mapping;

	/* Atomically: PG_waiters and PG_hwpoison are set without a reference. */
	set_mask_bits(&a->flags, DATA_FLAGS, b_flags & DATA_FLAGS);
	set_mask_bits(&b->flags, DATA_FLAGS, a_flags & DATA_FLAGS);
	folio_xchg_last_cpupid(a, folio_xchg_last_cpupid(b, folio_last_cpupid(a)));

	WRITE_ONCE(a->mapping, b->mapping);
	WRITE_ONCE(b->mapping, a_mapping);
	swap(a->index, b->index);
#ifdef CONFIG_MEMCG
	/* The sizes and the node are the same, so no counter changes. */
	swap(a->memcg_data, b->memcg_data);
#endif
}

/*
 * Returns whether we hold the only reference. The folio then leaves the deferred
 * split queue, and loses the flags that remove_migration_ptes() will restore.
 */
static bool detach(struct side *side)
{
	struct folio *folio = side->from;
	long i;

	if (folio_mapped(folio) || !folio_ref_freeze(folio, 1))
		return false;
	if (folio_test_large(folio)) {
		side->partially_mapped = folio_test_partially_mapped(folio);
		side->queued = folio_unqueue_deferred_split(folio);
	}
	folio_ref_unfreeze(folio, 1);

	/* PG_mlocked or PG_anon_exclusive can be left over from a racing munlock() or munmap(). */
	if (folio_test_clear_mlocked(folio))
		zone_stat_sub_folio(folio, NR_MLOCK);
	for (i = 0; i < folio_nr_pages(folio); i++)
		ClearPageAnonExclusive(folio_page(folio, i));
	return true;
}

static void remap(struct side *side)
{
	/* mlock counts only what is on an LRU list. */
	folio_add_lru(side->to);
	lru_add_drain();

	/* Requeue first: once the folio is mapped, an unmap may queue it as partially mapped. */
	if (side->queued)
		deferred_split_folio(side->to, side->partially_mapped);

	remove_exchange_ptes(side->from, side->to);
	mmshim_restore_mlock(side->to);
}

/* Both folios are locked and isolated, and that is our only reference. */
static enum mmshim_status exchange(struct side *a, struct side *b)
{
	enum mmshim_status status = MMSHIM_DONE;

	try_to_migrate(a->from, 0);
	try_to_migrate(b->from, 0);

	if (!detach(a) || !detach(b))
		status = MMSHIM_BUSY;
	else if (!swap_contents(a->from, b->from))
		status = MMSHIM_UNMOVABLE;

	if (status == MMSHIM_DONE) {
		swap_metadata(a->from, b->from);
		swap(a->to, b->to);
	}
	remap(a);
	remap(b);
	return status;
}

/* Checks under the folio lock, since what the caller saw without it may have changed. */
static enum mmshim_status check_exchange_folio(struct folio *folio)
{
	if (!folio_test_anon(folio) || folio_test_ksm(folio) ||
	    folio_mapcount(folio) != 1 || folio_test_writeback(folio))
		return MMSHIM_BUSY;
	if (folio_contain_hwpoisoned_page(folio))
		return MMSHIM_UNMOVABLE;
	/* Someone else has yet to swap the same page in. */
	if (folio_test_swapcache(folio) && !folio_free_swap(folio))
		return MMSHIM_SHARED;
	return mmshim_folio_pinned(folio, 1) ? MMSHIM_PINNED : MMSHIM_DONE;
}

static bool isolate_both(struct folio *a, struct folio *b)
{
	if (!folio_isolate_lru(a))
		return false;
	if (!folio_isolate_lru(b)) {
		folio_putback_lru(a);
		return false;
	}

	/* The caller's references will do. */
	folio_put(a);
	folio_put(b);
	return true;
}

/**
 * mmshim_exchange() - let two anonymous folios trade frames
 * @a: locked, with one reference of the caller's
 * @b: the same, and mmshim_exchangeable() with @a
 *
 * Return: MMSHIM_DONE, or why each has stayed where it was.
 */
enum mmshim_status mmshim_exchange(struct folio *a, struct folio *b)
{
	struct side first = { .from = a, .to = a }, second = { .from = b, .to = b };
	enum mmshim_status status = check_exchange_folio(a) ?: check_exchange_folio(b);

	if (status != MMSHIM_DONE)
		return status;

	/* Unmapped, a folio no longer keeps its anon_vma alive. */
	first.anon_vma = folio_get_anon_vma(a);
	second.anon_vma = folio_get_anon_vma(b);

	if (first.anon_vma && second.anon_vma && folio_order(a) == folio_order(b) &&
	    isolate_both(a, b))
		status = exchange(&first, &second);
	else
		status = MMSHIM_BUSY;

	if (first.anon_vma)
		put_anon_vma(first.anon_vma);
	if (second.anon_vma)
		put_anon_vma(second.anon_vma);
	return status;
}
