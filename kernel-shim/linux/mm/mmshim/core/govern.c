// SPDX-License-Identifier: GPL-2.0
/*
 * MMSHIM_IOC_GOVERN: override the host's THP settings for one address space,
 * for as long as a file stays open.
 *
 * The settings are bits of mm->flags, which the hooks read. They
 * belong to the client that set MMF_SHIM_GOVERNED, which lists the mm so that
 * it can clear them again.
 *
 * Alignment is inherited by address spaces that no client lists. It is kept as
 * the client's id, and so lapses in all of them when the file is closed.
 */
#include <linux/hashtable.h>
#include <linux/sched/coredump.h>
#include <linux/sched/mm.h>
#include <linux/slab.h>
#include <linux/xarray.h>

#include "mmshim.h"

#define GOVERN_FAULT	(MMSHIM_GOVERN_FAULT_HUGE | MMSHIM_GOVERN_FAULT_BASE | \
			 MMSHIM_GOVERN_FAULT_GIGANTIC)
#define GOVERN_FLAGS	(MMSHIM_GOVERN_NO_KHUGEPAGED | MMSHIM_GOVERN_POOL_TABLES | \
			 MMSHIM_GOVERN_LIMIT_FAULTS | MMSHIM_GOVERN_ALIGN_SHMEM | \
			 GOVERN_FAULT)

/* Neither fork nor exec may pass the bits on: nobody would clear them. */
static_assert(!(MMF_INIT_MASK & GENMASK(MMF_SHIM_FAULT_BASE, MMF_SHIM_POOL_TABLES)));

struct governed {
	struct list_head link;
	struct mm_struct *mm;		/* by mmgrab(), so mm_users may be 0 */
	struct mmshim_pool *pool;	/* the client's */
	struct hlist_node by_mm;
	/* These three are under all_governed_lock. */
	bool limited;
	u32 max_blocks;
	u32 nr_blocks;
};

/* Hashed by mm, so that a fault can find its reserve and its limit. */
static DEFINE_HASHTABLE(all_governed, 8);
static DEFINE_SPINLOCK(all_governed_lock);

/* Ids are cyclic, so that one left in an mm does not name a later client. */
static DEFINE_XARRAY_ALLOC1(open_clients);
static u32 next_client_id;

bool mmshim_client_is_open(u32 id)
{
	return xa_load(&open_clients, id);
}
EXPORT_SYMBOL_GPL(mmshim_client_is_open);

static struct governed *find_governed(struct mm_struct *mm)
{
	struct governed *entry;

	lockdep_assert_held(&all_governed_lock);
	hash_for_each_possible(all_governed, entry, by_mm, (unsigned long)mm)
		if (entry->mm == mm)
			return entry;
	return NULL;
}

/* Returns the reserve of whoever governs @mm, with a reference, or NULL. */
struct mmshim_pool *mmshim_governing_pool(struct mm_struct *mm)
{
	struct governed *entry;

	guard(spinlock)(&all_governed_lock);
	entry = find_governed(mm);
	if (!IS_ENABLED(CONFIG_MMSHIM_RESERVE) || !entry)
		return NULL;

	mmshim_pool_get(entry->pool);
	return entry->pool;
}

/*
 * Faults come faster than a manager can watch them, so its limit is kept here.
 * A fault that then fails stays counted, which errs on the safe side.
 */
bool mmshim_grant_blocks(struct mm_struct *mm, unsigned int nr_blocks)
{
	struct governed *entry;

	guard(spinlock)(&all_governed_lock);
	entry = find_governed(mm);
	if (!entry || !test_bit(MMF_SHIM_FAULT_HUGE, &mm->flags))
		return false;
	if (!entry->limited)
		return true;
	if ((u64)entry->nr_blocks + nr_blocks > entry->max_blocks)
		return false;

	entry->nr_blocks += nr_blocks;
	return true;
}

static void set_flags(struct mm_struct *mm, u32 flags)
{
	unsigned long mode = 0;

	if (flags & MMSHIM_GOVERN_FAULT_HUGE)
		mode = MMSHIM_FAULT_HUGE;
	else if (flags & MMSHIM_GOVERN_FAULT_BASE)
		mode = MMSHIM_FAULT_BASE;
	else if (flags & MMSHIM_GOVERN_FAULT_GIGANTIC)
		mode = MMSHIM_FAULT_GIGANTIC;

	assign_bit(MMF_SHIM_NO_KHUGEPAGED, &mm->flags,
		   flags & MMSHIM_GOVERN_NO_KHUGEPAGED);
	assign_bit(MMF_SHIM_POOL_TABLES, &mm->flags, flags & MMSHIM_GOVERN_POOL_TABLES);
	set_mask_bits(&mm->flags, MMSHIM_FAULT_MASK, mode);
}

static void apply(struct governed *entry, struct mmshim_govern *arg)
{
	/* Under one lock, so that no fault gets an old grant with no limit. */
	guard(spinlock)(&all_governed_lock);
	entry->limited = arg->flags & MMSHIM_GOVERN_LIMIT_FAULTS;
	entry->max_blocks = arg->blocks;
	if (entry->limited)
		arg->blocks = entry->nr_blocks;
	else
		entry->nr_blocks = 0;
	set_flags(entry->mm, arg->flags);
}

static int add_governed(struct mmshim_client *client, struct mm_struct *mm,
			struct mmshim_govern *arg)
{
	struct governed *entry = kzalloc(sizeof(*entry), GFP_KERNEL_ACCOUNT);

	if (!entry)
		return -ENOMEM;
	if (test_and_set_bit_lock(MMF_SHIM_GOVERNED, &mm->flags)) {
		kfree(entry);
		return -EBUSY;
	}

	mmgrab(mm);
	entry->mm = mm;
	entry->pool = client->pool;
	list_add(&entry->link, &client->governed);
	scoped_guard(spinlock, &all_governed_lock)
		hash_add(all_governed, &entry->by_mm, (unsigned long)mm);
	apply(entry, arg);
	return 0;
}

static void remove_governed(struct governed *entry)
{
	set_flags(entry->mm, 0);
	scoped_guard(spinlock, &all_governed_lock)
		hash_del(&entry->by_mm);
	clear_bit_unlock(MMF_SHIM_GOVERNED, &entry->mm->flags);
	mmdrop(entry->mm);
	list_del(&entry->link);
	kfree(entry);
}

/*
 * Find @mm's entry, and drop those of dead address spaces on the way. The list
 * thus never outgrows the most that were alive at once.
 */
static struct governed *find_and_prune(struct mmshim_client *client,
				       struct mm_struct *mm)
{
	struct governed *entry, *next, *found = NULL;

	list_for_each_entry_safe(entry, next, &client->governed, link) {
		if (entry->mm == mm)
			found = entry;
		else if (!atomic_read(&entry->mm->mm_users))
			remove_governed(entry);
		cond_resched();
	}
	return found;
}

int mmshim_govern(struct mmshim_client *client, void *data)
{
	struct mmshim_govern *arg = data;
	struct governed *entry;
	struct mm_struct *mm;
	int err = 0;

	if ((arg->flags & ~GOVERN_FLAGS) || hweight32(arg->flags & GOVERN_FAULT) > 1)
		return -EINVAL;
	if (arg->blocks && !(arg->flags & MMSHIM_GOVERN_LIMIT_FAULTS))
		return -EINVAL;
	if (((arg->flags & MMSHIM_GOVERN_FAULT_GIGANTIC) && !mmshim_has(MMSHIM_CAP_GIGANTIC)) ||
	    ((arg->flags & MMSHIM_GOVERN_POOL_TABLES) && !mmshim_has(MMSHIM_CAP_TABLE_POOL)))
		return -EINVAL;

	mm = mmshim_get_mm(arg->pidfd);
	if (IS_ERR(mm))
		return PTR_ERR(mm);

	mutex_lock(&client->lock);
	entry = find_and_prune(client, mm);
	if (entry && arg->flags)
		apply(entry, arg);
	else if (entry)
		remove_governed(entry);
	else if (arg->flags)
		err = add_governed(client, mm, arg);
	else if (test_bit(MMF_SHIM_GOVERNED, &mm->flags))
		err = -EBUSY;
	if (!err)
		WRITE_ONCE(mm->mmshim_aligner,
			   arg->flags & MMSHIM_GOVERN_ALIGN_SHMEM ? client->id : 0);
	mutex_unlock(&client->lock);

	mmshim_put_mm(mm);
	return err ?: (arg->flags & MMSHIM_GOVERN_LIMIT_FAULTS ? 0 : MMSHIM_NO_OUTPUT);
}

int mmshim_govern_open(struct mmshim_client *client)
{
	int err;

	INIT_LIST_HEAD(&client->governed);
	err = xa_alloc_cyclic(&open_clients, &client->id, client, xa_limit_32b,
			      &next_client_id, GFP_KERNEL);
	/* 1 only says that the ids have wrapped. */
	return min(err, 0);
}

void mmshim_govern_release(struct mmshim_client *client)
{
	struct governed *entry, *next;

	xa_erase(&open_clients, client->id);
	list_for_each_entry_safe(entry, next, &client->governed, link) {
		remove_governed(entry);
		cond_resched();
	}
}
