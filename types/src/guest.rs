//! Virtual machines, as their host sees them and from within.

use crate::{Block, Bytes, Node};

/// The number of an aligned 2 MiB of a guest's RAM, counted without the holes in its address space.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct GuestBlock(pub u32);

/// Where new second-level tables go.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum TablePlacement {
    /// Wherever the vCPU that first needs one runs.
    #[default]
    Anywhere,
    On(Node),
    /// Each vCPU uses a replica on its own node.
    Replicated,
}

/// The default changes nothing.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct GuestRequest {
    /// Drops the second-level tables, which the guest then faults in again.
    pub placement: Option<TablePlacement>,
    /// How much it may ask to trade until the next order.
    pub credit: Option<Bytes>,
}

/// What one node has of a virtual machine.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct NodeShare {
    pub node: Node,
    pub tables: u32,
    pub roots: u16,
    /// That ran there last.
    pub vcpus: u16,
}

/// The blocks that a guest has asked to trade, since it started.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Trades {
    pub done: u64,
    pub refused: u64,
    pub throttled: u64,
    pub malformed: u64,
}

impl Trades {
    /// `None` if there were none.
    pub fn since(self, earlier: Self) -> Option<Self> {
        (self != earlier).then_some(Self {
            done: self.done.saturating_sub(earlier.done),
            refused: self.refused.saturating_sub(earlier.refused),
            throttled: self.throttled.saturating_sub(earlier.throttled),
            malformed: self.malformed.saturating_sub(earlier.malformed),
        })
    }

    pub const fn by_outcome(self) -> [(&'static str, u64); 4] {
        [
            ("done", self.done),
            ("refused", self.refused),
            ("throttled", self.throttled),
            ("malformed", self.malformed),
        ]
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct GuestCensus {
    pub placement: TablePlacement,
    /// Of the nodes that have any of it.
    pub shares: Vec<NodeShare>,
    pub trades: Trades,
}

/// One block of the pool that page tables come from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PooledBlock {
    pub block: Block,
    pub node: Node,
    pub free_pages: u16,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct FreePagesZeroed {
    /// `None` after the last block.
    pub next: Option<Block>,
    /// The free memory that was read, and the part of it that was not zero.
    pub examined: Bytes,
    pub cleared: Bytes,
}
