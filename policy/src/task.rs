//! An activity is a task. It owns its private state, and shares the rest through the model.

use std::time::Duration;

use hugepaged_types::{ProcessId, Reply, Request};

use crate::interface::{Cause, Command, Notice};
use crate::model::{HostState, ProcessState, Processes};
use crate::time::Time;

/// A change that other tasks may have to react to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Change {
    /// The config, the pause or what the kernel allows.
    Settings,
    MemoryReadings,
    /// The page sizes that faults are granted.
    FaultGrants,
    /// A process's MMU overhead has been measured for the first time.
    FirstOverhead,
    /// A promotion from outside the rounds has ended.
    BudgetUse,
    /// Page tables or replicas may have come or gone.
    PageTables,
    /// A scan of this process may find regions in another state.
    Regions(ProcessId),
    /// This process's RSS has changed.
    Resized(ProcessId),
    /// This process's layout has something for the coalescer.
    Layout(ProcessId),
    Exited(ProcessId),
}

/// What tasks have to say. The scheduler passes it on.
#[derive(Debug, Default)]
pub(crate) struct Outbox {
    pub commands: Vec<Command>,
    pub changes: Vec<Change>,
    pub to_dispatch: Vec<ProcessId>,
}

impl Outbox {
    pub fn emit(&mut self, notice: Notice) {
        self.commands.push(Command::Emit(notice));
    }

    pub fn announce(&mut self, change: Change) {
        self.changes.push(change);
    }

    /// The process has a new request in its queue, or its tasks are due at other times.
    pub fn dispatch(&mut self, id: ProcessId) {
        self.to_dispatch.push(id);
    }
}

pub(crate) struct ProcessContext<'a> {
    pub process: &'a mut ProcessState,
    pub host: &'a mut HostState,
    pub out: &'a mut Outbox,
}

/// A reply, with the request that it answers.
#[derive(Debug)]
pub(crate) struct Completion<'a, Asked = Request, Answer = Reply> {
    pub request: &'a Asked,
    pub reply: &'a Answer,
    pub took: Duration,
}

/// One activity on one process. `engine/process_tasks.rs` lists them by priority.
pub(crate) trait ProcessTask {
    /// When the task next wants to send a request. [`Time::ALWAYS`] means at once. This must heed
    /// the pause, as [`HostState::may_inspect`] does.
    fn due(&self, process: &ProcessState, host: &HostState) -> Option<Time>;

    /// Called when the task is due, no request is in flight, and no task before it has sent one.
    /// A task that sends nothing must not stay due.
    fn poll(&mut self, cx: &mut ProcessContext<'_>) -> Option<Request>;

    /// Takes the reply to the task's own request.
    fn on_reply(&mut self, _done: &Completion<'_>, _cx: &mut ProcessContext<'_>) {}

    /// Sees each reply about the process's pages, after the task that asked.
    fn observe(&mut self, _reply: &Reply, _cx: &mut ProcessContext<'_>) {}

    /// The process or its settings have changed, so a long wait should end early.
    fn wake(&mut self, _process: &ProcessState, _host: &HostState) {}

    /// Whether the task has something to undo in the kernel. Only such tasks run for an ignored
    /// process, which is forgotten once there are none.
    fn holds_kernel_state(&self, _process: &ProcessState) -> bool {
        false
    }

    /// Whether a failure of its request means that the process's pages are out of reach.
    fn needs_page_access(&self) -> bool {
        true
    }
}

pub(crate) struct HostContext<'a> {
    pub processes: &'a mut Processes,
    pub host: &'a mut HostState,
    pub out: &'a mut Outbox,
}

impl HostContext<'_> {
    pub fn enter(&mut self, id: ProcessId) -> Option<ProcessContext<'_>> {
        let process = self.processes.get_mut(&id)?;
        Some(ProcessContext { process, host: self.host, out: self.out })
    }
}

/// One activity across processes. It acts by queueing requests under its own causes.
/// `engine/host_tasks.rs` lists them by priority.
pub(crate) trait HostTask {
    fn due(&self) -> Option<Time>;

    fn poll(&mut self, cx: &mut HostContext<'_>);

    /// Whether requests with this cause are the task's.
    fn owns(&self, cause: Cause) -> bool;

    /// Takes the reply to one of the task's requests. The region records have been updated.
    fn on_reply(&mut self, cause: Cause, reply: &Reply, cx: &mut ProcessContext<'_>);

    /// Sees each reply about a process's pages, after the task that asked.
    fn observe(&mut self, _id: ProcessId, _reply: &Reply, _cx: &mut HostContext<'_>) {}

    fn on_change(&mut self, _change: Change, _host: &HostState) {}
}
