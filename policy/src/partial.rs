//! Finds the huge pages that a process has partly released, and splits them. The kernel would keep
//! each one allocated and charged whole until memory runs short.
//!
//! A scan cannot tell such a page from base pages, and a look at frames costs far more. So regions
//! that have lost a huge page are looked at first, and other changed ones at a bounded cost.

use std::collections::{BTreeMap, BTreeSet};
use std::iter;
use std::time::Duration;

use hugepaged_types::{ActionResult, Bytes, PartialPages, Refusal, Region, Request};

use crate::Time;
use crate::backoff::Backoff;
use crate::regions::RegionTable;
use crate::sampling::SCAN_LIMIT;

/// Regions in one request.
const BATCH: usize = 64;
/// Looks that find nothing new are spaced so that they use at most 1% of a core.
const REST_FACTOR: u32 = 100;
/// A look that took longer was blocked, not busy.
const MAX_COST: Duration = Duration::from_millis(30);
/// Between two laps over the pages that could not be split.
const RECHECK_INTERVAL: Duration = Duration::from_secs(2);

#[derive(Debug, Default)]
struct Found {
    stranded: u16,
    /// Of splits that the kernel refused, as for a pin.
    backoff: Backoff,
}

#[derive(Debug, Default)]
pub(crate) struct PartialTracker {
    /// They have lost a huge page, or a fork has stopped sharing one that was found there.
    suspects: BTreeSet<Region>,
    found: BTreeMap<Region, Found>,
    stranded_pages: u64,
    /// Found, and private at the last look.
    to_split: BTreeSet<Region>,
    changed_cursor: Region,
    recheck_cursor: Region,
    recheck_at: Time,
    rest_until: Time,
}

impl PartialTracker {
    /// Held for the process, and not part of its RSS.
    pub fn stranded(&self) -> Bytes {
        Bytes::pages(self.stranded_pages)
    }

    /// To be called after each reply.
    pub fn note(&mut self, regions: &mut RegionTable) {
        let (lost, unshared) = regions.take_transitions();
        self.suspects.extend(lost);
        self.suspects.extend(unshared.into_iter().filter(|region| self.found.contains_key(region)));
    }

    pub fn due(&self, regions: &RegionTable) -> Option<Time> {
        if !self.suspects.is_empty() {
            Some(Time::default())
        } else if regions.has_changed_base() {
            Some(self.rest_until)
        } else {
            (!self.found.is_empty()).then_some(self.rest_until.max(self.recheck_at))
        }
    }

    /// To be called when due.
    pub fn request(&mut self, regions: &RegionTable, now: Time) -> Request {
        let mut batch: BTreeSet<_> =
            iter::from_fn(|| self.suspects.pop_first()).take(BATCH).collect();
        if batch.is_empty() {
            batch.extend(self.next_rechecks(now));
            batch.extend(self.next_changed(regions));
        }
        Request::FindPartial(batch.into_iter().collect())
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
            batch.extend(record.is_changed_base().then_some(record.region));
        }
        self.changed_cursor = Region::FIRST;
        batch
    }

    pub fn looked(
        &mut self,
        asked: &[Region],
        pages: &[PartialPages],
        took: Duration,
        regions: &mut RegionTable,
        now: Time,
    ) {
        let mut is_news = false;
        for &region in asked {
            regions.mark_searched(region);
            let earlier = self.remove(region);
            let Some(page) = pages.iter().find(|page| page.region == region) else { continue };
            is_news |= earlier.is_none();
            let backoff = earlier.unwrap_or_default().backoff;
            if !page.shared && !backoff.holds(now) {
                self.to_split.insert(region);
            }
            self.stranded_pages += u64::from(page.stranded);
            self.found.insert(region, Found { stranded: page.stranded, backoff });
        }
        let rest = if is_news { Duration::ZERO } else { took.min(MAX_COST) * REST_FACTOR };
        self.rest_until = now + rest;
    }

    /// The look is to be repeated.
    pub fn failed(&mut self, asked: &[Region]) {
        self.suspects.extend(asked);
    }

    /// What is dropped here, or cancelled later, comes back with the next recheck.
    pub fn take_splits(&mut self) -> Vec<Region> {
        std::mem::take(&mut self.to_split).into_iter().collect()
    }

    pub fn split(&mut self, results: &[ActionResult], now: Time) {
        for result in results {
            match result.outcome {
                Ok(_) | Err(Refusal::NotHuge) => _ = self.remove(result.region),
                Err(Refusal::Cancelled | Refusal::Shared) => {}
                Err(_) => _ = self.found.get_mut(&result.region).map(|it| it.backoff.fail(now)),
            }
        }
    }

    fn remove(&mut self, region: Region) -> Option<Found> {
        let found = self.found.remove(&region)?;
        self.stranded_pages -= u64::from(found.stranded);
        Some(found)
    }
}
