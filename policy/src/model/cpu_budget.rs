//! The one CPU budget for watching processes, and the waits between scans that keep to it.
//!
//! The daemon reports what it has used. Past a first credit, that is a debt, measured in the time
//! that the budget needs to pay it. Scans wait for as long as the debt, so they settle at the
//! interval at which they cost what the budget allows, whatever one scan costs.

use std::time::Duration;

use hugepaged_types::Share;

use crate::time::Time;

/// The unused budget that is saved up, so that a new process is sampled at full speed.
const CREDIT: Duration = Duration::from_secs(120);
const MAX_DEBT: Duration = Duration::from_secs(300);
/// What the scan of a small process costs. Busy ones are never scanned faster than that allows.
const SCAN_COST: Duration = Duration::from_micros(200);
/// In debt, each busy process may delay the others by this many such scans.
const MAX_COST_FACTOR: u32 = 12;
/// Idle processes together get a twentieth of the budget. So few are not slowed down at all.
const IDLE_FACTOR: u32 = 20;
const FEW_IDLE: u32 = 16;

#[derive(Debug, Default)]
pub(crate) struct CpuBudget {
    share: Share,
    /// The time that the budget needs to pay for what was used, as of `updated_at`.
    owed: Duration,
    updated_at: Time,
    pub busy_processes: u32,
    pub idle_processes: u32,
}

impl CpuBudget {
    /// A change of the share forgives the debt that was run up under the old one.
    pub fn set(&mut self, share: Share) {
        if share != self.share {
            self.share = share;
            self.owed = Duration::ZERO;
        }
    }

    pub fn spend(&mut self, used: Duration, now: Time) {
        let owed = self.owed.saturating_add(self.time_to_earn(used));
        self.owed = owed.saturating_sub(now.since(self.updated_at)).min(CREDIT + MAX_DEBT);
        self.updated_at = now;
    }

    pub fn debt(&self) -> Duration {
        self.owed.saturating_sub(CREDIT)
    }

    /// Whether half of the credit is left, so that work which only saves time may hurry.
    pub fn has_spare(&self) -> bool {
        self.owed < CREDIT / 2
    }

    pub fn time_to_earn(&self, cpu_time: Duration) -> Duration {
        let seconds = cpu_time.as_secs_f64() / self.share.fraction();
        Duration::try_from_secs_f64(seconds).unwrap_or(MAX_DEBT)
    }

    pub fn count_of(&mut self, is_idle: bool) -> &mut u32 {
        if is_idle { &mut self.idle_processes } else { &mut self.busy_processes }
    }

    /// The shortest interval at which all busy processes, or all idle ones, can be scanned.
    pub fn crowded_interval(&self, is_idle: bool) -> Duration {
        let each = self.time_to_earn(SCAN_COST);
        let longest = each * MAX_COST_FACTOR * self.busy_processes.saturating_sub(1);
        let busy = (each * self.busy_processes).max(self.debt().min(longest));
        if is_idle { busy.max(self.idle_interval()) } else { busy }
    }

    pub fn idle_interval(&self) -> Duration {
        self.time_to_earn(SCAN_COST) * IDLE_FACTOR * self.idle_processes.saturating_sub(FEW_IDLE)
    }
}
