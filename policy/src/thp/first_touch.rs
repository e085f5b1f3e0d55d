//! Overrides the host's THP settings for a process, on the patched kernel: the page size that its
//! faults get, whether khugepaged may collapse it, and where its page tables come from.

use std::mem;

use hugepaged_types::{FaultSize, ThpOverride};

use crate::admission::{Budgets, Requester, lead_allowance, may_lead_by_faults};
use crate::interface::FaultChoice;
use crate::prelude::*;

/// Faults count against a budget only once a scan sees them, so `auto` stops this far before its end.
const BUDGET_MARGIN: Bytes = Bytes::GIGABYTE;

/// Works out each process's override anew.
pub(crate) fn update_overrides(cx: &mut HostContext<'_>) {
    if !cx.host.kernel.can_override_thp {
        return;
    }
    let budgets = Budgets::tally(cx.processes, cx.host);
    for process in cx.processes.values_mut() {
        process.wanted_override = wanted_override(process, &budgets, cx.host);
        if process.wanted_override != process.thp_override {
            cx.out.dispatch(process.id);
        }
    }
    cx.out.announce(Change::FaultGrants);
}

/// The next reading of memory would come too late for a fast grower.
pub(crate) fn follow_density(id: ProcessId, cx: &mut HostContext<'_>) {
    let Some(process) = cx.processes.get_mut(&id) else { return };
    if mem::take(&mut process.growth.has_new_verdict) && process.is_managed() {
        update_overrides(cx);
    }
}

fn wanted_override(process: &ProcessState, budgets: &Budgets, host: &HostState) -> ThpOverride {
    if !host.is_acting() || process.settings.mode != Mode::Manage || process.id.is_object() {
        return ThpOverride::default();
    }
    // The pool is most use to a process whose data must stay on base pages.
    let pools_tables = process.settings.pools_tables && host.kernel.can_pool_tables;
    if host.exclusion(process).is_some() {
        return ThpOverride { pools_tables, ..ThpOverride::default() };
    }
    let (choice, is_recovering) = (host.settings.promotion.fault, host.is_under_pressure(process));
    let fault = if is_recovering || choice == FaultChoice::Base {
        Some(FaultSize::Base)
    } else {
        grant(process, budgets, host)
    };
    // khugepaged would collapse again what was split, and spend the budget on cold memory.
    let excludes_khugepaged = host.policy().is_some() || is_recovering;
    let mut wanted = ThpOverride { excludes_khugepaged, fault, pools_tables, fault_limit: None };
    if choice == FaultChoice::Auto && wanted.grants_huge_faults() {
        wanted.fault_limit = Some(process.added.fault_limit(&process.holdings()));
    }
    wanted
}

fn grant(process: &ProcessState, budgets: &Budgets, host: &HostState) -> Option<FaultSize> {
    let HostState { now, settings, headroom, .. } = host;
    // Faults come faster than readings, so a grant ends well before memory does.
    if host.is_memory_scarce(process)
        || host.shortage(Requester::Policy, process, budgets).is_some()
    {
        return None;
    }
    let mut budget = budgets.spare(process);
    let mut memory = headroom.room_below_low_watermark(&process.cgroups, &settings.bloat);
    let wants_gigantic = if settings.promotion.fault == FaultChoice::Auto {
        let growth = &process.growth;
        budget = budget.saturating_sub(growth.forecast(*now).max(BUDGET_MARGIN));
        memory = memory.saturating_sub(growth.forecast(*now));
        if host.policy().is_none() || !growth.is_dense(*now) || budget.min(memory) == Bytes::ZERO {
            return None;
        }
        settings.gigantic.enabled
            && growth.fills_gigabytes(*now)
            && process.added.room(&process.holdings()) > Bytes::GIGABYTE
    } else {
        settings.promotion.fault == FaultChoice::Gigantic
    };
    let fits = host.kernel.has_gigantic_pages && budget.min(memory) >= Bytes::GIGABYTE;
    Some(if wants_gigantic && fits && host.allows_gigantic(process) {
        FaultSize::Gigantic
    } else {
        FaultSize::Huge
    })
}

/// Sends the wanted override to the kernel.
#[derive(Debug, Default)]
pub(crate) struct OverrideSender;

impl ProcessTask for OverrideSender {
    /// Any granted fault may turn out to be all holes, so the limit on faults follows the room under
    /// `max_added_rss`. Each pass makes that room known anew, and the kernel's count is read again.
    fn due(&self, process: &ProcessState, _: &HostState) -> Option<Time> {
        let is_due = process.thp_override != process.wanted_override
            || (process.thp_override.fault_limit.is_some() && process.added.needs_fault_count);
        is_due.then_some(Time::ALWAYS)
    }

    fn poll(&mut self, cx: &mut ProcessContext<'_>) -> Option<Request> {
        let process = &mut *cx.process;
        process.added.needs_fault_count = false;
        if process.wanted_override.fault_limit.is_some() {
            let may_lead = may_lead_by_faults(process, cx.host);
            process.added.lead_allowance =
                if may_lead { lead_allowance(process) } else { Bytes::ZERO };
            process.wanted_override.fault_limit =
                Some(process.added.fault_limit(&process.holdings()));
        } else {
            process.added.limit_ended(process.thp_override.fault_limit);
        }
        let size = process.wanted_override.fault;
        if size != process.thp_override.fault {
            cx.out.emit(Notice::FaultSizeSet { process: process.id, size });
        }
        process.thp_override = process.wanted_override;
        Some(Request::OverrideThp(process.thp_override))
    }

    fn on_reply(&mut self, done: &Completion<'_>, cx: &mut ProcessContext<'_>) {
        let process = &mut *cx.process;
        // Another daemon may hold the override, which says nothing about access to the pages.
        process.unreachable = false;
        match done.reply {
            Reply::FaultsGranted(count) => process.added.faults_counted(*count),
            Reply::ThpOverridden if process.thp_override.pools_tables => {
                process.sweep_tables_soon()
            }
            // The next reading of memory tries again.
            Reply::Failed(_) => {
                process.thp_override = ThpOverride::default();
                process.wanted_override = ThpOverride::default();
            }
            _ => {}
        }
    }

    fn holds_kernel_state(&self, process: &ProcessState) -> bool {
        process.thp_override != ThpOverride::default()
    }
}

/// Counts the zero pages in a sample of a process's new huge pages, to tell whether it fills them.
#[derive(Debug, Default)]
pub(crate) struct DensityCheck;

impl ProcessTask for DensityCheck {
    fn due(&self, process: &ProcessState, host: &HostState) -> Option<Time> {
        let due = process.growth.huge_sample_due(&process.regions)?;
        let is_auto = host.settings.promotion.fault == FaultChoice::Auto;
        (is_auto && host.inactive_reason(process).is_none()).then_some(due)
    }

    fn poll(&mut self, cx: &mut ProcessContext<'_>) -> Option<Request> {
        let ProcessState { growth, regions, .. } = cx.process;
        Some(Request::CountZeroes(growth.take_huge_samples(regions, cx.host.now)))
    }

    fn on_reply(&mut self, done: &Completion<'_>, cx: &mut ProcessContext<'_>) {
        let ProcessContext { process, host, .. } = cx;
        if let Reply::Zeroes(counts) = done.reply {
            let was_granted = process.thp_override.grants_huge_faults();
            process.growth.note_zeroes(counts, was_granted, &host.settings.bloat, host.now);
        }
    }
}
