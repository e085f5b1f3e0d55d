//! `hugepagectl compact`: makes free gigabytes, and says what blocks the rest.

use hugepaged_types::{FrameReply, FrameRequest, Refusal};

use super::evacuation::Evacuation;
use super::plan::{Constraints, Plan};
use super::task::{FrameCompletion, FrameContext, FrameTask};
use crate::interface::{Blocker, CompactionProgress, CompactionRequest, Notice};
use crate::time::Time;

/// There is one compaction at a time.
#[derive(Debug, Default)]
pub(crate) struct Compactor(Option<Compaction>);

impl Compactor {
    pub fn start(&mut self, request: CompactionRequest, plan: &mut Plan) {
        self.0.get_or_insert_with(|| Compaction::new(request));
        plan.forget_count();
    }

    /// Returns whether there was a compaction to stop.
    pub fn stop(&mut self, why: &'static str, plan: &mut Plan) -> bool {
        self.0.as_mut().map(|compaction| compaction.finish(Err(why), plan)).is_some()
    }
}

impl FrameTask for Compactor {
    fn poll(&mut self, cx: &mut FrameContext<'_>) -> Option<FrameRequest> {
        let compaction = self.0.as_mut()?;
        let request = compaction.advance(cx);
        cx.out.emit(Notice::Compaction(compaction.progress.clone()));
        self.0.take_if(|compaction| compaction.progress.end.is_some());
        request
    }

    fn on_reply(&mut self, done: &FrameCompletion<'_>, cx: &mut FrameContext<'_>) {
        if let Some(compaction) = &mut self.0 {
            compaction.on_reply(done.reply, cx);
        }
    }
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
struct Compaction {
    request: CompactionRequest,
    stage: Stage,
    /// The gigabytes that are made stay in the reserve until the end, so that nothing moves in.
    progress: CompactionProgress,
}

impl Compaction {
    fn new(request: CompactionRequest) -> Self {
        Self { request, stage: Stage::Choosing, progress: CompactionProgress::default() }
    }

    fn finish(&mut self, end: Result<(), &'static str>, plan: &mut Plan) {
        match &self.stage {
            Stage::Releasing(_) => return,
            Stage::Emptying(evacuation) => _ = plan.to_release.insert(evacuation.source()),
            Stage::Choosing | Stage::Checking => {}
        }
        plan.to_release.extend(self.progress.made.iter().filter(|_| !self.request.dry_run));
        plan.forget_count();
        self.stage = Stage::Releasing(end);
    }

    fn wants_more(&self) -> bool {
        self.request.gigabytes.is_none_or(|wanted| self.progress.made.len() < wanted as usize)
    }

    fn note_blockers(&mut self, plan: &Plan, constraints: Constraints, now: Time) {
        if self.wants_more() {
            let others =
                plan.blockers(constraints, now).filter(|(id, _)| !self.progress.made.contains(id));
            self.progress.blocked = others.collect();
        }
    }

    fn advance(&mut self, cx: &mut FrameContext<'_>) -> Option<FrameRequest> {
        let now = cx.host.now;
        let CompactionRequest { node, drop_cache, .. } = self.request;
        let constraints = Constraints { drop_cache, ..Constraints::on(node, cx.host) };
        match &self.stage {
            Stage::Emptying(evacuation) => return evacuation.request(cx),
            Stage::Releasing(end) => {
                self.progress.end = Some(*end);
                return None;
            }
            _ if cx.plan.needs_count(now) => return Some(FrameRequest::Count),
            Stage::Choosing if self.request.dry_run => self.rehearse(constraints, cx),
            Stage::Choosing => {
                match self.wants_more().then(|| Evacuation::begin(constraints, cx)).flatten() {
                    Some(evacuation) => self.stage = Stage::Emptying(evacuation),
                    None => {
                        cx.plan.forget_count();
                        self.stage = Stage::Checking;
                    }
                }
            }
            Stage::Checking => {
                let lost = self.progress.made.extract_if(.., |id| !cx.plan.is_held(*id));
                let lost: Vec<_> = lost.collect();
                cx.plan.to_release.extend(&lost);
                self.progress.made.iter().for_each(|&id| cx.plan.keep_free(id, now));
                self.note_blockers(cx.plan, constraints, now);
                let taken = Blocker::Failed(Refusal::NotHeld);
                self.progress.blocked.extend(lost.into_iter().map(|id| (id, taken)));
                self.finish(Ok(()), cx.plan);
            }
        }
        cx.wake_at(now);
        None
    }

    fn rehearse(&mut self, constraints: Constraints, cx: &mut FrameContext<'_>) {
        let (mut plan, now) = (cx.plan.clone(), cx.host.now);
        while self.wants_more()
            && let Some(choice) = plan.claim(constraints, now)
        {
            self.progress.made.push(choice.source);
            self.progress.copied += choice.to_copy;
            self.progress.dropped += choice.to_drop;
        }
        self.note_blockers(&plan, constraints, now);
        self.finish(Ok(()), cx.plan);
    }

    fn on_reply(&mut self, reply: &FrameReply, cx: &mut FrameContext<'_>) {
        if let FrameReply::Evacuated(result) = reply {
            self.progress.copied += result.copied;
            self.progress.dropped += result.dropped;
        }
        let Stage::Emptying(evacuation) = &mut self.stage else { return };
        let has_failed = evacuation.on_reply(reply, cx).is_err();
        if has_failed || evacuation.is_done() {
            self.progress.made.extend((!has_failed).then_some(evacuation.source()));
            self.stage = Stage::Choosing;
        }
    }
}
