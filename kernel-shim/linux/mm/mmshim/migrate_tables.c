// SPDX-License-Identifier: GPL-2.0
/*
 * MMSHIM_IOC_MIGRATE_TABLES: move page tables to the nodes that the caller names.
 *
 * This file checks a batch and cuts it into rounds. live_tables.c and deposits.c
 * do the moving.
 */
#include <linux/pagemap.h>
#include <linux/sched/signal.h>
#include <linux/slab.h>

#include "mmshim.h"
#include "table.h"

/* No round starts after this many tables. Only deposits reach it, as one item may name 512. */
#define CALL_BUDGET	(4 * MMSHIM_MAX_ITEMS)

static int get_items(struct mmshim_migration *items, u32 nr_items,
		     const struct mmshim_array *array)
{
	struct mmshim_migration *item;
	int err;
	u32 i;

	for (i = 0; i < nr_items; i++) {
		item = &items[i];
		err = mmshim_array_get(array, i, item);
		if (err)
			return err;

		if (item->level > MMSHIM_LEVEL_PGD || item->reserved ||
		    !IS_ALIGNED(item->addr, mmshim_level_span(item->level)) ||
		    item->addr >= TASK_SIZE_MAX ||
		    item->node < 0 || item->node >= nr_node_ids)
			return -EINVAL;
		item->moved = 0;
	}

	/* Do not start on work whose outcome we could not report. */
	if (fault_in_safe_writeable(array->base, nr_items * array->stride))
		return -EFAULT;
	return 0;
}

/* One level and rising addresses, so that no table is another, or its parent. */
static unsigned int round_length(const struct mmshim_migration *items, u32 nr_left)
{
	unsigned int nr = 1;
	u64 max_span;

	if (items->level == MMSHIM_LEVEL_DEPOSIT)
		return 1;

	/* The mappings between its tables are locked too, so a round stays compact. */
	max_span = MMSHIM_ROUND_TABLES * mmshim_level_span(items->level);
	while (nr < min(nr_left, MMSHIM_ROUND_TABLES) && items[nr].level == items->level &&
	       items[nr].addr > items[nr - 1].addr && items[nr].addr - items->addr < max_span)
		nr++;
	return nr;
}

static int run_rounds(const struct mmshim_target *target, struct mmshim_batch *batch,
		      const struct mmshim_array *array, struct mmshim_migration *item)
{
	unsigned int nr, moved = 0;
	int err;

	while (batch->nr_done < batch->nr_items && moved < CALL_BUDGET) {
		if (mmshim_mm_is_dying(target->mm))
			return -ESRCH;
		if (fatal_signal_pending(current))
			return -EINTR;

		nr = round_length(item, batch->nr_items - batch->nr_done);
		if (item->level == MMSHIM_LEVEL_DEPOSIT)
			err = mmshim_move_deposits(target, item);
		else
			err = mmshim_move_live_tables(target, item, nr);
		if (err)
			return err;

		for (; nr; nr--, item++) {
			moved += item->moved;
			if (mmshim_array_put(array, batch->nr_done++, item))
				return -EFAULT;
		}
		cond_resched();
	}
	return 0;
}

int mmshim_migrate_tables(struct mmshim_batch *arg)
{
	struct mmshim_migration *items __free(kvfree) = NULL;
	struct mmshim_target target = { .to_pool = arg->flags & MMSHIM_MIGRATE_TO_POOL };
	struct mmshim_array array;
	int err;

	if (!mmshim_tables_supported())
		return -ENOTTY;
	if (arg->flags & ~MMSHIM_MIGRATE_TO_POOL)
		return -EINVAL;
	err = mmshim_array_init(&array, arg->items, arg->nr_items, arg->item_size,
				sizeof(*items));
	if (err)
		return err;
	arg->nr_done = 0;

	items = kvmalloc_array(arg->nr_items, sizeof(*items), GFP_KERNEL);
	if (!items)
		return -ENOMEM;
	err = get_items(items, arg->nr_items, &array) ?: mmshim_get_target(&target, arg->pidfd);
	if (err)
		return err;

	err = run_rounds(&target, arg, &array, items);
	mmshim_put_target(&target);
	return err;
}
