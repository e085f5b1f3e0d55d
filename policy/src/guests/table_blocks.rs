//! Backs the blocks that hold a guest's page tables with huge pages (section IV of HugeGPT). The
//! guest names them, and is not trusted.

use std::collections::BTreeSet;
use std::time::Duration;

use hugepaged_types::{GuestBlock, ProcessId, Region, Span};

use crate::guards::Conditions;
use crate::ledger::Ledger;
use crate::process::{Process, Processes};
use crate::promotion::{self, ROUND_LIMIT};
use crate::regions::Record;
use crate::{Cause, State, Time};

/// A guest may name twice its quota of new blocks in this time, so it cannot get all its RAM
/// promoted by naming each block in turn.
const TURNOVER_PERIOD: Duration = Duration::from_secs(600);

/// Why a guest's message was not followed, or not wholly.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum GuestRefusal {
    /// Whoever connected is no guest that the daemon knows.
    Stranger,
    Malformed,
    Flooding,
    OutOfRange,
    OverQuota,
}

impl GuestRefusal {
    pub const ALL: [Self; 5] =
        [Self::Stranger, Self::Malformed, Self::Flooding, Self::OutOfRange, Self::OverQuota];

    pub const fn name(self) -> &'static str {
        match self {
            Self::Stranger => "stranger",
            Self::Malformed => "malformed",
            Self::Flooding => "flooding",
            Self::OutOfRange => "out-of-range",
            Self::OverQuota => "over-quota",
        }
    }
}

#[derive(Debug, Default)]
pub(crate) struct TableBlocks {
    pub(super) regions: BTreeSet<Region>,
    newcomers: u64,
    counting_since: Time,
}

pub(super) fn region_of(block: GuestBlock, ram: &[Span]) -> Option<Region> {
    let mut offset = u64::from(block.0);
    for span in ram {
        if offset < span.length() {
            return Some(Region(span.start.0 + offset));
        }
        offset -= span.length();
    }
    None
}

/// Replaces the guest's blocks. Past the quota, those that it had before come first.
pub(crate) fn replace(
    process: &mut Process,
    blocks: &[GuestBlock],
    conditions: &Conditions,
) -> Result<(), GuestRefusal> {
    let criteria = conditions.criteria(process);
    let guest = process.guest.as_mut().ok_or(GuestRefusal::Stranger)?;
    let named: Option<BTreeSet<_>> = blocks.iter().map(|&b| region_of(b, &guest.ram)).collect();
    let named = named.ok_or(GuestRefusal::OutOfRange)?;
    let quota = conditions.settings.guests.table_quota.of(guest.ram_size()).whole_regions().max(1);

    let own = &mut guest.table_blocks;
    if conditions.now.since(own.counting_since) >= TURNOVER_PERIOD {
        (own.newcomers, own.counting_since) = (0, conditions.now);
    }
    let turnover = usize::try_from((2 * quota).saturating_sub(own.newcomers)).unwrap_or(0);
    let new = named.difference(&own.regions).take(turnover);
    let accepted = named.intersection(&own.regions).chain(new);
    let accepted: BTreeSet<_> = accepted.take(quota.try_into().unwrap_or(0)).copied().collect();
    own.newcomers += accepted.difference(&own.regions).count() as u64;

    for region in accepted.symmetric_difference(&own.regions) {
        let holds_tables = accepted.contains(region);
        process.regions.update_region(*region, &criteria, |r| r.holds_tables = holds_tables);
    }
    own.regions = accepted;
    if own.regions.len() < named.len() { Err(GuestRefusal::OverQuota) } else { Ok(()) }
}

/// Marks the records that a scan of `span` has added. Returns whether any block waits.
pub(crate) fn review(process: &mut Process, span: Span, conditions: &Conditions) -> bool {
    let criteria = conditions.criteria(process);
    let Some(guest) = &process.guest else { return false };
    let mut waits = false;
    for &region in guest.table_blocks.regions.range(span.start..span.end) {
        process.regions.update_region(region, &criteria, |record| {
            record.holds_tables = true;
            waits |= !record.huge;
        });
    }
    waits
}

/// Promotes them whatever the policy, within the same guards and budgets as any region.
pub(crate) fn promote(id: ProcessId, processes: &mut Processes, conditions: &mut Conditions) {
    let mut ledger = Ledger::tally(processes, conditions);
    let Some(process) = processes.get_mut(&id) else { return };
    let is_allowed = matches!(conditions.inaction(process), None | Some(State::PolicyOff));
    if !is_allowed || !conditions.is_acting() || process.is_building {
        return;
    }
    let is_queued = |region: &&Region| {
        process.regions.find(**region).is_some_and(|slot| process.regions.get(slot).is_queued())
    };
    let regions = process.guest.iter().flat_map(|guest| &guest.table_blocks.regions);
    let regions: Vec<_> = regions.filter(is_queued).take(ROUND_LIMIT).copied().collect();
    for region in regions {
        if conditions.shortage(process, &ledger).is_some()
            || !conditions.rate.allows(conditions.now)
        {
            break;
        }
        let criteria = conditions.criteria(process);
        let choose = |record: &mut Record| promotion::choose(record, &criteria);
        if let Some(order) = process.regions.update_region(region, &criteria, choose).flatten() {
            promotion::spend(order, process, &mut ledger, conditions);
            process.order_promotion(order, Cause::GuestTables);
        }
    }
}
