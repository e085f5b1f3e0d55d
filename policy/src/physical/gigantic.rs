//! Makes 1 GiB pages, one at a time (section 5.1 of Trident): empties a physical gigabyte, moves
//! each region into its block, and maps them as one. Whatever is done by then stays a huge page.

use std::collections::BTreeSet;

use hugepaged_types::{FrameRequest, Named, Placement, REGIONS_PER_GIGABYTE, ScanResult};

use super::coalescing::COALESCING_LEAD;
use super::evacuation::Evacuation;
use super::plan::Constraints;
use super::task::{FrameCompletion, FrameContext, FrameTask, RETRY};
use crate::admission::{
    Budgets, ROUND_LIMIT, Requester, admit_collapse, admit_pud_collapse, admit_pud_split,
    may_continue_pud, pud_blocked_reason,
};
use crate::model::Anchor;
use crate::policies::{Candidate, next_in_line};
use crate::prelude::*;

/// How long regions may fail to move before their gigabyte is given up.
const TIMEOUT: Duration = Duration::from_secs(6);
const NO_GIGABYTE: &str = "no-free-gigabyte";

#[derive(Debug)]
struct PudCollapse {
    id: ProcessId,
    head: Region,
    node: Node,
    /// The gigabyte's huge pages may lie in order already, so that attaching is worth a try.
    may_be_in_place: bool,
    evacuation: Option<Evacuation>,
    unplaced: BTreeSet<u16>,
    /// Since when, and why, no region has moved.
    stalled: Option<(Time, &'static str)>,
    not_before: Time,
    /// An error makes the gigabyte back off.
    end: Option<Result<(), &'static str>>,
}

#[derive(Debug, Default)]
pub(crate) struct PudCollapser {
    collapse: Option<PudCollapse>,
}

/// Updates the process's gigabytes from a scan, and splits the 1 GiB pages that the config no longer
/// allows. Returns whether a gigabyte waits to become one page.
pub(crate) fn note_gigabytes(
    scan: &ScanResult,
    process: &mut ProcessState,
    host: &HostState,
) -> bool {
    let lead = if host.coalesces(process) { COALESCING_LEAD } else { Duration::ZERO };
    process.gigabytes.merge(scan, &process.regions, lead, host.now);
    if !host.allows_gigantic(process) {
        let heads: Vec<_> =
            process.gigabytes.mapped().filter(|&it| scan.span.contains(it)).collect();
        heads.into_iter().for_each(|head| admit_pud_split(head, process, host));
    }
    host.builds_gigantic_for(process) && process.gigabytes.waiting(host.now).next().is_some()
}

impl FrameTask for PudCollapser {
    fn poll(&mut self, cx: &mut FrameContext<'_>) -> Option<FrameRequest> {
        let is_on = cx.host.builds_gigantic() && cx.host.is_acting();
        if self.collapse.is_none() && !is_on {
            return None;
        }
        let mut budgets = Budgets::tally(cx.processes, cx.host);
        if self.collapse.is_none() {
            self.collapse = PudCollapse::choose(&budgets, cx);
        }
        let collapse = self.collapse.as_mut()?;
        let request = collapse.end.is_none().then(|| collapse.step(&mut budgets, cx)).flatten();
        if let Some(collapse) = self.collapse.take_if(|collapse| collapse.end.is_some()) {
            collapse.close(cx);
        }
        request
    }

    fn on_reply(&mut self, done: &FrameCompletion<'_>, cx: &mut FrameContext<'_>) {
        let Some(collapse) = &mut self.collapse else { return };
        if collapse.evacuation.as_mut().is_some_and(|it| it.on_reply(done.reply, cx).is_err()) {
            // The plan has the gigabyte back, and the next is chosen afresh.
            collapse.evacuation = None;
            collapse.end = Some(Err(NO_GIGABYTE));
        }
    }
}

impl PudCollapser {
    /// Takes the reply to a request that it queued. Records and gigabytes have been updated.
    pub fn on_process_reply(&mut self, id: ProcessId, reply: &Reply, now: Time) {
        let Some(collapse) = self.collapse.as_mut().filter(|collapse| collapse.id == id) else {
            return;
        };
        match reply {
            Reply::Promoted(results) | Reply::Placed(results) => {
                results.iter().for_each(|result| collapse.note(result.region, result.outcome, now))
            }
            Reply::Attached(result) if result.region == collapse.head => match result.outcome {
                Ok(_) => collapse.end = Some(Ok(())),
                Err(Refusal::Scattered | Refusal::NotHuge) if collapse.may_be_in_place => {
                    collapse.may_be_in_place = false
                }
                Err(refusal @ Refusal::Pinned) => collapse.stall(refusal.name(), now),
                Err(refusal) => collapse.end = Some(Err(refusal.name())),
            },
            Reply::Failed(_) => collapse.end = Some(Err(State::Unavailable.name())),
            _ => {}
        }
    }
}

impl PudCollapse {
    fn choose(budgets: &Budgets, cx: &mut FrameContext<'_>) -> Option<Self> {
        let FrameContext { host, processes, .. } = cx;
        let now = host.now;
        let next_gigabyte = |process: &ProcessState| {
            process.gigabytes.waiting(now).find_map(|(head, gigabyte)| {
                let unpromoted = gigabyte.unpromoted?;
                let is_free = pud_blocked_reason(process, unpromoted, budgets, host).is_none();
                // Promotion rounds will make its huge pages in order, at its anchor.
                let is_served = unpromoted > Bytes::ZERO
                    && process.layout.anchor_of(head).is_some_and(Anchor::is_gigabyte_aligned);
                (is_free && !is_served).then_some((head, gigabyte.node?, unpromoted))
            })
        };
        let candidates: Vec<_> = (processes.values())
            .filter(|process| process.is_managed() && host.allows_gigantic(process))
            .filter(|process| next_gigabyte(process).is_some())
            .map(|process| Candidate {
                huge: process.gigabytes.mapped_bytes(),
                last_turn: process.gigabytes.last_turn,
                ..Candidate::of(process)
            })
            .collect();
        let id = next_in_line(host.policy()?, &candidates, |_| false)?;
        let (head, node, unpromoted) = next_gigabyte(&processes[&id])?;
        let last_turn = candidates.iter().map(|candidate| candidate.last_turn).max()?;
        let process = processes.get_mut(&id)?;
        process.is_collapsing_pud = true;
        process.gigabytes.last_turn = last_turn + 1;
        Some(Self {
            id,
            head,
            node,
            may_be_in_place: unpromoted == Bytes::ZERO,
            evacuation: None,
            unplaced: (0..REGIONS_PER_GIGABYTE).collect(),
            stalled: None,
            not_before: now,
            end: None,
        })
    }

    fn step(&mut self, budgets: &mut Budgets, cx: &mut FrameContext<'_>) -> Option<FrameRequest> {
        let now = cx.host.now;
        let process = cx.processes.get_mut(&self.id);
        let Some(process) = process.filter(|it| may_continue_pud(it, budgets, cx.host)) else {
            self.end = Some(Ok(()));
            return None;
        };
        let may_reclaim = cx.host.criteria(process).may_reclaim;
        if process.requests.has(|cause| cause == Cause::Gigantic) {
            // Its reply brings the next step, unless the request is withdrawn.
            cx.wake_at(now + RETRY);
        } else if let Some((_, why)) = self.stalled.filter(|(at, _)| now.since(*at) > TIMEOUT) {
            self.end = Some(Err(why));
        } else if now < self.not_before {
            cx.wake_at(self.not_before);
        } else if self.may_be_in_place || self.unplaced.is_empty() {
            admit_pud_collapse(self.head, budgets, process, cx.host);
            cx.out.dispatch(self.id);
        } else if let Some(evacuation) = &self.evacuation {
            let has_vacancy =
                self.unplaced.first().is_some_and(|&index| index < evacuation.secured);
            if !(evacuation.is_done() || evacuation.is_tight() && has_vacancy) {
                return evacuation.request(cx);
            }
            self.place(budgets, cx);
        } else if cx.plan.needs_count(now) {
            return Some(FrameRequest::Count);
        } else {
            let constraints =
                Constraints { is_for_page: true, ..Constraints::on(self.node, cx.host) };
            self.evacuation = Evacuation::begin(constraints, cx);
            self.evacuation.iter_mut().for_each(|evacuation| evacuation.may_reclaim = may_reclaim);
            self.end = self.evacuation.is_none().then_some(Err(NO_GIGABYTE));
            cx.wake_at(now);
        }
        None
    }

    /// Queues the next regions for the blocks that have been emptied.
    fn place(&mut self, budgets: &mut Budgets, cx: &mut FrameContext<'_>) {
        if !cx.may_copy() {
            return;
        }
        let FrameContext { processes, host, out, .. } = cx;
        let (Some(evacuation), Some(process)) = (&self.evacuation, processes.get_mut(&self.id))
        else {
            return;
        };
        let now = host.now;
        let (mut moves, mut queued, mut obstacle) = (Vec::new(), 0, State::Unstable);
        for &index in self.unplaced.range(..evacuation.secured) {
            if queued == ROUND_LIMIT || !host.rate.allows(now) {
                break;
            }
            let (region, block) = (self.head.plus(index), evacuation.source().block(index));
            let Some(slot) = process.regions.find(region) else { continue };
            if process.regions.get(slot).is_huge() {
                host.spend_rate(Bytes::REGION);
                moves.push(Placement { region, block });
                queued += 1;
                continue;
            }
            let mut cx = ProcessContext { process, host, out };
            match admit_collapse(Requester::Gigantic(block), slot, budgets, &mut cx) {
                Ok(_) => queued += 1,
                Err(reason) => obstacle = reason,
            }
        }
        if !moves.is_empty() {
            let request = if host.trades() { Request::Trade } else { Request::Place };
            process.requests.push(request(moves), Cause::Gigantic);
        }
        if queued == 0 {
            self.stall(obstacle.name(), now);
        }
        out.dispatch(self.id);
        cx.wake_at(now + RETRY);
    }

    fn note(&mut self, region: Region, outcome: Result<u16, Refusal>, now: Time) {
        match outcome {
            Ok(_) => {
                self.unplaced.retain(|&index| self.head.plus(index) != region);
                self.stalled = None;
            }
            Err(Refusal::Cancelled | Refusal::AlreadyHuge) => {}
            Err(refusal @ (Refusal::NotHeld | Refusal::WrongNode)) => {
                self.end = Some(Err(refusal.name()))
            }
            Err(refusal) => self.stall(refusal.name(), now),
        }
    }

    fn stall(&mut self, why: &'static str, now: Time) {
        self.stalled.get_or_insert((now, why));
        self.not_before = now + RETRY;
    }

    fn close(self, cx: &mut FrameContext<'_>) {
        let now = cx.host.now;
        cx.plan.to_release.extend(self.evacuation.as_ref().map(Evacuation::source));
        cx.wake_at(now);
        let Some(process) = cx.processes.get_mut(&self.id) else { return };
        process.is_collapsing_pud = false;
        // The layout reader saw these regions on their way, and moving them back would undo the work.
        let built = self.head..self.head.plus(REGIONS_PER_GIGABYTE);
        process.layout.misplaced.retain(|region, _| !built.contains(region));
        cx.out.dispatch(self.id);
        if let (Some(Err(why)), Some(gigabyte)) = (self.end, process.gigabytes.get_mut(self.head)) {
            gigabyte.back_off(why, now);
        }
    }
}
