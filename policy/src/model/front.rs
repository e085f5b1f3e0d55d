//! One edge of a mapping that is being filled in order, and the huge pages made ahead of it.
//!
//! A huge page takes no more faults, so its accessed bit shows when the program arrives, and its
//! zero pages show what the program left out. A program may also write zeroes. Only a full region
//! of base pages with zeroes in it can prove that.

use std::collections::BTreeSet;
use std::time::Duration;

use hugepaged_types::{Bytes, GrowthSample, PAGES_PER_REGION, Region};

use super::growth::MAX_HOLES;
use super::pace::Pace;
use crate::time::Time;

/// The dense regions that earn a front its first huge page.
const MIN_DENSE: u64 = 4;
/// The regions that are watched ahead of a front, and so the longest lead.
const MAX_LEAD: u64 = 16;
const MIN_LEAD: u64 = 2;
/// A lead lasts this long at the front's pace, which outlasts a time slice or another request.
const LEAD_TIME: Duration = Duration::from_millis(20);
/// Threads fill neighbouring regions together, so a region is final only this far behind the front.
const FINAL_LAG: u64 = 2;
/// An allocator may map blocks downward and fill each upward. That leaves a gap behind the front,
/// of up to this many regions for a block of 16 MiB.
pub(super) const MAX_GAP: u64 = 7;
/// A heap that is extended in pieces shows an empty region only now and then. A front ends once it
/// has moved this far without one.
const MAX_BLIND_STEPS: u64 = 4;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Direction {
    Up,
    Down,
}

/// What looks at the fronts have settled about their huge pages.
#[derive(Debug, Default)]
pub(crate) struct Findings {
    /// Huge pages that the program has passed, and those of them that it has filled.
    pub used: Bytes,
    pub filled: Vec<Region>,
    /// Huge pages that it never reached.
    pub unused: Vec<Region>,
    /// The zero pages to count as filled holes, with those of `unused`.
    pub holes: Bytes,
}

/// Regions are numbered in steps from the origin, so both directions share one logic.
#[derive(Debug)]
pub(super) struct Front {
    origin: Region,
    direction: Direction,
    /// The farthest step that the program has touched, and the number that it has touched.
    position: u64,
    reached: Option<u64>,
    pace: Pace,
    /// It has crossed all that the last look watched, and may have gone farther.
    is_out_of_sight: bool,
    /// The first step that is not judged yet, and the first that belongs to other memory.
    judged: u64,
    end: u64,
    /// How far behind `position` a step is final.
    lag: u64,
    /// The first empty step that the program has skipped. Once that has filled, gaps are made huge.
    first_gap: Option<u64>,
    /// The empty steps that could be huge, as of the last look, by their distance from the program.
    vacant: Vec<(u32, u64)>,
    /// The position at which the last of those was seen.
    sighted_at: u64,
    /// The steps that were tried, and of those our huge pages, until they are judged.
    tried: BTreeSet<u64>,
    made: BTreeSet<u64>,
    last_tried: Option<u64>,
    dense: u64,
    /// Zero pages in our judged huge pages, which may be holes, and those huge pages since the first.
    doubt: Bytes,
    doubted: u64,
}

impl Front {
    /// `origin` is the last of `dense` dense regions, and other memory begins `end` steps from it.
    pub fn new(origin: Region, direction: Direction, (dense, end): (u64, u64), pace: Pace) -> Self {
        Self {
            origin,
            direction,
            position: 0,
            reached: None,
            pace,
            is_out_of_sight: false,
            judged: 1,
            end,
            lag: FINAL_LAG,
            first_gap: None,
            vacant: Vec::new(),
            sighted_at: 0,
            tried: BTreeSet::new(),
            made: BTreeSet::new(),
            last_tried: None,
            dense,
            doubt: Bytes::ZERO,
            doubted: 0,
        }
    }

    fn region(&self, step: u64) -> Region {
        Region(match self.direction {
            Direction::Up => self.origin.0 + step,
            Direction::Down => self.origin.0 - step,
        })
    }

    fn step(&self, region: Region) -> Option<u64> {
        match self.direction {
            Direction::Up => region.0.checked_sub(self.origin.0),
            Direction::Down => self.origin.0.checked_sub(region.0),
        }
    }

    fn horizon(&self) -> u64 {
        self.end.min(self.position + 1 + MAX_LEAD)
    }

    /// Whether a front at `origin` would be this one again.
    pub fn covers(&self, origin: Region, direction: Direction) -> bool {
        direction == self.direction && self.step(origin).is_some_and(|step| step < self.horizon())
    }

    pub fn holds(&self, region: Region) -> bool {
        self.step(region).is_some_and(|step| self.made.contains(&step))
    }

    pub fn watched(&self) -> impl Iterator<Item = Region> {
        // Other memory may have appeared between the program and our huge pages.
        let end = self.made.last().map_or(0, |last| last + 1).max(self.horizon());
        (self.judged.min(self.position)..end).map(|step| self.region(step))
    }

    /// What may turn out to be bloat.
    pub fn at_risk(&self) -> Bytes {
        Bytes::regions(self.made.len() as u64) + self.doubt
    }

    /// How long it has rested, if it does so with nothing at stake.
    pub fn spare_for(&self, now: Time) -> Option<Duration> {
        (self.pace.is_resting(now) && self.at_risk() == Bytes::ZERO).then(|| self.pace.rest(now))
    }

    fn is_served(&self) -> bool {
        self.last_tried.is_some_and(|step| self.position <= step + MAX_LEAD)
    }

    pub fn next_look(&self, now: Time) -> Time {
        if self.is_out_of_sight { now } else { self.pace.next_look(self.is_served(), now) }
    }

    /// Whether a request that takes some milliseconds would let the program outrun its lead.
    pub fn is_fast(&self, now: Time) -> bool {
        self.is_served() && self.pace.per_region(now).is_some_and(|pace| pace < LEAD_TIME)
    }

    /// The regions to make huge, each with the time until the program is there. `cost` is the time
    /// that one takes. Those that it would reach first are skipped, as a collapse of the region
    /// that the program is in fails, and slows it.
    pub fn wanted(&self, cost: Duration, now: Time) -> Vec<(Duration, Region)> {
        let is_due = self.dense >= MIN_DENSE && !self.pace.is_resting(now);
        let Some(pace) = self.pace.per_region(now).filter(|_| is_due) else {
            return Vec::new();
        };
        let lead = u128::from(MIN_LEAD) + LEAD_TIME.as_micros() / pace.as_micros().max(1);
        let lead = u32::try_from(lead.min((MIN_LEAD + self.dense / 4).into())).unwrap_or(u32::MAX);
        let (mut wanted, mut done_in) = (Vec::new(), cost);
        for &(distance, step) in self.vacant.iter().filter(|(_, step)| !self.tried.contains(step)) {
            // The program may be near the end of the region that it is in.
            if distance <= lead && pace * (distance - 1) + pace / 4 >= done_in {
                wanted.push((pace * distance, self.region(step)));
                done_in += cost;
            }
        }
        wanted
    }

    /// Returns whether the region was this front's. No region is tried twice.
    pub fn note_attempt(&mut self, region: Region, is_made: bool) -> bool {
        let is_vacant = |step: &u64| self.vacant.iter().any(|(_, vacant)| vacant == step);
        let Some(step) = self.step(region).filter(is_vacant) else { return false };
        self.tried.insert(step);
        self.last_tried = Some(step);
        self.made.extend(is_made.then_some(step));
        true
    }

    /// Takes a look's samples, which are in address order. Returns false if the front has ended.
    pub fn follow(&mut self, samples: &[GrowthSample], now: Time, found: &mut Findings) -> bool {
        let is_intact =
            self.made.iter().all(|&it| self.sample(it, samples).is_some_and(|it| it.huge));
        if !is_intact || self.sample(self.position, samples).is_none_or(|it| it.resident == 0) {
            return false;
        }
        self.advance(samples, now);
        let has_prospects = self.position <= self.sighted_at + MAX_BLIND_STEPS;
        self.judge(samples, found) && !self.pace.has_stalled(now) && has_prospects
    }

    fn sample(&self, step: u64, samples: &[GrowthSample]) -> Option<GrowthSample> {
        let index = samples.binary_search_by_key(&self.region(step), |sample| sample.region);
        index.ok().map(|index| samples[index])
    }

    fn advance(&mut self, samples: &[GrowthSample], now: Time) {
        let horizon = self.horizon();
        let (mut touched, mut empty) = (Vec::new(), Vec::new());
        for step in self.judged..horizon {
            let Some(sample) = self.sample(step, samples) else { break };
            match (self.made.contains(&step), sample) {
                (true, GrowthSample { is_touched: false, .. }) => {}
                (false, GrowthSample { huge: true, .. }) if step > self.position => {
                    self.end = step;
                    break;
                }
                (false, GrowthSample { resident: 0, .. }) => empty.push(step),
                _ => touched.push(step),
            }
        }
        self.position = touched.last().map_or(self.position, |&last| last.max(self.position));
        self.is_out_of_sight = self.position + 1 == horizon && horizon < self.end;
        if self.is_out_of_sight || !(empty.is_empty() && self.made.is_empty()) {
            self.sighted_at = self.position;
        }
        let reached = self.judged + touched.len() as u64;
        let before = self.reached.unwrap_or(reached);
        self.reached = Some(reached.max(before));
        if let Ok(steps @ 1..) = u32::try_from(reached.saturating_sub(before)) {
            self.pace.moved(steps, now);
        }
        self.note_empty(&empty, &touched);
    }

    /// The program fills a gap from its far side, before it goes on.
    fn note_empty(&mut self, empty: &[u64], touched: &[u64]) {
        let (gaps, ahead) = empty.split_at(empty.partition_point(|&step| step < self.position));
        if let Some(&first) = gaps.first().filter(|&&step| self.position - step <= MAX_GAP) {
            self.first_gap.get_or_insert(first);
            self.lag = self.lag.max(FINAL_LAG + self.position - first);
        }
        let do_gaps_fill = self.first_gap.is_some_and(|step| step < self.judged);
        let gaps = gaps.iter().filter(|_| do_gaps_fill).map(|&step| {
            (touched.iter().find(|&&it| it > step).unwrap_or(&self.position) - step, step)
        });
        let ahead = ahead.iter().map(|&step| (step - self.position, step));
        let narrow = |(distance, step)| (u32::try_from(distance).unwrap_or(u32::MAX), step);
        self.vacant = gaps.chain(ahead).map(narrow).collect();
        self.vacant.sort_unstable();
    }

    /// Judges the regions that the program has passed. Returns false if it has turned sparse.
    fn judge(&mut self, samples: &[GrowthSample], found: &mut Findings) -> bool {
        while self.judged <= self.position {
            let step = self.judged;
            let is_final = step + self.lag <= self.position;
            let Some(sample) = self.sample(step, samples) else { return false };
            if self.made.contains(&step) {
                let zeroes = zeroes_in(sample);
                if zeroes > Bytes::ZERO && !is_final {
                    break;
                }
                self.made.remove(&step);
                found.used += Bytes::REGION;
                self.doubt += zeroes;
                if self.doubt == Bytes::ZERO {
                    found.filled.push(sample.region);
                } else {
                    self.doubted += 1;
                }
            } else if sample.resident < PAGES_PER_REGION && !is_final {
                break;
            } else if sample.resident + MAX_HOLES < PAGES_PER_REGION {
                return false;
            } else if !sample.huge && self.is_doubt_explained_by(sample) {
                self.doubt = Bytes::ZERO;
                self.doubted = 0;
            }
            self.tried.remove(&step);
            self.dense += 1;
            self.judged += 1;
        }
        true
    }

    /// Whether the program has written zeroes into these base pages at half the doubtful rate or more.
    fn is_doubt_explained_by(&self, sample: GrowthSample) -> bool {
        sample.zeroes.is_some_and(|zeroes| Bytes::pages(zeroes) * 2 * self.doubted >= self.doubt)
    }

    /// A front that rests gives up its lead.
    pub fn make_way(&mut self, samples: &[GrowthSample], now: Time, found: &mut Findings) {
        if self.pace.is_resting(now) {
            self.give_up_from(self.position + 1, samples, found);
        }
    }

    pub fn close(&mut self, samples: &[GrowthSample], found: &mut Findings) {
        found.holes += self.doubt;
        self.give_up_from(0, samples, found);
    }

    /// A huge page that has gone may have moved, with all its holes.
    fn give_up_from(&mut self, first: u64, samples: &[GrowthSample], found: &mut Findings) {
        for step in self.made.split_off(&first) {
            self.tried.remove(&step);
            let sample = self.sample(step, samples).filter(|sample| sample.huge);
            found.holes += sample.map_or(Bytes::REGION, zeroes_in);
            found.unused.extend(sample.filter(|it| !it.is_touched).map(|it| it.region));
        }
    }
}

fn zeroes_in(huge_page: GrowthSample) -> Bytes {
    huge_page.zeroes.map_or(Bytes::REGION, Bytes::pages)
}
