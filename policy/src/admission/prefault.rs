//! Admits huge pages ahead of growth.

use super::budgets::Budgets;
use super::requester::Requester;
use crate::interface::{AddedRss, FaultChoice};
use crate::model::Stage;
use crate::prelude::*;

/// What a process's lead may add to `max_added_rss` for a while.
const LEAD_ALLOWANCE: Bytes = Bytes::mib(16);
/// Growth outruns the readings of memory, so a lead ends this far below the low watermark.
const MEMORY_MARGIN: Bytes = Bytes::mib(512);
/// The end of a budget is kept for memory that has proved hot.
const BUDGET_MARGIN: Bytes = Bytes::GIGABYTE;

/// Holes in a guest's RAM may be its balloon's.
fn may_lead(process: &ProcessState, host: &HostState) -> bool {
    let room = host.headroom.room_below_low_watermark(&process.cgroups, &host.settings.bloat);
    host.is_acting()
        && host.inactive_reason(process).is_none()
        && process.guest.is_none()
        && room >= MEMORY_MARGIN
}

/// Whether the process may have a lead of empty huge pages, on a stock kernel.
pub(crate) fn may_prefault(process: &ProcessState, host: &HostState) -> bool {
    host.kernel.can_prefault
        && host.settings.promotion.fault != FaultChoice::Base
        && !host.clearing_is_harmful(process)
        && may_lead(process, host)
}

/// Whether it may have a lead of granted huge faults, on the patched kernel.
pub(crate) fn may_lead_by_faults(process: &ProcessState, host: &HostState) -> bool {
    host.kernel.can_override_thp
        && host.settings.promotion.fault == FaultChoice::Auto
        && may_lead(process, host)
}

/// A cap that an operator has lowered, or given as a size, holds for the lead too.
pub(crate) fn lead_allowance(process: &ProcessState) -> Bytes {
    match process.settings.max_added_rss {
        AddedRss::Share(share) if share >= Share::percent(2) => LEAD_ALLOWANCE,
        _ => Bytes::ZERO,
    }
}

/// How many more huge pages the process's lead may have.
pub(crate) fn room_for_lead(process: &ProcessState) -> u64 {
    let in_lead = process.lead.as_ref().map_or(Bytes::ZERO, |lead| lead.at_risk());
    let at_risk = in_lead + process.regions.totals.promised;
    let (holdings, filled) = (process.holdings(), process.added.filled());
    let cap = holdings.cap(filled + at_risk).min(Bytes::GIGABYTE + filled);
    (cap + lead_allowance(process)).saturating_sub(filled + at_risk).whole_regions()
}

/// Queues a huge page for an empty region, and charges it to every budget. It copies nothing, and
/// spares the program the same zeroing, so the rate does not apply.
pub(crate) fn admit_prefault(
    region: Region,
    budgets: &mut Budgets,
    cx: &mut ProcessContext<'_>,
) -> bool {
    let ProcessContext { process, host, .. } = cx;
    if !may_prefault(process, host)
        || host.blocked_reason(Requester::Growth, process, budgets).is_some()
        || budgets.spare(process) < BUDGET_MARGIN
    {
        return false;
    }
    let criteria = host.criteria(process);
    let slot = process.regions.find_or_insert(region, &criteria);
    if process.regions.get(slot).stage == Stage::Pending {
        return false;
    }
    process.regions.update(slot, &criteria, |record| {
        record.observe_empty(host.now);
        record.stage = Stage::Pending;
    });
    budgets.charge(process, Bytes::REGION);
    host.headroom.charge(&process.cgroups, Bytes::REGION);
    match process.requests.last_batch(Cause::Growth) {
        Some(Request::Prefault(batch)) => batch.push(region),
        _ => process.requests.waiting.push((Request::Prefault(vec![region]), Cause::Growth)),
    }
    true
}
