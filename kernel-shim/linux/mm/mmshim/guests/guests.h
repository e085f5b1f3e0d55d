/* SPDX-License-Identifier: GPL-2.0 */
/*
 * What a guest does with its host's help: trading huge pages, and zeroing free ones.
 */
#ifndef _MM_MMSHIM_GUESTS_H
#define _MM_MMSHIM_GUESTS_H

#include "../physical/destination.h"

/**
 * struct mmshim_trade - the migration of one huge page
 * @from: isolated by mmshim_trade_isolate(), whose reference the batch drops
 * @to: a new folio. If @status is MMSHIM_DONE, one reference on it has gone too
 * @status: out
 * @copied: out: whether the host refused, so that the guest copied the page
 * @anon_vma: private
 * @queued: private: @from was queued for a deferred split
 */
struct mmshim_trade {
	struct folio *from;
	struct folio *to;
	enum mmshim_status status;
	bool copied;
	struct anon_vma *anon_vma;
	bool queued;
};

/* @pairs is what the host reads, so the batch must come from kmalloc(). */
struct mmshim_trades {
	unsigned int nr;
	struct mmshim_trade items[MMSHIM_MAX_TRADES];
	struct mmshim_pair pairs[MMSHIM_MAX_TRADES];
};

/* trade.c */
bool mmshim_trade_isolate(struct folio *folio);
void mmshim_trade(struct mmshim_trades *trades);

/* scrub.c */
int mmshim_scrub(struct mmshim_client *client, void *data);
bool mmshim_scrub_supported(void);

#endif /* _MM_MMSHIM_GUESTS_H */
