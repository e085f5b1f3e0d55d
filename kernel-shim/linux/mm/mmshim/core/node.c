// SPDX-License-Identifier: GPL-2.0
/*
 * Where a target's cpuset and memory policy want its huge pages. The allocator
 * would apply the caller's.
 */
#include <linux/cpuset.h>
#include <linux/mempolicy.h>
#include <linux/sched/task.h>

#include "mmshim.h"

/* Fills @allowed. Returns the node that interleaving gives @addr, if any. */
static int read_policy(struct task_struct *task, struct vm_area_struct *vma,
		       unsigned long addr, nodemask_t *allowed)
{
	int nid = NUMA_NO_NODE;
#ifdef CONFIG_NUMA
	struct mempolicy *own, *policy;
	pgoff_t unused;

	*allowed = cpuset_mems_allowed(task);
	/* Shmem keeps its policy in the inode. */
	own = __get_vma_policy(vma, addr, &unused);

	task_lock(task);
	policy = own ?: task->mempolicy;
	if (policy) {
		/* As in a fault, the cpuset wins if the two have nothing in common. */
		if (policy->mode == MPOL_BIND && nodes_intersects(*allowed, policy->nodes))
			nodes_and(*allowed, *allowed, policy->nodes);
		nid = huge_interleave_node(policy, vma, addr);
	}
	task_unlock(task);
	mpol_cond_put(own);
#else
	*allowed = node_states[N_MEMORY];
#endif
	return nid;
}

bool mmshim_node_allowed(struct task_struct *task, struct vm_area_struct *vma,
			 unsigned long addr, int nid)
{
	nodemask_t allowed;

	read_policy(task, vma, addr, &allowed);
	return node_isset(nid, allowed);
}

/* The node for the huge page at @addr, most of whose pages are on @source. */
int mmshim_node_for(struct task_struct *task, struct vm_area_struct *vma,
		    unsigned long addr, int source)
{
	nodemask_t allowed;
	int wanted = read_policy(task, vma, addr, &allowed);
	int nid, nearest = NUMA_NO_NODE;

	if (wanted == NUMA_NO_NODE)
		wanted = source;
	if (node_isset(wanted, allowed))
		return wanted;

	for_each_node_mask(nid, allowed)
		if (nearest == NUMA_NO_NODE ||
		    node_distance(wanted, nid) < node_distance(wanted, nearest))
			nearest = nid;
	return nearest == NUMA_NO_NODE ? wanted : nearest;
}
