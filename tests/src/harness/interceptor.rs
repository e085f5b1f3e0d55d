//! Counts, fails or hangs the daemon's calls to promote, through seccomp. The daemon has no test
//! hooks, and to it these are the kernel's doing.

#![allow(unsafe_code)]

use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::process::{Command, Output};
use std::sync::{Arc, Mutex};
use std::thread;

use nix::errno::Errno;

use super::{Daemon, Launch};

#[derive(Clone, Copy, Debug, Default)]
pub enum Collapses {
    #[default]
    Pass,
    Fail(Errno),
    Hang,
}

#[derive(Default)]
struct Shared {
    behaviour: Collapses,
    calls: usize,
}

// Offsets in `seccomp_data`.
const SECOND_ARGUMENT: u32 = 24;
const THIRD_ARGUMENT: u32 = 32;
const FOURTH_ARGUMENT: u32 = 40;
const MADV_COLLAPSE: u32 = libc::MADV_COLLAPSE.cast_unsigned();

pub struct Interceptor(Arc<Mutex<Shared>>);

/// Catches each call whose argument, at that offset, has that value. For the calling thread and its
/// future children.
fn install_filter(calls: &[(i64, u32, u32)]) -> OwnedFd {
    const LOAD: u16 = 0x20;
    const SKIP_UNLESS_EQUAL: u16 = 0x15;
    const RETURN: u16 = 0x06;
    let step = |code, k, skip| libc::sock_filter { code, jt: 0, jf: skip, k };
    let catch = |&(call, argument, value): &(i64, u32, u32)| {
        [
            step(LOAD, 0, 0),
            step(SKIP_UNLESS_EQUAL, call.try_into().unwrap(), 3),
            step(LOAD, argument, 0),
            step(SKIP_UNLESS_EQUAL, value, 1),
            step(RETURN, libc::SECCOMP_RET_USER_NOTIF, 0),
        ]
    };
    let allow = step(RETURN, libc::SECCOMP_RET_ALLOW, 0);
    let mut steps = Vec::from_iter(calls.iter().flat_map(catch).chain([allow]));
    let filter =
        libc::sock_fprog { len: steps.len().try_into().unwrap(), filter: steps.as_mut_ptr() };
    // SAFETY: the kernel copies the filter during the call.
    let fd = unsafe {
        libc::syscall(
            libc::SYS_seccomp,
            libc::SECCOMP_SET_MODE_FILTER,
            libc::SECCOMP_FILTER_FLAG_NEW_LISTENER,
            &raw const filter,
        )
    };
    // SAFETY: the call returned a new descriptor.
    unsafe { OwnedFd::from_raw_fd(Errno::result(fd).unwrap().try_into().unwrap()) }
}

fn supervise(listener: &OwnedFd, shared: &Mutex<Shared>) {
    loop {
        // SAFETY: the structure is plain integers.
        let mut call: libc::seccomp_notif = unsafe { std::mem::zeroed() };
        // SAFETY: the request is for this structure.
        if unsafe {
            libc::ioctl(listener.as_raw_fd(), libc::SECCOMP_IOCTL_NOTIF_RECV, &raw mut call)
        } != 0
        {
            return;
        }
        let mut shared = shared.lock().unwrap();
        shared.calls += 1;
        let (error, flags) = match shared.behaviour {
            Collapses::Pass => (0, libc::SECCOMP_USER_NOTIF_FLAG_CONTINUE.try_into().unwrap()),
            Collapses::Fail(errno) => (-(errno as i32), 0),
            Collapses::Hang => continue,
        };
        let answer = libc::seccomp_notif_resp { id: call.id, val: 0, error, flags };
        // SAFETY: the request is for this structure.
        unsafe {
            libc::ioctl(listener.as_raw_fd(), libc::SECCOMP_IOCTL_NOTIF_SEND, &raw const answer)
        };
    }
}

/// Runs `start` in a thread that has the filter.
fn intercept<T: Send>(
    calls: &[(i64, u32, u32)],
    shared: Arc<Mutex<Shared>>,
    start: impl FnOnce() -> T + Send,
) -> T {
    let (listeners, listener) = std::sync::mpsc::channel();
    thread::spawn(move || supervise(&listener.recv().unwrap(), &shared));
    let filtered = move || {
        listeners.send(install_filter(calls)).unwrap();
        start()
    };
    thread::scope(|scope| scope.spawn(filtered).join().unwrap())
}

/// Runs a command as on a kernel whose `madvise` does not know `MADV_COLLAPSE`.
pub fn without_madv_collapse(command: &mut Command) -> Output {
    let shared = Shared { behaviour: Collapses::Fail(Errno::EINVAL), calls: 0 };
    let calls = [(libc::SYS_madvise, THIRD_ARGUMENT, MADV_COLLAPSE)];
    intercept(&calls, Arc::new(shared.into()), || command.output().unwrap())
}

impl Interceptor {
    /// Lets the daemon's probes pass, and counts from then on.
    pub fn start(launch: Launch) -> (Self, Daemon) {
        let shared = Arc::<Mutex<Shared>>::default();
        let calls = [
            (libc::SYS_process_madvise, FOURTH_ARGUMENT, MADV_COLLAPSE),
            (libc::SYS_ioctl, SECOND_ARGUMENT, hugepaged_mmshim::abi::IOC_PROMOTE),
        ];
        let daemon = intercept(&calls, Arc::clone(&shared), || launch.start());
        shared.lock().unwrap().calls = 0;
        (Self(shared), daemon)
    }

    pub fn set(&self, behaviour: Collapses) {
        self.0.lock().unwrap().behaviour = behaviour;
    }

    pub fn calls(&self) -> usize {
        self.0.lock().unwrap().calls
    }
}
