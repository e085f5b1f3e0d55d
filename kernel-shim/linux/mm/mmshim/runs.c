// SPDX-License-Identifier: GPL-2.0
/*
 * MMSHIM_IOC_RUNS: describe where an address range lies in physical memory.
 *
 * As in scan, a call works in chunks, and copies out between them.
 */
#include <linux/pagewalk.h>
#include <linux/sched/signal.h>
#include <linux/slab.h>

#include "mmshim.h"

/* Work is measured, roughly, in page table entries read. */
#define COST_HOLE	1
#define COST_HUGE	8
#define COST_VMA	32

#define CHUNK_RUNS	64
#define CHUNK_BUDGET	(16 * PTRS_PER_PTE)
#define CALL_BUDGET	(2 * MMSHIM_MAX_ITEMS * PTRS_PER_PTE)

struct walker {
	struct mm_struct *mm;
	unsigned long next, end;
	unsigned int spent;
	unsigned int nr_left;		/* runs that the caller still has room for */
	bool full;			/* another would begin at @next */
	struct mmshim_run open;		/* the last run, which may yet grow */

	/* The current chunk */
	unsigned int budget;		/* the chunk ends when @spent reaches this */
	unsigned int nr;
	struct mmshim_run closed[CHUNK_RUNS];
};

static bool continues(const struct mmshim_run *run, const struct mmshim_run *piece)
{
	return run->pages && piece->addr == run->addr + run->pages * (u64)PAGE_SIZE &&
	       piece->frame == run->frame + run->pages &&
	       piece->flags == run->flags && piece->node == run->node;
}

/* Returns false if the chunk must end before these pages. */
static bool add_frames(struct walker *walker, unsigned long addr, struct page *page,
		       unsigned int pages)
{
	struct folio *folio = page_folio(page);
	bool shared = folio_test_ksm(folio) || folio_likely_mapped_shared(folio);
	const struct mmshim_run piece = {
		.addr = addr,
		.frame = page_to_pfn(page),
		.pages = pages,
		.flags = shared ? MMSHIM_RUN_SHARED : 0,
		.node = folio_nid(folio),
	};

	if (continues(&walker->open, &piece)) {
		walker->open.pages += pages;
		return true;
	}

	walker->full = !walker->nr_left;
	if (walker->full || walker->nr == CHUNK_RUNS) {
		walker->next = addr;
		return false;
	}

	if (walker->open.pages)
		walker->closed[walker->nr++] = walker->open;
	walker->open = piece;
	walker->nr_left--;
	return true;
}

/* Everything below @next is done. Returns whether the chunk is, too. */
static bool advance(struct walker *walker, unsigned long next, unsigned int cost)
{
	walker->next = next;
	walker->spent += cost;
	return walker->spent >= walker->budget;
}

static int runs_hole(unsigned long addr, unsigned long next, int depth,
		     struct mm_walk *walk)
{
	return advance(walk->private, next, COST_HOLE);
}

static bool runs_huge_pmd(struct mm_walk *walk, pmd_t entry, unsigned long addr,
			  unsigned long next)
{
	struct page *page = pmd_present(entry) ? vm_normal_page_pmd(walk->vma, addr, entry) : NULL;

	return !page ||
	       add_frames(walk->private, addr, page + pte_index(addr), PHYS_PFN(next - addr));
}

static bool runs_pte_table(struct mm_walk *walk, pte_t *pte, unsigned long addr,
			   unsigned long next)
{
	struct page *page;

	for (; addr < next; pte++, addr += PAGE_SIZE) {
		pte_t entry = ptep_get(pte);

		page = pte_present(entry) ? vm_normal_page(walk->vma, addr, entry) : NULL;
		if (page && !add_frames(walk->private, addr, page, 1))
			return false;
	}
	return true;
}

static int runs_pmd_entry(pmd_t *pmd, unsigned long addr, unsigned long next,
			  struct mm_walk *walk)
{
	spinlock_t *ptl = pmd_trans_huge_lock(pmd, walk->vma);
	unsigned int cost = ptl ? COST_HUGE : PTRS_PER_PTE;
	bool finished;
	pte_t *pte;

	if (ptl) {
		finished = runs_huge_pmd(walk, pmdp_get(pmd), addr, next);
		spin_unlock(ptl);
	} else {
		pte = pte_offset_map_lock(walk->mm, pmd, addr, &ptl);
		if (!pte) {
			walk->action = ACTION_AGAIN;
			return 0;
		}
		finished = runs_pte_table(walk, pte, addr, next);
		pte_unmap_unlock(pte, ptl);
	}
	return !finished || advance(walk->private, next, cost) ||
	       mmap_lock_is_contended(walk->mm);
}

static const struct mm_walk_ops runs_walk_ops = {
	.pmd_entry	= runs_pmd_entry,
	.pte_hole	= runs_hole,
	.walk_lock	= PGWALK_RDLOCK,
};

static void runs_chunk(struct walker *walker)
{
	struct vm_area_struct *vma;
	unsigned long start, end;

	while (walker->next < walker->end) {
		vma = find_vma_intersection(walker->mm, walker->next, walker->end);
		if (!vma) {
			walker->next = walker->end;
			return;
		}

		start = max(walker->next, vma->vm_start);
		end = min(walker->end, vma->vm_end);
		if (mmshim_vma_suitable(vma) &&
		    walk_page_range_vma(vma, start, end, &runs_walk_ops, walker))
			return;
		if (advance(walker, end, COST_VMA))
			return;
	}
}

static int runs_range(struct walker *walker, struct mmshim_scan *arg,
		      const struct mmshim_array *array)
{
	unsigned int i;

	while (walker->next < walker->end && !walker->full && walker->spent < CALL_BUDGET) {
		walker->nr = 0;
		walker->budget = walker->spent + CHUNK_BUDGET;

		if (mmshim_mm_is_dying(walker->mm))
			return -ESRCH;
		if (fatal_signal_pending(current) || mmap_read_lock_killable(walker->mm))
			return -EINTR;
		runs_chunk(walker);
		mmap_read_unlock(walker->mm);

		for (i = 0; i < walker->nr; i++)
			if (mmshim_array_put(array, arg->nr_done++, &walker->closed[i]))
				return -EFAULT;
		cond_resched();
	}
	return 0;
}

int mmshim_runs(struct mmshim_scan *arg)
{
	struct walker *walker __free(kfree) = NULL;
	struct mmshim_array array;
	int err;

	if (arg->flags || !PAGE_ALIGNED(arg->start | arg->end) || arg->start > arg->end ||
	    arg->start >= TASK_SIZE_MAX || arg->end > MMSHIM_MAX_END)
		return -EINVAL;

	err = mmshim_array_init(&array, arg->items, arg->nr_items, arg->item_size,
				sizeof(struct mmshim_run));
	if (err)
		return err;
	arg->nr_done = 0;
	arg->next = arg->start;

	walker = kzalloc(sizeof(*walker), GFP_KERNEL);
	if (!walker)
		return -ENOMEM;
	walker->next = arg->start;
	walker->end = min_t(u64, arg->end, TASK_SIZE_MAX);
	walker->nr_left = arg->nr_items;

	walker->mm = mmshim_get_mm(arg->pidfd);
	if (IS_ERR(walker->mm))
		return PTR_ERR(walker->mm);
	err = runs_range(walker, arg, &array);
	mmshim_put_mm(walker->mm);

	arg->next = walker->next < walker->end ? walker->next : arg->end;
	if (err != -EFAULT && walker->open.pages &&
	    mmshim_array_put(&array, arg->nr_done++, &walker->open))
		return -EFAULT;
	return err;
}
