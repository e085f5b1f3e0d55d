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
#include <linux/sched/signal.h>
#include <linux/sched/task.h>
#include <linux/slab.h>
#include <linux/uaccess.h>

#include "mmshim.h"

/* Filled by initcalls, before the device exists. */
static LIST_HEAD(layers);
static u64 capabilities __ro_after_init;

void __init mmshim_register(struct mmshim_layer *layer)
{
	list_add_tail(&layer->link, &layers);
	capabilities |= layer->capabilities;
}

bool mmshim_has(u64 capability)
{
	return capabilities & capability;
}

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

/* Returns the error that ends a call on @mm, if any. An OOM kill may wait for our reference. */
int mmshim_should_stop(struct mm_struct *mm)
{
	if (atomic_read(&mm->mm_users) == 1 || test_bit(MMF_OOM_REAP_QUEUED, &mm->flags))
		return -ESRCH;
	return fatal_signal_pending(current) ? -EINTR : 0;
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

int mmshim_array_put(const struct mmshim_array *array, u32 index, const void *item)
{
	void __user *to = array->base + index * array->stride;

	if (copy_to_user(to, item, array->kernel_size) ||
	    clear_user(to + array->kernel_size, array->stride - array->kernel_size))
		return -EFAULT;
	return 0;
}

static int mmshim_info(struct mmshim_client *client, void *data)
{
	struct mmshim_info *arg = data;

	if (arg->flags)
		return -EINVAL;

	arg->abi_version = MMSHIM_ABI_VERSION;
	arg->max_items = MMSHIM_MAX_ITEMS;
	arg->capabilities = capabilities;
	arg->nr_gigabytes = mmshim_nr_gigabytes();
	return 0;
}

static const struct mmshim_ioctl *find_ioctl(unsigned int cmd)
{
	const struct mmshim_ioctl *ioctl;
	struct mmshim_layer *layer;

	list_for_each_entry(layer, &layers, link)
		for (ioctl = layer->ioctls; ioctl->call; ioctl++)
			if (ioctl->cmd == cmd)
				return ioctl;
	return NULL;
}

static long mmshim_ioctl(struct file *file, unsigned int cmd, unsigned long address)
{
	const struct mmshim_ioctl *ioctl = find_ioctl(cmd);
	void __user *user = (void __user *)address;
	u64 arg[MMSHIM_MAX_ARG / sizeof(u64)];
	u32 size;
	int err;

	/* The descriptor may have been passed on, or outlived a setuid(). */
	if (!capable(CAP_SYS_ADMIN))
		return -EPERM;
	if (!ioctl)
		return -ENOTTY;

	if (get_user(size, (u32 __user *)user))
		return -EFAULT;
	err = check_size(size, ioctl->size) ?: copy_struct_from_user(arg, ioctl->size, user, size);
	if (err)
		return err;

	err = ioctl->call(file->private_data, arg);
	/* An interrupted call still reports how far it came. */
	if ((!err || err == -EINTR || err == -ESRCH) && copy_to_user(user, arg, ioctl->size))
		return -EFAULT;
	return min(err, 0);
}

static int mmshim_close(struct inode *inode, struct file *file)
{
	struct mmshim_client *client = file->private_data;
	struct mmshim_layer *layer;

	/* First, so that no fault finds the client any more. */
	mmshim_govern_release(client);
	list_for_each_entry_reverse(layer, &layers, link)
		if (layer->release)
			layer->release(client);
	mutex_destroy(&client->lock);
	kfree(client);
	return 0;
}

static int mmshim_open(struct inode *inode, struct file *file)
{
	struct mmshim_client *client;
	struct mmshim_layer *layer;
	int err;

	if (!capable(CAP_SYS_ADMIN))
		return -EPERM;

	client = kzalloc(sizeof(*client), GFP_KERNEL_ACCOUNT);
	if (!client)
		return -ENOMEM;
	mutex_init(&client->lock);
	file->private_data = client;

	err = mmshim_govern_open(client);
	list_for_each_entry(layer, &layers, link)
		if (!err && layer->open)
			err = layer->open(client);
	if (err)
		mmshim_close(inode, file);
	return err ?: nonseekable_open(inode, file);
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

static const struct mmshim_ioctl ioctls[] = {
	MMSHIM_IOCTL(INFO, struct mmshim_info, mmshim_info),
	MMSHIM_IOCTL(SCAN, struct mmshim_scan, mmshim_scan),
	MMSHIM_IOCTL(PROMOTE, struct mmshim_batch, mmshim_promote),
	MMSHIM_IOCTL(DEMOTE, struct mmshim_batch, mmshim_demote),
	MMSHIM_IOCTL(GOVERN, struct mmshim_govern, mmshim_govern),
	{}
};

static struct mmshim_layer core = {
	.capabilities = MMSHIM_CAP_SCAN | MMSHIM_CAP_PROMOTE | MMSHIM_CAP_DEMOTE |
			MMSHIM_CAP_GOVERN | MMSHIM_CAP_LAZY_FREE | MMSHIM_CAP_LIMIT_FAULTS |
			MMSHIM_CAP_ALIGN_SHMEM,
	.ioctls = ioctls,
};

/* The layers register in subsys_initcalls. */
static int __init mmshim_init(void)
{
	/* Xen PV has no huge pages, and its frames are not the machine's. */
	if (cpu_feature_enabled(X86_FEATURE_XENPV))
		return -ENODEV;

	mmshim_register(&core);
	return misc_register(&mmshim_device);
}
device_initcall(mmshim_init);
