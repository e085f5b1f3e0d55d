//! A handle on one address space.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::PathBuf;
use std::sync::atomic::{AtomicI32, Ordering};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use hugepaged_types::{Bytes, Cpu, Node, PAGES_PER_REGION, Region, VirtAddr};
use nix::errno::Errno;
use procfs::FromRead;
use procfs::process::Stat;

use super::identity::{Identity, threads_of};
use super::pagemap::{Entry, Pagemap};
use crate::mappings::smaps::SmapsCache;
use crate::mappings::vma::{VmaMap, Vmas};
use crate::parse::read_text;
use crate::sync::lock;
use crate::sys::{self, Advice};
use crate::{Error, Result};

#[derive(Debug)]
pub(crate) struct Process {
    pid: i32,
    pidfd: OwnedFd,
    thread: AtomicI32,
    /// The open pagemap stays bound to the address space that it was opened on.
    pub pagemap: Pagemap,
    pub smaps: SmapsCache,
    vma_map: Mutex<Option<(Instant, Arc<VmaMap>)>>,
}

impl Process {
    pub fn open(identity: Identity) -> Result<Self> {
        let pid = identity.pid;
        let pidfd = match sys::pidfd_open(pid) {
            Err(Errno::ESRCH) => return Err(Error::Gone),
            result => result.map_err(Error::call("pidfd_open"))?,
        };
        let thread = Identity::live_thread(pid);
        let pagemap = Pagemap::open(thread);
        match Identity::read(pid) {
            Ok(current) if current == identity => {}
            Err(error) if error.is_shortage() => return Err(error),
            _ => return Err(Error::Gone),
        }
        Ok(Self {
            pid,
            pidfd,
            thread: thread.into(),
            pagemap: pagemap?,
            smaps: SmapsCache::default(),
            vma_map: Mutex::default(),
        })
    }

    pub fn ourselves() -> Result<Self> {
        Self::open(Identity::read(nix::unistd::getpid().as_raw())?)
    }

    pub fn pid(&self) -> i32 {
        self.pid
    }

    pub fn pidfd(&self) -> BorrowedFd<'_> {
        self.pidfd.as_fd()
    }

    /// [`Identity::live_thread`], as of the last [`Self::begin_request`].
    pub fn thread(&self) -> i32 {
        self.thread.load(Ordering::Relaxed)
    }

    pub fn threads(&self) -> Vec<i32> {
        threads_of(self.pid)
    }

    pub fn path(&self, file: &str) -> PathBuf {
        format!("/proc/{}/{file}", self.thread()).into()
    }

    pub fn begin_request(&self) {
        self.smaps.begin_request();
        self.thread.store(Identity::live_thread(self.pid), Ordering::Relaxed);
    }

    /// Success also proves that whatever was read by PID before the call was this process's.
    pub fn ensure_alive(&self) -> Result<()> {
        self.pagemap.entry(VirtAddr(0)).map(drop)
    }

    /// The cached map if it is younger than `max_age`, or else a new one from `read`.
    pub fn vma_map(
        &self,
        max_age: Duration,
        read: impl FnOnce() -> Result<Vmas>,
    ) -> Result<Arc<VmaMap>> {
        let mut latest = lock(&self.vma_map);
        if let Some((read_at, map)) = &*latest
            && read_at.elapsed() < max_age
        {
            return Ok(Arc::clone(map));
        }
        let is_marker = |page| self.pagemap.entry(page).is_ok_and(Entry::is_swapped);
        let map = Arc::new(VmaMap::new(&read()?, is_marker, || self.stack_tops()));
        *latest = Some((Instant::now(), Arc::clone(&map)));
        Ok(map)
    }

    /// The map that the last request went by.
    pub fn last_vma_map(&self) -> Option<Arc<VmaMap>> {
        lock(&self.vma_map).as_ref().map(|(_, map)| Arc::clone(map))
    }

    /// The main thread is left out: its descriptor lies beside the heap, not on its stack.
    fn stack_tops(&self) -> Vec<VirtAddr> {
        let others = self.threads().into_iter().filter(|&tid| tid != self.pid);
        let mut tops: Vec<_> = others.filter_map(|tid| sys::robust_list(tid).ok()).collect();
        tops.sort_unstable();
        tops
    }

    /// Advises the first `length` bytes of a region. The outer error concerns the whole process,
    /// and the inner one only this range.
    pub fn madvise(
        &self,
        region: Region,
        length: Bytes,
        advice: Advice,
    ) -> Result<nix::Result<()>> {
        match sys::process_madvise(self.pidfd(), region.start(), length, advice) {
            Err(Errno::ESRCH) => Err(Error::Gone),
            Err(errno @ (Errno::EPERM | Errno::EACCES | Errno::ENOSYS)) => {
                Err(Error::call("process_madvise")(errno))
            }
            result => Ok(result),
        }
    }

    /// The resident pages of a region, each with its NUMA node.
    pub fn page_nodes(&self, region: Region) -> Result<Vec<(VirtAddr, Node)>> {
        let pages: Vec<_> = (0..PAGES_PER_REGION).map(|index| region.page(index)).collect();
        let nodes =
            sys::move_pages(self.thread(), &pages, None).map_err(Error::call("move_pages"))?;
        Ok(pages.into_iter().zip(nodes).filter_map(|(page, node)| Some((page, node?))).collect())
    }

    /// The CPUs on which an even sample of the threads ran last.
    pub fn recent_cpus(&self, threads: &[i32]) -> impl Iterator<Item = Cpu> {
        const SAMPLE: usize = 16;
        let sample = threads.iter().step_by(threads.len().div_ceil(SAMPLE).max(1));
        sample.filter_map(|&tid| self.name_and_last_cpu(tid)).map(|(_, cpu)| cpu)
    }

    pub fn name_and_last_cpu(&self, tid: i32) -> Option<(String, Cpu)> {
        let text = read_text(self.path(&format!("task/{tid}/stat"))).ok()?;
        let stat = Stat::from_read(text.as_bytes()).ok()?;
        Some((stat.comm, Cpu(stat.processor?.try_into().ok()?)))
    }
}
