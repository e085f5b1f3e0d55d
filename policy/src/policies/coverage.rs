//! HawkEye's access-coverage policy (sections 3.3 and 3.4 of the paper): the highest bucket of any
//! process goes first, and processes that share that bucket take turns.

use std::cmp::Reverse;

use hugepaged_types::{Bytes, ProcessId};

use super::policy::{Candidate, Policy};

pub(super) struct Coverage;

impl Policy for Coverage {
    fn next_process(&self, candidates: &[Candidate]) -> Option<ProcessId> {
        let next = candidates.iter().min_by_key(|c| (Reverse(c.top_bucket), c.last_turn));
        next.map(|candidate| candidate.id)
    }

    /// The gap between the two conditions keeps the pages from moving back.
    fn surplus(&self, donor: &Candidate, claimant: &Candidate) -> Bytes {
        if claimant.top_bucket >= donor.lowest_huge_bucket + 3 {
            Bytes::UNLIMITED
        } else if claimant.top_bucket + 1 >= donor.lowest_huge_bucket {
            donor.above_fair_share(claimant)
        } else {
            Bytes::ZERO
        }
    }
}
