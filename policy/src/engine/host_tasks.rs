//! The tasks that work across processes, and their priority.

use super::frames::FrameTasks;
use crate::task::{HostContext, HostTask};
use crate::thp::{BloatRecovery, OperatorJobs, Prefaulter, Promoter};
use crate::virt::GuestTables;

#[derive(Debug, Default)]
pub(super) struct HostTasks {
    prefaulter: Prefaulter,
    guest_tables: GuestTables,
    bloat: BloatRecovery,
    pub jobs: OperatorJobs,
    promoter: Promoter,
    pub frames: FrameTasks,
    promoter_goes_first: bool,
}

impl HostTasks {
    pub fn by_priority(&mut self) -> [&mut dyn HostTask; 6] {
        let Self { prefaulter, guest_tables, bloat, jobs, promoter, frames, .. } = self;
        [prefaulter, guest_tables, bloat, jobs, promoter, frames]
    }

    pub fn poll_due(&mut self, cx: &mut HostContext<'_>) {
        let now = cx.host.now;
        let is_due = |task: &dyn HostTask| task.due().is_some_and(|time| time <= now);
        // The last two copy at one shared rate, so they take turns at going first.
        self.promoter_goes_first ^= is_due(&self.promoter) && is_due(&self.frames);
        let promoter_goes_first = self.promoter_goes_first;
        let mut tasks = self.by_priority();
        if !promoter_goes_first {
            let last = tasks.len() - 1;
            tasks.swap(last - 1, last);
        }
        for task in tasks {
            if is_due(task) {
                task.poll(cx);
            }
        }
    }
}
