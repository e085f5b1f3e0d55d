//! Hands out one request at a time for each process, and routes the replies.

use std::mem;
use std::time::Duration;

use hugepaged_abi::{Bytes, Failure, FaultSize, Governance, ProcessId, Reply, Request, Survey};

use crate::guards::Conditions;
use crate::physical::coalescing::LEAD;
use crate::process::{Errand, Process};
use crate::sampling::{Context, Depth};
use crate::{
    Action, Cause, Command, Engine, FaultChoice, Mode, Notice, Pause, Time, outcomes, recovery,
    replicas,
};

/// Stretches the steady interval, so that surveys take about 1% of a core however many there are.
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

    pub(crate) fn take_reply(&mut self, id: ProcessId, reply: Reply) {
        let Some(process) = self.processes.get_mut(&id) else { return };
        let Some((errand, asked_at)) = process.outstanding.take() else { return };
        if reply == Reply::Failed(Failure::Gone) {
            return self.forget(id);
        }
        let now = self.conditions.now;
        match &errand.request {
            Request::Guest(order) => self.take_guest(id, *order, &reply),
            Request::LocateVcpus | Request::Rehome(_) => self.take_block_homes(id, &reply),
            Request::Replicate(order) => self.take_replicas(id, order, &reply),
            _ => self.take_pages_reply(id, &errand, &reply, now.since(asked_at)),
        }
        self.attend(id);
        self.forget_if_ignored(id);
    }

    /// Takes the reply to a request whose failure puts the whole process out of reach.
    fn take_pages_reply(&mut self, id: ProcessId, errand: &Errand, reply: &Reply, took: Duration) {
        let Some(process) = self.processes.get_mut(&id) else { return };
        let now = self.conditions.now;
        process.unreachable =
            matches!(reply, Reply::Failed(_)) && !matches!(errand.request, Request::Govern(_));
        if let Reply::Surveyed(survey) = reply {
            process.footprint = survey.footprint;
            process.meter.note_cpu_time(survey.footprint.cpu_time, now);
            if self.conditions.host.can_govern {
                process.growth.note(survey, &process.regions, now);
            }
            if self.conditions.host.can_migrate_tables || process.governed.pools_tables {
                process.tables.get_or_insert_default().note(survey, now);
            } else {
                process.tables = None;
            }
            if survey.footprint.vcpus > 0 {
                process.guest.get_or_insert_default().note(survey);
            }
        }
        match errand.cause {
            _ if matches!(
                errand.request,
                Request::CountTables(_) | Request::MigrateTables(_) | Request::PoolTables(_)
            ) =>
            {
                self.take_tables(id, &errand.request, reply, took)
            }
            Some(cause) => self.conclude(id, errand, cause, reply),
            None => self.observe(id, &errand.request, reply, took),
        }
        if let Reply::Surveyed(survey) = reply {
            self.note_ranges(id, survey);
            self.note_for_replicas(id, survey);
            self.back_guest_tables(id, survey.span);
        }

        let process = &self.processes[&id];
        if process.is_managed() && process.regions.demand() > Bytes::ZERO {
            self.promoter.expect_work(now);
        }
        // A survey may have found a reason to stop since an order was given.
        if self.conditions.inaction(process).is_some() {
            let building = process.is_building.then_some(Cause::Gigantic);
            self.cancel(id, |cause| {
                cause.is_some_and(|c| matches!(c, Cause::Policy(_)) || cause == building)
            });
        }
    }

    fn take_tables(&mut self, id: ProcessId, request: &Request, reply: &Reply, took: Duration) {
        let Self { conditions, processes, commands, .. } = self;
        let Some(process) = processes.get_mut(&id) else { return };
        let (now, leave) = (conditions.now, conditions.leave_for_tables(process));
        if leave.pool.is_some() {
            self.physical.check_table_pool(now);
        }
        let Some(keeper) = &mut process.tables else { return };
        match reply {
            Reply::Tables(census) => {
                keeper.counted(census, took, process.settings.width, leave, now)
            }
            Reply::TablesMoved(result) => {
                let copied = Bytes::pages(result.tables + result.refusals.len() as u64);
                conditions.table_rate.spend(copied, now);
                keeper.moved(result, process.settings.width, now);
                commands.push(Command::Tell(Notice::TablesMoved {
                    process: id,
                    result: result.clone(),
                    to_pool: matches!(request, Request::PoolTables(_)),
                }));
            }
            _ => keeper.abandon(now),
        }
    }

    fn note_ranges(&mut self, id: ProcessId, survey: &Survey) {
        let Self { conditions, processes, physical, .. } = self;
        let Some(process) = processes.get_mut(&id) else { return };
        let lead = if conditions.coalesces(process) { LEAD } else { Duration::ZERO };
        process.ranges.merge(survey, &process.regions, lead, conditions.now);
        if conditions.builds_gigantic() && process.ranges.waiting(conditions.now).next().is_some() {
            physical.hasten(conditions.now);
        }
        if !conditions.allows_gigantic() && conditions.is_acting() && conditions.may_demote(process)
        {
            let heads: Vec<_> =
                process.ranges.mapped().filter(|&head| survey.span.contains(head)).collect();
            heads
                .into_iter()
                .for_each(|head| process.order(Request::Detach(head), Cause::Gigantic));
        }
    }

    /// An ignored process is kept until the kernel has it back.
    pub(crate) fn forget_if_ignored(&mut self, id: ProcessId) {
        let is_released = |process: &Process| {
            process.governed == Governance::default()
                && !process.is_replicated()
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

    /// Takes the reply to a routine request.
    fn observe(&mut self, id: ProcessId, request: &Request, reply: &Reply, took: Duration) {
        let count = self.processes.len();
        let Some(process) = self.processes.get_mut(&id) else { return };
        let now = self.conditions.now;
        if let Request::Locate { .. } = request {
            let slice = if let Reply::Located(slice) = reply { slice.as_ref() } else { None };
            let coalesces = self.conditions.coalesces(process);
            process.locator.take(slice, took, coalesces, process.sizes(), now);
            if coalesces {
                self.physical.located(id, now);
            }
            return;
        }
        if process.appraisal.claims_reply() {
            if let Reply::Zeroes(counts) = reply {
                process.appraisal.counted(counts, &self.conditions);
            }
            return;
        }
        let context = sampling_context(&self.conditions, process, count);
        let Process { sampler, meter, regions, .. } = &mut **process;
        if let Request::MeasureOverhead { regions: probed, .. } = request {
            let measurement =
                if let Reply::Measured(measurement) = reply { Some(measurement) } else { None };
            for &region in probed {
                regions.update_region(region, &context.criteria, |record| {
                    record.cleared_at = now.into()
                });
            }
            if !meter.has_tried() {
                self.promoter.hasten(now);
            }
            let cycles_per_walk = self.conditions.settings.promotion.cycles_per_walk;
            return meter.record(
                measurement,
                regions,
                cycles_per_walk,
                context.steady_interval,
                now,
            );
        }
        match reply {
            // Another daemon may not have let go yet. The next reading of memory asks again.
            Reply::Failed(_) if matches!(request, Request::Govern(_)) => {
                (process.governed, process.governance) = Default::default()
            }
            Reply::Governed if matches!(request, Request::Govern(it) if it.pools_tables) => {
                process.tables.iter_mut().for_each(|keeper| keeper.look_again())
            }
            Reply::Governed => {}
            Reply::Zeroes(counts) => {
                let was_granted =
                    matches!(process.governed.fault, Some(FaultSize::Huge | FaultSize::Gigantic));
                process.growth.audited(counts, was_granted, &self.conditions);
            }
            Reply::Surveyed(survey) => sampler.surveyed(survey, took, regions, &context),
            Reply::Cleared(cleared) => sampler.cleared(cleared.clone(), regions, &context),
            Reply::Read(samples) => sampler.read(samples, regions, &context),
            _ => sampler.failed(&context),
        }
    }

    /// Takes the reply to an order.
    fn conclude(&mut self, id: ProcessId, errand: &Errand, cause: Cause, reply: &Reply) {
        let Self { conditions, processes, commands, .. } = self;
        let Some(process) = processes.get_mut(&id) else { return };
        let mut tell = |action, results: &[_]| {
            commands.extend(results.iter().map(|&result| {
                Command::Tell(Notice::Acted { process: id, action, cause, result })
            }));
        };
        match reply {
            Reply::Promoted(results) => {
                tell(Action::Promote, results);
                outcomes::promoted(results, process, conditions, commands);
            }
            Reply::Demoted(results) => {
                tell(Action::Demote, results);
                process.appraisal.forget_bloat();
                outcomes::demoted(results, cause, process, conditions, commands);
            }
            Reply::Moved(results) => commands.extend(
                results.iter().map(|&result| Command::Tell(Notice::Moved { process: id, result })),
            ),
            Reply::Placed(results) => tell(Action::Move, results),
            Reply::Attached(result) | Reply::Detached(result) => {
                let attaches = matches!(reply, Reply::Attached(_));
                tell(if attaches { Action::Attach } else { Action::Detach }, &[*result]);
                if let (Ok(_), Some(range)) =
                    (result.outcome, process.ranges.get_mut(result.region))
                {
                    range.set_mapped(attaches, conditions.now);
                }
            }
            Reply::Zeroes(counts) if cause == Cause::Bloat => {
                recovery::split_bloated(id, counts, process, conditions, commands)
            }
            Reply::Surveyed(survey) => {
                _ = process.regions.merge(
                    survey.span,
                    &survey.regions,
                    &conditions.criteria(process),
                )
            }
            _ => process.withdraw(errand, &conditions.criteria(process)),
        }
        match (cause, &mut self.job) {
            (Cause::Operator, Some(job)) if job.current() == Some(id) => {
                job.take_reply(reply, process, conditions)
            }
            (Cause::Operator, _) => {}
            (Cause::Gigantic, _) => self.physical.take_reply(id, reply, conditions.now),
            (Cause::Coalescing, _) => self.physical.take_moves(id, reply, process, conditions),
            (Cause::Bloat, _) => self.recovery_due = Some(conditions.now),
            _ => self.promoter.hasten(conditions.now.max(conditions.rate.ready_at())),
        }
        if matches!(reply, Reply::Promoted(_) | Reply::Demoted(_)) {
            self.hasten(id);
        }
    }

    /// Sends the process's next request, if it has none outstanding and one is due.
    pub(crate) fn attend(&mut self, id: ProcessId) {
        let now = self.conditions.now;
        let count = self.processes.len();
        let Some(process) = self.processes.get_mut(&id) else { return };
        if process.outstanding.is_none() {
            let routine = |request| Some(Errand { request, cause: None });
            let next = if process.governed != process.governance {
                let size = process.governance.fault;
                if mem::replace(&mut process.governed, process.governance).fault != size {
                    self.commands.push(Command::Tell(Notice::FaultSizeSet { process: id, size }));
                }
                routine(Request::Govern(process.governance))
            } else if let Some(order) = replicas::order(process, &self.conditions) {
                routine(Request::Replicate(order))
            } else if process.settings.mode == Mode::Ignore {
                None
            } else if let Some(guest) = &process.guest
                && guest_due(&self.conditions, process).is_some_and(|due| due <= now)
            {
                routine(Request::Guest(guest.second_level.order(process, &self.conditions)))
            } else if homes_due(&self.conditions, process).is_some_and(|due| due <= now) {
                process.guest.as_mut().and_then(|guest| routine(guest.block_homes.request(now)))
            } else if !process.queue.is_empty() {
                Some(process.queue.remove(0))
            } else if audits(&self.conditions, process)
                && let Some(audit) = process.growth.audit(&process.regions, now)
            {
                routine(audit)
            } else if self.conditions.pause == Pause::No
                && let Some(search) = process.appraisal.request(&process.regions, now)
            {
                routine(search)
            } else if meter_due(&self.conditions, process).is_some_and(|due| due <= now) {
                routine(
                    process
                        .meter
                        .request(&process.regions, |region| !process.sampler.is_watching(region)),
                )
            } else if process.sampler.due() <= now {
                let context = sampling_context(&self.conditions, process, count);
                routine(process.sampler.request(&context))
            } else if locator_due(&self.conditions, process, count).is_some_and(|due| due <= now) {
                routine(process.locator.request())
            } else if tables_due(&self.conditions, process).is_some_and(|due| due <= now) {
                let leave = self.conditions.leave_for_tables(process);
                process.tables.as_mut().and_then(|keeper| routine(keeper.request(leave)))
            } else {
                None
            };
            if let Some(errand) = next {
                self.commands.push(Command::Ask(id, errand.request.clone()));
                process.outstanding = Some((errand, now));
            }
        }
        self.set_timer(id);
    }

    pub(crate) fn set_timer(&mut self, id: ProcessId) {
        let count = self.processes.len();
        let Some(process) = self.processes.get_mut(&id) else { return };
        let others = [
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

fn meter_due(conditions: &Conditions, process: &Process) -> Option<Time> {
    process.meter.due(&process.regions).filter(|_| match conditions.sampling_depth(process) {
        Depth::Full => true,
        Depth::RandomShare => process.appraisal.is_running(conditions.now),
        Depth::SurveyOnly => false,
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

fn sampling_context<'a>(
    conditions: &'a Conditions,
    process: &Process,
    processes: usize,
) -> Context<'a> {
    Context {
        settings: &conditions.settings.sampling,
        criteria: conditions.criteria(process),
        depth: conditions.sampling_depth(process),
        steady_interval: steady_interval(conditions, processes),
    }
}
