// SPDX-License-Identifier: GPL-2.0
/*
 * For testing: under mmshim.replicate_all, every CPU is a group of every process.
 */
#include <linux/moduleparam.h>
#include <linux/slab.h>

#include "replica.h"

#undef MODULE_PARAM_PREFIX
#define MODULE_PARAM_PREFIX "mmshim."
static bool replicate_all __ro_after_init;
module_param(replicate_all, bool, 0444);

void mmshim_force_replicas(struct mm_struct *mm)
{
	struct mmshim_grouping grouping = { .max_tables = INT_MAX };
	unsigned int cpu;

	if (!replicate_all)
		return;
	grouping.group_of = kmalloc(nr_cpu_ids, GFP_KERNEL);
	if (!grouping.group_of)
		return;

	for (cpu = 0; cpu < nr_cpu_ids; cpu++)
		grouping.group_of[cpu] = cpu % MMSHIM_MAX_GROUPS;
	for_each_online_cpu(cpu)
		if (grouping.nr < MMSHIM_MAX_GROUPS)
			grouping.nodes[grouping.nr++] =
				numa_nearest_node(cpu_to_node(cpu), N_NORMAL_MEMORY);
	mmshim_start_replicas(NULL, mm, &grouping);
	kfree(grouping.group_of);
}

static int __init replicate_all_init(void)
{
	if (replicate_all)
		static_branch_inc(&mmshim_replicates);
	return 0;
}
subsys_initcall(replicate_all_init);
