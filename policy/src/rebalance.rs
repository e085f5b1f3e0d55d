//! Moves a spent budget: splits huge pages so that a promotion round can give their share to a
//! process with a better claim.

use std::cmp::Reverse;
use std::time::Duration;

use hugepaged_types::{Bytes, ProcessId};

use crate::guards::Conditions;
use crate::ledger::Ledger;
use crate::policies::{Contender, Policy};
use crate::process::{Process, Processes};
use crate::promotion::{ROUND_LIMIT, next_in_line};
use crate::{Cause, State};

/// A claim must last this long, so that a short burst or one odd reading moves nothing.
const PERSISTENCE: Duration = Duration::from_secs(2);
/// Time enough for the claimant to take what was freed.
const YIELD_TIME: Duration = Duration::from_secs(1);
/// Claimants that one round tries to find a donor for.
const CLAIMANT_LIMIT: usize = 8;

struct Offer {
    donor: Contender,
    cause: Cause,
    bytes: Bytes,
}

/// Returns the process that got orders, if one did.
pub(crate) fn round(
    policy: &dyn Policy,
    ledger: &Ledger,
    conditions: &mut Conditions,
    processes: &mut Processes,
) -> Option<ProcessId> {
    let now = conditions.now;
    let moves_budget = policy.moves_budget() && !conditions.settings.dry_run;
    let mut claimants = Vec::new();
    conditions.is_contended = false;
    for (&id, process) in processes.iter_mut() {
        let is_blocked = moves_budget
            && process.regions.claim() > Bytes::ZERO
            && now >= process.yields_until
            && matches!(conditions.hold(process, ledger), Some(State::Budget | State::RuleBudget));
        conditions.is_contended |= is_blocked;
        if is_blocked {
            let has_lasted = now.since(*process.claims_since.get_or_insert(now)) >= PERSISTENCE;
            claimants.extend(
                (has_lasted && !ledger.is_doubtful(process)).then(|| Contender::of(id, process)),
            );
        } else if process.regions.claim() == Bytes::ZERO || now < process.yields_until {
            process.claims_since = None;
        }
    }

    for _ in 0..CLAIMANT_LIMIT {
        let id = next_in_line(policy, &claimants, |id| {
            ledger.below_guarantee(&processes[&id]) > Bytes::ZERO
        })?;
        let claimant = claimants.remove(claimants.partition_point(|claimant| claimant.id < id));
        let donors = processes.iter().filter(|(_, donor)| {
            donor.regions.coldest_splittable().is_some() && conditions.may_demote(donor)
        });
        let offers = donors.filter_map(|(&donor_id, donor)| {
            offer(
                policy,
                ledger,
                (Contender::of(donor_id, donor), donor),
                (&claimant, &processes[&id]),
            )
        });
        let best = offers.min_by_key(|Offer { donor, cause, .. }| {
            let gains =
                policy.gains_enough(donor.overhead, conditions.settings.promotion.min_overhead);
            (*cause != Cause::Cold, gains, Reverse(donor.huge_per_weight()))
        });
        if let Some(offer) = best {
            take(&offer, id, processes.get_mut(&offer.donor.id)?, conditions);
            return Some(offer.donor.id);
        }
    }
    None
}

fn offer(
    policy: &dyn Policy,
    ledger: &Ledger,
    (donor, giving): (Contender, &Process),
    (claimant, taking): (&Contender, &Process),
) -> Option<Offer> {
    let rule_of = |process: &Process| process.settings.budget.map(|budget| budget.rule);
    let is_same_rule = rule_of(giving) == rule_of(taking);
    if !is_same_rule && ledger.spent_budget(taking) == Some(State::RuleBudget) {
        return None;
    }
    let spare = if is_same_rule { Bytes::UNLIMITED } else { ledger.above_guarantee(giving) };
    let owed = if is_same_rule { Bytes::ZERO } else { ledger.below_guarantee(taking) };
    let (cause, bytes) = if donor.lowest_huge_bucket == 0 {
        (Cause::Cold, Bytes::UNLIMITED)
    } else if donor.id == claimant.id {
        return None;
    } else if owed > Bytes::ZERO {
        (Cause::Guarantee, owed.min(spare))
    } else {
        (Cause::Fairness, policy.surplus(&donor, claimant).min(spare))
    };
    let bytes = bytes.min(taking.regions.claim());
    (bytes >= Bytes::REGION).then_some(Offer { donor, cause, bytes })
}

fn take(offer: &Offer, claimant: ProcessId, donor: &mut Process, conditions: &Conditions) {
    let criteria = conditions.criteria(donor);
    for _ in (0..offer.bytes.whole_regions()).take(ROUND_LIMIT) {
        // The offer was judged by its coldest page, and does not extend to hotter ones.
        let coldest = donor.regions.coldest_splittable().map(|slot| donor.regions.get(slot));
        let Some(record) =
            coldest.filter(|record| record.bucket() == offer.donor.lowest_huge_bucket)
        else {
            break;
        };
        donor.order_demotion(record.region, offer.cause, &criteria);
    }
    if offer.donor.id != claimant {
        donor.yields_until = conditions.now + YIELD_TIME;
    }
}
