// SPDX-License-Identifier: GPL-2.0
/*
 * MMSHIM_IOC_MIGRATE_TABLES: move page tables to the nodes that the caller names.
 *
 * This file checks a batch and cuts it into rounds. live_tables.c and deposits.c
 * do the moving.
 */
#include "table.h"

/* No round starts after this many tables. Only deposits reach it, as one item may name 512. */
#define CALL_BUDGET	(4 * MMSHIM_MAX_ITEMS)

static bool item_valid(const struct mmshim_batch_ops *ops, const void *data)
{
	const struct mmshim_migration *item = data;

	return item->level <= MMSHIM_LEVEL_PGD && !item->reserved &&
	       IS_ALIGNED(item->addr, mmshim_level_span(item->level)) &&
	       item->addr < TASK_SIZE_MAX && item->node >= 0 && item->node < nr_node_ids;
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

static int run_round(struct mmshim_job *job, void *data, u32 nr_left)
{
	struct mmshim_target target = { .to_pool = job->flags & MMSHIM_MIGRATE_TO_POOL };
	struct mmshim_migration *items = data;
	unsigned int i, nr = round_length(items, nr_left);
	int err;

	if (job->spent >= CALL_BUDGET)
		return 0;
	for (i = 0; i < nr; i++) {
		items[i].moved = 0;
		items[i].status = MMSHIM_BUSY;
	}
	/* A call stalls the process in vain only once. */
	if (job->timed_out)
		return nr;

	mmshim_get_target(&target, job->task, job->mm);
	if (items->level == MMSHIM_LEVEL_DEPOSIT)
		err = mmshim_move_deposits(&target, items);
	else
		err = mmshim_move_live_tables(&target, items, nr, &job->timed_out);
	mmshim_put_target(&target);

	for (i = 0; i < nr; i++)
		job->spent += items[i].moved;
	return err ?: nr;
}

int mmshim_migrate_tables(struct mmshim_client *client, void *data)
{
	static const struct mmshim_batch_ops ops = {
		.flags = IS_ENABLED(CONFIG_MMSHIM_TABLE_POOL) ? MMSHIM_MIGRATE_TO_POOL : 0,
		.item_size = sizeof(struct mmshim_migration),
		.valid = item_valid,
		.run = run_round,
	};

	return mmshim_run_batch(client, data, &ops);
}
