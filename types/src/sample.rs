//! What a backend sees in an address space.

use std::time::Duration;

use strum::{IntoStaticStr, VariantNames};

use crate::{Bytes, Node, NodeSet, ObjectKind, PAGES_PER_REGION, Region, Span};

/// What the accessed bits of a region say.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Access {
    /// Pages touched since the bits were cleared. A huge page has one bit: all or none.
    Touched(u16),
    /// Reading the bits is costly, and was not requested.
    #[default]
    NotRead,
    /// The bits cannot be read or cleared, or would miss accesses, such as a KVM guest's.
    Unknowable,
}

/// A property of a VMA that rules out promotion.
#[derive(Clone, Copy, Debug, PartialEq, Eq, IntoStaticStr, VariantNames)]
#[strum(serialize_all = "kebab-case")]
pub enum VmaExclusion {
    #[strum(serialize = "madv-nohugepage")]
    NoHugePage,
    Stack,
    Userfaultfd,
    ReadOnly,
    /// The VMA lacks `MADV_HUGEPAGE`, under `PR_THP_DISABLE_EXCEPT_ADVISED`.
    NotAdvised,
    /// The address and the file offset differ modulo 2 MiB, so no PMD can map the region.
    Misaligned,
    /// A file is mapped shared and writable, where one store would dirty a whole huge page.
    WritableFile,
}

/// One region of private anonymous memory, or of an object. Counts are in 4 KiB pages.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct RegionSample {
    pub region: Region,
    pub huge: bool,
    /// Pages with a frame of their own. Mappings of the zero page are holes, and so are `MADV_FREE`
    /// base pages.
    pub resident: u16,
    /// Resident pages that are also mapped elsewhere.
    pub shared: u16,
    /// Whether KSM made the shared pages, rather than `fork`.
    pub merged: bool,
    pub swapped: u16,
    /// The region is locked by `mlock`.
    pub locked: bool,
    pub access: Access,
    /// Pairs of adjacent pages of which exactly one was touched.
    pub edges: u16,
    pub exclusion: Option<VmaExclusion>,
    /// The node of most of the region's pages. Only the patched kernel reports `node`,
    /// `heads_gigabyte` and `gigantic`.
    pub node: Option<Node>,
    /// The region begins an aligned gigabyte of its VMA that could be one page.
    pub heads_gigabyte: bool,
    /// The region is part of a 1 GiB page.
    pub gigantic: bool,
    /// Pages freed with `MADV_FREE`, and not written since.
    pub lazy_free: u16,
    /// An object's page is huge, and some process still maps it by PTEs.
    pub is_pte_mapped: bool,
}

impl RegionSample {
    pub fn private(region: Region, resident: u16, access: Access) -> Self {
        Self { region, resident, access, ..Self::default() }
    }

    /// The sample with `pages` of its resident pages counted as lazily freed.
    pub const fn with_lazy_free(self, pages: u16) -> Self {
        let resident = if self.huge { self.resident } else { self.resident.saturating_sub(pages) };
        Self { resident, lazy_free: pages, ..self }
    }

    /// The pages that the region adds to RSS.
    pub const fn mapped(&self) -> u16 {
        if self.huge { self.resident } else { self.resident.saturating_add(self.lazy_free) }
    }

    pub const fn holes(&self) -> u16 {
        PAGES_PER_REGION.saturating_sub(self.resident)
    }
}

/// A region near the place where a process grows. It may be empty.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct GrowthSample {
    pub region: Region,
    pub huge: bool,
    pub resident: u16,
    pub is_touched: bool,
    /// An unbiased estimate of the zero-filled pages, if the region is full and touched.
    pub zeroes: Option<u16>,
}

/// The kernel's totals and flags for a process.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Footprint {
    pub anonymous: Bytes,
    pub file: Bytes,
    pub shared_memory: Bytes,
    pub hugetlb: Bytes,
    /// The user-mode CPU time of all the process's threads.
    pub cpu_time: Duration,
    pub thp_disabled: bool,
    /// A thread has a real-time policy, or runs on an isolated or `nohz_full` CPU.
    pub real_time: bool,
    /// The nodes on which the threads last ran, and the nodes on which the cpuset allows memory.
    /// Both sets are empty on a host with one node.
    pub running_on: NodeSet,
    pub memory_allowed: NodeSet,
    /// The vCPUs of the KVM guest that the process runs.
    pub vcpus: u16,
    /// The main thread has exited, so this kernel refuses `process_madvise` on the process.
    pub is_unadvisable: bool,
    pub page_tables: Bytes,
    /// Set for an object that this kernel can put on huge pages. An object's CPU time is the sum
    /// of its mappers', and it has each flag that one of them has.
    pub object: Option<ObjectKind>,
}

/// One slice of an address space.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ScanResult {
    /// The span of the last slice ends at [`Region::END`].
    pub span: Span,
    /// The occupied regions, in address order. Any other region of the span is empty.
    pub regions: Vec<RegionSample>,
    pub footprint: Footprint,
    /// The mappings that look like a guest's RAM, in the order of the guest's own addresses.
    pub guest_ram: Vec<Span>,
}
