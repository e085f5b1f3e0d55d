//! One run of a job under one rival, as the kernel accounts for it.

#![allow(unsafe_code)]

use std::{
    io, mem,
    path::Path,
    process::{Command, Stdio},
    time::Instant,
};

use anyhow::{Result, ensure};
use nix::libc;

use crate::{
    daemon::Daemon,
    process::Process,
    programs::{set_all_huge, set_glibc_switch},
};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Rival {
    Nothing,
    /// The same as `Nothing`, to show the noise.
    Control,
    Hugepaged,
    AllHuge,
    GlibcSwitch,
}

impl Rival {
    pub const ALL: [Self; 5] =
        [Self::Nothing, Self::Control, Self::Hugepaged, Self::AllHuge, Self::GlibcSwitch];

    pub const fn name(self) -> &'static str {
        match self {
            Self::Nothing => "no daemon",
            Self::Control => "no daemon again",
            Self::Hugepaged => "hugepaged",
            Self::AllHuge => "all-huge",
            Self::GlibcSwitch => "glibc switch",
        }
    }

    pub const fn needs_libc(self) -> bool {
        matches!(self, Self::AllHuge | Self::GlibcSwitch)
    }

    fn shell(self) -> Result<Command> {
        let mut command = Command::new("sh");
        match self {
            Self::Nothing | Self::Control => {}
            Self::Hugepaged => {
                command = Command::new(Daemon::executable()?);
                command.args(["--config=/dev/null", "--", "sh"]);
            }
            Self::AllHuge => _ = set_all_huge(&mut command)?,
            Self::GlibcSwitch => _ = set_glibc_switch(&mut command),
        }
        Ok(command)
    }
}

/// Of the job and the children that it waited for. The peak is that of the largest of them.
#[derive(Clone, Copy, Debug)]
pub struct Usage {
    pub seconds: f64,
    pub faults: f64,
    pub peak_mebibytes: f64,
}

/// Waits for the child to exit, and leaves it to be reaped.
fn usage_at_exit(pid: i32) -> Result<libc::rusage> {
    // SAFETY: both structures are plain numbers, for which zeroes are valid.
    let (mut info, mut usage): (libc::siginfo_t, libc::rusage) = unsafe { mem::zeroed() };
    let flags = libc::WEXITED | libc::WNOWAIT;
    // SAFETY: the kernel writes only to these two, which outlive the call. libc's wrapper has no
    // argument for the usage.
    let result = unsafe {
        libc::syscall(libc::SYS_waitid, libc::P_PID, pid, &raw mut info, flags, &raw mut usage)
    };
    ensure!(result == 0, io::Error::last_os_error());
    Ok(usage)
}

pub fn run(script: &str, size: u32, folder: &Path, rival: Rival) -> Result<Usage> {
    let mut command = rival.shell()?;
    command.args(["-ec", script]).current_dir(folder).env("N", size.to_string());
    let started = Instant::now();
    let mut process = Process::spawn_with(&mut command, Stdio::null())?;
    let usage = usage_at_exit(process.pid())?;
    let seconds = started.elapsed().as_secs_f64();
    process.finish()?;
    let (faults, peak_mebibytes) = (usage.ru_minflt as f64, usage.ru_maxrss as f64 / 1024.0);
    Ok(Usage { seconds, faults, peak_mebibytes })
}
