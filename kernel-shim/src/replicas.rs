//! Replicas of page tables, and the pool's blocks for them.

use std::thread;

use hugepaged_types::{Group, GroupBlock, GroupResize, ReplicaCensus, ReplicaRequest};

use crate::affinity::Pinned;
use crate::backend::needs_shim;
use crate::host::Topology;
use crate::{Backend, Result, Target};

pub(crate) trait Replicating: Send + Sync {
    fn replicate(
        &self,
        target: &Target,
        order: &ReplicaRequest,
        topology: &Topology,
    ) -> Result<ReplicaCensus>;

    /// The calling CPU writes new blocks first. One call may not get all the way.
    fn resize_group(&self, group: Group, blocks: u32) -> Result<()>;

    fn group_blocks(&self) -> Result<Vec<GroupBlock>>;
}

impl Backend {
    pub fn can_replicate(&self) -> bool {
        self.replicating.is_some()
    }

    pub(crate) fn replicate(
        &self,
        target: &Target,
        order: &ReplicaRequest,
    ) -> Result<ReplicaCensus> {
        target.ensure_alive()?;
        let replicating = self.replicating.as_ref().ok_or_else(needs_shim)?;
        let mut census = replicating.replicate(target, order, &self.topology)?;
        // With several nodes, scans tell where the threads are.
        if matches!(order, ReplicaRequest::Query | ReplicaRequest::Start { .. })
            && !self.topology.has_several_nodes()
        {
            census.running_on = target.cpus_of(&target.threads()).collect();
        }
        Ok(census)
    }

    pub(crate) fn pool_groups(&self, resize: Option<&GroupResize>) -> Result<Vec<GroupBlock>> {
        let pool = self.replicating.as_deref().ok_or_else(needs_shim)?;
        if let Some(GroupResize { group, blocks, writers }) = resize {
            let resize = || pool.resize_group(*group, *blocks);
            if writers.is_empty() {
                resize()?;
            } else {
                thread::scope(|scope| Pinned::start(scope, writers, resize)?.finish())??;
            }
        }
        pool.group_blocks()
    }
}
