//! What a policy is asked, and what it is shown.

use hugepaged_types::{Bytes, ProcessId, Share};

use crate::model::{Overhead, ProcessState, RegionTable, Slot};

/// What a policy knows of a process.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Candidate {
    pub id: ProcessId,
    /// The highest bucket among its queued regions, and the lowest among its huge pages.
    pub top_bucket: usize,
    pub lowest_huge_bucket: usize,
    /// The number of the last turn that it had.
    pub last_turn: u64,
    pub huge: Bytes,
    pub weight: u16,
    pub overhead: Option<Overhead>,
}

impl Candidate {
    pub fn of(process: &ProcessState) -> Self {
        let regions = &process.regions;
        let bucket = |slot: Option<Slot>| slot.map_or(0, |slot| regions.get(slot).bucket());
        Self {
            id: process.id,
            top_bucket: bucket(regions.hottest_queued()),
            lowest_huge_bucket: bucket(regions.coldest_splittable()),
            last_turn: process.last_turn,
            huge: regions.totals.committed,
            weight: process.settings.weight,
            overhead: process.mmu.overhead,
        }
    }

    pub fn huge_per_weight(&self) -> u64 {
        self.huge.0 / u64::from(self.weight)
    }

    /// What the process must give a peer so that both hold in proportion to their weights. A surplus of
    /// under a twentieth is not worth the copying.
    pub fn above_fair_share(&self, peer: &Self) -> Bytes {
        let weight = f64::from(self.weight);
        let fair = Share::from_fraction(weight / (weight + f64::from(peer.weight)))
            .of(self.huge + peer.huge);
        self.huge.saturating_sub(Share::percent(105).of(fair))
    }
}

pub(crate) trait Policy: Sync {
    /// Whether only hot regions are queued.
    fn needs_heat(&self) -> bool {
        true
    }

    /// Whether a process gets huge pages also while budget or memory is scarce.
    fn gains_enough(&self, _overhead: Option<Overhead>, _min_overhead: Share) -> bool {
        true
    }

    /// Who gets the next huge page. All candidates have queued regions, and no guard blocks them.
    fn next_process(&self, candidates: &[Candidate]) -> Option<ProcessId>;

    /// Which of that process's queued regions gets the huge page.
    fn next_region(&self, regions: &mut RegionTable) -> Option<Slot> {
        regions.hottest_queued()
    }

    /// Whether huge pages are taken back when the budget is spent.
    fn moves_budget(&self) -> bool {
        true
    }

    /// How much of its hot huge memory the donor should then give up for the claimant.
    fn surplus(&self, _donor: &Candidate, _claimant: &Candidate) -> Bytes {
        Bytes::ZERO
    }
}

/// A process whose rule lacks its guaranteed minimum goes first. Otherwise the policy chooses freely.
pub(crate) fn next_in_line(
    policy: &dyn Policy,
    candidates: &[Candidate],
    is_owed: impl Fn(ProcessId) -> bool,
) -> Option<ProcessId> {
    let owed: Vec<Candidate> = candidates.iter().filter(|it| is_owed(it.id)).copied().collect();
    policy.next_process(if owed.is_empty() { candidates } else { &owed })
}
