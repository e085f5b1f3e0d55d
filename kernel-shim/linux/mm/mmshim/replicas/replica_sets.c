// SPDX-License-Identifier: GPL-2.0
/*
 * Giving an address space its replicas, and taking them away, while it runs.
 *
 * Flushes must reach a replica for as long as a CPU may walk it. So a set is
 * published before any CPU joins a group, and withdrawn after all have left.
 */
#include <linux/cpu.h>
#include <linux/sched/mm.h>
#include <linux/slab.h>

#include <asm/tlbflush.h>

#include "replica.h"

/* Has one count for each set, until no CPU can know of it. */
DEFINE_STATIC_KEY_FALSE(mmshim_replicates);

/* Covers the list, each mm's pointer to its set, and the sets' owners and groups. */
DEFINE_MUTEX(mmshim_replicas_lock);
static LIST_HEAD(all_sets);

/* With no @group_of, every CPU goes back to the master. */
static void move_cpus(struct mmshim_replicas *set, const u8 *group_of)
{
	unsigned int cpu;

	for (cpu = 0; cpu < nr_cpu_ids; cpu++)
		WRITE_ONCE(set->group_of[cpu], group_of ? group_of[cpu] : MMSHIM_NO_GROUP);

	/* switch_mm() sets its bit in mm_cpumask(), and then reads its group. */
	smp_mb();
	on_each_cpu_mask(mm_cpumask(set->mm), mmshim_reload_root, set->mm, true);

	/*
	 * A CPU that was away must not trust what it cached under its old root.
	 * Had this come first, it could have caught up while still on that root.
	 * One that came back between the two is flushed by the second round.
	 */
	inc_mm_tlb_gen(set->mm);
	on_each_cpu_mask(mm_cpumask(set->mm), mmshim_reload_root, set->mm, true);
}

static void free_set(struct work_struct *work)
{
	struct mmshim_replicas *set = container_of(to_rcu_work(work), typeof(*set), free_work);

	/* A CPU that is going offline gets no IPI, and leaves its root last. */
	cpus_read_lock();
	static_branch_dec_cpuslocked(&mmshim_replicates);
	cpus_read_unlock();

	while (set->nr--)
		mmshim_replica_destroy(set->of_group[set->nr]);
	mmdrop(set->mm);
	kfree(set);
}

/* The hooks run without preemption, as does a CPU that is switching away. */
static void free_set_deferred(struct mmshim_replicas *set)
{
	queue_rcu_work(system_unbound_wq, &set->free_work);
}

static struct mmshim_replicas *alloc_set(struct mm_struct *mm)
{
	struct mmshim_replicas *set = kzalloc(struct_size(set, group_of, nr_cpu_ids), GFP_KERNEL);

	if (!set)
		return NULL;

	static_branch_inc(&mmshim_replicates);
	mmgrab(mm);
	set->mm = mm;
	INIT_RCU_WORK(&set->free_work, free_set);
	memset(set->group_of, MMSHIM_NO_GROUP, nr_cpu_ids);
	return set;
}

void mmshim_stop_replicas(struct mmshim_replicas *set)
{
	unsigned int group;

	lockdep_assert_held(&mmshim_replicas_lock);
	move_cpus(set, NULL);
	for (group = 0; group < set->nr; group++)
		mmshim_replica_stop(set->of_group[group]);
	WRITE_ONCE(set->mm->context.replicas, NULL);
	list_del(&set->link);
	free_set_deferred(set);
}

static bool has_nodes(struct mmshim_replicas *set, const struct mmshim_grouping *grouping)
{
	unsigned int group;

	if (!set || set->nr != grouping->nr)
		return false;
	for (group = 0; group < set->nr; group++)
		if (set->of_group[group]->node != grouping->nodes[group])
			return false;
	return true;
}

/* Makes @set its address space's, in place of any other. */
static enum mmshim_status publish(struct mmshim_replicas *set,
				  const struct mmshim_grouping *grouping)
{
	struct mm_struct *mm = set->mm;
	enum mmshim_status status;

	for (; set->nr < grouping->nr; set->nr++) {
		status = mmshim_replica_create(&set->of_group[set->nr], mm, set->nr,
					       grouping->nodes[set->nr]);
		if (status != MMSHIM_DONE)
			return status;
	}

	if (mm->context.replicas)
		mmshim_stop_replicas(mm->context.replicas);
	list_add(&set->link, &all_sets);
	/* The hooks depend on this pointer for what it points to. */
	smp_store_release(&mm->context.replicas, set);
	/* A flush that has missed the set now shows its change of the master. */
	kick_all_cpus_sync();
	return MMSHIM_DONE;
}

/* Sets *@fresh to NULL if it is used. */
static int start(struct mmshim_client *client, struct mmshim_replicas **fresh,
		 const struct mmshim_grouping *grouping)
{
	struct mm_struct *mm = (*fresh)->mm;
	struct mmshim_replicas *set;
	enum mmshim_status status;
	unsigned int group;

	guard(mutex)(&mmshim_replicas_lock);
	set = mm->context.replicas;
	if (!mmshim_may_change_replicas(client, set))
		return -EBUSY;

	if (!has_nodes(set, grouping)) {
		status = publish(*fresh, grouping);
		if (status != MMSHIM_DONE)
			return status;
		set = no_free_ptr(*fresh);
	}

	set->owner = client;
	for (group = 0; group < set->nr; group++)
		mmshim_replica_allow(set->of_group[group], grouping->max_tables);
	if (memcmp(set->group_of, grouping->group_of, nr_cpu_ids))
		move_cpus(set, grouping->group_of);
	return MMSHIM_DONE;
}

/* PTI maps an LDT in the kernel's part of the root, for one address space alone. */
static int start_without_ldt(struct mmshim_client *client, struct mmshim_replicas **fresh,
			     const struct mmshim_grouping *grouping)
{
#ifdef CONFIG_MODIFY_LDT_SYSCALL
	mm_context_t *context = &(*fresh)->mm->context;

	guard(rwsem_read)(&context->ldt_usr_sem);
	if (context->ldt)
		return MMSHIM_UNSUITABLE;
#endif
	return start(client, fresh, grouping);
}

/* The caller holds mm_users. Returns an error or a status; a refusal changes nothing. */
int mmshim_start_replicas(struct mmshim_client *client, struct mm_struct *mm,
			  const struct mmshim_grouping *grouping)
{
	/* Outside mmshim_replicas_lock, which exit takes: this may reclaim, and blocks hotplug. */
	struct mmshim_replicas *fresh = alloc_set(mm);
	int result;

	if (!fresh)
		return -ENOMEM;
	result = start_without_ldt(client, &fresh, grouping);
	if (fresh)
		free_set_deferred(fresh);
	return result;
}

void __mmshim_end_replicas(struct mm_struct *mm)
{
	guard(mutex)(&mmshim_replicas_lock);
	if (mm->context.replicas)
		mmshim_stop_replicas(mm->context.replicas);
}

void mmshim_replicas_release(struct mmshim_client *client)
{
	struct mmshim_replicas *set, *next;

	guard(mutex)(&mmshim_replicas_lock);
	list_for_each_entry_safe(set, next, &all_sets, link) {
		if (set->owner == client)
			mmshim_stop_replicas(set);
		cond_resched();
	}
}
