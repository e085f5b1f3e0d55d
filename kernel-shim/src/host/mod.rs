//! Readers of host-wide state. Each takes the root folder, so that tests can aim it at fixtures.

pub(crate) mod affinity;
mod cgroup;
mod isolation;
mod malloc;
mod memory;
mod physical;
mod ram_map;
mod thp;
mod topology;
mod users;
mod watermarks;

pub use cgroup::{Membership, MemoryCgroup, MemoryHierarchy};
pub(crate) use isolation::IsolatedCpus;
pub use malloc::keep_heap_small;
pub use memory::{HostMemory, ReclaimCounts};
pub(crate) use physical::{PhysicalLayout, read_node_ranges, read_zones};
pub use ram_map::RamMap;
pub use thp::{ThpMode, require_supported};
pub(crate) use topology::{Topology, online_cpus};
pub use users::User;
pub(crate) use watermarks::full_nodes;
