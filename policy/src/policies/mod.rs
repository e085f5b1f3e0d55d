//! The promotion policies. A policy only ranks: guards, budgets and back-off are the engine's.

mod coverage;
mod mmu_overhead;
mod sequential;

use hugepaged_types::{Bytes, ProcessId, Share};

use crate::process::Process;
use crate::regions::{RegionTable, Slot};
use crate::{Overhead, PolicyChoice};

/// What a policy knows of a process.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Contender {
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

impl Contender {
    pub fn of(id: ProcessId, process: &Process) -> Self {
        let regions = &process.regions;
        let bucket = |slot: Option<Slot>| slot.map_or(0, |slot| regions.get(slot).bucket());
        Self {
            id,
            top_bucket: bucket(regions.hottest_queued()),
            lowest_huge_bucket: bucket(regions.coldest_splittable()),
            last_turn: process.last_turn,
            huge: regions.committed(),
            weight: process.settings.weight,
            overhead: process.meter.overhead(),
        }
    }

    pub fn huge_per_weight(&self) -> u64 {
        self.huge.0 / u64::from(self.weight)
    }

    /// What it must give a peer so that both hold in proportion to their weights. A surplus of
    /// under a twentieth is not worth the copying.
    pub fn above_fair_share(&self, peer: &Self) -> Bytes {
        let weight = f64::from(self.weight);
        let fair = Share::from_fraction(weight / (weight + f64::from(peer.weight)))
            .of(self.huge + peer.huge);
        self.huge.saturating_sub(Share::percent(105).of(fair))
    }
}

pub(crate) trait Policy: Sync {
    fn name(&self) -> &'static str;

    /// Whether only hot regions are queued.
    fn needs_heat(&self) -> bool {
        true
    }

    /// Whether a process gets huge pages also while budget or memory is scarce.
    fn gains_enough(&self, _overhead: Option<Overhead>, _min_overhead: Share) -> bool {
        true
    }

    /// Who gets the next huge page. All contenders have queued regions, and no guard holds them.
    fn next_process(&self, contenders: &[Contender]) -> Option<ProcessId>;

    /// Which of its queued regions gets it.
    fn next_region(&self, regions: &mut RegionTable) -> Option<Slot> {
        regions.hottest_queued()
    }

    /// Whether huge pages are taken back when the budget is spent.
    fn moves_budget(&self) -> bool {
        true
    }

    /// How much of its hot huge memory the donor should then give up for the claimant.
    fn surplus(&self, _donor: &Contender, _claimant: &Contender) -> Bytes {
        Bytes::ZERO
    }
}

pub(crate) fn select(
    choice: PolicyChoice,
    has_overhead_signal: bool,
) -> Option<&'static dyn Policy> {
    match choice {
        PolicyChoice::Auto if has_overhead_signal => Some(&mmu_overhead::MmuOverhead),
        PolicyChoice::MmuOverhead => Some(&mmu_overhead::MmuOverhead),
        PolicyChoice::Auto | PolicyChoice::Coverage => Some(&coverage::Coverage),
        PolicyChoice::Sequential => Some(&sequential::Sequential),
        PolicyChoice::Off => None,
    }
}
