//! Times the collapses of a batch apart from what prepares them, which their target does not feel.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use hugepaged_types::{ActionResult, Region};

use super::backing;

#[derive(Default)]
pub(crate) struct CollapseTimes(BTreeMap<Region, Duration>);

impl CollapseTimes {
    /// Backing allocates the huge page first, so a long wait for compaction counts as the collapse's.
    pub fn back(&mut self, region: Region) {
        let started = Instant::now();
        backing::back_next_huge_page();
        if started.elapsed() >= ActionResult::STALL {
            self.0.insert(region, started.elapsed());
        }
    }

    pub fn time<T>(&mut self, region: Region, collapse: impl FnOnce() -> T) -> T {
        let started = Instant::now();
        let outcome = collapse();
        let longest = self.0.entry(region).or_default();
        *longest = started.elapsed().max(*longest);
        outcome
    }

    pub fn apply(self, mut results: Vec<ActionResult>) -> Vec<ActionResult> {
        for result in &mut results {
            result.took = self.0.get(&result.region).copied().unwrap_or_default();
        }
        results
    }
}
