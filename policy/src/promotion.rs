//! Promotion rounds: the policy ranks, and the guards admit.

use std::time::Duration;

use hugepaged_types::{Bytes, Destination, ProcessId, PromotionRequest};

use crate::guards::Conditions;
use crate::ledger::Ledger;
use crate::policies::{Contender, Policy};
use crate::process::{Process, Processes};
use crate::regions::{Criteria, Record};
use crate::{Cause, Command, Notice, OverheadSource, State, Time, rebalance};

/// Actions in one round. Few, so that a pause or a new ranking takes hold at once.
pub(crate) const ROUND_LIMIT: usize = 16;
/// Queued regions that one round may find to be no longer eligible.
const REJECTION_LIMIT: usize = 4096;
/// How often held processes are reconsidered.
const RETRY: Duration = Duration::from_millis(250);

#[derive(Debug, Default)]
pub(crate) struct Promoter {
    turns: u64,
    due: Option<Time>,
}

/// A low estimate may be the probe's fault, so that alone is not trusted to deny huge pages.
fn has_usable_signal(process: &Process, conditions: &Conditions) -> bool {
    process.is_managed()
        && process.meter.overhead().is_some_and(|overhead| {
            overhead.source != OverheadSource::Estimated
                || overhead.without_huge >= Some(conditions.min_overhead(process))
        })
}

/// The next in line: a rule that lacks its guaranteed minimum, or else the policy's choice.
pub(crate) fn next_in_line(
    policy: &dyn Policy,
    contenders: &[Contender],
    is_owed: impl Fn(ProcessId) -> bool,
) -> Option<ProcessId> {
    let owed: Vec<Contender> =
        contenders.iter().filter(|contender| is_owed(contender.id)).copied().collect();
    policy.next_process(if owed.is_empty() { contenders } else { &owed })
}

impl Promoter {
    pub fn due(&self) -> Option<Time> {
        self.due
    }

    /// There may be something to promote, but it can wait for a round that is planned already.
    pub fn expect_work(&mut self, now: Time) {
        self.due.get_or_insert(now);
    }

    pub fn hasten(&mut self, now: Time) {
        self.due = Some(now);
    }

    /// Gives out orders, and returns the processes that got some.
    pub fn round(
        &mut self,
        conditions: &mut Conditions,
        processes: &mut Processes,
        commands: &mut Vec<Command>,
    ) -> Vec<ProcessId> {
        let now = conditions.now;
        conditions.has_overhead_signal =
            processes.values().any(|process| has_usable_signal(process, conditions));
        let has_demand =
            processes.values().any(|p| p.is_managed() && p.regions.demand() > Bytes::ZERO);
        self.due = has_demand.then_some(now + RETRY);
        let is_ours = |cause| {
            matches!(cause, Cause::Policy(_) | Cause::Cold | Cause::Fairness | Cause::Guarantee)
        };
        if processes.values().any(|process| process.has_errand(is_ours) && !process.is_stuck(now)) {
            return Vec::new();
        }
        let Some(policy) = conditions.policy() else { return Vec::new() };

        let mut ledger = Ledger::tally(processes, conditions);
        let mut served = self.serve(policy, &mut ledger, conditions, processes, commands);
        if served.is_empty() {
            served.extend(rebalance::round(policy, &ledger, conditions, processes));
        }
        served.sort_unstable();
        served.dedup();
        served
    }

    fn serve(
        &mut self,
        policy: &dyn Policy,
        ledger: &mut Ledger,
        conditions: &mut Conditions,
        processes: &mut Processes,
        commands: &mut Vec<Command>,
    ) -> Vec<ProcessId> {
        let mut contenders = Vec::new();
        let mut owed = Vec::new();
        for (&id, process) in processes.iter() {
            // What became huge now would be copied again, into its gigabyte.
            if process.regions.demand() > Bytes::ZERO
                && !process.is_building
                && conditions.hold(process, ledger).is_none()
            {
                contenders.push(Contender::of(id, process));
                owed.extend((ledger.below_guarantee(process) > Bytes::ZERO).then_some(id));
            }
        }
        // After a failed allocation, test the water with one region.
        let limit = if conditions.fragmentation.is_wary() { 1 } else { ROUND_LIMIT };
        let mut served = Vec::new();
        let mut rejections = 0;
        while let Some(id) = next_in_line(policy, &contenders, |id| owed.binary_search(&id).is_ok())
        {
            let now = conditions.now;
            if served.len() == limit
                || rejections >= REJECTION_LIMIT
                || !conditions.rate.allows(now)
            {
                self.due = Some(conditions.rate.ready_at().max(now + Duration::from_millis(1)));
                break;
            }
            let process = processes.get_mut(&id).expect("contenders are known processes");
            if conditions.hold(process, ledger).is_some() {
                // A budget or a cgroup has filled, which may stop many at once.
                contenders.retain(|c| conditions.hold(&processes[&c.id], ledger).is_none());
                continue;
            }
            let criteria = conditions.criteria(process);
            let slot =
                policy.next_region(&mut process.regions).expect("contenders have queued regions");
            if let Some(order) =
                process.regions.update(slot, &criteria, |record| choose(record, &criteria))
            {
                spend(order, process, ledger, conditions);
                self.turns += 1;
                process.last_turn = self.turns;
                let cause = Cause::Policy(policy.name());
                if conditions.settings.dry_run {
                    commands.push(Command::Emit(Notice::WouldPromote {
                        process: id,
                        region: order.region,
                        cause,
                    }));
                } else {
                    process.order_promotion(order, cause);
                }
                served.push(id);
            } else {
                // The next pass ranks all contenders again, which is what the limit bounds.
                rejections += 1 + contenders.len() / 64;
            }
            let position = contenders.partition_point(|contender| contender.id < id);
            contenders[position] = Contender::of(id, process);
            if process.regions.demand() == Bytes::ZERO {
                contenders.remove(position);
            }
            owed.retain(|id| ledger.below_guarantee(&processes[id]) > Bytes::ZERO);
        }
        served
    }
}

/// Marks a region as chosen, if it passes the guards as they are now.
pub(crate) fn choose(record: &mut Record, criteria: &Criteria) -> Option<PromotionRequest> {
    record.chosen = record.classify(criteria) == State::Waiting;
    record.chosen.then_some(PromotionRequest {
        region: record.region,
        max_holes: record.holes(),
        may_reclaim: criteria.may_reclaim,
        site: Destination::Anywhere,
    })
}

/// Takes one promotion from every budget.
pub(crate) fn spend(
    order: PromotionRequest,
    process: &Process,
    ledger: &mut Ledger,
    conditions: &mut Conditions,
) {
    ledger.charge(process, Bytes::REGION);
    conditions.headroom.charge(&process.cgroups, Bytes::pages(order.max_holes));
    conditions.spend_rate(Bytes::REGION);
}
