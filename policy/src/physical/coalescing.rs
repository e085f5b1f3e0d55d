//! Moves each anchored mapping's pages to their frames, in rate-limited rounds (sections 3.3 and
//! 3.4 of Translation Ranger).

use std::collections::BTreeMap;
use std::ops::Bound;
use std::time::Duration;

use hugepaged_types::{Bytes, FrameRequest, MoveRequest, MoveResult, ProcessId, Request, Span};

use super::{Context, RETRY};
use crate::backoff::cool_down;
use crate::guards::Conditions;
use crate::locator::Mapping;
use crate::process::Process;
use crate::{Cause, Time};

/// A mapping must last this long to be worth an anchor.
const MIN_AGE: Duration = Duration::from_secs(3);
/// How long a gigabyte that is about to be put in order is kept from being copied whole.
pub(crate) const LEAD: Duration = Duration::from_secs(8);
const BATCH: usize = 8;

/// How coalescing one process goes.
#[derive(Debug, Default)]
struct Progress {
    /// Its mappings, and when each was first seen.
    seen: Vec<(Span, Time)>,
    /// Pages, in this pass.
    placed: u64,
    occupied: u64,
    busy: u64,
    /// Passes on end that left something and placed nothing.
    fruitless: u8,
    /// Waiting for its own pages to make way moves each just once, but a cycle never does.
    displaces_own: bool,
}

#[derive(Debug, Default)]
pub(super) struct Coalescer {
    progress: BTreeMap<ProcessId, Progress>,
    last_served: Option<ProcessId>,
}

impl Coalescer {
    /// Drops the anchors of the processes that are gone, or no longer coalesced.
    pub fn review(&mut self, context: &mut Context<'_>) {
        let Context { conditions, processes, plan, .. } = context;
        self.progress.retain(|id, _| match processes.get_mut(id) {
            Some(process) if !conditions.coalesces(process) => {
                process.locator.stop_coalescing();
                false
            }
            process => process.is_some(),
        });
        plan.anchors.retain(|owner| self.progress.contains_key(&owner));
    }

    /// The process has a slice or a pass to deal with.
    pub fn enrol(&mut self, id: ProcessId) {
        self.progress.entry(id).or_default();
    }

    pub fn step(&mut self, context: &mut Context<'_>) -> Option<FrameRequest> {
        let now = context.conditions.now;
        let enrolled =
            || self.progress.keys().filter_map(|id| Some((*id, &**context.processes.get(id)?)));
        let is_moving = enrolled().any(|(_, process)| {
            process.has_errand(|cause| cause == Cause::Coalescing) && !process.is_stuck(now)
        });
        let finished = enrolled().find(|(_, process)| {
            process.locator.mappings.is_some() && process.locator.misplaced.is_empty()
        });
        if let Some((id, _)) = finished {
            if context.plan.needs_count(now) {
                return Some(FrameRequest::Count);
            }
            self.conclude_pass(id, context);
            context.wake_at(now);
        }
        if is_moving {
            context.wake_at(now + RETRY);
        } else {
            self.order_moves(context);
        }
        None
    }

    fn order_moves(&mut self, context: &mut Context<'_>) -> Option<()> {
        let has_work = |process: &Process| {
            !process.locator.misplaced.is_empty()
                && !process.is_building
                && context.conditions.is_acting()
                && context.conditions.may_demote(process)
        };
        let after_last = self.last_served.map_or(Bound::Unbounded, Bound::Excluded);
        let mut in_turn = self.progress.range((after_last, Bound::Unbounded)).chain(&self.progress);
        let (&id, progress) =
            in_turn.find(|(id, _)| context.processes.get(id).is_some_and(|p| has_work(p)))?;
        if context.has_come(context.conditions.coalescing_rate.ready_at()) {
            let misplaced = context.processes[&id].locator.misplaced.iter().take(BATCH);
            let regions = misplaced.map(|(&region, &block)| (region, block)).collect();
            let order = MoveRequest { regions, displaces_own: progress.displaces_own };
            context.order(id, Request::Move(order), Cause::Coalescing);
            self.last_served = Some(id);
        }
        Some(())
    }

    pub fn take(
        &mut self,
        id: ProcessId,
        results: &[MoveResult],
        process: &mut Process,
        conditions: &mut Conditions,
    ) {
        let now = conditions.now;
        let Some(progress) = self.progress.get_mut(&id) else { return };
        for result in results {
            process.locator.misplaced.remove(&result.region);
            let placed = result.placed();
            progress.placed += u64::from(placed);
            progress.occupied += u64::from(result.occupied);
            progress.busy += u64::from(result.busy + result.pinned);
            // A refusal costs time too, so each region counts for something.
            let copied = result.copied().max(16);
            conditions.coalescing_rate.spend(Bytes::pages(copied), now);
            if let Some(anchor) = process.locator.anchor_of(result.region).filter(|_| placed > 0) {
                process
                    .ranges
                    .postpone(Span { start: result.region, ..anchor.span }, now + LEAD / 2);
            }
        }
    }

    fn conclude_pass(&mut self, id: ProcessId, context: &mut Context<'_>) -> Option<()> {
        let now = context.conditions.now;
        let mappings = context.processes.get_mut(&id)?.locator.mappings.take()?;
        let progress = self.progress.get_mut(&id)?;
        let born = |span: Span| {
            let earlier = progress.seen.iter().filter(|(old, _)| old.overlap(span).is_some());
            earlier.map(|&(_, since)| since).min().unwrap_or(now)
        };
        let is_old = |mapping: &Mapping| now.since(born(mapping.span)) >= MIN_AGE;
        let terrain = context.plan.terrain(now);
        context.plan.anchors.reconcile(id, &mappings, is_old, &terrain);
        let young: Vec<Span> = mappings.iter().filter(|m| !is_old(m)).map(|m| m.span).collect();
        progress.seen = mappings.iter().map(|mapping| (mapping.span, born(mapping.span))).collect();

        let rest = progress.end_pass().into_iter().chain((!young.is_empty()).then_some(MIN_AGE));
        let process = context.processes.get_mut(&id)?;
        process.locator.wanted_at = rest.min().map(|rest| now + rest);
        young.into_iter().for_each(|span| process.ranges.postpone(span, now + LEAD));
        context.ordered.push(id);
        self.hand_out_anchors(context);
        Some(())
    }

    /// One process's new anchor may have evicted another's.
    fn hand_out_anchors(&self, context: &mut Context<'_>) {
        let now = context.conditions.now;
        let mut by_owner = BTreeMap::<_, Vec<_>>::new();
        context.plan.anchors.iter().for_each(|&a| by_owner.entry(a.owner).or_default().push(a));
        for id in self.progress.keys() {
            let mut anchors = by_owner.remove(id).unwrap_or_default();
            anchors.sort_by_key(|anchor| anchor.span.start);
            let Some(process) = context.processes.get_mut(id) else { continue };
            if anchors == process.locator.anchors {
                continue;
            }
            for anchor in anchors.iter().filter(|new| !process.locator.anchors.contains(new)) {
                process.ranges.postpone(anchor.span, now + LEAD);
            }
            process.locator.anchors = anchors;
            process.locator.misplaced.clear();
            process.locator.wanted_at = Some(now);
            context.ordered.push(*id);
        }
    }
}

impl Progress {
    /// Returns how soon another pass is wanted, if one is.
    fn end_pass(&mut self) -> Option<Duration> {
        let [placed, occupied, busy] =
            [&mut self.placed, &mut self.occupied, &mut self.busy].map(std::mem::take);
        let has_tried_all = std::mem::replace(&mut self.displaces_own, placed * 4 < occupied);
        if placed > 0 || (occupied > 0 && !has_tried_all) {
            self.fruitless = 0;
            return Some(RETRY);
        }
        self.fruitless = self.fruitless.saturating_add(1);
        (occupied + busy > 0).then(|| cool_down(self.fruitless))
    }
}
