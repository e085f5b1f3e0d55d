//! HawkEye's fairness (sections 2.3 and 3.4 of the paper): the process that loses the most time to
//! page walks goes first. Processes that suffer alike are peers, and share by weight.

use hugepaged_types::{Bytes, ProcessId, Share};

use super::policy::{Candidate, Policy};
use crate::model::{Overhead, OverheadSource};

/// Taking pages away needs a wider lead than being served first does.
const HYSTERESIS: f64 = 1.5;

pub(super) struct MmuOverhead;

fn need(candidate: &Candidate) -> Option<Share> {
    candidate.overhead?.without_huge
}

/// Overheads within this factor of each other count as equal.
fn tolerance(candidate: &Candidate) -> f64 {
    match candidate.overhead.map(|overhead| overhead.source) {
        Some(OverheadSource::MeasuredCycles | OverheadSource::CountedWalks) => 1.5,
        Some(OverheadSource::Estimated) | None => 3.0,
    }
}

/// A weight can lift a process to be a peer, but never above one. A process whose need is not known
/// is everybody's peer.
fn outranks(first: &Candidate, second: &Candidate, margin: f64) -> bool {
    let (Some(high), Some(low)) = (need(first), need(second)) else { return false };
    let lift = (f64::from(second.weight) / f64::from(first.weight)).max(1.0);
    high.fraction() > low.fraction() * lift * margin * tolerance(first).max(tolerance(second))
}

impl Policy for MmuOverhead {
    fn gains_enough(&self, overhead: Option<Overhead>, min_overhead: Share) -> bool {
        overhead.and_then(|overhead| overhead.without_huge).is_none_or(|need| need >= min_overhead)
    }

    fn next_process(&self, candidates: &[Candidate]) -> Option<ProcessId> {
        let worst = candidates.iter().max_by_key(|candidate| need(candidate))?;
        let peers = candidates.iter().filter(|candidate| !outranks(worst, candidate, 1.0));
        peers.min_by_key(|peer| (peer.huge_per_weight(), peer.last_turn)).map(|peer| peer.id)
    }

    fn surplus(&self, donor: &Candidate, claimant: &Candidate) -> Bytes {
        if outranks(claimant, donor, HYSTERESIS) {
            Bytes::UNLIMITED
        } else if outranks(donor, claimant, 1.0) {
            Bytes::ZERO
        } else {
            donor.above_fair_share(claimant)
        }
    }
}
