// SPDX-License-Identifier: GPL-2.0
/*
 * MMSHIM_IOC_ANCHOR: name the blocks that proactive compaction is to pass by.
 */
#include <linux/rculist.h>
#include <linux/slab.h>
#include <linux/uaccess.h>

#include "move.h"

/* The blocks that one client has named. */
struct anchors {
	struct list_head link;
	struct mmshim_client *owner;
	struct rcu_head rcu;
	unsigned long nr_blocks;
	unsigned long blocks[];
};

static DEFINE_MUTEX(anchors_lock);
static LIST_HEAD(all_anchors);

bool mmshim_block_anchored(struct page *page)
{
	unsigned long block = page_to_pfn(page) / BLOCK_FRAMES;
	struct anchors *anchors;

	guard(rcu)();
	list_for_each_entry_rcu(anchors, &all_anchors, link)
		if (block < anchors->nr_blocks && test_bit(block, anchors->blocks))
			return true;
	return false;
}

static void replace_anchors(struct mmshim_client *client, struct anchors *new)
{
	struct anchors *old;

	guard(mutex)(&anchors_lock);
	/* At the tail, where a reader that misses the old ones is yet to come. */
	if (new)
		list_add_tail_rcu(&new->link, &all_anchors);
	list_for_each_entry(old, &all_anchors, link) {
		if (old->owner == client && old != new) {
			list_del_rcu(&old->link);
			kvfree_rcu(old, rcu);
			break;
		}
	}
}

int mmshim_anchor(struct mmshim_client *client, void *data)
{
	struct mmshim_anchors *arg = data;
	struct anchors *new = NULL;

	if (arg->flags || !IS_ALIGNED(arg->nr_blocks, BITS_PER_LONG) ||
	    arg->nr_blocks > mmshim_nr_gigabytes() * GIGABYTE_BLOCKS)
		return -EINVAL;

	if (arg->nr_blocks) {
		new = kvmalloc(struct_size(new, blocks, BITS_TO_LONGS(arg->nr_blocks)),
			       GFP_KERNEL_ACCOUNT);
		if (!new)
			return -ENOMEM;
		if (copy_from_user(new->blocks, u64_to_user_ptr(arg->blocks),
				   arg->nr_blocks / BITS_PER_BYTE)) {
			kvfree(new);
			return -EFAULT;
		}
		new->owner = client;
		new->nr_blocks = arg->nr_blocks;
	}
	replace_anchors(client, new);
	return 0;
}

void mmshim_anchors_release(struct mmshim_client *client)
{
	replace_anchors(client, NULL);
}
