// SPDX-License-Identifier: GPL-2.0
/*
 * MMSHIM_IOC_GUEST: query a process's KVM guest, and set its placement and credit.
 *
 * KVM may be a module, so it registers here. Its half is arch/x86/kvm/mmshim.c.
 */
#include <linux/export.h>
#include <linux/rwsem.h>
#include <linux/slab.h>

#include <asm/kvm_mmshim.h>

#include "mmshim.h"

static DECLARE_RWSEM(kvm_sem);
static mmshim_guest_fn *kvm_handler;

/* With NULL, this waits for the calls that are under way. */
void mmshim_set_kvm(mmshim_guest_fn *visit)
{
	guard(rwsem_write)(&kvm_sem);
	kvm_handler = visit;
}
EXPORT_SYMBOL_GPL(mmshim_set_kvm);

static bool placement_valid(s32 placement)
{
	if (placement < 0)
		return placement >= MMSHIM_GUEST_REPLICATED;
	return placement < min_t(int, MMSHIM_GUEST_NODES, nr_node_ids) &&
	       node_state(placement, N_NORMAL_MEMORY);
}

int mmshim_guest(struct mmshim_guest *arg)
{
	struct mmshim_share *shares __free(kfree) = NULL;
	struct mmshim_array array;
	struct mm_struct *mm;
	int err;

	if ((arg->flags & ~(MMSHIM_GUEST_PLACE | MMSHIM_GUEST_GRANT)) ||
	    ((arg->flags & MMSHIM_GUEST_PLACE) && !placement_valid(arg->placement)) ||
	    ((arg->flags & MMSHIM_GUEST_GRANT) && arg->credit > INT_MAX))
		return -EINVAL;
	err = mmshim_array_init(&array, arg->items, arg->nr_items, arg->item_size,
				sizeof(*shares));
	if (err)
		return err;
	arg->nr_done = 0;

	shares = kcalloc(MMSHIM_GUEST_NODES, sizeof(*shares), GFP_KERNEL);
	if (!shares)
		return -ENOMEM;
	mm = mmshim_get_mm(arg->pidfd);
	if (IS_ERR(mm))
		return PTR_ERR(mm);

	scoped_guard(rwsem_read, &kvm_sem)
		err = kvm_handler ? kvm_handler(mm, arg, shares) : -ENODEV;
	mmshim_put_mm(mm);

	while (!err && arg->nr_done < min3(arg->nr_items, (u32)nr_node_ids,
					   (u32)MMSHIM_GUEST_NODES)) {
		err = mmshim_array_put(&array, arg->nr_done, &shares[arg->nr_done]);
		arg->nr_done++;
	}
	return err;
}
