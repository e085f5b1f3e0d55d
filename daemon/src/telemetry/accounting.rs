//! The figures that `explain` and the metrics both give.

use std::collections::BTreeMap;

use hugepaged_policy::{Mode, ProcessReport, Report, State};
use hugepaged_types::{Bytes, GuestCensus, NodeShare, ProcessId, TablePlacement};

use crate::process_table::Entry;

/// Adds a process to `total`. Processes mostly map the same shared memory, so shared memory counts as
/// the most that any one process has resident.
pub fn add_up(total: &mut BTreeMap<State, Bytes>, process: &ProcessReport) {
    for (&state, &bytes) in &process.bytes_by_state {
        let sum = total.entry(state).or_default();
        *sum = if state == State::SharedMemory { bytes.max(*sum) } else { *sum + bytes };
    }
}

/// The engine's report on a process, or its RSS under one state if the engine has not scanned it.
pub fn account(report: &Report<'_>, id: ProcessId, entry: &Entry) -> ProcessReport {
    let process = report.process(id).unwrap_or_default();
    let state = match (entry.mode(), &entry.failure) {
        _ if process.resident() > Bytes::ZERO => return process,
        (Mode::Ignore, _) => State::Ignored,
        (_, Some(_)) => State::Unavailable,
        (_, None) => State::Measuring,
    };
    let bytes_by_state = BTreeMap::from([(state, entry.resident)]);
    ProcessReport { bytes_by_state, scans: process.scans, ..ProcessReport::default() }
}

/// The second-level tables on a vCPU's own node, as the mean over the vCPUs, and the total.
pub fn local_tables(census: &GuestCensus) -> (u64, u64) {
    let sum = |of: fn(&NodeShare) -> u64| census.shares.iter().map(of).sum::<u64>();
    let local = if census.placement == TablePlacement::Replicated {
        sum(|share| if share.vcpus > 0 { share.tables.into() } else { 0 })
    } else {
        sum(|share| u64::from(share.tables) * u64::from(share.vcpus))
            / sum(|share| share.vcpus.into()).max(1)
    };
    (local, sum(|share| share.tables.into()))
}
