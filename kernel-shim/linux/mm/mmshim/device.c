// SPDX-License-Identifier: GPL-2.0
/*
 * /dev/mmshim: huge page primitives for a manager in user space.
 *
 * This file holds the device and the conventions that all its ioctls share.
 */
#include <linux/capability.h>
#include <linux/cpufeature.h>
#include <linux/fs.h>
#include <linux/miscdevice.h>
#include <linux/oom.h>
#include <linux/pid.h>
#include <linux/ptrace.h>
#include <linux/sched/coredump.h>
#include <linux/sched/mm.h>
#include <linux/sched/task.h>
#include <linux/slab.h>
#include <linux/uaccess.h>

#include "leaf.h"
#include "pool.h"
#include "replica.h"
#include "table.h"

union mmshim_arg {
	struct mmshim_info info;
	struct mmshim_scan scan;
	struct mmshim_tables tables;
	struct mmshim_batch batch;
	struct mmshim_frames frames;
	struct mmshim_govern govern;
	struct mmshim_evacuate evacuate;
	struct mmshim_blocks blocks;
	struct mmshim_reserve reserve;
	struct mmshim_resize resize;
	struct mmshim_scrub scrub;
	struct mmshim_guest guest;
	struct mmshim_replicate replicate;
};

/* A main thread that has exited has no mm, though its process lives on. */
struct task_struct *mmshim_get_task(int pidfd)
{
	struct task_struct *leader, *thread;
	unsigned int f_flags;

	leader = pidfd_get_task(pidfd, &f_flags);
	if (IS_ERR(leader))
		return leader;

	thread = find_lock_task_mm(leader);
	if (thread) {
		get_task_struct(thread);
		task_unlock(thread);
	}
	put_task_struct(leader);
	return thread ?: ERR_PTR(-ESRCH);
}

/* The same access that process_madvise() and /proc/pid/pagemap ask for. */
struct mm_struct *mmshim_get_task_mm(struct task_struct *task)
{
	return mm_access(task, PTRACE_MODE_READ_FSCREDS) ?: ERR_PTR(-ESRCH);
}

struct mm_struct *mmshim_get_mm(int pidfd)
{
	struct task_struct *task = mmshim_get_task(pidfd);
	struct mm_struct *mm;

	if (IS_ERR(task))
		return ERR_CAST(task);

	mm = mmshim_get_task_mm(task);
	put_task_struct(task);
	return mm;
}

/* If the process died meanwhile, do not run exit_mmap() in the manager's context. */
void mmshim_put_mm(struct mm_struct *mm)
{
	mmput_async(mm);
}

/* Our reference delays exit_mmap(), which an OOM kill may be waiting for. */
bool mmshim_mm_is_dying(struct mm_struct *mm)
{
	return atomic_read(&mm->mm_users) == 1 ||
	       test_bit(MMF_OOM_REAP_QUEUED, &mm->flags);
}

static int check_size(u32 size, size_t kernel_size)
{
	if (size < kernel_size)
		return -EINVAL;
	return size > PAGE_SIZE ? -E2BIG : 0;
}

int mmshim_array_init(struct mmshim_array *array, u64 base, u32 nr_items,
		      u32 item_size, size_t kernel_size)
{
	int err = check_size(item_size, kernel_size);

	if (err)
		return err;
	if (!nr_items)
		return -EINVAL;
	if (nr_items > MMSHIM_MAX_ITEMS)
		return -E2BIG;

	array->base = u64_to_user_ptr(base);
	array->stride = item_size;
	array->kernel_size = kernel_size;
	return access_ok(array->base, nr_items * array->stride) ? 0 : -EFAULT;
}

int mmshim_array_get(const struct mmshim_array *array, u32 index, void *item)
{
	return copy_struct_from_user(item, array->kernel_size,
				     array->base + index * array->stride,
				     array->stride);
}

int mmshim_array_put(const struct mmshim_array *array, u32 index,
		     const void *item)
{
	void __user *to = array->base + index * array->stride;

	if (copy_to_user(to, item, array->kernel_size) ||
	    clear_user(to + array->kernel_size, array->stride - array->kernel_size))
		return -EFAULT;
	return 0;
}

static int mmshim_info(struct mmshim_info *arg)
{
	if (arg->flags)
		return -EINVAL;

	arg->abi_version = MMSHIM_ABI_VERSION;
	arg->max_items = MMSHIM_MAX_ITEMS;
	arg->capabilities = MMSHIM_CAP_SCAN | MMSHIM_CAP_PROMOTE |
			    MMSHIM_CAP_DEMOTE | MMSHIM_CAP_FRAMES |
			    MMSHIM_CAP_GOVERN | MMSHIM_CAP_RESERVE | MMSHIM_CAP_MOVE |
			    MMSHIM_CAP_GUESTS | MMSHIM_CAP_LAZY_FREE |
			    MMSHIM_CAP_LIMIT_FAULTS | MMSHIM_CAP_ALIGN_SHMEM;
	if (mmshim_leaf_supported())
		arg->capabilities |= MMSHIM_CAP_GIGANTIC;
	if (mmshim_tables_supported())
		arg->capabilities |= MMSHIM_CAP_TABLES | MMSHIM_CAP_TABLE_POOL |
				     MMSHIM_CAP_REPLICATE;
	if (mmshim_scrub_supported())
		arg->capabilities |= MMSHIM_CAP_SCRUB;
	arg->nr_gigabytes = mmshim_nr_gigabytes();
	return 0;
}

static size_t arg_size(unsigned int cmd)
{
	switch (cmd) {
	case MMSHIM_IOC_INFO:
		return sizeof(struct mmshim_info);
	case MMSHIM_IOC_SCAN:
	case MMSHIM_IOC_RUNS:
		return sizeof(struct mmshim_scan);
	case MMSHIM_IOC_CENSUS:
		return sizeof(struct mmshim_tables);
	case MMSHIM_IOC_MIGRATE_TABLES:
	case MMSHIM_IOC_PROMOTE:
	case MMSHIM_IOC_DEMOTE:
	case MMSHIM_IOC_PLACE:
	case MMSHIM_IOC_MOVE:
	case MMSHIM_IOC_ATTACH:
	case MMSHIM_IOC_DETACH:
		return sizeof(struct mmshim_batch);
	case MMSHIM_IOC_FRAMES:
	case MMSHIM_IOC_LIST_POOL:
		return sizeof(struct mmshim_frames);
	case MMSHIM_IOC_GOVERN:
		return sizeof(struct mmshim_govern);
	case MMSHIM_IOC_EVACUATE:
		return sizeof(struct mmshim_evacuate);
	case MMSHIM_IOC_ZERO:
	case MMSHIM_IOC_RELEASE:
		return sizeof(struct mmshim_blocks);
	case MMSHIM_IOC_RESERVE:
		return sizeof(struct mmshim_reserve);
	case MMSHIM_IOC_RESIZE_POOL:
		return sizeof(struct mmshim_resize);
	case MMSHIM_IOC_SCRUB:
		return sizeof(struct mmshim_scrub);
	case MMSHIM_IOC_GUEST:
		return sizeof(struct mmshim_guest);
	case MMSHIM_IOC_REPLICATE:
		return sizeof(struct mmshim_replicate);
	default:
		return 0;
	}
}

static long mmshim_ioctl(struct file *file, unsigned int cmd,
			 unsigned long address)
{
	struct mmshim_client *client = file->private_data;
	void __user *user = (void __user *)address;
	size_t kernel_size = arg_size(cmd);
	union mmshim_arg arg;
	u32 size;
	int err;

	/* The descriptor may have been passed on, or outlived a setuid(). */
	if (!capable(CAP_SYS_ADMIN))
		return -EPERM;
	if (!kernel_size)
		return -ENOTTY;

	if (get_user(size, (u32 __user *)user))
		return -EFAULT;
	err = check_size(size, kernel_size) ?:
	      copy_struct_from_user(&arg, kernel_size, user, size);
	if (err)
		return err;

	switch (cmd) {
	case MMSHIM_IOC_INFO:
		err = mmshim_info(&arg.info);
		break;
	case MMSHIM_IOC_SCAN:
		err = mmshim_scan(&arg.scan);
		break;
	case MMSHIM_IOC_CENSUS:
		err = mmshim_table_census(&arg.tables);
		break;
	case MMSHIM_IOC_MIGRATE_TABLES:
		err = mmshim_migrate_tables(&arg.batch);
		break;
	case MMSHIM_IOC_PROMOTE:
		err = mmshim_promote(client->pool, &arg.batch);
		break;
	case MMSHIM_IOC_DEMOTE:
		err = mmshim_demote(&arg.batch);
		break;
	case MMSHIM_IOC_ATTACH:
		err = mmshim_attach(&arg.batch);
		break;
	case MMSHIM_IOC_DETACH:
		err = mmshim_detach(&arg.batch);
		break;
	case MMSHIM_IOC_FRAMES:
		err = mmshim_frames(&arg.frames);
		break;
	case MMSHIM_IOC_EVACUATE:
		err = mmshim_evacuate(client->pool, &arg.evacuate);
		break;
	case MMSHIM_IOC_ZERO:
		err = mmshim_zero(client->pool, &arg.blocks);
		break;
	case MMSHIM_IOC_RELEASE:
		err = mmshim_release(client->pool, &arg.blocks);
		break;
	case MMSHIM_IOC_RESERVE:
		err = mmshim_reserve(client->pool, &arg.reserve);
		break;
	case MMSHIM_IOC_PLACE:
		err = mmshim_place(client->pool, &arg.batch);
		break;
	case MMSHIM_IOC_MOVE:
		err = mmshim_move(client->pool, &arg.batch);
		break;
	case MMSHIM_IOC_RUNS:
		err = mmshim_runs(&arg.scan);
		break;
	case MMSHIM_IOC_RESIZE_POOL:
		err = mmshim_resize_table_pool(client, &arg.resize);
		break;
	case MMSHIM_IOC_LIST_POOL:
		err = mmshim_list_table_pool(&arg.frames);
		break;
	case MMSHIM_IOC_SCRUB:
		err = mmshim_scrub(&arg.scrub);
		break;
	case MMSHIM_IOC_GUEST:
		err = mmshim_guest(&arg.guest);
		break;
	case MMSHIM_IOC_REPLICATE:
		err = mmshim_replicate(client, &arg.replicate);
		break;
	case MMSHIM_IOC_GOVERN:
		err = mmshim_govern(client, &arg.govern);
		/* Only MMSHIM_GOVERN_LIMIT_FAULTS has an output. */
		if (!(arg.govern.flags & MMSHIM_GOVERN_LIMIT_FAULTS))
			return err;
		break;
	}

	/* An interrupted call still reports how far it came. */
	if ((!err || err == -EINTR || err == -ESRCH) &&
	    copy_to_user(user, &arg, kernel_size))
		return -EFAULT;
	return err;
}

static int mmshim_open(struct inode *inode, struct file *file)
{
	struct mmshim_client *client;
	int err;

	if (!capable(CAP_SYS_ADMIN))
		return -EPERM;

	client = kmalloc(sizeof(*client), GFP_KERNEL_ACCOUNT);
	if (!client)
		return -ENOMEM;

	client->pool = mmshim_pool_create();
	if (!client->pool) {
		kfree(client);
		return -ENOMEM;
	}

	err = mmshim_govern_open(client);
	if (err) {
		mmshim_pool_put(client->pool);
		kfree(client);
		return err;
	}

	mutex_init(&client->lock);
	file->private_data = client;
	return nonseekable_open(inode, file);
}

static int mmshim_close(struct inode *inode, struct file *file)
{
	struct mmshim_client *client = file->private_data;

	mmshim_govern_release(client);
	mmshim_replicas_release(client);
	mmshim_table_pool_release(client);
	mmshim_pool_put(client->pool);
	mutex_destroy(&client->lock);
	kfree(client);
	return 0;
}

static const struct file_operations mmshim_fops = {
	.open		= mmshim_open,
	.release	= mmshim_close,
	.unlocked_ioctl	= mmshim_ioctl,
	.compat_ioctl	= compat_ptr_ioctl,
};

static struct miscdevice mmshim_device = {
	.minor	= MISC_DYNAMIC_MINOR,
	.name	= "mmshim",
	.fops	= &mmshim_fops,
	.mode	= 0600,
};

static int __init mmshim_init(void)
{
	/* Xen PV has no huge pages, and its frames are not the machine's. */
	if (cpu_feature_enabled(X86_FEATURE_XENPV))
		return -ENODEV;

	mmshim_fault_init();
	mmshim_table_pool_init();
	mmshim_replicas_init();
	return mmshim_pressure_init() ?: misc_register(&mmshim_device);
}
device_initcall(mmshim_init);
