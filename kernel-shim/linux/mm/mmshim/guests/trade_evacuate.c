// SPDX-License-Identifier: GPL-2.0
/*
 * MMSHIM_EVACUATE_TRADE: emptying blocks that are one huge page, with no copy.
 */
#include <linux/sched/signal.h>
#include <linux/slab.h>

#include "../../internal.h"
#include "guests.h"

static void add_trade(struct mmshim_evacuation *ev, struct mmshim_trades *trades,
		      unsigned long frame)
{
	struct page *page = pfn_to_online_page(frame);
	struct folio *from = page ? folio_get_nontail_page(page) : NULL;
	struct folio *to = NULL;
	bool isolated;

	if (!from)
		return;
	isolated = mmshim_trade_isolate(from);
	folio_put(from);
	if (!isolated)
		return;

	mmshim_destinations_begin_block(ev->to, frame);
	if (mmshim_block_watermark_ok(page, ev->arg->flags))
		to = mmshim_destination_get(from, (unsigned long)ev->to);
	if (to)
		trades->items[trades->nr++] = (struct mmshim_trade) { .from = from, .to = to };
	else
		folio_putback_lru(from);
}

/* The evacuation goes on to copy whatever this leaves. */
void mmshim_evacuate_trading(struct mmshim_evacuation *ev)
{
	struct mmshim_trades *trades __free(kfree) = kmalloc(sizeof(*trades), GFP_KERNEL);
	unsigned long frame = ev->arg->start;
	struct mmshim_trade *trade;

	while (trades && frame < ev->arg->end && !fatal_signal_pending(current)) {
		for (trades->nr = 0; frame < ev->arg->end && trades->nr < MMSHIM_MAX_TRADES;
		     frame += BLOCK_FRAMES)
			if (ev->to->used < ev->arg->max_copied)
				add_trade(ev, trades, frame);

		mmshim_trade(trades);
		for (trade = trades->items; trade < trades->items + trades->nr; trade++) {
			if (trade->status != MMSHIM_DONE)
				mmshim_destination_put(trade->to, (unsigned long)ev->to);
			else if (!trade->copied)
				ev->traded += BLOCK_FRAMES;
		}
		mmshim_claim_free_blocks(ev);
	}
}
