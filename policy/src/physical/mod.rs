//! Everything that arranges physical memory. Its users share one plan, and take turns at the one
//! request that may be outstanding.

pub(crate) mod anchors;
pub(crate) mod coalescing;
mod compaction;
mod evacuation;
pub(crate) mod gigantic;
mod group_pool;
mod plan;
mod reserve;
mod scrubbing;
mod table_pool;
mod terrain;
mod transfer_timer;

use std::time::Duration;

use hugepaged_types::{Bytes, Census, FrameReply, FrameRequest, ProcessId, Reply, Request};

pub use compaction::{CompactionProgress, CompactionRequest};
pub use plan::Blocker;

use self::coalescing::Coalescer;
use self::compaction::Compaction;
use self::gigantic::Builder;
use self::group_pool::GroupPool;
use self::plan::Plan;
use self::reserve::Reserve;
use self::scrubbing::Scrubber;
use self::table_pool::TablePool;
use self::transfer_timer::TransferTimer;
use crate::guards::Conditions;
use crate::process::{Process, Processes};
use crate::{Cause, Command, Notice, Time};

const RETRY: Duration = Duration::from_millis(250);

/// What a user may touch in its turn.
struct Context<'a> {
    conditions: &'a mut Conditions,
    processes: &'a mut Processes,
    commands: &'a mut Vec<Command>,
    plan: &'a mut Plan,
    /// The processes that have got orders.
    ordered: Vec<ProcessId>,
    wake: Option<Time>,
}

impl Context<'_> {
    fn wake_at(&mut self, time: Time) {
        self.wake = Some(self.wake.map_or(time, |wake| wake.min(time)));
    }

    /// If it has not, there is another turn when it does.
    fn has_come(&mut self, time: Time) -> bool {
        let has_come = time <= self.conditions.now;
        if !has_come {
            self.wake_at(time);
        }
        has_come
    }

    /// Waits for the same moment as promotion rounds do, so that neither starves the other.
    fn may_copy(&mut self) -> bool {
        self.has_come(self.conditions.rate.ready_at())
    }

    /// The groups or their blocks have changed.
    fn attend_to_replicas(&mut self) {
        let concerned = self.processes.iter().filter(|(_, it)| it.replicator.is_some());
        self.ordered.extend(concerned.map(|(&id, _)| id));
    }

    fn order(&mut self, id: ProcessId, request: Request, cause: Cause) {
        if let Some(process) = self.processes.get_mut(&id) {
            process.order(request, cause);
            self.ordered.push(id);
        }
    }
}

#[derive(Clone, Copy, Debug)]
enum User {
    Compaction,
    Reserve,
    Builder,
    TablePool,
    GroupPool,
    TransferTimer,
    Scrubber,
}

#[derive(Debug, Default)]
pub(crate) struct Physical {
    plan: Plan,
    compaction: Option<Compaction>,
    reserve: Reserve,
    builder: Builder,
    coalescer: Coalescer,
    table_pool: TablePool,
    group_pool: GroupPool,
    transfer_timer: TransferTimer,
    scrubber: Scrubber,
    /// With its user, unless it is the plan's own.
    outstanding: Option<(FrameRequest, Option<User>, Time)>,
    reply: Option<FrameReply>,
    needs_review: bool,
    due: Option<Time>,
}

impl Physical {
    pub fn due(&self) -> Option<Time> {
        self.due.filter(|_| self.outstanding.is_none() || self.reply.is_some())
    }

    pub fn reserved(&self) -> Bytes {
        self.reserve.held()
    }

    /// Grants or free memory may have changed.
    pub fn review(&mut self, now: Time) {
        self.needs_review = true;
        self.check_table_pool(now);
    }

    pub fn check_table_pool(&mut self, now: Time) {
        (self.table_pool.is_stale, self.group_pool.is_stale, self.due) = (true, true, Some(now));
    }

    pub fn hasten(&mut self, now: Time) {
        self.due = Some(now);
    }

    pub fn start_compaction(&mut self, order: CompactionRequest, now: Time) {
        self.compaction.get_or_insert_with(|| Compaction::new(order));
        self.plan.forget_count();
        self.hasten(now);
    }

    pub fn stop_compaction(&mut self, why: &'static str, now: Time) {
        if let Some(compaction) = &mut self.compaction {
            compaction.finish(Err(why), &mut self.plan);
            self.hasten(now);
        }
    }

    pub fn take_frames_reply(&mut self, reply: FrameReply, now: Time) {
        self.reply = self.outstanding.is_some().then_some(reply);
        self.hasten(now);
    }

    pub fn take_reply(&mut self, id: ProcessId, reply: &Reply, now: Time) {
        self.builder.take_reply(id, reply, now);
        self.hasten(now);
    }

    /// Its locator has something for the coalescer.
    pub fn located(&mut self, id: ProcessId, now: Time) {
        self.coalescer.enrol(id);
        self.hasten(now);
    }

    pub fn take_moves(
        &mut self,
        id: ProcessId,
        reply: &Reply,
        process: &mut Process,
        conditions: &mut Conditions,
    ) {
        match reply {
            Reply::Moved(results) => self.coalescer.take(id, results, process, conditions),
            _ => process.locator.misplaced.clear(),
        }
        self.hasten(conditions.now);
    }

    /// Returns the processes that got orders.
    pub fn round(
        &mut self,
        conditions: &mut Conditions,
        processes: &mut Processes,
        commands: &mut Vec<Command>,
    ) -> Vec<ProcessId> {
        let now = conditions.now;
        let mut plan = std::mem::take(&mut self.plan);
        let mut context = Context {
            conditions,
            processes,
            commands,
            plan: &mut plan,
            ordered: Vec::new(),
            wake: None,
        };
        if let Some(reply) = self.reply.take() {
            self.conclude(reply, &mut context);
        }
        if std::mem::take(&mut self.needs_review) {
            self.reserve.review(&mut context);
            self.coalescer.review(&mut context);
        }
        if let Some((request, user)) = self.next_request(&mut context) {
            context.commands.push(Command::SubmitFrames(request.clone()));
            self.outstanding = Some((request, user, now));
        }
        let Context { ordered, wake, .. } = context;
        (self.plan, self.due) = (plan, wake);
        ordered
    }

    fn next_request(&mut self, context: &mut Context<'_>) -> Option<(FrameRequest, Option<User>)> {
        if let Some(&gigabyte) = context.plan.to_release.first() {
            return Some((FrameRequest::Release(gigabyte), None));
        }
        if let Some(request) = self.table_pool.step(context) {
            return Some((request, Some(User::TablePool)));
        }
        if let Some(request) = self.group_pool.step(context) {
            return Some((request, Some(User::GroupPool)));
        }
        if let Some(request) = self.transfer_timer.step(context) {
            return Some((request, Some(User::TransferTimer)));
        }
        let compacting = self.compaction.as_mut().and_then(|compaction| compaction.step(context));
        self.compaction.take_if(|compaction| compaction.has_ended());
        (compacting.map(|request| (request, Some(User::Compaction))))
            .or_else(|| Some((self.coalescer.step(context)?, None)))
            .or_else(|| Some((self.reserve.step(context)?, Some(User::Reserve))))
            .or_else(|| Some((self.builder.step(context)?, Some(User::Builder))))
            .or_else(|| Some((self.scrubber.step(context)?, Some(User::Scrubber))))
    }

    fn conclude(&mut self, reply: FrameReply, context: &mut Context<'_>) {
        let Some((request, user, asked_at)) = self.outstanding.take() else { return };
        let now = context.conditions.now;
        if let FrameReply::Evacuated(result) = reply {
            context.conditions.spend_rate(result.copied);
            context.commands.push(Command::Emit(Notice::Evacuated(result)));
        }
        match (&request, reply, user) {
            (FrameRequest::Release(gigabyte), ..) => context.plan.released(*gigabyte),
            (_, FrameReply::Counted(census), _) => {
                context.plan.counted(census, now.since(asked_at), now)
            }
            (FrameRequest::Count, ..) => {
                if let Some(compaction) = &mut self.compaction {
                    compaction.finish(Err("physical memory cannot be read"), context.plan);
                }
                context.plan.counted(Census::default(), Duration::ZERO, now);
            }
            (_, reply, Some(User::Compaction)) => {
                self.compaction.iter_mut().for_each(|compaction| compaction.take(&reply, context))
            }
            (_, reply, Some(User::Reserve)) => self.reserve.take(&request, &reply, context),
            (_, reply, Some(User::Builder)) => self.builder.take(&reply, context),
            (_, reply, Some(User::TablePool)) => self.table_pool.take(&request, &reply, context),
            (_, reply, Some(User::GroupPool)) => self.group_pool.take(&request, &reply, context),
            (_, reply, Some(User::TransferTimer)) => {
                self.transfer_timer.take(reply, now.since(asked_at), context)
            }
            (_, reply, Some(User::Scrubber)) => self.scrubber.take(&reply, context),
            (_, _, None) => {}
        }
    }
}
