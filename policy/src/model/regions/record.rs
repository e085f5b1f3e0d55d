//! One 2 MiB region: what scans and sampling windows showed, and the state that follows.

use std::mem;
use std::time::Duration;

use hugepaged_types::{
    Access, Bytes, PAGES_PER_REGION, Refusal, Region, RegionSample, VmaExclusion,
};
use smart_default::SmartDefault;

use super::criteria::Criteria;
use super::links::{Links, bucket_of};
use crate::interface::{Cause, State};
use crate::time::{Failures, Stamp, Time};

/// How long a region must keep its pages to count as stable.
const SETTLE: Duration = Duration::from_secs(2);
/// A huge page that lasted this long paid for itself, and clears the region's failures.
pub(crate) const PAID_OFF: Duration = Duration::from_secs(600);

/// A recovered region counts as filled up again with this few holes.
const REFILLED_HOLES: u16 = 10;
/// How long a region stays split after rebalancing, and after `hugepagectl demote`.
const YIELDED_DELAY: Duration = Duration::from_secs(5);
const DEMOTED_DELAY: Duration = Duration::from_secs(600);

/// A saturating counter: up after a hot window, and down after a cold one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Hotness {
    Cold,
    /// One cold window may be a pause of the program.
    ColdOnce,
    /// One hot window may be a single pass over the data, such as loading it.
    Unconfirmed,
    Hot,
    Hottest,
    /// A huge page that no window has sampled counts as hot.
    Presumed,
}

impl Hotness {
    fn first(was_hot: bool) -> Self {
        if was_hot { Self::Unconfirmed } else { Self::ColdOnce }
    }

    fn after(self, was_hot: bool) -> Self {
        match (self, was_hot) {
            (Self::Cold | Self::ColdOnce, false) => Self::Cold,
            (Self::Unconfirmed, false) => Self::ColdOnce,
            (Self::Cold | Self::ColdOnce, true) | (Self::Hot, false) => Self::Unconfirmed,
            (Self::Unconfirmed, true) | (Self::Hottest, false) | (Self::Presumed, _) => Self::Hot,
            (Self::Hot | Self::Hottest, true) => Self::Hottest,
        }
    }
}

/// The pages that back a region.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Backing {
    Base,
    /// Base pages, left by a split that freed zero pages.
    Recovered,
    /// A huge page that the daemon made, so its filled holes are known.
    Promoted,
    /// A huge page of unknown origin. Any of its pages may be a filled hole.
    HugeUnchecked,
    /// A huge page of unknown origin whose zero pages have been counted.
    HugeChecked,
}

/// What may happen to a region next. The table derives this, like `state`, unless it is `Pending`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd)]
pub(crate) enum Stage {
    Idle,
    /// It waits for a promotion.
    Queued,
    /// Nothing stands in the way of splitting its huge page.
    Splittable,
    /// A promotion or split has been admitted, and has no outcome yet. In a dry run it never has.
    Pending,
}

#[derive(Clone, Debug, SmartDefault)]
pub(crate) struct RegionRecord {
    pub region: Region,
    #[default(State::Measuring)]
    pub state: State,
    /// Lazily freed pages count too, and bar promotion.
    pub resident: u16,
    /// The moving average of pages touched in a window.
    pub coverage: u16,
    /// The holes that its huge page has filled, as far as they are known.
    pub added: u16,
    #[default(Backing::Base)]
    backing: Backing,
    #[default(Stage::Idle)]
    pub stage: Stage,
    /// The backend cannot read or clear its accessed bits.
    pub no_access_info: bool,
    /// `None` before the first window.
    pub hotness: Option<Hotness>,
    /// A guest says that it keeps page tables there.
    pub holds_tables: bool,
    /// Its accessed bits were last known to be clear at this time.
    pub cleared_at: Stamp,
    /// Another process maps some of it.
    pub shared: bool,
    /// Its huge page has been searched for bloat, or its base pages for what is left of a huge one.
    pub is_searched: bool,
    obstacle: Option<State>,
    retry_at: Stamp,
    #[default(State::Measuring)]
    retry_reason: State,
    /// Refusals by the kernel, and huge pages that were lost soon after promotion.
    pub failures: Failures,
    /// When we last promoted or demoted it.
    changed_at: Stamp,
    pub(super) links: Links,
}

impl RegionRecord {
    pub fn new(sample: &RegionSample, now: Time) -> Self {
        let mut record = Self { region: sample.region, ..Self::default() };
        record.observe(sample, now);
        // Where windows can be sampled, they take the time that shows stability.
        let first_wait = if record.no_access_info { SETTLE / 2 } else { SETTLE / 10 };
        record.delay(now + first_wait, State::Measuring);
        record
    }

    pub fn is_huge(&self) -> bool {
        !matches!(self.backing, Backing::Base | Backing::Recovered)
    }

    pub fn holes(&self) -> u16 {
        PAGES_PER_REGION.saturating_sub(self.resident)
    }

    pub fn observe(&mut self, sample: &RegionSample, now: Time) {
        self.set_pages(sample.huge, sample.mapped(), now);
        self.no_access_info = sample.access == Access::Unknowable;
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
        self.hotness = None;
        self.coverage = 0;
        self.failures.any() && now < self.retry_at.time() + PAID_OFF
    }

    fn set_pages(&mut self, huge: bool, resident: u16, now: Time) {
        if resident < self.resident {
            self.delay(now + SETTLE, State::Unstable);
        }
        self.is_searched &= resident == self.resident;
        if self.is_huge() && !huge {
            self.lose_huge_page(now);
        }
        if huge && !self.is_huge() {
            self.backing = Backing::HugeUnchecked;
            self.is_searched = false;
            // Somebody else's huge page counts as in use until it is seen not to be.
            if self.is_hot() != Some(true) {
                self.coverage = PAGES_PER_REGION;
                self.hotness = Some(Hotness::Presumed);
            }
        }
        if self.backing == Backing::Recovered && now.since(self.changed_at.time()) >= PAID_OFF {
            self.backing = Backing::Base;
        }
        self.resident = resident;
    }

    fn lose_huge_page(&mut self, now: Time) {
        self.is_searched = false;
        self.hotness = None;
        self.added = 0;
        if mem::replace(&mut self.backing, Backing::Base) != Backing::Promoted {
            return;
        }
        if now.since(self.changed_at.time()) >= PAID_OFF {
            self.failures.reset();
        } else {
            // A wasted promotion costs more than a refused one, so it starts a step higher.
            let wait = self.failures.add_costly(1);
            self.delay(now + wait, State::CoolingDown);
        }
    }

    pub fn count_window(&mut self, touched: u16, hot_pages: u16) {
        // A huge page's one bit cannot tell more than its base pages did.
        if !self.is_huge() {
            let earlier = if self.hotness.is_some() { self.coverage } else { touched };
            self.coverage = earlier.midpoint(touched);
        }
        let was_cold = self.is_hot() == Some(false);
        let was_hot = touched >= hot_pages;
        self.hotness = Some(self.hotness.map_or(Hotness::first(was_hot), |it| it.after(was_hot)));
        // A search for bloat may have spared it for being hot.
        if self.is_huge() && !was_cold && self.is_hot() == Some(false) {
            self.is_searched = false;
        }
    }

    /// Its coverage stays at zero, so it ranks below the regions that have been sampled.
    pub fn presume_hot(&mut self) {
        self.hotness = Some(Hotness::Hot);
    }

    pub fn is_promoted(&self) -> bool {
        self.backing == Backing::Promoted
    }

    pub fn is_unchecked(&self) -> bool {
        self.backing == Backing::HugeUnchecked
    }

    /// Takes a count of its huge page's zeroes. A filled hole that has been written is one no more.
    pub fn note_zeroes(&mut self, zeroes: Result<u16, Refusal>) {
        let zeroes = match zeroes {
            Ok(zeroes) if self.is_huge() => zeroes,
            // `mlock` would have filled the holes without us.
            Err(Refusal::Locked) if self.is_huge() => 0,
            _ => return,
        };
        if self.is_unchecked() {
            self.backing = Backing::HugeChecked;
            self.added = zeroes;
        }
        self.added = self.added.min(zeroes);
    }

    /// `None` before the first window, and while one hot window awaits confirmation.
    pub fn is_hot(&self) -> Option<bool> {
        match self.hotness? {
            Hotness::Cold | Hotness::ColdOnce => Some(false),
            Hotness::Unconfirmed => None,
            Hotness::Hot | Hotness::Hottest | Hotness::Presumed => Some(true),
        }
    }

    /// Whether sampling has shown the region to be hot, or can never tell.
    pub fn is_proven_hot(&self) -> bool {
        self.no_access_info
            || self.state == State::Waiting
            || self.hotness == Some(Hotness::Hottest)
    }

    pub fn lacks_proof(&self, criteria: &Criteria) -> bool {
        criteria.prove_huge
            && self.is_huge()
            && !self.is_proven_hot()
            && self.is_hot() != Some(false)
    }

    /// Whether the region is a private huge page, or fit to become one.
    pub fn may_join_gigabyte(&self) -> bool {
        if self.is_huge() { self.obstacle.is_none() } else { self.state == State::Waiting }
    }

    pub fn settle_promotion(&mut self, outcome: Result<u16, Refusal>, now: Time) {
        self.stage = Stage::Idle;
        match outcome {
            Ok(filled) => {
                self.set_pages(true, PAGES_PER_REGION, now);
                self.added = filled;
                self.backing = Backing::Promoted;
                self.changed_at = now.into();
            }
            Err(Refusal::AlreadyHuge) => self.set_pages(true, PAGES_PER_REGION, now),
            Err(Refusal::Unmapped | Refusal::TooSparse) => self.back_off(now, State::Unstable),
            Err(Refusal::Shared) => self.back_off(now, State::Shared),
            Err(Refusal::Swapped) => self.back_off(now, State::Swapped),
            Err(Refusal::LazyFree) => self.back_off(now, State::LazyFree),
            Err(Refusal::NodeFull) => self.back_off(now, State::NodeFull),
            Err(Refusal::NotCached) => self.back_off(now, State::NotCached),
            Err(Refusal::Dirty) => self.back_off(now, State::Dirty),
            Err(Refusal::OtherMapper) => self.back_off(now, State::OtherMapper),
            Err(Refusal::OtherCgroup) => self.back_off(now, State::OtherCgroup),
            Err(Refusal::Pinned) => self.back_off(now, State::Pinned),
            Err(Refusal::Excluded(exclusion)) => self.back_off(now, exclusion.into()),
            Err(
                Refusal::Unexplained
                | Refusal::NotHuge
                | Refusal::Locked
                | Refusal::Unreadable
                | Refusal::Scattered,
            ) => self.back_off(now, State::Refused),
            // None of these is the region's fault.
            Err(
                Refusal::ThpDisabled
                | Refusal::NoHugePageFree
                | Refusal::CgroupFull
                | Refusal::NotHeld
                | Refusal::Unmovable
                | Refusal::WrongNode
                | Refusal::Occupied
                | Refusal::Cancelled,
            ) => {}
        }
    }

    /// A refusal says nothing about the region once the program has filled it.
    pub fn settle_prefault(&mut self, outcome: Result<u16, Refusal>, now: Time) {
        self.stage = Stage::Idle;
        if outcome.is_ok() {
            self.set_pages(true, PAGES_PER_REGION, now);
        }
    }

    pub fn settle_split(&mut self, outcome: Result<u16, Refusal>, cause: Cause, now: Time) {
        self.stage = Stage::Idle;
        if !self.is_huge() {
            return;
        }
        let freed = match outcome {
            Ok(freed) => freed,
            // Most references are gone in a moment, so the search comes back after the wait.
            Err(refusal) => {
                self.is_searched = false;
                if refusal != Refusal::Cancelled {
                    self.back_off(now, State::Refused);
                }
                return;
            }
        };
        // Only a promotion whose zeroes had to be taken back was a mistake.
        if !matches!(cause, Cause::Bloat | Cause::AddedRss) {
            self.backing = Backing::HugeUnchecked;
        }
        // A trial's split is no sign that the region is unstable or bloated.
        if cause == Cause::Trial {
            self.resident = PAGES_PER_REGION - freed;
        }
        let (coverage, hotness) = (self.coverage, self.hotness);
        self.set_pages(false, PAGES_PER_REGION - freed, now);
        (self.coverage, self.hotness) = (coverage, hotness);
        self.changed_at = now.into();
        // A reference that arrives during the split leaves the huge page whole, and mapped by PTEs.
        let may_be_whole = freed == 0 && matches!(cause, Cause::Bloat | Cause::AddedRss);
        if may_be_whole || (freed > 0 && cause != Cause::Trial) {
            self.backing = Backing::Recovered;
        }
        self.is_searched = !may_be_whole;
        match cause {
            Cause::Bloat | Cause::AddedRss | Cause::Growth | Cause::Trial => {}
            Cause::Operator => self.delay(now + DEMOTED_DELAY, State::Demoted),
            _ => self.delay(now + YIELDED_DELAY, State::Demoted),
        }
    }

    pub fn settle_partial_split(&mut self, freed: u16, now: Time) {
        if !self.is_huge() {
            self.set_pages(false, self.resident.saturating_sub(freed), now);
        }
    }

    /// Ends the waits that only keep a policy from acting too soon. A refusal's back-off stays.
    pub fn skip_settling(&mut self) {
        if matches!(self.retry_reason, State::Measuring | State::Demoted | State::CoolingDown) {
            self.retry_at = Stamp::default();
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
            (self.retry_reason == State::Refused && now < self.retry_at.time())
                .then_some(State::Refused)
        }
    }

    fn back_off(&mut self, now: Time, reason: State) {
        let wait = self.failures.add();
        self.delay(now + wait, reason);
    }

    fn delay(&mut self, until: Time, reason: State) {
        if Stamp::from(until) > self.retry_at {
            self.retry_at = until.into();
            self.retry_reason = reason;
        }
    }

    /// Whether knowing its heat could lead to an action soon.
    pub fn is_worth_sampling(&self, criteria: &Criteria) -> bool {
        if self.is_huge() {
            return (criteria.watch_huge || criteria.prove_huge)
                && self.stage == Stage::Splittable
                && !self.no_access_info;
        }
        !(self.stage == Stage::Pending
            || self.no_access_info
            || self.holds_tables
            || self.is_ballooned(criteria))
            && self.obstacle.is_none()
            && self.resident >= criteria.min_resident
            && self.retry_at.time() <= criteria.now + SETTLE
    }

    fn is_ballooned(&self, criteria: &Criteria) -> bool {
        criteria.is_guest && self.holes() > 0 && !self.holds_tables
    }

    /// The guards that apply to a single region, for every policy.
    pub fn classify(&self, criteria: &Criteria) -> State {
        // A block of tables is walked at each TLB miss, and its holes are the pool's spare pages.
        let is_data = !self.holds_tables;
        let heat_matters = is_data && criteria.needs_heat && !self.no_access_info;
        if self.is_huge() {
            State::Huge
        } else if self.stage == Stage::Pending && criteria.dry_run {
            State::WouldPromote
        } else if let Some(obstacle) = self.obstacle {
            obstacle
        } else if is_data && self.backing == Backing::Recovered && self.holes() > REFILLED_HOLES {
            State::Recovered
        } else if is_data && self.resident < criteria.min_resident {
            State::Sparse
        } else if self.is_ballooned(criteria) {
            State::Ballooned
        } else if criteria.now < self.retry_at.time() {
            self.retry_reason
        } else if heat_matters && self.is_hot().is_none() {
            State::Measuring
        } else if heat_matters && self.is_hot() == Some(false) {
            State::Cold
        } else if self.stage != Stage::Pending
            && Bytes::pages(self.holes()) > criteria.allowance.bytes
        {
            criteria.allowance.reason
        } else {
            State::Waiting
        }
    }

    /// Its base pages have changed since they were last searched for what is left of a huge page.
    pub fn is_changed_base(&self) -> bool {
        !(self.is_huge() || self.is_searched) && self.resident > 0
    }

    /// Derives `state` and `stage` from the rest.
    pub(super) fn reclassify(&mut self, criteria: &Criteria) {
        self.state = self.classify(criteria);
        self.stage = match self.state {
            _ if self.stage == Stage::Pending => Stage::Pending,
            State::Waiting => Stage::Queued,
            State::Huge if self.split_obstacle(criteria.now).is_none() => Stage::Splittable,
            _ => Stage::Idle,
        };
    }

    /// Its bucket in the access map. The lowest is kept for huge pages that have gone cold.
    pub fn bucket(&self) -> usize {
        match (self.is_huge(), self.is_hot()) {
            (true, Some(false)) if !self.no_access_info => 0,
            (true, _) => bucket_of(self.coverage).max(1),
            // A region that has failed before waits for all others, and lends its process no rank.
            (false, _) if self.failures.any() => 0,
            (false, _) => bucket_of(self.coverage),
        }
    }
}
