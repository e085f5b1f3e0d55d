//! Measures core-to-core latency, by bouncing a cache line between two CPUs.

use std::sync::atomic::{AtomicU32, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use hugepaged_types::{Cpu, Transfer};

use crate::host::affinity::AffineThread;

/// Interference only ever adds time, so the quickest burst counts.
const BURSTS: u32 = 8;
const ROUND_TRIPS: u32 = 32;
/// The two threads spin, so these limits bound the CPU time of one pair and of one call.
const PAIR_LIMIT: Duration = Duration::from_millis(10);
const CALL_LIMIT: Duration = Duration::from_millis(40);
const SPINS_BETWEEN_CLOCK_READS: u32 = 4096;

/// A counter with two cache lines to itself, since CPUs fetch lines in pairs.
#[derive(Default)]
#[repr(align(128))]
struct Line(AtomicU32);

impl Line {
    /// There is no `pause` in the loop: it takes as long as a transfer, and may exit to the host.
    fn wait_for(&self, count: u32, deadline: Instant) -> Option<()> {
        while !(0..SPINS_BETWEEN_CLOCK_READS).any(|_| self.0.load(Ordering::Acquire) == count) {
            if Instant::now() > deadline {
                return None;
            }
        }
        Some(())
    }

    fn pong(&self, deadline: Instant) {
        for trip in 0..=BURSTS * ROUND_TRIPS {
            if self.wait_for(2 * trip + 1, deadline).is_none() {
                return;
            }
            self.0.store(2 * trip + 2, Ordering::Release);
        }
    }

    fn ping(&self, deadline: Instant) -> Option<Duration> {
        let round_trip = |trip: u32| {
            self.0.store(2 * trip + 1, Ordering::Release);
            self.wait_for(2 * trip + 2, deadline)
        };
        // The first round trip is not timed, as it waits for the other thread to start.
        round_trip(0)?;
        let burst = |number: u32| {
            let started = Instant::now();
            (1..=ROUND_TRIPS).try_for_each(|trip| round_trip(number * ROUND_TRIPS + trip))?;
            Some(started.elapsed() / (2 * ROUND_TRIPS))
        };
        (0..BURSTS).map_while(burst).min()
    }
}

fn time([first, second]: [Cpu; 2]) -> Option<Duration> {
    let line = Line::default();
    let deadline = Instant::now() + PAIR_LIMIT;
    thread::scope(|scope| {
        AffineThread::spawn(scope, &[second], || line.pong(deadline)).ok()?;
        AffineThread::spawn(scope, &[first], || line.ping(deadline)).ok()?.join().ok()?
    })
}

/// Times the first pair, and as many more as `CALL_LIMIT` allows.
pub(crate) fn time_transfers(pairs: &[[Cpu; 2]]) -> Vec<Transfer> {
    let started = Instant::now();
    let mut transfers = Vec::new();
    for &between in pairs {
        transfers.push(Transfer { between, time: time(between) });
        if started.elapsed() >= CALL_LIMIT {
            break;
        }
    }
    transfers
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn two_threads_that_meet_give_a_time_and_finish_every_trip() {
        let (line, deadline) = (Line::default(), Instant::now() + Duration::from_secs(600));
        let time = thread::scope(|scope| {
            scope.spawn(|| line.pong(deadline));
            line.ping(deadline)
        });
        assert!(time > Some(Duration::ZERO));
        assert_eq!(line.0.into_inner(), 2 * (BURSTS * ROUND_TRIPS + 1));
    }

    #[test]
    fn a_cpu_that_never_answers_gives_no_time_and_ends_the_call_early() {
        let transfers = time_transfers(&[[Cpu(0), Cpu(1023)]; 1000]);
        assert!(transfers.iter().all(|transfer| transfer.time.is_none()));
        assert!((1..1000).contains(&transfers.len()));
    }
}
