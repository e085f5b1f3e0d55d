//! Limits on bytes a second, and on CPU time.

use std::time::Duration;

use hugepaged_types::Bytes;

use super::Time;

/// Idle time earns no more than this much of the rate, so bursts stay short.
const BURST: Duration = Duration::from_millis(50);

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Rate {
    /// Work done so far is paid off at this time.
    paid_at: Time,
    per_second: Bytes,
}

impl Rate {
    /// When enough has been earned to be worth a round.
    pub fn ready_at(&self) -> Time {
        self.paid_at + BURST / 2
    }

    pub fn allows(&self, now: Time) -> bool {
        self.paid_at <= now
    }

    /// A change of the rate forgives the debt that was run up under the old one.
    pub fn set(&mut self, per_second: Bytes) {
        if per_second != self.per_second {
            *self = Self { per_second, ..Self::default() };
        }
    }

    pub fn spend(&mut self, bytes: Bytes, now: Time) {
        let cost = Duration::from_secs_f64(bytes.0 as f64 / self.per_second.0.max(1) as f64);
        self.paid_at = self.paid_at.max(Time(now.0.saturating_sub(BURST))) + cost;
    }
}

/// A limit on the CPU time of a repeated request: it idles this many times as long as it took.
#[derive(Clone, Copy, Debug)]
pub(crate) struct DutyCycle(pub u32);

impl DutyCycle {
    pub fn idle_after(self, busy: Duration) -> Duration {
        busy.saturating_mul(self.0)
    }
}
