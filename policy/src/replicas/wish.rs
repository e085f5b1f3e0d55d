//! Which replicas a process should have just now.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use hugepaged_types::{Bytes, Cpu, MAX_GROUPS, Node, NodeSet, ReplicaLayout, Share};

use super::ReplicaState;
use crate::guards::Conditions;
use crate::process::Process;
use crate::tables::THREAD_MEMORY;
use crate::{GroupSource, Pause, Time, Width};

/// Of the process's RSS, for each replica. Tables for base pages take 0.195%.
const LIMIT: Share = Share(2500);
/// Replicas stop growing a tenth short of that, so that a small dip in RSS drops none.
const TARGET: Share = Share(2250);
/// The root and the upper levels take most of these.
const MIN_TABLES: u32 = 16;
/// A node keeps its replica this long after a thread was seen there, since a change rebuilds all.
const NODE_MEMORY: Duration = Duration::from_secs(300);

#[derive(Clone, Debug)]
pub(crate) struct Wish {
    pub layout: ReplicaLayout,
    pub max_tables: u32,
}

/// When a thread was last seen on each node or, where no nodes are shown, on each CPU.
#[derive(Debug, Default)]
pub(super) struct Sightings {
    nodes: BTreeMap<Node, Time>,
    cpus: BTreeMap<Cpu, Time>,
}

impl Sightings {
    pub fn note_nodes(&mut self, nodes: NodeSet, now: Time) {
        self.nodes.extend(nodes.nodes().map(|node| (node, now)));
        self.nodes.retain(|_, seen| now.since(*seen) < NODE_MEMORY);
    }

    pub fn note_cpus(&mut self, cpus: &[Cpu], now: Time) {
        if !cpus.is_empty() {
            self.cpus.extend(cpus.iter().map(|&cpu| (cpu, now)));
            self.cpus.retain(|_, seen| now.since(*seen) < THREAD_MEMORY);
        }
    }

    fn by_node(&self, process: &Process) -> Option<ReplicaLayout> {
        let allowed = process.footprint.memory_allowed;
        let mut seen: Vec<_> = self.nodes.iter().filter(|it| allowed.contains(*it.0)).collect();
        seen.sort_by_key(|&(_, time)| Reverse(time));
        let nodes: NodeSet = seen.into_iter().take(MAX_GROUPS).map(|(&node, _)| node).collect();
        let width = process.tables.as_ref()?.width(process.settings.width);
        (width == Width::Wide && nodes.count() > 0).then_some(ReplicaLayout::Nodes(nodes))
    }

    /// A guest cannot see where its data lies, so the threads alone decide.
    fn by_group(&self, process: &Process, conditions: &Conditions) -> Option<ReplicaLayout> {
        let groups = &conditions.groups;
        let visited: BTreeSet<_> = self.cpus.keys().filter_map(|&cpu| groups.of(cpu)).collect();
        let is_wide = process.settings.width.map_or(visited.len() > 1, |it| it == Width::Wide);
        is_wide
            .then(|| ReplicaLayout::Groups(groups.all().iter().map(|it| it.cpus.clone()).collect()))
    }
}

fn tables_in(share: Share, process: &Process) -> u32 {
    let footprint = &process.footprint;
    let rss = footprint.anonymous + footprint.file + footprint.shared_memory;
    share.of(rss).whole_pages().try_into().unwrap_or(u32::MAX)
}

/// What no replica of the process may exceed.
pub(super) fn limit(process: &Process) -> Bytes {
    Bytes::pages(tables_in(LIMIT, process))
}

/// A reason to have no replicas that needs no look at the process's threads.
pub(crate) fn bar(process: &Process, conditions: &Conditions) -> Option<ReplicaState> {
    let has_one_node = !conditions.host.can_migrate_tables;
    let bars = [
        (!process.settings.replicates_tables, ReplicaState::Off),
        (process.guest.is_some(), ReplicaState::VirtualMachine),
        (!conditions.host.can_replicate, ReplicaState::Unavailable),
        (!process.is_managed(), ReplicaState::Unmanaged),
        (process.footprint.real_time, ReplicaState::RealTime),
        // Nothing would drop them under pressure.
        (conditions.pause != Pause::No, ReplicaState::Paused),
        (has_one_node && conditions.group_source() == GroupSource::Off, ReplicaState::OneNode),
        (tables_in(TARGET, process) < MIN_TABLES, ReplicaState::TooSmall),
    ];
    bars.into_iter().find_map(|(applies, state)| applies.then_some(state))
}

pub(super) fn wish(
    sightings: &Sightings,
    is_replicated: bool,
    process: &Process,
    conditions: &Conditions,
) -> Result<Wish, ReplicaState> {
    bar(process, conditions).map_or(Ok(()), Err)?;
    let layout = if conditions.host.can_migrate_tables {
        sightings.by_node(process)
    } else if conditions.groups.all().is_empty() {
        return Err(ReplicaState::NoGroups);
    } else {
        sightings.by_group(process, conditions)
    };
    let layout = layout.ok_or(ReplicaState::Thin)?;
    if !conditions.has_room_for_replicas(process, is_replicated) {
        Err(ReplicaState::MemoryPressure)
    } else if conditions.settings.dry_run {
        Err(ReplicaState::DryRun)
    } else {
        Ok(Wish { layout, max_tables: tables_in(TARGET, process) })
    }
}
