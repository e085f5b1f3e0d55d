//! Keeps zeroed memory ready for the faults that are expected (section 3.1 of HawkEye).

use std::collections::BTreeMap;

use hugepaged_types::{FaultSize, FrameReply, FrameRequest, REGIONS_PER_GIGABYTE, ReservedBlocks};

use super::evacuation::Evacuation;
use super::plan::Constraints;
use super::task::{FrameCompletion, FrameContext, FrameTask};
use crate::prelude::*;

/// Blocks zeroed by one request.
const STEP_BLOCKS: u16 = 16;
/// The loose blocks of a node on which some process grows.
const MIN_LOOSE: Bytes = Bytes::mib(16);
const MAX_LOOSE: Bytes = Bytes::GIGABYTE;
const MAX_SPARES: u64 = 4;
/// How often to ask what faults have left.
const POLL: Duration = Duration::from_millis(250);

#[derive(Clone, Copy, Debug, Default)]
struct Demand {
    loose: Bytes,
    gigantic: Bytes,
}

/// Some blocks of the reserve, as the kernel last reported them.
#[derive(Debug, Default)]
struct Blocks {
    holding: ReservedBlocks,
    poll_at: Time,
}

/// A whole gigabyte, for a 1 GiB fault.
#[derive(Debug)]
struct Spare {
    node: Node,
    evacuation: Evacuation,
    held: Blocks,
}

#[derive(Debug, Default)]
pub(crate) struct Reserve {
    demand: BTreeMap<Node, Demand>,
    loose: BTreeMap<Node, Blocks>,
    spares: Vec<Spare>,
    no_gigabyte: Backoff,
}

impl Blocks {
    /// How many blocks to zero, if it is time to ask about these blocks.
    fn visit(&self, cx: &mut FrameContext<'_>) -> Option<u16> {
        let (now, zeroing) = (cx.host.now, &mut cx.host.zeroing_rate);
        let dirty = self.holding.held.saturating_sub(self.holding.zeroed).min(STEP_BLOCKS);
        if dirty > 0 && zeroing.allows(now) {
            let bytes = Bytes::regions(dirty);
            zeroing.spend(bytes, now);
            cx.out.emit(Notice::Zeroing(bytes));
            return Some(dirty);
        } else if dirty > 0 {
            let ready_at = zeroing.ready_at();
            cx.wake_at(ready_at);
        }
        cx.has_come(self.poll_at).then_some(0)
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

impl FrameTask for Reserve {
    fn poll(&mut self, cx: &mut FrameContext<'_>) -> Option<FrameRequest> {
        let now = cx.host.now;
        let is_surplus =
            |spare: &Spare| self.spares_on(spare.node) > self.demand_on(spare.node).gigantic;
        if let Some(index) = self.spares.iter().rposition(is_surplus) {
            cx.plan.to_release.insert(self.spares.remove(index).evacuation.source());
            cx.wake_at(now);
        }
        for (&node, held) in &self.loose {
            if let Some(zero) = held.visit(cx) {
                let wanted =
                    self.demand.get(&node).map_or(0, |demand| demand.loose.whole_regions());
                let blocks = wanted.try_into().unwrap_or(u16::MAX);
                return Some(FrameRequest::ReserveBlocks { node, blocks, zero });
            }
        }
        for Spare { evacuation, held, .. } in &self.spares {
            if !evacuation.is_done() {
                return evacuation.request(cx);
            } else if let Some(blocks) = held.visit(cx) {
                return Some(FrameRequest::Zero { gigabyte: evacuation.source(), blocks });
            }
        }
        self.add_spare(cx)
    }

    fn on_reply(&mut self, done: &FrameCompletion<'_>, cx: &mut FrameContext<'_>) {
        let (request, reply) = (done.request, done.reply);
        let held = Blocks::of(reply, cx.host.now);
        match *request {
            FrameRequest::ReserveBlocks { node, blocks: 0, .. } => _ = self.loose.remove(&node),
            FrameRequest::ReserveBlocks { node, .. } => _ = self.loose.insert(node, held),
            FrameRequest::Evacuate(ref step) => self.spares.retain_mut(|spare| {
                spare.evacuation.source() != step.source
                    || spare.evacuation.on_reply(reply, cx).is_ok()
            }),
            // A fault has taken it, or pressure has.
            FrameRequest::Zero { gigabyte, .. } if held.holding.held < REGIONS_PER_GIGABYTE => {
                self.spares.retain(|spare| spare.evacuation.source() != gigabyte);
                cx.plan.to_release.insert(gigabyte);
            }
            FrameRequest::Zero { gigabyte, .. } => {
                if let Some(spare) =
                    self.spares.iter_mut().find(|s| s.evacuation.source() == gigabyte)
                {
                    spare.held = held;
                }
            }
            _ => {}
        }
    }
}

impl Reserve {
    pub fn held(&self) -> Bytes {
        let all = self.loose.values().chain(self.spares.iter().map(|spare| &spare.held));
        all.map(|held| Bytes::regions(held.holding.held)).sum()
    }

    /// Sizes the reserve by the grants, and by the memory that nobody needs.
    pub fn review(&mut self, cx: &mut FrameContext<'_>) {
        let FrameContext { host, processes, .. } = cx;
        let now = host.now;
        self.demand.clear();
        let granted = processes.values().filter(|it| it.wanted_override.grants_huge_faults());
        for process in granted.filter(|_| host.kernel.can_reserve) {
            let growth = &process.growth;
            let demand = self.demand.entry(growth.node.unwrap_or_default()).or_default();
            if growth.is_growing(now) {
                demand.loose = (demand.loose + growth.forecast(now)).clamp(MIN_LOOSE, MAX_LOOSE);
            }
            if process.wanted_override.fault == Some(FaultSize::Gigantic) {
                demand.gigantic = (demand.gigantic + growth.forecast(now))
                    .clamp(Bytes::GIGABYTE, Bytes::GIGABYTE * MAX_SPARES);
            }
        }
        let mut room = host.headroom.room_below_low_watermark(&[], &host.settings.bloat);
        for Demand { loose, gigantic } in self.demand.values_mut() {
            *gigantic = Bytes::gib(room.min(*gigantic).0 / Bytes::GIGABYTE.0);
            *loose = room.saturating_sub(*gigantic).min(*loose);
            room = room.saturating_sub(*gigantic + *loose);
        }

        for (&node, _) in self.demand.iter().filter(|(_, demand)| demand.loose >= Bytes::REGION) {
            self.loose.entry(node).or_default();
        }
    }

    fn demand_on(&self, node: Node) -> Demand {
        self.demand.get(&node).copied().unwrap_or_default()
    }

    fn spares_on(&self, node: Node) -> Bytes {
        Bytes::gib(self.spares.iter().filter(|spare| spare.node == node).count() as u64)
    }

    fn add_spare(&mut self, cx: &mut FrameContext<'_>) -> Option<FrameRequest> {
        let now = cx.host.now;
        let is_short = |node: &Node| self.spares_on(*node) < self.demand_on(*node).gigantic;
        let short: Vec<Node> = self.demand.keys().copied().filter(is_short).collect();
        if short.is_empty() || self.no_gigabyte.is_waiting(now) {
            return None;
        } else if cx.plan.needs_count(now) {
            return Some(FrameRequest::Count);
        }
        let spare = short.into_iter().find_map(|node| {
            let evacuation = Evacuation::begin(Constraints::on(node, cx.host), cx)?;
            Some(Spare { node, evacuation, held: Blocks::default() })
        });
        match spare {
            Some(spare) => {
                self.spares.push(spare);
                self.no_gigabyte.succeed(now);
                cx.wake_at(now);
            }
            None => _ = self.no_gigabyte.fail(now),
        }
        None
    }
}
