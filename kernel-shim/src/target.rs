//! A handle on one address space.

use std::collections::BTreeSet;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::PathBuf;
use std::sync::atomic::{AtomicI32, Ordering};
use std::time::Duration;

use hugepaged_types::{Bytes, Cpu, Footprint, Node};
use nix::errno::Errno;
use procfs::FromRead;
use procfs::process::{Stat, StatFlags};

use crate::host::Topology;
use crate::layout::LayoutCache;
use crate::pagemap::Pagemap;
use crate::parse::{field, numbers_in, read_text};
use crate::pmu::CounterCache;
use crate::stock::NodeDebts;
use crate::{Error, Result, affinity, sys};

/// Tells address spaces with one PID apart, without taking their locks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Identity {
    pub pid: i32,
    /// Changes with PID reuse.
    pub start_time: u64,
    /// These change with `exec`, except between like programs with ASLR off. The open pagemap
    /// catches that case.
    has_execed: bool,
    stack_start: u64,
}

impl Identity {
    pub fn of(stat: &Stat) -> Self {
        Self {
            pid: stat.pid,
            start_time: stat.starttime,
            has_execed: stat.flags & StatFlags::PF_FORKNOEXEC.bits() == 0,
            stack_start: stat.startstack,
        }
    }

    /// True of a `vfork` child, whose memory is its parent's.
    pub fn borrows_memory_of(&self, parent: i32) -> bool {
        !self.has_execed && sys::share_address_space(self.pid, parent) == Ok(true)
    }

    /// Once the main thread has exited, another speaks for the address space.
    pub fn read_stat(pid: i32) -> Result<Stat> {
        let mut stat = read_own_stat(pid)?;
        if stat.vsize == 0
            && stat.num_threads > 1
            && let Ok(thread) = read_own_stat(Self::live_thread(pid))
        {
            let fork_only = StatFlags::PF_FORKNOEXEC.bits();
            stat.flags = thread.flags & !fork_only | stat.flags & fork_only;
            stat.state = thread.state;
            stat.vsize = thread.vsize;
            stat.rss = thread.rss;
            stat.startstack = thread.startstack;
        }
        Ok(stat)
    }

    /// As [`Self::live_thread`], at no cost while the main thread lives.
    pub fn thread_of(stat: &Stat) -> i32 {
        if stat.startcode == 0 && stat.num_threads > 1 {
            Self::live_thread(stat.pid)
        } else {
            stat.pid
        }
    }

    /// A thread through which `/proc` shows the process's memory: the main one while it lives.
    fn live_thread(pid: i32) -> i32 {
        let has_memory = |tid: &i32| {
            read_text(format!("/proc/{pid}/task/{tid}/statm")).is_ok_and(|it| !it.starts_with("0 "))
        };
        if has_memory(&pid) {
            pid
        } else {
            threads_of(pid).into_iter().find(has_memory).unwrap_or(pid)
        }
    }
}

fn read_own_stat(tid: i32) -> Result<Stat> {
    let path = format!("/proc/{tid}/stat");
    Stat::from_read(read_text(&path)?.as_bytes()).map_err(|_| Error::format(path, "process status"))
}

fn threads_of(pid: i32) -> Vec<i32> {
    let threads = std::fs::read_dir(format!("/proc/{pid}/task")).into_iter().flatten().flatten();
    threads.filter_map(|thread| thread.file_name().to_str()?.parse().ok()).collect()
}

#[derive(Debug)]
pub struct Target {
    identity: Identity,
    pidfd: OwnedFd,
    thread: AtomicI32,
    /// Stays bound to the address space that it was opened on.
    pub(crate) pagemap: Pagemap,
    pub(crate) layout: LayoutCache,
    pub(crate) counters: CounterCache,
    pub(crate) node_debts: NodeDebts,
}

impl Target {
    /// Fails with [`Error::Gone`] unless the process is still the one that `identity` describes.
    pub fn open(identity: Identity) -> Result<Self> {
        let pidfd = match sys::pidfd_open(identity.pid) {
            Err(Errno::ESRCH) => Err(Error::Gone),
            result => result.map_err(Error::call("pidfd_open")),
        }?;
        let thread = Identity::live_thread(identity.pid);
        let pagemap = Pagemap::open(thread);
        match Identity::read_stat(identity.pid) {
            Ok(stat) if Identity::of(&stat) == identity => Ok(Self {
                identity,
                pidfd,
                thread: thread.into(),
                pagemap: pagemap?,
                layout: LayoutCache::default(),
                counters: CounterCache::default(),
                node_debts: NodeDebts::default(),
            }),
            _ => Err(Error::Gone),
        }
    }

    /// Whichever process has this PID now.
    pub fn open_pid(pid: i32) -> Result<Self> {
        Self::open(Identity::of(&Identity::read_stat(pid)?))
    }

    pub(crate) fn ourselves() -> Result<Self> {
        Self::open_pid(nix::unistd::getpid().as_raw())
    }

    pub fn pid(&self) -> i32 {
        self.identity.pid
    }

    /// [`Identity::live_thread`], as of the last [`Self::begin_request`].
    pub(crate) fn thread(&self) -> i32 {
        self.thread.load(Ordering::Relaxed)
    }

    pub(crate) fn begin_request(&self) {
        self.layout.smaps.begin_request();
        self.thread.store(Identity::live_thread(self.pid()), Ordering::Relaxed);
    }

    pub(crate) fn pidfd(&self) -> BorrowedFd<'_> {
        self.pidfd.as_fd()
    }

    pub(crate) fn path(&self, file: &str) -> PathBuf {
        format!("/proc/{}/{file}", self.thread()).into()
    }

    pub(crate) fn threads(&self) -> Vec<i32> {
        threads_of(self.pid())
    }

    /// Also vouches for whatever was read by PID before the call.
    pub(crate) fn ensure_alive(&self) -> Result<()> {
        self.pagemap.ensure_alive()
    }

    pub(crate) fn footprint(
        &self,
        topology: &Topology,
        isolated: &BTreeSet<Cpu>,
    ) -> Result<Footprint> {
        let status = read_text(self.path("status"))?;
        let size = |key| Bytes::kib(field(&status, key).unwrap_or(0));
        let stat = Identity::read_stat(self.pid())?;
        let threads = self.threads();
        let (mut running_on, mut memory_allowed) = Default::default();
        if topology.has_several_nodes() {
            running_on = self.cpus_of(&threads).filter_map(|cpu| topology.node_of(cpu)).collect();
            let list = status.lines().find_map(|line| line.strip_prefix("Mems_allowed_list:"));
            memory_allowed = numbers_in(list.unwrap_or("")).map(Node).collect();
        }
        Ok(Footprint {
            anonymous: size("RssAnon:"),
            file: size("RssFile:"),
            shared_memory: size("RssShmem:"),
            hugetlb: size("HugetlbPages:"),
            cpu_time: Duration::from_millis(stat.utime * 1000 / procfs::ticks_per_second()),
            thp_disabled: field(&status, "THP_enabled:") == Some(0),
            real_time: threads
                .into_iter()
                .any(|tid| sys::is_real_time(tid) || self.is_isolated(tid, isolated)),
            running_on,
            memory_allowed,
            ..Footprint::default()
        })
    }

    /// The scheduler may put any thread on a `nohz_full` CPU, so one that is allowed on others too
    /// counts only while it runs there.
    fn is_isolated(&self, tid: i32, isolated: &BTreeSet<Cpu>) -> bool {
        if isolated.is_empty() {
            return false;
        }
        let allowed = affinity::allowed_cpus(tid);
        !allowed.is_disjoint(isolated)
            && (allowed.is_subset(isolated)
                || self.last_run(tid).is_some_and(|(_, cpu)| isolated.contains(&cpu)))
    }

    /// Where an even sample of the threads ran last.
    pub(crate) fn cpus_of(&self, threads: &[i32]) -> impl Iterator<Item = Cpu> {
        const SAMPLE: usize = 16;
        let sample = threads.iter().step_by(threads.len().div_ceil(SAMPLE).max(1));
        sample.filter_map(|&tid| self.last_run(tid)).map(|(_, cpu)| cpu)
    }

    /// A thread's name, and where it ran last.
    pub(crate) fn last_run(&self, tid: i32) -> Option<(String, Cpu)> {
        let text = read_text(self.path(&format!("task/{tid}/stat"))).ok()?;
        let stat = Stat::from_read(text.as_bytes()).ok()?;
        Some((stat.comm, Cpu(stat.processor?.try_into().ok()?)))
    }
}
