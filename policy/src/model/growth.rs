//! How fast a process grows, and whether it fills what it touches.
//!
//! A few of its new regions are sampled. On base pages, the resident pages show the density. In a
//! huge page, the zero pages do.

use std::mem;
use std::time::Duration;

use hugepaged_types::{Bytes, Footprint, Node, Region, ScanResult, ZeroCount};

use super::regions::RegionTable;
use crate::interface::Bloat;
use crate::time::{Failures, Time};

const MAX_SAMPLES: usize = u16::BITS as usize;
/// The time that a process has to fill a region, and a gigabyte. Growth ends after the latter.
const REGION_TIME: Duration = Duration::from_secs(1);
const GIGABYTE_TIME: Duration = Duration::from_secs(30);
/// Time enough for the last faults under a grant to be seen, and their bloat to be taken back.
const DEBT_TIME: Duration = Duration::from_secs(60);
/// The holes of a dense region: the 2% by which a process may grow by default.
pub(super) const MAX_HOLES: u16 = 10;
/// Sparse regions among the last samples. One may be the region where the process stopped growing.
const MAX_SPARSE: u32 = 2;

#[derive(Debug)]
struct DensitySample {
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
    samples: Vec<DensitySample>,
    /// A bit for each of the last samples, set if it was dense.
    dense_bits: u16,
    lately: Tally,
    overall: Tally,
    failures: Failures,
    distrusted_until: Time,
    /// Where its next memory is likely to come from.
    pub node: Option<Node>,
    owes_until: Time,
    /// A huge page in locked memory cannot be split, so its holes would stay.
    grows_locked: bool,
    /// A scan has changed whether it counts as dense, and nobody has acted on that yet.
    pub has_new_verdict: bool,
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
            self.has_baseline = scan.span.end == Region::END;
            return;
        }
        let was_dense = self.is_dense(now);
        self.grows_locked |= new.iter().any(|it| it.locked && it.exclusion.is_none());
        let grown = Bytes::regions(new.len() as u64);
        self.lately.add(grown, now, REGION_TIME);
        self.overall.add(grown, now, GIGABYTE_TIME);

        let room = MAX_SAMPLES - self.samples.len();
        let spread = new.iter().step_by(new.len().div_ceil(room.max(1)).max(1)).take(room);
        self.samples.extend(spread.map(|sample| DensitySample {
            region: sample.region,
            due: now + if sample.gigantic { GIGABYTE_TIME } else { REGION_TIME },
        }));
        for sampled in mem::take(&mut self.samples) {
            let found = scan.regions.binary_search_by_key(&sampled.region, |s| s.region);
            match found.map(|index| scan.regions[index]) {
                Err(_) if scan.span.contains(sampled.region) => {}
                Ok(sample) if !sample.huge && sample.holes() <= MAX_HOLES => {
                    self.note_density(true)
                }
                Ok(sample) if !sample.huge && now >= sampled.due => self.note_density(false),
                _ => self.samples.push(sampled),
            }
        }
        self.has_new_verdict |= self.is_dense(now) != was_dense;
    }

    /// When the first sampled region that is huge has had its time to fill.
    pub fn huge_sample_due(&self, regions: &RegionTable) -> Option<Time> {
        let huge = self.samples.iter().filter(|sample| regions.is_huge(sample.region));
        huge.map(|sample| sample.due).min()
    }

    /// Takes the sampled regions that are huge and have had their time.
    pub fn take_huge_samples(&mut self, regions: &RegionTable, now: Time) -> Vec<Region> {
        let due = self.samples.extract_if(.., |it| now >= it.due && regions.is_huge(it.region));
        due.map(|sample| sample.region).collect()
    }

    pub fn note_zeroes(
        &mut self,
        counts: &[ZeroCount],
        was_granted: bool,
        bloat: &Bloat,
        now: Time,
    ) {
        let was_trusted = self.is_trusted(now);
        for count in counts.iter().filter(|count| count.pages.is_ok()) {
            self.note_density(bloat.in_page(count).is_none());
        }
        if was_granted && was_trusted && !self.is_trusted(now) {
            // A program that writes zeroes looks dense on base pages, and would be granted again.
            self.distrusted_until = now + self.failures.add_costly(3);
            self.owes_until = now + DEBT_TIME;
        }
    }

    /// Whether huge faults have bloated the process a short while ago.
    pub fn owes_bloat(&self, now: Time) -> bool {
        now < self.owes_until
    }

    fn note_density(&mut self, is_dense: bool) {
        self.dense_bits = self.dense_bits << 1 | u16::from(is_dense);
    }

    /// Whether no dense growth would earn it huge faults.
    pub fn is_distrusted(&self, now: Time) -> bool {
        self.grows_locked || now < self.distrusted_until
    }

    fn is_trusted(&self, now: Time) -> bool {
        self.dense_bits.count_zeros() <= MAX_SPARSE && !self.is_distrusted(now)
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

    /// What the process will add before a change of plan can take hold.
    pub fn forecast(&self, now: Time) -> Bytes {
        self.lately.in_a_period(now, REGION_TIME) * 2
    }
}
