//! What the kernel may do to a process by itself, where the backend can tell it.

use std::mem;

use hugepaged_types::{Bytes, FaultSize, ThpOverride};

use crate::guards::Conditions;
use crate::ledger::Ledger;
use crate::process::Process;
use crate::{FaultChoice, Mode};

/// Faults are counted against a budget only once a scan sees them, so `auto` stops this far before its end.
const BUDGET_MARGIN: Bytes = Bytes::GIGABYTE;

pub(crate) fn wanted(process: &Process, ledger: &Ledger, conditions: &Conditions) -> ThpOverride {
    if !(conditions.host.can_override_thp && conditions.is_acting())
        || process.settings.mode != Mode::Manage
    {
        return ThpOverride::default();
    }
    // The pool is most use to a process whose data must stay on base pages.
    let pools_tables = process.settings.pools_tables && conditions.host.can_pool_tables;
    if conditions.exclusion(process).is_some() {
        return ThpOverride { pools_tables, ..ThpOverride::default() };
    }
    let bloat = &conditions.settings.bloat;
    let is_recovering = conditions.headroom.wanted_back(&process.cgroups, bloat) > Bytes::ZERO;
    let fault = if is_recovering || conditions.settings.promotion.fault == FaultChoice::Base {
        Some(FaultSize::Base)
    } else {
        grant(process, ledger, conditions)
    };
    // It would collapse again what was split, and spend the budget on cold memory.
    let excludes_khugepaged = conditions.policy().is_some() || is_recovering;
    let is_limited = conditions.settings.promotion.fault == FaultChoice::Auto
        && matches!(fault, Some(FaultSize::Huge | FaultSize::Gigantic));
    let fault_limit = is_limited.then(|| process.added.fault_limit(&process.holdings()));
    ThpOverride { excludes_khugepaged, fault, pools_tables, fault_limit }
}

/// Any granted fault may turn out to be all holes, so their limit follows the room under the cap.
/// Each scan makes that room known anew, and the kernel's count is then read again.
pub(crate) fn is_due(process: &Process) -> bool {
    process.governed != process.governance
        || (process.governed.fault_limit.is_some() && process.added.needs_fault_count)
}

/// Notes that the kernel is being told. Returns what it was told before.
pub(crate) fn tell(process: &mut Process) -> ThpOverride {
    let limit = process.added.fault_limit(&process.holdings());
    process.governance.fault_limit = process.governance.fault_limit.map(|_| limit);
    process.added.needs_fault_count = false;
    if process.governance.fault_limit.is_none() {
        process.added.limit_ended(process.governed.fault_limit);
    }
    mem::replace(&mut process.governed, process.governance)
}

fn grant(process: &Process, ledger: &Ledger, conditions: &Conditions) -> Option<FaultSize> {
    let Conditions { now, settings, headroom, .. } = conditions;
    // Faults come faster than readings, so a grant ends well before memory does.
    if headroom.is_scarce(&process.cgroups, &settings.bloat)
        || conditions.shortage(process, ledger).is_some()
    {
        return None;
    }
    let mut budget = ledger.spare(process);
    let mut memory = headroom.plenty(&process.cgroups, &settings.bloat);
    let wants_gigantic = if settings.promotion.fault == FaultChoice::Auto {
        let growth = &process.growth;
        budget = budget.saturating_sub(growth.forecast(*now).max(BUDGET_MARGIN));
        memory = memory.saturating_sub(growth.forecast(*now));
        if conditions.policy().is_none()
            || !growth.is_dense(*now)
            || budget.min(memory) == Bytes::ZERO
        {
            return None;
        }
        settings.gigantic.enabled
            && growth.fills_gigabytes(*now)
            && process.added.room(&process.holdings()) > Bytes::GIGABYTE
    } else {
        settings.promotion.fault == FaultChoice::Gigantic
    };
    let fits = conditions.host.has_gigantic_pages && budget.min(memory) >= Bytes::GIGABYTE;
    Some(if wants_gigantic && fits { FaultSize::Gigantic } else { FaultSize::Huge })
}
