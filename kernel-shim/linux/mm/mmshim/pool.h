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

#include "mmshim.h"

#define BLOCK_FRAMES	HPAGE_PMD_NR
#define GIGABYTE_FRAMES	BIT(PUD_ORDER)
#define GIGABYTE_BLOCKS	PTRS_PER_PMD

struct mmshim_block_counts {
	unsigned int held;
	unsigned int zeroed;
};

static inline unsigned int mmshim_block_index(unsigned long frame)
{
	return frame % GIGABYTE_FRAMES / BLOCK_FRAMES;
}

/* Is this one or more whole blocks of one gigabyte? */
static inline bool mmshim_range_valid(u64 start, u64 end)
{
	return IS_ALIGNED(start | end, BLOCK_FRAMES) && start < end &&
	       start / GIGABYTE_FRAMES == (end - 1) / GIGABYTE_FRAMES &&
	       start / GIGABYTE_FRAMES < mmshim_nr_gigabytes();
}

static inline bool mmshim_blocks_valid(const struct mmshim_blocks *arg)
{
	return !arg->flags && arg->max_blocks <= GIGABYTE_BLOCKS &&
	       mmshim_range_valid(arg->start, arg->end);
}

struct mmshim_pool *mmshim_pool_create(void);
void mmshim_pool_get(struct mmshim_pool *pool);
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

static inline void mmshim_end_loan(struct mmshim_pool *pool,
				   const struct mmshim_loan *loan)
{
	if (loan->used)
		mmshim_pool_spend(pool, loan->block);
	else if (loan->block)
		mmshim_pool_return(pool, loan->block, loan->zeroed);
}

static inline struct folio *mmshim_nth_block(struct folio *first, unsigned int n)
{
	return pfn_folio(folio_pfn(first) + n * BLOCK_FRAMES);
}

/* Over the pools of all open files */
void mmshim_pools_held(unsigned long number, unsigned long *blocks);
unsigned long mmshim_pools_count(int nid);
bool mmshim_pools_evict(struct zone *zone);
void mmshim_pools_evict_at(unsigned long frame);

#endif /* _MM_MMSHIM_POOL_H */
