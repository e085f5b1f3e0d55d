//! Replicas of a process's page tables.

use std::os::fd::BorrowedFd;

use hugepaged_mmshim::abi::{self, Status};
use hugepaged_mmshim::{Device, Replicas};
use hugepaged_types::{
    Cpu, Replica, ReplicaCensus, ReplicaLayout, ReplicaRefusal, ReplicaRequest, VirtAddr,
};

use crate::host::Topology;
use crate::{Context, Result};

/// The node of each replica, and the replica of each CPU.
fn encode(layout: &ReplicaLayout, topology: &Topology) -> (Vec<i32>, Vec<u8>) {
    let (nodes, cpus_by_group): (Vec<i32>, Vec<Vec<Cpu>>) = match layout {
        ReplicaLayout::Nodes(nodes) => {
            nodes.nodes().map(|node| (i32::from(node.0), topology.cpus_of(node).collect())).unzip()
        }
        ReplicaLayout::Groups(groups) => (vec![abi::FROM_POOL; groups.len()], groups.clone()),
    };
    let length = cpus_by_group.iter().flatten().max().map_or(0, |last| usize::from(last.0) + 1);
    let mut groups_by_cpu = vec![abi::NO_GROUP; length];
    for (group, cpus) in (0..abi::NO_GROUP).zip(cpus_by_group) {
        for cpu in cpus {
            groups_by_cpu[usize::from(cpu.0)] = group;
        }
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

fn progress_of(Replicas { status, items, next }: Replicas) -> ReplicaCensus {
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

pub(crate) fn execute(cx: &Context<'_>, request: &ReplicaRequest) -> Result<ReplicaCensus> {
    let run = |device: &Device, pidfd: BorrowedFd<'_>| match *request {
        ReplicaRequest::Query => device.replicas(pidfd).map(census_of),
        ReplicaRequest::Start { ref layout, max_tables } => {
            let (nodes, groups_by_cpu) = encode(layout, cx.topology);
            device.start_replicas(pidfd, &nodes, &groups_by_cpu, max_tables).map(progress_of)
        }
        ReplicaRequest::Fill { from, max_tables } => {
            device.fill_replicas(pidfd, from, max_tables).map(progress_of)
        }
        ReplicaRequest::Stop => device.stop_replicas(pidfd).map(|()| ReplicaCensus::default()),
    };
    let mut census = cx.ioctl("MMSHIM_IOC_REPLICATE", |device, fd| match run(device, fd) {
        Err(error) if error.raw_os_error() == Some(libc::EBUSY) => {
            Ok(ReplicaCensus { refusal: Some(ReplicaRefusal::Busy), ..Default::default() })
        }
        result => result,
    })?;
    // On a host with several nodes, scans tell where the threads run.
    if matches!(request, ReplicaRequest::Query | ReplicaRequest::Start { .. })
        && !cx.topology.has_several_nodes()
    {
        census.running_on = cx.process.recent_cpus(&cx.process.threads()).collect();
    }
    Ok(census)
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
        let encode = |layout| encode(&layout, &Topology::read(root.path()));
        let nodes = ReplicaLayout::Nodes([Node(0), Node(2)].into_iter().collect());
        assert_eq!(encode(nodes), (vec![0, 2], vec![0, NONE, 1, 0, NONE, 1]));
        let groups = ReplicaLayout::Groups(vec![vec![Cpu(3)], vec![Cpu(0), Cpu(1)]]);
        assert_eq!(encode(groups), (vec![abi::FROM_POOL; 2], vec![1, 1, NONE, 0]));
    }
}
