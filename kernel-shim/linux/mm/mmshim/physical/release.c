// SPDX-License-Identifier: GPL-2.0
/*
 * MMSHIM_IOC_RELEASE: give held blocks back to the page allocator.
 */
#include <linux/sched.h>

#include "physical.h"

int mmshim_release(struct mmshim_client *client, void *data)
{
	struct mmshim_pool *pool = client->pool;
	struct mmshim_blocks *arg = data;
	unsigned int left = arg->max_blocks;
	struct mmshim_block_counts counts;
	unsigned long frame;
	struct folio *block;
	bool zeroed;

	if (!mmshim_blocks_valid(arg))
		return -EINVAL;

	for (frame = arg->start; frame < arg->end && left; frame += BLOCK_FRAMES) {
		block = mmshim_pool_lend_fixed(pool, frame, &zeroed);
		if (!block)
			continue;

		mmshim_pool_discard(pool, block);
		left--;
		cond_resched();
	}

	counts = mmshim_pool_fixed(pool, arg->start, arg->end);
	arg->held = counts.held;
	arg->zeroed = counts.zeroed;
	return 0;
}
