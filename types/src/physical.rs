//! Physical memory, and the requests that concern it rather than a process.

use std::fmt;
use std::ops::Range;

use crate::{
    Bytes, Cpu, Failure, Frame, FreePagesZeroed, GroupBlock, GroupResize, PAGES_PER_REGION,
    PooledBlock, REGIONS_PER_GIGABYTE, Refusal, Transfer,
};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Node(pub u16);

impl fmt::Display for Node {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// The number of an aligned 2 MiB of frames.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Block(pub u64);

impl Block {
    pub const fn containing(frame: Frame) -> Self {
        Self(frame.0 / PAGES_PER_REGION as u64)
    }

    pub const fn start(self) -> Frame {
        Frame(self.0 * PAGES_PER_REGION as u64)
    }
}

/// The number of an aligned gigabyte of physical addresses.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct GigabyteId(pub u32);

impl GigabyteId {
    pub const fn block(self, index: u16) -> Block {
        Block(self.0 as u64 * REGIONS_PER_GIGABYTE as u64 + index as u64)
    }

    pub const fn blocks(self) -> Range<Block> {
        self.block(0)..self.block(REGIONS_PER_GIGABYTE)
    }
}

/// What one gigabyte of physical addresses holds. Whatever is not counted here is not RAM.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Gigabyte {
    pub node: Option<Node>,
    pub free: Bytes,
    pub movable: Bytes,
    pub unmovable: Bytes,
    /// Memory in the reserve of this daemon or another.
    pub held: Bytes,
    /// The part of `movable` that is clean page cache, and could be dropped.
    pub clean: Bytes,
    /// A process maps the gigabyte as one 1 GiB page.
    pub is_mapped: bool,
    /// A bit for each block with an unmovable or absent frame. Only the patched kernel sets these.
    pub unmovable_blocks: [u64; 8],
}

/// Adjacent blocks of one node. The range may have holes.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct NodeRange {
    pub node: Node,
    pub blocks: Range<Block>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Census {
    /// Every gigabyte, indexed by [`GigabyteId`].
    pub gigabytes: Vec<Gigabyte>,
    pub zones: Vec<NodeRange>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum FrameRequest {
    /// Report what each gigabyte holds. Changes nothing.
    Count,
    Evacuate(EvacuationStep),
    /// Zero up to `blocks` more of the reserve's blocks in this gigabyte.
    Zero {
        gigabyte: GigabyteId,
        blocks: u16,
    },
    Release(GigabyteId),
    /// Reserve `blocks` single blocks for faults and promotions, and zero up to `zero` more of
    /// them.
    ReserveBlocks {
        node: Node,
        blocks: u16,
        zero: u16,
    },
    /// List the page-table pool, after resizing one node's part towards this many blocks.
    PoolTables(Option<(Node, u32)>),
    /// Zero up to `blocks` free blocks, and leave them free.
    ZeroFreePages {
        from: Block,
        blocks: u16,
    },
    /// List the pool's blocks for vCPU groups, after resizing one group's part.
    PoolGroups(Option<GroupResize>),
    ListCpus,
    /// Time a cache-line transfer between each pair of CPUs.
    TimeTransfers(Vec<[Cpu; 2]>),
    /// Keep proactive compaction off these blocks, and no longer off any others.
    Anchor(Vec<Range<Block>>),
}

/// Take these blocks into the reserve, and migrate their pages to the first target with room.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct EvacuationStep {
    pub source: GigabyteId,
    pub blocks: Range<u16>,
    pub targets: Vec<GigabyteId>,
    /// With a limit of zero, only the blocks that are already free are taken.
    pub max_copied: Bytes,
    pub drop_cache: bool,
    /// In a guest: ask the hypervisor to move the contents of huge pages.
    pub trade: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum FrameReply {
    Counted(Census),
    Evacuated(StepResult),
    /// The reply to `Zero`, `Release` and `ReserveBlocks`.
    Reserved(ReservedBlocks),
    TablePool(Vec<PooledBlock>),
    FreePagesZeroed(FreePagesZeroed),
    Failed(Failure),
    GroupPool(Vec<GroupBlock>),
    /// The online CPUs, in order.
    Cpus(Vec<Cpu>),
    /// The backend may stop before the last pair.
    Transfers(Vec<Transfer>),
    Anchored,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct StepResult {
    pub copied: Bytes,
    pub dropped: Bytes,
    /// How many of the step's blocks are in the reserve.
    pub held: u16,
    pub obstacle: Option<Refusal>,
}

/// How many blocks are reserved, and how many of those are zeroed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct ReservedBlocks {
    pub held: u16,
    pub zeroed: u16,
}
