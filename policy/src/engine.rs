//! The event loop's pure half: routes events, and runs whatever has come due.

use std::collections::BTreeSet;
use std::mem;

use hugepaged_types::{ProcessId, ThpOverride};

use crate::guards::Conditions;
use crate::job::Job;
use crate::ledger::Ledger;
use crate::physical::Physical;
use crate::process::{Process, Processes};
use crate::promotion::Promoter;
use crate::{
    Cause, Command, Event, GroupSource, Mode, Notice, Pause, Settings, Time, governance, recovery,
};

/// Processes attended to in one step. The rest are due at once in the next.
const TIMER_LIMIT: usize = 1024;

#[derive(Debug, Default)]
pub struct Engine {
    pub(crate) conditions: Conditions,
    pub(crate) processes: Processes,
    pub(crate) promoter: Promoter,
    pub(crate) physical: Physical,
    /// Which of the two had the first go at the rate last time.
    promoter_was_first: bool,
    pub(crate) recovery_due: Option<Time>,
    pub(crate) job: Option<Job>,
    pub(crate) timers: BTreeSet<(Time, ProcessId)>,
    pub(crate) commands: Vec<Command>,
}

impl Engine {
    pub fn new(settings: Settings) -> Self {
        let mut engine = Self::default();
        engine.conditions.configure(settings);
        engine
    }

    pub fn step(&mut self, now: Time, event: Event) -> Vec<Command> {
        self.conditions.now = self.conditions.now.max(now);
        self.handle(event);
        self.run_timers();
        mem::take(&mut self.commands)
    }

    /// When to send [`Event::Tick`], unless another event comes first.
    pub fn next_wake(&self) -> Option<Time> {
        let pause_ends = match self.conditions.pause {
            Pause::Until(time) => Some(time),
            Pause::No | Pause::UntilResumed => None,
        };
        let first_timer = self.timers.first().map(|&(time, _)| time);
        let job = self.job.as_ref().map(|job| job.due);
        [first_timer, self.promoter.due(), self.physical.due(), self.recovery_due, job, pause_ends]
            .into_iter()
            .flatten()
            .min()
    }

    fn handle(&mut self, event: Event) {
        let now = self.conditions.now;
        match event {
            Event::Tick => {}
            Event::Configured { settings, processes } => {
                if settings.coalesce.enabled && !self.conditions.settings.coalesce.enabled {
                    self.processes.values_mut().for_each(|p| p.locator.wanted_at = Some(now));
                }
                self.conditions.configure(settings);
                for (id, settings) in processes {
                    if let Some(process) = self.processes.get_mut(&id) {
                        process.settings = settings;
                    }
                }
                self.conditions.headroom.judge(&self.conditions.settings.bloat, &mut self.commands);
                self.reconsider_all();
            }
            Event::Paused(pause) => {
                self.conditions.pause = pause;
                if pause != Pause::No {
                    self.stop_job("the daemon is paused");
                }
                self.reconsider_all();
            }
            Event::Host(host) => {
                if mem::replace(&mut self.conditions.host, host) != host {
                    self.reconsider_all();
                }
            }
            Event::Memory(readings) => {
                self.conditions.headroom.update(
                    &readings,
                    &self.conditions.settings.bloat,
                    &mut self.commands,
                );
                self.recovery_due.get_or_insert(now);
                self.govern();
                self.review_replicas();
            }
            Event::Process { id, settings, cgroups } => {
                let process =
                    self.processes.entry(id).or_insert_with(|| Box::new(Process::new(id, now)));
                process.settings = settings;
                process.cgroups = cgroups;
                self.reconsider(id);
            }
            Event::Resized(id) => self.hasten(id),
            Event::Gone(id) => self.forget(id),
            Event::Replied(id, reply) => self.take_reply(id, reply),
            Event::FramesReplied(reply) => self.physical.take_frames_reply(reply, now),
            Event::StartCompaction(mut order) => {
                order.dry_run |= self.conditions.settings.dry_run;
                self.physical.start_compaction(order, now);
            }
            Event::StartJob(order) => {
                _ = self.job.get_or_insert_with(|| Job::new(order, &self.processes, now))
            }
            Event::CancelJob => self.stop_job("it was cancelled"),
            Event::GuestTables(id, blocks) => self.take_guest_tables(id, &blocks),
            Event::GuestHomes(id, homes) => self.take_guest_homes(id, &homes),
            Event::VcpuNodes(nodes) => {
                if self.conditions.group_source() == GroupSource::AskHost {
                    self.conditions.groups.follow_host(&nodes);
                    self.physical.check_table_pool(now);
                    self.review_replicas();
                }
            }
            Event::EstimateBenefit(ids) => {
                for id in ids {
                    self.processes.entry(id).and_modify(|process| process.appraisal.start(now));
                    self.attend(id);
                }
            }
        }
    }

    fn run_timers(&mut self) {
        let now = self.conditions.now;
        let is_due = |time: Option<Time>| time.is_some_and(|time| time <= now);
        if matches!(self.conditions.pause, Pause::Until(end) if end <= now) {
            self.commands.push(Command::Emit(Notice::Resumed));
            self.handle(Event::Paused(Pause::No));
        }
        let mut ordered = Vec::new();
        if is_due(self.recovery_due) {
            let (searched, due) = recovery::round(&self.conditions, &mut self.processes);
            self.recovery_due = due;
            ordered.extend(searched);
        }
        if is_due(self.job.as_ref().map(|job| job.due)) {
            ordered.extend(self.step_job());
        }
        let Self { conditions, processes, commands, promoter, physical, .. } = self;
        let (promotes, arranges) = (is_due(promoter.due()), is_due(physical.due()));
        self.promoter_was_first ^= promotes && arranges;
        if promotes && self.promoter_was_first {
            ordered.extend(promoter.round(conditions, processes, commands));
        }
        if arranges {
            ordered.extend(physical.round(conditions, processes, commands));
        }
        if promotes && !self.promoter_was_first {
            ordered.extend(promoter.round(conditions, processes, commands));
        }
        ordered.into_iter().for_each(|id| self.attend(id));
        for _ in 0..TIMER_LIMIT {
            match self.timers.first() {
                Some(&(due, id)) if due <= now => self.attend(id),
                _ => break,
            }
        }
    }

    /// Returns the process that may have got an order.
    fn step_job(&mut self) -> Option<ProcessId> {
        let job = self.job.as_mut()?;
        let current = job.current();
        if job.progress.end.is_none() {
            job.step(&mut self.conditions, &mut self.processes);
        }
        if job.progress.end.is_none() {
            self.commands.push(Command::Emit(Notice::Job(job.progress.clone())));
            return current;
        }
        // The last word must count what a cancelled batch had done by then.
        let now = self.conditions.now;
        let process = current.and_then(|id| self.processes.get(&id));
        if process.is_some_and(|process| {
            process.has_errand(|cause| cause == Cause::Operator) && !process.is_stuck(now)
        }) {
            job.due = now + std::time::Duration::from_millis(100);
        } else {
            self.commands.push(Command::Emit(Notice::Job(self.job.take()?.progress)));
            self.cancel(current?, |cause| cause == Some(Cause::Operator));
        }
        None
    }

    fn stop_job(&mut self, why: &'static str) {
        self.physical.stop_compaction(why, self.conditions.now);
        let Some(job) = &mut self.job else { return };
        job.stop(why);
        job.due = self.conditions.now;
        if let Some(id) = job.current() {
            self.cancel(id, |cause| cause == Some(Cause::Operator));
        }
    }

    fn reconsider_all(&mut self) {
        let ids: Vec<ProcessId> = self.processes.keys().copied().collect();
        ids.into_iter().for_each(|id| self.reconsider(id));
        self.promoter.hasten(self.conditions.now);
        self.recovery_due = Some(self.conditions.now);
        self.govern();
    }

    fn govern(&mut self) {
        if !self.conditions.host.can_override_thp {
            return;
        }
        let ledger = Ledger::tally(&self.processes, &self.conditions);
        let mut changed = Vec::new();
        for (&id, process) in &mut self.processes {
            process.governance = governance::wanted(process, &ledger, &self.conditions);
            changed.extend((process.governance != process.governed).then_some(id));
        }
        changed.into_iter().for_each(|id| self.attend(id));
        self.physical.review(self.conditions.now);
    }

    /// Cancels what the policies ordered under conditions that have changed since.
    fn reconsider(&mut self, id: ProcessId) {
        let Some(process) = self.processes.get(&id) else { return };
        if process.settings.mode == Mode::Ignore {
            self.cancel(id, |_| true);
            self.processes
                .entry(id)
                .and_modify(|process| process.governance = ThpOverride::default());
            self.attend(id);
            return self.forget_if_ignored(id);
        }
        let stops_sampling = self.conditions.inaction(process).is_some();
        self.cancel(id, |cause| cause.map_or(stops_sampling, |cause| cause != Cause::Operator));
        if let Some(keeper) =
            self.processes.get_mut(&id).and_then(|process| process.tables.as_mut())
        {
            keeper.look_again();
        }
        self.hasten(id);
        if self.processes[&id].meter.is_counting {
            self.attend(id);
        }
    }
}
