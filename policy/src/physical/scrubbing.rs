//! Zeroes a guest's free memory, so that its host can take that back with no balloon (section 3.1
//! of HawkEye).

use std::time::Duration;

use hugepaged_types::{Block, Bytes, FrameReply, FrameRequest};

use super::Context;
use crate::{Command, Notice, Time};

const STEP_BLOCKS: u16 = 16;
/// A sweep reads all free memory, so it waits until this much has been freed.
const WORTH_A_SWEEP: Bytes = Bytes::mib(32);
/// It also waits at least this long, and this many times as long as the last one took.
const MIN_REST: Duration = Duration::from_secs(2);
const REST_FACTOR: u32 = 4;
/// Readings miss dropped cache, and memory that came and went between them.
const STEADY_REST: Duration = Duration::from_secs(600);

#[derive(Debug, Default)]
pub(super) struct Scrubber {
    /// The next block, and when the sweep began.
    sweep: Option<(Block, Time)>,
    /// The most memory in use since the last sweep began.
    peak: Bytes,
    earliest: Time,
    latest: Time,
}

impl Scrubber {
    pub fn step(&mut self, context: &mut Context<'_>) -> Option<FrameRequest> {
        let conditions = &*context.conditions;
        let is_wanted =
            conditions.settings.hypervisor.zero_free && conditions.host.can_zero_free_pages;
        if !(is_wanted && conditions.is_acting()) {
            return None;
        }
        let (now, used) = (conditions.now, conditions.headroom.used_on_host()?);
        self.peak = self.peak.max(used);
        let is_due = now >= self.latest || self.peak >= used + WORTH_A_SWEEP;
        if self.sweep.is_none() && is_due && now >= self.earliest {
            (self.sweep, self.peak) = (Some((Block(0), now)), used);
        }
        let (from, _) = self.sweep?;
        let is_paid = context.has_come(conditions.zeroing_rate.ready_at());
        is_paid.then_some(FrameRequest::ZeroFreePages { from, blocks: STEP_BLOCKS })
    }

    pub fn take(&mut self, reply: &FrameReply, context: &mut Context<'_>) {
        let now = context.conditions.now;
        let Some((_, began)) = self.sweep.take() else { return };
        if let FrameReply::FreePagesZeroed(step) = reply {
            context.conditions.zeroing_rate.spend(step.examined, now);
            context.commands.push(Command::Emit(Notice::FreePagesZeroed(step.cleared)));
            self.sweep = step.next.map(|next| (next, began));
        }
        self.earliest = now + MIN_REST.max(now.since(began) * REST_FACTOR);
        self.latest = now + STEADY_REST;
    }
}
