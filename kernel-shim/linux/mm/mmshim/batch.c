// SPDX-License-Identifier: GPL-2.0
/*
 * Running an action over a batch of regions, with one status for each.
 */
#include <linux/pagemap.h>
#include <linux/pid.h>
#include <linux/sched/signal.h>
#include <linux/sched/task.h>
#include <linux/slab.h>
#include <linux/swap.h>
#include <linux/userfaultfd_k.h>

#include "../internal.h"
#include "mmshim.h"

static unsigned long span_of(const struct mmshim_action *action)
{
	return action->span ?: PMD_SIZE;
}

/* A plain item is kept as a placement at frame 0. */
static int get_items(struct mmshim_placement *items, u32 nr_items,
		     const struct mmshim_array *array,
		     const struct mmshim_action *action)
{
	u16 max_limit = action->max_limit;
	struct mmshim_item *item;
	int err;
	u32 i;

	for (i = 0; i < nr_items; i++) {
		err = mmshim_array_get(array, i, &items[i]);
		if (err)
			return err;

		item = &items[i].item;
		if (!IS_ALIGNED(item->addr, span_of(action)) ||
		    !IS_ALIGNED(items[i].frame, HPAGE_PMD_NR) ||
		    item->addr >= TASK_SIZE_MAX ||
		    item->max_holes > max_limit || item->max_shared > max_limit)
			return -EINVAL;
	}

	/* Do not start on work whose outcome we could not report. */
	if (fault_in_safe_writeable(array->base, nr_items * array->stride))
		return -EFAULT;
	return 0;
}

/* Returns MMSHIM_DONE if @vma, which may be NULL, can be acted on up to @end. */
enum mmshim_status mmshim_check_vma(struct vm_area_struct *vma, unsigned long end)
{
	if (!vma || vma->vm_end < end)
		return MMSHIM_UNMAPPED;
	if (!mmshim_vma_suitable(vma))
		return MMSHIM_UNSUITABLE;
	return userfaultfd_armed(vma) ? MMSHIM_USERFAULTFD : MMSHIM_DONE;
}

/* Returns MMSHIM_DONE if there is something in @vma to act on. */
static enum mmshim_status check_item(struct mmshim_region_info *info,
				     struct vm_area_struct *vma, unsigned long addr,
				     const struct mmshim_action *action)
{
	enum mmshim_status status = mmshim_check_vma(vma, addr + span_of(action));

	if (status != MMSHIM_DONE || span_of(action) != PMD_SIZE)
		return status;

	mmshim_region_info(info, vma, addr, mm_find_pmd(vma->vm_mm, addr));
	if (mmshim_region_empty(&info->region) && !action->placements)
		return MMSHIM_UNMAPPED;
	return MMSHIM_DONE;
}

static int run_item(struct mm_struct *mm, struct mmshim_item *item,
		    const struct mmshim_action *action, u32 flags, u16 *node_pages)
{
	struct mmshim_region_info info = { .node_pages = node_pages };
	struct vm_area_struct *vma;

	if (mmshim_mm_is_dying(mm))
		return -ESRCH;
	if (fatal_signal_pending(current) || mmap_read_lock_killable(mm))
		return -EINTR;

	vma = vma_lookup(mm, item->addr);
	item->pages = 0;
	item->status = check_item(&info, vma, item->addr, action);
	if (item->status == MMSHIM_DONE)
		item->status = action->act(vma, &info, item, flags);
	else
		mmap_read_unlock(mm);
	return 0;
}

static int run_items(struct mmshim_batch *batch, const struct mmshim_action *action,
		     const struct mmshim_array *array,
		     const struct mmshim_placement *items, struct task_struct *task)
{
	u16 *node_pages __free(kfree) = kmalloc_array(nr_node_ids, sizeof(u16), GFP_KERNEL);
	struct mmshim_job job = {
		.pool = action->pool, .deferred = action->deferred, .task = task,
	};
	struct mmshim_item *item = &job.placement.item;
	struct mm_struct *mm;
	bool drained = false;
	int err = 0;

	if (!node_pages)
		return -ENOMEM;
	mm = mmshim_get_task_mm(task);
	if (IS_ERR(mm))
		return PTR_ERR(mm);

	while (batch->nr_done < batch->nr_items) {
		job.placement = items[batch->nr_done];
		err = run_item(mm, item, action, batch->flags, node_pages);
		if (err)
			break;

		/*
		 * A page in some CPU's LRU batch looks busy or pinned. Draining
		 * disturbs those CPUs, so do it only after a failure, and once.
		 */
		if (!drained && (item->status == MMSHIM_BUSY ||
				 item->status == MMSHIM_PINNED)) {
			lru_add_drain_all();
			drained = true;
			continue;
		}

		err = mmshim_array_put(array, batch->nr_done++, &job.placement);
		if (err)
			break;
		cond_resched();
	}

	mmshim_put_mm(mm);
	return err;
}

int mmshim_run_batch(struct mmshim_batch *batch,
		     const struct mmshim_action *action)
{
	struct mmshim_placement *items __free(kvfree) = NULL;
	struct mmshim_array array;
	struct task_struct *task;
	int err;

	if (batch->flags & ~action->flags)
		return -EINVAL;
	err = mmshim_array_init(&array, batch->items, batch->nr_items, batch->item_size,
				action->placements ? sizeof(*items) : sizeof(items->item));
	if (err)
		return err;
	batch->nr_done = 0;

	items = kvcalloc(batch->nr_items, sizeof(*items), GFP_KERNEL);
	if (!items)
		return -ENOMEM;
	err = get_items(items, batch->nr_items, &array, action);
	if (err)
		return err;

	task = mmshim_get_task(batch->pidfd);
	if (IS_ERR(task))
		return PTR_ERR(task);
	err = run_items(batch, action, &array, items, task);
	put_task_struct(task);
	return err;
}
