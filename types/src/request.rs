//! The bounded batches that a backend carries out, and their results.

use std::time::Duration;

use strum::{IntoStaticStr, VariantNames};

use crate::{
    Block, GrowthSample, GuestCensus, GuestRequest, LayoutSlice, Measurement, MigratedToNode,
    MoveRequest, MoveResult, Node, Region, RegionSample, ReplicaCensus, ReplicaRequest, ScanResult,
    TableCensus, TableCursor, TableMove, TablesMoved, VcpuNodes, VmaExclusion,
};

/// One address space, or one object. `exec` or PID reuse gives a new address space.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ProcessId {
    /// Never reused, and rising with the order of discovery.
    pub generation: u64,
    pub pid: i32,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Request {
    /// Report about `limit` occupied regions, starting at `from`. Changes nothing.
    Scan {
        from: Region,
        limit: usize,
    },
    /// Clear the accessed bits of these regions, which are in address order. Clearing may split a
    /// PTE-mapped large folio.
    ClearAccessed(Vec<Region>),
    /// As [`Self::ClearAccessed`], but skip the regions where clearing would split a folio.
    ClearAccessedNoSplit(Vec<Region>),
    /// Read the accessed bits of these regions, which are in address order.
    ReadAccessed(Vec<Region>),
    /// Read the process's PMU counters, or else probe these regions, which are in address order.
    MeasureOverhead {
        regions: Vec<Region>,
        window: Duration,
        /// Skip the regions that [`Self::ClearAccessedNoSplit`] skips.
        no_split: bool,
    },
    /// Close the process's PMU counters, until the next measurement.
    StopCounting,
    Promote(Vec<PromotionRequest>),
    /// Look for zero-filled base pages in these huge pages. Changes nothing.
    CountZeroes(Vec<Region>),
    /// As [`Self::CountZeroes`], but read every page and never extrapolate from a sample.
    CountAllZeroes(Vec<Region>),
    /// Split these huge pages, and free their zero-filled base pages where the kernel can.
    Demote(Vec<Region>),
    /// Look for PTE-mapped huge pages in these regions. Changes nothing.
    FindPartial(Vec<Region>),
    /// Split the PTE-mapped huge pages in these regions, which frees their unmapped parts.
    SplitPartial(Vec<Region>),
    /// The override lasts until the next one, or until the backend is dropped.
    OverrideThp(ThpOverride),
    /// Migrate these huge pages into blocks of the reserve.
    Place(Vec<Placement>),
    /// Map the gigabyte that starts here as one page. Its huge pages must be contiguous already.
    Attach(Region),
    /// Map the 1 GiB page that starts here as 512 huge pages again.
    Detach(Region),
    /// Report where about `limit` occupied regions lie, starting at `from`. Changes nothing.
    Locate {
        from: Region,
        limit: usize,
    },
    Move(MoveRequest),
    /// Report one slice of the process's page tables. Changes nothing.
    CountTables(TableCursor),
    MigrateTables(Vec<TableMove>),
    /// As [`Self::MigrateTables`], into the page-table pool.
    PoolTables(Vec<TableMove>),
    /// As [`Self::Place`], in a guest: the hypervisor moves the contents where it agrees to.
    Trade(Vec<Placement>),
    /// Report on the process's virtual machine, and apply the request's changes to it.
    Guest(GuestRequest),
    Replicate(ReplicaRequest),
    /// Report the node on which each vCPU of the process's guest last ran. Changes nothing.
    LocateVcpus,
    /// Migrate the pages of each region to the node given with it.
    MigrateToNode(Vec<(Region, Node)>),
    /// Map these huge pages of an object by PMDs, in each process that maps them by PTEs.
    Remap(Vec<Region>),
    /// Report how far these regions, which are in address order, have filled. Changes nothing.
    WatchGrowth(Vec<Region>),
    /// Give each of these empty regions a zeroed huge page, with its accessed bit clear. The reply
    /// is [`Reply::Promoted`], and reports no filled holes, since the program may yet fill them.
    Prefault(Vec<Region>),
}

impl Request {
    /// Whether the request is part of watching a process, as opposed to an action or its preparation.
    pub fn is_monitoring(&self) -> bool {
        matches!(
            self,
            Self::Scan { .. }
                | Self::ClearAccessed(_)
                | Self::ClearAccessedNoSplit(_)
                | Self::ReadAccessed(_)
                | Self::MeasureOverhead { .. }
                | Self::StopCounting
                | Self::FindPartial(_)
                | Self::Locate { .. }
                | Self::CountTables(_)
                | Self::LocateVcpus
        )
    }
}

/// Overrides the host's THP settings for one process. The default overrides nothing.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct ThpOverride {
    /// The daemon promotes instead, and for that the kernel also aligns new shared mappings.
    pub excludes_khugepaged: bool,
    pub fault: Option<FaultSize>,
    /// New page tables come from the pool.
    pub pools_tables: bool,
    /// The most regions that `fault` makes huge, counted since there was last no limit.
    pub fault_limit: Option<u32>,
}

impl ThpOverride {
    pub fn grants_huge_faults(self) -> bool {
        matches!(self.fault, Some(FaultSize::Huge | FaultSize::Gigantic))
    }
}

/// The page size at first touch.
#[derive(Clone, Copy, Debug, PartialEq, Eq, IntoStaticStr)]
pub enum FaultSize {
    #[strum(serialize = "4KiB")]
    Base,
    #[strum(serialize = "2MiB")]
    Huge,
    /// A 1 GiB page while the reserve has one, and a 2 MiB page otherwise.
    #[strum(serialize = "1GiB")]
    Gigantic,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PromotionRequest {
    pub region: Region,
    /// Refuse if the region has more holes than this by now.
    pub max_holes: u16,
    /// Whether the kernel may reclaim memory to allocate the huge page. A stock kernel always may.
    pub may_reclaim: bool,
    pub site: Destination,
    /// Whether an object's pages may come to be charged to another cgroup than now.
    pub may_move_charge: bool,
}

/// Where to allocate a huge page.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Destination {
    Anywhere,
    /// A block of the reserve.
    Held(Block),
    /// This block if it is available, or else any. Pages that are in place already are not copied.
    Preferred(Block),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Placement {
    pub region: Region,
    pub block: Block,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Reply {
    Scanned(ScanResult),
    /// The regions whose bits are now clear.
    Cleared(Vec<Region>),
    /// Leaves out regions that have become empty.
    Read(Vec<RegionSample>),
    Measured(Measurement),
    /// One result for each region, as also in `Zeroes`, `Demoted` and `Placed`.
    Promoted(Vec<ActionResult>),
    Zeroes(Vec<ZeroCount>),
    Demoted(Vec<ActionResult>),
    Placed(Vec<ActionResult>),
    Attached(ActionResult),
    Detached(ActionResult),
    /// `None` if the daemon may not read page frame numbers.
    Located(Option<LayoutSlice>),
    /// The backend may stop before the last region.
    Moved(Vec<MoveResult>),
    Tables(TableCensus),
    TablesMoved(TablesMoved),
    /// `None` if the process runs no virtual machine.
    Guest(Option<GuestCensus>),
    ThpOverridden,
    Failed(Failure),
    Replicas(ReplicaCensus),
    Vcpus(VcpuNodes),
    MigratedToNode(MigratedToNode),
    /// The reply to an override with a `fault_limit`: how many huge faults have been granted.
    FaultsGranted(u32),
    /// Leaves out the regions with no PTE-mapped huge page.
    Partial(Vec<PartialPages>),
    PartialSplit(Vec<ActionResult>),
    CountingStopped,
    /// The number of page tables that were replaced by PMDs.
    Remapped(u32),
    /// Leaves out the regions that cannot be prefaulted because of their mapping.
    Growth(Vec<GrowthSample>),
}

/// A region's huge pages that have lost their PMD mapping, as when the process has unmapped a
/// part. Each huge page stays allocated and charged whole until it is split.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PartialPages {
    pub region: Region,
    /// The subpages that no process maps, and that RSS therefore does not show.
    pub stranded: u16,
    /// Another process also maps each of the huge pages, so the kernel will not split them.
    pub shared: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ActionResult {
    pub region: Region,
    /// The pages that a promotion filled or a demotion freed, as the page tables show afterwards.
    /// For a move, the pages that were traded rather than copied.
    pub outcome: Result<u16, Refusal>,
    pub took: Duration,
}

impl ActionResult {
    /// An action normally takes about 2 ms.
    pub const STALL: Duration = Duration::from_millis(500);

    /// Whether the kernel had to reclaim or compact.
    pub fn stalled(&self) -> bool {
        self.took >= Self::STALL
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ZeroCount {
    pub region: Region,
    /// The zero-filled base pages, which may be extrapolated from a sample.
    pub pages: Result<u16, Refusal>,
}

/// Why one item of a batch was not carried out.
#[derive(Clone, Copy, Debug, PartialEq, Eq, IntoStaticStr, VariantNames)]
#[strum(serialize_all = "kebab-case")]
pub enum Refusal {
    AlreadyHuge,
    NotHuge,
    Unmapped,
    #[strum(serialize = "sparse")]
    TooSparse,
    Shared,
    Swapped,
    /// A page is pinned, or otherwise referenced by the kernel.
    Pinned,
    /// The region is locked by `mlock`.
    Locked,
    Unreadable,
    #[strum(transparent)]
    Excluded(VmaExclusion),
    ThpDisabled,
    #[strum(serialize = "fragmented")]
    NoHugePageFree,
    CgroupFull,
    /// The huge pages of a gigabyte are not physically contiguous.
    Scattered,
    /// The kernel has taken the block back from the reserve.
    #[strum(serialize = "reserve-taken")]
    NotHeld,
    Unmovable,
    /// The process's cpuset or memory policy forbids that node.
    WrongNode,
    Cancelled,
    /// The kernel gave no usable reason, or claimed a success that it does not show.
    Unexplained,
    /// A huge page would make the region's `MADV_FREE` pages dirty again.
    LazyFree,
    /// The region's NUMA node could supply a huge page only by reclaim.
    NodeFull,
    /// Some pages of a file are not in the page cache, and a collapse would read them.
    NotCached,
    /// A file has dirty pages, which a collapse would write back.
    Dirty,
    /// A process that the daemon does not know maps the pages too.
    OtherMapper,
    /// The pages are charged to another cgroup than the one that a collapse would charge.
    OtherCgroup,
    /// The program has reached a region that was to be prefaulted.
    Occupied,
}

impl Refusal {
    pub fn all_names() -> impl Iterator<Item = &'static str> {
        let own = Self::VARIANTS.iter().filter(|name| **name != "excluded");
        own.chain(VmaExclusion::VARIANTS).copied()
    }
}

/// Why a whole request was not carried out.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Failure {
    /// The process has exited or called `exec`.
    Gone,
    Denied,
    Other(String),
}
