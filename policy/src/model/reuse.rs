//! Lets promotion follow just behind growth, in a process whose new memory keeps proving hot.
//!
//! This serves what cannot have a lead: `brk` heaps, small arenas, and kernels that refuse to
//! collapse an empty region. It spares such a region its sampling windows.

use std::mem;

use hugepaged_types::{PAGES_PER_REGION, RegionSample};

use super::regions::{Criteria, RegionTable};
use super::windows::SampleWindows;

/// Regions that are taken on trust for each new region that has proved hot, and at most in a row.
const CREDIT_PER_HOT: u32 = 3;
const MAX_CREDIT: u32 = 256;
/// A pass earns nothing unless it finds this many hot for each that it finds cold, and at least so many.
const MIN_HOT: u32 = 4;

#[derive(Debug, Default)]
pub(crate) struct Reuse {
    credit: u32,
    /// The first verdicts on regions in the sampler's current pass.
    hot: u32,
    cold: u32,
}

impl Reuse {
    pub fn note_verdict(&mut self, is_hot: bool) {
        *(if is_hot { &mut self.hot } else { &mut self.cold }) += 1;
    }

    /// Cold takes longer to show than hot, so only a whole pass tells.
    pub fn end_pass(&mut self) {
        let (hot, cold) = (mem::take(&mut self.hot), mem::take(&mut self.cold));
        if hot >= MIN_HOT * cold.max(1) {
            self.credit = MAX_CREDIT.min(self.credit + hot * CREDIT_PER_HOT);
        } else if cold * MIN_HOT > hot {
            self.credit = 0;
        }
    }

    pub fn has_credit(&self) -> bool {
        self.credit > 0
    }

    /// Counts the full, unsampled regions that continue hot memory, up or down, as hot.
    pub(super) fn extend_hot(
        &mut self,
        samples: &[RegionSample],
        regions: &mut RegionTable,
        windows: &SampleWindows,
        criteria: &Criteria,
    ) {
        let upward = samples.windows(2).map(|pair| (&pair[0], &pair[1]));
        for (behind, new) in upward.clone().chain(upward.rev().map(|(low, high)| (high, low))) {
            let is_hot = |slot| regions.get(slot).is_hot() == Some(true);
            if self.has_credit()
                && !new.huge
                && new.resident == PAGES_PER_REGION
                && new.region.0.abs_diff(behind.region.0) == 1
                && let Some(slot) = regions.find(new.region)
                && regions.get(slot).hotness.is_none()
                && regions.find(behind.region).is_some_and(is_hot)
                && !windows.contains(new.region)
            {
                regions.update(slot, criteria, |record| record.presume_hot());
                self.credit -= 1;
            }
        }
    }
}
