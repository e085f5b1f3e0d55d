//! A task whose requests concern frames rather than a process. One such request is in flight at a time.

use hugepaged_types::{FrameReply, FrameRequest};

use super::plan::Plan;
use crate::prelude::*;

pub(super) const RETRY: Duration = Duration::from_millis(250);

pub(crate) type FrameCompletion<'a> = Completion<'a, FrameRequest, FrameReply>;

pub(crate) struct FrameContext<'a> {
    pub processes: &'a mut Processes,
    pub host: &'a mut HostState,
    pub out: &'a mut Outbox,
    pub plan: &'a mut Plan,
    /// When the tasks are to be polled again.
    pub wake: Option<Time>,
}

impl FrameContext<'_> {
    pub fn wake_at(&mut self, time: Time) {
        self.wake = Some(self.wake.map_or(time, |wake| wake.min(time)));
    }

    /// If the time has not come, the tasks are polled again when it does.
    pub fn has_come(&mut self, time: Time) -> bool {
        let has_come = time <= self.host.now;
        if !has_come {
            self.wake_at(time);
        }
        has_come
    }

    /// Waits for the same moment as promotion rounds do, so that neither starves the other.
    pub fn may_copy(&mut self) -> bool {
        self.has_come(self.host.rate.ready_at())
    }
}

/// `engine/frames.rs` lists these by priority.
pub(crate) trait FrameTask {
    /// Called when no request is in flight, and no task before this one has sent one.
    fn poll(&mut self, cx: &mut FrameContext<'_>) -> Option<FrameRequest>;

    /// Takes the reply to the task's own request.
    fn on_reply(&mut self, _done: &FrameCompletion<'_>, _cx: &mut FrameContext<'_>) {}

    fn on_change(&mut self, _change: Change) {}
}
