//! A command that a trial starts. Its failure is an error that quotes it, and it ends with the trial.

use std::fs::File;
use std::io::{Read, Seek, SeekFrom};
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};

use anyhow::{Context, bail};
use hugepaged_kernel::exit::{self, Usage};
use nix::sys::signal::{Signal, killpg};
use nix::unistd::Pid;
use tokio::net::unix::pipe;

const QUOTED_BYTES: u64 = 400;

pub struct Child {
    pub process: tokio::process::Child,
    errors: File,
}

impl Child {
    pub fn spawn(mut command: Command, stdout: Stdio) -> anyhow::Result<Self> {
        let errors = tempfile::tempfile().context("cannot create a temporary file")?;
        let program = command.get_program().to_owned();
        command.stdin(Stdio::null()).stdout(stdout).stderr(errors.try_clone()?);
        // A group of its own, so that all of a pipeline can be ended.
        command.process_group(0);
        let spawned = tokio::process::Command::from(command).spawn();
        Ok(Self {
            process: spawned.with_context(|| format!("cannot run {}", program.display()))?,
            errors,
        })
    }

    /// `None` once it has been waited for.
    pub fn pid(&self) -> Option<i32> {
        self.process.id().map(u32::cast_signed)
    }

    /// Waits for the exit. Reaping discards the usage, so this comes before [`Self::succeed`].
    pub async fn usage(&self) -> anyhow::Result<Usage> {
        let pid = self.pid().expect("it has not been reaped");
        pipe::Receiver::from_owned_fd_unchecked(exit::pidfd(pid)?)?.readable().await?;
        Ok(exit::usage(pid)?)
    }

    /// `name` is what an error calls the command.
    pub async fn succeed(&mut self, name: &str) -> anyhow::Result<()> {
        let status = self.process.wait().await?;
        if status.success() {
            return Ok(());
        }
        let start = self.errors.metadata()?.len().saturating_sub(QUOTED_BYTES);
        let mut tail = Vec::new();
        self.errors.seek(SeekFrom::Start(start))?;
        (&self.errors).take(QUOTED_BYTES).read_to_end(&mut tail)?;
        match String::from_utf8_lossy(&tail).trim() {
            "" => bail!("{name} failed ({status})"),
            words => bail!("{name} failed ({status}): {words}"),
        }
    }
}

impl Drop for Child {
    fn drop(&mut self) {
        if let Some(pid) = self.pid() {
            let _ = killpg(Pid::from_raw(pid), Signal::SIGTERM);
        }
    }
}
