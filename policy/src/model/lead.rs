//! The fronts at which a process grows, and its lead: the huge pages made ahead of them.

use std::mem;
use std::time::Duration;

use hugepaged_types::{
    ActionResult, Bytes, GrowthSample, PAGES_PER_REGION, Region, RegionSample, ScanResult,
};
use smart_default::SmartDefault;

use super::front::{Direction, Findings, Front, MAX_GAP};
use super::growth::MAX_HOLES;
use super::pace::{Pace, STALL_TIME};
use super::regions::RegionTable;
use crate::time::{Backoff, Time};

const MAX_FRONTS: usize = 8;
/// In a process's first scan all memory is new, so only a front that moves at once is followed.
const FIRST_TIME_TO_MOVE: Duration = Duration::from_millis(10);
/// Looks that keep taking this long, as among very many mappings, cost more than a lead saves.
const SLOW_LOOK: Duration = Duration::from_millis(10);
const MAX_SLOW_LOOKS: u8 = 3;
/// The waste that a new process is allowed, and the most that earlier use can make up for.
const FIRST_CREDIT: Bytes = Bytes::mib(48);
const MAX_CREDIT: Bytes = Bytes::mib(128);

#[derive(Debug, SmartDefault)]
pub(crate) struct Lead {
    fronts: Vec<Front>,
    pub next_look: Time,
    pub looked_at: Time,
    slow_looks: u8,
    /// The last look has not been acted on yet.
    pub is_fresh: bool,
    /// A front has wanted more than there was room for.
    pub is_cramped: bool,
    /// As of the last look, some front would be outrun during a long request.
    pub is_racing: bool,
    /// What making one huge page has taken lately.
    #[default(Duration::from_micros(300))]
    cost: Duration,
    /// The huge pages that the process has used, less twice what it has left empty.
    #[default(FIRST_CREDIT)]
    credit: Bytes,
    /// The credit has run out.
    pub wasted: Backoff,
}

fn is_dense(sample: &RegionSample) -> bool {
    !sample.huge && sample.exclusion.is_none() && sample.holes() <= MAX_HOLES
}

/// The steps from `origin` to other memory, past the regions that the program may be filling.
fn room_ahead<'a>(
    origin: Region,
    ahead: impl Iterator<Item = &'a RegionSample>,
    to_edge: u64,
    is_new: impl Fn(Region) -> bool,
) -> u64 {
    let distance = |sample: &RegionSample| sample.region.0.abs_diff(origin.0);
    let is_current = |sample: &&RegionSample| {
        !sample.huge
            && (distance(sample) == 1 || (distance(sample) <= MAX_GAP + 1 && is_new(sample.region)))
    };
    ahead.into_iter().find(|sample| !is_current(sample)).map_or(to_edge, distance)
}

/// The ends of dense runs that have filled since the last scan, and have empty regions beyond them.
/// To be called before the scan is merged into `known`.
pub(super) fn find_fronts(
    scan: &ScanResult,
    known: &RegionTable,
) -> Vec<(Region, Direction, (u64, u64))> {
    let was_dense = |region| {
        known.find(region).is_some_and(|it| known.get(it).resident + MAX_HOLES >= PAGES_PER_REGION)
    };
    let is_new = |region| known.find(region).is_none();
    let (mut found, mut start) = (Vec::new(), 0);
    let is_same_run = |low: &RegionSample, high: &RegionSample| {
        low.region.next() == high.region && is_dense(low) && is_dense(high)
    };
    for run in scan.regions.chunk_by(is_same_run) {
        let (below, above) = (&scan.regions[..start], &scan.regions[start + run.len()..]);
        start += run.len();
        if !is_dense(&run[0]) {
            continue;
        }
        let (lowest, highest) = (run[0].region, run[run.len() - 1].region);
        let up = room_ahead(highest, above.iter(), scan.span.end.0 - highest.0, is_new);
        let down = room_ahead(lowest, below.iter().rev(), lowest.0 + 1 - scan.span.start.0, is_new);
        for (origin, direction, end) in
            [(highest, Direction::Up, up), (lowest, Direction::Down, down)]
        {
            if end > 2 && !was_dense(origin) {
                found.push((origin, direction, (run.len() as u64, end)));
            }
        }
    }
    found
}

impl Lead {
    /// The longest runs go first, where there is no room for all.
    pub(super) fn add_fronts(
        &mut self,
        mut found: Vec<(Region, Direction, (u64, u64))>,
        is_first_scan: bool,
        now: Time,
    ) {
        let time_to_move = if is_first_scan { FIRST_TIME_TO_MOVE } else { STALL_TIME };
        found.sort_by_key(|&(_, _, (dense, _))| std::cmp::Reverse(dense));
        for (origin, direction, extent) in found {
            let is_known = self.fronts.iter().any(|front| front.covers(origin, direction));
            if !is_known && !self.wasted.is_waiting(now) && self.make_room(now) {
                self.fronts.push(Front::new(
                    origin,
                    direction,
                    extent,
                    Pace::new(now, time_to_move),
                ));
                self.next_look = now;
            }
        }
    }

    /// Drops the front that has rested longest with nothing at stake, if there are too many.
    fn make_room(&mut self, now: Time) -> bool {
        if self.fronts.len() == MAX_FRONTS {
            self.is_cramped = true;
            let rests = self.fronts.iter().map(|front| front.spare_for(now)).enumerate();
            if let Some((index, Some(_))) = rests.max_by_key(|&(_, rest)| rest) {
                self.fronts.swap_remove(index);
            }
        }
        self.fronts.len() < MAX_FRONTS
    }

    pub fn has_fronts(&self) -> bool {
        !self.fronts.is_empty()
    }

    /// Whether its past fronts have a bearing on the next.
    pub fn has_history(&self) -> bool {
        self.credit != FIRST_CREDIT || self.wasted.has_failed()
    }

    /// Whether the region is a huge page that the program may not have reached or filled yet.
    pub fn holds(&self, region: Region) -> bool {
        self.fronts.iter().any(|front| front.holds(region))
    }

    pub fn at_risk(&self) -> Bytes {
        self.fronts.iter().map(Front::at_risk).sum()
    }

    /// In address order.
    pub fn watched(&self) -> Vec<Region> {
        let mut regions: Vec<_> = self.fronts.iter().flat_map(Front::watched).collect();
        regions.sort_unstable();
        regions.dedup();
        regions
    }

    /// The regions to make huge, in the order in which the program will reach them.
    pub fn wanted(&self, now: Time) -> Vec<Region> {
        let mut wanted: Vec<_> =
            self.fronts.iter().flat_map(|front| front.wanted(self.cost, now)).collect();
        wanted.sort_unstable();
        wanted.into_iter().map(|(_, region)| region).collect()
    }

    /// Returns false if the front that asked for it has been dropped since.
    pub fn note_attempt(&mut self, result: &ActionResult, now: Time) -> bool {
        let is_made = result.outcome.is_ok();
        // A quick refusal says nothing about the cost.
        if is_made || result.took > self.cost {
            self.cost = (self.cost * 3 + result.took.min(STALL_TIME)) / 4;
        }
        self.next_look = now;
        self.fronts.iter_mut().any(|front| front.note_attempt(result.region, is_made))
    }

    /// Takes a look's samples. Every front ends unless `may_go_on`.
    pub fn follow(&mut self, samples: &[GrowthSample], may_go_on: bool, now: Time) -> Findings {
        let is_slow = now.since(self.looked_at) > SLOW_LOOK && !samples.is_empty();
        self.slow_looks = if is_slow { self.slow_looks.saturating_add(1) } else { 0 };
        let is_too_costly = self.slow_looks >= MAX_SLOW_LOOKS;
        let mut found = Findings::default();
        self.fronts.retain_mut(|front| {
            if front.follow(samples, now, &mut found) && may_go_on && !is_too_costly {
                return true;
            }
            front.close(samples, &mut found);
            false
        });
        let (credit, waste) = (self.credit + found.used, found.holes * 2);
        self.credit = credit.saturating_sub(waste).min(MAX_CREDIT);
        if waste > credit || is_too_costly {
            self.wasted.fail(now);
        } else if self.credit == MAX_CREDIT {
            self.wasted.succeed(now);
        }
        if mem::take(&mut self.is_cramped) {
            self.fronts.iter_mut().for_each(|front| front.make_way(samples, now, &mut found));
        }
        self.is_fresh = true;
        self.is_racing = self.fronts.iter().any(|front| front.is_fast(now));
        self.next_look = self.fronts.iter().map(|front| front.next_look(now)).min().unwrap_or(now);
        found
    }
}
