//! Everything that the engine knows about one address space.

use std::collections::BTreeMap;
use std::time::Duration;

use hugepaged_types::{
    Bytes, Destination, DomainId, Footprint, ProcessId, PromotionRequest, Region, Request,
    ThpOverride,
};

use crate::added_rss::{AddedLedger, Holdings};
use crate::appraisal::Appraisal;
use crate::backoff::Backoff;
use crate::growth::Growth;
use crate::guests::Guest;
use crate::locator::Locator;
use crate::overhead::Meter;
use crate::partial::PartialTracker;
use crate::ranges::Ranges;
use crate::recovery::Search;
use crate::regions::{Criteria, RegionTable};
use crate::replicas::Replicator;
use crate::sampling::Sampler;
use crate::tables::TableKeeper;
use crate::{Cause, Mode, ProcessSettings, State, Time};

/// A request that has taken this long no longer holds up other processes.
const STUCK_AFTER: Duration = Duration::from_secs(5);

/// Boxed, since the nodes of a map that grows at one end stay half empty.
pub(crate) type Processes = BTreeMap<ProcessId, Box<Process>>;

/// A request, and what it is for.
#[derive(Clone, Debug)]
pub(crate) struct Errand {
    pub request: Request,
    /// `None` for the routine work of the sampler and the meter.
    pub cause: Option<Cause>,
}

#[derive(Debug)]
pub(crate) struct Process {
    pub settings: ProcessSettings,
    pub cgroups: Vec<DomainId>,
    pub footprint: Footprint,
    pub regions: RegionTable,
    pub ranges: Ranges,
    pub growth: Growth,
    pub locator: Locator,
    /// Only where its tables can migrate, or are pooled.
    pub tables: Option<Box<TableKeeper>>,
    /// Only where the config asks for replicas, or did until now.
    pub replicator: Option<Box<Replicator>>,
    pub guest: Option<Box<Guest>>,
    /// A 1 GiB page is being made for it.
    pub is_building: bool,
    pub sampler: Sampler,
    pub meter: Meter,
    pub search: Search,
    pub partial: PartialTracker,
    pub added: AddedLedger,
    pub appraisal: Appraisal,
    /// There is only one, so a sample never predates an action that has been answered.
    pub outstanding: Option<(Errand, Time)>,
    /// Ordered, and waiting for that one to end.
    pub queue: Vec<Errand>,
    /// What the kernel should be doing with it, and what it has last been told.
    pub governance: ThpOverride,
    pub governed: ThpOverride,
    /// Its overhead has reached `min_overhead`, and not fallen far below since.
    pub has_min_overhead: bool,
    pub last_turn: u64,
    /// Since when it has waited for a spent budget.
    pub claims_since: Option<Time>,
    /// It has given up huge pages, and must not be the one to get them back.
    pub yields_until: Time,
    /// Its cgroup refused a charge that the readings said would fit.
    pub cgroup_full: Backoff,
    /// The last request failed as a whole.
    pub unreachable: bool,
    /// Its entry in the engine's timers.
    pub timer: Option<Time>,
}

impl Process {
    pub fn new(id: ProcessId, now: Time) -> Self {
        Self {
            settings: ProcessSettings::default(),
            cgroups: Vec::new(),
            footprint: Footprint::default(),
            regions: RegionTable::default(),
            ranges: Ranges::default(),
            growth: Growth::default(),
            locator: Locator::default(),
            tables: None,
            replicator: None,
            guest: None,
            is_building: false,
            sampler: Sampler::new(id.generation, now),
            meter: Meter::new(id.generation),
            search: Search::default(),
            partial: PartialTracker::default(),
            added: AddedLedger::default(),
            appraisal: Appraisal::default(),
            outstanding: None,
            queue: Vec::new(),
            governance: ThpOverride::default(),
            governed: ThpOverride::default(),
            has_min_overhead: false,
            last_turn: 0,
            claims_since: None,
            yields_until: Time::default(),
            cgroup_full: Backoff::default(),
            unreachable: false,
            timer: None,
        }
    }

    pub fn is_managed(&self) -> bool {
        self.settings.mode == Mode::Manage && !self.settings.left_alone
    }

    pub fn is_replicated(&self) -> bool {
        self.replicator.as_ref().is_some_and(|replicator| replicator.is_replicated())
    }

    pub fn holdings(&self) -> Holdings<'_> {
        Holdings::of(&self.settings, &self.footprint, &self.regions)
    }

    /// The same, beside the ledger that they are judged with.
    pub fn added_mut(&mut self) -> (&mut AddedLedger, Holdings<'_>) {
        (&mut self.added, Holdings::of(&self.settings, &self.footprint, &self.regions))
    }

    /// How much promotions may still add, beside the faults that have been granted.
    pub fn room_for_holes(&self) -> Bytes {
        let limit = self.governed.fault_limit.max(self.governance.fault_limit);
        self.added.room(&self.holdings()).saturating_sub(self.added.credit(limit))
    }

    /// Its anonymous and its huge memory.
    pub fn sizes(&self) -> [Bytes; 2] {
        [self.footprint.anonymous, self.regions.bytes_in(State::Huge)]
    }

    pub fn is_stuck(&self, now: Time) -> bool {
        matches!(self.outstanding, Some((_, since)) if now.since(since) >= STUCK_AFTER)
    }

    /// Whether an errand with such a cause is ordered or under way.
    pub fn has_errand(&self, is_wanted: impl Fn(Cause) -> bool) -> bool {
        let errands = self.queue.iter().chain(self.outstanding.iter().map(|(errand, _)| errand));
        errands.filter_map(|errand| errand.cause).any(is_wanted)
    }

    pub fn order(&mut self, request: Request, cause: Cause) {
        self.queue.push(Errand { request, cause: Some(cause) });
    }

    /// The region must be marked as chosen.
    pub fn order_promotion(&mut self, mut order: PromotionRequest, cause: Cause) {
        if let (Destination::Anywhere, Some(block)) =
            (order.site, self.locator.anchored_block(order.region))
        {
            order.site = Destination::Preferred(block);
        }
        match self.queue.last_mut() {
            Some(Errand { request: Request::Promote(orders), cause: same })
                if *same == Some(cause) =>
            {
                orders.push(order)
            }
            _ => self.order(Request::Promote(vec![order]), cause),
        }
    }

    /// Does nothing unless the region's huge page is free to be split.
    pub fn order_demotion(&mut self, region: Region, cause: Cause, criteria: &Criteria) {
        let choose = |record: &mut crate::regions::Record| {
            record.splittable && !std::mem::replace(&mut record.chosen, true)
        };
        if self.regions.update_region(region, criteria, choose) != Some(true) {
            return;
        }
        match self.queue.last_mut() {
            Some(Errand { request: Request::Demote(regions), cause: same })
                if *same == Some(cause) =>
            {
                regions.push(region)
            }
            _ => self.order(Request::Demote(vec![region]), cause),
        }
    }

    /// Frees the regions of an errand that will not be carried out.
    pub fn withdraw(&mut self, errand: &Errand, criteria: &Criteria) {
        let regions = match &errand.request {
            Request::Promote(orders) => orders.iter().map(|order| order.region).collect(),
            Request::Demote(regions) => regions.clone(),
            _ => Vec::new(),
        };
        for region in regions {
            self.regions.update_region(region, criteria, |record| {
                record.chosen = false;
                record.inspected &= !record.huge;
            });
        }
    }
}
