//! The baseline, in khugepaged's order: the oldest process first, from its lowest address up,
//! whether the memory is hot or not.

use hugepaged_types::ProcessId;

use super::policy::{Candidate, Policy};
use crate::model::{RegionTable, Slot};

pub(super) struct Sequential;

impl Policy for Sequential {
    fn needs_heat(&self) -> bool {
        false
    }

    fn moves_budget(&self) -> bool {
        false
    }

    fn next_process(&self, candidates: &[Candidate]) -> Option<ProcessId> {
        candidates.iter().map(|candidate| candidate.id).min()
    }

    fn next_region(&self, regions: &mut RegionTable) -> Option<Slot> {
        regions.lowest_queued()
    }
}
