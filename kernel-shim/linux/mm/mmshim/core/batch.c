// SPDX-License-Identifier: GPL-2.0
/*
 * Running a batch of items on one process, with one status for each.
 */
#include <linux/pagemap.h>
#include <linux/sched/task.h>
#include <linux/slab.h>
#include <linux/swap.h>
#include <linux/userfaultfd_k.h>

#include "../../internal.h"
#include "mmshim.h"

static unsigned long span_of(const struct mmshim_batch_ops *ops)
{
	return ops->gigabytes ? PUD_SIZE : PMD_SIZE;
}

/* For items that are, or begin with, a struct mmshim_item. */
bool mmshim_item_valid(const struct mmshim_batch_ops *ops, const void *data)
{
	const struct mmshim_item *item = data;

	return IS_ALIGNED(item->addr, span_of(ops)) && item->addr < TASK_SIZE_MAX &&
	       item->max_holes <= ops->max_limit && item->max_shared <= ops->max_limit;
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

/* Releases mmap_lock. */
static enum mmshim_status act(struct mmshim_job *job, struct mmshim_item *item)
{
	struct mmshim_region_info info = { .node_pages = job->node_pages };
	struct vm_area_struct *vma = vma_lookup(job->mm, item->addr);
	enum mmshim_status status = mmshim_check_vma(vma, item->addr + span_of(job->ops));

	if (status == MMSHIM_DONE && !job->ops->gigabytes) {
		mmshim_region_info(&info, vma, item->addr, mm_find_pmd(job->mm, item->addr));
		if (mmshim_region_empty(&info.region) && !job->ops->may_be_empty)
			status = MMSHIM_UNMAPPED;
	}
	if (status == MMSHIM_DONE)
		return job->ops->act(job, vma, &info, item);
	mmap_read_unlock(job->mm);
	return status;
}

/* Runs ->act() on the first item. */
int mmshim_run_item(struct mmshim_job *job, void *data, u32 nr)
{
	struct mmshim_item *item = data;

	for (;;) {
		if (mmap_read_lock_killable(job->mm))
			return -EINTR;
		item->pages = 0;
		item->status = act(job, item);
		if (job->drained || (item->status != MMSHIM_BUSY && item->status != MMSHIM_PINNED))
			return 1;

		/*
		 * A page in some CPU's LRU batch looks busy or pinned. Draining
		 * disturbs those CPUs, so do it only after a failure, and once.
		 */
		lru_add_drain_all();
		job->drained = true;
	}
}

static int run_items(struct mmshim_job *job, struct mmshim_batch *batch,
		     const struct mmshim_array *array, void *items)
{
	int nr;

	while (!job->err && batch->nr_done < batch->nr_items) {
		nr = mmshim_should_stop(job->mm) ?:
		     job->ops->run(job, items, batch->nr_items - batch->nr_done);
		if (nr <= 0)
			return nr;

		for (; nr; nr--, items += array->kernel_size)
			if (mmshim_array_put(array, batch->nr_done++, items))
				return -EFAULT;
		cond_resched();
	}
	return job->err;
}

int mmshim_run_batch(struct mmshim_client *client, struct mmshim_batch *batch,
		     const struct mmshim_batch_ops *ops)
{
	struct mmshim_job *job __free(kfree) = NULL;
	void *items __free(kvfree) = NULL;
	struct mmshim_array array;
	int err;
	u32 i;

	if (batch->flags & ~ops->flags)
		return -EINVAL;
	err = mmshim_array_init(&array, batch->items, batch->nr_items, batch->item_size,
				ops->item_size);
	if (err)
		return err;
	batch->nr_done = 0;

	items = kvmalloc_array(batch->nr_items, ops->item_size, GFP_KERNEL);
	job = kzalloc(struct_size(job, node_pages, nr_node_ids), GFP_KERNEL);
	if (!items || !job)
		return -ENOMEM;
	for (i = 0; i < batch->nr_items; i++) {
		err = mmshim_array_get(&array, i, items + i * ops->item_size);
		if (err || !ops->valid(ops, items + i * ops->item_size))
			return err ?: -EINVAL;
	}
	/* Do not start on work whose outcome we could not report. */
	if (fault_in_safe_writeable(array.base, batch->nr_items * array.stride))
		return -EFAULT;

	job->ops = ops;
	job->client = client;
	job->flags = batch->flags;
	job->task = mmshim_get_task(batch->pidfd);
	if (IS_ERR(job->task))
		return PTR_ERR(job->task);
	job->mm = mmshim_get_task_mm(job->task);
	err = PTR_ERR_OR_ZERO(job->mm);
	if (!err) {
		err = run_items(job, batch, &array, items);
		mmshim_put_mm(job->mm);
	}
	put_task_struct(job->task);
	return err;
}
