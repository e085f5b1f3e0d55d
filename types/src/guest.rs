//! Virtual machines: what the host sees of a guest, and what a daemon in a guest does for its host.

use crate::{Block, Bytes, Node};

/// The number of an aligned 2 MiB of a guest's RAM, counted without the holes in its address space.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct GuestBlock(pub u32);

/// Where KVM allocates new second-level page tables (EPT or NPT).
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum TablePlacement {
    /// On the node of the vCPU that first needs the table.
    #[default]
    Anywhere,
    On(Node),
    /// Each vCPU uses a replica on its own node.
    Replicated,
}

/// Changes to a virtual machine. The default request changes nothing.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct GuestRequest {
    /// Setting a placement drops the second-level tables, which the guest then faults in again.
    pub placement: Option<TablePlacement>,
    /// How much memory the guest may ask to trade until the next request.
    pub credit: Option<Bytes>,
}

/// The second-level tables and vCPUs that a virtual machine has on one node.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct NodeShare {
    pub node: Node,
    pub tables: u32,
    pub roots: u16,
    /// The vCPUs that last ran on this node.
    pub vcpus: u16,
}

/// The blocks that a guest has asked to trade since it started, by outcome. In a trade, the host
/// exchanges the memory behind two guest blocks, so that the guest need not copy.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Trades {
    pub done: u64,
    pub refused: u64,
    pub throttled: u64,
    pub malformed: u64,
}

impl Trades {
    /// The trades since `earlier`, or `None` if there were none.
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
    /// One entry for each node that has a table or a vCPU of the guest.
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
    /// The block to resume from, or `None` after the last block.
    pub next: Option<Block>,
    /// `examined` is the free memory that was read, and `cleared` the part that was not yet zero.
    pub examined: Bytes,
    pub cleared: Bytes,
}
