//! Counts a process's page walks and cycles with the PMU.
//!
//! Each thread that exists gets counters, and threads that start later inherit them. Where that
//! would take too many descriptors, the counters rotate among the threads: the result is a ratio,
//! so a sample serves.

use std::path::Path;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;
use std::{io, iter, mem, thread};

use hugepaged_types::{Measurement, PAGES_PER_REGION, PerfEvent, WalkEvents, WalkUnit};
use perf_event::events::Raw;
use perf_event::{Builder, CountAndTime, Counter};

use super::events;
use crate::scratch::Scratch;
use crate::sync::lock;
use crate::{Error, Process, Result};

const MAX_DESCRIPTORS: usize = 4096;
const MAX_THREADS_AT_ONCE: usize = 64;
/// How long a first reading waits, as it has no earlier one to count from.
const FIRST_INTERVAL: Duration = Duration::from_millis(50);

/// File descriptors charged against `MAX_DESCRIPTORS`, until this is dropped.
#[derive(Debug)]
struct FdCharge(Arc<AtomicUsize>, usize);

impl Drop for FdCharge {
    fn drop(&mut self) {
        self.0.fetch_sub(self.1, Ordering::Relaxed);
    }
}

#[derive(Debug)]
struct EventCounter {
    counter: Counter,
    last: [u64; 3],
}

/// Scales a count for multiplexing. `None` if the event never had a hardware counter.
fn scale([count, enabled, running]: [u64; 3]) -> Option<u64> {
    match (enabled, running) {
        (0, _) => Some(0),
        (_, 0) => None,
        _ => u64::try_from(u128::from(count) * u128::from(enabled) / u128::from(running)).ok(),
    }
}

impl EventCounter {
    fn open(event: PerfEvent, tid: i32) -> io::Result<Self> {
        let mut builder = Builder::new(Raw::new(event.config));
        builder.attrs_mut().type_ = event.kind;
        builder.observe_pid(tid).any_cpu();
        // Threads only: a forked child is a process of its own.
        builder.inherit(true).inherit_thread(true).enabled(true);
        Ok(Self { counter: builder.build()?, last: [0; 3] })
    }

    /// The count since the last read.
    fn read(&mut self) -> Option<u64> {
        let CountAndTime { count, time_enabled, time_running } =
            self.counter.read_count_and_time().ok()?;
        let now = [count, time_enabled, time_running];
        let last = mem::replace(&mut self.last, now);
        scale([0, 1, 2].map(|index| now[index].saturating_sub(last[index])))
    }
}

#[derive(Debug)]
struct Counters {
    /// For each thread: cycles, then the walk events.
    threads: Vec<Vec<EventCounter>>,
    /// The thread at which the next rotation begins, if not all threads are counted.
    next_rotation: Option<usize>,
    _charge: FdCharge,
}

/// The open counters of one process.
#[derive(Debug, Default)]
pub(crate) struct CounterCache(Mutex<Option<Counters>>);

impl CounterCache {
    /// Gives the hardware's counters back to others.
    pub fn close(&self) {
        *lock(&self.0) = None;
    }
}

pub(crate) struct Pmu {
    events: WalkEvents,
    descriptors: Arc<AtomicUsize>,
}

impl Pmu {
    /// Without `events`, chooses them by the CPU's model.
    pub fn probe(events: Option<WalkEvents>) -> Result<Self> {
        let events = events.map_or_else(|| events::for_this_cpu(Path::new("/")), Ok)?;
        let pmu = Self { events, descriptors: Arc::default() };
        let mut counters = pmu.open_thread(0).map_err(|cause| match cause.raw_os_error() {
            Some(libc::ENOENT | libc::ENODEV | libc::EOPNOTSUPP | libc::ENOSYS) => {
                Error::Unsupported("this machine offers no PMU".into())
            }
            _ => Error::call("perf_event_open")(cause),
        })?;
        drop(Scratch::new(PAGES_PER_REGION, 1)?);
        // A hypervisor may accept an event and count nothing.
        match read_thread(&mut counters) {
            Some((1.., 1..)) => Ok(pmu),
            _ => Err(Error::Unsupported("the walk events count nothing".into())),
        }
    }

    pub fn unit(&self) -> WalkUnit {
        self.events.unit
    }

    fn open_thread(&self, tid: i32) -> io::Result<Vec<EventCounter>> {
        iter::once(&self.events.cycles)
            .chain(&self.events.walks)
            .map(|&event| EventCounter::open(event, tid))
            .collect()
    }

    fn open(&self, process: &Process, first: usize) -> Option<Counters> {
        let tids = process.threads();
        let wanted = tids.len().min(MAX_THREADS_AT_ONCE);
        let descriptors = wanted * (1 + self.events.walks.len());
        let in_use = self.descriptors.fetch_add(descriptors, Ordering::Relaxed);
        let charge = FdCharge(Arc::clone(&self.descriptors), descriptors);
        if in_use + descriptors > MAX_DESCRIPTORS {
            return None;
        }
        let chosen = tids.iter().cycle().skip(first % tids.len().max(1)).take(wanted);
        let threads: Vec<_> = chosen.filter_map(|&tid| self.open_thread(tid).ok()).collect();
        let next_rotation = (wanted < tids.len()).then_some(first + wanted);
        (!threads.is_empty()).then_some(Counters { threads, next_rotation, _charge: charge })
    }

    /// `None` if this process cannot be counted just now.
    pub fn measure(&self, process: &Process, counters: &CounterCache) -> Option<Measurement> {
        let mut cache = lock(&counters.0);
        if cache.is_none() {
            *cache = Some(self.open(process, 0)?);
            thread::sleep(FIRST_INTERVAL);
        }
        let counters = cache.as_mut()?;
        let counts = counters.threads.iter_mut().filter_map(|thread| read_thread(thread));
        let total = counts.reduce(|sum, (cycles, walks)| (sum.0 + cycles, sum.1 + walks));
        if total.is_none() {
            // The caller knows of open counters only by a count, and so would never close these.
            *cache = None;
        } else if let Some(first) = counters.next_rotation {
            *cache = None;
            *cache = self.open(process, first);
        }
        total.map(|(cycles, walks)| Measurement::Counted { unit: self.events.unit, walks, cycles })
    }
}

/// Cycles and walks since the last read.
fn read_thread(counters: &mut [EventCounter]) -> Option<(u64, u64)> {
    let counts: Vec<Option<u64>> = counters.iter_mut().map(EventCounter::read).collect();
    Some((counts[0]?, counts[1..].iter().copied().sum::<Option<u64>>()?))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn counts_are_scaled_for_multiplexing() {
        assert_eq!(scale([100, 40, 10]), Some(400));
        assert_eq!(scale([u64::MAX / 2, 1 << 40, 1 << 40]), Some(u64::MAX / 2));
        assert_eq!(scale([0, 0, 0]), Some(0), "a thread that slept");
        assert_eq!(scale([0, 40, 0]), None, "a thread that never had a counter");
    }
}
