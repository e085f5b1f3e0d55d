//! Time as the caller reports it, and the delays and rates that are measured in it.

mod backoff;
mod rate;

use std::ops::Add;
use std::time::Duration;

pub(crate) use backoff::{Backoff, Failures};
pub(crate) use rate::{DutyCycle, Rate};

/// Monotonic time since an origin of the caller's choice.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Time(pub Duration);

impl Time {
    /// Before any other time, so whatever is due then is due now.
    pub(crate) const ALWAYS: Self = Self(Duration::ZERO);

    pub fn since(self, earlier: Self) -> Duration {
        self.0.saturating_sub(earlier.0)
    }
}

impl Add<Duration> for Time {
    type Output = Self;

    fn add(self, later: Duration) -> Self {
        Self(self.0.saturating_add(later))
    }
}

/// A [`Time`] small enough to keep for each region: tenths of a second, which last 13 years.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Stamp(u32);

impl Stamp {
    const TICK: Duration = Duration::from_millis(100);

    pub fn time(self) -> Time {
        Time(Self::TICK * self.0)
    }
}

impl From<Time> for Stamp {
    fn from(time: Time) -> Self {
        Self(u32::try_from(time.0.as_millis() / Self::TICK.as_millis()).unwrap_or(u32::MAX))
    }
}
