//! Replicas on the patched kernel.

use hugepaged_mmshim::Replicas;
use hugepaged_mmshim::abi::{self, Status};
use hugepaged_types::{
    Block, Cpu, Frame, Group, GroupBlock, Replica, ReplicaCensus, ReplicaLayout, ReplicaRefusal,
    ReplicaRequest, VirtAddr,
};

use super::{Shim, failure};
use crate::host::Topology;
use crate::replicas::Replicating;
use crate::{Error, Result, Target};

/// The node of each replica, and the replica of each CPU.
fn spell(layout: &ReplicaLayout, topology: &Topology) -> (Vec<i32>, Vec<u8>) {
    let (nodes, walkers): (Vec<i32>, Vec<Vec<Cpu>>) = match layout {
        ReplicaLayout::Nodes(nodes) => {
            nodes.nodes().map(|node| (i32::from(node.0), topology.cpus_of(node).collect())).unzip()
        }
        ReplicaLayout::Groups(groups) => (vec![abi::FROM_POOL; groups.len()], groups.clone()),
    };
    let length = walkers.iter().flatten().max().map_or(0, |last| usize::from(last.0) + 1);
    let mut groups_by_cpu = vec![abi::NO_GROUP; length];
    for (group, cpus) in (0..abi::NO_GROUP).zip(walkers) {
        cpus.into_iter().for_each(|cpu| groups_by_cpu[usize::from(cpu.0)] = group);
    }
    (nodes, groups_by_cpu)
}

fn census_of(items: Vec<abi::Replica>) -> ReplicaCensus {
    let replica = |abi::Replica { tables, faults, flushes, borrowed, .. }| Replica {
        tables,
        faults,
        flushes,
        borrowed,
    };
    ReplicaCensus { replicas: items.into_iter().map(replica).collect(), ..Default::default() }
}

fn outcome_of(Replicas { status, items, next }: Replicas) -> ReplicaCensus {
    let refusal = match status.into() {
        Status::Done => None,
        Status::WrongNode => Some(ReplicaRefusal::WrongNode),
        Status::NoMemory => Some(ReplicaRefusal::NoMemory),
        Status::CgroupFull => Some(ReplicaRefusal::CgroupFull),
        Status::Unsuitable => Some(ReplicaRefusal::Unsuitable),
        _ => Some(ReplicaRefusal::Unexplained),
    };
    ReplicaCensus { refusal, next: (next != VirtAddr(0)).then_some(next), ..census_of(items) }
}

impl Replicating for Shim {
    fn replicate(
        &self,
        target: &Target,
        order: &ReplicaRequest,
        topology: &Topology,
    ) -> Result<ReplicaCensus> {
        let (device, pidfd) = (&self.0, target.pidfd());
        let result = match *order {
            ReplicaRequest::Query => device.replicas(pidfd).map(census_of),
            ReplicaRequest::Start { ref layout, max_tables } => {
                let (nodes, groups_by_cpu) = spell(layout, topology);
                device.start_replicas(pidfd, &nodes, &groups_by_cpu, max_tables).map(outcome_of)
            }
            ReplicaRequest::Fill { from, max_tables } => {
                device.fill_replicas(pidfd, from, max_tables).map(outcome_of)
            }
            ReplicaRequest::Stop => device.stop_replicas(pidfd).map(|()| ReplicaCensus::default()),
        };
        match result {
            Err(error) if error.raw_os_error() == Some(libc::EBUSY) => {
                Ok(ReplicaCensus { refusal: Some(ReplicaRefusal::Busy), ..Default::default() })
            }
            result => result.map_err(failure("MMSHIM_IOC_REPLICATE")),
        }
    }

    fn resize_group(&self, group: Group, blocks: u32) -> Result<()> {
        let done = self.0.resize_group_pool(group.0, blocks);
        done.map(drop).map_err(Error::call("MMSHIM_IOC_RESIZE_POOL"))
    }

    fn group_blocks(&self) -> Result<Vec<GroupBlock>> {
        let block = |pooled: &abi::Pooled| {
            Some(GroupBlock {
                block: Block::containing(Frame(pooled.frame)),
                group: Group(pooled.node.try_into().ok()?),
                free_pages: pooled.free.try_into().ok()?,
            })
        };
        let all = self.0.group_pools().map_err(Error::call("MMSHIM_IOC_LIST_POOL"))?;
        Ok(all.iter().filter_map(block).collect())
    }
}

#[cfg(test)]
mod tests {
    use hugepaged_types::Node;

    use super::*;
    use crate::parse::fixture;

    #[test]
    fn each_cpu_gets_the_replica_of_its_node_or_group_and_the_rest_get_none() {
        const NONE: u8 = abi::NO_GROUP;
        let root = fixture(&[
            ("sys/devices/system/node/online", "0-2\n"),
            ("sys/devices/system/node/node0/cpulist", "0,3\n"),
            ("sys/devices/system/node/node1/cpulist", "1,4\n"),
            ("sys/devices/system/node/node2/cpulist", "2,5\n"),
        ]);
        let spell = |layout| spell(&layout, &Topology::read(root.path()));
        let nodes = ReplicaLayout::Nodes([Node(0), Node(2)].into_iter().collect());
        assert_eq!(spell(nodes), (vec![0, 2], vec![0, NONE, 1, 0, NONE, 1]));
        let groups = ReplicaLayout::Groups(vec![vec![Cpu(3)], vec![Cpu(0), Cpu(1)]]);
        assert_eq!(spell(groups), (vec![abi::FROM_POOL; 2], vec![1, 1, NONE, 0]));
    }
}
