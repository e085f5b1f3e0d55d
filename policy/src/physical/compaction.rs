//! `hugepagectl compact`: makes free gigabytes, and says what blocks the rest.

use std::collections::BTreeMap;

use hugepaged_types::{Bytes, FrameReply, FrameRequest, GigabyteId, Node};
use serde::{Deserialize, Serialize};

use super::Context;
use super::evacuation::Evacuation;
use super::plan::{Plan, Wish};
use crate::{Blocker, Command, Notice, Time};

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct CompactionRequest {
    /// `None` for as many as can be made. Those that are free already count.
    pub gigabytes: Option<u32>,
    pub node: Option<Node>,
    pub drop_cache: bool,
    pub dry_run: bool,
}

/// In a dry run, what would have happened.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct CompactionProgress {
    pub made: Vec<GigabyteId>,
    pub copied: Bytes,
    pub dropped: Bytes,
    /// The other gigabytes, once no more can be made.
    pub blocked: BTreeMap<GigabyteId, Blocker>,
    /// Set in the last notice. An error says why it stopped early.
    pub end: Option<Result<(), &'static str>>,
}

#[derive(Debug)]
enum Stage {
    Choosing,
    Emptying(Evacuation),
    /// Pressure may have taken back what was made first.
    Checking,
    Releasing(Result<(), &'static str>),
}

#[derive(Debug)]
pub(super) struct Compaction {
    order: CompactionRequest,
    stage: Stage,
    /// What it has made stays in the reserve until the end, so that nothing moves in.
    progress: CompactionProgress,
}

impl Compaction {
    pub fn new(order: CompactionRequest) -> Self {
        Self { order, stage: Stage::Choosing, progress: CompactionProgress::default() }
    }

    pub fn has_ended(&self) -> bool {
        self.progress.end.is_some()
    }

    pub fn finish(&mut self, end: Result<(), &'static str>, plan: &mut Plan) {
        match &self.stage {
            Stage::Releasing(_) => return,
            Stage::Emptying(evacuation) => _ = plan.to_release.insert(evacuation.source()),
            Stage::Choosing | Stage::Checking => {}
        }
        plan.to_release.extend(self.progress.made.iter().filter(|_| !self.order.dry_run));
        plan.forget_count();
        self.stage = Stage::Releasing(end);
    }

    fn wants_more(&self) -> bool {
        self.order.gigabytes.is_none_or(|wanted| self.progress.made.len() < wanted as usize)
    }

    fn note_blockers(&mut self, plan: &Plan, wish: Wish, now: Time) {
        if self.wants_more() {
            let others =
                plan.blockers(wish, now).filter(|(id, _)| !self.progress.made.contains(id));
            self.progress.blocked = others.collect();
        }
    }

    pub fn step(&mut self, context: &mut Context<'_>) -> Option<FrameRequest> {
        let request = self.advance(context);
        context.commands.push(Command::Emit(Notice::Compaction(self.progress.clone())));
        request
    }

    fn advance(&mut self, context: &mut Context<'_>) -> Option<FrameRequest> {
        let now = context.conditions.now;
        let wish = Wish {
            node: self.order.node,
            selection: context.conditions.settings.gigantic.selection,
            drop_cache: self.order.drop_cache,
            makes_room: false,
        };
        match &self.stage {
            Stage::Emptying(evacuation) => return evacuation.request(context),
            Stage::Releasing(end) => {
                self.progress.end = Some(*end);
                return None;
            }
            _ if context.plan.needs_count(now) => return Some(FrameRequest::Count),
            Stage::Choosing if self.order.dry_run => self.rehearse(wish, context),
            Stage::Choosing => {
                match self.wants_more().then(|| Evacuation::begin(wish, context)).flatten() {
                    Some(evacuation) => self.stage = Stage::Emptying(evacuation),
                    None => {
                        context.plan.forget_count();
                        self.stage = Stage::Checking;
                    }
                }
            }
            Stage::Checking => {
                let lost = self.progress.made.extract_if(.., |id| !context.plan.is_held(*id));
                let lost: Vec<_> = lost.collect();
                context.plan.to_release.extend(&lost);
                self.progress.made.iter().for_each(|&id| context.plan.keep_free(id, now));
                self.note_blockers(context.plan, wish, now);
                let taken = Blocker::Failed(hugepaged_types::Refusal::NotHeld);
                self.progress.blocked.extend(lost.into_iter().map(|id| (id, taken)));
                self.finish(Ok(()), context.plan);
            }
        }
        context.wake_at(now);
        None
    }

    fn rehearse(&mut self, wish: Wish, context: &mut Context<'_>) {
        let (mut plan, now) = (context.plan.clone(), context.conditions.now);
        while self.wants_more()
            && let Some(choice) = plan.claim(wish, now)
        {
            self.progress.made.push(choice.source);
            self.progress.copied += choice.to_copy;
            self.progress.dropped += choice.to_drop;
        }
        self.note_blockers(&plan, wish, now);
        self.finish(Ok(()), context.plan);
    }

    pub fn take(&mut self, reply: &FrameReply, context: &mut Context<'_>) {
        if let FrameReply::Evacuated(result) = reply {
            self.progress.copied += result.copied;
            self.progress.dropped += result.dropped;
        }
        let Stage::Emptying(evacuation) = &mut self.stage else { return };
        let has_failed = evacuation.take(reply, context).is_err();
        if has_failed || evacuation.is_done() {
            self.progress.made.extend((!has_failed).then_some(evacuation.source()));
            self.stage = Stage::Choosing;
        }
    }
}
