//! Replicas and groups of vCPUs, as `ps`, `explain` and `status` show them.

use hugepaged_api as api;
use hugepaged_policy::{GroupSource, ReplicaReport, VcpuGroup};
use hugepaged_types::ReplicaLayout;

use crate::event_loop::Daemon;

pub(super) fn describe(replicas: &ReplicaReport) -> api::Replicas {
    let count = replicas.layout.as_ref().map_or(0, ReplicaLayout::count);
    api::Replicas {
        state: replicas.state.name().into(),
        meaning: replicas.state.meaning().into(),
        count: count.try_into().unwrap_or(u32::MAX),
        nodes: match replicas.layout {
            Some(ReplicaLayout::Nodes(nodes)) => nodes.nodes().map(|node| node.0.into()).collect(),
            _ => Vec::new(),
        },
        bytes: replicas.size.0,
        max_bytes_each: replicas.limit_of_each.0,
    }
}

pub(super) fn describe_group(group: &VcpuGroup) -> api::VcpuGroup {
    api::VcpuGroup {
        cpus: group.cpus.iter().map(|cpu| cpu.0.into()).collect(),
        host_node: group.host_node.map(|node| node.0.into()),
    }
}

impl Daemon {
    pub(super) fn replication(&self) -> &'static str {
        let has_places = self.backend.has_several_nodes() || !self.engine.vcpu_groups().is_empty();
        match self.config.settings.hypervisor.vcpu_groups {
            _ if self.backend.name() == "stock" => "unavailable: this needs the patched kernel",
            _ if !self.backend.can_replicate() => {
                "unavailable: this kernel's patch cannot replicate"
            }
            _ if !self.config.replicates_tables() => "off",
            _ if has_places => "on",
            GroupSource::Off => "not needed: the host has one node",
            GroupSource::AskHost => "waiting: the host has not said where the vCPUs are",
            GroupSource::Measure => "waiting: the vCPUs have not been timed",
        }
    }
}
