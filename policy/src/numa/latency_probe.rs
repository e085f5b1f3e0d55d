//! Times cache lines between a guest's vCPUs, round after round, and regroups them after each.

use hugepaged_types::{Cpu, FrameReply, FrameRequest, Transfer};

use super::grouping::{group_by_latency, pairs_to_time};
use super::replica_target::{processes_with_replicators, replicas_blocked_reason};
use crate::interface::GroupSource;
use crate::physical::{FrameCompletion, FrameContext, FrameTask};
use crate::prelude::*;

const BATCH: usize = 64;
/// Two threads spin, so timing uses 1% of a core, and 10% until there are groups at all.
const DUTY: DutyCycle = DutyCycle(200);
const FIRST_DUTY: DutyCycle = DutyCycle(20);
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
pub(crate) struct LatencyProbe {
    round: Option<Round>,
    rounds: u64,
    due: Time,
}

impl FrameTask for LatencyProbe {
    fn poll(&mut self, cx: &mut FrameContext<'_>) -> Option<FrameRequest> {
        let host = &*cx.host;
        if host.group_source() != GroupSource::Measure || host.is_paused() {
            self.round = None;
            return None;
        }
        if !cx.has_come(self.due) {
            return None;
        }
        if let Some(Round { pairs, transfers, .. }) = &self.round {
            let rest = pairs.iter().skip(transfers.len());
            return Some(FrameRequest::TimeTransfers(rest.take(BATCH).copied().collect()));
        }
        let FrameContext { host, processes, .. } = cx;
        self.due = host.now + RETRY;
        let is_needed = processes.values().any(|it| replicas_blocked_reason(it, host).is_none());
        is_needed.then_some(FrameRequest::ListCpus)
    }

    fn on_reply(&mut self, done: &FrameCompletion<'_>, cx: &mut FrameContext<'_>) {
        // A reload may have come first.
        if cx.host.group_source() != GroupSource::Measure {
            return;
        }
        let (now, groups) = (cx.host.now, &mut cx.host.groups);
        match (done.reply, &mut self.round) {
            (FrameReply::Cpus(cpus), _) => {
                self.rounds += 1;
                let mut random = fastrand::Rng::with_seed(self.rounds);
                let pairs = pairs_to_time(cpus, groups, &mut random);
                self.round = Some(Round { cpus: cpus.clone(), pairs, transfers: Vec::new() });
                self.due = now;
            }
            (FrameReply::Transfers(transfers), Some(round)) if !transfers.is_empty() => {
                round.transfers.extend(transfers);
                let duty = if groups.all().is_empty() { FIRST_DUTY } else { DUTY };
                self.due = now + duty.idle_after(done.took);
            }
            _ => {
                self.round = None;
                self.due = now + ROUND_INTERVAL;
            }
        }
        let Some(round) = self.round.take_if(|it| it.transfers.len() >= it.pairs.len()) else {
            return;
        };
        // A round that was mostly crowded out says less than the last one did.
        let timed = round.transfers.iter().filter(|transfer| transfer.time.is_some()).count();
        if 2 * timed >= round.pairs.len() {
            groups.follow_measurement(group_by_latency(&round.cpus, &round.transfers));
        }
        self.due = self.due.max(now + if groups.all().is_empty() { RETRY } else { ROUND_INTERVAL });
        cx.out.to_dispatch.extend(processes_with_replicators(cx.processes));
    }
}
