//! Read-only views of the engine, for `status`, `ps` and `explain`.

use std::collections::BTreeMap;

use hugepaged_types::{Bytes, DomainId, FaultSize, ProcessId, Region};

use crate::ledger::Ledger;
use crate::physical::gigantic;
use crate::policies::Policy;
use crate::process::Process;
use crate::{
    BenefitEstimate, Contiguity, Engine, GuestReport, Host, Locality, Mode, Overhead, Pause,
    ReplicaReport, State, appraisal,
};

/// The engine as of its last step.
pub struct Report<'a> {
    engine: &'a Engine,
    ledger: Ledger,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct ProcessReport {
    /// Every resident byte. States with none are left out.
    pub bytes_by_state: BTreeMap<State, Bytes>,
    /// Of what is huge.
    pub gigantic: Bytes,
    pub added: Bytes,
    /// Released from huge pages that are not split yet. It is held, and not resident.
    pub stranded: Bytes,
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
pub enum Heat {
    /// The average number of pages touched in a window.
    Coverage(u16),
    Unknown,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RegionReport {
    pub region: Region,
    pub state: State,
    pub resident: Bytes,
    pub heat: Heat,
}

/// An aligned gigabyte of one mapping.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RangeReport {
    pub head: Region,
    /// `gigantic`, `waiting`, or why it is neither.
    pub state: &'static str,
}

impl Engine {
    pub fn report(&self) -> Report<'_> {
        Report { engine: self, ledger: Ledger::tally(&self.processes, &self.conditions) }
    }
}

impl Report<'_> {
    /// The policy at work, which `auto` has chosen if the config says so.
    pub fn policy(&self) -> &'static str {
        self.engine.conditions.policy().map_or("off", Policy::name)
    }

    pub fn host(&self) -> Host {
        self.engine.conditions.host
    }

    pub fn pause(&self) -> Pause {
        self.engine.conditions.pause
    }

    pub fn stuck_processes(&self) -> usize {
        let now = self.engine.conditions.now;
        self.engine.processes.values().filter(|process| process.is_stuck(now)).count()
    }

    pub fn huge_bytes(&self, id: ProcessId) -> Bytes {
        self.engine
            .processes
            .get(&id)
            .map_or(Bytes::ZERO, |process| process.regions.bytes_in(State::Huge))
    }

    /// Of the managed processes.
    pub fn gigantic_bytes(&self) -> Bytes {
        let managed = self.engine.processes.values().filter(|process| process.is_managed());
        managed.map(|process| process.ranges.mapped_bytes()).sum()
    }

    /// Where bloat is being recovered.
    pub fn recovering(&self) -> impl Iterator<Item = DomainId> {
        self.engine.conditions.headroom.recovering()
    }

    pub fn is_fragmented(&self) -> bool {
        let Engine { conditions, processes, .. } = self.engine;
        let is_waiting =
            |process: &Process| process.is_managed() && process.regions.demand() > Bytes::ZERO;
        conditions.fragmentation.is_wary() && processes.values().any(|process| is_waiting(process))
    }

    pub fn process(&self, id: ProcessId) -> Option<ProcessReport> {
        let process = self
            .engine
            .processes
            .get(&id)
            .filter(|process| process.settings.mode != Mode::Ignore)?;
        let shown = self.relabel(process);
        let mut bytes_by_state = BTreeMap::new();
        let mut add = |state, bytes: Bytes| {
            if bytes > Bytes::ZERO {
                *bytes_by_state.entry(state).or_default() += bytes;
            }
        };
        let mut in_regions = Bytes::ZERO;
        for &state in State::ALL {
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
            gigantic: process.ranges.mapped_bytes(),
            added: process.added.known(&process.regions),
            stranded: process.partial.stranded(),
            overhead: process.meter.overhead(),
            locality: process.tables.as_ref().and_then(|keeper| keeper.locality),
            contiguity: process.locator.contiguity,
            estimate: appraisal::estimate(process, &self.engine.conditions),
            fault: process.governed.fault,
            guest: process.guest.as_ref().map(|guest| guest.report(process)),
            replicas: self.replicas(id),
            anchored: process.locator.anchors.iter().map(|a| Bytes::regions(a.span.length())).sum(),
        })
    }

    pub fn replicas(&self, id: ProcessId) -> Option<ReplicaReport> {
        let process = self.engine.processes.get(&id)?;
        Some(process.replicator.as_ref()?.report(process, &self.engine.conditions))
    }

    /// In address order.
    pub fn regions(&self, id: ProcessId, from: Region) -> impl Iterator<Item = RegionReport> {
        self.engine.processes.get(&id).into_iter().flat_map(move |process| {
            let shown = self.relabel(process);
            let records = process.regions.iter_from(from).map(|(_, record)| record);
            records.filter(|record| record.resident > 0).map(move |record| RegionReport {
                region: record.region,
                state: shown(record.state),
                resident: Bytes::pages(record.resident),
                heat: match record.warmth {
                    Some(_) if !record.blind => Heat::Coverage(record.coverage),
                    _ => Heat::Unknown,
                },
            })
        })
    }

    pub fn ranges(&self, id: ProcessId) -> impl Iterator<Item = RangeReport> {
        let conditions = &self.engine.conditions;
        self.engine.processes.get(&id).into_iter().flat_map(move |process| {
            process.ranges.iter().map(move |(head, range)| {
                let state = match range.unpromoted {
                    _ if range.mapped_at.is_some() => "gigantic",
                    _ if !conditions.builds_gigantic() => "disabled",
                    None => "not-hot-and-full",
                    Some(_) if range.node.is_none() => "several-nodes",
                    Some(bytes) => (gigantic::hold(process, bytes, &self.ledger, conditions))
                        .map(State::name)
                        .or(range.setback(conditions.now))
                        .unwrap_or(State::Waiting.name()),
                };
                RangeReport { head, state }
            })
        })
    }

    /// Zeroed, or about to be, for faults.
    pub fn reserved(&self) -> Bytes {
        self.engine.physical.reserved()
    }

    /// A region's state knows nothing of what holds back its whole process.
    fn relabel(&self, process: &Process) -> impl Fn(State) -> State + use<> {
        let conditions = &self.engine.conditions;
        let exclusion = conditions.exclusion(process);
        let inaction = conditions
            .inaction(process)
            .or(conditions.clearing_is_harmful(process).then_some(State::HostSwapping));
        let hold = conditions.hold(process, &self.ledger);
        move |state| {
            match state {
                State::Huge => None,
                State::Waiting => hold,
                State::Measuring => inaction,
                _ => exclusion,
            }
            .unwrap_or(state)
        }
    }
}
