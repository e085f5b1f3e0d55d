//! Replicas of a process's page tables, and the groups of CPUs that walk them.

use std::time::Duration;

use crate::{Block, Node, NodeSet, VirtAddr};

pub const MAX_GROUPS: usize = 16;
/// CPUs from this number up are in no group.
pub const MAX_CPUS: usize = 1024;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Cpu(pub u16);

/// The vCPUs that share a node of their host. Numbers run from 0, with no gap.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Group(pub u8);

/// Where replicas lie, and who walks each.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum ReplicaLayout {
    /// One on each of these nodes, for its CPUs.
    Nodes(NodeSet),
    /// One for each of these sets of CPUs, in the pool's blocks for that [`Group`].
    Groups(Vec<Vec<Cpu>>),
}

impl ReplicaLayout {
    pub fn count(&self) -> usize {
        match self {
            Self::Nodes(nodes) => nodes.nodes().count(),
            Self::Groups(groups) => groups.len(),
        }
    }

    /// Whether going from one to the other keeps the replicas, and only gives CPUs another.
    pub fn has_same_replicas(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Groups(these), Self::Groups(those)) => these.len() == those.len(),
            _ => self == other,
        }
    }
}

/// `max_tables` limits each replica from then on, and frees nothing.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum ReplicaRequest {
    /// Changes nothing.
    Query,
    Start {
        layout: ReplicaLayout,
        max_tables: u32,
    },
    /// One step of copying ahead of faults.
    Fill {
        from: VirtAddr,
        max_tables: u32,
    },
    Stop,
}

/// The counts other than `tables` are since it was made.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Replica {
    pub tables: u32,
    /// That the process would not have had without it.
    pub faults: u64,
    /// Changes of mappings that it followed.
    pub flushes: u64,
    /// Entries that point at the process's own tables, since no table could be had.
    pub borrowed: u64,
}

/// What an order left behind.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct ReplicaCensus {
    /// Empty if the process has none.
    pub replicas: Vec<Replica>,
    pub refusal: Option<ReplicaRefusal>,
    /// Where a fill goes on, unless it has finished.
    pub next: Option<VirtAddr>,
    /// Where a sample of its threads ran last. Only after a look or a start, on a host with one node.
    pub running_on: Vec<Cpu>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ReplicaRefusal {
    WrongNode,
    NoMemory,
    CgroupFull,
    Unsuitable,
    /// Another daemon owns its replicas.
    Busy,
    Unexplained,
}

/// One block that the pool of page tables keeps for a group's replicas.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct GroupBlock {
    pub block: Block,
    pub group: Group,
    pub free_pages: u16,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct GroupResize {
    pub group: Group,
    pub blocks: u32,
    /// One of these is the first to write a new block. With none, any CPU is.
    pub writers: Vec<Cpu>,
}

/// How long a cache line takes from one CPU to another.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Transfer {
    pub between: [Cpu; 2],
    /// `None` if the two could not be had at the same time.
    pub time: Option<Duration>,
}

/// Of regions that were to go to other nodes, in pages, as the kernel shows afterwards.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct MigratedToNode {
    pub moved: u32,
    pub misplaced: u32,
}

/// By the vCPU's number. `None` where it is not known.
pub type VcpuNodes = Vec<Option<Node>>;
