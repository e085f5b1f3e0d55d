//! HawkEye's access-coverage policy (sections 3.3 and 3.4 of the paper): the highest bucket of any
//! process goes first, and processes that share that bucket take turns.

use std::cmp::Reverse;

use hugepaged_types::{Bytes, ProcessId};

use super::{Contender, Policy};

pub(super) struct Coverage;

impl Policy for Coverage {
    fn name(&self) -> &'static str {
        "coverage"
    }

    fn next_process(&self, contenders: &[Contender]) -> Option<ProcessId> {
        let next = contenders.iter().min_by_key(|c| (Reverse(c.top_bucket), c.last_turn));
        next.map(|contender| contender.id)
    }

    /// The gap between the two conditions keeps the pages from moving back.
    fn surplus(&self, donor: &Contender, claimant: &Contender) -> Bytes {
        if claimant.top_bucket >= donor.lowest_huge_bucket + 3 {
            Bytes::UNLIMITED
        } else if claimant.top_bucket + 1 >= donor.lowest_huge_bucket {
            donor.above_fair_share(claimant)
        } else {
            Bytes::ZERO
        }
    }
}
