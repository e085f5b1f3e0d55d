//! Forks the daemon off, so that the process left behind cannot tell that it ever had a child.

#![allow(unsafe_code)]

use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, RawFd};
use std::os::unix::net::UnixStream;

use nix::errno::Errno;
use nix::sys::prctl;
use nix::sys::wait::{WaitPidFlag, waitpid};
use nix::unistd::{self, ForkResult, Pid};

use super::task_limit;

/// Each side has one end of a channel, which `exec` closes.
pub enum Side {
    /// The process that called [`detach`].
    Launcher(UnixStream),
    /// The daemon, in a session of its own, so that no signal to the caller's group or terminal
    /// reaches it. Of the caller's descriptors it has only stderr.
    Daemon(UnixStream),
}

/// Forks the daemon. The caller must have one thread, and no descriptor open but inherited ones.
/// `daemon_tasks` is how many threads the daemon will have.
///
/// Fails with `EAGAIN` if a limit on tasks has no room for the daemon's and the command's.
pub fn detach(daemon_tasks: u64) -> io::Result<Side> {
    let (launcher_end, daemon_end) = UnixStream::pair()?;
    // A subreaper would adopt the orphaned daemon, and PID 1 cannot help doing so.
    let is_subreaper = prctl::get_child_subreaper()?;
    let is_init = std::process::id() == 1;
    prctl::set_child_subreaper(false)?;
    let forked = match fork_without_sigchld() {
        Ok(None) => {
            drop(launcher_end);
            return Ok(Side::Daemon(fork_daemon(daemon_end, daemon_tasks, is_init)));
        }
        Ok(Some(intermediate)) => {
            drop(daemon_end);
            await_daemon(intermediate, &launcher_end, is_init)
        }
        Err(errno) => Err(errno),
    };
    prctl::set_child_subreaper(is_subreaper)?;
    forked?;
    Ok(Side::Launcher(launcher_end))
}

/// A child with no exit signal leaves no SIGCHLD pending for the command, and a plain `wait` does
/// not see it. Returns `None` in the child.
fn fork_without_sigchld() -> nix::Result<Option<Pid>> {
    // SAFETY: with no flags and no stack, clone is fork. There is one thread, so the child finds no
    // lock held. Its libc has a stale thread ID, which nothing in `fork_daemon` uses, and which
    // libc's own fork sets anew.
    let result = unsafe { libc::syscall(libc::SYS_clone, 0usize, 0usize, 0usize, 0usize, 0usize) };
    let pid = i32::try_from(Errno::result(result)?).map_err(|_| Errno::ERANGE)?;
    Ok((pid != 0).then(|| Pid::from_raw(pid)))
}

/// Takes the intermediate process's one byte: zero, or why it could not fork the daemon.
fn await_daemon(intermediate: Pid, channel: &UnixStream, is_init: bool) -> nix::Result<()> {
    let mut errno = [0];
    let forked = match (unistd::read(channel, &mut errno)?, errno) {
        (0, _) => Err(Errno::ECHILD),
        (_, [0]) => Ok(()),
        (_, [errno]) => Err(Errno::from_raw(errno.into())),
    };
    if forked.is_err() || !is_init {
        waitpid(intermediate, Some(WaitPidFlag::__WALL))?;
    }
    forked
}

/// Runs in the intermediate process, and returns only in the daemon. If `stays`, the intermediate
/// process remains as the daemon's parent.
fn fork_daemon(channel: UnixStream, daemon_tasks: u64, stays: bool) -> UnixStream {
    let forked = leave_caller(channel.as_raw_fd())
        .and_then(|()| task_limit::reserve_tasks(daemon_tasks))
        // SAFETY: there is one thread, so the child finds no lock held.
        .and_then(|()| unsafe { unistd::fork() });
    let status = match forked {
        // The daemon sends the zero byte itself, so that it comes before its other messages.
        Ok(ForkResult::Child) => {
            task_limit::raise_nproc_limit();
            let _ = unistd::write(&channel, &[0]);
            return channel;
        }
        Ok(ForkResult::Parent { child }) => {
            drop(channel);
            if stays {
                let _ = waitpid(child, None);
            }
            0
        }
        Err(errno) => {
            let _ = unistd::write(&channel, &[u8::try_from(errno as i32).unwrap_or(u8::MAX)]);
            1
        }
    };
    // SAFETY: the call ends the process, and runs no code of ours.
    unsafe { libc::_exit(status) }
}

/// Leaves the caller's session, and closes its descriptors but stderr.
fn leave_caller(channel: RawFd) -> nix::Result<()> {
    unistd::setsid()?;
    let errno = |error: io::Error| Errno::from_raw(error.raw_os_error().unwrap_or(libc::EIO));
    let null = File::options().read(true).write(true).open("/dev/null").map_err(errno)?;
    unistd::dup2_stdin(&null)?;
    unistd::dup2_stdout(&null)?;
    drop(null);
    // close_range would do, but older container runtimes refuse it.
    let open = std::fs::read_dir("/proc/self/fd").map_err(errno)?.flatten();
    let open: Vec<RawFd> = open.filter_map(|fd| fd.file_name().to_str()?.parse().ok()).collect();
    for fd in open.into_iter().filter(|&fd| fd > libc::STDERR_FILENO && fd != channel) {
        // SAFETY: no value owns an inherited descriptor. The listing's own is closed already.
        unsafe { libc::close(fd) };
    }
    Ok(())
}
