//! Bloat recovery (section 3.2 of HawkEye): under memory pressure, or after a grant at first touch
//! has gone wrong, find huge pages that hold zero-filled base pages, and split them.

use std::time::Duration;

use hugepaged_types::{Bytes, ProcessId, Refusal, Region, Request, ZeroCount};

use crate::backoff::Backoff;
use crate::guards::Conditions;
use crate::process::{Process, Processes};
use crate::regions::Record;
use crate::sampling::SCAN_LIMIT;
use crate::{Cause, Command, Notice, State, Time};

/// Huge pages searched by one request.
pub(crate) const BATCH: usize = 32;
/// A huge page that held no bloat is searched again after this long.
const SEARCH_AGAIN: Duration = Duration::from_secs(60);
const RETRY: Duration = Duration::from_millis(250);

/// One process's laps over its huge pages.
#[derive(Debug, Default)]
pub(crate) struct Search {
    cursor: Region,
    /// A full lap takes in the pages that were searched before.
    is_full_lap: bool,
    next_full_lap: Time,
    /// Some bloat was left because nothing stalled.
    has_spared: bool,
    /// Splits that should have freed memory did not.
    pub in_vain: Backoff,
}

impl Search {
    fn has_work(process: &Process, now: Time) -> bool {
        let Self { is_full_lap, next_full_lap, in_vain, .. } = process.search;
        let has_huge = process.regions.bytes_in(State::Huge) > Bytes::ZERO;
        !in_vain.holds(now)
            && (process.regions.has_uninspected()
                || (has_huge && (is_full_lap || now >= next_full_lap)))
    }

    /// May be empty, if a long stretch holds nothing to search. The cursor moves past a huge page
    /// only once its count has been used, so a search that is cut short resumes there.
    fn next_batch(process: &mut Process, conditions: &Conditions) -> Vec<Region> {
        let search = &mut process.search;
        if !search.is_full_lap && conditions.now >= search.next_full_lap {
            (search.is_full_lap, search.cursor) = (true, Region::FIRST);
        }
        let mut records = process.regions.iter_from(search.cursor).map(|(_, record)| record);
        let is_due = |it: &&Record| it.splittable && (search.is_full_lap || !it.inspected);
        let due = records.by_ref().take(SCAN_LIMIT).filter(is_due).take(BATCH);
        let batch: Vec<Region> = due.map(|record| record.region).collect();
        if !batch.is_empty() {
            return batch;
        }
        search.cursor = records.next().map_or(Region::FIRST, |record| record.region);
        if search.cursor == Region::FIRST && std::mem::take(&mut search.is_full_lap) {
            // A dry run frees nothing, and would count the same bloat again.
            search.next_full_lap = conditions.now
                + if conditions.settings.dry_run { Duration::MAX } else { SEARCH_AGAIN };
        }
        batch
    }
}

/// Returns the process that got an order, if one did, and when the next round is due.
pub(crate) fn round(
    conditions: &Conditions,
    processes: &mut Processes,
) -> (Option<ProcessId>, Option<Time>) {
    let now = conditions.now;
    let is_wanted = conditions.headroom.recovering().next().is_some()
        || processes.values().any(|process| process.growth.owes_bloat(now));
    if !conditions.host.splitting_frees || !is_wanted {
        return (None, None);
    }
    let retry = (None, Some(now + RETRY));
    if processes
        .values()
        .any(|process| process.has_errand(|cause| cause == Cause::Bloat) && !process.is_stuck(now))
    {
        return retry;
    }
    for process in processes.values_mut().filter(|process| process.search.has_spared) {
        if conditions.headroom.is_stalling(&process.cgroups) {
            process.search = Search { in_vain: process.search.in_vain, ..Search::default() };
        }
    }
    let candidates = processes.iter_mut().filter(|(_, process)| {
        conditions.may_demote(process)
            && Search::has_work(process, now)
            && conditions.wanted_back(process) > Bytes::ZERO
    });
    // The least afflicted goes first. One whose overhead is unknown ranks at the edge of gaining.
    let least_afflicted = candidates.min_by_key(|(_, process)| {
        let need = process.meter.overhead().and_then(|overhead| overhead.without_huge);
        need.unwrap_or(conditions.settings.promotion.min_overhead)
    });
    let Some((&id, process)) = least_afflicted else { return retry };
    let batch = Search::next_batch(process, conditions);
    if batch.is_empty() {
        return (None, Some(now + Duration::from_millis(1)));
    }
    process.order(Request::CountZeroes(batch), Cause::Bloat);
    (Some(id), retry.1)
}

/// What splitting would free, if that is enough to be worth it.
pub(crate) fn bloat_of(count: &ZeroCount, conditions: &Conditions) -> Option<Bytes> {
    let threshold = conditions.settings.bloat.min_zero.of_region().max(1);
    count.pages.ok().filter(|pages| *pages >= threshold).map(Bytes::pages)
}

/// Orders the bloated pages split, as far as memory is still wanted back.
pub(crate) fn split_bloated(
    id: ProcessId,
    counts: &[ZeroCount],
    process: &mut Process,
    conditions: &Conditions,
    commands: &mut Vec<Command>,
) {
    let criteria = conditions.criteria(process);
    let mut wanted = conditions.wanted_back(process);
    // Memory that is full and does not stall is only being used, and a hot huge page earns its zeroes.
    let spares_hot = !(conditions.headroom.is_stalling(&process.cgroups)
        || process.growth.owes_bloat(conditions.now));
    for count in counts.iter().take_while(|count| count.pages != Err(Refusal::Cancelled)) {
        if wanted == Bytes::ZERO || !conditions.may_demote(process) {
            break;
        }
        process.search.cursor = count.region.next();
        let is_hot = process.regions.update_region(count.region, &criteria, |record| {
            // A scan may have found it gone since the search was ordered.
            record.inspected |= record.huge;
            record.is_hot() != Some(false)
        });
        let Some(bytes) = bloat_of(count, conditions) else { continue };
        let is_mostly_data = bytes * 2 < Bytes::REGION;
        if spares_hot && is_mostly_data && is_hot == Some(true) {
            process.search.has_spared = true;
            continue;
        }
        wanted = wanted.saturating_sub(bytes);
        if conditions.settings.dry_run {
            commands.push(Command::Emit(Notice::WouldFree {
                process: id,
                region: count.region,
                bytes,
            }));
        } else {
            process.order_demotion(count.region, Cause::Bloat, &criteria);
        }
    }
}
