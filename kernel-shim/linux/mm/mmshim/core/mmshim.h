/* SPDX-License-Identifier: GPL-2.0 */
#ifndef _MM_MMSHIM_MMSHIM_H
#define _MM_MMSHIM_MMSHIM_H

#include <linux/list.h>
#include <linux/memblock.h>
#include <linux/mm.h>
#include <linux/mmshim/core.h>
#include <linux/mutex.h>
#include <uapi/linux/mmshim.h>

#define MMSHIM_MAX_ITEMS	1024
/* The highest end of a range, so that a caller need not know the number of paging levels. */
#define MMSHIM_MAX_END		BIT_ULL(56)

/* The largest argument of any ioctl, in bytes. */
#define MMSHIM_MAX_ARG		128
/* An ioctl's result: it has succeeded, and its argument need not be writable. */
#define MMSHIM_NO_OUTPUT	1

#define BLOCK_FRAMES		HPAGE_PMD_NR
#define GIGABYTE_FRAMES		BIT(PUD_ORDER)
#define GIGABYTE_BLOCKS		PTRS_PER_PMD

/* One open file of the device. */
struct mmshim_client {
	struct mutex lock;		/* protects @governed */
	struct list_head governed;
	struct mmshim_pool *pool;	/* with CONFIG_MMSHIM_RESERVE */
	u32 id;				/* never 0 */
};

struct mmshim_ioctl {
	unsigned int cmd;
	size_t size;
	int (*call)(struct mmshim_client *client, void *arg);
};

#define MMSHIM_IOCTL(name, type, call) \
	{ MMSHIM_IOC_##name, sizeof(type) + BUILD_BUG_ON_ZERO(sizeof(type) > MMSHIM_MAX_ARG), call }

/* What one Kconfig option adds to the device. */
struct mmshim_layer {
	struct list_head link;
	u64 capabilities;
	const struct mmshim_ioctl *ioctls;	/* up to an empty one */
	int (*open)(struct mmshim_client *client);
	void (*release)(struct mmshim_client *client);	/* also after a failed open */
};

/* An array in user space, whose items may be larger than ours. */
struct mmshim_array {
	void __user *base;
	size_t stride;
	size_t kernel_size;		/* of an item */
};

/**
 * struct mmshim_region_info - the result of scanning the page table of a region
 * @flags: MMSHIM_SCAN_ACCESSED and MMSHIM_SCAN_CLEAR, as wanted
 * @node_pages: room for nr_node_ids counters, or NULL if no node is wanted
 * @region: what user space is told
 * @zero_mapped: entries that map the shared zero page
 * @poisoned: whether some page was lost to a memory or swap error
 * @stale_tlb: whether a TLB may hide accesses from the next scan
 */
struct mmshim_region_info {
	unsigned int flags;
	u16 *node_pages;

	struct mmshim_region region;
	unsigned int zero_mapped;
	bool poisoned;
	bool stale_tlb;
};

/* A batch that is under way. */
struct mmshim_job {
	const struct mmshim_batch_ops *ops;
	struct mmshim_client *client;
	struct task_struct *task;
	struct mm_struct *mm;
	u32 flags;
	bool drained;			/* every CPU's LRU batches */
	bool timed_out;			/* for a lock */
	unsigned int spent;		/* for @ops to count its work */
	int err;			/* ends it, once the items just run are reported */
	u16 node_pages[];
};

/**
 * struct mmshim_batch_ops - what a batch does to its items
 * @flags: the batch flags that it accepts
 * @item_size: of the kernel's structure
 * @valid: checks an item, before any is run
 * @run: works on the first of @nr items, or on several. Returns how many it has
 *	finished, 0 to end the call early, or an error
 * @max_limit: for mmshim_item_valid(): the most for max_holes and max_shared
 * @gigabytes: an item names a gigabyte, which is not scanned, and not a region
 * @may_be_empty: a region needs no page
 * @act: for mmshim_run_item(), with mmap_lock read-locked, which it releases.
 *	The item lies in a suitable VMA that has no userfaultfd.
 */
struct mmshim_batch_ops {
	u32 flags;
	size_t item_size;
	bool (*valid)(const struct mmshim_batch_ops *ops, const void *item);
	int (*run)(struct mmshim_job *job, void *items, u32 nr);

	u16 max_limit;
	bool gigabytes;
	bool may_be_empty;
	enum mmshim_status (*act)(struct mmshim_job *job, struct vm_area_struct *vma,
				  const struct mmshim_region_info *info, struct mmshim_item *item);
};

/* A walk's work is measured, roughly, in page table entries read. */
#define MMSHIM_COST_TABLE	PTRS_PER_PTE
#define MMSHIM_CHUNK_ITEMS	16

/**
 * struct mmshim_walk - a report on an address range, made in chunks
 * @mm: the address space
 * @next: the first address that is not done
 * @end: the range's end
 * @spent: the work so far
 * @budget: the chunk ends when @spent reaches this
 * @items: room for MMSHIM_CHUNK_ITEMS
 * @nr: the items in the chunk
 * @room: the most that it may have
 * @step: moves @next on, with mmap_lock read-locked
 * @copy_extra: if set, copies out what goes with the chunk, whose first item is @index
 */
struct mmshim_walk {
	struct mm_struct *mm;
	unsigned long next, end;
	unsigned int spent, budget;
	void *items;
	unsigned int nr, room;
	void (*step)(struct mmshim_walk *walk);
	int (*copy_extra)(struct mmshim_walk *walk, u32 index);
};

static inline bool mmshim_chunk_done(struct mmshim_walk *walk)
{
	return walk->next >= walk->end || walk->nr == walk->room ||
	       walk->spent >= walk->budget || mmap_lock_is_contended(walk->mm);
}

/* A block borrowed from the reserve, or none. */
struct mmshim_loan {
	struct folio *block;
	int nid;			/* without a block, where to allocate */
	bool zeroed;
	bool used;			/* @block is now mapped by a process */
};

static inline unsigned long mmshim_nr_gigabytes(void)
{
	return DIV_ROUND_UP(READ_ONCE(max_pfn), GIGABYTE_FRAMES);
}

/* device.c */
void mmshim_register(struct mmshim_layer *layer);
bool mmshim_has(u64 capability);
struct task_struct *mmshim_get_task(int pidfd);
struct mm_struct *mmshim_get_task_mm(struct task_struct *task);
struct mm_struct *mmshim_get_mm(int pidfd);
void mmshim_put_mm(struct mm_struct *mm);
int mmshim_should_stop(struct mm_struct *mm);
int mmshim_array_init(struct mmshim_array *array, u64 base, u32 nr_items,
		      u32 item_size, size_t kernel_size);
int mmshim_array_get(const struct mmshim_array *array, u32 index, void *item);
int mmshim_array_put(const struct mmshim_array *array, u32 index, const void *item);

/* region.c */
bool mmshim_vma_suitable(struct vm_area_struct *vma);
void mmshim_region_info(struct mmshim_region_info *info, struct vm_area_struct *vma,
			unsigned long addr, pmd_t *pmd);

static inline bool mmshim_region_empty(const struct mmshim_region *region)
{
	return !region->present && !region->swapped;
}

/* batch.c */
enum mmshim_status mmshim_check_vma(struct vm_area_struct *vma, unsigned long end);
bool mmshim_item_valid(const struct mmshim_batch_ops *ops, const void *item);
int mmshim_run_item(struct mmshim_job *job, void *item, u32 nr);
int mmshim_run_batch(struct mmshim_client *client, struct mmshim_batch *batch,
		     const struct mmshim_batch_ops *ops);

/* walk.c and scan.c */
int mmshim_walk(struct mmshim_walk *walk, const struct mmshim_array *array,
		u32 nr_items, u32 *nr_done);
int mmshim_scan(struct mmshim_client *client, void *data);
bool mmshim_page_is_zero(struct page *page);

/* node.c */
bool mmshim_node_allowed(struct task_struct *task, struct vm_area_struct *vma,
			 unsigned long addr, int nid);
int mmshim_node_for(struct task_struct *task, struct vm_area_struct *vma,
		    unsigned long addr, int source);

/* promote.c and demote.c */
int mmshim_promote(struct mmshim_client *client, void *data);
enum mmshim_status mmshim_may_collapse(struct vm_area_struct *vma,
				       const struct mmshim_region_info *info,
				       const struct mmshim_item *item);
enum mmshim_status mmshim_collapse(struct vm_area_struct *vma,
				   struct mmshim_item *item, u32 flags,
				   struct mmshim_loan *loan, bool may_be_empty);
int mmshim_demote(struct mmshim_client *client, void *data);

/* govern.c */
int mmshim_govern_open(struct mmshim_client *client);
int mmshim_govern(struct mmshim_client *client, void *data);
void mmshim_govern_release(struct mmshim_client *client);
struct mmshim_pool *mmshim_governing_pool(struct mm_struct *mm);

/* What optional layers offer to those that do not depend on them */
void mmshim_pool_get(struct mmshim_pool *pool);
void mmshim_borrow_loose(struct mmshim_pool *pool, struct mmshim_loan *loan, bool zeroed);
void mmshim_end_loan(struct mmshim_pool *pool, const struct mmshim_loan *loan);
bool mmshim_leaf_covers(pmd_t *pmdp);
bool mmshim_leaf_young(pmd_t *pmdp);
bool mmshim_leaf_clear_young(pmd_t *pmdp);
void mmshim_leaf_relink(pud_t *pudp, pud_t tagged, pmd_t *table);
bool mmshim_table_pooled(struct page *page);

#endif /* _MM_MMSHIM_MMSHIM_H */
