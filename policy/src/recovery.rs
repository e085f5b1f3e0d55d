//! Bloat recovery (section 3.2 of HawkEye): under memory pressure, or after a grant at first touch
//! has gone wrong, find huge pages that hold zero-filled base pages, and split them.

use std::time::Duration;

use hugepaged_abi::{Bytes, ProcessId, Region, Request, ZeroCount};

use crate::backoff::Backoff;
use crate::guards::Conditions;
use crate::process::{Process, Processes};
use crate::regions::Record;
use crate::sampling::SURVEY_LIMIT;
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

    /// May be empty, if a long stretch holds nothing to search.
    fn next_batch(process: &mut Process, conditions: &Conditions) -> Vec<Region> {
        let search = &mut process.search;
        if !search.is_full_lap && conditions.now >= search.next_full_lap {
            (search.is_full_lap, search.cursor) = (true, Region::FIRST);
        }
        let mut batch = Vec::new();
        for (visited, (_, record)) in process.regions.iter_from(search.cursor).enumerate() {
            if batch.len() == BATCH || visited == SURVEY_LIMIT {
                search.cursor = record.region;
                return batch;
            }
            let is_due = record.splittable && (search.is_full_lap || !record.inspected);
            batch.extend((is_due || record.may_hold_remnant()).then_some(record.region));
        }
        search.cursor = Region::FIRST;
        if std::mem::take(&mut search.is_full_lap) {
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
    // A remnant has lost its huge mapping already, so splitting it costs nothing.
    let criteria = conditions.criteria(process);
    let is_remnant = |&region: &Region| {
        let mark = |record: &mut Record| {
            record.may_hold_remnant() && !std::mem::replace(&mut record.inspected, true)
        };
        process.regions.update_region(region, &criteria, mark) == Some(true)
    };
    let (remnants, huge): (Vec<_>, Vec<_>) = batch.into_iter().partition(is_remnant);
    if !remnants.is_empty() && !conditions.settings.dry_run {
        process.order(Request::Demote(remnants), Cause::Bloat);
    }
    if !huge.is_empty() {
        process.order(Request::CountZeroes(huge), Cause::Bloat);
    }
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
    for count in counts {
        if wanted == Bytes::ZERO || !conditions.may_demote(process) {
            break;
        }
        // A survey may have found a remnant there since the search was ordered.
        let note_search = |record: &mut Record| record.inspected |= record.huge;
        process.regions.update_region(count.region, &criteria, note_search);
        let Some(bytes) = bloat_of(count, conditions) else { continue };
        wanted = wanted.saturating_sub(bytes);
        if conditions.settings.dry_run {
            commands.push(Command::Tell(Notice::WouldFree {
                process: id,
                region: count.region,
                bytes,
            }));
        } else {
            process.order_demotion(count.region, Cause::Bloat, &criteria);
        }
    }
}
