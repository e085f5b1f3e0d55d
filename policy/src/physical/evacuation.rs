//! Empties one physical gigabyte into our reserve, a few blocks a request.

use hugepaged_types::{
    Bytes, EvacuationStep, FrameReply, FrameRequest, GigabyteId, REGIONS_PER_GIGABYTE, Refusal,
};

use super::plan::{Choice, Constraints};
use super::task::{FrameContext, RETRY};
use crate::time::Time;

const STEP_BLOCKS: u16 = 16;
/// Attempts at blocks that cannot be emptied, since pages are often busy for a moment.
const ATTEMPTS: u8 = 4;

#[derive(Debug)]
pub(super) struct Evacuation {
    choice: Choice,
    drop_cache: bool,
    /// Whether to drop cache after all, if memory is too full to go on without.
    pub may_reclaim: bool,
    /// The free blocks have been taken, before anybody allocates there.
    has_begun: bool,
    /// All blocks below this one are ours.
    pub secured: u16,
    failures: u8,
    not_before: Time,
}

impl Evacuation {
    /// The plan must have a fresh count.
    pub fn begin(constraints: Constraints, cx: &mut FrameContext<'_>) -> Option<Self> {
        let now = cx.host.now;
        Some(Self {
            choice: cx.plan.claim(constraints, now)?,
            drop_cache: constraints.drop_cache,
            may_reclaim: false,
            has_begun: false,
            secured: 0,
            failures: 0,
            not_before: now,
        })
    }

    pub fn source(&self) -> GigabyteId {
        self.choice.source
    }

    pub fn is_tight(&self) -> bool {
        self.choice.is_tight
    }

    pub fn is_done(&self) -> bool {
        self.secured == REGIONS_PER_GIGABYTE
    }

    fn step_end(&self) -> u16 {
        if self.has_begun { self.secured + STEP_BLOCKS } else { REGIONS_PER_GIGABYTE }
    }

    pub fn request(&self, cx: &mut FrameContext<'_>) -> Option<FrameRequest> {
        if !(cx.has_come(self.not_before) && cx.may_copy()) {
            return None;
        }
        let targets = self.choice.targets.iter().filter(|&&id| !cx.plan.is_claimed(id));
        Some(FrameRequest::Evacuate(EvacuationStep {
            source: self.choice.source,
            blocks: self.secured..self.step_end(),
            targets: targets.copied().collect(),
            max_copied: Bytes::regions(if self.has_begun { STEP_BLOCKS } else { 0 }),
            drop_cache: self.drop_cache,
            trade: cx.host.trades(),
        }))
    }

    /// After an error the gigabyte has been given up.
    pub fn on_reply(
        &mut self,
        reply: &FrameReply,
        cx: &mut FrameContext<'_>,
    ) -> Result<(), Refusal> {
        let now = cx.host.now;
        let obstacle = match reply {
            FrameReply::Evacuated(result) if self.secured + result.held == self.step_end() => {
                self.secured = self.step_end();
                self.failures = 0;
                None
            }
            // The free blocks that it could not take come up again in their turn.
            FrameReply::Evacuated(_) if !self.has_begun => None,
            FrameReply::Evacuated(result) => result.obstacle.or(Some(Refusal::Pinned)),
            _ => Some(Refusal::Unexplained),
        };
        let Some(refusal) = obstacle else {
            self.has_begun = true;
            if self.is_done() {
                cx.plan.succeed(self.source());
            }
            return Ok(());
        };
        if refusal == Refusal::NoHugePageFree {
            // The kernel keeps back its watermarks, which no count shows.
            self.choice.is_tight = true;
            self.drop_cache |= self.may_reclaim && self.failures > 0;
        }
        self.failures += 1;
        self.not_before = now + RETRY;
        if self.failures < ATTEMPTS && refusal != Refusal::Unexplained {
            return Ok(());
        }
        cx.plan.fail(self.source(), refusal, now);
        Err(refusal)
    }
}
