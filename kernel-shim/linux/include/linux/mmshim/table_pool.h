/* SPDX-License-Identifier: GPL-2.0 */
/*
 * Hooks by which page tables come from the pool, and go back to it.
 */
#ifndef _LINUX_MMSHIM_TABLE_POOL_H
#define _LINUX_MMSHIM_TABLE_POOL_H

#ifdef CONFIG_MMSHIM_TABLE_POOL

#include <linux/jump_label.h>
#include <linux/mmshim/core.h>
#include <uapi/linux/mmshim.h>

DECLARE_STATIC_KEY_FALSE(mmshim_pools_tables);
struct page *__mmshim_pooled_table(unsigned int level);
bool __mmshim_recapture_table(struct page *page);
void mmshim_vacate_table_pool(unsigned long start_pfn, unsigned long end_pfn);

/* A new page table from the pool, or NULL. */
static inline struct page *mmshim_pooled_table(struct mm_struct *mm, unsigned int level)
{
	return test_bit(MMF_SHIM_POOL_TABLES, &mm->flags) ? __mmshim_pooled_table(level) : NULL;
}

static inline void *mmshim_pooled_directory(struct mm_struct *mm, unsigned int level)
{
	struct page *page = mmshim_pooled_table(mm, level);

	return page ? page_address(page) : NULL;
}

/* Has the pool of page tables taken this page back? */
static inline bool mmshim_recapture_table(struct page *page, unsigned int order)
{
	return static_branch_unlikely(&mmshim_pools_tables) && !order &&
	       __mmshim_recapture_table(page);
}

#else

#define mmshim_pooled_table(mm, level)	NULL
#define mmshim_pooled_directory(mm, level)	NULL
#define mmshim_recapture_table(page, order)	false
#define mmshim_vacate_table_pool(start_pfn, end_pfn)	do { } while (0)

#endif /* CONFIG_MMSHIM_TABLE_POOL */

#endif /* _LINUX_MMSHIM_TABLE_POOL_H */
