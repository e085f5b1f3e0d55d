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

/// Where replicas are allocated, and which CPUs walk each.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum ReplicaLayout {
    /// One replica on each of these nodes, for that node's CPUs.
    Nodes(NodeSet),
    /// One replica for each of these sets of CPUs, in the pool's blocks for that [`Group`].
    Groups(Vec<Vec<Cpu>>),
}

impl ReplicaLayout {
    pub fn count(&self) -> usize {
        match self {
            Self::Nodes(nodes) => nodes.nodes().count(),
            Self::Groups(groups) => groups.len(),
        }
    }

    /// Whether a change between the two layouts keeps the replicas, and only reassigns CPUs.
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
    /// Report the replicas. Changes nothing.
    Query,
    Start {
        layout: ReplicaLayout,
        max_tables: u32,
    },
    /// Copy one batch of tables ahead of page faults.
    Fill {
        from: VirtAddr,
        max_tables: u32,
    },
    Stop,
}

/// One replica's statistics. All but `tables` count from the replica's creation.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Replica {
    pub tables: u32,
    /// Page faults that the process would not have taken without the replica.
    pub faults: u64,
    /// Changes of mappings that the replica followed.
    pub flushes: u64,
    /// Entries that point at the process's own tables, because no table could be allocated.
    pub borrowed: u64,
}

/// A process's replicas after a [`ReplicaRequest`].
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct ReplicaCensus {
    /// Empty if the process has no replicas.
    pub replicas: Vec<Replica>,
    pub refusal: Option<ReplicaRefusal>,
    /// The address that a `Fill` resumes from, or `None` once it has finished.
    pub next: Option<VirtAddr>,
    /// The CPUs on which a sample of the process's threads last ran. Reported only after `Query` or
    /// `Start`, on a host with one node.
    pub running_on: Vec<Cpu>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ReplicaRefusal {
    WrongNode,
    NoMemory,
    CgroupFull,
    Unsuitable,
    /// Another daemon owns the process's replicas.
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
    /// One of these CPUs first touches each new block. If the list is empty, any CPU may.
    pub writers: Vec<Cpu>,
}

/// How long a cache line takes from one CPU to another.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Transfer {
    pub between: [Cpu; 2],
    /// `None` if the two CPUs could not be scheduled at the same time.
    pub time: Option<Duration>,
}

/// The result of migrating regions to other nodes, in pages, as the kernel reports afterwards.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct MigratedToNode {
    pub moved: u32,
    pub misplaced: u32,
}

/// The host node of each vCPU, by the vCPU's number. `None` where the node is not known.
pub type VcpuNodes = Vec<Option<Node>>;
