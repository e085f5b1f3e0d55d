//! The tasks that work on frames, and their priority. To the scheduler they are one host task.

use std::mem;

use hugepaged_types::{Census, FrameReply, FrameRequest};

use crate::interface::{Command, CompactionRequest};
use crate::numa::{GroupPool, LatencyProbe, NodePool};
use crate::physical::{
    Coalescer, Compactor, FrameCompletion, FrameContext, FrameTask, Plan, PudCollapser, Reserve,
    note_gigabytes,
};
use crate::prelude::*;
use crate::virt::FreePageZeroing;

#[derive(Debug, Default)]
pub(super) struct FrameTasks {
    plan: Plan,
    pub tasks: Tasks,
    /// The request in flight, the rank of its task unless it is the plan's, and when it was sent.
    in_flight: Option<(FrameRequest, Option<usize>, Time)>,
    reply: Option<FrameReply>,
    needs_review: bool,
    due: Option<Time>,
}

#[derive(Debug, Default)]
pub(super) struct Tasks {
    node_pool: NodePool,
    group_pool: GroupPool,
    latency_probe: LatencyProbe,
    compactor: Compactor,
    coalescer: Coalescer,
    pub reserve: Reserve,
    collapser: PudCollapser,
    zeroing: FreePageZeroing,
}

impl Tasks {
    fn by_priority(&mut self) -> [&mut dyn FrameTask; 8] {
        [
            &mut self.node_pool,
            &mut self.group_pool,
            &mut self.latency_probe,
            &mut self.compactor,
            &mut self.coalescer,
            &mut self.reserve,
            &mut self.collapser,
            &mut self.zeroing,
        ]
    }

    /// The next request, with the rank of its task. Giving a gigabyte back comes before them all.
    fn next_request(&mut self, cx: &mut FrameContext<'_>) -> Option<(FrameRequest, Option<usize>)> {
        if let Some(&gigabyte) = cx.plan.to_release.first() {
            return Some((FrameRequest::Release(gigabyte), None));
        }
        let mut tasks = self.by_priority().into_iter().enumerate();
        tasks.find_map(|(rank, task)| Some((task.poll(cx)?, Some(rank))))
    }

    fn route(
        &mut self,
        done: &FrameCompletion<'_>,
        rank: Option<usize>,
        cx: &mut FrameContext<'_>,
    ) {
        if let FrameReply::Evacuated(result) = *done.reply {
            cx.host.spend_rate(result.copied);
            cx.out.emit(Notice::Evacuated(result));
        }
        match (done.request, done.reply, rank) {
            (FrameRequest::Release(gigabyte), ..) => cx.plan.released(*gigabyte),
            (FrameRequest::Count, FrameReply::Counted(census), _) => {
                cx.plan.counted(census.clone(), done.took, cx.host.now)
            }
            (FrameRequest::Count, ..) => {
                self.compactor.stop("physical memory cannot be read", cx.plan);
                cx.plan.counted(Census::default(), Duration::ZERO, cx.host.now);
            }
            (.., Some(rank)) => self.by_priority()[rank].on_reply(done, cx),
            (.., None) => {}
        }
    }
}

impl FrameTasks {
    pub fn start_compaction(&mut self, request: CompactionRequest, now: Time) {
        self.tasks.compactor.start(request, &mut self.plan);
        self.due = Some(now);
    }

    pub fn stop_compaction(&mut self, why: &'static str, now: Time) {
        if self.tasks.compactor.stop(why, &mut self.plan) {
            self.due = Some(now);
        }
    }

    pub fn take_reply(&mut self, reply: FrameReply, now: Time) {
        self.reply = self.in_flight.is_some().then_some(reply);
        self.due = Some(now);
    }
}

impl HostTask for FrameTasks {
    fn due(&self) -> Option<Time> {
        if self.in_flight.is_some() && self.reply.is_none() { None } else { self.due }
    }

    fn poll(&mut self, cx: &mut HostContext<'_>) {
        let HostContext { processes, host, out } = cx;
        let now = host.now;
        let mut cx = FrameContext { processes, host, out, plan: &mut self.plan, wake: None };
        if let Some(reply) = &self.reply.take()
            && let Some((request, rank, since)) = &self.in_flight.take()
        {
            let done = Completion { request, reply, took: now.since(*since) };
            self.tasks.route(&done, *rank, &mut cx);
        }
        if mem::take(&mut self.needs_review) {
            self.tasks.reserve.review(&mut cx);
            self.tasks.coalescer.review(&mut cx);
        }
        if let Some((request, rank)) = self.tasks.next_request(&mut cx) {
            cx.out.commands.push(Command::SubmitFrames(request.clone()));
            self.in_flight = Some((request, rank, now));
        }
        self.due = cx.wake;
    }

    fn owns(&self, cause: Cause) -> bool {
        matches!(cause, Cause::Gigantic | Cause::Coalescing)
    }

    fn on_reply(&mut self, cause: Cause, reply: &Reply, cx: &mut ProcessContext<'_>) {
        if cause == Cause::Gigantic {
            self.tasks.collapser.on_process_reply(cx.process.id, reply, cx.host.now);
        } else {
            self.tasks.coalescer.on_process_reply(reply, cx);
        }
        self.due = Some(cx.host.now);
    }

    fn observe(&mut self, id: ProcessId, reply: &Reply, cx: &mut HostContext<'_>) {
        if let Reply::Scanned(scan) = reply
            && let Some(process) = cx.processes.get_mut(&id)
            && note_gigabytes(scan, process, cx.host)
        {
            self.due = Some(cx.host.now);
        }
    }

    fn on_change(&mut self, change: Change, host: &HostState) {
        if matches!(change, Change::FaultGrants | Change::PageTables | Change::Layout(_)) {
            self.needs_review |= change == Change::FaultGrants;
            self.tasks.by_priority().into_iter().for_each(|task| task.on_change(change));
            self.due = Some(host.now);
        }
    }
}
