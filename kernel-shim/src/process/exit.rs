//! Tells when a process is exiting, when it has, and what it used.

use std::fs;
use std::os::fd::OwnedFd;

use hugepaged_types::Bytes;
use procfs::FromRead;
use procfs::process::{Stat, StatFlags};

use crate::parse::read_text;
use crate::{Error, Result, sys};

/// A descriptor that becomes readable once every thread of the process has exited.
pub fn pidfd(pid: i32) -> Result<OwnedFd> {
    sys::pidfd_open(pid).map_err(Error::call("pidfd_open"))
}

/// The kernel's account of a child, and of the descendants that it waited for.
pub struct Usage {
    pub minor_faults: u64,
    /// The highest RSS that any one of them reached.
    pub peak_resident: Bytes,
}

/// Blocks until the child has exited, and leaves it to be reaped.
pub fn usage(child: i32) -> Result<Usage> {
    let usage = sys::usage_at_exit(child).map_err(Error::call("waitid"))?;
    Ok(Usage {
        minor_faults: usage.ru_minflt.cast_unsigned(),
        peak_resident: Bytes(usage.ru_maxrss.cast_unsigned() << 10),
    })
}

/// Whether no thread of the process will run its code again. Freeing a large address space takes
/// long, and all that while the process is no zombie yet, and calls on it fail in many ways.
pub fn is_exiting(pid: i32) -> bool {
    let is_dying = |stat: Stat| {
        let flags = StatFlags::PF_EXITING | StatFlags::PF_SIGNALED;
        // exit_group leaves SIGKILL pending for each other thread.
        stat.flags & flags.bits() != 0 || stat.signal & (1 << (libc::SIGKILL - 1)) != 0
    };
    let threads = match fs::read_dir(format!("/proc/{pid}/task")) {
        Ok(threads) => threads,
        Err(error) => return has_gone(&error),
    };
    threads.flatten().all(|thread| match read_text(thread.path().join("stat")) {
        Ok(text) => Stat::from_read(text.as_bytes()).is_ok_and(is_dying),
        Err(Error::File { cause, .. }) => has_gone(&cause),
        Err(_) => false,
    })
}

fn has_gone(error: &std::io::Error) -> bool {
    matches!(error.raw_os_error(), Some(libc::ENOENT | libc::ESRCH))
}
