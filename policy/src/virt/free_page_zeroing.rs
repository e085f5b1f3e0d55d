//! Zeroes a guest's free memory, so that its host can take that back with no balloon (section 3.1
//! of HawkEye).

use hugepaged_types::{Block, FrameReply, FrameRequest};

use crate::physical::{FrameCompletion, FrameContext, FrameTask};
use crate::prelude::*;

const STEP_BLOCKS: u16 = 16;
/// A sweep reads all free memory, so it waits until this much has been freed.
const WORTH_A_SWEEP: Bytes = Bytes::mib(32);
/// Sweeps are also at least this far apart, and run at most a fifth of the time.
const MIN_INTERVAL: Duration = Duration::from_secs(2);
const DUTY: DutyCycle = DutyCycle(4);
/// Readings miss dropped cache, and memory that came and went between them.
const STEADY_INTERVAL: Duration = Duration::from_secs(600);

#[derive(Debug, Default)]
pub(crate) struct FreePageZeroing {
    /// The next block, and when the sweep began.
    sweep: Option<(Block, Time)>,
    /// The most memory in use since the last sweep began.
    peak: Bytes,
    earliest: Time,
    latest: Time,
}

impl FrameTask for FreePageZeroing {
    fn poll(&mut self, cx: &mut FrameContext<'_>) -> Option<FrameRequest> {
        let host = &*cx.host;
        let is_wanted = host.settings.hypervisor.zero_free && host.kernel.can_zero_free_pages;
        if !(is_wanted && host.is_acting()) {
            return None;
        }
        let (now, used) = (host.now, host.headroom.used_on_host()?);
        self.peak = self.peak.max(used);
        let is_due = now >= self.latest || self.peak >= used + WORTH_A_SWEEP;
        if self.sweep.is_none() && is_due && now >= self.earliest {
            self.sweep = Some((Block(0), now));
            self.peak = used;
        }
        let (from, _) = self.sweep?;
        let is_paid = cx.has_come(host.zeroing_rate.ready_at());
        is_paid.then_some(FrameRequest::ZeroFreePages { from, blocks: STEP_BLOCKS })
    }

    fn on_reply(&mut self, done: &FrameCompletion<'_>, cx: &mut FrameContext<'_>) {
        let now = cx.host.now;
        let Some((_, began)) = self.sweep.take() else { return };
        if let FrameReply::FreePagesZeroed(step) = done.reply {
            cx.host.zeroing_rate.spend(step.examined, now);
            cx.out.emit(Notice::FreePagesZeroed(step.cleared));
            self.sweep = step.next.map(|next| (next, began));
        }
        self.earliest = now + MIN_INTERVAL.max(DUTY.idle_after(now.since(began)));
        self.latest = now + STEADY_INTERVAL;
    }
}
