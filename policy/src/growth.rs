//! How fast a process grows, and whether it fills what it touches.
//!
//! A few of its new regions serve as witnesses. One of base pages shows its density by its resident
//! pages, and a huge one by its zeroes.

use std::mem;
use std::time::Duration;

use hugepaged_types::{Bytes, Footprint, Node, Region, Request, ScanResult, ZeroCount};

use crate::Time;
use crate::backoff::cool_down;
use crate::guards::Conditions;
use crate::recovery::bloat_of;
use crate::regions::RegionTable;

const WITNESSES: usize = u16::BITS as usize;
/// The time that a process has to fill a region, and a gigabyte. Growth ends after the latter.
const REGION_TIME: Duration = Duration::from_secs(1);
const GIGABYTE_TIME: Duration = Duration::from_secs(30);
/// Time enough for the last faults under a grant to be seen, and their bloat to be taken back.
const DEBT_TIME: Duration = Duration::from_secs(60);
/// In a dense region: the 2% by which a process may grow by default.
const MAX_HOLES: u16 = 10;
/// Of the last witnesses. One is allowed for the region at which it stopped.
const MAX_SPARSE: u32 = 2;

#[derive(Debug)]
struct Witness {
    region: Region,
    due: Time,
}

/// What was added in the current period, and in the one before.
#[derive(Debug, Default)]
struct Tally {
    period: u64,
    current: Bytes,
    last: Bytes,
}

impl Tally {
    fn at(&self, period: u64) -> Self {
        let (current, last) = match period - self.period {
            0 => (self.current, self.last),
            1 => (Bytes::ZERO, self.current),
            _ => (Bytes::ZERO, Bytes::ZERO),
        };
        Self { period, current, last }
    }

    fn add(&mut self, bytes: Bytes, now: Time, length: Duration) {
        *self = self.at(now.0.as_secs() / length.as_secs());
        self.current += bytes;
    }

    fn in_a_period(&self, now: Time, length: Duration) -> Bytes {
        let Self { current, last, .. } = self.at(now.0.as_secs() / length.as_secs());
        current.max(last)
    }
}

#[derive(Debug, Default)]
pub(crate) struct Growth {
    /// What the first pass finds has not been seen to grow.
    has_baseline: bool,
    witnesses: Vec<Witness>,
    /// A bit for each of the last witnesses, set if it was dense.
    verdicts: u16,
    lately: Tally,
    overall: Tally,
    strikes: u8,
    distrusted_until: Time,
    /// Where its next memory is likely to come from.
    pub node: Option<Node>,
    owes_until: Time,
}

impl Growth {
    /// To be called before the scan is merged into `regions`.
    pub fn note(&mut self, scan: &ScanResult, regions: &RegionTable, now: Time) {
        let new: Vec<_> =
            scan.regions.iter().filter(|sample| regions.find(sample.region).is_none()).collect();
        let Footprint { running_on, memory_allowed, .. } = scan.footprint;
        let likeliest = running_on.nodes().find(|&node| memory_allowed.contains(node));
        let last =
            self.node.filter(|&node| memory_allowed.count() == 0 || memory_allowed.contains(node));
        self.node = (new.last().and_then(|sample| sample.node))
            .or(last)
            .or(likeliest)
            .or(memory_allowed.nodes().next());
        if !self.has_baseline {
            return self.has_baseline = scan.span.end == Region::END;
        }
        let grown = Bytes::regions(new.len() as u64);
        self.lately.add(grown, now, REGION_TIME);
        self.overall.add(grown, now, GIGABYTE_TIME);

        let room = WITNESSES - self.witnesses.len();
        let spread = new.iter().step_by(new.len().div_ceil(room.max(1)).max(1)).take(room);
        self.witnesses.extend(spread.map(|sample| Witness {
            region: sample.region,
            due: now + if sample.gigantic { GIGABYTE_TIME } else { REGION_TIME },
        }));
        for witness in mem::take(&mut self.witnesses) {
            let found = scan.regions.binary_search_by_key(&witness.region, |s| s.region);
            match found.map(|index| scan.regions[index]) {
                Err(_) if scan.span.contains(witness.region) => {}
                Ok(sample) if !sample.huge && sample.holes() <= MAX_HOLES => self.judge(true),
                Ok(sample) if !sample.huge && now >= witness.due => self.judge(false),
                _ => self.witnesses.push(witness),
            }
        }
    }

    /// The search for zeroes in the huge witnesses that have had their time.
    pub fn audit(&mut self, regions: &RegionTable, now: Time) -> Option<Request> {
        let is_huge = |region| regions.find(region).is_some_and(|slot| regions.get(slot).huge);
        let due = self.witnesses.extract_if(.., |w| now >= w.due && is_huge(w.region));
        let due: Vec<Region> = due.map(|witness| witness.region).collect();
        (!due.is_empty()).then_some(Request::CountZeroes(due))
    }

    pub fn audited(&mut self, counts: &[ZeroCount], was_granted: bool, conditions: &Conditions) {
        let was_trusted = self.is_trusted(conditions.now);
        for count in counts.iter().filter(|count| count.pages.is_ok()) {
            self.judge(bloat_of(count, conditions).is_none());
        }
        if was_granted && was_trusted && !self.is_trusted(conditions.now) {
            // A program that writes zeroes looks dense on base pages, and would be granted again.
            self.strikes = self.strikes.max(3).saturating_add(1);
            self.distrusted_until = conditions.now + cool_down(self.strikes);
            self.owes_until = conditions.now + DEBT_TIME;
        }
    }

    /// A grant has bloated it a short while ago.
    pub fn owes_bloat(&self, now: Time) -> bool {
        now < self.owes_until
    }

    fn judge(&mut self, is_dense: bool) {
        self.verdicts = self.verdicts << 1 | u16::from(is_dense);
    }

    fn is_trusted(&self, now: Time) -> bool {
        self.verdicts.count_zeros() <= MAX_SPARSE && now >= self.distrusted_until
    }

    pub fn is_growing(&self, now: Time) -> bool {
        self.overall.in_a_period(now, GIGABYTE_TIME) > Bytes::ZERO
    }

    pub fn is_dense(&self, now: Time) -> bool {
        self.is_trusted(now) && self.is_growing(now)
    }

    pub fn fills_gigabytes(&self, now: Time) -> bool {
        self.overall.in_a_period(now, GIGABYTE_TIME) >= Bytes::GIGABYTE
    }

    /// What it will add before a change of plan can take hold.
    pub fn forecast(&self, now: Time) -> Bytes {
        self.lately.in_a_period(now, REGION_TIME) * 2
    }
}
