//! Promotion rounds: the policy ranks the processes, and admission decides each region.

use std::collections::BTreeSet;

use super::rebalance::rebalance;
use crate::admission::{Budgets, ROUND_LIMIT, Requester, admit_collapse};
use crate::model::OverheadSource;
use crate::policies::{Candidate, Policy, next_in_line};
use crate::prelude::*;

/// Queued regions that one round may find to be no longer eligible.
const REJECTION_LIMIT: usize = 4096;
/// How often blocked processes are considered again.
const RETRY: Duration = Duration::from_millis(250);

#[derive(Debug, Default)]
pub(crate) struct Promoter {
    turns: u64,
    due: Option<Time>,
}

/// A low estimate may be the probe's fault, so that alone is not trusted to deny huge pages.
fn has_usable_signal(process: &ProcessState, host: &HostState) -> bool {
    process.is_managed()
        && process.mmu.overhead.is_some_and(|overhead| {
            overhead.source != OverheadSource::Estimated
                || overhead.without_huge >= Some(host.min_overhead(process))
        })
}

impl HostTask for Promoter {
    fn due(&self) -> Option<Time> {
        self.due
    }

    fn poll(&mut self, cx: &mut HostContext<'_>) {
        let now = cx.host.now;
        let processes = || cx.processes.values();
        cx.host.has_overhead_signal = processes().any(|it| has_usable_signal(it, cx.host));
        self.due = processes().any(|process| process.has_demand()).then_some(now + RETRY);
        if processes().any(|process| process.is_busy_with(|cause| self.owns(cause), now)) {
            return;
        }
        let Some(policy) = cx.host.policy() else { return };

        let mut budgets = Budgets::tally(cx.processes, cx.host);
        let served = self.serve(policy, &mut budgets, cx);
        if served.is_empty() {
            rebalance(policy, &budgets, cx);
        }
        served.into_iter().for_each(|id| cx.out.dispatch(id));
    }

    fn owns(&self, cause: Cause) -> bool {
        matches!(cause, Cause::Policy(_) | Cause::Cold | Cause::Fairness | Cause::Guarantee)
    }

    fn on_reply(&mut self, _: Cause, _: &Reply, cx: &mut ProcessContext<'_>) {
        self.on_change(Change::BudgetUse, cx.host);
    }

    fn observe(&mut self, id: ProcessId, _: &Reply, cx: &mut HostContext<'_>) {
        if cx.processes[&id].has_demand() {
            self.due.get_or_insert(cx.host.now);
        }
    }

    fn on_change(&mut self, change: Change, host: &HostState) {
        match change {
            Change::Settings | Change::FirstOverhead => self.due = Some(host.now),
            Change::BudgetUse => self.due = Some(host.now.max(host.rate.ready_at())),
            _ => {}
        }
    }
}

impl Promoter {
    /// Returns the processes that got a promotion.
    fn serve(
        &mut self,
        policy: &dyn Policy,
        budgets: &mut Budgets,
        cx: &mut HostContext<'_>,
    ) -> BTreeSet<ProcessId> {
        let HostContext { processes, host, out } = cx;
        let is_blocked = |process: &ProcessState, budgets: &Budgets, host: &HostState| {
            host.blocked_reason(Requester::Policy, process, budgets).is_some()
        };
        let mut candidates = Vec::new();
        let mut owed = BTreeSet::new();
        for (&id, process) in processes.iter() {
            // What became huge during a 1 GiB collapse would be copied again, into its gigabyte.
            if process.has_demand()
                && !process.is_collapsing_pud
                && !process.is_racing()
                && !is_blocked(process, budgets, host)
            {
                candidates.push(Candidate::of(process));
                if budgets.below_guarantee(process) > Bytes::ZERO {
                    owed.insert(id);
                }
            }
        }
        // After a failed allocation, one region tests whether huge pages are free again.
        let limit = if host.fragmentation.has_failed() { 1 } else { ROUND_LIMIT };
        let mut served = BTreeSet::new();
        let (mut admitted, mut rejections) = (0, 0);
        while let Some(id) = next_in_line(policy, &candidates, |id| owed.contains(&id)) {
            if admitted == limit || rejections >= REJECTION_LIMIT || !host.rate.allows(host.now) {
                self.due = Some(host.rate.ready_at().max(host.now + Duration::from_millis(1)));
                break;
            }
            let process = processes.get_mut(&id).expect("candidates are known processes");
            if is_blocked(process, budgets, host) {
                // A budget or a cgroup has filled, which may stop many at once.
                candidates.retain(|other| !is_blocked(&processes[&other.id], budgets, host));
                continue;
            }
            let slot =
                policy.next_region(&mut process.regions).expect("candidates have queued regions");
            let mut cx = ProcessContext { process, host, out };
            if admit_collapse(Requester::Policy, slot, budgets, &mut cx).is_ok() {
                self.turns += 1;
                process.last_turn = self.turns;
                admitted += 1;
                served.insert(id);
            } else {
                // The next pass ranks all candidates again, which is what the limit bounds.
                rejections += 1 + candidates.len() / 64;
            }
            let position = candidates.partition_point(|candidate| candidate.id < id);
            if process.has_demand() {
                candidates[position] = Candidate::of(process);
            } else {
                candidates.remove(position);
            }
            owed.retain(|id| budgets.below_guarantee(&processes[id]) > Bytes::ZERO);
        }
        served
    }
}
