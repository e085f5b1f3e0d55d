//! Keeps zeroed memory ready for the faults that are expected (section 3.1 of HawkEye).

use std::collections::BTreeMap;
use std::time::Duration;

use hugepaged_types::{
    Bytes, FaultSize, FrameReply, FrameRequest, Node, REGIONS_PER_GIGABYTE, ReservedBlocks,
};

use super::Context;
use super::evacuation::Evacuation;
use super::plan::Wish;
use crate::backoff::Backoff;
use crate::{Command, Notice, Time};

/// Blocks zeroed by one request.
const STEP_BLOCKS: u16 = 16;
/// The loose blocks of a node on which some process grows.
const MIN_STOCK: Bytes = Bytes::mib(16);
const MAX_STOCK: Bytes = Bytes::GIGABYTE;
const MAX_SPARES: u64 = 4;
/// How often to ask what faults have left.
const POLL: Duration = Duration::from_millis(250);

#[derive(Clone, Copy, Debug, Default)]
struct Demand {
    loose: Bytes,
    gigantic: Bytes,
}

#[derive(Debug, Default)]
struct Shelf {
    holding: ReservedBlocks,
    poll_at: Time,
}

/// A whole gigabyte, for a 1 GiB fault.
#[derive(Debug)]
struct Spare {
    node: Node,
    site: Evacuation,
    shelf: Shelf,
}

#[derive(Debug, Default)]
pub(super) struct Reserve {
    demand: BTreeMap<Node, Demand>,
    stocks: BTreeMap<Node, Shelf>,
    spares: Vec<Spare>,
    no_gigabyte: Backoff,
}

impl Shelf {
    /// How many blocks to zero, if it is time to ask about this shelf.
    fn visit(&self, context: &mut Context<'_>) -> Option<u16> {
        let (now, zeroing) = (context.conditions.now, &mut context.conditions.zeroing_rate);
        let dirty = self.holding.held.saturating_sub(self.holding.zeroed).min(STEP_BLOCKS);
        if dirty > 0 && zeroing.allows(now) {
            let bytes = Bytes::regions(dirty);
            zeroing.spend(bytes, now);
            context.commands.push(Command::Emit(Notice::Zeroing(bytes)));
            return Some(dirty);
        } else if dirty > 0 {
            let ready_at = zeroing.ready_at();
            context.wake_at(ready_at);
        }
        context.has_come(self.poll_at).then_some(0)
    }

    fn of(reply: &FrameReply, now: Time) -> Self {
        let holding = if let FrameReply::Reserved(holding) = reply {
            *holding
        } else {
            ReservedBlocks::default()
        };
        Self { holding, poll_at: now + POLL }
    }
}

impl Reserve {
    pub fn held(&self) -> Bytes {
        let shelves = self.stocks.values().chain(self.spares.iter().map(|spare| &spare.shelf));
        shelves.map(|shelf| Bytes::regions(shelf.holding.held)).sum()
    }

    /// Sizes the reserve by the grants, and by the memory that nobody needs.
    pub fn review(&mut self, context: &mut Context<'_>) {
        let Context { conditions, processes, .. } = context;
        let now = conditions.now;
        self.demand.clear();
        for process in processes.values().filter(|_| conditions.host.can_reserve) {
            let Some(size @ (FaultSize::Huge | FaultSize::Gigantic)) = process.governance.fault
            else {
                continue;
            };
            let growth = &process.growth;
            let demand = self.demand.entry(growth.node.unwrap_or_default()).or_default();
            if growth.is_growing(now) {
                demand.loose = (demand.loose + growth.forecast(now)).clamp(MIN_STOCK, MAX_STOCK);
            }
            if size == FaultSize::Gigantic {
                demand.gigantic = (demand.gigantic + growth.forecast(now))
                    .clamp(Bytes::GIGABYTE, Bytes::GIGABYTE * MAX_SPARES);
            }
        }
        let mut room = conditions.headroom.plenty(&[], &conditions.settings.bloat);
        for Demand { loose, gigantic } in self.demand.values_mut() {
            *gigantic = Bytes::gib(room.min(*gigantic).0 / Bytes::GIGABYTE.0);
            *loose = room.saturating_sub(*gigantic).min(*loose);
            room = room.saturating_sub(*gigantic + *loose);
        }

        for (&node, _) in self.demand.iter().filter(|(_, demand)| demand.loose >= Bytes::REGION) {
            self.stocks.entry(node).or_default();
        }
    }

    fn demand_on(&self, node: Node) -> Demand {
        self.demand.get(&node).copied().unwrap_or_default()
    }

    fn spares_on(&self, node: Node) -> Bytes {
        Bytes::gib(self.spares.iter().filter(|spare| spare.node == node).count() as u64)
    }

    pub fn step(&mut self, context: &mut Context<'_>) -> Option<FrameRequest> {
        let now = context.conditions.now;
        let is_surplus =
            |spare: &Spare| self.spares_on(spare.node) > self.demand_on(spare.node).gigantic;
        if let Some(index) = self.spares.iter().rposition(is_surplus) {
            context.plan.to_release.insert(self.spares.remove(index).site.source());
            context.wake_at(now);
        }
        for (&node, shelf) in &self.stocks {
            if let Some(zero) = shelf.visit(context) {
                let wanted =
                    self.demand.get(&node).map_or(0, |demand| demand.loose.whole_regions());
                let blocks = wanted.try_into().unwrap_or(u16::MAX);
                return Some(FrameRequest::ReserveBlocks { node, blocks, zero });
            }
        }
        for Spare { site, shelf, .. } in &self.spares {
            if !site.is_done() {
                return site.request(context);
            } else if let Some(blocks) = shelf.visit(context) {
                return Some(FrameRequest::Zero { gigabyte: site.source(), blocks });
            }
        }
        self.add_spare(context)
    }

    fn add_spare(&mut self, context: &mut Context<'_>) -> Option<FrameRequest> {
        let now = context.conditions.now;
        let is_short = |node: &Node| self.spares_on(*node) < self.demand_on(*node).gigantic;
        let short: Vec<Node> = self.demand.keys().copied().filter(is_short).collect();
        if short.is_empty() || self.no_gigabyte.holds(now) {
            return None;
        } else if context.plan.needs_count(now) {
            return Some(FrameRequest::Count);
        }
        let selection = context.conditions.settings.gigantic.selection;
        let spare = short.into_iter().find_map(|node| {
            let wish = Wish { node: Some(node), selection, drop_cache: false, makes_room: false };
            Some(Spare { node, site: Evacuation::begin(wish, context)?, shelf: Shelf::default() })
        });
        match spare {
            Some(spare) => {
                self.spares.push(spare);
                self.no_gigabyte.succeed(now);
                context.wake_at(now);
            }
            None => _ = self.no_gigabyte.fail(now),
        }
        None
    }

    pub fn take(&mut self, request: &FrameRequest, reply: &FrameReply, context: &mut Context<'_>) {
        let shelf = Shelf::of(reply, context.conditions.now);
        match *request {
            FrameRequest::ReserveBlocks { node, blocks: 0, .. } => _ = self.stocks.remove(&node),
            FrameRequest::ReserveBlocks { node, .. } => _ = self.stocks.insert(node, shelf),
            FrameRequest::Evacuate(ref step) => self.spares.retain_mut(|spare| {
                spare.site.source() != step.source || spare.site.take(reply, context).is_ok()
            }),
            // A fault has taken it, or pressure has.
            FrameRequest::Zero { gigabyte, .. } if shelf.holding.held < REGIONS_PER_GIGABYTE => {
                self.spares.retain(|spare| spare.site.source() != gigabyte);
                context.plan.to_release.insert(gigabyte);
            }
            FrameRequest::Zero { gigabyte, .. } => {
                if let Some(spare) = self.spares.iter_mut().find(|s| s.site.source() == gigabyte) {
                    spare.shelf = shelf;
                }
            }
            _ => {}
        }
    }
}
