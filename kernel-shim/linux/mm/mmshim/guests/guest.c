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

#include "guests.h"

static DECLARE_RWSEM(kvm_sem);
static const struct mmshim_kvm_ops *kvm_ops;

/* With NULL, this waits for the calls that are under way. */
void mmshim_set_kvm(const struct mmshim_kvm_ops *ops)
{
	guard(rwsem_write)(&kvm_sem);
	kvm_ops = ops;
}
EXPORT_SYMBOL_GPL(mmshim_set_kvm);

static bool placement_valid(s32 placement)
{
	if (placement < 0)
		return placement >= MMSHIM_GUEST_REPLICATED;
	return placement < min_t(int, MMSHIM_GUEST_NODES, nr_node_ids) &&
	       node_state(placement, N_NORMAL_MEMORY) && node_state(placement, N_CPU);
}

static int mmshim_guest(struct mmshim_client *client, void *data)
{
	struct mmshim_guest *arg = data;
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
		err = kvm_ops ? kvm_ops->visit(mm, client->id, arg, shares) : -ENODEV;
	mmshim_put_mm(mm);

	while (!err && arg->nr_done < min3(arg->nr_items, (u32)nr_node_ids,
					   (u32)MMSHIM_GUEST_NODES)) {
		err = mmshim_array_put(&array, arg->nr_done, &shares[arg->nr_done]);
		arg->nr_done++;
	}
	return err;
}

static void release_guests(struct mmshim_client *client)
{
	guard(rwsem_read)(&kvm_sem);
	if (kvm_ops)
		kvm_ops->client_closed();
}

static const struct mmshim_ioctl ioctls[] = {
	MMSHIM_IOCTL(GUEST, struct mmshim_guest, mmshim_guest),
	MMSHIM_IOCTL(SCRUB, struct mmshim_scrub, mmshim_scrub),
	{}
};

static struct mmshim_layer layer = {
	.capabilities = MMSHIM_CAP_GUESTS,
	.ioctls = ioctls,
	.release = release_guests,
};

static int __init mmshim_guests_init(void)
{
	if (mmshim_scrub_supported())
		layer.capabilities |= MMSHIM_CAP_SCRUB;
	mmshim_register(&layer);
	return 0;
}
subsys_initcall(mmshim_guests_init);
