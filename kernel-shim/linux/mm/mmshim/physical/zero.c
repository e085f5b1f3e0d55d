// SPDX-License-Identifier: GPL-2.0
/*
 * MMSHIM_IOC_ZERO: clear held blocks ahead of their use, on the caller's time.
 */
#include <linux/sched/signal.h>

#include "physical.h"

int mmshim_zero(struct mmshim_client *client, void *data)
{
	struct mmshim_pool *pool = client->pool;
	struct mmshim_blocks *arg = data;
	unsigned int left = arg->max_blocks;
	struct mmshim_block_counts counts;
	unsigned long frame;
	struct folio *block;
	bool zeroed;
	int err = 0;

	if (!mmshim_blocks_valid(arg))
		return -EINVAL;

	for (frame = arg->start; frame < arg->end && left; frame += BLOCK_FRAMES) {
		if (fatal_signal_pending(current)) {
			err = -EINTR;
			break;
		}

		/* Borrowing a zeroed block would hide its gigabyte from faults. */
		if (mmshim_pool_fixed(pool, frame, frame + BLOCK_FRAMES).zeroed)
			continue;
		block = mmshim_pool_lend_fixed(pool, frame, &zeroed);
		if (!block)
			continue;

		mmshim_zero_block(block);
		mmshim_pool_return(pool, block, true);
		left--;
		cond_resched();
	}

	counts = mmshim_pool_fixed(pool, arg->start, arg->end);
	arg->held = counts.held;
	arg->zeroed = counts.zeroed;
	return err;
}
