// SPDX-License-Identifier: GPL-2.0
/*
 * MMSHIM_IOC_SCRUB: zero free blocks, so that a hypervisor can take them back.
 *
 * A block is borrowed as free page reporting does it, without allocating it.
 * Under init_on_alloc an allocation would write every page, and so make the
 * hypervisor back again what it has taken already.
 */
#include <linux/kasan.h>
#include <linux/memory_hotplug.h>
#include <linux/sched/signal.h>

#include "guests.h"

/* The most blocks that one call scans, free or not. */
#define MAX_SCAN_BLOCKS	(8 * GIGABYTE_BLOCKS)

/* debug_pagealloc unmaps free pages, and page poisoning keeps a pattern in them. */
bool mmshim_scrub_supported(void)
{
	return !debug_pagealloc_enabled() && !page_poisoning_enabled();
}

/* Returns the pages that were not zero. */
static unsigned int scrub(struct page *first)
{
	unsigned int i, cleared = 0;

	kasan_disable_current();
	for (i = 0; i < BLOCK_FRAMES; i++) {
		if (PageHWPoison(first + i) || mmshim_page_is_zero(first + i))
			continue;
		clear_page(page_address(first + i));
		cleared++;
	}
	kasan_enable_current();
	return cleared;
}

int mmshim_scrub(struct mmshim_client *client, void *data)
{
	struct mmshim_scrub *arg = data;
	unsigned long frame = arg->next, end = READ_ONCE(max_pfn), stop;
	struct page *page;

	if (!mmshim_scrub_supported())
		return -ENOTTY;
	if (arg->flags || !IS_ALIGNED(frame, BLOCK_FRAMES) || frame >= end ||
	    !arg->max_blocks || arg->max_blocks > GIGABYTE_BLOCKS || arg->reserved)
		return -EINVAL;

	arg->blocks = 0;
	arg->cleared = 0;
	stop = min(end, frame + MAX_SCAN_BLOCKS * BLOCK_FRAMES);

	get_online_mems();
	for (; frame < stop && arg->blocks < arg->max_blocks && !fatal_signal_pending(current);
	     frame += BLOCK_FRAMES) {
		page = pfn_to_online_page(frame);
		if (page && mmshim_borrow_free_block(page)) {
			arg->cleared += scrub(page);
			arg->blocks++;
			mmshim_return_free_block(page);
		}
		cond_resched();
	}
	put_online_mems();

	arg->next = frame < end ? frame : 0;
	return fatal_signal_pending(current) ? -EINTR : 0;
}
