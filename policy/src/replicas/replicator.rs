//! Brings one process's replicas in line with the wish for them: starts, fills, watches and drops.

use std::time::Duration;

use hugepaged_types::{
    Bytes, ProcessId, Replica, ReplicaCensus, ReplicaLayout, ReplicaRequest, ScanResult, VirtAddr,
};

use super::balance::Balance;
use super::wish::{self, Sightings, Wish};
use super::{ReplicaChange, ReplicaReport, ReplicaState, ReplicaUpkeep};
use crate::backoff::Backoff;
use crate::guards::Conditions;
use crate::process::Process;
use crate::{GroupSource, Notice, Time};

const LOOK_INTERVAL: Duration = Duration::from_secs(2);
/// Each time that replicas have lasted this long, one earlier setback is forgiven.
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
    balance: Balance,
    calm_since: Time,
    /// Where the fill under way goes on.
    filling: Option<VirtAddr>,
    /// What each replica had borrowed when the last fill began.
    borrowed_before: Vec<u64>,
    refills: Backoff,
    /// Why they go. Once that is set, they do.
    doom: Option<ReplicaState>,
}

impl Live {
    fn new(layout: ReplicaLayout, now: Time) -> Self {
        Self {
            layout,
            max_tables: 0,
            replicas: Vec::new(),
            balance: Balance::new(now),
            calm_since: now,
            filling: Some(VirtAddr(0)),
            borrowed_before: Vec::new(),
            refills: Backoff::default(),
            doom: None,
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
            // It found no table for some entry, and the next may not either.
            None if self.borrowers().next().is_some() => _ = self.refills.fail(now),
            None => self.refills.succeed(now),
        }
    }

    fn refill_if_useful(&mut self, now: Time) {
        let has_room = self.borrowers().any(|replica| replica.tables < self.max_tables);
        if has_room && self.filling.is_none() && !self.refills.holds(now) {
            self.filling = Some(VirtAddr(0));
            self.borrowed_before = self.replicas.iter().map(|replica| replica.borrowed).collect();
        }
    }
}

#[derive(Debug, Default)]
pub(crate) struct Replicator {
    sightings: Sightings,
    live: Option<Live>,
    look_at: Time,
    /// What ended the last replicas or refused them, and the wait that followed.
    setback: Option<ReplicaState>,
    retry: Backoff,
    /// Holds back the next change of nodes or of the number of groups.
    rebuilds: Backoff,
    /// A call has failed as a whole.
    failures: Backoff,
    was_chosen_in_dry_run: bool,
}

impl Replicator {
    pub fn is_replicated(&self) -> bool {
        self.live.is_some()
    }

    pub fn note(&mut self, scan: &ScanResult, now: Time) {
        self.sightings.note_nodes(scan.footprint.running_on, now);
    }

    pub fn wish(&self, process: &Process, conditions: &Conditions) -> Result<Wish, ReplicaState> {
        wish::wish(&self.sightings, self.is_replicated(), process, conditions)
    }

    /// Why the replicas that it has must go, if they must.
    pub(super) fn verdict(
        &self,
        process: &Process,
        conditions: &Conditions,
    ) -> Option<ReplicaState> {
        let live = self.live.as_ref()?;
        let is_over = |replica: &Replica| Bytes::pages(replica.tables) > wish::limit(process);
        let shrunk = live.replicas.iter().any(is_over).then_some(ReplicaState::Shrunk);
        live.doom.or_else(|| self.wish(process, conditions).err()).or(shrunk)
    }

    pub(super) fn doom(&mut self, verdict: Option<ReplicaState>) {
        self.live.iter_mut().for_each(|live| live.doom = verdict);
    }

    /// The next order, and when it is due.
    pub fn next(
        &self,
        process: &Process,
        conditions: &Conditions,
    ) -> Option<(Time, ReplicaRequest)> {
        let (due, order) = if self.verdict(process, conditions).is_some() {
            (Time::default(), ReplicaRequest::Stop)
        } else {
            let work = self.wish(process, conditions).ok().and_then(|it| self.work(it, conditions));
            let needs_cpus = conditions.group_source() != GroupSource::Off
                && wish::bar(process, conditions).is_none();
            let look = (self.is_replicated() || needs_cpus).then_some(self.look_at);
            match (work, look) {
                // A long fill must not keep the costs from being weighed.
                (Some((due, _)), Some(look)) if look < due.max(conditions.now) => {
                    (look, ReplicaRequest::Query)
                }
                (None, look) => (look?, ReplicaRequest::Query),
                (Some(work), _) => work,
            }
        };
        Some((due.max(self.failures.until()), order))
    }

    fn work(&self, wish: Wish, conditions: &Conditions) -> Option<(Time, ReplicaRequest)> {
        let Wish { layout, max_tables } = wish;
        let is_stocked =
            !matches!(&layout, ReplicaLayout::Groups(all) if all.len() > conditions.stocked_groups);
        let start = |due, layout| Some((due, ReplicaRequest::Start { layout, max_tables }));
        let Some(live) = &self.live else {
            return start(self.retry.until(), layout).filter(|_| is_stocked);
        };
        let is_cheap = layout.has_same_replicas(&live.layout);
        if layout != live.layout && (is_cheap || is_stocked && !self.rebuilds.holds(conditions.now))
        {
            start(Time::default(), layout)
        } else if let Some(from) = live.filling {
            Some((conditions.table_rate.ready_at(), ReplicaRequest::Fill { from, max_tables }))
        } else if max_tables != live.max_tables {
            start(Time::default(), live.layout.clone())
        } else {
            None
        }
    }

    /// `census` is `None` if the call failed.
    pub(super) fn take(
        &mut self,
        id: ProcessId,
        order: &ReplicaRequest,
        census: Option<&ReplicaCensus>,
        process: &Process,
        conditions: &mut Conditions,
    ) -> Vec<Notice> {
        let now = conditions.now;
        let tell = |change, size| Notice::Replicas { process: id, change, size };
        let is_start = matches!(order, ReplicaRequest::Start { .. });
        let Some(census) = census else {
            self.failures.fail(now);
            let state = ReplicaState::Unexplained;
            self.setback = self.setback.filter(|_| !is_start).or(is_start.then_some(state));
            return Vec::from_iter(
                is_start.then(|| tell(ReplicaChange::Refused(state), Bytes::ZERO)),
            );
        };
        self.failures.succeed(now);
        self.sightings.note_cpus(&census.running_on, now);

        let mut notices = Vec::new();
        let refusal = census.refusal.map(ReplicaState::from).filter(|_| is_start);
        notices.extend(refusal.map(|why| tell(ReplicaChange::Refused(why), Bytes::ZERO)));
        if census.replicas.is_empty() {
            let ended =
                self.live.take().map(|it| (it.doom.unwrap_or(ReplicaState::Lost), it.size()));
            notices.extend(ended.map(|(why, size)| tell(ReplicaChange::Dropped(why), size)));
            let in_vain = is_start.then_some(refusal.unwrap_or(ReplicaState::Lost));
            in_vain
                .or(ended.map(|(why, _)| why))
                .into_iter()
                .for_each(|why| self.set_back(why, now));
            self.look_at = now + conditions.settings.sampling.steady_interval;
            return notices;
        }
        if refusal.is_some() {
            // Those that it has are not the ones that it should have.
            self.doom(refusal);
        } else if let ReplicaRequest::Start { layout, max_tables } = order
            && self.started(layout, *max_tables, now)
        {
            notices.push(tell(ReplicaChange::Made, size_of_all(&census.replicas)));
        }
        let upkeep = self.counted(order, census, process, conditions);
        notices
            .extend((upkeep != ReplicaUpkeep::default()).then_some(Notice::ReplicaUpkeep(upkeep)));
        notices
    }

    fn set_back(&mut self, why: ReplicaState, now: Time) {
        // What an operator has undone is no reason to hesitate.
        if !matches!(why, ReplicaState::Off | ReplicaState::Unmanaged | ReplicaState::Paused) {
            self.setback = Some(why);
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
            (self.setback, self.look_at) = (None, now + LOOK_INTERVAL);
        }
        let live = self.live.get_or_insert_with(|| Live::new(layout.clone(), now));
        (live.layout, live.max_tables) = (layout.clone(), max_tables);
        are_new
    }

    fn counted(
        &mut self,
        order: &ReplicaRequest,
        census: &ReplicaCensus,
        process: &Process,
        conditions: &mut Conditions,
    ) -> ReplicaUpkeep {
        let now = conditions.now;
        if *order == ReplicaRequest::Query {
            self.look_at = now + LOOK_INTERVAL;
        }
        // Replicas that we do not know of are those of a start whose reply was a failure.
        let unknown = || Live {
            doom: Some(ReplicaState::Unexplained),
            ..Live::new(ReplicaLayout::Groups(Vec::new()), now)
        };
        let live = self.live.get_or_insert_with(unknown);
        let (upkeep, size) =
            (ReplicaUpkeep::between(&live.replicas, &census.replicas), live.size());
        live.replicas.clone_from(&census.replicas);
        live.balance.charge(upkeep);
        match *order {
            ReplicaRequest::Fill { max_tables, .. } => {
                live.max_tables = max_tables;
                live.filled(census.next, now);
                conditions
                    .table_rate
                    .spend(live.size().saturating_sub(size).max(MIN_FILL_COST), now);
            }
            ReplicaRequest::Query => {
                if live.balance.weigh(&process.meter, now) {
                    live.doom.get_or_insert(ReplicaState::Churn);
                } else if now.since(live.calm_since) >= CALM {
                    live.calm_since = now;
                    self.retry.succeed(now);
                    self.rebuilds.succeed(now);
                }
                live.refill_if_useful(now);
            }
            ReplicaRequest::Start { .. } => {}
            // They are still there.
            ReplicaRequest::Stop => _ = self.failures.fail(now),
        }
        upkeep
    }

    /// Returns whether a dry run has only now come to choose it.
    pub(super) fn is_newly_chosen(&mut self, is_chosen: bool) -> bool {
        !std::mem::replace(&mut self.was_chosen_in_dry_run, is_chosen) && is_chosen
    }

    pub fn report(&self, process: &Process, conditions: &Conditions) -> ReplicaReport {
        let state = match (&self.live, self.wish(process, conditions)) {
            (Some(_), _) => ReplicaState::Replicated,
            (None, Ok(_)) => self.setback.unwrap_or(ReplicaState::Waiting),
            (None, Err(state)) => state,
        };
        let live = self.live.as_ref();
        ReplicaReport {
            state,
            layout: live.map(|live| live.layout.clone()),
            size: live.map_or(Bytes::ZERO, Live::size),
            limit_of_each: wish::limit(process),
        }
    }
}
