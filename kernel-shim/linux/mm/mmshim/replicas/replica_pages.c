// SPDX-License-Identifier: GPL-2.0
/*
 * The memory of a replica: its root and its tables, all from one place, and
 * charged to the active cgroup. A replica is optional, so nothing here waits
 * for reclaim.
 */
#include <linux/slab.h>

#include <asm/pgalloc.h>

#include "replica.h"

#define GFP_REPLICA	(GFP_NOWAIT | __GFP_NOMEMALLOC)
/* Without a backoff, each fault in a full cgroup would zero a page and raise a memcg event. */
#define RETRY_DELAY	(HZ / 4)
/* An aligned pair of pages, as PTI needs. */
#define ROOT_ORDER	1

/* Returns zeroed pages that are each freed on their own, or NULL. */
static struct page *take_pages(struct replica *replica, unsigned int order)
{
	struct page *page = NULL;

	if (replica->node == MMSHIM_FROM_POOL)
		return mmshim_take_pooled_pages(MMSHIM_GROUP_SUBPOOL(replica->group), order);
	if (test_bit(MMF_SHIM_POOL_TABLES, &replica->mm->flags))
		page = mmshim_take_pooled_pages(replica->node, order);
	if (page)
		return page;

	page = __alloc_pages_node(replica->node, GFP_REPLICA | __GFP_THISNODE | __GFP_ZERO, order);
	if (page && order)
		split_page(page, order);
	return page;
}

/* Every level is made as a PUD table is: counted, and with no lock of its own. */
static bool make_table(struct page *page)
{
	return mmshim_make_table(page, MMSHIM_LEVEL_PUD, GFP_REPLICA) == MMSHIM_DONE;
}

void mmshim_replica_allow(struct replica *replica, unsigned int max_tables)
{
	WRITE_ONCE(replica->max_tables, max_tables);
	WRITE_ONCE(replica->retry_at, jiffies);
}

struct page *mmshim_replica_alloc_table(struct replica *replica)
{
	unsigned int limit = READ_ONCE(replica->max_tables);
	int nr = atomic_read(&replica->nr_tables);
	struct page *page;

	if (time_before(jiffies, READ_ONCE(replica->retry_at)))
		return NULL;
	do {
		if (nr >= limit)
			return NULL;
	} while (!atomic_try_cmpxchg(&replica->nr_tables, &nr, nr + 1));

	page = take_pages(replica, 0);
	if (page && make_table(page))
		return page;
	WRITE_ONCE(replica->retry_at, jiffies + RETRY_DELAY);
	atomic_dec(&replica->nr_tables);
	return NULL;
}

void mmshim_replica_free_table(struct replica *replica, struct page *table)
{
	mmshim_free_table(replica->mm, table, MMSHIM_LEVEL_PUD);
	atomic_dec(&replica->nr_tables);
}

static enum mmshim_status make_root(struct replica *replica)
{
	struct page *page = take_pages(replica, ROOT_ORDER);
	struct mm_struct *mm = replica->mm;

	if (!page)
		return MMSHIM_NO_MEMORY;
	if (!make_table(page)) {
		__free_page(page + 1);
		return MMSHIM_CGROUP_FULL;
	}
	if (!make_table(page + 1)) {
		mmshim_free_table(mm, page, MMSHIM_LEVEL_PUD);
		return MMSHIM_CGROUP_FULL;
	}
	atomic_set(&replica->nr_tables, BIT(ROOT_ORDER));
	replica->root = page_address(page);

	/* As in pgd_ctor(). pgd_list keeps the kernel's part up to date. */
	guard(spinlock)(&pgd_lock);
	clone_pgd_range(replica->root + KERNEL_PGD_BOUNDARY, swapper_pg_dir + KERNEL_PGD_BOUNDARY,
			KERNEL_PGD_PTRS);
	page_ptdesc(page)->pt_mm = mm;
	list_add(&page_ptdesc(page)->pt_list, &pgd_list);
	return MMSHIM_DONE;
}

/* Sets @made to an empty replica, if it returns MMSHIM_DONE. */
enum mmshim_status mmshim_replica_create(struct replica **made, struct mm_struct *mm,
					 unsigned int group, int node)
{
	struct replica *replica = kzalloc_node(sizeof(*replica), GFP_REPLICA,
					       node == MMSHIM_FROM_POOL ? NUMA_NO_NODE : node);
	enum mmshim_status status;

	if (!replica)
		return MMSHIM_NO_MEMORY;

	raw_spin_lock_init(&replica->lock);
	replica->mm = mm;
	replica->group = group;
	replica->node = node;
	INIT_LIST_HEAD(&replica->spares);
	INIT_LIST_HEAD(&replica->unlinked);
	INIT_LIST_HEAD(&replica->flushed);
	INIT_WORK(&replica->reap_work, mmshim_replica_reap);

	status = make_root(replica);
	if (status == MMSHIM_DONE)
		*made = replica;
	else
		kfree(replica);
	return status;
}

/* No CPU and no hook can reach the replica any more. */
void mmshim_replica_destroy(struct replica *replica)
{
	struct page *root = virt_to_page(replica->root);

	mmshim_replica_empty(replica);
	scoped_guard(spinlock, &pgd_lock)
		list_del(&page_ptdesc(root)->pt_list);
	mmshim_replica_free_table(replica, root);
	mmshim_replica_free_table(replica, root + 1);
	WARN_ON_ONCE(atomic_read(&replica->nr_tables));
	kfree(replica);
}
