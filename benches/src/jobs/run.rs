//! One run of a job under one rival, as the kernel accounts for it.

use std::{
    path::Path,
    process::{Command, Stdio},
    time::Instant,
};

use anyhow::Result;
use hugepaged_kernel::exit;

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

pub fn run(script: &str, size: u32, folder: &Path, rival: Rival) -> Result<Usage> {
    let mut command = rival.shell()?;
    command.args(["-ec", script]).current_dir(folder).env("N", size.to_string());
    let started = Instant::now();
    let mut process = Process::spawn_with(&mut command, Stdio::null())?;
    let usage = exit::usage(process.pid())?;
    let seconds = started.elapsed().as_secs_f64();
    process.finish()?;
    let faults = usage.minor_faults as f64;
    let peak_mebibytes = usage.peak_resident.0 as f64 / f64::from(1 << 20);
    Ok(Usage { seconds, faults, peak_mebibytes })
}
