/* SPDX-License-Identifier: GPL-2.0 */
/*
 * The reserve of one open file: uncharged folios of PMD order, called blocks.
 * A fixed block is held for its place in physical memory, and a loose one
 * for its node alone.
 *
 * A block is worked on while it is lent. It still counts as held then, but
 * nobody else can take it. Each loan ends in one return, spend or discard.
 * The pool keeps its reference throughout, so a mapping needs its own.
 */
#ifndef _MM_MMSHIM_POOL_H
#define _MM_MMSHIM_POOL_H

#include <linux/mmshim/reserve.h>

#include "../core/mmshim.h"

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

/* An anonymous huge fault, and where its memory may come from. */
struct mmshim_fault {
	struct vm_fault *vmf;
	struct mmshim_pool *pool;
	int nid;
	enum zone_type highest;
};

struct mmshim_block_counts {
	unsigned int held;
	unsigned int zeroed;
};

static inline unsigned int mmshim_block_index(unsigned long frame)
{
	return frame % GIGABYTE_FRAMES / BLOCK_FRAMES;
}

/* pool.c */
struct mmshim_pool *mmshim_pool_create(void);
void mmshim_pool_put(struct mmshim_pool *pool);

bool mmshim_pool_add(struct mmshim_pool *pool, struct folio *block, bool loose);
bool mmshim_pool_fix(struct mmshim_pool *pool, unsigned long frame);
bool mmshim_pool_holds(struct mmshim_pool *pool, unsigned long frame);
struct mmshim_block_counts mmshim_pool_fixed(struct mmshim_pool *pool,
					     unsigned long start, unsigned long end);
struct mmshim_block_counts mmshim_pool_loose(struct mmshim_pool *pool, int nid);

struct folio *mmshim_pool_lend_fixed(struct mmshim_pool *pool,
				     unsigned long frame, bool *zeroed);
struct folio *mmshim_pool_lend_loose(struct mmshim_pool *pool, int nid,
				     enum zone_type highest, bool zeroed);
struct folio *mmshim_pool_lend_gigabyte(struct mmshim_pool *pool, int nid,
					enum zone_type highest);
void mmshim_pool_return(struct mmshim_pool *pool, struct folio *block,
			bool zeroed);
void mmshim_pool_spend(struct mmshim_pool *pool, struct folio *block);
void mmshim_pool_discard(struct mmshim_pool *pool, struct folio *block);

static inline struct folio *mmshim_nth_block(struct folio *first, unsigned int n)
{
	return pfn_folio(folio_pfn(first) + n * BLOCK_FRAMES);
}

/* Over the pools of all open files */
void mmshim_pools_held(unsigned long number, unsigned long *blocks);
unsigned long mmshim_pools_count(int nid);
bool mmshim_pools_evict(struct zone *zone);
void mmshim_pools_evict_at(unsigned long frame);

/* install.c */
pmd_t *mmshim_alloc_pmd(struct mm_struct *mm, unsigned long addr);
bool mmshim_pmds_empty(pmd_t *pmd, unsigned int nr);
bool mmshim_cgroup_has_room(struct mm_struct *mm, unsigned long pages);
void mmshim_map_block(struct vm_area_struct *vma, unsigned long addr, pmd_t *pmd,
		      struct folio *block, pgtable_t table);
enum mmshim_status mmshim_install(struct vm_area_struct *vma, unsigned long addr,
				  pmd_t *pmd, const struct mmshim_install *install);

/* pressure.c */
bool mmshim_node_short(pg_data_t *pgdat, enum zone_type highest, unsigned long taken);

/* reserve.c */
void mmshim_zero_block(struct folio *block);

/* fault.c */
bool mmshim_end_fault(struct mmshim_fault *fault, const struct mmshim_install *install,
		      enum mmshim_status status);

/* With CONFIG_MMSHIM_GIGANTIC */
bool mmshim_fault_gigabyte(struct mmshim_fault *fault);

#endif /* _MM_MMSHIM_POOL_H */
