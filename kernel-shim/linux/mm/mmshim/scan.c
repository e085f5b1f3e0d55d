// SPDX-License-Identifier: GPL-2.0
/*
 * MMSHIM_IOC_SCAN: describe the populated regions of an address range.
 *
 * A call works in chunks. Each holds mmap_lock briefly, and its regions are
 * copied out once the lock is dropped, as the caller may be scanning itself.
 */
#include <linux/highmem.h>
#include <linux/pagewalk.h>
#include <linux/sched/signal.h>
#include <linux/slab.h>
#include <linux/uaccess.h>

#include <asm/tlbflush.h>

#include "mmshim.h"

#define SCAN_FLAGS	(MMSHIM_SCAN_ACCESSED | MMSHIM_SCAN_CLEAR | MMSHIM_SCAN_ZEROES)

/* Work is measured, roughly, in page table entries read. */
#define COST_HOLE	1
#define COST_ZERO_PAGE	8
#define COST_VMA	32
#define COST_REGION	PTRS_PER_PTE

#define CHUNK_REGIONS	16
#define CHUNK_BUDGET	(CHUNK_REGIONS * COST_REGION)
#define CALL_BUDGET	(2 * MMSHIM_MAX_ITEMS * COST_REGION)

struct scan {
	struct mm_struct *mm;
	struct mmshim_region_info info;
	unsigned long next, end;
	unsigned long flush_start, flush_end;
	unsigned int spent;

	/* The current chunk */
	unsigned int budget;		/* the chunk ends when @spent reaches this */
	unsigned int nr, room;
	struct mmshim_region regions[CHUNK_REGIONS];

	u16 node_pages[];
};

/*
 * We read memory that its owner may never touch again. A plain load of a
 * latent memory error would panic the kernel, so use copy_mc_to_kernel().
 */
bool mmshim_page_is_zero(struct page *page)
{
	bool zero = true;
	size_t offset;
	u8 piece[256];
	void *data;

	if (PageHWPoison(page) || is_zone_device_page(page))
		return false;

	data = kmap_local_page(page);
	for (offset = 0; zero && offset < PAGE_SIZE; offset += sizeof(piece))
		zero = !copy_mc_to_kernel(piece, data + offset, sizeof(piece)) &&
		       !memchr_inv(piece, 0, sizeof(piece));
	kunmap_local(data);
	return zero;
}

/*
 * Hold the page table lock for one page at a time. A reference instead would
 * look like a pin, and fail someone's split, migration or reuse after fork.
 */
static unsigned int count_zeroes(struct vm_area_struct *vma, unsigned long addr)
{
	unsigned int i, nr = 0;
	struct folio_walk fw;

	for (i = 0; i < HPAGE_PMD_NR; i++, addr += PAGE_SIZE) {
		if (!folio_walk_start(&fw, vma, addr, 0))
			continue;
		nr += mmshim_page_is_zero(fw.page);
		folio_walk_end(&fw, vma);
	}
	return nr;
}

/* Everything below @next is done. Returns whether the chunk is, too. */
static bool advance(struct scan *scan, unsigned long next, unsigned int cost)
{
	scan->next = next;
	scan->spent += cost;
	return scan->nr == scan->room || scan->spent >= scan->budget;
}

static int scan_hole(unsigned long addr, unsigned long next, int depth,
		     struct mm_walk *walk)
{
	return advance(walk->private, next, COST_HOLE);
}

static int scan_pmd(pmd_t *pmd, unsigned long addr, unsigned long next,
		    struct mm_walk *walk)
{
	struct scan *scan = walk->private;
	struct mmshim_region_info *info = &scan->info;
	struct mmshim_region *region = &info->region;
	unsigned int cost = COST_REGION;

	mmshim_region_info(info, walk->vma, addr, pmd);
	if (info->stale_tlb) {
		scan->flush_start = min(scan->flush_start, addr);
		scan->flush_end = next;
	}

	if ((info->flags & MMSHIM_SCAN_ZEROES) && region->present) {
		unsigned int zero = count_zeroes(walk->vma, addr);

		/* Pages may have been faulted in since the region was scanned. */
		region->zero = min_t(unsigned int, zero, region->present);
		cost += COST_REGION + zero * COST_ZERO_PAGE;
	}

	if (!mmshim_region_empty(region))
		scan->regions[scan->nr++] = *region;

	return advance(scan, next, cost) || mmap_lock_is_contended(walk->mm);
}

static const struct mm_walk_ops scan_ops = {
	.pmd_entry	= scan_pmd,
	.pte_hole	= scan_hole,
	.walk_lock	= PGWALK_RDLOCK,
};

static void scan_chunk(struct scan *scan)
{
	struct vm_area_struct *vma;
	unsigned long start, end;

	while (scan->next < scan->end) {
		vma = find_vma_intersection(scan->mm, scan->next, scan->end);
		if (!vma) {
			scan->next = scan->end;
			return;
		}

		start = max(scan->next, ALIGN(vma->vm_start, PMD_SIZE));
		end = min(scan->end, ALIGN_DOWN(vma->vm_end, PMD_SIZE));
		if (start < end && mmshim_vma_suitable(vma) &&
		    walk_page_range_vma(vma, start, end, &scan_ops, scan))
			return;

		/* A region that this VMA ends inside is in no single mapping. */
		if (advance(scan, ALIGN(vma->vm_end, PMD_SIZE), COST_VMA))
			return;
	}
}

static int scan_range(struct scan *scan, struct mmshim_scan *arg,
		      const struct mmshim_array *array)
{
	unsigned int i;

	while (scan->next < scan->end && arg->nr_done < arg->nr_items &&
	       scan->spent < CALL_BUDGET) {
		scan->nr = 0;
		scan->room = min_t(u32, arg->nr_items - arg->nr_done, CHUNK_REGIONS);
		scan->budget = scan->spent + CHUNK_BUDGET;

		if (mmshim_mm_is_dying(scan->mm))
			return -ESRCH;
		if (fatal_signal_pending(current) ||
		    mmap_read_lock_killable(scan->mm))
			return -EINTR;
		scan_chunk(scan);
		mmap_read_unlock(scan->mm);

		for (i = 0; i < scan->nr; i++)
			if (mmshim_array_put(array, arg->nr_done++, &scan->regions[i]))
				return -EFAULT;
		cond_resched();
	}
	return 0;
}

int mmshim_scan(struct mmshim_scan *arg)
{
	struct scan *scan __free(kfree) = NULL;
	struct mmshim_array array;
	int err;

	if ((arg->flags & ~SCAN_FLAGS) ||
	    !IS_ALIGNED(arg->start | arg->end, PMD_SIZE) ||
	    arg->start > arg->end || arg->start >= TASK_SIZE_MAX ||
	    arg->end > MMSHIM_MAX_END)
		return -EINVAL;

	err = mmshim_array_init(&array, arg->items, arg->nr_items,
				arg->item_size, sizeof(struct mmshim_region));
	if (err)
		return err;
	arg->nr_done = 0;
	arg->next = arg->start;

	scan = kzalloc(struct_size(scan, node_pages, nr_node_ids), GFP_KERNEL);
	if (!scan)
		return -ENOMEM;
	scan->info.flags = arg->flags;
	scan->info.node_pages = scan->node_pages;
	scan->next = arg->start;
	scan->end = min_t(u64, arg->end, ALIGN_DOWN(TASK_SIZE_MAX, PMD_SIZE));
	scan->flush_start = ULONG_MAX;

	scan->mm = mmshim_get_mm(arg->pidfd);
	if (IS_ERR(scan->mm))
		return PTR_ERR(scan->mm);

	err = scan_range(scan, arg, &array);
	arg->next = scan->next < scan->end ? scan->next : arg->end;

	/*
	 * The CPU sets an accessed bit only when it loads the entry, so without
	 * a flush the hottest pages would look the coldest.
	 */
	if (scan->flush_end)
		flush_tlb_mm_range(scan->mm, scan->flush_start, scan->flush_end,
				   PAGE_SHIFT, false);

	mmshim_put_mm(scan->mm);
	return err;
}
