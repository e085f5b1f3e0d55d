//! What a test can ask of `test-subject`. Regions are counted from the start of its arena.

use std::ops::Range;

use serde::{Deserialize, Serialize};

/// The same in every subject, so that a stale address would hit something after `exec`.
pub const ARENA_START: u64 = 0x2000_0000_0000;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Order {
    /// Maps the arena, untouched.
    Reserve {
        regions: u64,
    },
    /// Writes the first `pages` pages of each region, as base pages.
    Fill {
        regions: Range<u64>,
        pages: u64,
    },
    /// The same, from a thread that ran from the start, or from a new one.
    FillInThread {
        regions: Range<u64>,
        is_new: bool,
    },
    /// As `Fill`, but leaves the page size to the host and to earlier advice.
    Touch {
        regions: Range<u64>,
        pages: u64,
    },
    /// Writes the first word of each region again.
    Rewrite(Range<u64>),
    /// Reads the rest, which maps the zero page there.
    ReadHoles(Range<u64>),
    /// Frees all but the first `keep` pages of each region.
    Purge {
        regions: Range<u64>,
        keep: u64,
    },
    /// The same, with `MADV_FREE`.
    FreeLazily {
        regions: Range<u64>,
        keep: u64,
    },
    /// Moves the regions with `mremap`, so that the first is `to`.
    Remap {
        regions: Range<u64>,
        to: u64,
    },
    /// The same to a page that starts no region. They are not verified there.
    RemapUnaligned {
        regions: Range<u64>,
        to: u64,
    },
    /// Unmaps all but the first `keep` pages of each region.
    UnmapTails {
        regions: Range<u64>,
        keep: u64,
    },
    /// Maps shared anonymous memory over these regions.
    Share(Range<u64>),
    /// Attaches a new SysV segment as the arena.
    Attach {
        regions: u64,
    },
    /// Maps a file as the arena, from its page `first_page` on.
    MapObject {
        path: std::path::PathBuf,
        regions: u64,
        first_page: u64,
        how: Mapped,
    },
    /// Makes a shared mapping of so many regions and a page where the kernel likes, and fills it.
    /// Replies with its address.
    MapAnywhere {
        regions: u64,
        is_sysv: bool,
    },
    /// Takes the first `pages` pages of each region to hold data already, and reads them.
    Adopt {
        regions: Range<u64>,
        pages: u64,
    },
    /// Drops its own mappings of the first `pages` pages of each region of shared memory.
    DropHeads {
        regions: Range<u64>,
        pages: u64,
    },
    /// As `Purge`, in shared memory.
    Punch {
        regions: Range<u64>,
        keep: u64,
    },
    /// Maps these regions of shared memory by PTEs, even where their pages are huge.
    MapByPtes(Range<u64>),
    /// Makes the regions executable and read-only.
    Seal(Range<u64>),
    /// Replies 0 if `MADV_COLLAPSE` on the region gives `EINVAL`.
    TryCollapse(u64),
    /// From now on, keeps reading every filled page of these regions and of no other.
    Heat(Vec<u64>),
    /// From now on, does this without a pause.
    Work(Work),
    Advise {
        regions: Range<u64>,
        advice: i32,
    },
    Unmap(u64),
    /// Holds a kernel reference on the region's first page.
    Pin(u64),
    /// Drops all such references.
    Unpin,
    Lock(Range<u64>),
    RegisterUserfaultfd(Range<u64>),
    DisableThp(bool),
    /// Replies 1 if the kernel has `PR_THP_DISABLE_EXCEPT_ADVISED`.
    DisableThpExceptAdvised,
    /// Runs a thread on these regions as its stack, with a guard marker at the bottom, as glibc 2.42
    /// makes one. Replies 1 if the kernel has such markers.
    StackWithMarker(Range<u64>),
    /// The other threads go on, and take no more orders.
    ExitMainThread,
    /// Creates a virtual machine with no vCPU, which registers an MMU notifier as a GPU's driver does.
    RegisterNotifier,
    /// One thread only, and not the main one.
    RunInRealTime,
    /// Replies with the PID of a child that only waits.
    Fork,
    EndFork,
    /// Starts threads. The first `deep` of them fill their stacks and keep them hot.
    Threads {
        count: usize,
        deep: usize,
    },
    /// Forks this many children, one after the other. A few live long enough to be seen.
    Churn(usize),
    /// Maps and reads this many regions of a file, shared.
    MapShared {
        path: std::path::PathBuf,
        regions: u64,
    },
    /// Maps and fills this many hugetlb pages.
    MapHugetlb(u64),
    /// Writes the same to every page, which KSM then merges. They are not verified.
    FillAlike(Range<u64>),
    /// Runs a KVM guest that keeps reading the first regions of the arena.
    RunGuest(u64),
    /// One with a vCPU on each of these CPUs, which reads a page of each region.
    RunWideGuest {
        regions: u64,
        cpus: Vec<u64>,
    },
    /// Takes this many regions of memory, and keeps a locked page in each physical 2 MiB of them.
    Fragment(u64),
    /// Takes this many regions of memory, and frees so many hundredths of its pages in random order.
    /// The rest stays, as movable pages.
    Scatter {
        regions: u64,
        percent_freed: u64,
    },
    Rename(Vec<u8>),
    /// Starts over, in a new address space.
    Exec,
    /// Checks every byte that was written or left zero. Replies with the number of pages checked.
    Verify,
    /// Checks only what was written.
    VerifyData,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum Mapped {
    Writable,
    ReadOnly,
    /// Private and executable.
    AsCode,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub enum Work {
    #[default]
    Nothing,
    /// Reads the first regions of the arena at random, or each cache line in order.
    Walk(u64),
    Stream(u64),
    /// Reads one word of each, which keeps huge pages hot at little cost.
    Tap(u64),
    /// Writes to one zero page after another, checks that the write has held, and zeroes it again.
    Scribble,
    /// Takes all access to the first page away, gives it back and reads it, over and over.
    Reprotect,
}
