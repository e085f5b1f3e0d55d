//! Feeds the outcomes of actions into the records and the back-offs.

use hugepaged_types::{ActionResult, Bytes, Refusal};

use crate::guards::Conditions;
use crate::process::Process;
use crate::{Cause, Command, Notice};

pub(crate) fn promoted(
    results: &[ActionResult],
    process: &mut Process,
    conditions: &mut Conditions,
    commands: &mut Vec<Command>,
) {
    let now = conditions.now;
    let criteria = conditions.criteria(process);
    for result in results {
        process.regions.update_region(result.region, &criteria, |record| {
            record.conclude_promotion(result.outcome, now)
        });
        match result.outcome {
            Ok(filled) => {
                process.footprint.anonymous += Bytes::pages(filled);
                process.added.promoted(Bytes::pages(filled), conditions.host.splitting_frees);
                process.cgroup_full.succeed(now);
            }
            Err(Refusal::ThpDisabled) => process.footprint.thp_disabled = true,
            Err(Refusal::CgroupFull) => _ = process.cgroup_full.fail(now),
            Err(_) => {}
        }
        if result.outcome == Err(Refusal::NoHugePageFree) || result.stalled() {
            if let Some(retry_in) = conditions.fragmentation.fail(now) {
                commands.push(Command::Emit(Notice::Fragmented { retry_in }));
            }
        } else if result.outcome.is_ok() {
            conditions.fragmentation.succeed(now);
        }
    }
}

pub(crate) fn demoted(
    results: &[ActionResult],
    cause: Cause,
    process: &mut Process,
    conditions: &mut Conditions,
    commands: &mut Vec<Command>,
) {
    let now = conditions.now;
    let criteria = conditions.criteria(process);
    let huge_before = process.regions.committed();
    for result in results {
        process.regions.update_region(result.region, &criteria, |record| {
            record.conclude_demotion(result.outcome, cause, now)
        });
    }
    let freed: Bytes =
        results.iter().filter_map(|result| result.outcome.ok()).map(Bytes::pages).sum();
    process.footprint.anonymous = process.footprint.anonymous.saturating_sub(freed);
    process.added.freed(freed);
    conditions.headroom.credit(&process.cgroups, freed);
    conditions.headroom.judge(&conditions.settings.bloat, commands);
    if cause == Cause::Bloat && process.regions.committed() < huge_before {
        match freed {
            Bytes::ZERO => _ = process.search.in_vain.fail(now),
            _ => process.search.in_vain.succeed(now),
        }
    }
}

/// The zeroes that these splits free have left `added` already, with their huge mappings.
pub(crate) fn split_partial(
    results: &[ActionResult],
    process: &mut Process,
    conditions: &Conditions,
) {
    let criteria = conditions.criteria(process);
    process.partial.split(results, conditions.now);
    for result in results {
        let freed = result.outcome.unwrap_or(0);
        process.footprint.anonymous =
            process.footprint.anonymous.saturating_sub(Bytes::pages(freed));
        process.regions.update_region(result.region, &criteria, |record| {
            record.conclude_partial_split(freed, conditions.now)
        });
    }
}
