// SPDX-License-Identifier: GPL-2.0
/*
 * Reporting on an address range, with bounded work in each call.
 */
#include "mmshim.h"

#define CHUNK_BUDGET	(MMSHIM_CHUNK_ITEMS * MMSHIM_COST_TABLE)
#define CALL_BUDGET	(2 * MMSHIM_MAX_ITEMS * MMSHIM_COST_TABLE)

/*
 * Each chunk holds mmap_lock briefly. Its items are copied out once the lock is
 * dropped, as the caller may be walking itself.
 */
int mmshim_walk(struct mmshim_walk *walk, const struct mmshim_array *array,
		u32 nr_items, u32 *nr_done)
{
	unsigned int i;
	int err = 0;

	while (!err && walk->next < walk->end && *nr_done < nr_items && walk->spent < CALL_BUDGET) {
		walk->nr = 0;
		walk->room = min_t(u32, nr_items - *nr_done, MMSHIM_CHUNK_ITEMS);
		walk->budget = walk->spent + CHUNK_BUDGET;

		err = mmshim_should_stop(walk->mm) ?: mmap_read_lock_killable(walk->mm);
		if (err)
			break;
		do {
			walk->step(walk);
		} while (!mmshim_chunk_done(walk));
		mmap_read_unlock(walk->mm);

		if (walk->copy_extra)
			err = walk->copy_extra(walk, *nr_done);
		for (i = 0; !err && i < walk->nr; i++)
			err = mmshim_array_put(array, (*nr_done)++,
					       walk->items + i * array->kernel_size);
		cond_resched();
	}
	return err;
}
