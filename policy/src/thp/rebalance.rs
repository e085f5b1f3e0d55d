//! Moves a spent budget: splits huge pages so that a promotion round can give their share to a
//! process with a better claim.

use std::cmp::Reverse;

use crate::admission::{Budgets, ROUND_LIMIT, Requester, admit_split};
use crate::policies::{Candidate, Policy, next_in_line};
use crate::prelude::*;

/// A claim must last this long, so that a short burst or one odd reading moves nothing.
const PERSISTENCE: Duration = Duration::from_secs(2);
/// Time enough for the claimant to take what was freed.
const YIELD_TIME: Duration = Duration::from_secs(1);
/// Claimants that one round tries to find a donor for.
const CLAIMANT_LIMIT: usize = 8;

struct Offer {
    donor: Candidate,
    cause: Cause,
    bytes: Bytes,
}

/// Finds one donor for the best claim, and splits some of its huge pages.
pub(super) fn rebalance(policy: &dyn Policy, budgets: &Budgets, cx: &mut HostContext<'_>) {
    let HostContext { processes, host, out } = cx;
    let now = host.now;
    let moves_budget = policy.moves_budget() && !host.settings.dry_run;
    let mut claimants = Vec::new();
    host.is_contended = false;
    for process in processes.values_mut() {
        let is_blocked = moves_budget
            && process.regions.totals.claim > Bytes::ZERO
            && now >= process.yields_until
            && matches!(
                host.blocked_reason(Requester::Policy, process, budgets),
                Some(State::Budget | State::RuleBudget)
            );
        host.is_contended |= is_blocked;
        if is_blocked {
            let has_lasted = now.since(*process.claims_since.get_or_insert(now)) >= PERSISTENCE;
            if has_lasted && !budgets.may_be_overcounted(process) {
                claimants.push(Candidate::of(process));
            }
        } else if process.regions.totals.claim == Bytes::ZERO || now < process.yields_until {
            process.claims_since = None;
        }
    }

    for _ in 0..CLAIMANT_LIMIT {
        let is_owed = |id| budgets.below_guarantee(&processes[&id]) > Bytes::ZERO;
        let Some(id) = next_in_line(policy, &claimants, is_owed) else { return };
        let claimant = claimants.remove(claimants.partition_point(|claimant| claimant.id < id));
        let donors = processes
            .values()
            .filter(|donor| donor.regions.coldest_splittable().is_some() && host.may_split(donor));
        let offers = donors.filter_map(|donor| {
            offer(policy, budgets, (Candidate::of(donor), donor), (&claimant, &processes[&id]))
        });
        let best = offers.min_by_key(|Offer { donor, cause, .. }| {
            let gains = policy.gains_enough(donor.overhead, host.settings.promotion.min_overhead);
            (*cause != Cause::Cold, gains, Reverse(donor.huge_per_weight()))
        });
        if let Some(offer) = best {
            let donor = processes.get_mut(&offer.donor.id).expect("donors are known processes");
            take(&offer, id, donor, host);
            return out.dispatch(donor.id);
        }
    }
}

fn offer(
    policy: &dyn Policy,
    budgets: &Budgets,
    (donor, giving): (Candidate, &ProcessState),
    (claimant, taking): (&Candidate, &ProcessState),
) -> Option<Offer> {
    let rule_of = |process: &ProcessState| process.settings.budget.map(|budget| budget.rule);
    let is_same_rule = rule_of(giving) == rule_of(taking);
    if !is_same_rule && budgets.spent_budget(taking) == Some(State::RuleBudget) {
        return None;
    }
    let spare = if is_same_rule { Bytes::UNLIMITED } else { budgets.above_guarantee(giving) };
    let owed = if is_same_rule { Bytes::ZERO } else { budgets.below_guarantee(taking) };
    let (cause, bytes) = if donor.lowest_huge_bucket == 0 {
        (Cause::Cold, Bytes::UNLIMITED)
    } else if donor.id == claimant.id {
        return None;
    } else if owed > Bytes::ZERO {
        (Cause::Guarantee, owed.min(spare))
    } else {
        (Cause::Fairness, policy.surplus(&donor, claimant).min(spare))
    };
    let bytes = bytes.min(taking.regions.totals.claim);
    (bytes >= Bytes::REGION).then_some(Offer { donor, cause, bytes })
}

fn take(offer: &Offer, claimant: ProcessId, donor: &mut ProcessState, host: &HostState) {
    for _ in (0..offer.bytes.whole_regions()).take(ROUND_LIMIT) {
        // The offer was judged by its coldest page, and does not extend to hotter ones.
        let coldest = donor.regions.coldest_splittable().map(|slot| donor.regions.get(slot));
        let Some(record) =
            coldest.filter(|record| record.bucket() == offer.donor.lowest_huge_bucket)
        else {
            break;
        };
        admit_split(offer.cause, record.region, donor, host);
    }
    if offer.donor.id != claimant {
        donor.yields_until = host.now + YIELD_TIME;
    }
}
