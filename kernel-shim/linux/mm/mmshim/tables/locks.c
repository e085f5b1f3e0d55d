// SPDX-License-Identifier: GPL-2.0
/*
 * Shutting faults and rmap walks out of an address range, or giving up soon.
 *
 * A thread may sleep for ever with any of these locks, as in ->page_mkwrite() of
 * a frozen file system. To queue behind it would stall the whole process, and
 * others that share a file with it. So each lock is polled, which also means
 * that no order among them has to be kept.
 */
#include <linux/delay.h>
#include <linux/ktime.h>
#include <linux/rmap.h>
#include <linux/slab.h>
#include <linux/sort.h>

#include "table.h"

/* For all the locks together. */
#define TIMEOUT_MS	10
#define POLL_US		20

struct mmshim_range_locks {
	unsigned int nr;		/* that are held */
	struct rw_semaphore *rmaps[];
};

static bool poll_write_lock(struct rw_semaphore *sem, ktime_t deadline)
{
	while (!down_write_trylock(sem)) {
		if (ktime_after(ktime_get(), deadline))
			return false;
		usleep_range(POLL_US, 2 * POLL_US);
	}
	return true;
}

/* vma_start_write(), but it sends new faults to mmap_lock first, so that they cannot starve it. */
static bool poll_vma(struct vm_area_struct *vma, ktime_t deadline)
{
#ifdef CONFIG_PER_VMA_LOCK
	unsigned int seq;

	if (__is_vma_write_locked(vma, &seq))
		return true;
	WRITE_ONCE(vma->vm_lock_seq, seq);
	if (!poll_write_lock(&vma->vm_lock->lock, deadline))
		return false;
	up_write(&vma->vm_lock->lock);
#endif
	return true;
}

static int compare_addresses(const void *a, const void *b)
{
	void *first = *(void **)a, *second = *(void **)b;

	return (first > second) - (first < second);
}

static void unlock_rmaps(struct mmshim_range_locks *locks)
{
	while (locks->nr--) {
		rwsem_acquire(&locks->rmaps[locks->nr]->dep_map, 0, 1, _THIS_IP_);
		up_write(locks->rmaps[locks->nr]);
	}
}

/* Takes each of the first @nr_listed once. */
static bool poll_rmaps(struct mmshim_range_locks *locks, unsigned int nr_listed, ktime_t deadline)
{
	struct rw_semaphore *sem;
	unsigned int i;

	sort(locks->rmaps, nr_listed, sizeof(*locks->rmaps), compare_addresses, NULL);
	for (i = 0; i < nr_listed; i++) {
		sem = locks->rmaps[i];
		if (locks->nr && locks->rmaps[locks->nr - 1] == sem)
			continue;
		if (!poll_write_lock(sem, deadline))
			return false;
		/* There may be more of them than lockdep can follow. */
		rwsem_release(&sem->dep_map, _THIS_IP_);
		locks->rmaps[locks->nr++] = sem;
	}
	return true;
}

static bool poll_range(struct mmshim_range_locks *locks, struct mm_struct *mm,
		       unsigned long start, unsigned long end, ktime_t deadline)
{
	VMA_ITERATOR(vmi, mm, start);
	struct vm_area_struct *vma;
	unsigned int nr = 0;

	for_each_vma_range(vmi, vma, end) {
		if (!poll_vma(vma, deadline))
			return false;
		/* Only now can no fault give it an anon_vma. All of a VMA's have one root. */
		if (vma->anon_vma)
			locks->rmaps[nr++] = &vma->anon_vma->root->rwsem;
		if (vma->vm_file && vma->vm_file->f_mapping)
			locks->rmaps[nr++] = &vma->vm_file->f_mapping->i_mmap_rwsem;
	}
	return poll_rmaps(locks, nr, deadline);
}

/*
 * Takes mmap_lock too. Fails with -EBUSY if that was not to be had, with -ETIMEDOUT
 * if it has held it in vain, or with -ENOMEM, and then holds nothing.
 */
struct mmshim_range_locks *mmshim_trylock_range(struct mm_struct *mm, unsigned long start,
						unsigned long end)
{
	/* The process may map some more until it is locked. */
	int max_vmas = data_race(mm->map_count) + 64;
	struct mmshim_range_locks *locks;
	ktime_t deadline;

	locks = kvmalloc(struct_size(locks, rmaps, 2 * max_vmas), GFP_KERNEL);
	if (!locks)
		return ERR_PTR(-ENOMEM);
	locks->nr = 0;

	deadline = ktime_add_ms(ktime_get(), TIMEOUT_MS);
	if (!poll_write_lock(&mm->mmap_lock, deadline)) {
		kvfree(locks);
		return ERR_PTR(-EBUSY);
	}
	mm_lock_seqcount_begin(mm);

	if (mm->map_count <= max_vmas && poll_range(locks, mm, start, end, deadline))
		return locks;
	mmshim_unlock_range(mm, locks);
	return ERR_PTR(-ETIMEDOUT);
}

void mmshim_unlock_range(struct mm_struct *mm, struct mmshim_range_locks *locks)
{
	unlock_rmaps(locks);
	mmap_write_unlock(mm);
	kvfree(locks);
}
