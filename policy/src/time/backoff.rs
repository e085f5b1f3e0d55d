//! Delays that grow with each failure.

use std::time::Duration;

use super::Time;

const FIRST_DELAY: Duration = Duration::from_secs(1);

/// The failures of one object, such as a region. The wait is 1 s, 4 s, 16 s, and so on to an hour.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Failures(u8);

impl Failures {
    /// Counts a failure, and returns the wait that follows it.
    pub fn add(&mut self) -> Duration {
        self.add_costly(0)
    }

    /// As [`Self::add`], where an attempt is so costly that the first `skipped` waits are too short.
    pub fn add_costly(&mut self, skipped: u8) -> Duration {
        self.0 = self.0.max(skipped).saturating_add(1);
        self.delay()
    }

    pub fn delay(self) -> Duration {
        let factor = 4u32.saturating_pow(u32::from(self.0.saturating_sub(1)));
        (FIRST_DELAY * factor).min(Duration::from_secs(3600))
    }

    /// The wait that one more failure would bring.
    pub fn next_delay(mut self) -> Duration {
        self.add()
    }

    pub fn any(self) -> bool {
        self.0 > 0
    }

    pub fn reset(&mut self) {
        self.0 = 0;
    }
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
        if self.is_waiting(now) {
            return None;
        }
        let delay = FIRST_DELAY * 2u32.pow(self.failures);
        self.failures = (self.failures + 1).min(7);
        self.until = now + delay;
        Some(delay)
    }

    /// Recovers one step at a time, so that a rare success does not restart a storm of attempts.
    pub fn succeed(&mut self, now: Time) {
        if !self.is_waiting(now) {
            self.failures = self.failures.saturating_sub(1);
        }
    }

    pub fn is_waiting(&self, now: Time) -> bool {
        now < self.until
    }

    pub fn until(&self) -> Time {
        self.until
    }

    pub fn has_failed(&self) -> bool {
        self.failures > 0
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn cool_downs_grow_to_a_cap() {
        let seconds = [1, 2, 3, 7, u8::MAX].map(|failures| Failures(failures).delay().as_secs());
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
