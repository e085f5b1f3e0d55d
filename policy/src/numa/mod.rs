//! The tasks that keep page tables near the CPUs that walk them: migration, replicas and their pools.

mod grouping;
mod latency_probe;
mod migration;
mod pools;
mod replica_cost;
mod replica_target;
mod replicator;

pub(crate) use latency_probe::LatencyProbe;
pub use migration::Locality;
pub(crate) use migration::PageTableMigrator;
pub(crate) use pools::{GroupPool, NodePool};
pub(crate) use replica_target::processes_with_replicators;
pub use replicator::ReplicaReport;
pub(crate) use replicator::Replicator;
