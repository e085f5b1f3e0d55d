//! The account of what the daemon has added to a process, which `max_added_rss` caps.
//!
//! A filled hole is a zero page inside a huge page, wherever `mremap` has taken it and whichever run
//! of the daemon filled it. So a huge page of unknown origin counts as all holes until its zero pages
//! have been counted.

use hugepaged_types::{Bytes, Footprint, Share};

use super::regions::RegionTable;
use crate::interface::{AddedRss, ProcessSettings, State};

/// The sizes that the cap is judged by.
#[derive(Clone, Copy)]
pub(crate) struct Holdings<'a> {
    max: AddedRss,
    /// The anonymous memory, less the regions that hold lazily freed pages.
    anonymous: Bytes,
    regions: &'a RegionTable,
}

impl<'a> Holdings<'a> {
    pub fn of(settings: &ProcessSettings, footprint: &Footprint, regions: &'a RegionTable) -> Self {
        let anonymous = footprint.anonymous.saturating_sub(regions.bytes_in(State::LazyFree));
        Self { max: settings.max_added_rss, anonymous, regions }
    }

    /// The cap, given that `added` of the anonymous memory is filled holes.
    pub fn cap(&self, added: Bytes) -> Bytes {
        match self.max {
            AddedRss::Share(share) => share.of(self.anonymous.saturating_sub(added)),
            AddedRss::Bytes(bytes) => bytes,
        }
    }

    /// The most that can be filled holes.
    pub fn at_worst(&self) -> Bytes {
        self.regions.totals.added + self.regions.totals.unchecked
    }
}

#[derive(Debug, Default)]
pub(crate) struct AddedAccount {
    /// The holes that we have filled. This falls to what the table holds only as scans confirm that,
    /// since one scan can miss a mapping that moves. `None` until the first pass has ended.
    filled: Option<Bytes>,
    worst_at_last_pass: Bytes,
    /// Filled on a kernel whose splits free nothing, and so taken to stay for good.
    irreversible: Bytes,
    /// The kernel's count of granted huge faults, all of which are in `filled`.
    faults_granted: u32,
    /// Those of their pages whose zeroes have not been counted yet.
    faults_unchecked: Bytes,
    /// What those faults may add beyond the cap, until their zero pages are counted.
    pub lead_allowance: Bytes,
    /// A pass has ended, or room has been made, since that count was read.
    pub needs_fault_count: bool,
    /// An operator's job waits for the zero pages to be counted.
    pub is_check_awaited: bool,
}

impl AddedAccount {
    pub fn filled(&self) -> Bytes {
        self.filled.unwrap_or_default()
    }

    /// Whether a first pass over the process has ended.
    pub fn has_baseline(&self) -> bool {
        self.filled.is_some()
    }

    /// Holes that we have filled or are about to, as far as that is known.
    pub fn known(&self, regions: &RegionTable) -> Bytes {
        regions.totals.added.min(self.filled()) + regions.totals.promised
    }

    /// How much more may be added, by promotions and granted faults together.
    pub fn room(&self, holdings: &Holdings<'_>) -> Bytes {
        self.room_with(Bytes::ZERO, holdings)
    }

    fn room_with(&self, allowance: Bytes, holdings: &Holdings<'_>) -> Bytes {
        let promised = holdings.regions.totals.promised;
        let filled = self.filled.unwrap_or(holdings.anonymous).max(self.irreversible);
        let cap = holdings.cap(filled.max(holdings.regions.totals.added));
        (cap + allowance).saturating_sub(filled.max(holdings.at_worst()) + promised)
    }

    /// By how much the holes that we have filled may exceed the cap.
    pub fn overrun(&self, holdings: &Holdings<'_>) -> Bytes {
        self.filled().min(holdings.at_worst()).saturating_sub(holdings.cap(self.filled()))
    }

    /// The limit on granted faults that uses up the room.
    pub fn fault_limit(&self, holdings: &Holdings<'_>) -> u32 {
        let room = self.room_with(self.lead_allowance, holdings);
        let regions = u32::try_from(room.whole_regions()).unwrap_or(u32::MAX);
        self.faults_granted.saturating_add(regions)
    }

    /// What faults may still take under that limit.
    pub fn credit(&self, limit: Option<u32>) -> Bytes {
        Bytes::regions(limit.unwrap_or(0).saturating_sub(self.faults_granted))
    }

    pub fn faults_counted(&mut self, granted: u32) {
        let new = Bytes::regions(granted.saturating_sub(self.faults_granted));
        self.add(new);
        self.faults_unchecked += new;
        self.faults_granted = granted;
    }

    /// Takes the table's totals from before a count of zeroes, and returns the data that the count
    /// found in granted faults. With more unchecked pages than faults, some have moved or are not
    /// ours, and only scans can lower `filled`.
    pub fn faults_checked(
        &mut self,
        (unchecked, worst): (Bytes, Bytes),
        regions: &RegionTable,
    ) -> Bytes {
        if unchecked > self.faults_unchecked {
            self.faults_unchecked = Bytes::ZERO;
            return Bytes::ZERO;
        }
        let totals = &regions.totals;
        let counted = unchecked.saturating_sub(totals.unchecked);
        let data = worst.saturating_sub(totals.added + totals.unchecked).min(counted);
        self.faults_unchecked = self.faults_unchecked.saturating_sub(counted);
        self.worst_at_last_pass = self.worst_at_last_pass.saturating_sub(data);
        self.freed(data);
        self.needs_fault_count |= data > Bytes::ZERO;
        data
    }

    /// A limit has been lifted, and with it the kernel's count. All its credit may have been used.
    pub fn limit_ended(&mut self, limit: Option<u32>) {
        self.add(self.credit(limit));
        self.faults_granted = 0;
        self.lead_allowance = Bytes::ZERO;
    }

    pub fn promoted(&mut self, filled: Bytes, splitting_frees: bool) {
        self.add(filled);
        if !splitting_frees {
            self.irreversible += filled;
        }
    }

    fn add(&mut self, bytes: Bytes) {
        self.filled = self.filled.map(|filled| filled + bytes);
        self.worst_at_last_pass += bytes;
    }

    pub fn freed(&mut self, bytes: Bytes) {
        self.filled = self.filled.map(|filled| filled.saturating_sub(bytes));
    }

    /// A scan has reached the end of the address space.
    pub fn pass_ended(&mut self, holdings: &Holdings<'_>) {
        // An earlier run of the daemon may have filled holes, up to its cap.
        let filled = self.filled.unwrap_or_else(|| {
            let by_default = Share::percent(2).of(holdings.anonymous);
            holdings.cap(holdings.cap(Bytes::ZERO)).min(by_default)
        });
        let worst = holdings.at_worst();
        self.filled = Some(filled.min(worst.max(self.worst_at_last_pass)));
        self.faults_unchecked = self.faults_unchecked.min(holdings.regions.totals.unchecked);
        self.worst_at_last_pass = worst;
        self.needs_fault_count = true;
    }
}
