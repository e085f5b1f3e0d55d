//! Hands out one request at a time for each process.

use std::mem;
use std::time::Duration;

use hugepaged_types::{Bytes, ProcessId, Request, ThpOverride};

use crate::guards::Conditions;
use crate::process::{Errand, Process};
use crate::sampling::{Context, Depth};
use crate::{
    Cause, Command, Engine, FaultChoice, Mode, Notice, Pause, State, Time, governance, replicas,
};

/// Stretches the steady interval, so that scans take about 1% of a core however many there are.
const REST_PER_PROCESS: Duration = Duration::from_millis(20);

impl Engine {
    pub(crate) fn hasten(&mut self, id: ProcessId) {
        let count = self.processes.len();
        let Some(process) = self.processes.get_mut(&id) else { return };
        let context = sampling_context(&self.conditions, process, count);
        process.sampler.hasten(&context);
        self.set_timer(id);
    }

    pub(crate) fn forget(&mut self, id: ProcessId) {
        self.cancel(id, |_| true);
        if let Some(time) = self.processes.remove(&id).and_then(|process| process.timer) {
            self.timers.remove(&(time, id));
        }
    }

    /// Withdraws the errands that have such a cause, and cuts the outstanding one short.
    pub(crate) fn cancel(&mut self, id: ProcessId, is_cancelled: impl Fn(Option<Cause>) -> bool) {
        let Some(process) = self.processes.get_mut(&id) else { return };
        let withdrawn: Vec<Errand> =
            process.queue.extract_if(.., |errand| is_cancelled(errand.cause)).collect();
        for errand in withdrawn {
            process.withdraw(&errand, &self.conditions.criteria(process));
        }
        if process.outstanding.as_ref().is_some_and(|(errand, _)| is_cancelled(errand.cause)) {
            self.commands.push(Command::Cancel(id));
        }
    }

    /// An ignored process is kept until the kernel has it back.
    pub(crate) fn forget_if_ignored(&mut self, id: ProcessId) {
        let is_released = |process: &Process| {
            process.governed == ThpOverride::default()
                && !(process.is_replicated() || process.meter.is_counting)
                && process.outstanding.is_none()
        };
        if self
            .processes
            .get(&id)
            .is_some_and(|process| process.settings.mode == Mode::Ignore && is_released(process))
        {
            self.forget(id);
        }
    }

    /// Sends the process's next request, if it has none outstanding and one is due.
    pub(crate) fn attend(&mut self, id: ProcessId) {
        let now = self.conditions.now;
        let count = self.processes.len();
        let Some(process) = self.processes.get_mut(&id) else { return };
        if process.outstanding.is_none() {
            let routine = |request| Some(Errand { request, cause: None });
            let is_due = |time: Option<Time>| time.is_some_and(|time| time <= now);
            let next = if governance::is_due(process) {
                let size = process.governance.fault;
                if governance::tell(process).fault != size {
                    self.commands.push(Command::Emit(Notice::FaultSizeSet { process: id, size }));
                }
                routine(Request::OverrideThp(process.governance))
            } else if let Some(order) = replicas::order(process, &self.conditions) {
                routine(Request::Replicate(order))
            } else if process.meter.is_counting && meter_due(&self.conditions, process).is_none() {
                process.meter.is_counting = false;
                routine(Request::StopCounting)
            } else if process.settings.mode == Mode::Ignore {
                None
            } else if let Some(guest) = &process.guest
                && is_due(guest_due(&self.conditions, process))
            {
                routine(Request::Guest(guest.second_level.order(process, &self.conditions)))
            } else if is_due(homes_due(&self.conditions, process)) {
                process.guest.as_mut().and_then(|guest| routine(guest.block_homes.request(now)))
            } else if !process.queue.is_empty() {
                Some(process.queue.remove(0))
            } else if is_due(partial_due(&self.conditions, process)) {
                routine(process.partial.request(&process.regions, now))
            } else if is_due(added_due(&self.conditions, process)) {
                let (added, holdings) = process.added_mut();
                routine(added.request(&holdings))
            } else if audits(&self.conditions, process)
                && let Some(audit) = process.growth.audit(&process.regions, now)
            {
                routine(audit)
            } else if self.conditions.pause == Pause::No
                && let Some(search) = process.appraisal.request(&process.regions, now)
            {
                routine(search)
            } else if is_due(meter_due(&self.conditions, process)) {
                let no_split = !self.conditions.splits(process);
                let is_free = |region| !process.sampler.is_watching(region);
                routine(process.meter.request(&process.regions, no_split, is_free))
            } else if process.sampler.due() <= now {
                let context = sampling_context(&self.conditions, process, count);
                routine(process.sampler.request(&context))
            } else if is_due(locator_due(&self.conditions, process, count)) {
                routine(process.locator.request())
            } else if is_due(tables_due(&self.conditions, process)) {
                let leave = self.conditions.leave_for_tables(process);
                process.tables.as_mut().and_then(|keeper| routine(keeper.request(leave)))
            } else {
                None
            };
            if let Some(errand) = next {
                self.commands.push(Command::Submit(id, errand.request.clone()));
                process.outstanding = Some((errand, now));
            }
        }
        self.set_timer(id);
    }

    pub(crate) fn set_timer(&mut self, id: ProcessId) {
        let count = self.processes.len();
        let Some(process) = self.processes.get_mut(&id) else { return };
        let others = [
            partial_due(&self.conditions, process),
            added_due(&self.conditions, process),
            meter_due(&self.conditions, process),
            locator_due(&self.conditions, process, count),
            tables_due(&self.conditions, process),
            guest_due(&self.conditions, process),
            homes_due(&self.conditions, process),
        ];
        let due = others.into_iter().flatten().fold(process.sampler.due(), Time::min);
        // An ignored process may still have replicas to drop.
        let due = (process.settings.mode != Mode::Ignore).then_some(due);
        let due = due.into_iter().chain(replicas::due(process, &self.conditions)).min();
        let due = due.filter(|_| process.outstanding.is_none());
        if let Some(time) = mem::replace(&mut process.timer, due) {
            self.timers.remove(&(time, id));
        }
        self.timers.extend(due.map(|time| (time, id)));
    }
}

fn audits(conditions: &Conditions, process: &Process) -> bool {
    conditions.settings.promotion.fault == FaultChoice::Auto
        && conditions.inaction(process).is_none()
}

fn partial_due(conditions: &Conditions, process: &Process) -> Option<Time> {
    let due = process.partial.due(&process.regions);
    due.filter(|_| conditions.pause == Pause::No && !process.unreachable)
}

/// The audit runs while the cap holds a region or a grant back, or is overrun.
fn added_due(conditions: &Conditions, process: &Process) -> Option<Time> {
    let holdings = process.holdings();
    let holds_back = process.regions.bytes_in(State::AddedRss) > Bytes::ZERO
        || process.governed.fault_limit.is_some();
    let is_wanted = (holds_back && conditions.inaction(process).is_none())
        || (conditions.gives_back(process) && process.added.is_overrun(&holdings))
        || (process.added.is_awaited && conditions.pause == Pause::No);
    let can_count = conditions.host.can_promote && !process.unreachable;
    process.added.due(&holdings).filter(|_| is_wanted && can_count)
}

fn meter_due(conditions: &Conditions, process: &Process) -> Option<Time> {
    process.meter.due(&process.regions).filter(|_| match conditions.sampling_depth(process) {
        _ if process.settings.mode == Mode::Ignore => false,
        Depth::Full => true,
        Depth::RandomShare => process.appraisal.is_running(conditions.now),
        Depth::ScanOnly => false,
    })
}

fn locator_due(conditions: &Conditions, process: &Process, processes: usize) -> Option<Time> {
    let due = process.locator.due(process.sizes(), steady_interval(conditions, processes));
    due.filter(|_| conditions.pause == Pause::No && !process.unreachable)
}

fn tables_due(conditions: &Conditions, process: &Process) -> Option<Time> {
    let due =
        process.tables.as_ref()?.due(process.settings.width, conditions.table_rate.ready_at());
    due.filter(|_| conditions.pause == Pause::No && !process.unreachable)
}

fn guest_due(conditions: &Conditions, process: &Process) -> Option<Time> {
    let due = process.guest.as_ref()?.second_level.due;
    (conditions.host.has_guest_calls && !process.unreachable).then_some(due)
}

fn homes_due(conditions: &Conditions, process: &Process) -> Option<Time> {
    process.guest.as_ref()?.block_homes.due(process, conditions)
}

fn steady_interval(conditions: &Conditions, processes: usize) -> Duration {
    let crowding = REST_PER_PROCESS * u32::try_from(processes).unwrap_or(u32::MAX);
    conditions.settings.sampling.steady_interval.max(crowding)
}

pub(crate) fn sampling_context<'a>(
    conditions: &'a Conditions,
    process: &Process,
    processes: usize,
) -> Context<'a> {
    Context {
        settings: &conditions.settings.sampling,
        criteria: conditions.criteria(process),
        depth: conditions.sampling_depth(process),
        no_split: !conditions.splits(process),
        steady_interval: steady_interval(conditions, processes),
    }
}
