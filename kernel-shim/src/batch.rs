//! Runs a batch of actions, with one result for each.

use std::time::Instant;

use hugepaged_types::{ActionResult, Refusal, Region};

use crate::{Cancel, Outcome, Result};

impl Cancel {
    /// Acts on each item. After a stall, or a failure that the remaining items would only repeat,
    /// cancels those items, so that the engine can react first.
    pub(crate) fn run_batch<T: Copy>(
        &self,
        items: &[T],
        region_of: fn(T) -> Region,
        mut act: impl FnMut(T) -> Result<Outcome>,
    ) -> Result<Vec<ActionResult>> {
        let mut results = Vec::with_capacity(items.len());
        let mut is_aborted = false;
        for &item in items {
            let started = Instant::now();
            let outcome = if is_aborted || self.is_cancelled() {
                Err(Refusal::Cancelled)
            } else {
                match act(item) {
                    Ok(outcome) => outcome,
                    Err(error) if results.is_empty() => return Err(error),
                    // Earlier results must be reported. The next request meets the error again.
                    Err(_) => Err(Refusal::Cancelled),
                }
            };
            let result = ActionResult { region: region_of(item), outcome, took: started.elapsed() };
            is_aborted |= result.stalled()
                || matches!(
                    outcome,
                    Err(Refusal::Cancelled
                        | Refusal::NoHugePageFree
                        | Refusal::CgroupFull
                        | Refusal::NotHeld)
                );
            results.push(result);
        }
        Ok(results)
    }
}
