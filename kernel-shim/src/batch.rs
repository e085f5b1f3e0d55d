//! Runs an action on each region of a batch.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Instant;

use hugepaged_types::{ActionResult, Refusal, Region};

use crate::Result;

/// The result for one region, by default a count of pages. An error, unlike a refusal, concerns the
/// whole process.
pub(crate) type Outcome<T = u16> = Result<T, Refusal>;

/// Stops a batch between two items.
#[derive(Clone, Debug, Default)]
pub struct Cancel(Arc<AtomicBool>);

impl Cancel {
    pub fn cancel(&self) {
        self.0.store(true, Ordering::Relaxed);
    }

    pub(crate) fn is_cancelled(&self) -> bool {
        self.0.load(Ordering::Relaxed)
    }
}

/// After a stall or a failure that the remaining items would only repeat, cancels those items, so
/// that the engine can react first.
pub(crate) fn run_batch<T: Copy>(
    items: &[T],
    region_of: fn(T) -> Region,
    cancel: &Cancel,
    act: impl Fn(T) -> Result<Outcome>,
) -> Result<Vec<ActionResult>> {
    let mut results = Vec::with_capacity(items.len());
    let mut is_aborted = false;
    for &item in items {
        let started = Instant::now();
        let outcome = if is_aborted || cancel.is_cancelled() {
            Err(Refusal::Cancelled)
        } else {
            match act(item) {
                Ok(outcome) => outcome,
                Err(error) if results.is_empty() => return Err(error),
                // Earlier results must still be reported. The next request meets the error again.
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
