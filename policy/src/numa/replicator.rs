//! Brings one process's replicas in line with their target: starts, fills, queries and drops them
//! (section 3.3 of vMitosis).

use std::mem;

use hugepaged_types::{Replica, ReplicaCensus, ReplicaLayout, ReplicaRequest, VirtAddr};

use super::replica_cost::CostBalance;
use super::replica_target::{ReplicaTarget, replica_limit, replicas_blocked_reason, target_of};
use crate::interface::{GroupSource, ReplicaChange, ReplicaState, ReplicaUpkeep};
use crate::prelude::*;

const QUERY_INTERVAL: Duration = Duration::from_secs(2);
/// Each time that replicas have lasted this long, one earlier failure is forgiven.
const CALM: Duration = Duration::from_secs(120);
/// What a step of a fill takes from the rate at least, as it also copies into tables that exist.
const MIN_FILL_COST: Bytes = Bytes::kib(512);

fn size_of_all(replicas: &[Replica]) -> Bytes {
    replicas.iter().map(|replica| Bytes::pages(replica.tables)).sum()
}

/// The replicas that the kernel has.
#[derive(Debug)]
struct Live {
    layout: ReplicaLayout,
    max_tables: u32,
    replicas: Vec<Replica>,
    balance: CostBalance,
    calm_since: Time,
    /// Where the fill under way goes on.
    filling: Option<VirtAddr>,
    /// What each replica had borrowed when the last fill began.
    borrowed_before: Vec<u64>,
    refills: Backoff,
    /// Why the replicas are being torn down. Teardown cannot be cancelled.
    teardown_reason: Option<ReplicaState>,
}

impl Live {
    fn new(layout: ReplicaLayout, now: Time) -> Self {
        Self {
            layout,
            max_tables: 0,
            replicas: Vec::new(),
            balance: CostBalance::new(now),
            calm_since: now,
            filling: Some(VirtAddr(0)),
            borrowed_before: Vec::new(),
            refills: Backoff::default(),
            teardown_reason: None,
        }
    }

    fn size(&self) -> Bytes {
        size_of_all(&self.replicas)
    }

    /// The replicas that have borrowed since the last fill began.
    fn borrowers(&self) -> impl Iterator<Item = &Replica> {
        let before = self.borrowed_before.iter().copied().chain(std::iter::repeat(0));
        self.replicas.iter().zip(before).filter(|(it, then)| it.borrowed > *then).map(|it| it.0)
    }

    fn filled(&mut self, next: Option<VirtAddr>, now: Time) {
        self.filling = next;
        match next {
            Some(_) => {}
            // The fill found no table for some entry, and the next may not either.
            None if self.borrowers().next().is_some() => _ = self.refills.fail(now),
            None => self.refills.succeed(now),
        }
    }

    fn refill_if_useful(&mut self, now: Time) {
        let has_room = self.borrowers().any(|replica| replica.tables < self.max_tables);
        if has_room && self.filling.is_none() && !self.refills.is_waiting(now) {
            self.filling = Some(VirtAddr(0));
            self.borrowed_before = self.replicas.iter().map(|replica| replica.borrowed).collect();
        }
    }
}

#[derive(Debug, Default)]
pub(crate) struct Replicator {
    live: Option<Live>,
    query_at: Time,
    /// What ended the last replicas or refused them, and the wait that followed.
    last_failure: Option<ReplicaState>,
    retry: Backoff,
    /// Holds back the next change of nodes or of the number of groups.
    rebuilds: Backoff,
    /// A call has failed as a whole.
    failures: Backoff,
    was_chosen_in_dry_run: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ReplicaReport {
    pub state: ReplicaState,
    pub layout: Option<ReplicaLayout>,
    /// Of all the process's replicas together.
    pub size: Bytes,
    pub limit_of_each: Bytes,
}

impl ProcessTask for Replicator {
    fn due(&self, process: &ProcessState, host: &HostState) -> Option<Time> {
        Some(self.next(process, host)?.0)
    }

    fn poll(&mut self, cx: &mut ProcessContext<'_>) -> Option<Request> {
        let (_, request) = self.next(cx.process, cx.host)?;
        self.tear_down(self.reason_to_drop(cx.process, cx.host));
        Some(Request::Replicate(request))
    }

    fn on_reply(&mut self, done: &Completion<'_>, cx: &mut ProcessContext<'_>) {
        let Request::Replicate(request) = done.request else { return };
        if let Reply::Replicas(census) = done.reply {
            self.take_census(request, census, cx);
        } else {
            self.failures.fail(cx.host.now);
            if matches!(request, ReplicaRequest::Start { .. }) {
                self.last_failure = Some(ReplicaState::Unexplained);
                emit_change(ReplicaChange::Refused(ReplicaState::Unexplained), Bytes::ZERO, cx);
            }
        }
        cx.process.is_replicated = self.live.is_some();
        if !cx.host.groups.all().is_empty() {
            cx.out.announce(Change::PageTables);
        }
    }

    /// A dry run says once that the process would get replicas.
    fn observe(&mut self, reply: &Reply, cx: &mut ProcessContext<'_>) {
        if matches!(reply, Reply::Scanned(_)) {
            let is_chosen = matches!(target_of(cx.process, cx.host), Err(ReplicaState::DryRun));
            if !mem::replace(&mut self.was_chosen_in_dry_run, is_chosen) && is_chosen {
                emit_change(ReplicaChange::Refused(ReplicaState::DryRun), Bytes::ZERO, cx);
            }
        }
    }

    fn holds_kernel_state(&self, _: &ProcessState) -> bool {
        self.live.is_some()
    }

    fn needs_page_access(&self) -> bool {
        false
    }
}

fn emit_change(change: ReplicaChange, size: Bytes, cx: &mut ProcessContext<'_>) {
    cx.out.emit(Notice::Replicas { process: cx.process.id, change, size });
}

impl Replicator {
    /// Why the process's replicas must go, if they must.
    fn reason_to_drop(&self, process: &ProcessState, host: &HostState) -> Option<ReplicaState> {
        let live = self.live.as_ref()?;
        let is_over = |replica: &Replica| Bytes::pages(replica.tables) > replica_limit(process);
        let shrunk = live.replicas.iter().any(is_over).then_some(ReplicaState::Shrunk);
        live.teardown_reason.or_else(|| target_of(process, host).err()).or(shrunk)
    }

    fn tear_down(&mut self, reason: Option<ReplicaState>) {
        if let Some(live) = &mut self.live {
            live.teardown_reason = reason;
        }
    }

    /// The next request, and when it is due.
    fn next(&self, process: &ProcessState, host: &HostState) -> Option<(Time, ReplicaRequest)> {
        let (due, request) = if self.reason_to_drop(process, host).is_some() {
            (Time::ALWAYS, ReplicaRequest::Stop)
        } else {
            let work = target_of(process, host).ok().and_then(|it| self.work(it, host));
            let needs_cpus = host.group_source() != GroupSource::Off
                && replicas_blocked_reason(process, host).is_none();
            let query = (self.live.is_some() || needs_cpus).then_some(self.query_at);
            match (work, query) {
                // A long fill must not keep the costs from being weighed.
                (Some((due, _)), Some(query)) if query < due.max(host.now) => {
                    (query, ReplicaRequest::Query)
                }
                (None, query) => (query?, ReplicaRequest::Query),
                (Some(work), _) => work,
            }
        };
        Some((due.max(self.failures.until()), request))
    }

    fn work(&self, target: ReplicaTarget, host: &HostState) -> Option<(Time, ReplicaRequest)> {
        let ReplicaTarget { layout, max_tables } = target;
        let is_pooled =
            !matches!(&layout, ReplicaLayout::Groups(all) if all.len() > host.pooled_groups);
        let start = |due, layout| Some((due, ReplicaRequest::Start { layout, max_tables }));
        let Some(live) = &self.live else {
            return start(self.retry.until(), layout).filter(|_| is_pooled);
        };
        let is_cheap = layout.has_same_replicas(&live.layout);
        if layout != live.layout && (is_cheap || is_pooled && !self.rebuilds.is_waiting(host.now)) {
            start(Time::ALWAYS, layout)
        } else if let Some(from) = live.filling {
            Some((host.table_rate.ready_at(), ReplicaRequest::Fill { from, max_tables }))
        } else if max_tables != live.max_tables {
            start(Time::ALWAYS, live.layout.clone())
        } else {
            None
        }
    }

    fn take_census(
        &mut self,
        request: &ReplicaRequest,
        census: &ReplicaCensus,
        cx: &mut ProcessContext<'_>,
    ) {
        let now = cx.host.now;
        let is_start = matches!(request, ReplicaRequest::Start { .. });
        self.failures.succeed(now);
        if let Some(recent) = &mut cx.process.recent_cpus {
            recent.note_cpus(&census.running_on, now);
        }
        let refusal = if is_start { census.refusal.map(ReplicaState::from) } else { None };
        if let Some(why) = refusal {
            emit_change(ReplicaChange::Refused(why), Bytes::ZERO, cx);
        }
        if census.replicas.is_empty() {
            let mut failure = is_start.then_some(refusal.unwrap_or(ReplicaState::Lost));
            if let Some(live) = self.live.take() {
                let why = live.teardown_reason.unwrap_or(ReplicaState::Lost);
                emit_change(ReplicaChange::Dropped(why), live.size(), cx);
                failure.get_or_insert(why);
            }
            if let Some(why) = failure {
                self.note_failure(why, now);
            }
            self.query_at = now + cx.host.settings.sampling.steady_interval;
            return;
        }
        if refusal.is_some() {
            // The replicas that the process has are not the ones that it should have.
            self.tear_down(refusal);
        } else if let ReplicaRequest::Start { layout, max_tables } = request
            && self.started(layout, *max_tables, now)
        {
            emit_change(ReplicaChange::Made, size_of_all(&census.replicas), cx);
        }
        let upkeep = self.counted(request, census, cx.process, cx.host);
        if upkeep != ReplicaUpkeep::default() {
            cx.out.emit(Notice::ReplicaUpkeep(upkeep));
        }
    }

    fn note_failure(&mut self, why: ReplicaState, now: Time) {
        // What an operator has undone is no reason to hesitate.
        if !matches!(why, ReplicaState::Off | ReplicaState::Unmanaged | ReplicaState::Paused) {
            self.last_failure = Some(why);
            self.retry.fail(now);
        }
    }

    /// Returns whether the replicas are new.
    fn started(&mut self, layout: &ReplicaLayout, max_tables: u32, now: Time) -> bool {
        if self.live.take_if(|live| !live.layout.has_same_replicas(layout)).is_some() {
            self.rebuilds.fail(now);
        }
        let are_new = self.live.is_none();
        if are_new {
            self.last_failure = None;
            self.query_at = now + QUERY_INTERVAL;
        }
        let live = self.live.get_or_insert_with(|| Live::new(layout.clone(), now));
        live.layout = layout.clone();
        live.max_tables = max_tables;
        are_new
    }

    fn counted(
        &mut self,
        request: &ReplicaRequest,
        census: &ReplicaCensus,
        process: &ProcessState,
        host: &mut HostState,
    ) -> ReplicaUpkeep {
        let now = host.now;
        if *request == ReplicaRequest::Query {
            self.query_at = now + QUERY_INTERVAL;
        }
        // Replicas that we do not know of are those of a start whose reply was a failure.
        let unknown = || Live {
            teardown_reason: Some(ReplicaState::Unexplained),
            ..Live::new(ReplicaLayout::Groups(Vec::new()), now)
        };
        let live = self.live.get_or_insert_with(unknown);
        let (upkeep, size) =
            (ReplicaUpkeep::between(&live.replicas, &census.replicas), live.size());
        live.replicas.clone_from(&census.replicas);
        live.balance.charge(upkeep);
        match *request {
            ReplicaRequest::Fill { max_tables, .. } => {
                live.max_tables = max_tables;
                live.filled(census.next, now);
                host.table_rate.spend(live.size().saturating_sub(size).max(MIN_FILL_COST), now);
            }
            ReplicaRequest::Query => {
                if live.balance.weigh(&process.mmu, now) {
                    live.teardown_reason.get_or_insert(ReplicaState::Churn);
                } else if now.since(live.calm_since) >= CALM {
                    live.calm_since = now;
                    self.retry.succeed(now);
                    self.rebuilds.succeed(now);
                }
                live.refill_if_useful(now);
            }
            ReplicaRequest::Start { .. } => {}
            // The replicas are still there.
            ReplicaRequest::Stop => _ = self.failures.fail(now),
        }
        upkeep
    }

    pub fn report(&self, process: &ProcessState, host: &HostState) -> ReplicaReport {
        let state = match (&self.live, target_of(process, host)) {
            (Some(_), _) => ReplicaState::Replicated,
            (None, Ok(_)) => self.last_failure.unwrap_or(ReplicaState::Waiting),
            (None, Err(state)) => state,
        };
        let live = self.live.as_ref();
        ReplicaReport {
            state,
            layout: live.map(|live| live.layout.clone()),
            size: live.map_or(Bytes::ZERO, Live::size),
            limit_of_each: replica_limit(process),
        }
    }
}
