/* SPDX-License-Identifier: GPL-2.0 */
#ifndef _MM_MMSHIM_MMSHIM_H
#define _MM_MMSHIM_MMSHIM_H

#include <linux/list.h>
#include <linux/mm.h>
#include <linux/mutex.h>
#include <uapi/linux/mmshim.h>

#define MMSHIM_MAX_ITEMS	1024
/* The highest end of a range, so that a caller need not know the number of paging levels. */
#define MMSHIM_MAX_END		BIT_ULL(56)

struct mmshim_destinations;
struct mmshim_pool;
struct mmshim_deferred;

/* One open file of the device. */
struct mmshim_client {
	struct mutex lock;		/* protects @governed */
	struct list_head governed;
	struct mmshim_pool *pool;
	u32 id;				/* never 0 */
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

/**
 * struct mmshim_action - what a batch does to each of its regions
 * @flags: the batch flags that the action accepts
 * @max_limit: the most that an item's max_holes and max_shared may be
 * @span: PUD_SIZE if an item names a gigabyte, which is then not scanned;
 *	0 for a region
 * @placements: whether the items are placements, whose regions may be empty
 * @pool: the caller's reserve, if @act uses it
 * @deferred: the huge pages that MMSHIM_PLACE_TRADE moves at the end of the batch
 * @act: called with mmap_lock read-locked, which it releases. The span lies in
 *	a suitable VMA that has no userfaultfd, and a region is not empty.
 */
struct mmshim_action {
	u32 flags;
	u16 max_limit;
	unsigned long span;
	bool placements;
	struct mmshim_pool *pool;
	struct mmshim_deferred *deferred;
	enum mmshim_status (*act)(struct vm_area_struct *vma,
				  const struct mmshim_region_info *info,
				  struct mmshim_item *item, u32 flags);
};

/* The context of the item that is passed to an action. */
struct mmshim_job {
	struct mmshim_placement placement;
	struct mmshim_pool *pool;
	struct mmshim_deferred *deferred;
	struct task_struct *task;
};

static inline struct mmshim_job *mmshim_job_of(struct mmshim_item *item)
{
	return container_of(item, struct mmshim_job, placement.item);
}

/* A block borrowed from the reserve, or none. */
struct mmshim_loan {
	struct folio *block;
	int nid;			/* without a block, where to allocate */
	bool zeroed;
	bool used;			/* @block is now mapped by a process */
};

/**
 * struct mmshim_install - neighbouring blocks to map, all lent and zeroed
 * @first: the first of them
 * @nr_blocks: their number
 * @gfp: for the cgroup's charge
 * @below_high: fail rather than exceed memory.high
 */
struct mmshim_install {
	struct folio *first;
	unsigned int nr_blocks;
	gfp_t gfp;
	bool below_high;
};

/* The frames of one block. Those in no count are absent or offline. */
struct mmshim_census {
	unsigned int free;
	unsigned int movable;
	unsigned int unmovable;
	unsigned int clean;		/* of the movable */
	bool huge;			/* the block is one movable folio */
	int node;
};

/* device.c */
struct task_struct *mmshim_get_task(int pidfd);
struct mm_struct *mmshim_get_task_mm(struct task_struct *task);
struct mm_struct *mmshim_get_mm(int pidfd);
void mmshim_put_mm(struct mm_struct *mm);
bool mmshim_mm_is_dying(struct mm_struct *mm);
int mmshim_array_init(struct mmshim_array *array, u64 base, u32 nr_items,
		      u32 item_size, size_t kernel_size);
int mmshim_array_get(const struct mmshim_array *array, u32 index, void *item);
int mmshim_array_put(const struct mmshim_array *array, u32 index,
		     const void *item);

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
int mmshim_run_batch(struct mmshim_batch *batch,
		     const struct mmshim_action *action);

/* buddy.c */
struct folio *mmshim_alloc_at(struct page *page, unsigned int order, bool isolated);
bool mmshim_borrow_free_block(struct page *page);
void mmshim_return_free_block(struct page *page);

/* install.c */
pmd_t *mmshim_alloc_pmd(struct mm_struct *mm, unsigned long addr);
bool mmshim_pmds_empty(pmd_t *pmd, unsigned int nr);
bool mmshim_cgroup_has_room(struct mm_struct *mm, unsigned long pages);
void mmshim_map_block(struct vm_area_struct *vma, unsigned long addr, pmd_t *pmd,
		      struct folio *block, pgtable_t table);
enum mmshim_status mmshim_install(struct vm_area_struct *vma, unsigned long addr,
				  pmd_t *pmd, const struct mmshim_install *install);

/* node.c */
bool mmshim_node_allowed(struct task_struct *task, struct vm_area_struct *vma, int nid);
int mmshim_node_for(struct task_struct *task, struct vm_area_struct *vma,
		    unsigned long addr, int source);

/* pressure.c */
bool mmshim_node_short(pg_data_t *pgdat, enum zone_type highest,
		       unsigned long taken);
bool mmshim_node_can_spend_gigabyte(pg_data_t *pgdat);
int mmshim_pressure_init(void);

/* fault.c */
void mmshim_fault_init(void);

/* The ioctls, one per file, each followed by the helpers that its file exports */
int mmshim_scan(struct mmshim_scan *arg);
bool mmshim_page_is_zero(struct page *page);

int mmshim_promote(struct mmshim_pool *pool, struct mmshim_batch *arg);
enum mmshim_status mmshim_may_collapse(struct vm_area_struct *vma,
				       const struct mmshim_region_info *info,
				       const struct mmshim_item *item);
enum mmshim_status mmshim_collapse(struct vm_area_struct *vma,
				   struct mmshim_item *item, u32 flags,
				   struct mmshim_loan *loan, bool may_be_empty);

int mmshim_demote(struct mmshim_batch *arg);

int mmshim_frames(struct mmshim_frames *arg);
unsigned long mmshim_nr_gigabytes(void);
bool mmshim_frame_unmovable(struct page *page);
void mmshim_count_block(struct mmshim_census *census, unsigned long frame);

int mmshim_govern_open(struct mmshim_client *client);
int mmshim_govern(struct mmshim_client *client, struct mmshim_govern *arg);
void mmshim_govern_release(struct mmshim_client *client);
struct mmshim_pool *mmshim_governing_pool(struct mm_struct *mm);

int mmshim_evacuate(struct mmshim_pool *pool, struct mmshim_evacuate *arg);
bool mmshim_block_can_be_had(unsigned long frame, const struct mmshim_census *census);
enum mmshim_status mmshim_migrate_away(struct mmshim_destinations *to,
				       struct list_head *folios);
enum mmshim_status mmshim_take_block(struct mmshim_destinations *to, unsigned long frame,
				     bool may_move, u32 *dropped, struct folio **taken);
enum mmshim_status mmshim_why_unmoved(struct list_head *folios);

int mmshim_zero(struct mmshim_pool *pool, struct mmshim_blocks *arg);
void mmshim_zero_block(struct folio *block);

int mmshim_release(struct mmshim_pool *pool, struct mmshim_blocks *arg);
int mmshim_reserve(struct mmshim_pool *pool, struct mmshim_reserve *arg);

int mmshim_place(struct mmshim_pool *pool, struct mmshim_batch *arg);
enum mmshim_status mmshim_migrate_into(struct folio *source, struct mmshim_loan *loan);
enum mmshim_status mmshim_place_loan(struct vm_area_struct *vma,
				     const struct mmshim_region_info *info,
				     struct mmshim_item *item,
				     struct mmshim_loan *loan, u32 flags);
enum mmshim_status mmshim_place_claiming(struct vm_area_struct *vma,
					 const struct mmshim_region_info *info,
					 struct mmshim_item *item, u32 flags);

int mmshim_move(struct mmshim_pool *pool, struct mmshim_batch *arg);
int mmshim_runs(struct mmshim_scan *arg);

int mmshim_scrub(struct mmshim_scrub *arg);
bool mmshim_scrub_supported(void);

int mmshim_guest(struct mmshim_guest *arg);

#endif /* _MM_MMSHIM_MMSHIM_H */
