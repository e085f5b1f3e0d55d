// SPDX-License-Identifier: GPL-2.0
/*
 * Looking up the two folios of a move: a process's page by its address,
 * and the occupant of a frame.
 */
#include <linux/mm.h>
#include <linux/page-isolation.h>
#include <linux/pagemap.h>
#include <linux/pagewalk.h>
#include <linux/rmap.h>
#include <linux/swap.h>

#include "../../internal.h"
#include "move.h"

/**
 * mmshim_get_page() - find the page at an address
 * @vma: holds @addr, with mmap_lock held
 * @addr: the address
 * @folio: receives its folio, with a reference
 * @frame: receives its frame
 *
 * Return: MMSHIM_DONE with those set, MMSHIM_UNMAPPED for a hole or a swapped
 * page, or MMSHIM_BUSY for one under migration.
 */
enum mmshim_status mmshim_get_page(struct vm_area_struct *vma, unsigned long addr,
				   struct folio **folio, unsigned long *frame)
{
	struct folio_walk fw;

	*folio = folio_walk_start(&fw, vma, addr, FW_MIGRATION);
	if (!*folio)
		return MMSHIM_UNMAPPED;

	if (fw.page) {
		folio_get(*folio);
		*frame = page_to_pfn(fw.page);
	}
	folio_walk_end(&fw, vma);
	return fw.page ? MMSHIM_DONE : MMSHIM_BUSY;
}

/* The same in the page cache of @vma's file, whether or not the page is mapped. */
enum mmshim_status mmshim_get_cached_page(struct vm_area_struct *vma, unsigned long addr,
					  struct folio **folio, unsigned long *frame)
{
	pgoff_t index = linear_page_index(vma, addr);

	/* The reference keeps the folio from being split. */
	*folio = filemap_get_folio(vma->vm_file->f_mapping, index);
	if (IS_ERR(*folio))
		return MMSHIM_UNMAPPED;

	*frame = page_to_pfn(folio_file_page(*folio, index));
	return MMSHIM_DONE;
}

/*
 * Returns MMSHIM_DONE with a reference on the movable folio at @frame, or with
 * NULL if the frame looks free. It may then still be on a per-CPU list.
 */
enum mmshim_status mmshim_get_occupant(unsigned long frame, struct folio **folio)
{
	struct page *page = pfn_to_online_page(frame);
	enum mmshim_status status = MMSHIM_DONE;
	struct folio *found;
	int type;

	*folio = NULL;
	if (!page || mmshim_frame_unmovable(page))
		return MMSHIM_UNMOVABLE;

	/* MIGRATE_CMA, MIGRATE_HIGHATOMIC and MIGRATE_ISOLATE pages are reserved for others. */
	type = get_pageblock_migratetype(page);
	if (!migratetype_is_mergeable(type))
		return is_migrate_isolate(type) ? MMSHIM_BUSY : MMSHIM_UNMOVABLE;

	found = page_folio(page);
	if (!folio_try_get(found))
		return MMSHIM_DONE;

	if (page_folio(page) != found || folio_test_slab(found) ||
	    !(folio_test_lru(found) || __folio_test_movable(found)))
		status = MMSHIM_BUSY;
	else if (folio_contain_hwpoisoned_page(found))
		status = MMSHIM_UNMOVABLE;

	if (status == MMSHIM_DONE)
		*folio = found;
	else
		folio_put(found);
	return status;
}

struct owner_search {
	struct mm_struct *mm;
	bool found;
};

static bool match_mm_one(struct folio *folio, struct vm_area_struct *vma,
			 unsigned long addr, void *arg)
{
	DEFINE_FOLIO_VMA_WALK(walk, folio, vma, addr, 0);
	struct owner_search *search = arg;

	if (vma->vm_mm != search->mm || !page_vma_mapped_walk(&walk))
		return true;

	page_vma_mapped_walk_done(&walk);
	search->found = true;
	return false;
}

/* For an anonymous folio that is not KSM's, and that the caller has locked. */
bool mmshim_folio_mapped_by(struct folio *folio, struct mm_struct *mm)
{
	struct owner_search search = { .mm = mm };
	struct rmap_walk_control control = {
		.rmap_one = match_mm_one,
		.arg = &search,
		.anon_lock = folio_lock_anon_vma_read,
	};

	rmap_walk(folio, &control);
	return search.found;
}

/* Drops the caller's reference. Pages that hold only zeroes become holes. */
enum mmshim_status mmshim_split(struct folio *folio)
{
	int err = -EBUSY;

	if (folio_trylock(folio)) {
		err = folio_test_large(folio) ? split_folio(folio) : 0;
		folio_unlock(folio);
	}
	folio_put(folio);
	lru_add_drain();

	if (!err)
		return MMSHIM_DONE;
	return err == -EAGAIN ? MMSHIM_PINNED : MMSHIM_BUSY;
}
