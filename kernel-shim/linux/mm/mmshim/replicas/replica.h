/* SPDX-License-Identifier: GPL-2.0 */
/*
 * Copies of a process's page tables, each walked by one group of CPUs.
 */
#ifndef _MM_MMSHIM_REPLICA_H
#define _MM_MMSHIM_REPLICA_H

#include <linux/mmshim/replicas.h>
#include <linux/workqueue.h>

#include "../tables/table.h"

/**
 * struct replica - one copy
 * @lock: covers the entries, the lists and the counts of events
 * @root: the PGD, with both of PTI's halves
 * @mm: whose tables it copies
 * @group: its number
 * @node: where its pages come from, or MMSHIM_FROM_POOL
 * @max_tables: the most that @nr_tables may grow to
 * @retry_at: in jiffies, when an allocation that failed is worth another try
 * @nr_tables: all its pages, wherever they are
 * @nr_spares: the length of @spares
 * @spares: empty tables, for faults that cannot allocate
 * @unlinked: trees that a CPU's paging caches may still lead to
 * @flushed: trees that a flush which is under way, or over, has made unreachable
 * @reap_work: frees @flushed
 * @stopped: whether no CPU will walk it again
 * @faults: as in struct mmshim_replica
 * @flushes: as in struct mmshim_replica
 * @borrowed: as in struct mmshim_replica
 */
struct replica {
	raw_spinlock_t lock;
	pgd_t *root;
	struct mm_struct *mm;
	unsigned int group;
	int node;
	unsigned int max_tables;
	unsigned long retry_at;
	atomic_t nr_tables;
	unsigned int nr_spares;
	struct list_head spares;
	struct list_head unlinked;
	struct list_head flushed;
	struct work_struct reap_work;
	bool stopped;
	u64 faults;
	u64 flushes;
	u64 borrowed;
};

/**
 * struct mmshim_replicas - all the copies of one address space
 * @link: in the list of all such sets
 * @owner: the client whose close ends it, or NULL if it was forced at boot
 * @mm: the address space, held by mmgrab()
 * @free_work: frees the set after an RCU grace period
 * @nr: the number of groups
 * @of_group: their replicas
 * @group_of: by CPU; MMSHIM_NO_GROUP for one that walks @mm's own tables
 */
struct mmshim_replicas {
	struct list_head link;
	struct mmshim_client *owner;
	struct mm_struct *mm;
	struct rcu_work free_work;
	unsigned int nr;
	struct replica *of_group[MMSHIM_MAX_GROUPS];
	u8 group_of[];
};

/**
 * struct mmshim_grouping - a requested set of replicas
 * @nr: the number of groups
 * @nodes: where each has its tables
 * @group_of: the group of each of nr_cpu_ids CPUs
 * @max_tables: for each replica
 */
struct mmshim_grouping {
	unsigned int nr;
	int nodes[MMSHIM_MAX_GROUPS];
	u8 *group_of;
	unsigned int max_tables;
};

/* replica_pages.c */
enum mmshim_status mmshim_replica_create(struct replica **made, struct mm_struct *mm,
					 unsigned int group, int node);
void mmshim_replica_destroy(struct replica *replica);
void mmshim_replica_allow(struct replica *replica, unsigned int max_tables);
struct page *mmshim_replica_alloc_table(struct replica *replica);
void mmshim_replica_free_table(struct replica *replica, struct page *table);

/* replica.c */
void mmshim_replica_top_up(struct replica *replica);
bool mmshim_replica_fault(struct replica *replica, unsigned long addr,
			  unsigned long error_code);
void mmshim_replica_load(struct replica *replica, unsigned long addr, bool write);
unsigned long mmshim_replica_fill(struct replica *replica, unsigned long addr);
bool mmshim_replica_flush(struct replica *replica, unsigned long start, unsigned long end);
void mmshim_replica_forget(struct replica *replica, unsigned long start, unsigned long end);
void mmshim_replica_reap(struct work_struct *reap_work);
void mmshim_replica_stop(struct replica *replica);
void mmshim_replica_empty(struct replica *replica);

/* replica_sets.c */
extern struct mutex mmshim_replicas_lock;
int mmshim_start_replicas(struct mmshim_client *client, struct mm_struct *mm,
			  const struct mmshim_grouping *grouping);
void mmshim_stop_replicas(struct mmshim_replicas *set);
void mmshim_replicas_release(struct mmshim_client *client);
void mmshim_force_replicas(struct mm_struct *mm);

static inline bool mmshim_may_change_replicas(struct mmshim_client *client,
					      struct mmshim_replicas *set)
{
	return !set || !set->owner || set->owner == client;
}

#endif /* _MM_MMSHIM_REPLICA_H */
