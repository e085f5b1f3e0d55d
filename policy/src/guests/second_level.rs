//! Keeps a guest's second-level tables where its vCPUs run: migrated for a thin one, and replicated
//! for a wide one (sections 3.2 and 3.3.1 of vMitosis). It also renews the guest's credit to trade.

use std::time::Duration;

use hugepaged_types::{Bytes, GuestCensus, GuestRequest, NodeShare, TablePlacement};

use crate::backoff::cool_down;
use crate::guards::Conditions;
use crate::process::Process;
use crate::{Time, Width};

/// Between looks at a guest that trades. Its credit is this long's worth of the rate.
const CREDIT_PERIOD: Duration = Duration::from_secs(1);
/// A new placement costs a fault for each page in use, so the wish for it must last.
const SETTLE: Duration = Duration::from_secs(5);
/// Each placement within this time of the last makes the next wait longer.
const CALM: Duration = Duration::from_secs(3600);

#[derive(Debug, Default)]
pub(crate) struct SecondLevel {
    pub census: Option<GuestCensus>,
    pub due: Time,
    /// Another placement than the present one, and since when it has been the better.
    wish: Option<(TablePlacement, Time)>,
    placements: u8,
    placed_at: Time,
}

fn better_placement(
    census: &GuestCensus,
    process: &Process,
    conditions: &Conditions,
) -> Option<TablePlacement> {
    let busiest = census.shares.iter().filter(|s| s.vcpus > 0).max_by_key(|s| s.vcpus)?;
    let is_spread = census.shares.iter().filter(|share| share.vcpus > 0).count() > 1;
    let is_replicated = census.placement == TablePlacement::Replicated;

    let best = if process.settings.width.map_or(is_spread, |width| width == Width::Wide) {
        let has_room = conditions.has_room_for_replicas(process, is_replicated);
        if process.settings.replicates_tables && has_room {
            TablePlacement::Replicated
        } else {
            is_replicated.then_some(TablePlacement::Anywhere)?
        }
    } else if conditions.settings.page_tables.migrate
        && process.footprint.memory_allowed.contains(busiest.node)
    {
        let tables = |share: &NodeShare| u64::from(share.tables);
        let is_local = tables(busiest) * 50 >= census.shares.iter().map(tables).sum::<u64>() * 49;
        let is_fine = is_local && census.placement == TablePlacement::Anywhere;
        (!is_fine).then_some(TablePlacement::On(busiest.node))?
    } else {
        is_replicated.then_some(TablePlacement::Anywhere)?
    };
    (best != census.placement).then_some(best)
}

impl SecondLevel {
    /// To be called when due.
    pub fn order(&self, process: &Process, conditions: &Conditions) -> GuestRequest {
        if !process.is_managed() || !conditions.is_acting() {
            return GuestRequest::default();
        }
        let (now, guests) = (conditions.now, &conditions.settings.guests);
        let is_ripe = |&(_, since): &(_, Time)| {
            now.since(since) >= SETTLE
                && (self.placements == 0
                    || now.since(self.placed_at) >= cool_down(self.placements.saturating_add(1)))
        };
        let wish = self.wish.filter(|_| conditions.may_demote(process)).filter(is_ripe);
        let credit = guests.traded_per_second * CREDIT_PERIOD.as_secs();
        GuestRequest {
            placement: wish.map(|(placement, _)| placement),
            credit: Some(if guests.trade { credit.max(Bytes::REGION) } else { Bytes::ZERO }),
        }
    }

    /// `census` is `None` if the call failed, or found no virtual machine.
    pub fn take(
        &mut self,
        order: GuestRequest,
        census: Option<&GuestCensus>,
        process: &Process,
        conditions: &Conditions,
    ) {
        let (now, settings) = (conditions.now, &conditions.settings);
        if order.placement.is_some() {
            let is_calm = now.since(self.placed_at) >= CALM + cool_down(self.placements);
            self.placements = if is_calm { 1 } else { self.placements.saturating_add(1) };
            (self.placed_at, self.wish) = (now, None);
        }
        let better = census.and_then(|census| better_placement(census, process, conditions));
        let better = better.filter(|_| conditions.host.can_migrate_tables);
        if self.wish.map(|(placement, _)| placement) != better {
            self.wish = better.map(|placement| (placement, now));
        }
        self.census = census.cloned();
        let is_eager = process.is_managed() && (settings.guests.trade || self.wish.is_some());
        self.due = now + if is_eager { CREDIT_PERIOD } else { settings.sampling.steady_interval };
    }
}
