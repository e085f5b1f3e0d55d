//! Routes each reply to whatever asked for it.

use std::time::Duration;

use hugepaged_types::{Bytes, Failure, FaultSize, ProcessId, Region, Reply, Request, ScanResult};

use crate::added_rss::AddedLedger;
use crate::dispatch::sampling_context;
use crate::physical::coalescing::LEAD;
use crate::process::{Errand, Process};
use crate::{Action, Cause, Command, Engine, Notice, outcomes, recovery};

impl Engine {
    pub(crate) fn take_reply(&mut self, id: ProcessId, reply: Reply) {
        let Some(process) = self.processes.get_mut(&id) else { return };
        let Some((errand, asked_at)) = process.outstanding.take() else { return };
        if reply == Reply::Failed(Failure::Gone) {
            return self.forget(id);
        }
        let now = self.conditions.now;
        match &errand.request {
            Request::Guest(order) => self.take_guest(id, *order, &reply),
            Request::LocateVcpus | Request::MigrateToNode(_) => self.take_block_homes(id, &reply),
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
            matches!(reply, Reply::Failed(_)) && !matches!(errand.request, Request::OverrideThp(_));
        if let Reply::Scanned(scan) = reply {
            process.footprint = scan.footprint;
            process.meter.note_cpu_time(scan.footprint.cpu_time, now);
            if self.conditions.host.can_override_thp {
                process.growth.note(scan, &process.regions, now);
            }
            if self.conditions.host.can_migrate_tables || process.governed.pools_tables {
                process.tables.get_or_insert_default().note(scan, now);
            } else {
                process.tables = None;
            }
            if scan.footprint.vcpus > 0 {
                process.guest.get_or_insert_default().note(scan);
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
        if let Reply::Scanned(scan) = reply {
            self.note_for_cap(id, scan);
            self.note_ranges(id, scan);
            self.note_for_replicas(id, scan);
            self.back_guest_tables(id, scan.span);
        }

        self.order_releases(id);

        let process = &self.processes[&id];
        if process.is_managed() && process.regions.demand() > Bytes::ZERO {
            self.promoter.expect_work(now);
        }
        // A scan may have found a reason to stop since an order was given.
        if self.conditions.inaction(process).is_some() {
            let building = process.is_building.then_some(Cause::Gigantic);
            self.cancel(id, |cause| {
                cause.is_some_and(|c| matches!(c, Cause::Policy(_)) || cause == building)
            });
        }
    }

    /// A write to one page of a lazily freed huge page would make all of it dirty, so ours are split.
    fn note_for_cap(&mut self, id: ProcessId, scan: &ScanResult) {
        let Some(process) = self.processes.get_mut(&id) else { return };
        if scan.span.end == Region::END {
            let (added, holdings) = process.added_mut();
            added.scanned(&holdings);
        }
        if !self.conditions.splits(process) {
            return;
        }
        let criteria = self.conditions.criteria(process);
        for sample in scan.regions.iter().filter(|sample| sample.huge && sample.lazy_free > 0) {
            let regions = &process.regions;
            if regions.find(sample.region).is_some_and(|slot| regions.get(slot).is_promoted()) {
                process.order_demotion(sample.region, Cause::Released, &criteria);
            }
        }
    }

    /// Orders the splits that need no pressure: of what the process has released, and for its cap.
    fn order_releases(&mut self, id: ProcessId) {
        let Some(process) = self.processes.get_mut(&id) else { return };
        process.partial.note(&mut process.regions);
        let partial = process.partial.take_splits();
        if !partial.is_empty() && self.conditions.splits(process) {
            process.order(Request::SplitPartial(partial), Cause::Released);
        }
        if self.conditions.gives_back(process) && !process.has_errand(|it| it == Cause::AddedRss) {
            let (added, holdings) = process.added_mut();
            for region in added.take_splits(&holdings) {
                process.order_demotion(region, Cause::AddedRss, &self.conditions.criteria(process));
            }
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
                commands.push(Command::Emit(Notice::TablesMoved {
                    process: id,
                    result: result.clone(),
                    to_pool: matches!(request, Request::PoolTables(_)),
                }));
            }
            _ => keeper.abandon(now),
        }
    }

    fn note_ranges(&mut self, id: ProcessId, scan: &ScanResult) {
        let Self { conditions, processes, physical, .. } = self;
        let Some(process) = processes.get_mut(&id) else { return };
        let lead = if conditions.coalesces(process) { LEAD } else { Duration::ZERO };
        process.ranges.merge(scan, &process.regions, lead, conditions.now);
        if conditions.builds_gigantic() && process.ranges.waiting(conditions.now).next().is_some() {
            physical.hasten(conditions.now);
        }
        if !conditions.allows_gigantic() && conditions.is_acting() && conditions.may_demote(process)
        {
            let heads: Vec<_> =
                process.ranges.mapped().filter(|&head| scan.span.contains(head)).collect();
            heads
                .into_iter()
                .for_each(|head| process.order(Request::Detach(head), Cause::Gigantic));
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
        match (request, reply) {
            (Request::FindPartial(asked), Reply::Partial(pages)) => {
                return process.partial.looked(asked, pages, took, &mut process.regions, now);
            }
            (Request::FindPartial(asked), _) => return process.partial.failed(asked),
            (Request::CountAllZeroes(_), _) => {
                let counts = if let Reply::Zeroes(counts) = reply { &counts[..] } else { &[] };
                let criteria = self.conditions.criteria(process);
                AddedLedger::counted(counts, &mut process.regions, &criteria);
                let room = process.room_for_holes();
                let (added, holdings) = process.added_mut();
                if added.advance(counts, took, &holdings, now) && room != Bytes::ZERO {
                    self.hasten(id);
                }
                return;
            }
            (Request::StopCounting, _) => return,
            _ => {}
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
            meter.record(measurement, regions, cycles_per_walk, context.steady_interval, now);
            let need = meter.overhead().and_then(|overhead| overhead.without_huge);
            process.has_min_overhead = need >= Some(self.conditions.min_overhead(process));
            return;
        }
        match reply {
            // Another daemon may not have let go yet. The next reading of memory asks again.
            Reply::Failed(_) if matches!(request, Request::OverrideThp(_)) => {
                (process.governed, process.governance) = Default::default()
            }
            Reply::ThpOverridden if matches!(request, Request::OverrideThp(it) if it.pools_tables) => {
                process.tables.iter_mut().for_each(|keeper| keeper.look_again())
            }
            Reply::ThpOverridden => {}
            Reply::FaultsGranted(count) => process.added.faults_counted(*count),
            Reply::Zeroes(counts) => {
                let was_granted =
                    matches!(process.governed.fault, Some(FaultSize::Huge | FaultSize::Gigantic));
                process.growth.audited(counts, was_granted, &self.conditions);
            }
            Reply::Scanned(scan) => sampler.scanned(scan, took, regions, &context),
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
                Command::Emit(Notice::Acted { process: id, action, cause, result })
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
            Reply::PartialSplit(results) => {
                tell(Action::Demote, results);
                outcomes::split_partial(results, process, conditions);
            }
            Reply::Moved(results) => commands.extend(
                results.iter().map(|&result| Command::Emit(Notice::Moved { process: id, result })),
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
            Reply::Scanned(scan) => {
                _ = process.regions.merge(scan.span, &scan.regions, &conditions.criteria(process))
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
            (Cause::Released | Cause::AddedRss, _) => {}
            (Cause::Bloat, _) => self.recovery_due = Some(conditions.now),
            _ => self.promoter.hasten(conditions.now.max(conditions.rate.ready_at())),
        }
        if matches!(reply, Reply::Promoted(_) | Reply::Demoted(_)) {
            self.hasten(id);
        }
    }
}
