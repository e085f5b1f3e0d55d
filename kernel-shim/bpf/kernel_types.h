/* SPDX-License-Identifier: GPL-2.0 */
/*
 * The few kernel types that the reader uses. libbpf relocates each field
 * against the running kernel's BTF, so only the names matter.
 */
#ifndef KERNEL_TYPES_H
#define KERNEL_TYPES_H

#define __relocated __attribute__((preserve_access_index))

/* What libbpf's headers expect from <linux/types.h>. */
typedef unsigned char __u8;
typedef unsigned short __u16;
typedef unsigned int __u32;
typedef unsigned long long __u64;
typedef int __s32;
typedef long long __s64;
typedef __u16 __be16;
typedef __u32 __be32;
typedef __u32 __wsum;

#define BPF_MAP_TYPE_ARRAY 2

struct seq_file;

typedef struct {
	unsigned long pgd;
} pgd_t;

struct mm_struct {
	pgd_t *pgd;
	unsigned long flags;
	struct mmu_notifier_subscriptions *notifier_subscriptions;
} __relocated;

/* The flags became a bitmap in Linux 6.18. */
struct mm_struct___bitmap {
	struct {
		unsigned long __mm_flags[1];
	} flags;
} __relocated;

/* This enum came with PR_THP_DISABLE_EXCEPT_ADVISED, whose bit had another meaning before. */
enum tva_type {
	TVA_FORCED_COLLAPSE,
};

#define MMF_DISABLE_THP_EXCEPT_ADVISED 23

struct task_struct {
	struct mm_struct *mm;
} __relocated;

struct super_block {
	__u32 s_dev;
} __relocated;

struct inode {
	struct super_block *i_sb;
	unsigned long i_ino;
	__u32 i_generation;
} __relocated;

struct file {
	struct inode *f_inode;
} __relocated;

struct vm_userfaultfd_ctx {
	struct userfaultfd_ctx *ctx;
} __relocated;

#define VM_UFFD_MISSING 0x200

struct vm_area_struct {
	unsigned long vm_start;
	unsigned long vm_end;
	unsigned long vm_flags;
	const struct vm_operations_struct *vm_ops;
	unsigned long vm_pgoff;
	struct file *vm_file;
	struct vm_userfaultfd_ctx vm_userfaultfd_ctx;
} __relocated;

struct bpf_iter_meta {
	struct seq_file *seq;
} __relocated;

struct bpf_iter__task {
	struct bpf_iter_meta *meta;
	struct task_struct *task;
} __relocated;

struct bpf_iter__task_vma {
	struct bpf_iter_meta *meta;
	struct task_struct *task;
	struct vm_area_struct *vma;
} __relocated;

#endif /* KERNEL_TYPES_H */
