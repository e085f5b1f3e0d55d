//! One edge of a mapping that is being filled in order, and the huge pages made ahead of it.
//!
//! A huge page takes no more faults, so its accessed bit shows when the program arrives, and its
//! zero pages show what the program left out. A program may also write zeroes. Only a full region
//! of base pages with zeroes in it can prove that.

use std::collections::BTreeSet;
use std::mem;
use std::time::Duration;

use hugepaged_types::{Bytes, GrowthSample, PAGES_PER_REGION, Region};

use super::growth::MAX_HOLES;
use crate::time::Time;

/// The dense regions that earn a front its first huge page.
const MIN_DENSE: u64 = 4;
/// The regions that are watched ahead of a front, and so the longest lead.
const MAX_LEAD: u64 = 16;
/// A lead lasts this long at the front's pace, which outlasts a time slice or another request.
const LEAD_TIME: Duration = Duration::from_millis(20);
/// Threads fill neighbouring regions together, so a region is final only this far behind the front.
const FINAL_LAG: u64 = 2;
/// A front that has not moved for this long has stopped.
pub(super) const STALL_TIME: Duration = Duration::from_secs(1);
const MIN_INTERVAL: Duration = Duration::from_micros(250);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Direction {
    Up,
    Down,
}

/// What looks at the fronts have settled about their huge pages.
#[derive(Debug, Default)]
pub(crate) struct Findings {
    /// Huge pages that the program has filled.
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
    /// The farthest step that the program has touched.
    position: u64,
    /// The first step that is not judged yet, the first that is not tried, and the first that
    /// belongs to other memory.
    judged: u64,
    tried: u64,
    end: u64,
    /// The empty steps ahead that could be huge, as of the last look.
    vacant: Vec<u64>,
    /// Our huge pages that are not judged yet.
    made: BTreeSet<u64>,
    dense: u64,
    /// Our huge pages that the program has reached.
    pub used: u64,
    /// Zero pages in those, which may be holes, and the number of huge pages since the first.
    doubt: Bytes,
    doubted: u64,
    /// The time that a step takes. `None` until the front has been seen to move.
    pace: Option<Duration>,
    moved_at: Time,
    stalls_at: Time,
}

impl Front {
    /// `origin` is the last of `dense` dense regions, and other memory begins `end` steps from it.
    pub fn new(
        origin: Region,
        direction: Direction,
        (dense, end): (u64, u64),
        now: Time,
        time_to_move: Duration,
    ) -> Self {
        Self {
            origin,
            direction,
            position: 1,
            judged: 1,
            tried: 0,
            end,
            vacant: Vec::new(),
            made: BTreeSet::new(),
            dense,
            used: 0,
            doubt: Bytes::ZERO,
            doubted: 0,
            pace: None,
            moved_at: now,
            stalls_at: now + time_to_move,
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

    /// A front that slows down shows it before it moves.
    fn pace(&self, now: Time) -> Option<Duration> {
        Some(self.pace?.max(now.since(self.moved_at)).min(STALL_TIME))
    }

    pub fn next_look(&self, now: Time) -> Time {
        let pace = self.pace(now).unwrap_or(now.since(self.moved_at).saturating_mul(2));
        self.stalls_at.min(now + (pace / 2).max(MIN_INTERVAL))
    }

    /// Whether a request that takes some milliseconds would let the program outrun its lead.
    pub fn is_fast(&self, now: Time) -> bool {
        let is_served = self.tried > 0 && self.position < self.tried + MAX_LEAD;
        is_served && self.pace(now).is_some_and(|pace| pace < LEAD_TIME)
    }

    /// The regions to make huge, each with the time until the program is there. `cost` is the time
    /// that one takes. Those that it would reach first are skipped, as a collapse of the region
    /// that the program is in fails, and slows it.
    pub fn wanted(&self, cost: Duration, now: Time) -> Vec<(Duration, Region)> {
        let Some(pace) = self.pace(now).filter(|_| self.dense >= MIN_DENSE) else {
            return Vec::new();
        };
        let lead = 2 + LEAD_TIME.as_micros() / pace.as_micros().max(1);
        let lead = u32::try_from(lead.min(self.dense.into())).unwrap_or(u32::MAX);
        let (mut wanted, mut done_in) = (Vec::new(), cost);
        for &step in self.vacant.iter().filter(|&&step| step >= self.tried) {
            let distance = u32::try_from(step - self.position).unwrap_or(u32::MAX);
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
        let Some(step) = self.step(region).filter(|step| self.vacant.contains(step)) else {
            return false;
        };
        self.tried = self.tried.max(step + 1);
        self.made.extend(is_made.then_some(step));
        true
    }

    /// Takes a look's samples, which are in address order. Returns false if the front has ended.
    pub fn follow(&mut self, samples: &[GrowthSample], now: Time, found: &mut Findings) -> bool {
        let is_intact =
            self.made.iter().all(|&it| self.sample(it, samples).is_some_and(|it| it.huge));
        let has_origin_left = self.pace.is_some()
            && self.sample(self.position, samples).is_none_or(|sample| sample.resident == 0);
        if !is_intact || has_origin_left {
            return false;
        }
        self.advance(samples, now);
        let has_prospects = self.used > 0 || !(self.vacant.is_empty() && self.made.is_empty());
        let is_out_of_sight = self.moved_at == now && self.is_at_last_watched(samples);
        self.judge(samples, found) && now < self.stalls_at && (has_prospects || is_out_of_sight)
    }

    fn sample(&self, step: u64, samples: &[GrowthSample]) -> Option<GrowthSample> {
        let index = samples.binary_search_by_key(&self.region(step), |sample| sample.region);
        index.ok().map(|index| samples[index])
    }

    /// Whether the program has crossed all that was watched, and may have gone farther.
    fn is_at_last_watched(&self, samples: &[GrowthSample]) -> bool {
        self.position + 1 < self.end && self.sample(self.position + 1, samples).is_none()
    }

    fn advance(&mut self, samples: &[GrowthSample], now: Time) {
        let before = self.position;
        self.vacant.clear();
        for step in before + 1..self.horizon() {
            let Some(sample) = self.sample(step, samples) else { break };
            match (self.made.contains(&step), sample) {
                (true, GrowthSample { is_touched: false, .. }) => {}
                (false, GrowthSample { huge: true, .. }) => {
                    self.end = step;
                    break;
                }
                (false, GrowthSample { resident: 0, .. }) => self.vacant.push(step),
                _ => {
                    self.position = step;
                    self.vacant.clear();
                }
            }
        }
        if let Ok(steps @ 1..) = u32::try_from(self.position - before) {
            let pace = now.since(self.moved_at).min(STALL_TIME) / steps;
            self.pace = Some(self.pace.map_or(pace, |earlier| (earlier + pace) / 2));
            self.moved_at = now;
            self.stalls_at = now + STALL_TIME;
        }
    }

    /// Judges the regions that the program has passed. Returns false if it has turned sparse.
    fn judge(&mut self, samples: &[GrowthSample], found: &mut Findings) -> bool {
        while self.judged <= self.position {
            let step = self.judged;
            let is_final = step + FINAL_LAG <= self.position;
            let Some(sample) = self.sample(step, samples) else { return false };
            if self.made.contains(&step) {
                let zeroes = zeroes_in(sample);
                if zeroes > Bytes::ZERO && !is_final {
                    break;
                }
                self.made.remove(&step);
                self.used += 1;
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
            self.dense += 1;
            self.judged += 1;
        }
        true
    }

    /// Whether the program has written zeroes into these base pages at half the doubtful rate or more.
    fn is_doubt_explained_by(&self, sample: GrowthSample) -> bool {
        sample.zeroes.is_some_and(|zeroes| Bytes::pages(zeroes) * 2 * self.doubted >= self.doubt)
    }

    /// Hands over what is left. A huge page that has gone may have moved, with all its holes.
    pub fn close(&mut self, samples: &[GrowthSample], found: &mut Findings) -> Bytes {
        let mut holes = self.doubt;
        for step in mem::take(&mut self.made) {
            let sample = self.sample(step, samples).filter(|sample| sample.huge);
            holes += sample.map_or(Bytes::REGION, zeroes_in);
            found.unused.extend(sample.filter(|it| !it.is_touched).map(|it| it.region));
        }
        found.holes += holes;
        holes
    }
}

fn zeroes_in(huge_page: GrowthSample) -> Bytes {
    huge_page.zeroes.map_or(Bytes::REGION, Bytes::pages)
}
