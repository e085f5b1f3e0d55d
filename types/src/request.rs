//! The bounded batches that a backend carries out, and their results.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::{
    Block, GuestCensus, GuestRequest, LayoutSlice, Measurement, MigratedToNode, MoveRequest,
    MoveResult, Node, Region, RegionSample, ReplicaCensus, ReplicaRequest, ScanResult, TableCensus,
    TableCursor, TableMove, TablesMoved, VcpuNodes, VmaExclusion,
};

/// One address space. `exec` or PID reuse gives a new one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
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
    /// Regions are in address order. Clearing may split a large folio that base entries map.
    ClearAccessed(Vec<Region>),
    /// The same, less the regions where it would.
    ClearAccessedNoSplit(Vec<Region>),
    /// Regions are in address order.
    ReadAccessed(Vec<Region>),
    /// Read the process's PMU counters, or else probe these regions, which are in address order.
    MeasureOverhead {
        regions: Vec<Region>,
        window: Duration,
        /// As for [`Self::ClearAccessedNoSplit`].
        no_split: bool,
    },
    /// Close its PMU counters, until the next measurement.
    StopCounting,
    Promote(Vec<PromotionRequest>),
    /// Look for zero-filled base pages in these huge pages. Changes nothing.
    CountZeroes(Vec<Region>),
    /// The same, never by a sample.
    CountAllZeroes(Vec<Region>),
    /// Split these huge pages, and free their zero-filled base pages where the kernel can.
    Demote(Vec<Region>),
    /// Look in these regions for huge pages that base entries map. Changes nothing.
    FindPartial(Vec<Region>),
    /// Split those, which frees the parts that nothing maps.
    SplitPartial(Vec<Region>),
    /// Holds until the next one, or until the backend is dropped.
    OverrideThp(ThpOverride),
    /// Move these huge pages into blocks of our reserve.
    Place(Vec<Placement>),
    /// Map the gigabyte that starts here as one page. Its huge pages must lie in order already.
    Attach(Region),
    /// Map it as 512 huge pages again.
    Detach(Region),
    /// Report where about `limit` occupied regions lie, starting at `from`. Changes nothing.
    Locate {
        from: Region,
        limit: usize,
    },
    Move(MoveRequest),
    /// Report one slice of its page tables. Changes nothing.
    CountTables(TableCursor),
    MigrateTables(Vec<TableMove>),
    /// As [`Self::MigrateTables`], into the pool.
    PoolTables(Vec<TableMove>),
    /// As [`Self::Place`], with our host moving the contents where it will.
    Trade(Vec<Placement>),
    /// Look at its virtual machine.
    Guest(GuestRequest),
    Replicate(ReplicaRequest),
    /// Report the node that each vCPU of its virtual machine ran on last. Changes nothing.
    LocateVcpus,
    /// Move the pages of each region to its node.
    MigrateToNode(Vec<(Region, Node)>),
}

/// What the kernel may do to a process by itself. The default leaves it to the host's settings.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct ThpOverride {
    pub excludes_khugepaged: bool,
    pub fault: Option<FaultSize>,
    /// New page tables come from the pool.
    pub pools_tables: bool,
    /// The most regions that `fault` makes huge, counted since there was last no limit.
    pub fault_limit: Option<u32>,
}

/// The page size at first touch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FaultSize {
    Base,
    Huge,
    /// While the reserve has a gigabyte, and huge otherwise.
    Gigantic,
}

impl FaultSize {
    pub const fn name(self) -> &'static str {
        match self {
            Self::Base => "4KiB",
            Self::Huge => "2MiB",
            Self::Gigantic => "1GiB",
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PromotionRequest {
    pub region: Region,
    /// Refuse if the region has more holes than this by now.
    pub max_holes: u16,
    /// Whether the kernel may evict other memory for it. A stock kernel always may.
    pub may_reclaim: bool,
    pub site: Destination,
}

/// Where to make a huge page.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Destination {
    Anywhere,
    /// A block of our reserve.
    Held(Block),
    /// With no copy if its pages lie there already, and anywhere if the block cannot be had.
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
    /// One for each region, here and in the next three.
    Promoted(Vec<ActionResult>),
    Zeroes(Vec<ZeroCount>),
    Demoted(Vec<ActionResult>),
    Placed(Vec<ActionResult>),
    Attached(ActionResult),
    Detached(ActionResult),
    /// `None` without the right to see frames.
    Located(Option<LayoutSlice>),
    /// It may stop before the last region.
    Moved(Vec<MoveResult>),
    Tables(TableCensus),
    TablesMoved(TablesMoved),
    /// `None` if it has no virtual machine.
    Guest(Option<GuestCensus>),
    ThpOverridden,
    Failed(Failure),
    Replicas(ReplicaCensus),
    Vcpus(VcpuNodes),
    MigratedToNode(MigratedToNode),
    /// ThpOverridden with a limit on faults, of which so many have been granted.
    FaultsGranted(u32),
    /// Leaves out the regions that hold none.
    Partial(Vec<PartialPages>),
    PartialSplit(Vec<ActionResult>),
    CountingStopped,
}

/// What is left in a region of huge pages that have lost their huge mapping, as when their owner
/// has released a part. Each stays allocated and charged whole until it is split.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PartialPages {
    pub region: Region,
    /// Their base pages that no process maps, and that RSS therefore does not show.
    pub stranded: u16,
    /// Another process maps each of them too, so the kernel will not split them.
    pub shared: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ActionResult {
    pub region: Region,
    /// The pages that a promotion filled or a demotion freed, as the page tables show afterwards.
    /// Of a move, those that were traded rather than copied.
    pub outcome: Result<u16, Refusal>,
    pub took: Duration,
}

impl ActionResult {
    /// An action takes about 2 ms. One this slow had to reclaim or compact.
    pub fn stalled(&self) -> bool {
        self.took >= Duration::from_millis(500)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ZeroCount {
    pub region: Region,
    /// May be extrapolated from a sample.
    pub pages: Result<u16, Refusal>,
}

/// Why one item of a batch was not carried out.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Refusal {
    AlreadyHuge,
    NotHuge,
    Unmapped,
    TooSparse,
    Shared,
    Swapped,
    /// Pinned or otherwise referenced by the kernel.
    Pinned,
    /// By `mlock`.
    Locked,
    Unreadable,
    Excluded(VmaExclusion),
    ThpDisabled,
    NoHugePageFree,
    CgroupFull,
    /// The huge pages of a gigabyte do not lie in order.
    Scattered,
    /// The kernel has taken the block back from our reserve.
    NotHeld,
    Unmovable,
    /// The process's cpuset or memory policy forbids that node.
    WrongNode,
    Cancelled,
    /// The kernel gave no usable reason, or claimed a success that it does not show.
    Unexplained,
    /// A huge page would make its lazily freed pages dirty again.
    LazyFree,
    /// Its NUMA node could give a huge page only by evicting.
    NodeFull,
}

impl Refusal {
    pub const ALL: [Self; 25] = [
        Self::AlreadyHuge,
        Self::NotHuge,
        Self::Unmapped,
        Self::TooSparse,
        Self::Shared,
        Self::Swapped,
        Self::Pinned,
        Self::Locked,
        Self::Unreadable,
        Self::Excluded(VmaExclusion::NoHugePage),
        Self::Excluded(VmaExclusion::Stack),
        Self::Excluded(VmaExclusion::Userfaultfd),
        Self::Excluded(VmaExclusion::ReadOnly),
        Self::ThpDisabled,
        Self::NoHugePageFree,
        Self::CgroupFull,
        Self::Scattered,
        Self::NotHeld,
        Self::Unmovable,
        Self::WrongNode,
        Self::Cancelled,
        Self::Unexplained,
        Self::Excluded(VmaExclusion::NotAdvised),
        Self::LazyFree,
        Self::NodeFull,
    ];

    pub const fn name(self) -> &'static str {
        match self {
            Self::AlreadyHuge => "already-huge",
            Self::NotHuge => "not-huge",
            Self::Locked => "locked",
            Self::Unreadable => "unreadable",
            Self::Unmapped => "unmapped",
            Self::TooSparse => "sparse",
            Self::Shared => "shared",
            Self::Swapped => "swapped",
            Self::Pinned => "pinned",
            Self::Excluded(VmaExclusion::NoHugePage) => "madv-nohugepage",
            Self::Excluded(VmaExclusion::Stack) => "stack",
            Self::Excluded(VmaExclusion::Userfaultfd) => "userfaultfd",
            Self::Excluded(VmaExclusion::ReadOnly) => "read-only",
            Self::Excluded(VmaExclusion::NotAdvised) => "not-advised",
            Self::LazyFree => "lazy-free",
            Self::NodeFull => "node-full",
            Self::ThpDisabled => "thp-disabled",
            Self::NoHugePageFree => "fragmented",
            Self::CgroupFull => "cgroup-full",
            Self::Scattered => "scattered",
            Self::NotHeld => "reserve-taken",
            Self::Unmovable => "unmovable",
            Self::WrongNode => "wrong-node",
            Self::Cancelled => "cancelled",
            Self::Unexplained => "unexplained",
        }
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
