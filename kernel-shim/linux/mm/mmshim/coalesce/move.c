// SPDX-License-Identifier: GPL-2.0
/*
 * MMSHIM_IOC_MOVE: put a process's pages at chosen frames.
 *
 * An item is worked in rounds. Each looks at the pages that are not settled,
 * exchanges at once, and collects migrations and evictions so that they share
 * a TLB flush. What an eviction frees is taken in the next round.
 */
#include <linux/hugetlb.h>
#include <linux/memory_hotplug.h>
#include <linux/migrate.h>
#include <linux/pagemap.h>
#include <linux/sched/signal.h>
#include <linux/slab.h>
#include <linux/swap.h>
#include <linux/userfaultfd_k.h>

#include "../../internal.h"
#include "move.h"

/* The outcome for one page. Those from PINNED on get another round. */
enum outcome {
	ABSENT, IN_PLACE, MOVED, EXCHANGED, DISPLACED, UNMOVABLE, SHARED, OCCUPIED,
	PINNED, BUSY, WAITING,
	NR_OUTCOMES
};

/* The move of one item. */
struct mover {
	struct mmshim_job *job;
	struct mmshim_move item;	/* its status stays done unless it is refused whole */
	bool wrong_node;
	bool may_evict;
	struct mmshim_eviction eviction;
	struct list_head migrate_list;	/* the folios in @sources */
	u8 outcomes[BLOCK_FRAMES];
	struct folio *sources[BLOCK_FRAMES];
	struct folio *targets[BLOCK_FRAMES];
};

static enum outcome outcome_of(enum mmshim_status status, enum outcome success)
{
	switch (status) {
	case MMSHIM_DONE:
		return success;
	case MMSHIM_UNMAPPED:
		return ABSENT;
	case MMSHIM_UNMOVABLE:
		return UNMOVABLE;
	case MMSHIM_SHARED:
		return SHARED;
	case MMSHIM_NO_MEMORY:
		return OCCUPIED;
	case MMSHIM_PINNED:
		return PINNED;
	default:
		return BUSY;
	}
}

static struct folio *get_target_folio(struct folio *source, unsigned long data)
{
	struct mover *mover = (struct mover *)data;
	unsigned int i;

	for (i = 0; i < mover->item.nr_pages; i++) {
		if (mover->sources[i] == source && mover->outcomes[i] != MOVED) {
			if (folio_order(source) != folio_order(mover->targets[i]))
				break;
			memset(&mover->outcomes[i], MOVED, folio_nr_pages(source));
			folio_get(mover->targets[i]);
			return mover->targets[i];
		}
	}
	return NULL;
}

static void put_target_folio(struct folio *target, unsigned long data)
{
	struct mover *mover = (struct mover *)data;

	memset(&mover->outcomes[folio_pfn(target) - mover->item.frame], BUSY,
	       folio_nr_pages(target));
	folio_put(target);
}

static void migrate_isolated(struct mover *mover)
{
	unsigned int i;

	if (list_empty(&mover->migrate_list))
		return;

	/* The MIGRATE_SYNC modes wait uninterruptibly for locks. */
	migrate_pages(&mover->migrate_list, get_target_folio, put_target_folio,
		      (unsigned long)mover, MIGRATE_ASYNC, MR_MMSHIM, NULL);
	putback_movable_pages(&mover->migrate_list);
	lru_add_drain();

	for (i = 0; i < mover->item.nr_pages; i++) {
		if (mover->targets[i])
			folio_put(mover->targets[i]);
		mover->sources[i] = NULL;
		mover->targets[i] = NULL;
	}
}

/* Drops the references on @source and @block. */
static enum outcome migrate_huge(struct folio *source, struct folio *block)
{
	struct mmshim_loan loan = { .block = block };
	enum mmshim_status status = mmshim_migrate_into(source, &loan);

	if (status == MMSHIM_DONE)
		mmshim_restore_mlock(block);
	folio_put(block);
	return outcome_of(status, MOVED);
}

/* Returns WAITING if the occupant has to be evicted instead. */
static enum outcome try_exchange(struct mover *mover, struct folio *source,
				 struct folio *occupant)
{
	enum outcome outcome = BUSY;
	bool own;

	/* An exchange with a file's page would reach into each file system's migration. */
	if (!folio_test_anon(source) || !mmshim_exchangeable(source, occupant))
		return WAITING;
	if (!folio_trylock(occupant))
		return BUSY;
	if (!mmshim_exchangeable(source, occupant))
		goto unlock;

	own = mmshim_folio_mapped_by(occupant, mover->job->mm);
	if (!(mover->job->flags & (own ? MMSHIM_MOVE_EXCHANGE_OWN : MMSHIM_MOVE_EXCHANGE))) {
		outcome = own ? OCCUPIED : WAITING;
	} else if (folio_trylock(source)) {
		outcome = outcome_of(mmshim_exchange(source, occupant),
				     own ? DISPLACED : EXCHANGED);
		folio_unlock(source);
	}
unlock:
	folio_unlock(occupant);
	/* Migration can move a page that is shared through swap. */
	return outcome == SHARED ? WAITING : outcome;
}

/* Returns MMSHIM_DONE if it is worth evicting @occupant. */
static enum mmshim_status check_occupant(struct folio *occupant)
{
	if (__folio_test_movable(occupant))
		return MMSHIM_DONE;
	if (folio_test_locked(occupant) || folio_test_writeback(occupant))
		return MMSHIM_BUSY;
	return mmshim_folio_pinned(occupant, 1) ? MMSHIM_PINNED : MMSHIM_DONE;
}

static bool has_room(struct mover *mover, struct folio *source)
{
	return mmshim_zone_has_room(mover->item.frame, folio_pfn(source), folio_nr_pages(source));
}

/* Returns WAITING if @occupant is on its way out. */
static enum outcome displace(struct mover *mover, struct folio *source, struct folio *occupant)
{
	enum outcome outcome = try_exchange(mover, source, occupant);

	if (outcome == WAITING)
		outcome = outcome_of(check_occupant(occupant),
				     mover->may_evict ? WAITING : OCCUPIED);
	if (outcome == WAITING && !has_room(mover, source))
		outcome = OCCUPIED;
	if (outcome == WAITING)
		outcome = outcome_of(mmshim_evict_folio(&mover->eviction, occupant), WAITING);
	return outcome;
}

/* For a base page, or a folio of the page cache. Drops the reference on @source. */
static enum outcome move_folio(struct mover *mover, struct folio *source, unsigned int i)
{
	unsigned long first = mover->item.frame + i, frame = first;
	struct folio *occupant, *target = NULL;
	enum outcome outcome = WAITING;
	bool is_free = true;

	while (outcome == WAITING && frame - first < folio_nr_pages(source)) {
		outcome = outcome_of(mmshim_get_occupant(frame++, &occupant), WAITING);
		if (!occupant)
			continue;

		is_free = false;
		frame = folio_pfn(occupant) + folio_nr_pages(occupant);
		outcome = displace(mover, source, occupant);
		folio_put(occupant);
	}

	if (outcome == WAITING && is_free) {
		if (has_room(mover, source))
			target = mmshim_alloc_at(pfn_to_page(first), folio_order(source), false);
		else
			outcome = OCCUPIED;
	}
	if (target && isolate_folio_to_list(source, &mover->migrate_list)) {
		mover->sources[i] = source;
		mover->targets[i] = target;
	} else if (target) {
		folio_put(target);
		outcome = BUSY;
	}
	folio_put(source);
	return outcome;
}

/* Returns WAITING if the block is free, or is to be emptied. */
static enum outcome check_target_block(struct mover *mover, struct folio *source,
				       const struct mmshim_census *census)
{
	struct folio *occupant;
	enum outcome outcome;

	if (!mmshim_block_can_be_had(mover->item.frame, census))
		return UNMOVABLE;
	if (!census->movable)
		return WAITING;

	if (census->huge) {
		outcome = outcome_of(mmshim_get_occupant(mover->item.frame, &occupant), BUSY);
		if (!occupant)
			return outcome;
		outcome = try_exchange(mover, source, occupant);
		if (outcome == WAITING)
			outcome = outcome_of(check_occupant(occupant), WAITING);
		folio_put(occupant);
		if (outcome != WAITING)
			return outcome;
	}
	return mover->job->flags & MMSHIM_MOVE_EVICT ? WAITING : OCCUPIED;
}

/* Drops the reference on @source. */
static enum outcome move_huge(struct mover *mover, struct folio *source)
{
	struct mmshim_census census;
	struct folio *block = NULL;
	enum outcome outcome;

	mmshim_count_block(&census, mover->item.frame);
	outcome = check_target_block(mover, source, &census);
	if (outcome == WAITING && !has_room(mover, source))
		outcome = OCCUPIED;
	if (outcome == WAITING && !census.movable)
		block = mmshim_alloc_at(pfn_to_page(mover->item.frame), HPAGE_PMD_ORDER, false);
	else if (outcome == WAITING)
		outcome = outcome_of(mmshim_evict_block(&mover->eviction, &block), WAITING);

	if (block)
		return migrate_huge(source, block);
	folio_put(source);
	return outcome;
}

static bool moves_page_cache(struct mover *mover)
{
	return mover->job->flags & MMSHIM_MOVE_PAGE_CACHE;
}

/* Returns the VMA that holds the item, or refuses the item. */
static struct vm_area_struct *find_vma_of_item(struct mover *mover)
{
	struct mmshim_move *item = &mover->item;
	struct vm_area_struct *vma = vma_lookup(mover->job->mm, item->addr);
	unsigned long end = item->addr + item->nr_pages * PAGE_SIZE;

	if (!moves_page_cache(mover) || !vma || vma->vm_end < end)
		item->status = mmshim_check_vma(vma, end);
	else if (!vma->vm_file || vma_is_anonymous(vma) || is_vm_hugetlb_page(vma) ||
		 (vma->vm_flags & VM_SPECIAL))
		item->status = MMSHIM_UNSUITABLE;
	else
		item->status = MMSHIM_DONE;
	return item->status == MMSHIM_DONE ? vma : NULL;
}

/* Migrates or puts back every page that is isolated. */
static void flush_isolated(struct mover *mover)
{
	migrate_isolated(mover);
	if (mmshim_evict_finish(&mover->eviction) == MMSHIM_NO_MEMORY)
		mover->may_evict = false;
}

/* mmap_lock is held only for the lookup, so that the process is not stalled. */
static enum outcome get_source(struct mover *mover, unsigned int i, struct folio **source,
			       unsigned long *frame)
{
	unsigned long addr = mover->item.addr + i * PAGE_SIZE;
	enum mmshim_status status = MMSHIM_UNMAPPED;
	struct vm_area_struct *vma;

	if (!mmap_read_trylock(mover->job->mm)) {
		/* FOLL_LONGTERM holds mmap_lock until an isolated page is put back. */
		flush_isolated(mover);
		if (mmap_read_lock_killable(mover->job->mm))
			return BUSY;
	}
	vma = find_vma_of_item(mover);
	if (vma && moves_page_cache(mover))
		status = mmshim_get_cached_page(vma, addr, source, frame);
	else if (vma)
		status = mmshim_get_page(vma, addr, source, frame);
	mmap_read_unlock(mover->job->mm);
	return outcome_of(status, WAITING);
}

/* Does @source begin at the item's page @i, and fit the item and its frames from there? */
static bool fits_whole(struct mover *mover, struct folio *source, unsigned long frame,
		       unsigned int i)
{
	unsigned int nr_pages = folio_nr_pages(source);

	return frame == folio_pfn(source) && i + nr_pages <= mover->item.nr_pages &&
	       IS_ALIGNED(mover->item.frame + i, nr_pages);
}

/* Returns WAITING if @source, whose page lies at @frame, should and may leave. */
static enum outcome check_source(struct mover *mover, struct folio *source,
				 unsigned long frame, unsigned int i)
{
	struct mmshim_move *item = &mover->item;
	bool cached = moves_page_cache(mover);

	if (frame == item->frame + i)
		return IN_PLACE;
	/* All who map a file agree on the place of its pages. */
	if (!cached && (folio_test_ksm(source) || folio_likely_mapped_shared(source)))
		return SHARED;

	if (mover->wrong_node)
		item->status = MMSHIM_WRONG_NODE;
	else if (cached ? !fits_whole(mover, source, frame, i) :
			  mmshim_folio_huge(source) && item->nr_pages != HPAGE_PMD_NR)
		item->status = MMSHIM_ALREADY_HUGE;
	if (item->status != MMSHIM_DONE)
		return ABSENT;

	if (folio_is_zone_device(source) || folio_contain_hwpoisoned_page(source))
		return UNMOVABLE;
	if (!folio_test_lru(source))
		return BUSY;
	return outcome_of(check_occupant(source), WAITING);
}

/* Returns the number of pages that it has dealt with. */
static unsigned int move_page(struct mover *mover, unsigned int i)
{
	unsigned int nr_pages = 1;
	struct folio *source;
	unsigned long frame;
	enum outcome outcome;

again:
	outcome = get_source(mover, i, &source, &frame);
	if (outcome != WAITING)
		goto out;

	/* What moves whole has one outcome. An anonymous huge page that PTEs map too does not. */
	if (moves_page_cache(mover)) {
		if (fits_whole(mover, source, frame, i))
			nr_pages = folio_nr_pages(source);
	} else if (!i && mover->item.nr_pages == HPAGE_PMD_NR && mmshim_folio_huge(source) &&
		   folio_mapcount(source) == folio_entire_mapcount(source)) {
		nr_pages = HPAGE_PMD_NR;
	}

	outcome = check_source(mover, source, frame, i);
	if (outcome != WAITING) {
		folio_put(source);
		goto out;
	}

	mover->eviction.source_pfn = frame;
	if (mmshim_pool_holds(mover->job->client->pool, mover->item.frame))
		mmshim_pools_evict_at(ALIGN_DOWN(mover->item.frame, BLOCK_FRAMES));

	if (moves_page_cache(mover) || !folio_test_large(source)) {
		outcome = move_folio(mover, source, i);
	} else if (nr_pages == HPAGE_PMD_NR) {
		outcome = move_huge(mover, source);
	} else if (!mmshim_folio_huge(source)) {
		outcome = outcome_of(mmshim_split(source), WAITING);
		if (outcome == WAITING && !fatal_signal_pending(current))
			goto again;
	} else {
		/* The page has become huge since the round began. */
		folio_put(source);
		outcome = BUSY;
	}
out:
	memset(&mover->outcomes[i], outcome, nr_pages);
	return nr_pages;
}

static void count_outcomes(struct mover *mover, unsigned int *counts)
{
	unsigned int i;

	memset(counts, 0, NR_OUTCOMES * sizeof(*counts));
	for (i = 0; i < mover->item.nr_pages; i++)
		counts[mover->outcomes[i]]++;
}

static void run_round(struct mover *mover)
{
	unsigned int i = 0;

	while (i < mover->item.nr_pages && mover->item.status == MMSHIM_DONE) {
		i += mover->outcomes[i] >= PINNED ? move_page(mover, i) : 1;
		cond_resched();
	}

	flush_isolated(mover);
}

static void report(struct mmshim_move *item, const unsigned int *counts)
{
	const struct {
		enum mmshim_status status;
		unsigned int pages;
	} refusals[] = {
		{ MMSHIM_PINNED, counts[PINNED] },
		{ MMSHIM_UNMOVABLE, counts[UNMOVABLE] },
		{ MMSHIM_BUSY, counts[BUSY] + counts[WAITING] },
		{ MMSHIM_SHARED, counts[SHARED] },
		{ MMSHIM_OCCUPIED, counts[OCCUPIED] },
	};
	unsigned int i, most = 0;

	item->in_place = counts[IN_PLACE];
	item->moved = counts[MOVED];
	item->exchanged = counts[EXCHANGED] + counts[DISPLACED];
	item->displaced = counts[DISPLACED];
	item->pinned = counts[PINNED];
	item->unmovable = counts[UNMOVABLE];
	item->busy = counts[BUSY] + counts[WAITING];
	item->shared = counts[SHARED];
	item->occupied = counts[OCCUPIED];
	if (item->status != MMSHIM_DONE)
		return;

	for (i = 0; i < ARRAY_SIZE(refusals); i++) {
		if (refusals[i].pages > most) {
			most = refusals[i].pages;
			item->status = refusals[i].status;
		}
	}
}

static bool is_node_allowed(struct mover *mover, struct vm_area_struct *vma, int nid)
{
	/* Shmem's policy belongs to ranges of the file, so it can change within a VMA. */
	unsigned int i, nr = moves_page_cache(mover) ? mover->item.nr_pages : 1;

	for (i = 0; i < nr; i++)
		if (!mmshim_node_allowed(mover->job->task, vma, mover->item.addr + i * PAGE_SIZE,
					 nid))
			return false;
	return true;
}

static int begin_item(struct mover *mover)
{
	struct mmshim_move *item = &mover->item;
	struct page *target = pfn_to_online_page(item->frame);
	struct vm_area_struct *vma;

	mover->may_evict = mover->job->flags & MMSHIM_MOVE_EVICT;
	mover->eviction.start = item->frame;
	mover->eviction.end = item->frame + item->nr_pages;
	INIT_LIST_HEAD(&mover->eviction.folios);
	INIT_LIST_HEAD(&mover->migrate_list);

	if (mmap_read_lock_killable(mover->job->mm))
		return -EINTR;
	vma = find_vma_of_item(mover);
	mover->wrong_node = vma && target && !is_node_allowed(mover, vma, page_to_nid(target));
	mmap_read_unlock(mover->job->mm);

	memset(mover->outcomes, WAITING, item->nr_pages);
	return 0;
}

static int run_item(struct mover *mover)
{
	struct mmshim_move *item = &mover->item;
	unsigned int counts[NR_OUTCOMES];
	int round, err;

	err = begin_item(mover);
	if (err)
		return err;

	for (round = 1; ; round++) {
		/* No later round would use the frames that an eviction frees. */
		if (round == MMSHIM_MOVE_ROUNDS)
			mover->may_evict = false;
		run_round(mover);

		count_outcomes(mover, counts);
		if (round == MMSHIM_MOVE_ROUNDS || item->status != MMSHIM_DONE ||
		    !(counts[PINNED] + counts[BUSY] + counts[WAITING]))
			break;

		/* Draining disturbs other CPUs, so do it only after a failure, and once. */
		if (!mover->job->drained && counts[PINNED] + counts[BUSY]) {
			lru_add_drain_all();
			mover->job->drained = true;
		}
		drain_all_pages(NULL);
	}

	/* An item that is refused whole reports only what was done before. */
	if (item->status != MMSHIM_DONE)
		counts[WAITING] = 0;
	report(item, counts);
	item->evicted = mover->eviction.evicted;
	return 0;
}

static bool item_valid(const struct mmshim_batch_ops *ops, const void *data)
{
	const struct mmshim_move *item = data;

	return PAGE_ALIGNED(item->addr) && item->addr < TASK_SIZE_MAX && item->nr_pages &&
	       pte_index(item->addr) + item->nr_pages <= PTRS_PER_PTE &&
	       item->frame % BLOCK_FRAMES + item->nr_pages <= BLOCK_FRAMES &&
	       !memchr_inv(item->reserved, 0, sizeof(item->reserved));
}

static int run_first(struct mmshim_job *job, void *items, u32 nr)
{
	struct mover *mover __free(kvfree) = kvzalloc(sizeof(*mover), GFP_KERNEL);
	struct mmshim_move *item = items;
	int err;

	if (!mover)
		return -ENOMEM;
	mover->job = job;
	mover->item = *item;

	get_online_mems();
	err = run_item(mover);
	put_online_mems();

	*item = mover->item;
	return err ?: 1;
}

int mmshim_move(struct mmshim_client *client, void *data)
{
	static const struct mmshim_batch_ops ops = {
		.flags = MMSHIM_MOVE_EXCHANGE | MMSHIM_MOVE_EXCHANGE_OWN | MMSHIM_MOVE_EVICT |
			 MMSHIM_MOVE_PAGE_CACHE,
		.item_size = sizeof(struct mmshim_move),
		.valid = item_valid,
		.run = run_first,
	};

	return mmshim_run_batch(client, data, &ops);
}
