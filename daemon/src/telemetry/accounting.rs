//! Resident memory by state, as `explain` and the metrics both give it.

use std::collections::BTreeMap;

use hugepaged_policy::{Mode, ProcessReport, Report, State};
use hugepaged_types::{Bytes, ProcessId};

use crate::process_table::Entry;

/// Processes that map shared memory mostly map the same, so it counts as much as the most that any
/// one of them has resident.
pub fn add_up(total: &mut BTreeMap<State, Bytes>, process: &ProcessReport) {
    for (&state, &bytes) in &process.bytes_by_state {
        let sum = total.entry(state).or_default();
        *sum = if state == State::SharedMemory { bytes.max(*sum) } else { *sum + bytes };
    }
}

/// Accounts also for a process that the engine has not looked into.
pub fn account(report: &Report<'_>, id: ProcessId, entry: &Entry) -> ProcessReport {
    report.process(id).filter(|process| process.resident() > Bytes::ZERO).unwrap_or_else(|| {
        let state = match (entry.mode(), &entry.failure) {
            (Mode::Ignore, _) => State::Ignored,
            (_, Some(_)) => State::Unavailable,
            (_, None) => State::Measuring,
        };
        ProcessReport {
            bytes_by_state: BTreeMap::from([(state, entry.resident)]),
            ..ProcessReport::default()
        }
    })
}
