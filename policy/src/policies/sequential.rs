//! The baseline, in khugepaged's order: the oldest process first, from its lowest address up,
//! whether the memory is hot or not.

use hugepaged_types::ProcessId;

use super::{Contender, Policy};
use crate::regions::{RegionTable, Slot};

pub(super) struct Sequential;

impl Policy for Sequential {
    fn name(&self) -> &'static str {
        "sequential"
    }

    fn needs_heat(&self) -> bool {
        false
    }

    fn moves_budget(&self) -> bool {
        false
    }

    fn next_process(&self, contenders: &[Contender]) -> Option<ProcessId> {
        contenders.iter().map(|contender| contender.id).min()
    }

    fn next_region(&self, regions: &mut RegionTable) -> Option<Slot> {
        regions.lowest_queued()
    }
}
