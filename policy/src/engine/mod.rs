//! The event loop's pure half: turns events into changes of the model, and runs the tasks that are due.

mod frames;
mod host_tasks;
mod process_tasks;
mod report;
mod scheduler;

use std::mem;

use hugepaged_types::ThpOverride;

use self::scheduler::Scheduler;
use crate::admission::cancel;
use crate::interface::{Command, Event, GroupSource, GuestRefusal, Pause, Settings};
use crate::model::VcpuGroup;
use crate::numa::processes_with_replicators;
use crate::prelude::*;
use crate::thp::update_overrides;
use crate::virt::GuestTables;

pub use report::{GuestReport, ProcessReport, RangeReport, RegionReport, Report};

#[derive(Debug, Default)]
pub struct Engine {
    scheduler: Scheduler,
    next_wake: Option<Time>,
}

impl Engine {
    pub fn new(settings: Settings) -> Self {
        let mut engine = Self::default();
        engine.scheduler.host.configure(settings);
        engine
    }

    pub fn step(&mut self, now: Time, event: Event) -> Vec<Command> {
        let scheduler = &mut self.scheduler;
        scheduler.host.now = scheduler.host.now.max(now);
        handle(event, scheduler);
        if matches!(scheduler.host.pause, Pause::Until(end) if end <= scheduler.host.now) {
            scheduler.out.emit(Notice::Resumed);
            handle(Event::Paused(Pause::No), scheduler);
        }
        scheduler.run_due();
        let pause_ends =
            if let Pause::Until(end) = scheduler.host.pause { Some(end) } else { None };
        self.next_wake = scheduler.next_wake().into_iter().chain(pause_ends).min();
        mem::take(&mut scheduler.out.commands)
    }

    /// When to send [`Event::Tick`], unless another event comes first.
    pub fn next_wake(&self) -> Option<Time> {
        self.next_wake
    }

    pub fn report(&self) -> Report<'_> {
        Report::of(&self.scheduler)
    }

    /// Whether the last request for the process's pages failed as a whole.
    pub fn is_unreachable(&self, id: ProcessId) -> bool {
        self.scheduler.processes.get(&id).is_some_and(|process| process.unreachable)
    }

    pub fn is_idle(&self, id: ProcessId) -> bool {
        self.scheduler.processes.get(&id).is_some_and(|process| process.is_idle)
    }

    pub fn is_guest(&self, id: ProcessId) -> bool {
        self.scheduler.processes.get(&id).is_some_and(|process| process.guest.is_some())
    }

    /// `Off` also where the config's choice has no effect.
    pub fn group_source(&self) -> GroupSource {
        self.scheduler.host.group_source()
    }

    /// By number. Empty unless this is a guest that has grouped its vCPUs.
    pub fn vcpu_groups(&self) -> &[VcpuGroup] {
        self.scheduler.host.groups.all()
    }
}

fn handle(event: Event, scheduler: &mut Scheduler) {
    let Scheduler { host, processes, host_tasks, out, .. } = scheduler;
    let now = host.now;
    match event {
        Event::Tick => {}
        Event::Configured { settings, processes: each } => {
            if settings.coalesce.enabled && !host.settings.coalesce.enabled {
                processes.values_mut().for_each(|process| process.layout.wanted_at = Some(now));
            }
            host.configure(settings);
            for (id, settings) in each {
                if let Some(process) = processes.get_mut(&id) {
                    process.settings = settings;
                }
            }
            host.headroom.update_recoveries(&host.settings.bloat, &mut out.commands);
            reconsider_all(scheduler);
        }
        Event::Paused(pause) => {
            host.pause = pause;
            if pause != Pause::No {
                stop_jobs("the daemon is paused", scheduler);
            }
            reconsider_all(scheduler);
        }
        Event::Host(kernel) => {
            if mem::replace(&mut host.kernel, kernel) != kernel {
                reconsider_all(scheduler);
            }
        }
        Event::Memory(readings) => {
            host.headroom.update(&readings, &host.settings.bloat, &mut out.commands);
            for process in processes.values().filter(|it| it.requests.has(|_| true)) {
                host.headroom.carry_over(&process.cgroups, process.requests.memory_to_add());
            }
            scheduler.announce(Change::MemoryReadings);
            scheduler.run_on_host(|_, cx| update_overrides(cx));
            reschedule_replicators(scheduler);
        }
        Event::Process { id, settings, cgroups } => {
            let process = scheduler.add(id);
            process.settings = settings;
            process.cgroups = cgroups;
            reconsider(id, scheduler);
        }
        Event::Resized(id) => {
            scheduler.announce(Change::Resized(id));
            scheduler.announce(Change::Regions(id));
        }
        Event::Idle(id, is_idle) => scheduler.set_idle(id, is_idle),
        Event::CpuUsed(used) => {
            host.cpu.spend(used, now);
            scheduler.follow_crowd();
        }
        Event::Gone(id) => scheduler.remove(id),
        Event::Replied(id, reply) => scheduler.take_reply(id, &reply),
        Event::FramesReplied(reply) => host_tasks.frames.take_reply(reply, now),
        Event::StartCompaction(mut request) => {
            request.dry_run |= host.settings.dry_run;
            host_tasks.frames.start_compaction(request, now);
        }
        Event::StartJob(request) => host_tasks.jobs.start(request, processes, now),
        Event::StartTrialJob(job) => host_tasks.jobs.start_for_trial(job, processes, now),
        Event::CancelJob => stop_jobs("it was cancelled", scheduler),
        Event::GuestTables(id, blocks) => {
            scheduler.run_on_host(|_, cx| GuestTables::name_blocks(id, &blocks, cx))
        }
        Event::GuestHomes(id, nodes) => {
            let Some((entry, cx)) = scheduler.enter(id) else { return };
            let answer = match (&mut entry.tasks.block_nodes, &cx.process.guest) {
                (Some(task), Some(guest)) => task.ask(&nodes, guest),
                _ => Err(GuestRefusal::Stranger),
            };
            if let Err(refusal) = answer {
                cx.out.emit(Notice::GuestRefused(id, refusal));
            }
            scheduler.dispatch(id);
        }
        Event::VcpuNodes(nodes) => {
            if host.group_source() == GroupSource::AskHost {
                host.groups.follow_host(&nodes);
                scheduler.announce(Change::PageTables);
                reschedule_replicators(scheduler);
            }
        }
        Event::WalkTimed(time) => host.walk_time = Some(time),
        Event::EstimateBenefit(ids) => {
            for id in ids {
                if let Some((entry, cx)) = scheduler.enter(id) {
                    entry.tasks.benefit.start(cx.process, now);
                }
                scheduler.dispatch(id);
            }
        }
    }
}

fn stop_jobs(why: &'static str, scheduler: &mut Scheduler) {
    scheduler.run_on_host(|tasks, cx| {
        tasks.frames.stop_compaction(why, cx.host.now);
        tasks.jobs.stop(why, cx);
    });
}

/// Which replicas a process should have depends on free memory and on the groups of vCPUs.
fn reschedule_replicators(scheduler: &mut Scheduler) {
    if scheduler.host.kernel.can_replicate {
        let ids: Vec<_> = processes_with_replicators(&scheduler.processes).collect();
        ids.into_iter().for_each(|id| scheduler.set_timer(id));
    }
}

fn reconsider_all(scheduler: &mut Scheduler) {
    let ids: Vec<ProcessId> = scheduler.processes.keys().copied().collect();
    ids.into_iter().for_each(|id| reconsider(id, scheduler));
    scheduler.announce(Change::Settings);
    scheduler.run_on_host(|_, cx| update_overrides(cx));
}

/// Cancels what the policies asked for under conditions that have changed since.
fn reconsider(id: ProcessId, scheduler: &mut Scheduler) {
    let Some((_, mut cx)) = scheduler.enter(id) else { return };
    if cx.process.settings.mode == Mode::Ignore {
        cancel(&mut cx, |_| true);
        cx.process.wanted_override = ThpOverride::default();
        scheduler.dispatch(id);
        return scheduler.remove_if_ignored(id);
    }
    let stops_sampling = cx.host.inactive_reason(cx.process).is_some();
    cancel(&mut cx, |cause| cause.map_or(stops_sampling, |cause| !cause.is_job()));
    cx.process.sweep_tables_soon();

    scheduler.announce(Change::Regions(id));
}
