/* SPDX-License-Identifier: GPL-2.0 OR MIT */
/* What passes between reader.bpf.c and user space. build.rs generates the Rust types from it. */
#ifndef READER_H
#define READER_H

#define MAX_SPANS	256
/* An iterator's buffer holds 32 KiB. */
#define MAX_REPORTS	1024

#define REPORT_HUGE	1
#define REPORT_RESUME	2

struct span {
	__u64 start;
	__u64 end;
};

struct request {
	__u64 phys_mask;
	__u64 ram_top;
	/* For calibrate(): a word of the caller's own memory, and its value. */
	__u64 cookie_addr;
	__u64 cookie;
	__u32 five_levels;
	__u32 nr_spans;
	__u64 max_reports;
	struct span spans[MAX_SPANS];
};

struct region_report {
	__u64 addr;
	__u16 flags;
	__u16 resident;
	__u16 accessed;
	__u16 read_only;
	__u16 swapped;
	/* Neighbouring pages of which exactly one was accessed. */
	__u16 edges;
	/* Pages resident and not dirty, as MADV_FREE leaves them; and the index of one. */
	__u16 clean;
	__u16 clean_index;
};

struct mapping_report {
	__u64 start;
	__u64 end;
	__u64 vm_flags;
	/* The mapped file, if there is one, and the offset in it in pages. */
	__u64 pgoff;
	__u64 inode;
	__u32 device;
	__u32 generation;
	__u32 anonymous;
	/* The last two fields describe the whole address space. */
	__u16 has_notifiers;
	__u16 only_advised;
};

#endif
