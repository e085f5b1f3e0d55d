/* SPDX-License-Identifier: GPL-2.0 */
/*
 * Hooks that keep compaction off coalesced memory, and that end an exchange.
 */
#ifndef _LINUX_MMSHIM_COALESCE_H
#define _LINUX_MMSHIM_COALESCE_H

#ifdef CONFIG_MMSHIM_COALESCE

#include <linux/mm_types.h>

bool mmshim_block_anchored(struct page *page);

/* In mm/migrate.c. */
void remove_exchange_ptes(struct folio *src, struct folio *dst);

#else

#define mmshim_block_anchored(page)	false

#endif /* CONFIG_MMSHIM_COALESCE */

#endif /* _LINUX_MMSHIM_COALESCE_H */
