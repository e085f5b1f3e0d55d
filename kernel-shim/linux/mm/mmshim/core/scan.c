// SPDX-License-Identifier: GPL-2.0
/*
 * MMSHIM_IOC_SCAN: describe the populated regions of an address range.
 */
#include <linux/highmem.h>
#include <linux/pagewalk.h>
#include <linux/slab.h>
#include <linux/uaccess.h>

#include <asm/tlbflush.h>

#include "mmshim.h"

#define SCAN_FLAGS	(MMSHIM_SCAN_ACCESSED | MMSHIM_SCAN_CLEAR | MMSHIM_SCAN_ZEROES)

#define COST_HOLE	1
#define COST_ZERO_PAGE	8
#define COST_VMA	32

struct scan {
	struct mmshim_walk walk;
	struct mmshim_region_info info;
	unsigned long flush_start, flush_end;
	struct mmshim_region regions[MMSHIM_CHUNK_ITEMS];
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
	scan->walk.next = next;
	scan->walk.spent += cost;
	return mmshim_chunk_done(&scan->walk);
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
	unsigned int cost = MMSHIM_COST_TABLE;

	mmshim_region_info(info, walk->vma, addr, pmd);
	if (info->stale_tlb) {
		scan->flush_start = min(scan->flush_start, addr);
		scan->flush_end = next;
	}

	if ((info->flags & MMSHIM_SCAN_ZEROES) && region->present) {
		unsigned int zero = count_zeroes(walk->vma, addr);

		/* Pages may have been faulted in since the region was scanned. */
		region->zero = min_t(unsigned int, zero, region->present);
		cost += MMSHIM_COST_TABLE + zero * COST_ZERO_PAGE;
	}

	if (!mmshim_region_empty(region))
		scan->regions[scan->walk.nr++] = *region;

	return advance(scan, next, cost);
}

static const struct mm_walk_ops scan_ops = {
	.pmd_entry	= scan_pmd,
	.pte_hole	= scan_hole,
	.walk_lock	= PGWALK_RDLOCK,
};

/* Scans the next VMA, or as much of it as the chunk takes. */
static void scan_step(struct mmshim_walk *walk)
{
	struct vm_area_struct *vma = find_vma_intersection(walk->mm, walk->next, walk->end);
	struct scan *scan = container_of(walk, struct scan, walk);
	unsigned long start, end;

	if (!vma) {
		walk->next = walk->end;
		return;
	}

	start = max(walk->next, ALIGN(vma->vm_start, PMD_SIZE));
	end = min(walk->end, ALIGN_DOWN(vma->vm_end, PMD_SIZE));
	if (start < end && mmshim_vma_suitable(vma) &&
	    walk_page_range_vma(vma, start, end, &scan_ops, scan))
		return;

	/* A region that this VMA ends inside is in no single mapping. */
	advance(scan, ALIGN(vma->vm_end, PMD_SIZE), COST_VMA);
}

int mmshim_scan(struct mmshim_client *client, void *data)
{
	struct mmshim_scan *arg = data;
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
	scan->walk.items = scan->regions;
	scan->walk.step = scan_step;
	scan->walk.next = arg->start;
	scan->walk.end = min_t(u64, arg->end, ALIGN_DOWN(TASK_SIZE_MAX, PMD_SIZE));
	scan->flush_start = ULONG_MAX;

	scan->walk.mm = mmshim_get_mm(arg->pidfd);
	if (IS_ERR(scan->walk.mm))
		return PTR_ERR(scan->walk.mm);

	err = mmshim_walk(&scan->walk, &array, arg->nr_items, &arg->nr_done);
	arg->next = scan->walk.next < scan->walk.end ? scan->walk.next : arg->end;

	/*
	 * The CPU sets an accessed bit only when it loads the entry, so without
	 * a flush the hottest pages would look the coldest.
	 */
	if (scan->flush_end)
		flush_tlb_mm_range(scan->walk.mm, scan->flush_start, scan->flush_end,
				   PAGE_SHIFT, false);

	mmshim_put_mm(scan->walk.mm);
	return err;
}
