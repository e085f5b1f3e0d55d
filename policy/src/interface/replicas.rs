//! What the engine reports about replicas of page tables.

use hugepaged_types::ReplicaRefusal;

use super::named_states::named_states;

named_states! {
    ReplicaState:
    Replicated "replicated" "it spans NUMA nodes, and its threads walk page tables on their own nodes"
    Waiting "waiting" "it is about to get replicas"
    Off "off" "the config no longer asks for replicas"
    Unavailable "unavailable" "this needs a patched kernel that can replicate"
    Unmanaged "unmanaged" "it is not managed"
    RealTime "real-time" "it has a real-time thread, and replicas cause faults"
    VirtualMachine "virtual-machine" "its vCPUs walk second-level tables, which are replicated instead"
    Paused "paused" "the daemon is paused"
    OneNode "one-node" "there is one node, and hypervisor.vcpu_groups is off"
    NoGroups "no-groups" "the vCPUs have not been grouped yet"
    Thin "thin" "it does not span nodes"
    TooSmall "too-small" "0.25% of its RSS is too little for a replica"
    MemoryPressure "memory-pressure" "memory is short on the host or in its cgroup"
    Churn "churn" "its mappings changed so often that replicas cost more than they saved"
    Shrunk "shrunk" "it has shrunk, so its replicas were over 0.25% of its RSS"
    Lost "lost" "the kernel has dropped its replicas"
    DryRun "dry-run" "it would get replicas, but this is a dry run"
    WrongNode "wrong-node" "one of its nodes cannot hold its page tables"
    NoMemory "no-memory" "one of its nodes or groups has no free memory"
    CgroupFull "cgroup-full" "its cgroup refused the charge"
    Unsuitable "unsuitable" "it has an LDT"
    Busy "busy" "another daemon owns its replicas"
    Unexplained "unexplained" "the kernel's call failed"
}

impl From<ReplicaRefusal> for ReplicaState {
    fn from(refusal: ReplicaRefusal) -> Self {
        match refusal {
            ReplicaRefusal::WrongNode => Self::WrongNode,
            ReplicaRefusal::NoMemory => Self::NoMemory,
            ReplicaRefusal::CgroupFull => Self::CgroupFull,
            ReplicaRefusal::Unsuitable => Self::Unsuitable,
            ReplicaRefusal::Busy => Self::Busy,
            ReplicaRefusal::Unexplained => Self::Unexplained,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ReplicaChange {
    Made,
    /// A dry run reports the replicas that it would have made as refused.
    Refused(ReplicaState),
    Dropped(ReplicaState),
}

/// Faults and flushes, over all replicas of a process.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct ReplicaUpkeep {
    pub faults: u64,
    pub flushes: u64,
}
