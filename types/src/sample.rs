//! What a backend sees in an address space.

use std::time::Duration;

use crate::{Bytes, Node, NodeSet, PAGES_PER_REGION, Region, Span};

/// What the accessed bits of a region say.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Access {
    /// Pages touched since the bits were cleared. A huge page has one bit: all or none.
    Touched(u16),
    /// Reading them is costly, and was not asked for.
    NotRead,
    /// They cannot be read or cleared, or would miss accesses, such as a KVM guest's.
    Unknowable,
}

/// A property of a mapping that rules out promotion.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum VmaExclusion {
    NoHugePage,
    Stack,
    Userfaultfd,
    ReadOnly,
    /// It lacks `MADV_HUGEPAGE`, under `PR_THP_DISABLE_EXCEPT_ADVISED`.
    NotAdvised,
}

/// One region of private anonymous memory. Counts are in 4 KiB pages.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RegionSample {
    pub region: Region,
    pub huge: bool,
    /// Backed by memory of its own: mappings of the zero page are holes, and so are lazily freed
    /// base pages.
    pub resident: u16,
    /// Resident, and mapped elsewhere too.
    pub shared: u16,
    /// Whether KSM made the shared pages, rather than `fork`.
    pub merged: bool,
    pub swapped: u16,
    /// By `mlock`.
    pub locked: bool,
    pub access: Access,
    /// Neighbouring pages of which exactly one was touched.
    pub edges: u16,
    pub exclusion: Option<VmaExclusion>,
    /// Of most of its pages. Only the patched kernel tells this and the next two.
    pub node: Option<Node>,
    /// It begins an aligned gigabyte of its mapping that could be one page.
    pub heads_gigabyte: bool,
    /// It is part of a 1 GiB page.
    pub gigantic: bool,
    /// Given up with `MADV_FREE`, and not written since.
    pub lazy_free: u16,
}

impl RegionSample {
    /// A region of base pages that nothing else maps.
    pub const fn private(region: Region, resident: u16, access: Access) -> Self {
        Self {
            region,
            huge: false,
            resident,
            shared: 0,
            merged: false,
            swapped: 0,
            locked: false,
            edges: 0,
            access,
            exclusion: None,
            node: None,
            heads_gigabyte: false,
            gigantic: false,
            lazy_free: 0,
        }
    }

    /// So many of its resident pages have turned out to be lazily freed.
    pub const fn with_lazy_free(self, pages: u16) -> Self {
        let resident = if self.huge { self.resident } else { self.resident.saturating_sub(pages) };
        Self { resident, lazy_free: pages, ..self }
    }

    /// What it adds to RSS.
    pub const fn mapped(&self) -> u16 {
        if self.huge { self.resident } else { self.resident.saturating_add(self.lazy_free) }
    }

    pub const fn holes(&self) -> u16 {
        PAGES_PER_REGION.saturating_sub(self.resident)
    }
}

/// The kernel's totals and flags for a process.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Footprint {
    pub anonymous: Bytes,
    pub file: Bytes,
    pub shared_memory: Bytes,
    pub hugetlb: Bytes,
    /// Of all its threads, in user mode.
    pub cpu_time: Duration,
    pub thp_disabled: bool,
    /// A thread has a real-time policy, or runs on an isolated or `nohz_full` CPU.
    pub real_time: bool,
    /// Where its threads ran last, and where its cpuset allows memory. Empty on a host with one node.
    pub running_on: NodeSet,
    pub memory_allowed: NodeSet,
    /// Of the KVM guest that it runs.
    pub vcpus: u16,
    /// Its main thread has exited, and so this kernel takes no advice about its memory.
    pub is_unadvisable: bool,
}

/// One slice of an address space.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ScanResult {
    /// Ends at [`Region::END`] when the slice is the last.
    pub span: Span,
    /// In address order. Any other region of the span is empty.
    pub regions: Vec<RegionSample>,
    pub footprint: Footprint,
    /// The mappings that look like a guest's RAM, in the order of the guest's own addresses.
    pub guest_ram: Vec<Span>,
}
