//! The processes that calls are aimed at.

#![allow(unsafe_code)]

use std::io::{self, Read, Write};
use std::ops::Deref;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::panic::{self, AssertUnwindSafe};

use nix::sys::prctl::set_pdeathsig;
use nix::sys::signal::{Signal, kill};
use nix::sys::wait::{Id, WaitPidFlag, WaitStatus, waitid, waitpid};
use nix::unistd::{ForkResult, Pid, fork};

use super::area::Area;
use super::{guest, sys};

pub struct Process {
    pub pid: Pid,
    pidfd: OwnedFd,
}

impl Process {
    pub fn open(pid: Pid) -> Self {
        Self { pid, pidfd: sys::pidfd_open(pid.as_raw()) }
    }

    pub fn current() -> Self {
        Self::open(Pid::this())
    }

    pub fn pidfd(&self) -> BorrowedFd<'_> {
        self.pidfd.as_fd()
    }

    pub fn file(&self, name: &str) -> String {
        format!("/proc/{}/{name}", self.pid)
    }

    /// A field of smaps, summed over the mappings that start in the area.
    pub fn pages(&self, area: &Area, field: &str) -> usize {
        let (mut inside, mut kib) = (false, 0);
        for line in guest::read(&self.file("smaps")).lines() {
            let mut words = line.split_whitespace();
            let first = words.next().unwrap();
            if let Some((start, _)) = first.split_once('-') {
                inside =
                    (area.start()..area.end()).contains(&u64::from_str_radix(start, 16).unwrap());
            } else if inside && first.strip_suffix(':') == Some(field) {
                kib += words.next().unwrap().parse::<usize>().unwrap();
            }
        }
        kib / 4
    }

    pub fn huge_regions(&self, area: &Area) -> usize {
        self.pages(area, "AnonHugePages") / super::REGION
    }
}

/// A child's end of the line to its parent.
pub struct Parent(UnixStream);

impl Parent {
    /// Waits for [`Child::resume`].
    pub fn pause(&mut self) {
        self.0.write_all(&[0]).unwrap();
        self.0.read_exact(&mut [0]).unwrap();
    }
}

/// A forked copy of the test, which is killed when dropped.
pub struct Child {
    process: Process,
    line: UnixStream,
    status: Option<WaitStatus>,
}

impl Child {
    pub fn spawn(body: impl FnOnce(&mut Parent)) -> Self {
        let (line, childs_line) = UnixStream::pair().unwrap();
        // SAFETY: the only locks that a child takes are malloc's, which fork resets, and those of
        // a panic, which another thread holds only once the test has failed.
        match unsafe { fork() }.unwrap() {
            ForkResult::Parent { child } => {
                Self { process: Process::open(child), line, status: None }
            }
            ForkResult::Child => {
                // What the harness captures would die with the child.
                panic::set_hook(Box::new(|info| drop(writeln!(io::stderr(), "a child {info}"))));
                let result = panic::catch_unwind(AssertUnwindSafe(|| {
                    set_pdeathsig(Signal::SIGKILL).unwrap();
                    body(&mut Parent(childs_line));
                }));
                // SAFETY: the call takes no pointer, and skips the parent's destructors.
                unsafe { libc::_exit(result.is_err().into()) }
            }
        }
    }

    /// Returns when the child first pauses.
    pub fn paused(body: impl FnOnce(&mut Parent)) -> Self {
        let mut child = Self::spawn(body);
        child.await_pause();
        child
    }

    /// Shares our pages until it is finished, and then checks its view of the area.
    pub fn sharing(area: &mut Area) -> Self {
        Self::paused(|parent| {
            parent.pause();
            area.check_all();
        })
    }

    pub fn idle() -> Self {
        Self::paused(Parent::pause)
    }

    pub fn resume(&mut self) {
        self.line.write_all(&[0]).unwrap();
    }

    /// Lets a paused child run to its next pause.
    pub fn step(&mut self) {
        self.resume();
        self.await_pause();
    }

    /// Lets a paused child run to its end.
    #[track_caller]
    pub fn finish(mut self) {
        self.resume();
        self.join();
    }

    #[track_caller]
    pub fn join(mut self) {
        assert_eq!(self.reap(), WaitStatus::Exited(self.pid, 0), "the child failed");
    }

    pub fn has_exited(&self) -> bool {
        self.peek(WaitPidFlag::WNOHANG) != WaitStatus::StillAlive
    }

    /// Leaves a zombie.
    pub fn kill(&self) {
        kill(self.pid, Signal::SIGKILL).unwrap();
        self.peek(WaitPidFlag::empty());
    }

    pub fn reap(&mut self) -> WaitStatus {
        *self.status.get_or_insert_with(|| waitpid(self.process.pid, None).unwrap())
    }

    fn peek(&self, flags: WaitPidFlag) -> WaitStatus {
        waitid(Id::Pid(self.pid), flags | WaitPidFlag::WEXITED | WaitPidFlag::WNOWAIT).unwrap()
    }

    fn await_pause(&mut self) {
        self.line.read_exact(&mut [0]).expect("the child failed");
    }
}

impl Deref for Child {
    type Target = Process;

    fn deref(&self) -> &Process {
        &self.process
    }
}

impl Drop for Child {
    fn drop(&mut self) {
        if self.status.is_none() {
            self.kill();
            self.reap();
        }
    }
}
