// SPDX-License-Identifier: GPL-2.0
/*
 * Allocating free pages by PFN, as compaction does.
 */
#include <linux/mm.h>
#include <linux/page-isolation.h>

#include "../../internal.h"
#include "physical.h"

/* The first page of the free buddy page that covers @order at @frame, or NULL. */
static struct page *find_free_buddy(unsigned long frame, unsigned int order)
{
	struct page *page;

	for (; order <= MAX_PAGE_ORDER; order++) {
		page = pfn_to_page(ALIGN_DOWN(frame, BIT(order)));
		if (PageBuddy(page))
			return buddy_order(page) >= order ? page : NULL;
	}
	return NULL;
}

static bool take_off_free_list(struct page *page, unsigned int order, bool isolated)
{
	int type = get_pageblock_migratetype(page);
	struct page *buddy, *spare;
	unsigned int free_order;

	/* MIGRATE_CMA, MIGRATE_HIGHATOMIC and MIGRATE_ISOLATE pages belong to their owners. */
	if (isolated ? !is_migrate_isolate(type) : !migratetype_is_mergeable(type))
		return false;

	buddy = find_free_buddy(page_to_pfn(page), order);
	if (!buddy)
		return false;
	free_order = buddy_order(buddy);
	if (!__isolate_free_page(buddy, free_order))
		return false;

	while (free_order-- > order) {
		spare = buddy + BIT(free_order);
		if (page >= spare)
			swap(buddy, spare);
		__putback_isolated_page(spare, free_order,
					get_pageblock_migratetype(spare));
	}
	return true;
}

static struct folio *prepare_noprof(struct page *page, unsigned int order)
{
	post_alloc_hook(page, order, __GFP_MOVABLE);
	set_page_refcounted(page);
	if (order)
		prep_compound_page(page, order);
	return page_rmappable_folio(page);
}

/**
 * mmshim_alloc_at() - allocate a folio at a given PFN, if that is free
 * @page: its first page, which is online and aligned to @order
 * @order: at most a pageblock's
 * @isolated: whether the caller has isolated the pageblock
 *
 * Return: the folio, or NULL. The zone stays above its min watermark.
 */
struct folio *mmshim_alloc_at(struct page *page, unsigned int order, bool isolated)
{
	struct zone *zone = page_zone(page);
	unsigned long flags;
	bool unlinked;

	spin_lock_irqsave(&zone->lock, flags);
	unlinked = take_off_free_list(page, order, isolated);
	spin_unlock_irqrestore(&zone->lock, flags);

	return unlinked ? alloc_hooks(prepare_noprof(page, order)) : NULL;
}

/* Takes the block at @page off its free list, if it is free, without allocating it. */
bool mmshim_borrow_free_block(struct page *page)
{
	guard(spinlock_irqsave)(&page_zone(page)->lock);
	return take_off_free_list(page, HPAGE_PMD_ORDER, false);
}

void mmshim_return_free_block(struct page *page)
{
	guard(spinlock_irqsave)(&page_zone(page)->lock);
	__putback_isolated_page(page, HPAGE_PMD_ORDER, get_pageblock_migratetype(page));
}
