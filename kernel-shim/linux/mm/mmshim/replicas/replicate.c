// SPDX-License-Identifier: GPL-2.0
/*
 * MMSHIM_IOC_REPLICATE: start, fill, stop and report on a process's replicas.
 */
#include <linux/sched/mm.h>
#include <linux/sched/task.h>
#include <linux/slab.h>
#include <linux/uaccess.h>

#include "replica.h"

/* The most fill steps in one call, over all the replicas. Each copies one table at most. */
#define FILL_STEPS	1024
/* The most CPUs in the caller's map, so that it need not know nr_cpu_ids. */
#define MAX_CPUS	8192

static int get_nodes(struct mmshim_grouping *grouping, const struct mmshim_array *array)
{
	struct mmshim_replica item;
	unsigned int group;
	int err;

	for (group = 0; group < grouping->nr; group++) {
		err = mmshim_array_get(array, group, &item);
		if (err)
			return err;
		if (item.node != MMSHIM_FROM_POOL && (item.node < 0 || item.node >= nr_node_ids))
			return -EINVAL;
		grouping->nodes[group] = item.node;
	}
	return 0;
}

static int get_groups(struct mmshim_grouping *grouping, const struct mmshim_replicate *arg)
{
	unsigned int cpu, nr = min(arg->nr_cpus, nr_cpu_ids);

	memset(grouping->group_of, MMSHIM_NO_GROUP, nr_cpu_ids);
	if (copy_from_user(grouping->group_of, u64_to_user_ptr(arg->cpus), nr))
		return -EFAULT;
	for (cpu = 0; cpu < nr; cpu++)
		if (grouping->group_of[cpu] >= grouping->nr &&
		    grouping->group_of[cpu] != MMSHIM_NO_GROUP)
			return -EINVAL;
	return 0;
}

/* Returns an error or a status. */
static int start(struct mmshim_client *client, const struct mmshim_target *target,
		 const struct mmshim_replicate *arg, const struct mmshim_array *array)
{
	u8 *group_of __free(kfree) = kmalloc(nr_cpu_ids, GFP_KERNEL);
	struct mmshim_grouping grouping = {
		.nr = arg->nr_items,
		.group_of = group_of,
		.max_tables = arg->max_tables,
	};
	struct mem_cgroup *old_memcg;
	unsigned int group;
	int result;

	if (!group_of)
		return -ENOMEM;
	if (arg->nr_items > MMSHIM_MAX_GROUPS || arg->nr_cpus > MAX_CPUS)
		return -E2BIG;
	result = get_nodes(&grouping, array) ?: get_groups(&grouping, arg);
	if (result)
		return result;

	for (group = 0; group < grouping.nr; group++)
		if (grouping.nodes[group] != MMSHIM_FROM_POOL &&
		    !node_isset(grouping.nodes[group], target->allowed))
			return MMSHIM_WRONG_NODE;

	old_memcg = set_active_memcg(target->memcg);
	result = mmshim_start_replicas(client, target->mm, &grouping);
	set_active_memcg(old_memcg);
	return result;
}

static void fill(struct mmshim_replicas *set, const struct mmshim_target *target,
		 struct mmshim_replicate *arg)
{
	struct mem_cgroup *old_memcg = set_active_memcg(target->memcg);
	unsigned long addr = arg->next, next;
	unsigned int steps, group;

	for (group = 0; group < set->nr; group++)
		mmshim_replica_allow(set->of_group[group], arg->max_tables);

	for (steps = 0; steps < FILL_STEPS && addr < TASK_SIZE_MAX; steps += set->nr) {
		next = ULONG_MAX;
		for (group = 0; group < set->nr; group++) {
			mmshim_replica_top_up(set->of_group[group]);
			next = min(next, mmshim_replica_fill(set->of_group[group], addr));
		}
		addr = next;
		cond_resched();
	}
	arg->next = addr < TASK_SIZE_MAX ? addr : 0;
	set_active_memcg(old_memcg);
}

static struct mmshim_replica describe(struct replica *replica)
{
	return (struct mmshim_replica) {
		.node = replica->node,
		.tables = atomic_read(&replica->nr_tables),
		.faults = READ_ONCE(replica->faults),
		.flushes = READ_ONCE(replica->flushes),
		.borrowed = READ_ONCE(replica->borrowed),
	};
}

/* Fills, stops and reports. No user memory is touched under the lock. */
static int act(struct mmshim_client *client, const struct mmshim_target *target,
	       struct mmshim_replicate *arg, struct mmshim_replica *report)
{
	struct mmshim_replicas *set;

	guard(mutex)(&mmshim_replicas_lock);
	set = target->mm->context.replicas;
	if (arg->flags && !mmshim_may_change_replicas(client, set))
		return -EBUSY;

	if (set && (arg->flags & MMSHIM_REPLICATE_FILL) && arg->status == MMSHIM_DONE)
		fill(set, target, arg);
	else
		arg->next = 0;

	if (set && (arg->flags & MMSHIM_REPLICATE_STOP))
		mmshim_stop_replicas(set);
	else if (set)
		for (; arg->nr_done < min(set->nr, arg->nr_items); arg->nr_done++)
			report[arg->nr_done] = describe(set->of_group[arg->nr_done]);
	return 0;
}

static int get_target(struct mmshim_target *target, int pidfd)
{
	struct task_struct *task = mmshim_get_task(pidfd);
	struct mm_struct *mm;

	if (IS_ERR(task))
		return PTR_ERR(task);
	mm = mmshim_get_task_mm(task);
	if (!IS_ERR(mm))
		mmshim_get_target(target, task, mm);
	put_task_struct(task);
	return PTR_ERR_OR_ZERO(mm);
}

static int mmshim_replicate(struct mmshim_client *client, void *data)
{
	struct mmshim_replicate *arg = data;
	struct mmshim_replica report[MMSHIM_MAX_GROUPS];
	struct mmshim_target target;
	struct mmshim_array array;
	int result;
	u32 i;

	if ((arg->flags != MMSHIM_REPLICATE_STOP &&
	     (arg->flags & ~(MMSHIM_REPLICATE_START | MMSHIM_REPLICATE_FILL))) ||
	    memchr_inv(arg->reserved, 0, sizeof(arg->reserved)))
		return -EINVAL;
	arg->nr_done = 0;
	result = mmshim_array_init(&array, arg->items, arg->nr_items, arg->item_size,
				   sizeof(*report)) ?: get_target(&target, arg->pidfd);
	if (result)
		return result;

	if (arg->flags & MMSHIM_REPLICATE_START)
		result = start(client, &target, arg, &array);
	if (result >= 0) {
		arg->status = result;
		result = act(client, &target, arg, report);
	}
	mmshim_put_target(&target);
	mmshim_put_mm(target.mm);

	for (i = 0; !result && i < arg->nr_done; i++)
		result = mmshim_array_put(&array, i, &report[i]);
	return result;
}

static const struct mmshim_ioctl ioctls[] = {
	MMSHIM_IOCTL(REPLICATE, struct mmshim_replicate, mmshim_replicate),
	{}
};

static struct mmshim_layer layer = {
	.capabilities = MMSHIM_CAP_REPLICATE,
	.ioctls = ioctls,
	.release = mmshim_replicas_release,
};

static int __init mmshim_replicas_init(void)
{
	mmshim_register(&layer);
	return 0;
}
subsys_initcall(mmshim_replicas_init);
