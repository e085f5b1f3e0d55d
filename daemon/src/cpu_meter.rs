//! Splits the daemon's CPU time, as the kernel counts it, into actions and everything else.

use std::mem;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use nix::time::ClockId;

fn read(clock: ClockId) -> Duration {
    clock.now().expect("a process can read its own CPU clocks").into()
}

/// Returns the work's result, and the CPU time that this thread spent on it.
pub fn timed<T>(work: impl FnOnce() -> T) -> (T, Duration) {
    let before = read(ClockId::CLOCK_THREAD_CPUTIME_ID);
    let result = work();
    (result, read(ClockId::CLOCK_THREAD_CPUTIME_ID) - before)
}

/// The CPU time of finished actions, in nanoseconds. Workers add to it.
#[derive(Clone, Default)]
pub struct ActionClock(Arc<AtomicU64>);

impl ActionClock {
    pub fn count<T>(&self, action: impl FnOnce() -> T) -> T {
        let (result, used) = timed(action);
        self.0.fetch_add(used.as_nanos().try_into().unwrap_or(0), Ordering::Relaxed);
        result
    }
}

#[derive(Default)]
pub struct CpuMeter {
    pub action_clock: ActionClock,
    /// The totals as of the last update.
    pub actions: Duration,
    pub monitoring: Duration,
}

impl CpuMeter {
    /// Returns what monitoring has used since the last update. An action under way counts as
    /// monitoring, and later monitoring makes up for that, so neither total ever falls.
    pub fn update(&mut self) -> Duration {
        self.actions = Duration::from_nanos(self.action_clock.0.load(Ordering::Relaxed));
        let rest = read(ClockId::CLOCK_PROCESS_CPUTIME_ID).saturating_sub(self.actions);
        let total = rest.max(self.monitoring);
        total - mem::replace(&mut self.monitoring, total)
    }
}
