//! How fast a front moves, and when to look at it again.

use std::time::Duration;

use crate::time::Time;

/// A front that has not moved for this long has stopped.
pub(super) const STALL_TIME: Duration = Duration::from_secs(1);
/// A shorter pause may be a time slice that the program has lost.
const MIN_REST: Duration = Duration::from_millis(20);
const MIN_INTERVAL: Duration = Duration::from_micros(250);
/// A front that rests between bursts, as under a copying collector, is looked at in time to catch
/// the next burst within this many regions, but no more often than `MIN_REST_INTERVAL`.
const BURST_STEPS: u32 = 8;
const MIN_REST_INTERVAL: Duration = Duration::from_millis(5);

#[derive(Debug)]
pub(super) struct Pace {
    /// The time that a region takes: on average, and in the recent bursts. `None` before any move.
    step: Option<(Duration, Duration)>,
    moved_at: Time,
    stalls_at: Time,
}

impl Pace {
    pub fn new(now: Time, time_to_move: Duration) -> Self {
        Self { step: None, moved_at: now, stalls_at: now + time_to_move }
    }

    pub fn moved(&mut self, steps: u32, now: Time) {
        let last = self.rest(now).min(STALL_TIME) / steps;
        let (average, burst) = self.step.unwrap_or((last, last));
        let average = (average + last) / 2;
        self.step = Some((average, average.min(burst + burst / 8)));
        self.moved_at = now;
        self.stalls_at = now + STALL_TIME;
    }

    /// A front that slows down shows it before it moves.
    pub fn per_region(&self, now: Time) -> Option<Duration> {
        Some(self.step?.0.max(self.rest(now)).min(STALL_TIME))
    }

    pub fn rest(&self, now: Time) -> Duration {
        now.since(self.moved_at)
    }

    /// Whether it has not moved for several times as long as a region used to take.
    pub fn is_resting(&self, now: Time) -> bool {
        let usual = self.step.map_or(Duration::ZERO, |(average, _)| average);
        self.rest(now) > MIN_REST.max(usual * 4)
    }

    pub fn has_stalled(&self, now: Time) -> bool {
        now >= self.stalls_at
    }

    pub fn next_look(&self, is_served: bool, now: Time) -> Time {
        let mut interval = self.per_region(now).map_or(self.rest(now), |it| it / 2);
        if let Some((_, burst)) = self.step.filter(|_| is_served) {
            interval = interval.min((burst * BURST_STEPS).max(MIN_REST_INTERVAL));
        }
        self.stalls_at.min(now + interval.max(MIN_INTERVAL))
    }
}
