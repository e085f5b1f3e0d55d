//! Lists the host's processes, and chooses which processes a scan reads.

use std::collections::HashMap;
use std::fs;
use std::time::{Duration, Instant};

/// Programs change their user and title as they start, and seldom later.
pub const STARTUP_PERIOD: Duration = Duration::from_secs(10);
/// While nothing is managed, a process that has finished starting is read only this often.
const IDLE_REFRESH: Duration = Duration::from_secs(20);
/// Reading one takes up to 60 µs, so a crowd costs 0.2% of a core.
const REFRESH_PER_PROCESS: Duration = Duration::from_millis(30);
/// So many are read at every scan.
const FEW_PROCESSES: usize = 128;

#[derive(Default)]
pub struct Listing {
    first_seen: HashMap<i32, Instant>,
    all_read_at: Option<Instant>,
}

pub fn pids() -> impl Iterator<Item = i32> {
    let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
    entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok())
}

impl Listing {
    /// Splits the PIDs into those to read now, and those to take as unchanged.
    pub fn partition(
        &mut self,
        pids: impl Iterator<Item = i32>,
        is_idle: bool,
        now: Instant,
    ) -> (Vec<i32>, Vec<i32>) {
        self.first_seen =
            pids.map(|pid| (pid, self.first_seen.get(&pid).copied().unwrap_or(now))).collect();
        let refresh = match self.first_seen.len() {
            _ if is_idle => IDLE_REFRESH,
            ..=FEW_PROCESSES => Duration::ZERO,
            count => REFRESH_PER_PROCESS.mul_f64(count as f64).min(IDLE_REFRESH),
        };
        let reads_all = self.all_read_at.is_none_or(|at| now - at >= refresh);
        if reads_all {
            self.all_read_at = Some(now);
        }
        self.first_seen
            .keys()
            .partition(|pid| reads_all || now - self.first_seen[pid] < STARTUP_PERIOD)
    }

    pub fn read_all_next(&mut self) {
        self.all_read_at = None;
    }

    /// Has a process read at every scan again, because it is expected to change soon.
    pub fn treat_as_new(&mut self, pid: i32) {
        self.first_seen.remove(&pid);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_idle_daemon_reads_newcomers_at_once_and_the_rest_seldom() {
        let (mut listing, start) = (Listing::default(), Instant::now());
        let mut read = |pids: &[i32], is_idle, second| {
            let now = start + Duration::from_secs(second);
            let (mut read, skipped) = listing.partition(pids.iter().copied(), is_idle, now);
            assert_eq!(read.len() + skipped.len(), pids.len());
            read.sort_unstable();
            read
        };
        assert_eq!(read(&[1, 2], true, 0), [1, 2]);
        assert_eq!(read(&[1, 2, 3], true, 12), [3]);
        assert_eq!(read(&[1, 3], true, 14), [3]);
        assert_eq!(read(&[1, 2, 3], true, 16), [2, 3]);
        assert_eq!(read(&[1, 2, 3], true, 20), [1, 2, 3]);
        assert_eq!(read(&[1, 2, 3], true, 30), [0; 0]);
        assert_eq!(read(&[1, 2, 3], false, 32), [1, 2, 3]);
    }

    #[test]
    fn a_crowd_is_read_seldom_and_a_newcomer_to_it_at_once() {
        let (mut listing, start) = (Listing::default(), Instant::now());
        let read = |listing: &mut Listing, count, second| {
            listing.partition(0..count, false, start + Duration::from_secs(second)).0.len()
        };
        let steps = [(500, 0), (500, 20), (500, 22), (501, 24), (501, 36), (501, 38)];
        assert_eq!(
            steps.map(|(n, second)| read(&mut listing, n, second)),
            [500, 500, 0, 1, 501, 0]
        );
        listing.read_all_next();
        assert_eq!(read(&mut listing, 501, 39), 501);
    }
}
