//! Watches the host's THP mode and how full the host and the cgroups are, on a thread of its own.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::{Duration, Instant};

use hugepaged_kernel::host::{HostMemory, MemoryCgroup, ReclaimCounts, ThpMode};
use hugepaged_types::{Bytes, DomainId, MemoryReading, Usage};

use crate::mailbox::Mailbox;

/// The shortest interval, used while the host or a cgroup is filling up fast.
const URGENT_INTERVAL: Duration = Duration::from_millis(50);
const INTERVAL: Duration = Duration::from_millis(500);
const IDLE_INTERVAL: Duration = Duration::from_secs(2);
/// Reclaim comes in bursts, so it counts as ongoing for this long after a burst.
const RECLAIM_HOLD_TIME: Duration = Duration::from_secs(10);

pub type Cgroups = BTreeMap<DomainId, MemoryCgroup>;

pub fn name_of(cgroup: Option<&MemoryCgroup>) -> String {
    cgroup.map_or_else(|| "host".into(), |cgroup| format!("cgroup {}", cgroup.name.display()))
}

pub struct Readings {
    pub thp: Option<ThpMode>,
    pub memory: Vec<MemoryReading>,
    /// The host is in global reclaim, and is swapping pages out.
    pub is_reclaiming_to_swap: bool,
    /// The first cgroup, or the host, whose usage has long been unreadable, with the error.
    pub unreadable: Option<String>,
}

pub struct Monitor(mpsc::Sender<Cgroups>);

impl Monitor {
    pub fn start(mailbox: Mailbox<Readings>) -> Self {
        let (updates, inbox) = mpsc::channel();
        thread::spawn(move || {
            let mut reader = Reader::default();
            let mut cgroups = Cgroups::new();
            loop {
                let readings = reader.read(&cgroups);
                let usual = if cgroups.is_empty() { IDLE_INTERVAL } else { INTERVAL };
                let interval =
                    usual.min(reader.time_to_fill(&readings.memory) / 8).max(URGENT_INTERVAL);
                if !mailbox.send(readings) {
                    return;
                }
                match inbox.recv_timeout(interval) {
                    Ok(update) => cgroups = inbox.try_iter().last().unwrap_or(update),
                    Err(RecvTimeoutError::Timeout) => {}
                    Err(RecvTimeoutError::Disconnected) => return,
                }
            }
        });
        Self(updates)
    }

    /// Replaces the watched cgroups, and takes a reading at once.
    pub fn watch(&self, cgroups: Cgroups) {
        let _ = self.0.send(cgroups);
    }
}

/// A counter of reclaim, and when it last rose.
#[derive(Default)]
struct ReclaimCounter {
    count: Option<u64>,
    rose_at: Option<Instant>,
}

impl ReclaimCounter {
    /// Takes a reading, and returns whether the counter has risen lately.
    fn is_recent(&mut self, count: u64) -> bool {
        if self.count.replace(count).is_some_and(|before| count > before) {
            self.rose_at = Some(Instant::now());
        }
        self.rose_at.is_some_and(|at| at.elapsed() < RECLAIM_HOLD_TIME)
    }
}

#[derive(Default)]
struct Reader {
    global_reclaim: ReclaimCounter,
    swapping: ReclaimCounter,
    limit_hits: BTreeMap<DomainId, ReclaimCounter>,
    failing_since: BTreeMap<DomainId, Instant>,
    last_used: BTreeMap<DomainId, (Bytes, Instant)>,
}

impl Reader {
    /// The time until the first domain is full, at the growth rates since the last call.
    fn time_to_fill(&mut self, readings: &[MemoryReading]) -> Duration {
        let earlier = std::mem::take(&mut self.last_used);
        let mut soonest = Duration::MAX;
        for reading in readings {
            let Usage::Limited { used, limit } = reading.usage else { continue };
            self.last_used.insert(reading.domain, (used, Instant::now()));
            if let Some(&(before, then)) =
                earlier.get(&reading.domain).filter(|(before, _)| used >= *before + Bytes::REGION)
            {
                let intervals_left =
                    limit.saturating_sub(used).0 as f64 / (used.0 - before.0) as f64;
                soonest = soonest.min(then.elapsed().mul_f64(intervals_left));
            }
        }
        soonest
    }

    fn read(&mut self, cgroups: &Cgroups) -> Readings {
        let root = Path::new("/");
        let host = HostMemory::read(root);
        let (counts, slab) = host
            .as_ref()
            .map_or_else(|_| Default::default(), |it| (it.reclaim, it.reclaimable_slab));
        let ReclaimCounts { global, for_swap } = counts;
        let host_reclaims = self.global_reclaim.is_recent(global);
        let something_swaps = self.swapping.is_recent(for_swap);
        self.limit_hits.retain(|domain, _| cgroups.contains_key(domain));

        let mut unreadable = None;
        let mut failing_since = BTreeMap::new();
        let mut usage_of = |domain,
                            cgroup: Option<&MemoryCgroup>,
                            usage: hugepaged_kernel::Result<Usage>| {
            usage.unwrap_or_else(|error| {
                let since = self.failing_since.get(&domain).copied().unwrap_or_else(Instant::now);
                failing_since.insert(domain, since);
                // A cgroup that has just been removed fails too, until its processes are seen gone.
                if since.elapsed() > IDLE_INTERVAL * 2 {
                    unreadable.get_or_insert_with(|| format!("{}: {error}", name_of(cgroup)));
                }
                Usage::Unreadable
            })
        };
        // PSI adds a cgroup's stalls to those of its ancestors and of the host. So stalls count only
        // against a domain that has had to reclaim.
        let mut memory = vec![MemoryReading {
            domain: DomainId::HOST,
            stalled: if host_reclaims {
                host.as_ref().ok().and_then(|host| host.stalled)
            } else {
                None
            },
            usage: usage_of(DomainId::HOST, None, host.map(|host| host.usage)),
            is_swapping: something_swaps,
            is_reclaiming: host_reclaims,
        }];
        for (&domain, cgroup) in cgroups {
            let usage = usage_of(domain, Some(cgroup), cgroup.usage(slab));
            let reclaims = matches!(usage, Usage::Limited { .. })
                && cgroup
                    .limit_hits()
                    .is_none_or(|hits| self.limit_hits.entry(domain).or_default().is_recent(hits));
            memory.push(MemoryReading {
                domain,
                usage,
                stalled: if reclaims { cgroup.stalled() } else { None },
                is_swapping: something_swaps
                    && (usage == Usage::Unreadable || (reclaims && cgroup.may_hold_swap())),
                is_reclaiming: reclaims,
            });
        }
        self.failing_since = failing_since;
        Readings {
            thp: ThpMode::read(root).ok(),
            memory,
            is_reclaiming_to_swap: host_reclaims && something_swaps,
            unreadable,
        }
    }
}
