//! Makes 1 GiB pages, one at a time (section 5.1 of Trident): empties a physical gigabyte, moves
//! each region into its block, and maps them as one. Whatever is done by then stays a huge page.

use std::collections::BTreeSet;
use std::time::Duration;

use hugepaged_types::{
    Bytes, Destination, FrameReply, FrameRequest, Node, Placement, ProcessId, PromotionRequest,
    REGIONS_PER_GIGABYTE, Refusal, Region, Reply, Request,
};

use super::anchors::Anchor;
use super::evacuation::Evacuation;
use super::plan::Wish;
use super::{Context, RETRY};
use crate::guards::Conditions;
use crate::ledger::Ledger;
use crate::policies::Contender;
use crate::process::Process;
use crate::promotion::{self, ROUND_LIMIT, next_in_line};
use crate::{Cause, State, Time};

/// How long regions may resist before their gigabyte is given up.
const PATIENCE: Duration = Duration::from_secs(6);
const HANG: Duration = Duration::from_secs(60);
const NO_GIGABYTE: &str = "no-free-gigabyte";

#[derive(Debug)]
struct Project {
    id: ProcessId,
    head: Region,
    node: Node,
    /// It is not known yet that its pages do not lie in order.
    may_be_in_place: bool,
    site: Option<Evacuation>,
    unplaced: BTreeSet<u16>,
    /// Since when, and why, no region has moved.
    setback: Option<(Time, &'static str)>,
    not_before: Time,
    /// An error makes the range rest.
    end: Option<Result<(), &'static str>>,
}

#[derive(Debug, Default)]
pub(super) struct Builder {
    project: Option<Project>,
}

/// Why the process gets no 1 GiB page just now, for a range with so much on base pages.
pub(crate) fn hold(
    process: &Process,
    unpromoted: Bytes,
    ledger: &Ledger,
    conditions: &Conditions,
) -> Option<State> {
    if unpromoted > Bytes::ZERO {
        // A scarce budget is shared out in 2 MiB pages, and a gigabyte needs no free one.
        let hold = match conditions.hold(process, ledger) {
            Some(State::Fragmented) => conditions.deference(process, ledger),
            other => other,
        };
        return hold.or(ledger.is_scarce(process).then_some(State::Budget));
    }
    (conditions.inaction(process))
        .or(process.is_stuck(conditions.now).then_some(State::Stuck))
        .or(conditions.headroom.allowance(&process.cgroups, &conditions.settings.bloat).err())
}

impl Builder {
    pub fn step(&mut self, context: &mut Context<'_>) -> Option<FrameRequest> {
        let is_on = context.conditions.builds_gigantic() && context.conditions.is_acting();
        if self.project.is_none() && !is_on {
            return None;
        }
        let mut ledger = Ledger::tally(context.processes, context.conditions);
        if self.project.is_none() {
            self.project = Project::choose(&ledger, context);
        }
        let project = self.project.as_mut()?;
        if !is_on {
            project.end.get_or_insert(Ok(()));
        }
        let request = project.end.is_none().then(|| project.step(&mut ledger, context)).flatten();
        if let Some(project) = self.project.take_if(|project| project.end.is_some()) {
            project.close(context);
        }
        request
    }

    pub fn take(&mut self, reply: &FrameReply, context: &mut Context<'_>) {
        let Some(project) = &mut self.project else { return };
        if project.site.as_mut().is_some_and(|site| site.take(reply, context).is_err()) {
            // The plan has the gigabyte back, and the next is chosen afresh.
            (project.site, project.end) = (None, Some(Err(NO_GIGABYTE)));
        }
    }

    /// Takes the reply to one of its orders. Records and ranges have been updated already.
    pub fn take_reply(&mut self, id: ProcessId, reply: &Reply, now: Time) {
        let Some(project) = self.project.as_mut().filter(|project| project.id == id) else {
            return;
        };
        match reply {
            Reply::Promoted(results) | Reply::Placed(results) => {
                results.iter().for_each(|result| project.note(result.region, result.outcome, now))
            }
            Reply::Attached(result) if result.region == project.head => match result.outcome {
                Ok(_) => project.end = Some(Ok(())),
                Err(Refusal::Scattered | Refusal::NotHuge) if project.may_be_in_place => {
                    project.may_be_in_place = false
                }
                Err(refusal @ Refusal::Pinned) => project.set_back(refusal.name(), now),
                Err(refusal) => project.end = Some(Err(refusal.name())),
            },
            Reply::Failed(_) => project.end = Some(Err(State::Unavailable.name())),
            _ => {}
        }
    }
}

impl Project {
    fn choose(ledger: &Ledger, context: &mut Context<'_>) -> Option<Self> {
        let Context { conditions, processes, .. } = context;
        let now = conditions.now;
        let next_range = |process: &Process| {
            process.ranges.waiting(now).find_map(|(head, range)| {
                let unpromoted = range.unpromoted?;
                let is_free = hold(process, unpromoted, ledger, conditions).is_none();
                // Promotion rounds will make its huge pages in order, at its anchor.
                let is_served = unpromoted > Bytes::ZERO
                    && process.locator.anchor_of(head).is_some_and(Anchor::is_gigabyte_aligned);
                (is_free && !is_served).then_some((head, range.node?, unpromoted))
            })
        };
        let contenders: Vec<_> = (processes.iter())
            .filter(|(_, process)| process.is_managed() && next_range(process).is_some())
            .map(|(&id, process)| Contender {
                huge: process.ranges.mapped_bytes(),
                last_turn: process.ranges.last_turn,
                ..Contender::of(id, process)
            })
            .collect();
        let id = next_in_line(conditions.policy()?, &contenders, |_| false)?;
        let (head, node, unpromoted) = next_range(&processes[&id])?;
        let last_turn = contenders.iter().map(|contender| contender.last_turn).max()?;
        let process = processes.get_mut(&id)?;
        (process.is_building, process.ranges.last_turn) = (true, last_turn + 1);
        Some(Self {
            id,
            head,
            node,
            may_be_in_place: unpromoted == Bytes::ZERO,
            site: None,
            unplaced: (0..REGIONS_PER_GIGABYTE).collect(),
            setback: None,
            not_before: now,
            end: None,
        })
    }

    fn step(&mut self, ledger: &mut Ledger, context: &mut Context<'_>) -> Option<FrameRequest> {
        let now = context.conditions.now;
        let process = context.processes.get(&self.id).filter(|process| process.is_managed());
        let goes_on =
            |process: &&Process| match hold(process, Bytes::ZERO, ledger, context.conditions) {
                // To start over costs a gigabyte of copying, so a slow call gets more time than usual.
                Some(State::Stuck) => {
                    process.outstanding.as_ref().is_some_and(|(_, since)| now.since(*since) < HANG)
                }
                hold => hold.is_none(),
            };
        let Some(process) = process.map(Box::as_ref).filter(goes_on) else {
            self.end = Some(Ok(()));
            return None;
        };
        let may_reclaim = context.conditions.criteria(process).may_reclaim;
        if process.has_errand(|cause| cause == Cause::Gigantic) {
            // Its reply brings the next step, unless the order is withdrawn.
            context.wake_at(now + RETRY);
        } else if let Some((_, why)) = self.setback.filter(|(at, _)| now.since(*at) > PATIENCE) {
            self.end = Some(Err(why));
        } else if !context.has_come(self.not_before) {
        } else if self.may_be_in_place || self.unplaced.is_empty() {
            context.order(self.id, Request::Attach(self.head), Cause::Gigantic);
        } else if let Some(site) = &self.site {
            let has_vacancy = self.unplaced.first().is_some_and(|&index| index < site.secured);
            if !(site.is_done() || site.is_tight() && has_vacancy) {
                return site.request(context);
            }
            self.place(ledger, context);
        } else if context.plan.needs_count(now) {
            return Some(FrameRequest::Count);
        } else {
            let selection = context.conditions.settings.gigantic.selection;
            let wish =
                Wish { node: Some(self.node), selection, drop_cache: false, makes_room: true };
            self.site = Evacuation::begin(wish, context);
            self.site.iter_mut().for_each(|site| site.may_reclaim = may_reclaim);
            self.end = self.site.is_none().then_some(Err(NO_GIGABYTE));
            context.wake_at(now);
        }
        None
    }

    fn place(&mut self, ledger: &mut Ledger, context: &mut Context<'_>) -> Option<()> {
        let now = context.conditions.now;
        context.may_copy().then_some(())?;
        let Context { conditions, processes, .. } = context;
        let (site, process) = (self.site.as_ref()?, processes.get_mut(&self.id)?);
        let (mut moves, mut ordered, mut obstacle) = (Vec::new(), 0, State::Unstable);
        for &index in self.unplaced.range(..site.secured) {
            if ordered == ROUND_LIMIT || !conditions.rate.allows(now) {
                break;
            }
            let (region, block) = (self.head.plus(index), site.source().block(index));
            let Some(slot) = process.regions.find(region) else { continue };
            if process.regions.get(slot).huge {
                conditions.spend_rate(Bytes::REGION);
                moves.push(Placement { region, block });
            } else if let Some(spent) = ledger.spent_budget(process) {
                obstacle = spent;
                continue;
            } else {
                let criteria = conditions.criteria(process);
                let choose = |record: &mut crate::regions::Record| {
                    (!record.chosen).then(|| promotion::choose(record, &criteria)).flatten()
                };
                let Some(order) = process.regions.update(slot, &criteria, choose) else {
                    obstacle = process.regions.get(slot).state;
                    continue;
                };
                promotion::spend(order, process, ledger, conditions);
                process.order_promotion(
                    PromotionRequest { site: Destination::Held(block), ..order },
                    Cause::Gigantic,
                );
            }
            ordered += 1;
        }
        if !moves.is_empty() {
            let request = if conditions.trades() { Request::Trade } else { Request::Place };
            process.order(request(moves), Cause::Gigantic);
        }
        if ordered == 0 {
            self.set_back(obstacle.name(), now);
        }
        context.ordered.push(self.id);
        context.wake_at(now + RETRY);
        Some(())
    }

    fn note(&mut self, region: Region, outcome: Result<u16, Refusal>, now: Time) {
        match outcome {
            Ok(_) => {
                self.unplaced.retain(|&index| self.head.plus(index) != region);
                self.setback = None;
            }
            Err(Refusal::Cancelled | Refusal::AlreadyHuge) => {}
            Err(refusal @ (Refusal::NotHeld | Refusal::WrongNode)) => {
                self.end = Some(Err(refusal.name()))
            }
            Err(refusal) => self.set_back(refusal.name(), now),
        }
    }

    fn set_back(&mut self, why: &'static str, now: Time) {
        self.setback.get_or_insert((now, why));
        self.not_before = now + RETRY;
    }

    fn close(self, context: &mut Context<'_>) {
        let now = context.conditions.now;
        context.plan.to_release.extend(self.site.as_ref().map(Evacuation::source));
        context.wake_at(now);
        let Some(process) = context.processes.get_mut(&self.id) else { return };
        process.is_building = false;
        // The locator saw these on their way, and moving them back would undo the work.
        let built = self.head..self.head.plus(REGIONS_PER_GIGABYTE);
        process.locator.misplaced.retain(|region, _| !built.contains(region));
        context.ordered.push(self.id);
        if let (Some(Err(why)), Some(range)) = (self.end, process.ranges.get_mut(self.head)) {
            range.strike(why, now);
        }
    }
}
