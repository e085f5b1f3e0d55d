//! The floor: `MADV_COLLAPSE` on every region of a process, with no sampling and no guard.

#![allow(unsafe_code)]

use std::{
    sync::mpsc::{self, RecvTimeoutError, Sender},
    thread::{self, JoinHandle},
    time::{Duration, Instant},
};

use anyhow::Result;
use nix::{errno::Errno, libc};
use procfs::process::{MMPermissions, MemoryMap, Process};

use crate::size::HUGE_PAGE;

/// For memory that has grown since.
const PASS_INTERVAL: Duration = Duration::from_secs(1);

pub struct CollapseLoop {
    running: Sender<()>,
    thread: JoinHandle<Result<Vec<Duration>>>,
}

impl CollapseLoop {
    pub fn start(pid: i32) -> Self {
        let private = MMPermissions::WRITE | MMPermissions::PRIVATE;
        Self::on(pid, move |map| map.inode == 0 && map.perms.contains(private))
    }

    /// Also on files and shared memory.
    pub fn on_everything(pid: i32) -> Self {
        Self::on(pid, |map| map.perms.contains(MMPermissions::READ))
    }

    fn on(pid: i32, is_wanted: impl Fn(&MemoryMap) -> bool + Send + 'static) -> Self {
        let (running, stopped) = mpsc::channel();
        let thread = thread::spawn(move || {
            let first = collapse_all(pid, &is_wanted)?;
            while stopped.recv_timeout(PASS_INTERVAL) == Err(RecvTimeoutError::Timeout) {
                collapse_all(pid, &is_wanted)?;
            }
            Ok(first)
        });
        Self { running, thread }
    }

    /// Returns what each collapse of the first pass took.
    pub fn stop(self) -> Result<Vec<Duration>> {
        drop(self.running);
        self.thread.join().expect("the loop does not panic")
    }
}

fn collapse_all(pid: i32, is_wanted: impl Fn(&MemoryMap) -> bool) -> Result<Vec<Duration>> {
    let maps = Process::new(pid)?.maps()?;
    let maps = maps.iter().filter(|map| is_wanted(map));
    // SAFETY: the call takes no pointer.
    let pidfd = Errno::result(unsafe { libc::syscall(libc::SYS_pidfd_open, pid, 0) })?;
    let collapse = |region| {
        let (iovec, started) = ([region * HUGE_PAGE, HUGE_PAGE], Instant::now());
        let (call, advice) = (libc::SYS_process_madvise, libc::MADV_COLLAPSE);
        // SAFETY: the kernel reads one iovec, which outlives the call.
        let result = unsafe { libc::syscall(call, pidfd, iovec.as_ptr(), 1usize, advice, 0) };
        (result > 0).then(|| started.elapsed())
    };
    let regions = maps.flat_map(|map| map.address.0.div_ceil(HUGE_PAGE)..map.address.1 / HUGE_PAGE);
    let times = regions.filter_map(collapse).collect();
    nix::unistd::close(i32::try_from(pidfd)?)?;
    Ok(times)
}
