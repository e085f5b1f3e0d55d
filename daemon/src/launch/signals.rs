//! Signals, read from a descriptor on the loop.

use std::io;
use std::os::fd::AsFd;

use nix::sys::signal::{SigSet, Signal};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use tokio::net::unix::pipe;

const HANDLED: [Signal; 6] = [
    Signal::SIGHUP,
    Signal::SIGINT,
    Signal::SIGQUIT,
    Signal::SIGTERM,
    Signal::SIGUSR1,
    Signal::SIGUSR2,
];

/// Blocks the handled signals. Call this before any thread starts.
pub fn block() -> nix::Result<()> {
    SigSet::from_iter(HANDLED).thread_block()
}

/// The signals that [`block`] holds back.
pub struct Signals {
    fd: SignalFd,
    /// A duplicate of `fd`. tokio waits on any descriptor as on a pipe, and `AsyncFd` needs `unsafe`.
    readiness: pipe::Receiver,
}

impl Signals {
    pub fn open() -> io::Result<Self> {
        let flags = SfdFlags::SFD_CLOEXEC | SfdFlags::SFD_NONBLOCK;
        let fd = SignalFd::with_flags(&SigSet::from_iter(HANDLED), flags)?;
        let readiness = pipe::Receiver::from_owned_fd_unchecked(fd.as_fd().try_clone_to_owned()?)?;
        Ok(Self { fd, readiness })
    }

    pub async fn next(&self) -> io::Result<Signal> {
        let read = || Ok(self.fd.read_signal()?.ok_or(io::ErrorKind::WouldBlock)?);
        loop {
            self.readiness.readable().await?;
            match self.readiness.try_io(read) {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
                info => return Ok(Signal::try_from(info?.ssi_signo.cast_signed())?),
            }
        }
    }
}
