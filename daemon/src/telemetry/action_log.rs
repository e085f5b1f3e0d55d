//! The latest actions, each with its reason and outcome.

use std::collections::VecDeque;
use std::time::{Duration, SystemTime};

use hugepaged_api::{self as api, LogFilter};
use hugepaged_config::is_unit_or_pod;
use hugepaged_policy::{Action, Cause, Notice, ReplicaChange};
use hugepaged_types::{Bytes, FaultSize, Named, ProcessId, Refusal, Region, Span, TablePlacement};

use crate::process_table::Entry;

const MAX_ENTRIES: usize = 8192;
/// An action is merged into an entry that it continues, within this depth and this time.
const MERGE_DEPTH: usize = 32;
const MERGE_TIME: Duration = Duration::from_secs(1);

pub const DONE: &str = "done";

pub fn unix_time() -> Duration {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default()
}

/// One action, whatever its kind.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ActionRecord {
    pub process: Option<ProcessId>,
    pub action: &'static str,
    pub reason: &'static str,
    pub outcome: &'static str,
    pub span: Option<Span>,
    pub bytes: Bytes,
    pub rss_change: i64,
}

impl ActionRecord {
    pub fn of(notice: &Notice) -> Option<Self> {
        let record = |process, action, reason, bytes, outcome| {
            let process = Some(process);
            Self { process, action, reason, outcome, span: None, bytes, rss_change: 0 }
        };
        let on_region = |process, action: Action, cause: Cause, region, change: Bytes, outcome| {
            let size = match action {
                Action::Attach | Action::Detach => Bytes::GIGABYTE,
                Action::Promote | Action::Demote | Action::Move => Bytes::REGION,
            };
            Self {
                span: Some(Span { start: region, end: Region(region.0 + size.whole_regions()) }),
                rss_change: change.0.cast_signed() * if action == Action::Demote { -1 } else { 1 },
                ..record(process, action.name(), cause.name(), size, outcome)
            }
        };
        Some(match *notice {
            Notice::Acted { process, action, cause, result } => {
                // The pages that a move reports were traded, and leave the RSS as it is.
                let pages = if action == Action::Move { 0 } else { result.outcome.unwrap_or(0) };
                let outcome = result.outcome.map_or_else(Refusal::name, |_| DONE);
                on_region(process, action, cause, result.region, Bytes::pages(pages), outcome)
            }
            Notice::WouldPromote { process, region, cause } => {
                on_region(process, Action::Promote, cause, region, Bytes::ZERO, "dry-run")
            }
            Notice::WouldFree { process, region, bytes } => {
                on_region(process, Action::Demote, Cause::Bloat, region, bytes, "dry-run")
            }
            Notice::Moved { process, result } => {
                let obstacle = result.obstacles().into_iter().find(|&(_, pages)| pages > 0);
                let outcome = obstacle.filter(|_| result.placed() == 0).map_or(DONE, |it| it.0);
                let (reason, moved) = (Cause::Coalescing.name(), Bytes::pages(result.placed()));
                let span = Some(Span::single(result.region));
                Self { span, ..record(process, Action::Move.name(), reason, moved, outcome) }
            }
            Notice::TablesMoved { process, ref result, to_pool } => {
                let refusal = result.refusals.first().filter(|_| result.tables == 0);
                let outcome = refusal.map_or(DONE, Named::name);
                let reason = if to_pool { "pool" } else { "remote" };
                record(process, "migrate-tables", reason, Bytes::pages(result.tables), outcome)
            }
            Notice::SecondLevelPlaced { process, placement, dropped } => {
                let (action, reason) = match placement {
                    TablePlacement::On(_) => ("migrate-second-level", "thin"),
                    TablePlacement::Replicated => ("replicate-second-level", "wide"),
                    TablePlacement::Anywhere => ("drop-replicas", "unwanted"),
                };
                record(process, action, reason, dropped, DONE)
            }
            Notice::Replicas { process, change, size } => {
                let (action, reason, outcome) = match change {
                    ReplicaChange::Made => ("replicate-tables", "wide", DONE),
                    ReplicaChange::Refused(why) => ("replicate-tables", "wide", why.name()),
                    ReplicaChange::Dropped(why) => ("drop-table-replicas", why.name(), DONE),
                };
                record(process, action, reason, size, outcome)
            }
            Notice::MigratedToNode { process, result } => {
                let outcome = if result.moved == 0 { Refusal::Unmovable.name() } else { DONE };
                let (reason, moved) = (Cause::GuestTables.name(), Bytes::pages(result.moved));
                record(process, "move-to-node", reason, moved, outcome)
            }
            Notice::FaultSizeSet { process, size } => {
                let action = match size {
                    Some(FaultSize::Base) => "fault-4KiB",
                    Some(FaultSize::Huge) => "fault-2MiB",
                    Some(FaultSize::Gigantic) => "fault-1GiB",
                    None => "fault-default",
                };
                record(process, action, "first-touch", Bytes::ZERO, DONE)
            }
            Notice::Evacuated(step) => {
                let (action, reason, bytes) = ("evacuate", "compaction", step.copied);
                let outcome = step.obstacle.map_or(DONE, Refusal::name);
                Self { process: None, action, reason, outcome, span: None, bytes, rss_change: 0 }
            }
            Notice::Fragmented { .. }
            | Notice::RecoveryStarted(_)
            | Notice::RecoveryEnded(_)
            | Notice::ReplicaUpkeep(_)
            | Notice::VcpusLocated(..)
            | Notice::Traded(_)
            | Notice::GuestRefused(..)
            | Notice::FreePagesZeroed(_)
            | Notice::Zeroing(_)
            | Notice::Job(_)
            | Notice::Compaction(_)
            | Notice::Resumed => return None,
        })
    }

    /// Returns false if `next` does not continue this action.
    fn merge(&mut self, next: &Self) -> bool {
        let kind = |record: &Self| (record.process, record.action, record.reason, record.outcome);
        let span = match (self.span, next.span) {
            _ if kind(self) != kind(next) => return false,
            (Some(a), Some(b)) if a.end == b.start || b.end == a.start => {
                Some(Span { start: a.start.min(b.start), end: a.end.max(b.end) })
            }
            (None, None) => None,
            _ => return false,
        };
        self.span = span;
        self.bytes += next.bytes;
        self.rss_change += next.rss_change;
        true
    }
}

/// A log entry outlives its process, so it keeps copies of the process's names.
struct LogEntry {
    time: Duration,
    record: ActionRecord,
    owner: u32,
    comm: Option<Box<str>>,
    unit: Option<Box<str>>,
    pod: Option<Box<str>>,
    rule: Option<Box<str>>,
}

#[derive(Default)]
pub struct ActionLog {
    entries: VecDeque<LogEntry>,
    has_forgotten: bool,
}

impl ActionLog {
    pub fn push(
        &mut self,
        time: Duration,
        record: ActionRecord,
        process: Option<&Entry>,
        rule: Option<&str>,
    ) {
        let recent = self.entries.iter_mut().rev().take(MERGE_DEPTH);
        if recent
            .take_while(|entry| time.abs_diff(entry.time) < MERGE_TIME)
            .any(|entry| entry.record.merge(&record))
        {
            return;
        }
        if self.entries.len() == MAX_ENTRIES {
            self.entries.pop_front();
            self.has_forgotten = true;
        }
        let info = process.map(Entry::info);
        self.entries.push_back(LogEntry {
            time,
            record,
            owner: process.map_or(0, |process| process.description.owner),
            comm: info.map(|info| info.comm.as_str().into()),
            unit: info.and_then(|info| info.unit()).map(Into::into),
            pod: info.and_then(|info| info.pod()).map(Into::into),
            rule: rule.map(Into::into),
        });
    }

    /// `may_see` tells whether the caller may see the processes of a user.
    pub fn select(&self, filter: &LogFilter, may_see: impl Fn(u32) -> bool) -> api::Log {
        let period = filter.since.unwrap_or(0.0)..=filter.until.unwrap_or(f64::MAX);
        let is_wanted = |entry: &&LogEntry| {
            let is_in = |name| is_unit_or_pod(name, entry.unit.as_deref(), entry.pod.as_deref());
            may_see(entry.owner)
                && period.contains(&entry.time.as_secs_f64())
                && filter.pid.is_none_or(|pid| entry.record.process.is_some_and(|id| id.pid == pid))
                && filter.unit.as_deref().is_none_or(is_in)
        };
        let newest =
            self.entries.iter().rev().filter(is_wanted).take(filter.limit.unwrap_or(MAX_ENTRIES));
        let mut actions: Vec<_> = newest.map(LogEntry::describe).collect();
        actions.reverse();
        let oldest = if self.has_forgotten { self.entries.front() } else { None };
        api::Log { actions, forgotten_before: oldest.map(|entry| entry.time.as_secs_f64()) }
    }
}

impl LogEntry {
    fn describe(&self) -> api::Action {
        let ActionRecord { process, action, reason, outcome, span, bytes, rss_change } =
            self.record;
        api::Action {
            time: self.time.as_secs_f64(),
            pid: process.map(|id| id.pid),
            comm: self.comm.as_deref().map(Into::into),
            unit: self.unit.as_deref().map(Into::into),
            pod: self.pod.as_deref().map(Into::into),
            rule: self.rule.as_deref().map(Into::into),
            action: action.into(),
            start: span.map(|span| span.start.start().0),
            end: span.map(|span| span.end.start().0),
            bytes: bytes.0,
            reason: reason.into(),
            outcome: outcome.into(),
            rss_change_bytes: rss_change,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn would_promote(region: u64) -> ActionRecord {
        let process = ProcessId { generation: 1, pid: 1 };
        ActionRecord::of(&Notice::WouldPromote {
            process,
            region: Region(region),
            cause: Cause::Operator,
        })
        .unwrap()
    }

    #[test]
    fn neighbours_merge_within_a_second_and_the_oldest_entries_go() {
        let mut log = ActionLog::default();
        for (millis, region) in [(0, 5), (1, 9), (2, 6), (3, 4), (1500, 7)] {
            log.push(Duration::from_millis(millis), would_promote(region), None, None);
        }
        let spans = log.entries.iter().map(|entry| entry.record.span.unwrap());
        assert!(spans.map(|span| span.start.0..span.end.0).eq([4..7, 9..10, 7..8]));
        assert_eq!(log.entries[0].record.bytes, Bytes::regions(3u64));
        assert!(!log.has_forgotten);

        (0..MAX_ENTRIES as u64)
            .for_each(|n| log.push(MERGE_TIME * 9, would_promote(2 * n), None, None));
        assert!(log.has_forgotten && log.entries.len() == MAX_ENTRIES);
        assert_eq!(log.entries[0].time, MERGE_TIME * 9);
    }
}
