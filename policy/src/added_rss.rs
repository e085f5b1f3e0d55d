//! Keeps what the daemon adds to a process within `max_added_rss`, over the process's life.
//!
//! A filled hole is a zero page inside a huge page, wherever `mremap` has taken it and whichever run
//! of the daemon filled it. So a huge page of unknown origin counts as all holes until its zeroes
//! have been counted. That audit runs only while the cap holds something back, or has been overrun
//! because the process has shrunk. Then the emptiest huge pages are split.

use std::time::Duration;

use hugepaged_types::{Bytes, Footprint, Region, Request, Share, ZeroCount};

use crate::regions::{Criteria, RegionTable};
use crate::sampling::SCAN_LIMIT;
use crate::{AddedRss, ProcessSettings, State, Time};

/// Huge pages counted by one request, and split by one.
const BATCH: usize = 32;
/// A smaller overrun is not worth a huge page.
const TOLERANCE: Bytes = Bytes::mib(1);
/// An audit uses at most 5% of a core, and one that keeps finding nothing new 0.2%.
const REST_FACTOR: u32 = 20;
const IDLE_REST_FACTOR: u32 = 500;
/// A count that took longer was blocked, not busy.
const MAX_COST: Duration = Duration::from_millis(50);
const MIN_INTERVAL: Duration = Duration::from_millis(100);
const MAX_INTERVAL: Duration = Duration::from_secs(60);

/// What the cap is judged by.
#[derive(Clone, Copy)]
pub(crate) struct Holdings<'a> {
    max: AddedRss,
    /// Its anonymous memory, less the regions that hold lazily freed pages.
    anonymous: Bytes,
    regions: &'a RegionTable,
}

impl<'a> Holdings<'a> {
    pub fn of(settings: &ProcessSettings, footprint: &Footprint, regions: &'a RegionTable) -> Self {
        let anonymous = footprint.anonymous.saturating_sub(regions.bytes_in(State::LazyFree));
        Self { max: settings.max_added_rss, anonymous, regions }
    }

    fn cap(&self, added: Bytes) -> Bytes {
        match self.max {
            AddedRss::Share(share) => share.of(self.anonymous.saturating_sub(added)),
            AddedRss::Bytes(bytes) => bytes,
        }
    }

    /// The most that can be filled holes.
    fn at_worst(&self) -> Bytes {
        self.regions.added() + self.regions.unaudited()
    }
}

/// One pass over the huge pages that may hold filled holes.
#[derive(Debug, Default)]
struct Lap {
    cursor: Region,
    cost: Duration,
    worst_before: Bytes,
    holes: Vec<(u16, Region)>,
}

#[derive(Debug, Default)]
pub(crate) struct AddedLedger {
    /// What we have filled. It falls to what the table holds only as scans confirm that, since a
    /// mapping that moves can be missed by one. `None` until the first scan has ended.
    filled: Option<Bytes>,
    worst_at_last_scan: Bytes,
    /// Filled on a kernel whose splits free nothing, and so taken to stay for good.
    irreversible: Bytes,
    /// The kernel's count of granted huge faults, all of which are in `filled`.
    faults_granted: u32,
    /// A scan has ended since that count was read.
    pub needs_fault_count: bool,
    /// An operator's job waits for a lap.
    pub is_awaited: bool,
    lap: Option<Lap>,
    rest_until: Time,
    /// The next lap waits for this, unless there is more to audit or to give back than after the last.
    idle_until: Time,
    interval: Duration,
    left_by_last_lap: (Bytes, Bytes),
    /// From the last lap, the emptiest last.
    to_split: Vec<(u16, Region)>,
}

impl AddedLedger {
    fn filled(&self) -> Bytes {
        self.filled.unwrap_or_default()
    }

    /// Holes that we have filled or are about to, as far as that is known.
    pub fn known(&self, regions: &RegionTable) -> Bytes {
        regions.added().min(self.filled()) + regions.promised()
    }

    /// How much more may be added, by promotions and granted faults together.
    pub fn room(&self, holdings: &Holdings<'_>) -> Bytes {
        let promised = holdings.regions.promised();
        let filled = self.filled.unwrap_or(holdings.anonymous).max(self.irreversible);
        let cap = holdings.cap(filled.max(holdings.regions.added()));
        cap.saturating_sub(filled.max(holdings.at_worst()) + promised)
    }

    /// The limit on granted faults that uses up the room.
    pub fn fault_limit(&self, holdings: &Holdings<'_>) -> u32 {
        let regions = u32::try_from(self.room(holdings).whole_regions()).unwrap_or(u32::MAX);
        self.faults_granted.saturating_add(regions)
    }

    /// What faults may still take under that limit.
    pub fn credit(&self, limit: Option<u32>) -> Bytes {
        Bytes::regions(limit.unwrap_or(0).saturating_sub(self.faults_granted))
    }

    pub fn faults_counted(&mut self, granted: u32) {
        self.add(Bytes::regions(granted.saturating_sub(self.faults_granted)));
        self.faults_granted = granted;
    }

    /// A limit has been lifted, and with it the kernel's count. All its credit may have been used.
    pub fn limit_ended(&mut self, limit: Option<u32>) {
        self.add(self.credit(limit));
        self.faults_granted = 0;
    }

    pub fn promoted(&mut self, filled: Bytes, splitting_frees: bool) {
        self.add(filled);
        if !splitting_frees {
            self.irreversible += filled;
        }
    }

    fn add(&mut self, bytes: Bytes) {
        self.filled = self.filled.map(|filled| filled + bytes);
        self.worst_at_last_scan += bytes;
    }

    pub fn freed(&mut self, bytes: Bytes) {
        self.filled = self.filled.map(|filled| filled.saturating_sub(bytes));
    }

    /// A scan has reached the end of the address space.
    pub fn scanned(&mut self, holdings: &Holdings<'_>) {
        // An earlier run of the daemon may have filled holes, up to its cap.
        let filled = self.filled.unwrap_or_else(|| {
            let by_default = Share::percent(2).of(holdings.anonymous);
            holdings.cap(holdings.cap(Bytes::ZERO)).min(by_default)
        });
        let worst = holdings.at_worst();
        self.filled = Some(filled.min(worst.max(self.worst_at_last_scan)));
        self.worst_at_last_scan = worst;
        self.needs_fault_count = true;
    }

    /// By how much the holes that we have filled may exceed the cap.
    fn overrun(&self, holdings: &Holdings<'_>) -> Bytes {
        self.filled().min(holdings.at_worst()).saturating_sub(holdings.cap(self.filled()))
    }

    pub fn is_overrun(&self, holdings: &Holdings<'_>) -> bool {
        self.overrun(holdings) > TOLERANCE
    }

    /// When to go on with the audit, given that it is wanted.
    pub fn due(&self, holdings: &Holdings<'_>) -> Option<Time> {
        let (unaudited, overrun) = self.left_by_last_lap;
        let has_news = holdings.regions.unaudited() > unaudited
            || self.overrun(holdings) > overrun + TOLERANCE;
        let is_urgent = self.lap.is_some() || self.is_awaited || has_news;
        let due = if is_urgent { self.rest_until } else { self.rest_until.max(self.idle_until) };
        (self.lap.is_some() || holdings.at_worst() > Bytes::ZERO).then_some(due)
    }

    /// To be called when due.
    pub fn request(&mut self, holdings: &Holdings<'_>) -> Request {
        let regions = holdings.regions;
        // Past this, more zeroes would change no decision.
        let wants_unaudited = regions.added() <= holdings.cap(Bytes::ZERO).max(self.filled());
        let lap = self
            .lap
            .get_or_insert_with(|| Lap { worst_before: holdings.at_worst(), ..Lap::default() });
        let mut records = regions.iter_from(lap.cursor).map(|(_, record)| record);
        let due = records.by_ref().take(SCAN_LIMIT).filter(|record| {
            record.huge
                && !record.shared
                && (record.added > 0 || (wants_unaudited && record.is_unaudited()))
        });
        let batch = due.take(BATCH).map(|record| record.region).collect();
        lap.cursor = records.next().map_or(Region::END, |record| record.region);
        Request::CountAllZeroes(batch)
    }

    pub fn counted(counts: &[ZeroCount], regions: &mut RegionTable, criteria: &Criteria) {
        for count in counts {
            regions.update_region(count.region, criteria, |record| record.audit(count.pages));
        }
    }

    /// To be called after [`Self::counted`]. Returns whether the lap has ended.
    pub fn advance(
        &mut self,
        counts: &[ZeroCount],
        took: Duration,
        holdings: &Holdings<'_>,
        now: Time,
    ) -> bool {
        let (cost, is_overrun) = (took.min(MAX_COST), self.is_overrun(holdings));
        let Some(lap) = &mut self.lap else { return false };
        lap.cost += cost;
        self.rest_until =
            now + if is_overrun || self.is_awaited { cost } else { cost * REST_FACTOR };
        let holes = counts.iter().filter_map(|count| Some((count.pages.ok()?, count.region)));
        lap.holes.extend(holes.filter(|&(zeroes, _)| zeroes > 0));
        let Some(mut lap) = self.lap.take_if(|lap| lap.cursor == Region::END) else { return false };

        let has_made_room = holdings.at_worst() + Bytes::REGION <= lap.worst_before;
        self.interval = if has_made_room {
            MIN_INTERVAL
        } else {
            (self.interval * 2).clamp(MIN_INTERVAL, MAX_INTERVAL).max(lap.cost * IDLE_REST_FACTOR)
        };
        self.idle_until = now + self.interval;
        self.left_by_last_lap = (holdings.regions.unaudited(), self.overrun(holdings));
        self.is_awaited = false;
        lap.holes.sort_unstable();
        self.to_split = lap.holes;
        true
    }

    /// The next huge pages to split for an overrun that the last lap has confirmed.
    pub fn take_splits(&mut self, holdings: &Holdings<'_>) -> Vec<Region> {
        let confirmed = self.filled().min(holdings.regions.added());
        let mut overrun = confirmed.saturating_sub(holdings.cap(self.filled()));
        let mut splits = Vec::new();
        while overrun > TOLERANCE
            && splits.len() < BATCH
            && let Some((zeroes, region)) = self.to_split.pop()
        {
            overrun = overrun.saturating_sub(Bytes::pages(zeroes));
            splits.push(region);
        }
        if splits.is_empty() {
            self.to_split = Vec::new();
            self.left_by_last_lap.1 = self.left_by_last_lap.1.min(self.overrun(holdings));
        }
        splits
    }
}
