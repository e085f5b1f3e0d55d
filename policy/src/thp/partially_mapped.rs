//! Finds the huge pages that a process has partly released, and splits them. The kernel would keep
//! each one allocated and charged whole until memory runs short.
//!
//! A scan cannot tell such a page from base pages, and reading frames costs far more. So regions that
//! have lost a huge page are searched first, and other changed regions at a bounded cost.

use std::collections::{BTreeMap, BTreeSet};
use std::iter;

use hugepaged_types::{ActionResult, ScanResult};

use crate::admission::{admit_partial_split, admit_split};
use crate::model::{RegionTable, SCAN_LIMIT};
use crate::prelude::*;

/// Regions in one request.
const BATCH: usize = 64;
/// Searches that find nothing new use at most 1% of a core.
const DUTY: DutyCycle = DutyCycle(100);
/// A search that took longer was blocked, not busy.
const MAX_COST: Duration = Duration::from_millis(30);
/// The time between two passes over the pages that could not be split.
const RECHECK_INTERVAL: Duration = Duration::from_secs(2);

#[derive(Debug, Default)]
struct Found {
    stranded: u16,
    /// The kernel has refused to split the page, as for a pin.
    refusals: Backoff,
}

#[derive(Debug, Default)]
pub(crate) struct PartiallyMapped {
    /// Regions that have lost a huge page, or whose found page a fork has stopped sharing.
    suspects: BTreeSet<Region>,
    found: BTreeMap<Region, Found>,
    stranded_pages: u64,
    changed_cursor: Region,
    recheck_cursor: Region,
    recheck_at: Time,
    next_search: Time,
}

impl ProcessTask for PartiallyMapped {
    fn due(&self, process: &ProcessState, host: &HostState) -> Option<Time> {
        if !host.may_inspect(process) {
            None
        } else if !self.suspects.is_empty() {
            Some(Time::ALWAYS)
        } else if process.regions.totals.changed_base > Bytes::ZERO {
            Some(self.next_search)
        } else {
            (!self.found.is_empty()).then_some(self.next_search.max(self.recheck_at))
        }
    }

    fn poll(&mut self, cx: &mut ProcessContext<'_>) -> Option<Request> {
        let mut batch: BTreeSet<_> =
            iter::from_fn(|| self.suspects.pop_first()).take(BATCH).collect();
        if batch.is_empty() {
            batch.extend(self.next_rechecks(cx.host.now));
            batch.extend(self.next_changed(&cx.process.regions));
        }
        Some(Request::FindPartial(batch.into_iter().collect()))
    }

    fn on_reply(&mut self, done: &Completion<'_>, cx: &mut ProcessContext<'_>) {
        let Request::FindPartial(asked) = done.request else { return };
        let Reply::Partial(pages) = done.reply else { return self.suspects.extend(asked) };
        let now = cx.host.now;
        let mut to_split = Vec::new();
        self.next_search = now + DUTY.idle_after(done.took.min(MAX_COST));
        for &region in asked {
            cx.process.regions.mark_searched(region);
            let earlier = self.remove(region);
            let Some(page) = pages.iter().find(|page| page.region == region) else { continue };
            if earlier.is_none() {
                self.next_search = now;
            }
            let refusals = earlier.unwrap_or_default().refusals;
            if !page.shared && !refusals.is_waiting(now) {
                to_split.push(region);
            }
            self.stranded_pages += u64::from(page.stranded);
            self.found.insert(region, Found { stranded: page.stranded, refusals });
        }
        // What is refused here, or cancelled later, comes back with the next recheck.
        admit_partial_split(to_split, cx.process, cx.host);
    }

    fn observe(&mut self, reply: &Reply, cx: &mut ProcessContext<'_>) {
        match reply {
            Reply::Scanned(scan) => split_lazily_freed(scan, cx.process, cx.host),
            Reply::PartialSplit(results) => self.note_splits(results, cx.host.now),
            _ => {}
        }
        let (lost, unshared) = cx.process.regions.take_transitions();
        self.suspects.extend(lost);
        self.suspects.extend(unshared.into_iter().filter(|region| self.found.contains_key(region)));
    }
}

/// A write to one page of a lazily freed huge page would make all of it dirty, so ours are split.
fn split_lazily_freed(scan: &ScanResult, process: &mut ProcessState, host: &HostState) {
    for sample in scan.regions.iter().filter(|sample| sample.huge && sample.lazy_free > 0) {
        let regions = &process.regions;
        if regions.find(sample.region).is_some_and(|slot| regions.get(slot).is_promoted()) {
            admit_split(Cause::Released, sample.region, process, host);
        }
    }
}

impl PartiallyMapped {
    /// The memory that is held for the process, and not part of its RSS.
    pub fn stranded(&self) -> Bytes {
        Bytes::pages(self.stranded_pages)
    }

    fn next_rechecks(&mut self, now: Time) -> Vec<Region> {
        if now < self.recheck_at {
            return Vec::new();
        }
        let mut rest = self.found.range(self.recheck_cursor..).map(|(&region, _)| region);
        let batch = rest.by_ref().take(BATCH).collect();
        self.recheck_cursor = rest.next().unwrap_or_else(|| {
            self.recheck_at = now + RECHECK_INTERVAL;
            Region::FIRST
        });
        batch
    }

    fn next_changed(&mut self, regions: &RegionTable) -> Vec<Region> {
        let mut batch = Vec::new();
        for (visited, (_, record)) in regions.iter_from(self.changed_cursor).enumerate() {
            if batch.len() == BATCH || visited == SCAN_LIMIT {
                self.changed_cursor = record.region;
                return batch;
            }
            if record.is_changed_base() {
                batch.push(record.region);
            }
        }
        self.changed_cursor = Region::FIRST;
        batch
    }

    fn note_splits(&mut self, results: &[ActionResult], now: Time) {
        for result in results {
            match result.outcome {
                Ok(_) | Err(Refusal::NotHuge) => _ = self.remove(result.region),
                Err(Refusal::Cancelled | Refusal::Shared) => {}
                Err(_) => {
                    if let Some(found) = self.found.get_mut(&result.region) {
                        found.refusals.fail(now);
                    }
                }
            }
        }
    }

    fn remove(&mut self, region: Region) -> Option<Found> {
        let found = self.found.remove(&region)?;
        self.stranded_pages -= u64::from(found.stranded);
        Some(found)
    }
}
