//! Times cache lines between a guest's vCPUs, round after round, and regroups them after each.

use std::time::Duration;

use hugepaged_types::{Cpu, FrameReply, FrameRequest, Transfer};

use super::Context;
use crate::replicas::{self, grouping};
use crate::{GroupSource, Pause, Time};

const BATCH: usize = 64;
/// After a request it rests this many times as long. Two threads spin, so that is 1% of a core, and
/// 10% until there are groups at all.
const REST_FACTOR: u32 = 200;
const FIRST_REST_FACTOR: u32 = 20;
const ROUND_INTERVAL: Duration = Duration::from_secs(30);
const RETRY: Duration = Duration::from_secs(2);

#[derive(Debug)]
struct Round {
    cpus: Vec<Cpu>,
    pairs: Vec<[Cpu; 2]>,
    /// Of the first pairs.
    transfers: Vec<Transfer>,
}

#[derive(Debug, Default)]
pub(super) struct TransferTimer {
    round: Option<Round>,
    rounds: u64,
    due: Time,
}

impl TransferTimer {
    pub fn step(&mut self, context: &mut Context<'_>) -> Option<FrameRequest> {
        let conditions = &*context.conditions;
        if conditions.group_source() != GroupSource::Measure || conditions.pause != Pause::No {
            self.round = None;
            return None;
        }
        if !context.has_come(self.due) {
            return None;
        }
        if let Some(Round { pairs, transfers, .. }) = &self.round {
            let rest = pairs.iter().skip(transfers.len());
            return Some(FrameRequest::TimeTransfers(rest.take(BATCH).copied().collect()));
        }
        let Context { conditions, processes, .. } = context;
        self.due = conditions.now + RETRY;
        let is_needed = processes.values().any(|it| replicas::bar(it, conditions).is_none());
        is_needed.then_some(FrameRequest::ListCpus)
    }

    pub fn take(&mut self, reply: FrameReply, took: Duration, context: &mut Context<'_>) {
        // A reload may have come first.
        if context.conditions.group_source() != GroupSource::Measure {
            return;
        }
        let (now, groups) = (context.conditions.now, &mut context.conditions.groups);
        match (reply, &mut self.round) {
            (FrameReply::Cpus(cpus), _) => {
                self.rounds += 1;
                let mut random = fastrand::Rng::with_seed(self.rounds);
                let pairs = grouping::pairs_to_time(&cpus, groups, &mut random);
                (self.round, self.due) = (Some(Round { cpus, pairs, transfers: Vec::new() }), now);
            }
            (FrameReply::Transfers(transfers), Some(round)) if !transfers.is_empty() => {
                round.transfers.extend(transfers);
                let factor = if groups.all().is_empty() { FIRST_REST_FACTOR } else { REST_FACTOR };
                self.due = now + took.saturating_mul(factor);
            }
            _ => (self.round, self.due) = (None, now + ROUND_INTERVAL),
        }
        let Some(round) = self.round.take_if(|it| it.transfers.len() >= it.pairs.len()) else {
            return;
        };
        // A round that was mostly crowded out says less than the last one did.
        let timed = round.transfers.iter().filter(|transfer| transfer.time.is_some()).count();
        if 2 * timed >= round.pairs.len() {
            groups.follow_measurement(grouping::group(&round.cpus, &round.transfers));
        }
        self.due = self.due.max(now + if groups.all().is_empty() { RETRY } else { ROUND_INTERVAL });
        context.attend_to_replicas();
    }
}
