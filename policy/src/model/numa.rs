//! The NUMA nodes that a process's threads and pages are on.

use std::collections::BTreeMap;
use std::mem;
use std::time::Duration;

use hugepaged_types::{Cpu, Node, NodeSet, Region, ScanResult};

use crate::interface::Width;
use crate::time::Time;

/// A process counts as running on a node for this long after it was seen there.
pub(crate) const THREAD_MEMORY: Duration = Duration::from_secs(20);
/// A node keeps its replica this long after a thread was seen there, since a change rebuilds all.
const NODE_MEMORY: Duration = Duration::from_secs(300);

/// Where a process runs, and how many of its regions each node has.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct NumaPlacement {
    /// When a thread was last seen on each node.
    ran_on: BTreeMap<Node, Time>,
    memory_allowed: NodeSet,
    regions: BTreeMap<Node, u64>,
}

impl NumaPlacement {
    fn width(&self) -> Width {
        let most = self.regions.values().copied().max().unwrap_or(0);
        let is_spread = most * 10 < self.regions.values().sum::<u64>() * 9;
        if is_spread && self.ran_on.len() > 1 && self.memory_allowed.count() > 1 {
            Width::Wide
        } else {
            Width::Thin
        }
    }

    /// Growth and shrinking alone do not count: a new table is made where its first page is.
    pub fn has_moved_since(&self, earlier: &Self) -> bool {
        let gains_on = |first: &Self, second: &Self| {
            first.regions.iter().any(|(node, count)| count > second.regions.get(node).unwrap_or(&0))
        };
        (gains_on(self, earlier) && gains_on(earlier, self))
            || self.memory_allowed != earlier.memory_allowed
            || !self.ran_on.keys().eq(earlier.ran_on.keys())
    }
}

/// What decides where a process's page tables belong.
#[derive(Debug, Default)]
pub(crate) struct TableHomes {
    /// The placement that the pass under way has seen so far.
    gathering: NumaPlacement,
    /// The placement by the last whole pass.
    pub latest: Option<NumaPlacement>,
    /// The nodes where the tables belong, and so need a pool.
    pub pool_nodes: NodeSet,
    /// When to count the tables again, if nothing is seen to move.
    pub next_sweep: Time,
}

impl TableHomes {
    pub fn note(&mut self, scan: &ScanResult, now: Time) {
        if scan.span.start == Region::FIRST {
            self.gathering = NumaPlacement::default();
        }
        for node in scan.regions.iter().filter_map(|sample| sample.node) {
            *self.gathering.regions.entry(node).or_default() += 1;
        }
        if scan.span.end == Region::END {
            let mut latest = mem::take(&mut self.gathering);
            latest.memory_allowed = scan.footprint.memory_allowed;
            latest.ran_on = self.latest.take().map(|last| last.ran_on).unwrap_or_default();
            latest.ran_on.extend(scan.footprint.running_on.nodes().map(|node| (node, now)));
            latest.ran_on.retain(|_, last_seen| now.since(*last_seen) < THREAD_MEMORY);
            self.latest = Some(latest);
        }
    }

    pub fn sweep_soon(&mut self) {
        self.next_sweep = Time::ALWAYS;
    }

    pub fn width(&self, rule: Option<Width>) -> Width {
        rule.or(self.latest.as_ref().map(NumaPlacement::width)).unwrap_or(Width::Thin)
    }
}

/// When a thread was last seen on each node or, where no nodes are shown, on each CPU.
#[derive(Debug, Default)]
pub(crate) struct RecentCpus {
    pub nodes: BTreeMap<Node, Time>,
    pub cpus: BTreeMap<Cpu, Time>,
}

impl RecentCpus {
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
}
