//! The time between discovery's scans.

use std::mem;
use std::time::Duration;

use hugepaged_types::Share;

use super::listing::Quota;

/// Programs change their user and title as they start, and seldom later.
pub const STARTUP_PERIOD: Duration = Duration::from_secs(10);
const FIRST_INTERVAL: Duration = Duration::from_millis(10);
const STARTUP_INTERVAL: Duration = Duration::from_millis(100);
const SCOPED_INTERVAL: Duration = Duration::from_millis(500);
const INTERVAL: Duration = Duration::from_secs(2);
/// What listing and reading a process cost on real hardware, and the reads of a routine scan. They
/// bound the wait on a slow machine, and after a flood of new processes.
const LIST_COST: Duration = Duration::from_micros(3);
const READ_COST: Duration = Duration::from_micros(100);
const ROUTINE_READS: usize = Quota::MANAGING.total();

pub struct Pace {
    pub is_managing: bool,
    /// The share of a core for all monitoring. Discovery takes half.
    pub budget: Share,
    last_cost: Duration,
}

impl Default for Pace {
    fn default() -> Self {
        Self { is_managing: true, budget: Share::ALL, last_cost: Duration::ZERO }
    }
}

impl Pace {
    /// `cost` is the CPU time of a scan of so many `processes`. `scoped_for` is a scoped run's age.
    pub fn interval_after(
        &mut self,
        cost: Duration,
        processes: usize,
        scoped_for: Option<Duration>,
    ) -> Duration {
        let usual = match scoped_for {
            // A short job gains only if its growth is seen at once.
            Some(age) if age < STARTUP_PERIOD => (age / 4).clamp(FIRST_INTERVAL, STARTUP_INTERVAL),
            Some(_) if self.is_managing => SCOPED_INTERVAL,
            _ => INTERVAL,
        };
        // Meeting a crowd is costly once, and must not blind discovery for long after.
        let cost = cost.min(mem::replace(&mut self.last_cost, cost));
        let reads = processes.min(ROUTINE_READS);
        let routine = LIST_COST.mul_f64(processes as f64) + READ_COST.mul_f64(reads as f64);
        usual.max(cost.min(routine).div_f64(self.budget.fraction() / 2.0))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lasting_costs_stretch_the_interval_to_half_of_the_budget_and_a_spike_does_not() {
        let mut pace = Pace { budget: Share::percent(1), ..Pace::default() };
        let mut after = |millis| {
            pace.interval_after(Duration::from_millis(millis), 10_000, None).as_secs_f64().round()
        };
        assert_eq!([3000, 5, 20, 20, 900, 20].map(&mut after), [2.0, 2.0, 2.0, 4.0, 4.0, 4.0]);
        assert_eq!([3000, 3000].map(&mut after), [4.0, 9.0]);
    }
}
