//! Moves each anchored mapping's pages to their frames, in rate-limited rounds (sections 3.3 and
//! 3.4 of Translation Ranger).

use std::collections::BTreeMap;
use std::ops::{Bound, Range};

use hugepaged_types::{Block, FrameRequest, MoveRequest, Span};

use super::task::{FrameContext, FrameTask, RETRY};
use crate::model::{Anchor, Mapping};
use crate::prelude::*;

/// A mapping must last this long to be worth an anchor.
const MIN_AGE: Duration = Duration::from_secs(3);
/// How long a gigabyte that is about to be put in order is kept from being copied whole.
pub(crate) const COALESCING_LEAD: Duration = Duration::from_secs(8);
const BATCH: usize = 8;

/// How coalescing one process goes.
#[derive(Debug, Default)]
struct Progress {
    /// Its mappings, and when each was first seen.
    seen: Vec<(Span, Time)>,
    /// The pages of this pass that were placed, and whose frames were occupied or busy.
    placed: u64,
    occupied: u64,
    busy: u64,
    /// Passes in a row that left something and placed nothing.
    failures: Failures,
    /// Waiting for its own pages to make way moves each just once, but a cycle never does.
    displaces_own: bool,
}

#[derive(Debug, Default)]
pub(crate) struct Coalescer {
    progress: BTreeMap<ProcessId, Progress>,
    last_served: Option<ProcessId>,
    /// The blocks that the kernel was last told to keep proactive compaction off.
    announced: Vec<Range<Block>>,
}

impl FrameTask for Coalescer {
    fn poll(&mut self, cx: &mut FrameContext<'_>) -> Option<FrameRequest> {
        let now = cx.host.now;
        if !cx.plan.anchors.iter().map(Anchor::blocks).eq(self.announced.iter().cloned()) {
            self.announced = cx.plan.anchors.iter().map(Anchor::blocks).collect();
            self.hand_out_anchors(cx);
            return Some(FrameRequest::Anchor(self.announced.clone()));
        }
        let enrolled =
            || self.progress.keys().filter_map(|id| Some((*id, &**cx.processes.get(id)?)));
        let is_moving = enrolled()
            .any(|(_, process)| process.is_busy_with(|cause| cause == Cause::Coalescing, now));
        let finished = enrolled().find(|(_, process)| {
            process.layout.mappings.is_some() && process.layout.misplaced.is_empty()
        });
        if let Some((id, _)) = finished {
            if cx.plan.needs_count(now) {
                return Some(FrameRequest::Count);
            }
            self.conclude_pass(id, cx);
            cx.wake_at(now);
        }
        if is_moving {
            cx.wake_at(now + RETRY);
        } else {
            self.queue_moves(cx);
        }
        None
    }

    fn on_change(&mut self, change: Change) {
        if let Change::Layout(id) = change {
            self.progress.entry(id).or_default();
        }
    }
}

impl Coalescer {
    /// Drops the anchors of the processes that are gone, or no longer coalesced.
    pub fn review(&mut self, cx: &mut FrameContext<'_>) {
        let FrameContext { host, processes, plan, .. } = cx;
        self.progress.retain(|id, _| match processes.get_mut(id) {
            Some(process) if !host.coalesces(process) => {
                process.layout.stop_coalescing();
                false
            }
            process => process.is_some(),
        });
        plan.anchors.retain(|owner| self.progress.contains_key(&owner));
    }

    fn queue_moves(&mut self, cx: &mut FrameContext<'_>) -> Option<()> {
        let has_work = |process: &ProcessState| {
            !process.layout.misplaced.is_empty()
                && !process.is_collapsing_pud
                && cx.host.splits(process)
        };
        let after_last = self.last_served.map_or(Bound::Unbounded, Bound::Excluded);
        let mut in_turn = self.progress.range((after_last, Bound::Unbounded)).chain(&self.progress);
        let (&id, progress) =
            in_turn.find(|(id, _)| cx.processes.get(id).is_some_and(|p| has_work(p)))?;
        if cx.has_come(cx.host.coalescing_rate.ready_at()) {
            let misplaced = cx.processes[&id].layout.misplaced.iter().take(BATCH);
            let regions = misplaced.map(|(&region, &block)| (region, block)).collect();
            let request = MoveRequest { regions, displaces_own: progress.displaces_own };
            cx.processes.get_mut(&id)?.requests.push(Request::Move(request), Cause::Coalescing);
            cx.out.dispatch(id);
            self.last_served = Some(id);
        }
        Some(())
    }

    pub fn on_process_reply(&mut self, reply: &Reply, cx: &mut ProcessContext<'_>) {
        let ProcessContext { process, host, out } = cx;
        let Reply::Moved(results) = reply else { return process.layout.misplaced.clear() };
        results.iter().for_each(|&result| out.emit(Notice::Moved { process: process.id, result }));
        let now = host.now;
        let Some(progress) = self.progress.get_mut(&process.id) else { return };
        for result in results {
            process.layout.misplaced.remove(&result.region);
            let placed = result.placed();
            progress.placed += u64::from(placed);
            progress.occupied += u64::from(result.occupied);
            progress.busy += u64::from(result.busy + result.pinned);
            // A refusal costs time too, so each region counts for something.
            let copied = result.copied().max(16);
            host.coalescing_rate.spend(Bytes::pages(copied), now);
            if let Some(anchor) = process.layout.anchor_of(result.region).filter(|_| placed > 0) {
                process.gigabytes.postpone(
                    Span { start: result.region, ..anchor.span },
                    now + COALESCING_LEAD / 2,
                );
            }
        }
    }

    fn conclude_pass(&mut self, id: ProcessId, cx: &mut FrameContext<'_>) -> Option<()> {
        let now = cx.host.now;
        let mappings = cx.processes.get_mut(&id)?.layout.mappings.take()?;
        let progress = self.progress.get_mut(&id)?;
        let born = |span: Span| {
            let earlier = progress.seen.iter().filter(|(old, _)| old.overlap(span).is_some());
            earlier.map(|&(_, since)| since).min().unwrap_or(now)
        };
        let is_old = |mapping: &Mapping| now.since(born(mapping.span)) >= MIN_AGE;
        let map = cx.plan.phys_map(now);
        cx.plan.anchors.reconcile(id, &mappings, is_old, &map);
        let young: Vec<Span> = mappings.iter().filter(|m| !is_old(m)).map(|m| m.span).collect();
        progress.seen = mappings.iter().map(|mapping| (mapping.span, born(mapping.span))).collect();

        let wait = progress.end_pass().into_iter().chain((!young.is_empty()).then_some(MIN_AGE));
        let process = cx.processes.get_mut(&id)?;
        process.layout.wanted_at = wait.min().map(|wait| now + wait);
        young.into_iter().for_each(|span| process.gigabytes.postpone(span, now + COALESCING_LEAD));
        cx.out.dispatch(id);
        self.hand_out_anchors(cx);
        Some(())
    }

    /// One process's new anchor may have evicted another's, and so may a 1 GiB page.
    fn hand_out_anchors(&self, cx: &mut FrameContext<'_>) {
        let now = cx.host.now;
        let mut by_owner = BTreeMap::<_, Vec<_>>::new();
        cx.plan.anchors.iter().for_each(|&a| by_owner.entry(a.owner).or_default().push(a));
        for id in self.progress.keys() {
            let mut anchors = by_owner.remove(id).unwrap_or_default();
            anchors.sort_by_key(|anchor| anchor.span.start);
            let Some(process) = cx.processes.get_mut(id) else { continue };
            if anchors == process.layout.anchors {
                continue;
            }
            for anchor in anchors.iter().filter(|new| !process.layout.anchors.contains(new)) {
                process.gigabytes.postpone(anchor.span, now + COALESCING_LEAD);
            }
            process.layout.anchors = anchors;
            process.layout.misplaced.clear();
            process.layout.wanted_at = Some(now);
            cx.out.dispatch(*id);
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
            self.failures.reset();
            return Some(RETRY);
        }
        let wait = self.failures.add();
        (occupied + busy > 0).then_some(wait)
    }
}
