//! Lists the host's processes, and chooses which processes a scan reads.
//!
//! Reading a process in procfs takes up to 100 µs, and reading its CPU clock about 1 µs. Little
//! changes about a process that does not run, so its clock decides when it is read.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::time::{Duration, Instant};

use hugepaged_kernel::{Error, Identity};
use nix::time::ClockId;
use nix::unistd::Pid;
use procfs::process::Stat;

/// A process is busy while it uses a hundredth of a core, and for this long after.
const BUSY_HOLD_TIME: Duration = Duration::from_secs(5);
const BUSY_DIVISOR: u32 = 100;

/// How many processes a scan reads, besides those that are new, gone, or have just turned busy.
#[derive(Clone, Copy)]
pub struct Quota {
    /// Of the busy ones, and of the idle ones, that have run since they were read.
    busy: usize,
    ticking: usize,
    /// Of the other tracked ones. Another process can still move them to a cgroup, or reclaim them.
    asleep: usize,
}

impl Quota {
    pub const MANAGING: Self = Self { busy: 64, ticking: 32, asleep: 32 };
    pub const OBSERVING: Self = Self { busy: 12, ticking: 4, asleep: 4 };

    pub const fn total(self) -> usize {
        self.busy + self.ticking + self.asleep
    }
}

struct Listed {
    /// As of the last scan. `None` once the process has gone.
    cpu_time: Option<Duration>,
    /// When it was last read, and its CPU time then. `None` asks for a read.
    last_read: Option<(Instant, Option<Duration>)>,
    busy_at: Instant,
    listed_at: Instant,
}

impl Listed {
    fn is_idle(&self) -> bool {
        self.listed_at - self.busy_at >= BUSY_HOLD_TIME
    }

    fn update(&mut self, cpu_time: Option<Duration>, now: Instant) {
        let used = cpu_time.zip(self.cpu_time).and_then(|(now, before)| now.checked_sub(before));
        // A clock that has gone, or has gone back, belongs to a process that has exited.
        if used.is_none_or(|used| used * BUSY_DIVISOR > now - self.listed_at) {
            if used.is_none() || self.is_idle() {
                self.last_read = None;
            }
            self.busy_at = now;
        }
        self.cpu_time = cpu_time;
        self.listed_at = now;
    }
}

#[derive(Default)]
pub struct Listing(BTreeMap<i32, Listed>);

pub fn pids() -> impl Iterator<Item = i32> {
    let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
    entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok())
}

/// A process that cannot be read for a lack of descriptors has not exited, so it joins `unchanged`.
pub fn read_stat(pid: i32, unchanged: &mut BTreeSet<i32>) -> Option<Stat> {
    let stat = Identity::read_stat(pid);
    if stat.as_ref().is_err_and(Error::is_shortage) {
        unchanged.insert(pid);
    }
    stat.ok()
}

/// Of all the process's threads. This needs no privilege, and takes no lock of its memory.
pub fn cpu_time(pid: i32) -> Option<Duration> {
    Some(ClockId::pid_cpu_clock_id(Pid::from_raw(pid)).ok()?.now().ok()?.into())
}

impl Listing {
    /// Takes each PID with its CPU time. Returns those to read now, and those to take as unchanged.
    pub fn partition(
        &mut self,
        processes: impl Iterator<Item = (i32, Option<Duration>)>,
        is_tracked: impl Fn(i32) -> bool,
        quota: Quota,
        now: Instant,
    ) -> (Vec<i32>, BTreeSet<i32>) {
        for (pid, cpu_time) in processes {
            let new = Listed { cpu_time, last_read: None, busy_at: now, listed_at: now };
            self.0.entry(pid).and_modify(|listed| listed.update(cpu_time, now)).or_insert(new);
        }
        self.0.retain(|_, listed| listed.listed_at == now);

        let (mut due, [mut busy, mut ticking, mut asleep]) =
            (Vec::new(), [(); 3].map(|()| Vec::new()));
        for (&pid, listed) in &self.0 {
            match listed.last_read {
                None => due.push(pid),
                Some((at, cpu_time)) if cpu_time != listed.cpu_time => {
                    if listed.is_idle() { &mut ticking } else { &mut busy }.push((at, pid));
                }
                Some((at, _)) if is_tracked(pid) => asleep.push((at, pid)),
                Some(_) => {}
            }
        }
        for (mut waiting, quota) in
            [(busy, quota.busy), (ticking, quota.ticking), (asleep, quota.asleep)]
        {
            if waiting.len() > quota {
                waiting.select_nth_unstable(quota);
            }
            due.extend(waiting.iter().take(quota).map(|&(_, pid)| pid));
        }
        let mut unchanged: BTreeSet<_> = self.0.keys().copied().collect();
        for pid in &due {
            unchanged.remove(pid);
            self.0.entry(*pid).and_modify(|listed| listed.last_read = Some((now, listed.cpu_time)));
        }
        (due, unchanged)
    }

    pub fn len(&self) -> usize {
        self.0.len()
    }

    pub fn is_idle(&self, pid: i32) -> bool {
        self.0.get(&pid).is_some_and(Listed::is_idle)
    }

    pub fn read_all_next(&mut self) {
        self.0.values_mut().for_each(|listed| listed.last_read = None);
    }

    /// Has the next scan read a process, whether or not it runs.
    pub fn read_next(&mut self, pid: i32) {
        self.0.entry(pid).and_modify(|listed| listed.last_read = None);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const QUOTA: Quota = Quota { busy: 3, ticking: 2, asleep: 2 };

    /// Processes below 100 are tracked. A scan comes each second.
    struct Host {
        listing: Listing,
        clocks: BTreeMap<i32, Option<Duration>>,
        now: Instant,
    }

    impl Host {
        fn new(pids: impl Iterator<Item = i32>) -> Self {
            let clocks: BTreeMap<_, _> =
                pids.map(|pid| (pid, Some(Duration::from_secs(1)))).collect();
            let mut host = Self { listing: Listing::default(), clocks, now: Instant::now() };
            assert_eq!(host.scan().len(), host.clocks.len());
            host
        }

        fn run(&mut self, pid: i32, micros: u64) {
            let clock = self.clocks.get_mut(&pid).unwrap();
            *clock = clock.map(|time| time + Duration::from_micros(micros));
        }

        fn scan(&mut self) -> Vec<i32> {
            self.now += Duration::from_secs(1);
            let clocks = self.clocks.clone().into_iter();
            let (mut due, unchanged) =
                self.listing.partition(clocks, |pid| pid < 100, QUOTA, self.now);
            assert_eq!(due.len() + unchanged.len(), self.clocks.len());
            due.sort_unstable();
            due
        }
    }

    #[test]
    fn sleepers_are_read_in_turns_and_untracked_ones_only_once_they_run() {
        let mut host = Host::new((1..=5).chain(100..200));
        assert_eq!([host.scan(), host.scan(), host.scan()], [[1, 2], [3, 4], [1, 5]]);
        host.run(150, 1);
        assert_eq!(host.scan(), [2, 3, 150]);
    }

    #[test]
    fn a_process_that_ran_briefly_is_not_starved_by_busy_ones() {
        let mut host = Host::new(100..=106);
        host.run(106, 1);
        let mut scan = || {
            (100..106).for_each(|pid| host.run(pid, 900_000));
            host.scan()
        };
        assert_eq!([scan(), scan(), scan()], [[100, 101, 102], [103, 104, 105], [100, 101, 106]]);
    }

    #[test]
    fn whatever_is_new_gone_or_newly_busy_is_read_at_once_in_a_crowd() {
        let mut host = Host::new(100..1000);
        let mut tick = |change: &dyn Fn(&mut Host)| {
            (100..1000).for_each(|pid| host.run(pid, 50));
            change(&mut host);
            let due = host.scan().into_iter().filter(|&pid| pid >= 900).collect::<Vec<_>>();
            (due, host.listing.is_idle(900))
        };
        let quiet: Vec<_> = (0..5).map(|_| tick(&|_| ())).collect();
        assert_eq!(quiet[3..], [(vec![], false), (vec![], true)]);
        let change = |host: &mut Host| {
            host.run(900, 20_000);
            host.clocks.extend([(901, None), (902, Some(Duration::ZERO)), (1000, None)]);
            host.listing.read_next(903);
        };
        assert_eq!(tick(&change), (vec![900, 901, 902, 903, 1000], false));
        assert!(tick(&|host| host.run(900, 20_000)).0.contains(&900));
    }

    #[test]
    fn a_process_s_clock_runs_until_it_has_gone() {
        let mut child = std::process::Command::new("true").spawn().unwrap();
        let pid = child.id().cast_signed();
        assert!(cpu_time(pid).is_some());
        child.wait().unwrap();
        assert_eq!(cpu_time(pid), None);
    }
}
