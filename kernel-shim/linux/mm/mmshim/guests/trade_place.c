// SPDX-License-Identifier: GPL-2.0
/*
 * MMSHIM_PLACE_TRADE: placing a batch of huge pages with one hypercall.
 *
 * The trade comes first, and the other items after it. FOLL_LONGTERM holds
 * mmap_lock until an isolated page is put back, so we must not wait for that lock
 * between the first isolation and the end of the trade.
 */
#include <linux/slab.h>

#include "guests.h"

struct place_trades {
	struct mmshim_trades trades;
	struct mmshim_loan loans[MMSHIM_MAX_TRADES];
	u32 indexes[MMSHIM_MAX_TRADES];		/* of their items */
};

static void add_trade(struct mmshim_job *job, struct place_trades *pending,
		      const struct mmshim_placement *placement, u32 index)
{
	unsigned long addr = placement->item.addr;
	struct vm_area_struct *vma = vma_lookup(job->mm, addr);
	unsigned int nr = pending->trades.nr;
	struct mmshim_loan loan = {};
	struct folio *source;

	if (mmshim_check_vma(vma, addr + PMD_SIZE) != MMSHIM_DONE)
		return;
	source = mmshim_get_huge_page(vma, addr);
	if (!source)
		return;

	if (mmshim_borrow_fixed(job, vma, placement->frame, &loan) == MMSHIM_DONE &&
	    mmshim_trade_isolate(source)) {
		folio_get(loan.block);
		pending->trades.items[nr].from = source;
		pending->trades.items[nr].to = loan.block;
		pending->loans[nr] = loan;
		pending->indexes[nr] = index;
		pending->trades.nr++;
	} else {
		mmshim_end_loan(job->client->pool, &loan);
	}
	folio_put(source);
}

static void end_trade(struct mmshim_job *job, const struct mmshim_trade *trade,
		      struct mmshim_loan *loan, struct mmshim_item *item)
{
	loan->used = trade->status == MMSHIM_DONE;
	/* A copy that met a memory error has written the pages before it. */
	if (loan->used || trade->status == MMSHIM_POISONED)
		loan->zeroed = false;
	if (!loan->used)
		folio_put(loan->block);
	mmshim_end_loan(job->client->pool, loan);

	item->status = trade->status;
	item->pages = loan->used && !trade->copied ? HPAGE_PMD_NR : 0;
}

/* Finishes all of the @nr items, which are at most MMSHIM_MAX_TRADES, or none. */
int mmshim_place_trading(struct mmshim_job *job, struct mmshim_placement *items, u32 nr)
{
	struct place_trades *pending __free(kfree) = kzalloc(sizeof(*pending), GFP_KERNEL);
	unsigned long traded = 0;
	u32 i;

	if (!pending)
		return -ENOMEM;
	if (mmap_read_lock_killable(job->mm))
		return -EINTR;
	for (i = 0; i < nr; i++)
		add_trade(job, pending, &items[i], i);
	mmap_read_unlock(job->mm);

	mmshim_trade(&pending->trades);
	for (i = 0; i < pending->trades.nr; i++) {
		end_trade(job, &pending->trades.items[i], &pending->loans[i],
			  &items[pending->indexes[i]].item);
		traded |= BIT(pending->indexes[i]);
	}

	for_each_clear_bit(i, &traded, nr) {
		job->err = job->err ?: mmshim_should_stop(job->mm);
		if (!job->err && mmshim_run_item(job, &items[i], 1) < 0)
			job->err = -EINTR;
		if (job->err) {
			items[i].item.status = MMSHIM_BUSY;
			items[i].item.pages = 0;
		}
		cond_resched();
	}
	return nr;
}
