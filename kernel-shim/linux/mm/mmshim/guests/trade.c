// SPDX-License-Identifier: GPL-2.0
/*
 * The guest's half of a trade: a migration whose copy is left to the host.
 *
 * migrate_pages() takes one huge page at a time, and copies before its last
 * chance to fail. A trade destroys the source, so here it comes after that, for
 * the whole batch at once. What the host refuses is copied.
 */
#include <linux/cc_platform.h>
#include <linux/migrate.h>
#include <linux/moduleparam.h>
#include <linux/pagemap.h>
#include <linux/rmap.h>
#include <linux/swap.h>

#include <asm/hypervisor.h>
#include <asm/kvm_para.h>

#include "../../internal.h"
#include "guests.h"

static bool fail_trade_copy;
#ifdef CONFIG_MMSHIM_DEBUG
#undef MODULE_PARAM_PREFIX
#define MODULE_PARAM_PREFIX "mmshim."
/* Each copy ends as if its last page had a memory error. */
module_param(fail_trade_copy, bool, 0644);
#endif

static bool mmshim_trade_supported(void)
{
	return hypervisor_is_type(X86_HYPER_KVM) && !cc_platform_has(CC_ATTR_GUEST_MEM_ENCRYPT);
}

/* Only a hint unless @folio is locked. */
static bool is_tradable(struct folio *folio)
{
	return folio_test_anon(folio) && !folio_test_hugetlb(folio) &&
	       mmshim_folio_huge(folio) && folio_mapcount(folio) == 1 &&
	       !folio_test_swapcache(folio) && !folio_maybe_dma_pinned(folio) &&
	       !folio_contain_hwpoisoned_page(folio);
}

/* The caller has a reference of its own. Other folios must migrate as usual. */
bool mmshim_trade_isolate(struct folio *folio)
{
	return folio_test_lru(folio) && is_tradable(folio) && folio_isolate_lru(folio);
}

/* After MMSHIM_DONE both folios are locked, and nothing else can reach either. */
static enum mmshim_status commit(struct mmshim_trade *trade)
{
	enum mmshim_status status = MMSHIM_BUSY;
	struct folio *from = trade->from;

	if (!folio_trylock(from))
		return status;
	/* Unmapped, a folio no longer keeps its anon_vma alive. */
	trade->anon_vma = is_tradable(from) ? folio_get_anon_vma(from) : NULL;
	if (!trade->anon_vma)
		goto unlock;
	if (!folio_trylock(trade->to))
		goto put;

	trade->to->private = NULL;
	try_to_migrate(from, 0);
	/* Without the queue's lock, as in migrate_folio_move(). */
	trade->queued = !data_race(list_empty(&from->_deferred_list));
	if (!folio_mapped(from)) {
		if (folio_migrate_mapping(NULL, trade->to, from, 0) == MIGRATEPAGE_SUCCESS)
			return MMSHIM_DONE;
		status = MMSHIM_PINNED;
	}

	remove_migration_ptes(from, from, 0);
	folio_unlock(trade->to);
put:
	put_anon_vma(trade->anon_vma);
unlock:
	folio_unlock(from);
	return status;
}

/* The source has a memory error. Map it back, so that the process takes the machine check. */
static void undo_commit(struct mmshim_trade *trade)
{
	trade->status = MMSHIM_POISONED;
	trade->to->mapping = NULL;
	__folio_clear_swapbacked(trade->to);
	mod_mthp_stat(HPAGE_PMD_ORDER, MTHP_STAT_NR_ANON, -1);
	folio_unlock(trade->to);

	remove_migration_ptes(trade->from, trade->from, 0);
	put_anon_vma(trade->anon_vma);
	folio_unlock(trade->from);
	folio_putback_lru(trade->from);
}

static void finish(struct mmshim_trade *trade)
{
	struct folio *from = trade->from, *to = trade->to;

	if (trade->copied)
		count_vm_events(PGMIGRATE_SUCCESS, HPAGE_PMD_NR);
	folio_migrate_flags(to, from);

	folio_add_lru(to);
	/* Requeue first: once the folio is mapped, an unmap may queue it as partially mapped. */
	if (trade->queued)
		deferred_split_folio(to, false);
	remove_migration_ptes(from, to, 0);
	mmshim_restore_mlock(to);

	folio_unlock(to);
	folio_put(to);
	put_anon_vma(trade->anon_vma);
	folio_unlock(from);
	folio_put(from);
}

/* Returns a bit for each pair that the host has swapped. */
static unsigned long trade_hypercall(struct mmshim_pair *pairs, unsigned int nr)
{
	u64 done;

	if (!nr || !mmshim_trade_supported())
		return 0;
	done = kvm_hypercall2(MMSHIM_HC_TRADE, __pa(pairs), nr);
	/* Emulated Hyper-V would answer too, with small positive errors. */
	return upper_32_bits(done) == MMSHIM_HC_TRADE ? lower_32_bits(done) : 0;
}

/* Whoever touches one of the pages waits for the whole batch. */
void mmshim_trade(struct mmshim_trades *trades)
{
	struct mmshim_trade *trade, *end = trades->items + trades->nr;
	unsigned long swapped;
	unsigned int nr = 0;

	for (trade = trades->items; trade < end; trade++) {
		trade->status = commit(trade);
		if (trade->status != MMSHIM_DONE) {
			folio_putback_lru(trade->from);
			continue;
		}
		trades->pairs[nr].from = folio_pfn(trade->from);
		trades->pairs[nr++].to = folio_pfn(trade->to);
	}

	swapped = trade_hypercall(trades->pairs, nr);

	for (trade = trades->items; trade < end; trade++) {
		if (trade->status != MMSHIM_DONE)
			continue;
		trade->copied = !(swapped & 1);
		swapped >>= 1;
		if (trade->copied && (folio_mc_copy(trade->to, trade->from) || fail_trade_copy))
			undo_commit(trade);
		else
			finish(trade);
	}
}
