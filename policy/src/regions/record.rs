//! One region: what was seen, and what follows from it.

use std::time::Duration;

use hugepaged_types::{
    Access, Bytes, PAGES_PER_REGION, Refusal, Region, RegionSample, VmaExclusion,
};

use super::access_map::{Links, bucket_of};
use crate::backoff::cool_down;
use crate::headroom::Allowance;
use crate::time::Stamp;
use crate::{Cause, State, Time};

/// How long a region must keep its pages to count as stable.
const SETTLE: Duration = Duration::from_secs(2);
/// A huge page that lasted this long paid for itself, and clears the region's strikes.
pub(crate) const PAID_OFF: Duration = Duration::from_secs(600);

/// A recovered region counts as filled up again with this few holes.
const REFILLED_HOLES: u16 = 10;
/// How long a region stays split when that has moved the budget, and when an operator wished it.
const YIELDED_REST: Duration = Duration::from_secs(5);
const DEMOTED_REST: Duration = Duration::from_secs(600);

/// Hot windows less cold ones, within small bounds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Warmth {
    Cold,
    /// One hot window may be a single pass over the data, such as loading it.
    Doubtful,
    Hot,
    Hottest,
    /// Of a huge page that no window has tested.
    Presumed,
}

impl Warmth {
    fn after(self, was_hot: bool) -> Self {
        match (self, was_hot) {
            (Self::Cold | Self::Doubtful, false) => Self::Cold,
            (Self::Cold, true) | (Self::Hot, false) => Self::Doubtful,
            (Self::Doubtful, true) | (Self::Hottest, false) | (Self::Presumed, _) => Self::Hot,
            (Self::Hot | Self::Hottest, true) => Self::Hottest,
        }
    }
}

/// Who made a huge page, and so what is known of the holes that it has filled.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Origin {
    Promoted,
    Unaudited,
    Audited,
}

/// What a region must meet to be promoted.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Criteria {
    pub now: Time,
    pub min_resident: u16,
    pub needs_heat: bool,
    pub dry_run: bool,
    pub may_reclaim: bool,
    /// Budget or memory is short, so it matters which huge pages are still in use.
    pub watch_huge: bool,
    /// Huge pages may be copied into a 1 GiB page, so their heat must not be taken on trust.
    pub prove_huge: bool,
    /// They may be a balloon's.
    pub keeps_holes: bool,
    pub allowance: Allowance,
}

#[derive(Clone, Debug)]
pub(crate) struct Record {
    pub region: Region,
    pub state: State,
    /// Lazily freed pages count too, and bar promotion.
    pub resident: u16,
    /// The moving average of pages touched in a window.
    pub coverage: u16,
    /// The holes that its huge page has filled, unless that is unaudited.
    pub added: u16,
    pub huge: bool,
    /// Chosen for promotion or demotion, with no outcome yet. In a dry run there never is one.
    pub chosen: bool,
    /// Its accessed bits tell nothing.
    pub blind: bool,
    /// `None` before the first window.
    pub warmth: Option<Warmth>,
    /// A guest says that it keeps page tables there.
    pub holds_tables: bool,
    /// Its accessed bits were last known to be clear at this time.
    pub cleared_at: Stamp,
    /// Another process maps some of it.
    pub shared: bool,
    /// Its huge page has been searched for bloat, or its base pages for what is left of a huge one.
    pub inspected: bool,
    /// Huge, and free to be chosen for demotion. Kept by the table, as `state` is.
    pub splittable: bool,
    /// It was split to free its zero pages.
    recovered: bool,
    obstacle: Option<State>,
    rest_until: Stamp,
    rest_reason: State,
    /// Refusals, and huge pages soon lost.
    pub strikes: u8,
    origin: Origin,
    /// When we last promoted or demoted it.
    changed_at: Stamp,
    pub(super) links: Links,
}

impl Record {
    pub fn new(sample: &RegionSample, now: Time) -> Self {
        let mut record = Self {
            region: sample.region,
            state: State::Measuring,
            resident: 0,
            coverage: 0,
            added: 0,
            huge: false,
            chosen: false,
            blind: false,
            warmth: None,
            holds_tables: false,
            cleared_at: Stamp::default(),
            shared: false,
            inspected: false,
            splittable: false,
            recovered: false,
            obstacle: None,
            rest_until: Stamp::default(),
            rest_reason: State::Measuring,
            strikes: 0,
            origin: Origin::Unaudited,
            changed_at: Stamp::default(),
            links: Links::default(),
        };
        record.observe(sample, now);
        // Where windows can be sampled, they take the time that shows stability.
        let first_look = if record.blind { SETTLE / 2 } else { SETTLE / 10 };
        record.rest(now + first_look, State::Measuring);
        record
    }

    pub fn holes(&self) -> u16 {
        PAGES_PER_REGION.saturating_sub(self.resident)
    }

    pub fn observe(&mut self, sample: &RegionSample, now: Time) {
        self.set_pages(sample.huge, sample.mapped(), now);
        self.blind = sample.access == Access::Unknowable;
        self.shared = sample.shared > 0;
        self.obstacle = match sample {
            RegionSample { exclusion: Some(exclusion), .. } => Some((*exclusion).into()),
            RegionSample { lazy_free: 1.., .. } => Some(State::LazyFree),
            RegionSample { shared: 1.., merged: true, .. } => Some(State::Merged),
            RegionSample { shared: 1.., .. } => Some(State::Shared),
            RegionSample { swapped: 1.., .. } => Some(State::Swapped),
            _ => None,
        };
    }

    /// Notes that the region is empty, and returns whether its history is still worth keeping.
    pub fn observe_empty(&mut self, now: Time) -> bool {
        self.set_pages(false, 0, now);
        self.obstacle = None;
        self.shared = false;
        self.warmth = None;
        self.coverage = 0;
        self.strikes > 0 && now < self.rest_until.time() + PAID_OFF
    }

    fn set_pages(&mut self, huge: bool, resident: u16, now: Time) {
        if resident < self.resident {
            self.rest(now + SETTLE, State::Unstable);
        }
        self.inspected &= resident == self.resident;
        if self.huge && !huge {
            self.lose_huge_page(now);
        }
        if huge && !self.huge {
            self.inspected = false;
            // Somebody else's huge page counts as in use until it is seen not to be.
            if self.is_hot() != Some(true) {
                (self.coverage, self.warmth) = (PAGES_PER_REGION, Some(Warmth::Presumed));
            }
        }
        self.recovered &= !huge && now.since(self.changed_at.time()) < PAID_OFF;
        self.huge = huge;
        self.resident = resident;
    }

    fn lose_huge_page(&mut self, now: Time) {
        self.inspected = false;
        self.warmth = None;
        self.added = 0;
        if std::mem::replace(&mut self.origin, Origin::Unaudited) != Origin::Promoted {
            return;
        }
        if now.since(self.changed_at.time()) >= PAID_OFF {
            self.strikes = 0;
        } else {
            // A wasted promotion costs more than a refused one, so it starts a step higher.
            self.strikes = self.strikes.max(1);
            self.strike(now, State::CoolingDown);
        }
    }

    pub fn count_window(&mut self, touched: u16, hot_pages: u16) {
        // A huge page's one bit cannot tell more than its base pages did.
        if !self.huge {
            let earlier = if self.warmth.is_some() { self.coverage } else { touched };
            self.coverage = earlier.midpoint(touched);
        }
        let was_cold = self.is_hot() == Some(false);
        self.warmth = Some(self.warmth.unwrap_or(Warmth::Cold).after(touched >= hot_pages));
        // A search for bloat may have spared it for being hot.
        if self.huge && !was_cold && self.is_hot() == Some(false) {
            self.inspected = false;
        }
    }

    pub fn is_promoted(&self) -> bool {
        self.huge && self.origin == Origin::Promoted
    }

    pub fn is_unaudited(&self) -> bool {
        self.huge && self.origin == Origin::Unaudited
    }

    /// Takes a count of its huge page's zeroes. A filled hole that has been written is one no more.
    pub fn audit(&mut self, zeroes: Result<u16, Refusal>) {
        let zeroes = match zeroes {
            Ok(zeroes) if self.huge => zeroes,
            // `mlock` would have filled the holes without us.
            Err(Refusal::Locked) if self.huge => 0,
            _ => return,
        };
        if self.origin == Origin::Unaudited {
            self.origin = Origin::Audited;
            self.added = zeroes;
        }
        self.added = self.added.min(zeroes);
    }

    /// `None` while the evidence is too thin.
    pub fn is_hot(&self) -> Option<bool> {
        match self.warmth? {
            Warmth::Cold => Some(false),
            Warmth::Doubtful => None,
            Warmth::Hot | Warmth::Hottest | Warmth::Presumed => Some(true),
        }
    }

    /// Hot by windows of its own, as far as there can be any.
    pub fn is_proven_hot(&self) -> bool {
        self.blind || self.state == State::Waiting || self.warmth == Some(Warmth::Hottest)
    }

    pub fn lacks_proof(&self, criteria: &Criteria) -> bool {
        criteria.prove_huge && self.huge && !self.is_proven_hot() && self.is_hot() != Some(false)
    }

    /// Huge and private, or fit to become so.
    pub fn may_join_gigabyte(&self) -> bool {
        if self.huge { self.obstacle.is_none() } else { self.state == State::Waiting }
    }

    pub fn conclude_promotion(&mut self, outcome: Result<u16, Refusal>, now: Time) {
        self.chosen = false;
        match outcome {
            Ok(filled) => {
                self.set_pages(true, PAGES_PER_REGION, now);
                self.added = filled;
                self.origin = Origin::Promoted;
                self.changed_at = now.into();
            }
            Err(Refusal::AlreadyHuge) => self.set_pages(true, PAGES_PER_REGION, now),
            Err(Refusal::Unmapped | Refusal::TooSparse) => self.strike(now, State::Unstable),
            Err(Refusal::Shared) => self.strike(now, State::Shared),
            Err(Refusal::Swapped) => self.strike(now, State::Swapped),
            Err(Refusal::LazyFree) => self.strike(now, State::LazyFree),
            Err(Refusal::NodeFull) => self.strike(now, State::NodeFull),
            Err(Refusal::Pinned) => self.strike(now, State::Pinned),
            Err(Refusal::Excluded(exclusion)) => self.strike(now, exclusion.into()),
            Err(
                Refusal::Unexplained
                | Refusal::NotHuge
                | Refusal::Locked
                | Refusal::Unreadable
                | Refusal::Scattered,
            ) => self.strike(now, State::Refused),
            // None of these is the region's fault.
            Err(
                Refusal::ThpDisabled
                | Refusal::NoHugePageFree
                | Refusal::CgroupFull
                | Refusal::NotHeld
                | Refusal::Unmovable
                | Refusal::WrongNode
                | Refusal::Cancelled,
            ) => {}
        }
    }

    pub fn conclude_demotion(&mut self, outcome: Result<u16, Refusal>, cause: Cause, now: Time) {
        self.chosen = false;
        if !self.huge {
            return;
        }
        let freed = match outcome {
            Ok(freed) => freed,
            Err(Refusal::Cancelled) => return self.inspected = false,
            Err(_) => return self.strike(now, State::Refused),
        };
        // Only a promotion whose zeroes had to be taken back was a mistake.
        if !matches!(cause, Cause::Bloat | Cause::AddedRss) {
            self.origin = Origin::Unaudited;
        }
        let (coverage, warmth) = (self.coverage, self.warmth);
        self.set_pages(false, PAGES_PER_REGION - freed, now);
        (self.coverage, self.warmth) = (coverage, warmth);
        self.changed_at = now.into();
        self.recovered = freed > 0;
        self.inspected = true;
        match cause {
            Cause::Bloat | Cause::AddedRss => {}
            Cause::Operator => self.rest(now + DEMOTED_REST, State::Demoted),
            _ => self.rest(now + YIELDED_REST, State::Demoted),
        }
    }

    pub fn conclude_partial_split(&mut self, freed: u16, now: Time) {
        if !self.huge {
            self.set_pages(false, self.resident.saturating_sub(freed), now);
        }
    }

    /// An operator's wish outranks the waits that only keep policies from haste.
    pub fn stop_waiting(&mut self) {
        if matches!(self.rest_reason, State::Measuring | State::Demoted | State::CoolingDown) {
            self.rest_until = Stamp::default();
        }
    }

    /// Why its huge page cannot be split just now, if it cannot.
    pub fn split_obstacle(&self, now: Time) -> Option<State> {
        if self.shared {
            Some(State::Shared)
        } else if self.holds_tables {
            Some(State::GuestTables)
        } else if self.obstacle == Some(VmaExclusion::Userfaultfd.into()) {
            self.obstacle
        } else {
            (self.rest_reason == State::Refused && now < self.rest_until.time())
                .then_some(State::Refused)
        }
    }

    fn strike(&mut self, now: Time, reason: State) {
        self.strikes = self.strikes.saturating_add(1);
        self.rest(now + cool_down(self.strikes), reason);
    }

    fn rest(&mut self, until: Time, reason: State) {
        if Stamp::from(until) > self.rest_until {
            self.rest_until = until.into();
            self.rest_reason = reason;
        }
    }

    /// Whether knowing its heat could lead to an action soon.
    pub fn is_worth_sampling(&self, criteria: &Criteria) -> bool {
        if self.huge {
            return (criteria.watch_huge || criteria.prove_huge) && self.splittable && !self.blind;
        }
        !(self.chosen || self.blind || self.holds_tables || self.is_ballooned(criteria))
            && self.obstacle.is_none()
            && self.resident >= criteria.min_resident
            && self.rest_until.time() <= criteria.now + SETTLE
    }

    fn is_ballooned(&self, criteria: &Criteria) -> bool {
        criteria.keeps_holes && self.holes() > 0 && !self.holds_tables
    }

    /// The guards that apply to a single region, for every policy.
    pub fn classify(&self, criteria: &Criteria) -> State {
        // A block of tables is walked at each TLB miss, and its holes are the pool's spare pages.
        let is_data = !self.holds_tables;
        let heat_matters = is_data && criteria.needs_heat && !self.blind;
        if self.huge {
            State::Huge
        } else if self.chosen && criteria.dry_run {
            State::WouldPromote
        } else if let Some(obstacle) = self.obstacle {
            obstacle
        } else if is_data && self.recovered && self.holes() > REFILLED_HOLES {
            State::Recovered
        } else if is_data && self.resident < criteria.min_resident {
            State::Sparse
        } else if self.is_ballooned(criteria) {
            State::Ballooned
        } else if criteria.now < self.rest_until.time() {
            self.rest_reason
        } else if heat_matters && self.is_hot().is_none() {
            State::Measuring
        } else if heat_matters && self.is_hot() == Some(false) {
            State::Cold
        } else if !self.chosen && Bytes::pages(self.holes()) > criteria.allowance.bytes {
            criteria.allowance.reason
        } else {
            State::Waiting
        }
    }

    /// Its base pages have changed since they were last searched for what is left of a huge page.
    pub fn is_changed_base(&self) -> bool {
        !(self.huge || self.inspected) && self.resident > 0
    }

    pub fn is_queued(&self) -> bool {
        self.state == State::Waiting && !self.chosen
    }

    /// Its bucket in the access map. The lowest is kept for huge pages that have gone cold.
    pub fn bucket(&self) -> usize {
        match (self.huge, self.is_hot()) {
            (true, Some(false)) if !self.blind => 0,
            (true, _) => bucket_of(self.coverage).max(1),
            // One that has failed before waits for all others, and lends its process no rank.
            (false, _) if self.strikes > 0 => 0,
            (false, _) => bucket_of(self.coverage),
        }
    }
}
