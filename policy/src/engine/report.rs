//! Read-only views of the engine, for `status`, `ps` and `explain`.

use std::collections::BTreeMap;

use hugepaged_types::{
    Bytes, DomainId, FaultSize, GuestCensus, Named, ObjectKind, ProcessId, Region,
};
use strum::VariantArray;

use super::process_tasks::ProcessTasks;
use super::scheduler::Scheduler;
use crate::admission::{Budgets, Requester, pud_blocked_reason};
use crate::interface::{Host, Mode, Pause, State};
use crate::model::{Contiguity, HostState, Overhead, ProcessState, Processes};
use crate::monitor::BenefitEstimate;
use crate::numa::{Locality, ReplicaReport};

/// The engine as of its last step.
pub struct Report<'a> {
    scheduler: &'a Scheduler,
    host: &'a HostState,
    processes: &'a Processes,
    budgets: Budgets,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct ProcessReport {
    /// Every resident byte. States with none are left out.
    pub bytes_by_state: BTreeMap<State, Bytes>,
    /// The part of the huge memory that is on 1 GiB pages.
    pub gigantic: Bytes,
    pub added: Bytes,
    /// Released from huge pages that are not split yet. It is held, and not resident.
    pub stranded: Bytes,
    pub scans: u64,
    pub is_steady: bool,
    pub overhead: Option<Overhead>,
    pub locality: Option<Locality>,
    pub contiguity: Option<Contiguity>,
    /// Address space that has a place of its own in physical memory.
    pub anchored: Bytes,
    pub estimate: BenefitEstimate,
    /// The page size that its faults have been given.
    pub fault: Option<FaultSize>,
    pub guest: Option<GuestReport>,
    /// Only where the config asks for replicas.
    pub replicas: Option<ReplicaReport>,
    pub page_tables: Bytes,
    pub object: Option<ObjectKind>,
}

impl ProcessReport {
    pub fn bytes_in(&self, state: State) -> Bytes {
        self.bytes_by_state.get(&state).copied().unwrap_or_default()
    }

    pub fn resident(&self) -> Bytes {
        self.bytes_by_state.values().copied().sum()
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RegionReport {
    pub region: Region,
    pub state: State,
    pub resident: Bytes,
    /// The average number of pages touched in a window, if that is known.
    pub coverage: Option<u16>,
}

/// An aligned gigabyte of one mapping.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RangeReport {
    pub head: Region,
    /// `gigantic`, `waiting`, or why it is neither.
    pub state: &'static str,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct GuestReport {
    pub vcpus: u16,
    pub ram: Bytes,
    /// Where the guest says that its page tables are, and the part of that on huge pages.
    pub table_blocks: Bytes,
    pub huge_table_blocks: Bytes,
    /// Only on the patched kernel.
    pub census: Option<GuestCensus>,
}

impl GuestReport {
    fn of(process: &ProcessState, tasks: &ProcessTasks) -> Option<Self> {
        let guest = process.guest.as_ref()?;
        let huge = guest.table_blocks.iter().filter(|&&region| process.regions.is_huge(region));
        Some(Self {
            vcpus: process.footprint.vcpus,
            ram: guest.ram_size(),
            table_blocks: Bytes::regions(guest.table_blocks.len() as u64),
            huge_table_blocks: Bytes::regions(huge.count() as u64),
            census: tasks.second_level.as_ref()?.census.clone(),
        })
    }
}

impl<'a> Report<'a> {
    pub(super) fn of(scheduler: &'a Scheduler) -> Self {
        let Scheduler { host, processes, .. } = scheduler;
        Self { scheduler, host, processes, budgets: Budgets::tally(processes, host) }
    }

    /// The policy at work, which `auto` has chosen if the config says so.
    pub fn policy(&self) -> &'static str {
        self.host.policy_choice().name()
    }

    pub fn host(&self) -> Host {
        self.host.kernel
    }

    pub fn pause(&self) -> Pause {
        self.host.pause
    }

    pub fn stuck_processes(&self) -> usize {
        let now = self.host.now;
        self.processes.values().filter(|process| process.is_stuck(now)).count()
    }

    pub fn huge_bytes(&self, id: ProcessId) -> Bytes {
        self.processes.get(&id).map_or(Bytes::ZERO, |process| process.regions.bytes_in(State::Huge))
    }

    /// Of the managed processes.
    pub fn gigantic_bytes(&self) -> Bytes {
        let managed = self.processes.values().filter(|process| process.is_managed());
        managed.map(|process| process.gigabytes.mapped_bytes()).sum()
    }

    /// Where bloat is being recovered.
    pub fn recovering(&self) -> impl Iterator<Item = DomainId> {
        self.host.headroom.recovering()
    }

    pub fn is_fragmented(&self) -> bool {
        self.host.fragmentation.has_failed() && self.processes.values().any(|it| it.has_demand())
    }

    pub fn process(&self, id: ProcessId) -> Option<ProcessReport> {
        let process =
            self.processes.get(&id).filter(|process| process.settings.mode != Mode::Ignore)?;
        let tasks = &self.scheduler.entries[&id].tasks;
        let shown = self.relabel(process);
        let mut bytes_by_state = BTreeMap::new();
        let mut add = |state, bytes: Bytes| {
            if bytes > Bytes::ZERO {
                *bytes_by_state.entry(state).or_default() += bytes;
            }
        };
        let mut in_regions = Bytes::ZERO;
        for &state in State::VARIANTS {
            in_regions += process.regions.bytes_in(state);
            add(shown(state), process.regions.bytes_in(state));
        }
        let footprint = &process.footprint;
        add(State::SmallMapping, footprint.anonymous.saturating_sub(in_regions));
        add(State::File, footprint.file);
        add(State::SharedMemory, footprint.shared_memory);
        add(State::Hugetlb, footprint.hugetlb);
        Some(ProcessReport {
            bytes_by_state,
            gigantic: process.gigabytes.mapped_bytes(),
            added: if id.is_object() { Bytes::ZERO } else { process.added.known(&process.regions) },
            page_tables: footprint.page_tables,
            object: footprint.object,
            stranded: tasks.partially_mapped.stranded(),
            scans: tasks.sampler.passes,
            is_steady: tasks.sampler.is_steady,
            overhead: process.mmu.overhead,
            locality: tasks.migrator.as_ref().and_then(|migrator| migrator.locality),
            contiguity: tasks.layout.contiguity,
            estimate: tasks.benefit.estimate(process, self.host),
            fault: process.thp_override.fault,
            guest: GuestReport::of(process, tasks),
            replicas: self.replicas(id),
            anchored: process.layout.anchors.iter().map(|a| Bytes::regions(a.span.length())).sum(),
        })
    }

    pub fn replicas(&self, id: ProcessId) -> Option<ReplicaReport> {
        let process = self.processes.get(&id)?;
        Some(self.scheduler.entries[&id].tasks.replicator.as_ref()?.report(process, self.host))
    }

    /// In address order.
    pub fn regions(&self, id: ProcessId, from: Region) -> impl Iterator<Item = RegionReport> {
        self.processes.get(&id).into_iter().flat_map(move |process| {
            let shown = self.relabel(process);
            let records = process.regions.iter_from(from).map(|(_, record)| record);
            records.filter(|record| record.resident > 0).map(move |record| RegionReport {
                region: record.region,
                state: shown(record.state),
                resident: Bytes::pages(record.resident),
                coverage: (record.hotness.is_some() && !record.no_access_info)
                    .then_some(record.coverage),
            })
        })
    }

    pub fn ranges(&self, id: ProcessId) -> impl Iterator<Item = RangeReport> {
        let host = self.host;
        self.processes.get(&id).into_iter().flat_map(move |process| {
            process.gigabytes.iter().map(move |(head, range)| {
                let state = match range.unpromoted {
                    _ if range.mapped_at.is_some() => "gigantic",
                    _ if !host.builds_gigantic_for(process) => "disabled",
                    None => "not-hot-and-full",
                    Some(_) if range.node.is_none() => "several-nodes",
                    Some(bytes) => (pud_blocked_reason(process, bytes, &self.budgets, host))
                        .map(State::name)
                        .or(range.backoff_reason(host.now))
                        .unwrap_or(State::Waiting.name()),
                };
                RangeReport { head, state }
            })
        })
    }

    /// The memory that is zeroed, or about to be, for faults.
    pub fn reserved(&self) -> Bytes {
        self.scheduler.host_tasks.frames.tasks.reserve.held()
    }

    /// A region's state knows nothing of what holds back its whole process.
    fn relabel(&self, process: &ProcessState) -> impl Fn(State) -> State + use<> {
        let host = self.host;
        let exclusion = host.exclusion(process);
        let inactive_reason = host
            .inactive_reason(process)
            .or(host.clearing_is_harmful(process).then_some(State::HostSwapping));
        let blocked = host.blocked_reason(Requester::Policy, process, &self.budgets);
        move |state| {
            match state {
                State::Huge => None,
                State::Waiting => blocked,
                State::Measuring => inactive_reason,
                _ => exclusion,
            }
            .unwrap_or(state)
        }
    }
}
