//! Delays that grow with each failure.

use std::time::Duration;

use crate::Time;

const FIRST_DELAY: Duration = Duration::from_secs(1);

/// How long a region rests after its `strikes`-th setback: 1 s, 4 s, 16 s, and so on to an hour.
pub(crate) fn cool_down(strikes: u8) -> Duration {
    let factor = 4u32.saturating_pow(u32::from(strikes.saturating_sub(1)));
    (FIRST_DELAY * factor).min(Duration::from_secs(3600))
}

/// Holds back a whole activity: 1 s, 2 s, 4 s, and so on to two minutes.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Backoff {
    failures: u32,
    until: Time,
}

impl Backoff {
    /// Returns the delay, unless this failure belongs to an attempt that is already counted.
    pub fn fail(&mut self, now: Time) -> Option<Duration> {
        if self.holds(now) {
            return None;
        }
        let delay = FIRST_DELAY * 2u32.pow(self.failures);
        self.failures = (self.failures + 1).min(7);
        self.until = now + delay;
        Some(delay)
    }

    /// Recovers one step at a time, so that a rare success does not restart a storm of attempts.
    pub fn succeed(&mut self, now: Time) {
        if !self.holds(now) {
            self.failures = self.failures.saturating_sub(1);
        }
    }

    pub fn holds(&self, now: Time) -> bool {
        now < self.until
    }

    pub fn until(&self) -> Time {
        self.until
    }

    pub fn is_wary(&self) -> bool {
        self.failures > 0
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn cool_downs_grow_to_a_cap() {
        let seconds = [1, 2, 3, 7, u8::MAX].map(|strikes| cool_down(strikes).as_secs());
        assert_eq!(seconds, [1, 4, 16, 3600, 3600]);
    }

    #[test]
    fn failures_of_one_attempt_count_once() {
        let mut backoff = Backoff::default();
        let start = Time::default();
        assert_eq!(backoff.fail(start), Some(FIRST_DELAY));
        assert_eq!(backoff.fail(start), None);
        assert_eq!(backoff.fail(start + FIRST_DELAY), Some(FIRST_DELAY * 2));
    }
}
