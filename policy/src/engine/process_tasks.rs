//! The tasks of one process, and their priority.

use crate::monitor::{BenefitEstimator, CounterRelease, LayoutReader, OverheadMeter, Sampler};
use crate::numa::{PageTableMigrator, Replicator};
use crate::prelude::*;
use crate::thp::{DensityCheck, OverrideSender, PartiallyMapped, Remapper, ZeroFillCheck};
use crate::virt::{BlockNodes, SecondLevel};

/// Tasks are fields, and rare ones are boxed, so that a process stays cheap when there are 10,000.
#[derive(Debug, Default)]
pub(super) struct ProcessTasks {
    thp_override: OverrideSender,
    pub replicator: Option<Box<Replicator>>,
    counter_release: CounterRelease,
    pub second_level: Option<Box<SecondLevel>>,
    pub block_nodes: Option<Box<BlockNodes>>,
    queued: Queued,
    /// Only an object has this task.
    remapper: Option<Box<Remapper>>,
    pub partially_mapped: PartiallyMapped,
    zero_fill: ZeroFillCheck,
    density: DensityCheck,
    pub benefit: BenefitEstimator,
    overhead: OverheadMeter,
    pub sampler: Sampler,
    pub layout: LayoutReader,
    pub migrator: Option<Box<PageTableMigrator>>,
}

impl ProcessTasks {
    pub fn new(id: ProcessId, now: Time) -> Self {
        let overhead = OverheadMeter::new(id.generation);
        let (sampler, remapper) =
            (Sampler::new(id.generation, now), id.is_object().then(Box::default));
        Self { overhead, sampler, remapper, ..Self::default() }
    }

    /// Each task with its rank. The first that is due gets the process's one request.
    pub fn by_priority(&mut self) -> impl Iterator<Item = (usize, &mut dyn ProcessTask)> {
        let is_process = self.remapper.is_none();
        let tasks: [Option<&mut dyn ProcessTask>; _] = [
            Some(&mut self.thp_override),
            optional(&mut self.replicator),
            Some(&mut self.counter_release),
            optional(&mut self.second_level),
            optional(&mut self.block_nodes),
            Some(&mut self.queued),
            optional(&mut self.remapper),
            is_process.then_some(&mut self.partially_mapped),
            is_process.then_some(&mut self.zero_fill),
            Some(&mut self.density),
            Some(&mut self.benefit),
            Some(&mut self.overhead),
            Some(&mut self.sampler),
            Some(&mut self.layout),
            optional(&mut self.migrator),
        ];
        tasks.into_iter().enumerate().filter_map(|(rank, task)| Some((rank, task?)))
    }

    /// Starts and ends the optional tasks, by what the last scan has shown.
    pub fn follow(&mut self, process: &ProcessState) {
        keep_if(&mut self.replicator, process.recent_cpus.is_some());
        keep_if(&mut self.second_level, process.guest.is_some());
        keep_if(&mut self.block_nodes, process.guest.is_some());
        keep_if(&mut self.migrator, process.tables.is_some());
    }
}

fn optional<T: ProcessTask + 'static>(task: &mut Option<Box<T>>) -> Option<&mut dyn ProcessTask> {
    Some(task.as_deref_mut()?)
}

fn keep_if<T: Default>(task: &mut Option<Box<T>>, is_needed: bool) {
    if is_needed {
        task.get_or_insert_default();
    } else {
        *task = None;
    }
}

/// Sends the requests that admission and the host's tasks have queued.
#[derive(Debug, Default)]
struct Queued;

impl ProcessTask for Queued {
    fn due(&self, process: &ProcessState, _: &HostState) -> Option<Time> {
        (!process.requests.waiting.is_empty()).then_some(Time::ALWAYS)
    }

    fn poll(&mut self, cx: &mut ProcessContext<'_>) -> Option<Request> {
        Some(cx.process.requests.send_next(cx.host.now))
    }
}
