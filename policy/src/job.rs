//! One-off actions that an operator orders. They pass over modes and heat, and obey every other guard.

use std::collections::BTreeMap;
use std::mem;
use std::time::Duration;

use hugepaged_types::{Bytes, Footprint, ProcessId, Region, Reply, Request};
use serde::{Deserialize, Serialize};

use crate::guards::Conditions;
use crate::ledger::Ledger;
use crate::process::{Process, Processes};
use crate::promotion::{self, ROUND_LIMIT};
use crate::recovery::{self, BATCH};
use crate::regions::{Criteria, Record};
use crate::sampling::SCAN_LIMIT;
use crate::{Cause, Mode, Pause, State, Time};

const RETRY: Duration = Duration::from_millis(100);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum JobKind {
    Promote,
    Demote,
    /// Split only the huge pages that hold bloat.
    #[serde(rename = "Reclaim")]
    SplitUnderused,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct JobRequest {
    pub kind: JobKind,
    pub processes: Vec<ProcessId>,
    /// The most to promote, to demote, or to free.
    pub max: Bytes,
    pub dry_run: bool,
}

/// In a dry run, what would have happened.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct JobProgress {
    /// Anonymous memory that the job has been through, of `total`.
    pub examined: Bytes,
    pub total: Bytes,
    /// Memory that is now on pages of the other size.
    pub changed: Bytes,
    pub added: Bytes,
    pub freed: Bytes,
    pub skipped: BTreeMap<&'static str, Bytes>,
    /// Set in the last notice. An error says why the job stopped early.
    pub end: Option<Result<(), &'static str>>,
}

#[derive(Debug)]
pub(crate) struct Job {
    order: JobRequest,
    pub progress: JobProgress,
    /// The position in `order.processes`, and in that process.
    index: usize,
    cursor: Region,
    /// The job scans for itself, so that it acts on how things are now.
    scanned_to: Region,
    /// Holes that a dry run would have filled in the current process.
    rehearsed: Bytes,
    has_asked_for_audit: bool,
    pub due: Time,
}

impl Job {
    pub fn new(order: JobRequest, processes: &Processes, now: Time) -> Self {
        let known = order.processes.iter().filter_map(|id| processes.get(id));
        let total = known.map(|process| process.footprint.anonymous).sum();
        Self {
            order,
            progress: JobProgress { total, ..JobProgress::default() },
            index: 0,
            cursor: Region::FIRST,
            scanned_to: Region::FIRST,
            rehearsed: Bytes::ZERO,
            has_asked_for_audit: false,
            due: now,
        }
    }

    pub fn current(&self) -> Option<ProcessId> {
        self.order.processes.get(self.index).copied()
    }

    pub fn stop(&mut self, why: &'static str) {
        self.progress.end.get_or_insert(Err(why));
    }

    fn remaining(&self) -> Bytes {
        let done = if self.order.kind == JobKind::SplitUnderused {
            self.progress.freed
        } else {
            self.progress.changed
        };
        self.order.max.saturating_sub(done)
    }

    fn skip(&mut self, reason: &'static str, bytes: Bytes) {
        *self.progress.skipped.entry(reason).or_default() += bytes;
    }

    /// Gives the current process its next order, unless it still has one.
    pub fn step(&mut self, conditions: &mut Conditions, processes: &mut Processes) {
        let now = conditions.now;
        self.due = now + RETRY;
        self.order.dry_run |= conditions.settings.dry_run;
        let smallest_step =
            if self.order.kind == JobKind::SplitUnderused { Bytes::PAGE } else { Bytes::REGION };
        let Some(id) = self.current() else {
            self.progress.examined = self.progress.total;
            return self.progress.end = Some(Ok(()));
        };
        let mut ledger = Ledger::tally(processes, conditions);
        let targets = self.order.processes.iter().filter_map(|id| processes.get(id));
        for process in targets.filter(|process| !process.is_managed()) {
            ledger.charge(process, process.regions.committed());
        }
        let Some(process) =
            processes.get_mut(&id).filter(|process| process.settings.mode != Mode::Ignore)
        else {
            // The rest of a unit is still to be served.
            if self.order.processes.len() == 1 {
                self.stop("the process has exited, or is ignored now");
            }
            return self.next_process(now);
        };
        if process.unreachable && process.added.is_awaited {
            self.stop("a process is out of the daemon's reach");
        } else if process.is_stuck(now) {
            self.stop("a kernel call on a process hangs");
        } else if conditions.pause != Pause::No {
            self.stop("the daemon is paused");
        } else if process.has_errand(|cause| cause == Cause::Operator) {
            // Its reply brings the next step.
        } else if self.cursor == Region::END || self.remaining() < smallest_step {
            self.next_process(now);
        } else if self.cursor == self.scanned_to {
            process.order(Request::Scan { from: self.cursor, limit: SCAN_LIMIT }, Cause::Operator);
        } else {
            self.due = now;
            match self.order.kind {
                JobKind::Promote => self.promote(process, &mut ledger, conditions),
                JobKind::Demote | JobKind::SplitUnderused => self.split(process, conditions),
            }
        }
    }

    fn next_process(&mut self, now: Time) {
        self.index += 1;
        (self.cursor, self.scanned_to) = (Region::FIRST, Region::FIRST);
        self.rehearsed = Bytes::ZERO;
        self.has_asked_for_audit = false;
        self.due = now;
    }

    /// The record at the cursor, or `None` at the end of the scanned slice.
    fn peek(&mut self, process: &Process) -> Option<Record> {
        let next = process.regions.iter_from(self.cursor).next().map(|(_, record)| record.clone());
        let next = next.filter(|record| record.region < self.scanned_to);
        self.cursor = next.as_ref().map_or(self.scanned_to, |record| record.region);
        next
    }

    fn pass(&mut self, record: &Record) {
        self.cursor = record.region.next();
        self.progress.examined += Bytes::pages(record.resident);
        self.progress.total = self.progress.total.max(self.progress.examined);
    }

    fn promote(&mut self, process: &mut Process, ledger: &mut Ledger, conditions: &mut Conditions) {
        if self.order.dry_run {
            ledger.charge(process, self.progress.changed);
        }
        let mut ordered = 0;
        while let Some(mut record) = self.peek(process) {
            let is_full =
                ordered == ROUND_LIMIT || self.remaining() < Bytes::REGION * (ordered as u64 + 1);
            let hold = conditions.opt_out(process).or_else(|| conditions.shortage(process, ledger));
            // Its cgroups have not been read yet.
            if hold == Some(State::Measuring) {
                return self.due = conditions.now + RETRY;
            } else if is_full || !(self.order.dry_run || conditions.rate.allows(conditions.now)) {
                return self.due = conditions.rate.ready_at().max(conditions.now);
            }
            // The cap counts huge pages of unknown origin as holes until they are audited.
            let lacks_room = Bytes::pages(record.holes()) > process.room_for_holes();
            if lacks_room
                && process.regions.unaudited() > Bytes::ZERO
                && conditions.host.can_promote
            {
                process.added.is_awaited |= !mem::replace(&mut self.has_asked_for_audit, true);
                if process.added.is_awaited {
                    return self.due = conditions.now + RETRY;
                }
            }
            self.pass(&record);
            if record.huge || record.chosen || record.resident == 0 {
                continue;
            }
            let usual = conditions.criteria(process);
            let mut criteria = Criteria { needs_heat: false, ..usual };
            criteria.allowance.bytes = criteria.allowance.bytes.saturating_sub(self.rehearsed);
            record.stop_waiting();
            let state = hold.unwrap_or(record.classify(&criteria));
            match promotion::choose(&mut record, &criteria).filter(|_| hold.is_none()) {
                None => self.skip(state.name(), Bytes::pages(record.resident)),
                Some(order) if self.order.dry_run => {
                    ledger.charge(process, Bytes::REGION);
                    self.rehearsed += Bytes::pages(order.max_holes);
                    self.progress.added += Bytes::pages(order.max_holes);
                    self.progress.changed += Bytes::REGION;
                }
                Some(order) => {
                    process
                        .regions
                        .update_region(order.region, &usual, |record| record.chosen = true);
                    promotion::spend(order, process, ledger, conditions);
                    process.order_promotion(order, Cause::Operator);
                    ordered += 1;
                }
            }
        }
    }

    fn split(&mut self, process: &mut Process, conditions: &Conditions) {
        let limit = match self.order.kind {
            JobKind::Demote => usize::try_from(self.remaining().whole_regions())
                .map_or(BATCH, |regions| regions.min(BATCH)),
            _ => BATCH,
        };
        let mut batch = Vec::new();
        while batch.len() < limit
            && let Some(record) = self.peek(process)
        {
            self.pass(&record);
            let Footprint { real_time, is_unadvisable, .. } = process.footprint;
            let exclusion = (real_time.then_some(State::RealTime))
                .or(is_unadvisable.then_some(State::MainThreadExited));
            match exclusion.or(record.split_obstacle(conditions.now)) {
                _ if !record.huge || record.chosen => {}
                Some(obstacle) => self.skip(obstacle.name(), Bytes::REGION),
                None => batch.push(record.region),
            }
        }
        if self.order.kind == JobKind::Demote {
            batch.into_iter().for_each(|region| self.demote(region, process, conditions));
        } else if !batch.is_empty() {
            process.order(Request::CountZeroes(batch), Cause::Operator);
        }
    }

    fn demote(&mut self, region: Region, process: &mut Process, conditions: &Conditions) {
        if self.order.dry_run {
            self.progress.changed += Bytes::REGION;
        } else {
            process.order_demotion(region, Cause::Operator, &conditions.criteria(process));
        }
    }

    /// Takes the reply to one of the job's orders. Records have been updated already.
    pub fn take_reply(&mut self, reply: &Reply, process: &mut Process, conditions: &Conditions) {
        self.due = conditions.now;
        match reply {
            Reply::Scanned(scan) => self.scanned_to = scan.span.end,
            Reply::Promoted(results) | Reply::Demoted(results) => {
                for result in results {
                    match result.outcome {
                        Err(refusal) => self.skip(refusal.name(), Bytes::REGION),
                        Ok(pages) if self.order.kind == JobKind::Promote => {
                            self.progress.added += Bytes::pages(pages)
                        }
                        Ok(pages) => self.progress.freed += Bytes::pages(pages),
                    }
                    self.progress.changed += Bytes::regions(result.outcome.is_ok());
                }
            }
            Reply::Zeroes(counts) if self.progress.end.is_none() => {
                let mut wanted = self.remaining();
                for count in counts {
                    match (recovery::bloat_of(count, conditions), count.pages) {
                        (Some(_), _) if wanted == Bytes::ZERO => {}
                        (Some(bytes), _) => {
                            wanted = wanted.saturating_sub(bytes);
                            self.progress.freed +=
                                if self.order.dry_run { bytes } else { Bytes::ZERO };
                            self.demote(count.region, process, conditions);
                        }
                        (None, Ok(_)) => self.skip("in-use", Bytes::REGION),
                        (None, Err(refusal)) => self.skip(refusal.name(), Bytes::REGION),
                    }
                }
            }
            Reply::Failed(_) => self.stop("a process is out of the daemon's reach"),
            _ => {}
        }
    }
}
