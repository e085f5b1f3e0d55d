//! Which replicas a process should have just now.

use std::cmp::Reverse;
use std::collections::BTreeSet;

use hugepaged_types::{Bytes, MAX_GROUPS, NodeSet, ProcessId, ReplicaLayout, Share};

use crate::interface::{GroupSource, ReplicaState, Width};
use crate::model::{HostState, ProcessState, Processes, VcpuGroups};

/// The most that each replica may take of the process's RSS. Tables for base pages take 0.195%.
const LIMIT: Share = Share(2500);
/// Replicas stop growing a tenth short of that, so that a small dip in RSS drops none.
const TARGET: Share = Share(2250);
/// The root and the upper levels take most of these.
const MIN_TABLES: u32 = 16;

#[derive(Clone, Debug)]
pub(super) struct ReplicaTarget {
    pub layout: ReplicaLayout,
    pub max_tables: u32,
}

fn layout_by_node(process: &ProcessState) -> Option<ReplicaLayout> {
    let allowed = process.footprint.memory_allowed;
    let seen = process.recent_cpus.as_ref()?.nodes.iter();
    let mut seen: Vec<_> = seen.filter(|it| allowed.contains(*it.0)).collect();
    seen.sort_by_key(|&(_, time)| Reverse(time));
    let nodes: NodeSet = seen.into_iter().take(MAX_GROUPS).map(|(&node, _)| node).collect();
    let width = process.tables.as_ref()?.width(process.settings.width);
    (width == Width::Wide && nodes.count() > 0).then_some(ReplicaLayout::Nodes(nodes))
}

/// A guest cannot see where its data lies, so the threads alone decide.
fn layout_by_group(process: &ProcessState, groups: &VcpuGroups) -> Option<ReplicaLayout> {
    let cpus = process.recent_cpus.as_ref()?.cpus.keys();
    let visited: BTreeSet<_> = cpus.filter_map(|&cpu| groups.of(cpu)).collect();
    let is_wide = process.settings.width.map_or(visited.len() > 1, |it| it == Width::Wide);
    is_wide.then(|| ReplicaLayout::Groups(groups.all().iter().map(|it| it.cpus.clone()).collect()))
}

/// The processes for which the config asks for replicas, or did until now.
pub(crate) fn processes_with_replicators(processes: &Processes) -> impl Iterator<Item = ProcessId> {
    processes.values().filter(|process| process.recent_cpus.is_some()).map(|process| process.id)
}

fn tables_in(share: Share, process: &ProcessState) -> u32 {
    let footprint = &process.footprint;
    let rss = footprint.anonymous + footprint.file + footprint.shared_memory;
    share.of(rss).whole_pages().try_into().unwrap_or(u32::MAX)
}

/// What no replica of the process may exceed.
pub(super) fn replica_limit(process: &ProcessState) -> Bytes {
    Bytes::pages(tables_in(LIMIT, process))
}

/// A reason to have no replicas that does not depend on the process's threads.
pub(super) fn replicas_blocked_reason(
    process: &ProcessState,
    host: &HostState,
) -> Option<ReplicaState> {
    let has_one_node = !host.kernel.can_migrate_tables;
    let reasons = [
        (!process.settings.replicates_tables, ReplicaState::Off),
        (process.guest.is_some(), ReplicaState::VirtualMachine),
        (!host.kernel.can_replicate, ReplicaState::Unavailable),
        (!process.is_managed(), ReplicaState::Unmanaged),
        (process.footprint.real_time, ReplicaState::RealTime),
        // Nothing would drop them under pressure.
        (host.is_paused(), ReplicaState::Paused),
        (has_one_node && host.group_source() == GroupSource::Off, ReplicaState::OneNode),
        (tables_in(TARGET, process) < MIN_TABLES, ReplicaState::TooSmall),
    ];
    reasons.into_iter().find_map(|(applies, state)| applies.then_some(state))
}

pub(super) fn target_of(
    process: &ProcessState,
    host: &HostState,
) -> Result<ReplicaTarget, ReplicaState> {
    if let Some(reason) = replicas_blocked_reason(process, host) {
        return Err(reason);
    }
    let layout = if host.kernel.can_migrate_tables {
        layout_by_node(process)
    } else if host.groups.all().is_empty() {
        return Err(ReplicaState::NoGroups);
    } else {
        layout_by_group(process, &host.groups)
    };
    let layout = layout.ok_or(ReplicaState::Thin)?;
    if !host.has_room_for_replicas(process, process.is_replicated) {
        Err(ReplicaState::MemoryPressure)
    } else if host.settings.dry_run {
        Err(ReplicaState::DryRun)
    } else {
        Ok(ReplicaTarget { layout, max_tables: tables_in(TARGET, process) })
    }
}
