//! Bloat recovery (section 3.2 of HawkEye): under memory pressure, or after huge faults have gone
//! wrong, finds the huge pages that hold zero-filled base pages, and splits them.

use std::collections::BTreeMap;
use std::mem;

use hugepaged_types::ZeroCount;

use crate::admission::{admit_split, freed_by};
use crate::model::{RegionRecord, RegionTable, SCAN_LIMIT, Stage};
use crate::prelude::*;

/// Huge pages searched by one request.
pub(super) const SEARCH_BATCH: usize = 32;
/// A huge page that held no bloat is searched again after this long.
const SEARCH_AGAIN: Duration = Duration::from_secs(60);
const RETRY: Duration = Duration::from_millis(250);

/// One process's passes over its huge pages.
#[derive(Clone, Copy, Debug, Default)]
struct Search {
    cursor: Region,
    /// A full pass takes in the pages that were searched before.
    is_full_pass: bool,
    next_full_pass: Time,
    /// Some bloat was left because nothing stalled.
    has_spared: bool,
    /// Splits that should have freed memory did not.
    freed_nothing: Backoff,
}

impl Search {
    fn has_work(&self, regions: &RegionTable, now: Time) -> bool {
        let has_huge = regions.bytes_in(State::Huge) > Bytes::ZERO;
        let is_full_pass_due = self.is_full_pass || now >= self.next_full_pass;
        !self.freed_nothing.is_waiting(now)
            && (regions.totals.unsearched > Bytes::ZERO || (has_huge && is_full_pass_due))
    }

    /// The batch may be empty, if a long stretch holds nothing to search. The cursor moves past a
    /// huge page only once its count has been used, so a search that is cut short resumes there.
    fn next_batch(&mut self, regions: &RegionTable, host: &HostState) -> Vec<Region> {
        if !self.is_full_pass && host.now >= self.next_full_pass {
            self.is_full_pass = true;
            self.cursor = Region::FIRST;
        }
        let mut records = regions.iter_from(self.cursor).map(|(_, record)| record);
        let is_due = |it: &&RegionRecord| {
            it.stage == Stage::Splittable && (self.is_full_pass || !it.is_searched)
        };
        let due = records.by_ref().take(SCAN_LIMIT).filter(is_due).take(SEARCH_BATCH);
        let batch: Vec<Region> = due.map(|record| record.region).collect();
        if !batch.is_empty() {
            return batch;
        }
        self.cursor = records.next().map_or(Region::FIRST, |record| record.region);
        if self.cursor == Region::FIRST && mem::take(&mut self.is_full_pass) {
            // A dry run frees nothing, and would count the same bloat again.
            let wait = if host.settings.dry_run { Duration::MAX } else { SEARCH_AGAIN };
            self.next_full_pass = host.now + wait;
        }
        batch
    }

    /// Splits the bloated pages, as far as memory is still wanted back.
    fn split_bloated(&mut self, counts: &[ZeroCount], cx: &mut ProcessContext<'_>) {
        let ProcessContext { process, host, out } = cx;
        let criteria = host.criteria(process);
        let mut wanted = host.wanted_back(process);
        // Memory that is full and does not stall is only being used, so hot huge pages may stay.
        let spares_hot =
            !(host.headroom.is_stalling(&process.cgroups) || process.growth.owes_bloat(host.now));
        for count in counts.iter().take_while(|count| count.pages != Err(Refusal::Cancelled)) {
            if wanted == Bytes::ZERO || !host.may_split(process) {
                break;
            }
            self.cursor = count.region.next();
            let is_hot = process.regions.update_region(count.region, &criteria, |record| {
                // A scan may have found the huge page gone since the search was queued.
                record.is_searched |= record.is_huge();
                record.is_hot() != Some(false)
            });
            let Some(bytes) = host.settings.bloat.in_page(count) else { continue };
            let is_mostly_data = bytes * 2 < Bytes::REGION;
            if spares_hot && is_mostly_data && is_hot == Some(true) {
                self.has_spared = true;
                continue;
            }
            wanted = wanted.saturating_sub(bytes);
            if host.settings.dry_run {
                out.emit(Notice::WouldFree { process: process.id, region: count.region, bytes });
            }
            admit_split(Cause::Bloat, count.region, process, host);
        }
    }
}

#[derive(Debug, Default)]
pub(crate) struct BloatRecovery {
    searches: BTreeMap<ProcessId, Search>,
    due: Option<Time>,
}

impl HostTask for BloatRecovery {
    fn due(&self) -> Option<Time> {
        self.due
    }

    fn poll(&mut self, cx: &mut HostContext<'_>) {
        let HostContext { processes, host, out } = cx;
        let now = host.now;
        let is_wanted = host.headroom.recovering().next().is_some()
            || processes.values().any(|process| process.growth.owes_bloat(now));
        self.due = (is_wanted && host.kernel.splitting_frees).then_some(now + RETRY);
        let is_searching = || processes.values().any(|it| it.is_busy_with(|c| self.owns(c), now));
        if self.due.is_none() || is_searching() {
            return;
        }
        for (id, search) in self.searches.iter_mut().filter(|(_, search)| search.has_spared) {
            if host.headroom.is_stalling(&processes[id].cgroups) {
                *search = Search { freed_nothing: search.freed_nothing, ..Search::default() };
            }
        }
        let candidates = processes.values_mut().filter(|process| {
            let search = self.searches.get(&process.id).copied().unwrap_or_default();
            host.may_split(process)
                && search.has_work(&process.regions, now)
                && host.wanted_back(process) > Bytes::ZERO
        });
        // The process with the least MMU overhead goes first. An unknown one ranks at `min_overhead`.
        let min_overhead = host.settings.promotion.min_overhead;
        let first = candidates.min_by_key(|it| it.mmu.without_huge().unwrap_or(min_overhead));
        let Some(process) = first else { return };
        let batch = self.searches.entry(process.id).or_default().next_batch(&process.regions, host);
        if batch.is_empty() {
            self.due = Some(now + Duration::from_millis(1));
        } else {
            process.requests.push(Request::CountZeroes(batch), Cause::Bloat);
            out.dispatch(process.id);
        }
    }

    fn owns(&self, cause: Cause) -> bool {
        cause == Cause::Bloat
    }

    fn on_reply(&mut self, _: Cause, reply: &Reply, cx: &mut ProcessContext<'_>) {
        let (now, search) = (cx.host.now, self.searches.entry(cx.process.id).or_default());
        self.due = Some(now);
        match reply {
            Reply::Zeroes(counts) => search.split_bloated(counts, cx),
            Reply::Demoted(results) if freed_by(results) > Bytes::ZERO => {
                search.freed_nothing.succeed(now)
            }
            Reply::Demoted(results) if results.iter().any(|result| result.outcome.is_ok()) => {
                search.freed_nothing.fail(now);
            }
            _ => {}
        }
    }

    fn on_change(&mut self, change: Change, host: &HostState) {
        match change {
            Change::Settings => self.due = Some(host.now),
            Change::MemoryReadings => _ = self.due.get_or_insert(host.now),
            Change::Exited(id) => _ = self.searches.remove(&id),
            _ => {}
        }
    }
}
