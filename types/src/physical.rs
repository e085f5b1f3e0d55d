//! Physical memory, and the requests that concern it rather than a process.

use std::fmt;
use std::ops::Range;

use serde::{Deserialize, Serialize};

use crate::{
    Bytes, Cpu, Failure, Frame, FreePagesZeroed, GroupBlock, GroupResize, PAGES_PER_REGION,
    PooledBlock, REGIONS_PER_GIGABYTE, Refusal, Transfer,
};

#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
)]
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

/// What one gigabyte holds. The rest of it is not memory.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Gigabyte {
    pub node: Option<Node>,
    pub free: Bytes,
    pub movable: Bytes,
    pub unmovable: Bytes,
    /// In some daemon's reserve.
    pub held: Bytes,
    /// Of the movable: page cache that could be dropped.
    pub clean: Bytes,
    /// A process maps it as one page.
    pub is_mapped: bool,
    /// A bit for each block with an unmovable or absent frame. Only the patched kernel tells.
    pub unmovable_blocks: [u64; 8],
}

/// Neighbouring blocks of one node. There may be holes in it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct NodeRange {
    pub node: Node,
    pub blocks: Range<Block>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Census {
    /// All of them, by number.
    pub gigabytes: Vec<Gigabyte>,
    pub zones: Vec<NodeRange>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum FrameRequest {
    /// Changes nothing.
    Count,
    Evacuate(EvacuationStep),
    /// Zero up to so many more of the blocks that we hold there.
    Zero {
        gigabyte: GigabyteId,
        blocks: u16,
    },
    Release(GigabyteId),
    /// Hold this many loose blocks for faults and promotions, and zero up to `zero` more of them.
    ReserveBlocks {
        node: Node,
        blocks: u16,
        zero: u16,
    },
    /// List the pool of page tables, after moving a node's number of blocks towards this one.
    PoolTables(Option<(Node, u32)>),
    /// Zero up to so many free blocks, and leave them free.
    ZeroFreePages {
        from: Block,
        blocks: u16,
    },
    /// List the blocks that the pool keeps for groups, after moving one's number towards this.
    PoolGroups(Option<GroupResize>),
    ListCpus,
    /// Time a cache line between each of these pairs.
    TimeTransfers(Vec<[Cpu; 2]>),
}

/// Take these blocks into our reserve, and move what they hold to the first target with room.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct EvacuationStep {
    pub source: GigabyteId,
    pub blocks: Range<u16>,
    pub targets: Vec<GigabyteId>,
    /// With none, only the blocks that are free are taken.
    pub max_copied: Bytes,
    pub drop_cache: bool,
    /// Ask our host to move the contents of huge pages.
    pub trade: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum FrameReply {
    Counted(Census),
    Evacuated(StepResult),
    /// After zeroing, releasing or stocking.
    Reserved(ReservedBlocks),
    TablePool(Vec<PooledBlock>),
    FreePagesZeroed(FreePagesZeroed),
    Failed(Failure),
    GroupPool(Vec<GroupBlock>),
    /// Those that are online, in order.
    Cpus(Vec<Cpu>),
    /// It may stop before the last pair.
    Transfers(Vec<Transfer>),
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct StepResult {
    pub copied: Bytes,
    pub dropped: Bytes,
    /// Of the step's blocks.
    pub held: u16,
    pub obstacle: Option<Refusal>,
}

/// In blocks.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct ReservedBlocks {
    pub held: u16,
    pub zeroed: u16,
}
