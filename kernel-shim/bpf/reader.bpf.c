// SPDX-License-Identifier: GPL-2.0
/*
 * Count bits in another process's x86-64 page tables, without taking a lock.
 *
 * A table can be freed while it is read, so the counts are hints. Nothing is
 * written, and no entry or kernel address is reported. The structures that
 * cross to user space are in reader.h.
 */
#include "kernel_types.h"
#include <bpf/bpf_core_read.h>
#include <bpf/bpf_helpers.h>
#include "reader.h"

char LICENSE[] SEC("license") = "GPL";

#define ENTRIES		512
#define PAGE_SHIFT	12
#define PMD_SHIFT	21
#define PUD_SHIFT	30
#define P4D_SHIFT	39
#define PGD_SHIFT_LA57	48

#define BIT_PRESENT	0
#define BIT_WRITABLE	1
#define BIT_ACCESSED	5
#define BIT_DIRTY	6
#define BIT_LEAF	7
#define BIT_PROTNONE	8	/* resident, but made to fault by NUMA balancing */
#define BIT_SPECIAL	9	/* in anonymous memory: the shared zero page */
#define BIT_SAVED_DIRTY	58	/* stands in for dirty while write-protected */
#define HAS(entry, bit)	(((entry) >> BIT_##bit) & 1)

#define MAX_STEPS	16384

/* A walk's state is in a map, as the verifier would track it on the stack. */
struct walk {
	__u64 direct_map;
	__u64 root;
	__u64 addr;
	__u64 span;
	__u64 reports;
	/* Where descend() stopped. */
	__u64 entry;
	__u64 shift;
	__u64 table[ENTRIES];
};

struct {
	__uint(type, BPF_MAP_TYPE_ARRAY);
	__uint(max_entries, 1);
	__type(key, __u32);
	__type(value, struct request);
} request SEC(".maps");

struct {
	__uint(type, BPF_MAP_TYPE_ARRAY);
	__uint(max_entries, 1);
	__type(key, __u32);
	__type(value, struct walk);
} walk SEC(".maps");

struct cursor {
	struct seq_file *seq;
	struct request *req;
	struct walk *walk;
};

static __always_inline int open_cursor(struct cursor *c, struct bpf_iter__task *ctx)
{
	struct task_struct *task = ctx->task;
	__u32 zero = 0;

	c->seq = ctx->meta->seq;
	c->req = bpf_map_lookup_elem(&request, &zero);
	c->walk = bpf_map_lookup_elem(&walk, &zero);
	if (!task || !c->req || !c->walk)
		return 0;
	c->walk->root = (__u64)BPF_CORE_READ(task, mm, pgd);
	return c->walk->root != 0;
}

/* A stale entry could point anywhere, so stay inside the direct map. */
static __always_inline __u64 target_of(struct cursor *c, __u64 entry)
{
	__u64 phys = entry & c->req->phys_mask;

	return phys < c->req->ram_top ? c->walk->direct_map + phys : 0;
}

static __always_inline __u64 entry_is_clean(__u64 entry)
{
	return (HAS(entry, DIRTY) | HAS(entry, SAVED_DIRTY)) ^ 1;
}

static __always_inline __u64 read_word(__u64 addr)
{
	__u64 word;

	/* A failed read gives zero, which is a hole. */
	bpf_probe_read_kernel(&word, sizeof(word), (void *)addr);
	return word;
}

/* Follow @addr down to the level of @last_shift, or to a hole or a leaf. */
static __always_inline void descend(struct cursor *c, __u64 addr, __u32 last_shift)
{
	__u64 table = c->walk->root;

#pragma unroll
	for (__u32 shift = PGD_SHIFT_LA57; shift >= PAGE_SHIFT; shift -= 9) {
		__u64 entry;

		if (shift == PGD_SHIFT_LA57 && !c->req->five_levels)
			continue;
		entry = read_word(table + ((addr >> shift) % ENTRIES) * sizeof(entry));
		c->walk->entry = entry;
		c->walk->shift = shift;
		if (shift == last_shift || !HAS(entry, PRESENT) || HAS(entry, LEAF))
			return;
		table = target_of(c, entry);
	}
}

/* Count the PTEs without branches, so that the verifier has one path to follow. */
static __always_inline void count_table(struct walk *walk, struct region_report *report)
{
	__u64 resident = 0, accessed = 0, read_only = 0, swapped = 0, edges = 0;
	__u64 clean = 0, clean_index = 0;
	__u64 previous = HAS(walk->table[0], ACCESSED);

	for (__u32 i = 0; i < ENTRIES; i++) {
		__u64 pte = walk->table[i];
		__u64 mapped = HAS(pte, PRESENT) | HAS(pte, PROTNONE);
		__u64 backed = mapped & ~HAS(pte, SPECIAL);
		__u64 touched = backed & HAS(pte, ACCESSED);
		/* Some CPUs set these two bits in empty entries. */
		__u64 rest = pte & ~(1ULL << BIT_ACCESSED | 1ULL << BIT_DIRTY);
		__u64 negated = -rest;
		__u64 is_clean = backed & entry_is_clean(pte);
		__u64 clean_mask;

		barrier_var(negated);
		barrier_var(is_clean);
		clean_mask = -is_clean;
		barrier_var(clean_mask);
		clean += is_clean;
		clean_index ^= (clean_index ^ i) & clean_mask;
		resident += backed;
		accessed += touched;
		edges += touched ^ previous;
		previous = touched;
		read_only += backed & ~HAS(pte, WRITABLE);
		swapped += ((rest | negated) >> 63) & ~mapped;
	}
	report->resident = resident;
	report->accessed = accessed;
	report->read_only = read_only;
	report->swapped = swapped;
	report->edges = edges;
	report->clean = clean;
	report->clean_index = clean_index;
}

/* Report one region, or skip one hole of any size. */
static long scan_step(__u32 step, struct cursor *c)
{
	struct region_report report = {};
	struct walk *walk = c->walk;
	__u64 index = walk->span;
	struct span *span;
	__u64 pmd;

	if (index >= MAX_SPANS || index >= c->req->nr_spans || walk->reports >= c->req->max_reports)
		return 1;
	span = &c->req->spans[index];
	if (walk->addr < span->start)
		walk->addr = span->start;
	if (walk->addr >= span->end) {
		walk->span++;
		return 0;
	}

	report.addr = walk->addr;
	descend(c, walk->addr, PMD_SHIFT);
	walk->addr = ((walk->addr >> walk->shift) + 1) << walk->shift;
	pmd = walk->entry;
	if (walk->shift != PMD_SHIFT && !(HAS(pmd, PRESENT) && HAS(pmd, LEAF)))
		return 0;

	if (HAS(pmd, LEAF)) {
		walk->addr = report.addr + (1ULL << PMD_SHIFT);
		report.flags = REPORT_HUGE;
		report.resident = HAS(pmd, SPECIAL) ? 0 : ENTRIES;
		report.accessed = HAS(pmd, ACCESSED) * ENTRIES;
		report.read_only = (HAS(pmd, WRITABLE) ^ 1) * ENTRIES;
		report.clean = entry_is_clean(pmd) * ENTRIES;
	} else if (HAS(pmd, PRESENT)) {
		bpf_probe_read_kernel(walk->table, sizeof(walk->table), (void *)target_of(c, pmd));
		count_table(walk, &report);
	} else if (pmd) {
		/* A huge page under migration. */
		report.flags = REPORT_HUGE;
		report.resident = ENTRIES;
	}
	if (report.resident || report.swapped) {
		bpf_seq_write(c->seq, &report, sizeof(report));
		walk->reports++;
	}
	return 0;
}

/* Report the occupied regions of the spans, then the address to resume at. */
SEC("iter/task")
int scan(struct bpf_iter__task *ctx)
{
	struct region_report resume = { .flags = REPORT_RESUME };
	struct cursor c;

	if (!open_cursor(&c, ctx))
		return 0;
	c.walk->addr = 0;
	c.walk->span = 0;
	c.walk->reports = 0;
	bpf_loop(MAX_STEPS, scan_step, &c, 0);
	resume.addr = c.walk->addr;
	bpf_seq_write(c.seq, &resume, sizeof(resume));
	return 0;
}

static long try_base(__u32 gigabytes, struct cursor *c)
{
	__u64 addr = c->req->cookie_addr;
	struct walk *walk = c->walk;
	__u64 offset;

	walk->direct_map = ((walk->root >> PUD_SHIFT) - gigabytes) << PUD_SHIFT;
	descend(c, addr, PAGE_SHIFT);
	offset = addr % (1 << PAGE_SHIFT);
	if (walk->shift == PAGE_SHIFT && HAS(walk->entry, PRESENT) &&
	    read_word(target_of(c, walk->entry) + offset) == c->req->cookie)
		return 1;
	walk->direct_map = 0;
	return 0;
}

/*
 * Find the direct map, whose symbol most kernels hide. It is aligned to 1 GiB
 * and holds the root table, so try each such base below the root until the
 * walk leads to the caller's cookie. Output one byte if one does.
 */
SEC("iter/task")
int calibrate(struct bpf_iter__task *ctx)
{
	struct cursor c;
	char found = 1;

	if (!open_cursor(&c, ctx))
		return 0;
	bpf_loop((c.req->ram_top >> PUD_SHIFT) + 1, try_base, &c, 0);
	if (c.walk->direct_map)
		bpf_seq_write(c.seq, &found, sizeof(found));
	return 0;
}

/* /proc does not show PR_THP_DISABLE_EXCEPT_ADVISED, and MADV_COLLAPSE overrides it. */
static __always_inline int allows_only_advised(struct mm_struct *mm)
{
	struct mm_struct___bitmap *with_bitmap = (void *)mm;
	unsigned long flags;

	if (!bpf_core_type_exists(enum tva_type))
		return 0;
	if (bpf_core_field_exists(with_bitmap->flags.__mm_flags))
		flags = BPF_CORE_READ(with_bitmap, flags.__mm_flags[0]);
	else
		flags = BPF_CORE_READ(mm, flags);
	return (flags >> MMF_DISABLE_THP_EXCEPT_ADVISED) & 1;
}

/*
 * The flags of each mapping, which only the costly smaps would give otherwise,
 * then an empty report. That marks the end, as the file may never have one: on
 * a single task, a read past the last mapping repeats the previous read.
 */
SEC("iter/task_vma")
int mappings(struct bpf_iter__task_vma *ctx)
{
	struct vm_area_struct *vma = ctx->vma;
	struct task_struct *task = ctx->task;
	struct mapping_report report = {};
	struct inode *inode;

	if (!task || !vma)
		goto out;
	report.start = BPF_CORE_READ(vma, vm_start);
	report.end = BPF_CORE_READ(vma, vm_end);
	report.vm_flags = BPF_CORE_READ(vma, vm_flags);
	/* The flag of userfaultfd's minor mode differs between kernels. */
	if (bpf_core_field_exists(vma->vm_userfaultfd_ctx.ctx) &&
	    BPF_CORE_READ(vma, vm_userfaultfd_ctx.ctx))
		report.vm_flags |= VM_UFFD_MISSING;
	report.anonymous = !BPF_CORE_READ(vma, vm_ops);
	inode = BPF_CORE_READ(vma, vm_file, f_inode);
	if (inode) {
		report.pgoff = BPF_CORE_READ(vma, vm_pgoff);
		report.inode = BPF_CORE_READ(inode, i_ino);
		report.device = BPF_CORE_READ(inode, i_sb, s_dev);
		report.generation = BPF_CORE_READ(inode, i_generation);
	}
	if (bpf_core_field_exists(task->mm->notifier_subscriptions))
		report.has_notifiers = !!BPF_CORE_READ(task, mm, notifier_subscriptions);
	report.only_advised = allows_only_advised(BPF_CORE_READ(task, mm));
out:
	bpf_seq_write(ctx->meta->seq, &report, sizeof(report));
	return 0;
}
