/* SPDX-License-Identifier: GPL-2.0 WITH Linux-syscall-note */
/*
 * /dev/mmshim: huge page primitives for a manager in user space.
 *
 * Every argument starts with its own size, and every array states the size of
 * its items, so structures can grow at their ends. Unknown flags, and non-zero
 * bytes that the kernel does not know, are refused. A region is an aligned
 * 2 MiB of virtual memory, and a block the same of physical memory. Frames are
 * named by number, and counts are in 4 KiB pages.
 */
#ifndef _UAPI_LINUX_MMSHIM_H
#define _UAPI_LINUX_MMSHIM_H

#include <linux/ioctl.h>
#include <linux/types.h>

#define MMSHIM_ABI_VERSION	1

#define MMSHIM_CAP_SCAN		(1 << 0)
#define MMSHIM_CAP_PROMOTE	(1 << 1)
#define MMSHIM_CAP_DEMOTE	(1 << 2)
#define MMSHIM_CAP_FRAMES	(1 << 3)
#define MMSHIM_CAP_GOVERN	(1 << 4)
/* Evacuate, zero, release and place. It implies MMSHIM_CAP_LOOSE_BLOCKS. */
#define MMSHIM_CAP_RESERVE	(1 << 5)
/* Attach, detach and MMSHIM_GOVERN_FAULT_GIGANTIC. The CPU has 1 GiB pages. */
#define MMSHIM_CAP_GIGANTIC	(1 << 6)
/* Move, MMSHIM_PLACE_CLAIM and the spoilt (unmovable) blocks of a gigabyte. */
#define MMSHIM_CAP_MOVE		(1 << 7)
/* Census and migration of page tables. */
#define MMSHIM_CAP_TABLES	(1 << 8)
/* The pool of page tables. */
#define MMSHIM_CAP_TABLE_POOL	(1 << 9)
/* MMSHIM_IOC_GUEST, and the flags that trade. */
#define MMSHIM_CAP_GUESTS	(1 << 10)
#define MMSHIM_CAP_SCRUB	(1 << 11)
/* Replicate, and the pool's blocks for groups. */
#define MMSHIM_CAP_REPLICATE	(1 << 12)
/* A scan counts lazy_free. */
#define MMSHIM_CAP_LAZY_FREE	(1 << 13)
/* MMSHIM_GOVERN_LIMIT_FAULTS. */
#define MMSHIM_CAP_LIMIT_FAULTS	(1 << 14)
/* MMSHIM_GOVERN_ALIGN_SHMEM. */
#define MMSHIM_CAP_ALIGN_SHMEM	(1 << 15)
/* MMSHIM_IOC_RESERVE. */
#define MMSHIM_CAP_LOOSE_BLOCKS	(1 << 16)
/* Anchor, and MMSHIM_MOVE_PAGE_CACHE. */
#define MMSHIM_CAP_ANCHOR	(1 << 17)

struct mmshim_info {
	__u32 size;
	__u32 flags;		/* none yet */
	__u32 abi_version;	/* out */
	__u32 max_items;	/* out: in the array of any one call */
	__u64 capabilities;	/* out: MMSHIM_CAP_* */
	__u64 nr_gigabytes;	/* out: of physical address space */
};

/* Count the pages that were accessed since they were last cleared. */
#define MMSHIM_SCAN_ACCESSED	(1 << 0)
/* Clear that state, after counting it if that was asked for. */
#define MMSHIM_SCAN_CLEAR	(1 << 1)
/* Count the resident pages that hold only zeroes. */
#define MMSHIM_SCAN_ZEROES	(1 << 2)

/* Some of the region's pages are KSM pages. */
#define MMSHIM_REGION_KSM		(1 << 0)
/* The other flags describe the region's mapping. */
#define MMSHIM_REGION_NOHUGEPAGE	(1 << 1)
#define MMSHIM_REGION_GROWSDOWN		(1 << 2)
#define MMSHIM_REGION_USERFAULTFD	(1 << 3)
#define MMSHIM_REGION_READ_ONLY		(1 << 4)
#define MMSHIM_REGION_LOCKED		(1 << 5)
#define MMSHIM_REGION_EXECUTABLE	(1 << 6)
/* The region begins an aligned gigabyte that lies wholly in its mapping. */
#define MMSHIM_REGION_HEAD		(1 << 7)
/* The region is under a 1 GiB leaf, and shares that leaf's accessed bit. */
#define MMSHIM_REGION_GIGANTIC		(1 << 8)

struct mmshim_region {
	__u64 addr;
	__u16 present;		/* excludes mappings of the zero page */
	__u16 accessed;		/* of a huge page: none or all */
	__u16 edges;		/* neighbours of which just one was accessed */
	__u16 shared;
	__u16 swapped;
	__u16 zero;
	__u16 flags;		/* MMSHIM_REGION_* */
	__s16 node;		/* of most present pages, or -1 */
	__u8 page_shift;	/* 12, or 21 under a huge entry */
	__u8 reserved[5];
	__u16 lazy_free;	/* of the present: clean since MADV_FREE */
};

/*
 * Report each region between start and end that lies wholly in one private
 * anonymous mapping and has a present or swapped page.
 */
struct mmshim_scan {
	__u32 size;
	__u32 flags;		/* MMSHIM_SCAN_* */
	__s32 pidfd;
	__u32 item_size;
	__u64 items;		/* out: struct mmshim_region[nr_items] */
	__u32 nr_items;
	__u32 nr_done;		/* out */
	__u64 start;
	__u64 end;
	__u64 next;		/* out: where to go on; end when finished */
};

enum mmshim_status {
	MMSHIM_DONE		= 0,
	MMSHIM_ALREADY_HUGE	= 1,
	MMSHIM_NOT_HUGE		= 2,
	/* No mapping holds the whole region, or the region is empty. */
	MMSHIM_UNMAPPED		= 3,
	/* The mapping is not private and anonymous, or is a shadow stack. */
	MMSHIM_UNSUITABLE	= 4,
	MMSHIM_NOHUGEPAGE	= 5,
	MMSHIM_THP_DISABLED	= 6,
	MMSHIM_USERFAULTFD	= 7,
	MMSHIM_READ_ONLY	= 8,
	MMSHIM_LOCKED		= 9,
	MMSHIM_TOO_MANY_HOLES	= 10,
	MMSHIM_SHARED		= 11,
	MMSHIM_SWAPPED		= 12,
	/* A page has a reference that no mapping explains. */
	MMSHIM_PINNED		= 13,
	/* A page is locked or off its LRU list just now. */
	MMSHIM_BUSY		= 14,
	MMSHIM_NO_MEMORY	= 15,
	MMSHIM_CGROUP_FULL	= 16,
	MMSHIM_POISONED		= 17,
	MMSHIM_FAILED		= 18,
	/* The huge pages are not one aligned gigabyte of frames, in order. */
	MMSHIM_SCATTERED	= 19,
	/* The caller's reserve does not hold the block, or no longer. */
	MMSHIM_NOT_HELD		= 20,
	/* A frame is the kernel's, reserved, absent or in another's reserve. */
	MMSHIM_UNMOVABLE	= 21,
	/* The frame's node is against the process's cpuset or memory policy. */
	MMSHIM_WRONG_NODE	= 22,
	/* A frame holds a movable page that may not, or could not, be migrated. */
	MMSHIM_OCCUPIED		= 23,
	/* The page tables are on that node already. */
	MMSHIM_ALREADY_THERE	= 26,
};

struct mmshim_item {
	__u64 addr;
	__u16 max_holes;	/* promote only */
	__u16 max_shared;	/* promote only */
	__u16 status;		/* out: enum mmshim_status */
	__u16 pages;		/* out: holes filled, or zero pages freed */
};

/* Fail rather than reclaim, for the allocation and for the cgroup's charge. */
#define MMSHIM_PROMOTE_NO_RECLAIM	(1 << 0)
/* Place only: the block need not be held. Pages that lie in it already stay. */
#define MMSHIM_PLACE_CLAIM		(1 << 1)
/*
 * Place only, of up to MMSHIM_MAX_TRADES items: ask our host to move the huge
 * pages' contents. An item's pages are then those that it moved.
 */
#define MMSHIM_PLACE_TRADE		(1 << 2)

/* Make the huge page of a region one block of the caller's reserve. */
struct mmshim_placement {
	struct mmshim_item item;
	__u64 frame;		/* the block's first */
};

/* Trade frames with another process's exclusive anonymous page of equal size. */
#define MMSHIM_MOVE_EXCHANGE		(1 << 0)
/* The same with a page of this process. Without this, such a page stays. */
#define MMSHIM_MOVE_EXCHANGE_OWN	(1 << 1)
/* Migrate any other movable occupant to free memory on its node. */
#define MMSHIM_MOVE_EVICT		(1 << 2)
/*
 * The mapping is a file's or shmem's. Move its cached pages, whoever maps them.
 * The cpusets of their other mappers are not checked.
 */
#define MMSHIM_MOVE_PAGE_CACHE		(1 << 3)

/*
 * Put the present pages from addr on, within one region, at the frames from
 * frame on, within one block. Each of them is counted once: as in place, moved
 * or exchanged, or under the reason for its refusal.
 */
struct mmshim_move {
	__u64 addr;
	__u64 frame;
	__u16 nr_pages;
	__u16 status;		/* out: done, or the commonest refusal */
	__u16 in_place;		/* out, as are the rest */
	__u16 moved;
	__u16 exchanged;
	__u16 displaced;	/* of the exchanged: with the process's own */
	__u16 evicted;		/* pages of occupants, so in no other count */
	__u16 pinned;
	__u16 unmovable;
	__u16 busy;
	__u16 shared;
	__u16 occupied;
	__u16 reserved[4];
};

/*
 * The items of place are struct mmshim_placement, and those of move are struct
 * mmshim_move. Those of attach and detach each name an aligned gigabyte.
 */
struct mmshim_batch {
	__u32 size;
	__u32 flags;		/* MMSHIM_PROMOTE_*, _PLACE_*, _MOVE_* or _MIGRATE_* */
	__s32 pidfd;
	__u32 item_size;
	__u64 items;		/* in and out: struct mmshim_item[nr_items] */
	__u32 nr_items;
	__u32 nr_done;		/* out */
};

/* Replace the blocks that proactive compaction passes by for the caller. */
struct mmshim_anchors {
	__u32 size;
	__u32 flags;		/* none yet */
	__u64 blocks;		/* __u64[nr_blocks / 64]: block n is bit n % 64 of word n / 64 */
	__u64 nr_blocks;	/* a multiple of 64, or 0 for none */
};

/* A process maps the gigabyte with a 1 GiB leaf. */
#define MMSHIM_GIGABYTE_MAPPED	(1 << 0)

/* Frames that are in none of the four counts are absent or offline. */
struct mmshim_gigabyte {
	__u32 free;
	__u32 movable;
	__u32 unmovable;
	__s32 node;		/* of its first online frame, or -1 */
	/* With MMSHIM_CAP_RESERVE; an item may end before these. */
	__u32 held;		/* in anyone's reserve */
	__u16 free_blocks;	/* that are wholly free */
	__u16 huge_blocks;	/* that are one movable huge page */
	__u32 clean;		/* of the movable: page cache, unmapped and clean */
	__u32 flags;		/* MMSHIM_GIGABYTE_* */
	/* With MMSHIM_CAP_MOVE. Block n is bit n % 64 of word n / 64. */
	__u64 spoilt[8];	/* blocks with an unmovable or absent frame */
};

struct mmshim_frames {
	__u32 size;
	__u32 flags;		/* MMSHIM_POOL_GROUPS, for LIST_POOL only */
	__u32 first;		/* the number of the first gigabyte */
	__u32 item_size;
	__u64 items;		/* out: struct mmshim_gigabyte[nr_items] */
	__u32 nr_items;
	__u32 nr_done;		/* out */
};

/* No flag at all gives the process back to the host's settings. */
#define MMSHIM_GOVERN_NO_KHUGEPAGED	(1 << 0)
/* Whatever the host's mode; at most one of these three. */
#define MMSHIM_GOVERN_FAULT_HUGE	(1 << 1)
#define MMSHIM_GOVERN_FAULT_BASE	(1 << 2)
#define MMSHIM_GOVERN_FAULT_GIGANTIC	(1 << 3)
/* New page tables come from the pool while it has pages. */
#define MMSHIM_GOVERN_POOL_TABLES	(1 << 4)
/*
 * Count the blocks that FAULT_HUGE and FAULT_GIGANTIC grant beyond the host's
 * settings, and grant none that would take the count past a limit.
 */
#define MMSHIM_GOVERN_LIMIT_FAULTS	(1 << 5)
/*
 * Place new shmem mappings where PMDs can map them. Of all the flags, only this
 * one passes through fork and exec, since programs map their segments at once.
 */
#define MMSHIM_GOVERN_ALIGN_SHMEM	(1 << 6)

/* Holds for this address space, until the device's descriptor is closed. */
struct mmshim_govern {
	__u32 size;
	__u32 flags;		/* MMSHIM_GOVERN_* */
	__s32 pidfd;
	__u32 blocks;		/* LIMIT_FAULTS only: the limit; out: the count */
};

/* Drop clean, unmapped page cache rather than copy it. */
#define MMSHIM_EVACUATE_DROP_CLEAN	(1 << 0)
/* Ask our host to move the contents of huge pages. Those are not in copied. */
#define MMSHIM_EVACUATE_TRADE		(1 << 1)

/*
 * Bring the blocks from start to end, within one gigabyte, into the caller's
 * reserve: the free ones first, then the others until max_copied is reached.
 * Their pages go to the first of the targets that has room.
 */
struct mmshim_evacuate {
	__u32 size;
	__u32 flags;		/* MMSHIM_EVACUATE_* */
	__u64 start;		/* frames */
	__u64 end;
	__u64 targets;		/* __u32[nr_targets]: numbers of gigabytes */
	__u32 nr_targets;
	__u32 max_copied;	/* pages; the last block may exceed it */
	__u32 copied;		/* out: pages */
	__u32 dropped;		/* out: pages */
	__u16 held;		/* out: blocks of the range, now */
	__u16 status;		/* out: done so far, or why a block failed */
	__u32 reserved;
};

/* Zero or release the blocks from start to end that the caller holds. */
struct mmshim_blocks {
	__u32 size;
	__u32 flags;		/* none yet */
	__u64 start;		/* frames, within one gigabyte */
	__u64 end;
	__u32 max_blocks;	/* to work on in this call, up to 512 */
	__u16 held;		/* out: blocks of the range, now */
	__u16 zeroed;		/* out: of those */
};

/*
 * Set the number of loose blocks in the caller's reserve on a node. They come
 * from free memory, and serve any 2 MiB fault or promotion.
 */
struct mmshim_reserve {
	__u32 size;
	__u32 flags;		/* none yet */
	__s32 node;
	__u32 blocks;		/* wanted; one call adds at most 512 */
	__u32 max_zeroed;	/* blocks to zero in this call, up to 512 */
	__u32 held;		/* out: loose blocks, now */
	__u32 zeroed;		/* out: of those */
	__u32 reserved;
};

/* Spare PTE tables that a PMD table keeps, one for each anonymous huge entry. */
#define MMSHIM_LEVEL_DEPOSIT	0
#define MMSHIM_LEVEL_PTE	1
#define MMSHIM_LEVEL_PMD	2
#define MMSHIM_LEVEL_PUD	3
/* These two are in neither VmPTE nor PageTables. */
#define MMSHIM_LEVEL_P4D	4
#define MMSHIM_LEVEL_PGD	5

/* The table cannot migrate: a P4D, the PGD, a driver's, or a PMD table that hugetlb shares. */
#define MMSHIM_TABLE_UNMOVABLE	(1 << 0)
/* A PMD table or its deposits, under a 1 GiB leaf. */
#define MMSHIM_TABLE_GIGANTIC	(1 << 1)
/* All that the item counts are in the pool. */
#define MMSHIM_TABLE_POOLED	(1 << 2)

/*
 * Some tables on one node. A child is a lower table or a page of any size, but
 * not the zero page. The children of deposits are their PMD table's huge pages.
 */
struct mmshim_table {
	__u64 addr;		/* the first that it, or its PMD table, covers */
	__u8 level;		/* MMSHIM_LEVEL_* */
	__u8 flags;		/* MMSHIM_TABLE_* */
	__s16 node;
	__u16 count;		/* 1, except for deposits */
	__u16 children;		/* on all nodes */
};

/*
 * Report each page table that covers some address from start to end, after the
 * tables below it. Row i of histograms counts item i's children on each node.
 */
struct mmshim_tables {
	__u32 size;
	__u32 flags;		/* none yet */
	__s32 pidfd;
	__u32 item_size;
	__u64 items;		/* out: struct mmshim_table[nr_items] */
	__u32 nr_items;
	__u32 nr_done;		/* out */
	__u64 start;		/* a region's address, or an earlier next */
	__u64 end;
	__u64 next;		/* out: a cursor; end when finished */
	__u64 histograms;	/* out: __u16[nr_items][nr_nodes] */
	__u32 nr_nodes;		/* up to 1024 */
	__u32 reserved;
};

/* Tables go into the pool, and only those in it are there already. */
#define MMSHIM_MIGRATE_TO_POOL	(1 << 0)

/*
 * The item of a batch that migrates tables. It names a table as the census
 * does, or all the deposits of a PMD table. A call may finish only some items.
 */
struct mmshim_migration {
	__u64 addr;
	__u8 level;		/* MMSHIM_LEVEL_* */
	__u8 reserved;
	__s16 node;		/* where to */
	__u16 status;		/* out: enum mmshim_status */
	__u16 moved;		/* out: tables, whatever the status */
};

/*
 * For resize and list: the blocks that are kept for replicas, and no others.
 * Each node field then holds a group's number. The caller's CPU is the first
 * to write a new block.
 */
#define MMSHIM_POOL_GROUPS	(1 << 0)

/* Change the number of blocks that the pool of page tables has on a node. */
struct mmshim_resize {
	__u32 size;
	__u32 flags;		/* MMSHIM_POOL_GROUPS */
	__s32 node;
	__u32 blocks;		/* wanted; out: now. A call takes up to 64 steps */
};

/* The pool lists these by a struct mmshim_frames, whose first names a block. */
struct mmshim_pooled {
	__u64 frame;
	__s32 node;
	__u32 free;		/* pages */
};

#define MMSHIM_MAX_GROUPS	16
/* A CPU of no group walks the process's own tables. */
#define MMSHIM_NO_GROUP		0xff
/* In place of a node: the blocks that the pool keeps for the replica's group. */
#define MMSHIM_FROM_POOL	(-1)

/* The copy of a process's page tables that one group of CPUs walks. */
struct mmshim_replica {
	__s32 node;		/* in with START, and out: where its tables are */
	__u32 tables;		/* out, as are the rest: all its pages */
	__u64 faults;		/* so far: caused only by the replica */
	__u64 flushes;		/* so far: changes of mappings that it followed */
	__u64 borrowed;		/* so far: entries left pointing at the process's tables */
};

/* Give each group a replica. Those that exist stay if the items are the same. */
#define MMSHIM_REPLICATE_START	(1 << 0)
/* Copy recently used entries ahead of faults, and replace borrowed ones. */
#define MMSHIM_REPLICATE_FILL	(1 << 1)
/* Drop the replicas. It goes with no other flag. */
#define MMSHIM_REPLICATE_STOP	(1 << 2)

/* Item n is about group n. With no flag, a call only reports. */
struct mmshim_replicate {
	__u32 size;
	__u32 flags;		/* MMSHIM_REPLICATE_* */
	__s32 pidfd;
	__u32 item_size;
	__u64 items;		/* struct mmshim_replica[nr_items] */
	__u32 nr_items;
	__u32 nr_done;		/* out: 0 if the process has no replicas */
	__u64 cpus;		/* with START: __u8[nr_cpus], each CPU's group */
	__u32 nr_cpus;
	__u32 max_tables;	/* with START or FILL: pages of each replica */
	__u64 next;		/* with FILL: an address; out: 0 when finished */
	__u16 status;		/* out: done, or why START was refused */
	__u16 reserved[3];
};

/* Zero the pages of free blocks that are not zero yet, from a frame on. */
struct mmshim_scrub {
	__u32 size;
	__u32 flags;		/* none yet */
	__u64 next;		/* out: where to go on; 0 when finished */
	__u32 max_blocks;	/* free ones to look at, from 1 to 512 */
	__u32 blocks;		/* out: looked at */
	__u32 cleared;		/* out: pages */
	__u32 reserved;
};

/*
 * A guest's hypercall. It takes the physical address of some pairs and their
 * number, and returns a bit for each pair whose backing the host has swapped.
 * The upper half of an answer is the call's number; anything else is a refusal.
 */
#define MMSHIM_HC_TRADE		0x6d6d0001
#define MMSHIM_MAX_TRADES	32

/* The first frames of two blocks of a guest. */
struct mmshim_pair {
	__u64 from;
	__u64 to;
};

/* Second-level tables can be placed and counted on the nodes below this. */
#define MMSHIM_GUEST_NODES	31
/* Placements other than a node. Each vCPU uses the replica on its own node. */
#define MMSHIM_GUEST_ANYWHERE	(-1)
#define MMSHIM_GUEST_REPLICATED	(-2)

/* Drop the second-level tables, and have new ones follow the placement. */
#define MMSHIM_GUEST_PLACE	(1 << 0)
/* Replace the credit. */
#define MMSHIM_GUEST_GRANT	(1 << 1)

/* What one node has of a virtual machine. */
struct mmshim_share {
	__u32 tables;		/* without roots, as in SecPageTables */
	__u16 roots;
	__u16 vcpus;		/* that last ran there */
};

/* Query the process's virtual machine. Item n is about node n. What is set lasts until close. */
struct mmshim_guest {
	__u32 size;
	__u32 flags;		/* MMSHIM_GUEST_PLACE, MMSHIM_GUEST_GRANT */
	__s32 pidfd;
	__u32 item_size;
	__u64 items;		/* out: struct mmshim_share[nr_items] */
	__u32 nr_items;
	__u32 nr_done;		/* out */
	__s32 placement;	/* in by flag, and out */
	__u32 credit;		/* the same: pairs that it may still ask to trade */
	__u64 traded;		/* out, as are the rest: pairs so far */
	__u64 refused;
	__u64 throttled;	/* refused for lack of credit */
	__u64 malformed;	/* pairs, or whole calls */
};

/* The numbers carry no size, as the arguments do. 14 is not to be used again. */
#define MMSHIM_IOC_MAGIC	0xBD
#define MMSHIM_IOC_INFO		_IO(MMSHIM_IOC_MAGIC, 0)
#define MMSHIM_IOC_SCAN		_IO(MMSHIM_IOC_MAGIC, 1)
#define MMSHIM_IOC_PROMOTE	_IO(MMSHIM_IOC_MAGIC, 2)
#define MMSHIM_IOC_DEMOTE	_IO(MMSHIM_IOC_MAGIC, 3)
#define MMSHIM_IOC_FRAMES	_IO(MMSHIM_IOC_MAGIC, 4)
#define MMSHIM_IOC_GOVERN	_IO(MMSHIM_IOC_MAGIC, 5)
#define MMSHIM_IOC_EVACUATE	_IO(MMSHIM_IOC_MAGIC, 6)
#define MMSHIM_IOC_ZERO		_IO(MMSHIM_IOC_MAGIC, 7)
#define MMSHIM_IOC_RELEASE	_IO(MMSHIM_IOC_MAGIC, 8)
#define MMSHIM_IOC_RESERVE	_IO(MMSHIM_IOC_MAGIC, 9)
#define MMSHIM_IOC_PLACE	_IO(MMSHIM_IOC_MAGIC, 10)
#define MMSHIM_IOC_ATTACH	_IO(MMSHIM_IOC_MAGIC, 11)
#define MMSHIM_IOC_DETACH	_IO(MMSHIM_IOC_MAGIC, 12)
#define MMSHIM_IOC_MOVE		_IO(MMSHIM_IOC_MAGIC, 13)
#define MMSHIM_IOC_CENSUS	_IO(MMSHIM_IOC_MAGIC, 15)
#define MMSHIM_IOC_MIGRATE_TABLES	_IO(MMSHIM_IOC_MAGIC, 16)
#define MMSHIM_IOC_RESIZE_POOL	_IO(MMSHIM_IOC_MAGIC, 17)
#define MMSHIM_IOC_LIST_POOL	_IO(MMSHIM_IOC_MAGIC, 18)
#define MMSHIM_IOC_SCRUB	_IO(MMSHIM_IOC_MAGIC, 19)
#define MMSHIM_IOC_GUEST	_IO(MMSHIM_IOC_MAGIC, 20)
#define MMSHIM_IOC_REPLICATE	_IO(MMSHIM_IOC_MAGIC, 21)
#define MMSHIM_IOC_ANCHOR	_IO(MMSHIM_IOC_MAGIC, 22)

#endif /* _UAPI_LINUX_MMSHIM_H */
