//! `hugepaged -- COMMAND`: the process that the caller started forks the daemon off, waits until
//! that is ready, and becomes the command.

use std::ffi::{OsStr, OsString};
use std::io::{self, Read, Write};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};

use anyhow::{Context, anyhow};
use hugepaged_api::Text;
use hugepaged_kernel::launch::{self, Account, Side};
use nix::unistd::{AccessFlags, access};

use super::preload;
use crate::args::Args;

/// Sent by the daemon. Anything else is the text of its error.
const READY: u8 = 0;
/// Sent by the launcher. A successful `exec` closes the channel instead.
const EXEC_FAILED: u8 = 1;

#[derive(Debug, thiserror::Error)]
#[error("cannot run {0}")]
struct CannotRun(String);

/// The exit codes of `env` and `timeout`, which tell the daemon's failures from the command's.
pub fn status_of_failure(error: &anyhow::Error, has_command: bool) -> i32 {
    let cannot_run = error.is::<CannotRun>();
    match error.downcast_ref::<io::Error>() {
        Some(cause) if cannot_run && cause.kind() == io::ErrorKind::NotFound => 127,
        Some(_) if cannot_run => 126,
        _ if has_command => 125,
        _ => 1,
    }
}

/// The daemon's handle on the process that is about to become the command.
pub struct Launcher {
    channel: UnixStream,
    pub pid: i32,
    /// What the command will run, if it can be found.
    pub program: Option<PathBuf>,
    /// The launcher's parent, which may be `sudo`.
    pub parent: i32,
}

/// Returns `Ok` only in the daemon, which needs room for `threads`. Call this before any starts.
pub fn fork_daemon(args: &Args, threads: u64) -> anyhow::Result<Launcher> {
    let (pid, parent) = (nix::unistd::getpid().as_raw(), nix::unistd::getppid().as_raw());
    let ld_preload = args.preload.then(preload::ld_preload).transpose()?;
    match launch::detach(threads) {
        Ok(Side::Daemon(channel)) => {
            Ok(Launcher { channel, pid, program: find_program(&args.command[0]), parent })
        }
        Ok(Side::Launcher(mut channel)) => {
            await_daemon(&mut channel)?;
            let error = exec(&args.command, ld_preload);
            // The daemon removes its socket and its recording before the caller learns of this.
            let _ = channel.write_all(&[EXEC_FAILED]).and_then(|()| channel.read(&mut [0]));
            Err(error)
        }
        Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
            if !args.quiet {
                let _ = writeln!(
                    io::stderr(),
                    "hugepaged: warning: the limit on tasks leaves no room for the daemon, so {} runs unmanaged",
                    Text::from(args.command[0].to_string_lossy().into_owned())
                );
            }
            Err(exec(&args.command, ld_preload))
        }
        Err(error) => Err(error).context("cannot start the daemon"),
    }
}

fn await_daemon(channel: &mut UnixStream) -> anyhow::Result<()> {
    let mut first = [0];
    channel.read_exact(&mut first).map_err(|_| anyhow!("the daemon died as it started"))?;
    if first == [READY] {
        return Ok(());
    }
    let mut message = first.to_vec();
    channel.read_to_end(&mut message)?;
    Err(anyhow!("{}", String::from_utf8_lossy(&message)))
}

/// Returns only on failure.
fn exec(command: &[OsString], ld_preload: Option<OsString>) -> anyhow::Error {
    match Account::invoking_user() {
        Ok(account) => {
            anyhow::Error::new(launch::exec(&command[0], &command[1..], ld_preload, account))
                .context(CannotRun(command[0].to_string_lossy().into_owned()))
        }
        Err(error) => error.into(),
    }
}

/// Searches as `execvp` will: a server may fork and exit before its `/proc/PID/exe` can be read.
fn find_program(name: &OsStr) -> Option<PathBuf> {
    if name.as_encoded_bytes().contains(&b'/') {
        return Path::new(name).canonicalize().ok();
    }
    std::env::split_paths(&std::env::var_os("PATH")?)
        .map(|folder| folder.join(name))
        .find(|path| path.is_file() && access(path, AccessFlags::X_OK).is_ok())?
        .canonicalize()
        .ok()
}

impl Launcher {
    /// Lets the command start. Returns false if it could not.
    pub fn release(&self) -> bool {
        let mut channel = &self.channel;
        channel.write_all(&[READY]).is_ok() && channel.read_exact(&mut [0]).is_err()
    }

    /// Has the launcher fail with this error, if it is still waiting.
    pub fn refuse(mut self, error: &anyhow::Error) {
        let _ = self.channel.write_all(format!("{error:#}").as_bytes());
    }
}
