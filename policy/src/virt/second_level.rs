//! Keeps a guest's second-level tables where its vCPUs run: migrated for a thin one, and replicated
//! for a wide one (sections 3.2 and 3.3.1 of vMitosis). It also renews the guest's credit to trade.

use hugepaged_types::{GuestCensus, GuestRequest, NodeShare, TablePlacement};

use crate::interface::{Guests, Width};
use crate::prelude::*;

/// The time between two queries of a guest that trades. Its credit is this long's worth of the rate.
const CREDIT_PERIOD: Duration = Duration::from_secs(1);
/// A new placement costs a fault for each page in use, so it must stay the better one for this long.
const SETTLE: Duration = Duration::from_secs(5);
/// Each placement within this time of the last makes the next wait longer.
const CALM: Duration = Duration::from_secs(3600);

#[derive(Debug, Default)]
pub(crate) struct SecondLevel {
    pub census: Option<GuestCensus>,
    due: Time,
    /// Another placement than the present one, and since when it has been the better.
    better: Option<(TablePlacement, Time)>,
    placements: Failures,
    placed_at: Time,
}

fn better_placement(
    census: &GuestCensus,
    process: &ProcessState,
    host: &HostState,
) -> Option<TablePlacement> {
    let busiest = census.shares.iter().filter(|s| s.vcpus > 0).max_by_key(|s| s.vcpus)?;
    let is_spread = census.shares.iter().filter(|share| share.vcpus > 0).count() > 1;
    let is_replicated = census.placement == TablePlacement::Replicated;

    let best = if process.settings.width.map_or(is_spread, |width| width == Width::Wide) {
        let has_room = host.has_room_for_replicas(process, is_replicated);
        if process.settings.replicates_tables && has_room {
            TablePlacement::Replicated
        } else {
            is_replicated.then_some(TablePlacement::Anywhere)?
        }
    } else if host.settings.page_tables.migrate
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

impl ProcessTask for SecondLevel {
    fn due(&self, process: &ProcessState, host: &HostState) -> Option<Time> {
        (host.kernel.has_guest_calls && !process.unreachable).then_some(self.due)
    }

    fn poll(&mut self, cx: &mut ProcessContext<'_>) -> Option<Request> {
        let ProcessContext { process, host, .. } = cx;
        if !process.is_managed() || !host.is_acting() {
            return Some(Request::Guest(GuestRequest::default()));
        }
        let has_waited = !self.placements.any()
            || host.now.since(self.placed_at) >= self.placements.next_delay();
        let placement = match self.better {
            Some((placement, since)) if host.now.since(since) >= SETTLE && has_waited => {
                host.may_split(process).then_some(placement)
            }
            _ => None,
        };
        let Guests { trade, traded_per_second, .. } = host.settings.guests;
        let credit = (traded_per_second * CREDIT_PERIOD.as_secs()).max(Bytes::REGION);
        let credit = Some(if trade { credit } else { Bytes::ZERO });
        Some(Request::Guest(GuestRequest { placement, credit }))
    }

    fn on_reply(&mut self, done: &Completion<'_>, cx: &mut ProcessContext<'_>) {
        let ProcessContext { process, host, out } = cx;
        let &Request::Guest(GuestRequest { placement, .. }) = done.request else { return };
        let census = if let Reply::Guest(census) = done.reply { census.as_ref() } else { None };
        if let Some((before, after)) = self.census.as_ref().zip(census) {
            if let Some(placement) = placement {
                let dropped = before.shares.iter().map(|share| Bytes::pages(share.tables)).sum();
                out.emit(Notice::SecondLevelPlaced { process: process.id, placement, dropped });
            }
            if let Some(trades) = after.trades.since(before.trades) {
                out.emit(Notice::Traded(trades));
            }
        }
        let (now, settings) = (host.now, &host.settings);
        if placement.is_some() {
            if now.since(self.placed_at) >= CALM + self.placements.delay() {
                self.placements.reset();
            }
            self.placements.add();
            self.placed_at = now;
            self.better = None;
        }
        let better = match census {
            Some(census) if host.kernel.can_migrate_tables => {
                better_placement(census, process, host)
            }
            _ => None,
        };
        if self.better.map(|(placement, _)| placement) != better {
            self.better = better.map(|placement| (placement, now));
        }
        self.census = census.cloned();
        let is_eager = process.is_managed() && (settings.guests.trade || self.better.is_some());
        self.due = now + if is_eager { CREDIT_PERIOD } else { settings.sampling.steady_interval };
    }

    fn needs_page_access(&self) -> bool {
        false
    }
}
