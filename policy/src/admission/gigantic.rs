//! Admits 1 GiB pages. The huge pages that one is made of are admitted one by one, as any others.

use super::budgets::Budgets;
use super::requester::Requester;
use crate::prelude::*;

const HUNG_AFTER: Duration = Duration::from_secs(60);

/// Why the process gets no 1 GiB page just now, for a gigabyte with so much on base pages.
pub(crate) fn pud_blocked_reason(
    process: &ProcessState,
    unpromoted: Bytes,
    budgets: &Budgets,
    host: &HostState,
) -> Option<State> {
    if unpromoted > Bytes::ZERO {
        // A scarce budget is shared out in 2 MiB pages, and a gigabyte needs no free huge page.
        let reason = match host.blocked_reason(Requester::Policy, process, budgets) {
            Some(State::Fragmented) => host.yield_reason(process, budgets),
            other => other,
        };
        return reason.or(budgets.is_scarce(process).then_some(State::Budget));
    }
    (host.inactive_reason(process))
        .or(process.is_stuck(host.now).then_some(State::Stuck))
        .or(host.headroom.allowance(&process.cgroups, &host.settings.bloat).err())
}

/// Whether the making of a 1 GiB page may go on.
pub(crate) fn may_continue_pud(
    process: &ProcessState,
    budgets: &Budgets,
    host: &HostState,
) -> bool {
    let is_allowed = match pud_blocked_reason(process, Bytes::ZERO, budgets, host) {
        // To start over costs a gigabyte of copying, so a slow call gets more time than usual.
        Some(State::Stuck) => process.requests.age(host.now) < HUNG_AFTER,
        reason => reason.is_none(),
    };
    is_allowed && host.builds_gigantic_for(process) && host.is_acting() && process.is_managed()
}

/// Queues the mapping of 512 huge pages as one, unless a guard is against it.
pub(crate) fn admit_pud_collapse(
    head: Region,
    budgets: &Budgets,
    process: &mut ProcessState,
    host: &HostState,
) {
    if may_continue_pud(process, budgets, host) {
        process.requests.waiting.push((Request::Attach(head), Cause::Gigantic));
    }
}
