//! A trial of a command, which is timed from its start to its exit.
//!
//! Every arm starts the command through a daemon of its own, so they differ only in its config. That
//! daemon claims the command, which keeps the service from managing the unmanaged arm.

use std::convert::Infallible;
use std::ffi::OsString;
use std::io::Write;
use std::os::fd::AsRawFd;
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, ensure};
use hugepaged_api::{Advice, Explanation, Method, RUNTIME_DIR, Subject, scoped_socket};
use nix::unistd::Uid;
use tokio::time::sleep;

use super::child::Child;
use super::memory::{self, Tree};
use super::{Arm, Experiment, Remainder, Run};
use crate::client::Client;

const IGNORE_ALL: &str = "[[rule]]\nmode = 'ignore'";
const PROMOTE_ALL: &str = "[promotion]
policy = 'sequential'
rate = 'unlimited'
min_resident = '0%'
max_added_rss = 'unlimited'
min_overhead = '0%'
fault = '2MiB'";
const GLIBC_SWITCH: &str = "glibc.malloc.hugetlb=1";
const POLL_INTERVAL: Duration = Duration::from_millis(20);
/// Reading memory takes at most one part in this many of the command's time.
const POLL_DIVISOR: u32 = 100;
const HUGE_DIVISOR: u32 = 500;
const EXPLAIN_INTERVAL: Duration = Duration::from_millis(200);

pub struct CommandTrial {
    daemon: PathBuf,
    command: Vec<OsString>,
    config: Option<PathBuf>,
}

/// The most that a run has held, and had on huge pages.
#[derive(Default)]
struct Peak {
    held: u64,
    huge: u64,
}

async fn watch_memory(mut tree: Tree, peak: &mut Peak) -> Infallible {
    let (mut wait, mut huge_due, mut held_then) = (POLL_INTERVAL, Instant::now(), 0);
    loop {
        sleep(wait).await;
        let started = Instant::now();
        tree.update();
        peak.held = peak.held.max(memory::held(&tree.members));
        wait = POLL_INTERVAL.max(started.elapsed() * POLL_DIVISOR);
        // A short job would otherwise be seen only before it has grown.
        if started >= huge_due || peak.held >= 2 * held_then {
            held_then = peak.held;
            peak.huge = peak.huge.max(memory::huge(&tree.members));
            huge_due = started + started.elapsed() * HUGE_DIVISOR;
        }
    }
}

/// Keeps the advice from the last time that the command had about its largest size.
async fn watch_advice(pid: i32, advice: &mut Vec<Advice>) {
    let socket = scoped_socket(RUNTIME_DIR, pid);
    let mut largest = 0;
    loop {
        sleep(EXPLAIN_INTERVAL).await;
        let Ok(mut client) = Client::connect(Some(&socket)) else { continue };
        let subject = Subject { tree: Some(pid), ..Subject::default() };
        let explained = client.call::<Explanation>(Method::Explain { subject, regions: None });
        if let Ok(explanation) = explained.await
            && explanation.resident_bytes >= largest / 2
        {
            largest = largest.max(explanation.resident_bytes);
            *advice = explanation.advice;
        }
    }
}

impl CommandTrial {
    pub fn new(command: Vec<OsString>, config: Option<PathBuf>) -> anyhow::Result<Self> {
        ensure!(Uid::effective().is_root(), "a trial needs root; run it with sudo");
        let daemon = std::env::current_exe()?.with_file_name("hugepaged");
        Ok(Self { daemon, command, config })
    }

    /// The config's file has no name, so nothing is left behind, and must outlive the start.
    fn start(&self, arm: Arm) -> anyhow::Result<(Child, std::fs::File)> {
        let mut file = tempfile::tempfile().context("cannot create a temporary file")?;
        let mut config = format!("/proc/{}/fd/{}", std::process::id(), file.as_raw_fd()).into();
        let mut command = Command::new(&self.daemon);
        match arm {
            Arm::Unmanaged => file.write_all(IGNORE_ALL.as_bytes())?,
            Arm::Managed => config = self.config.clone().unwrap_or(config),
            Arm::AllHuge => {
                file.write_all(PROMOTE_ALL.as_bytes())?;
                let own = std::env::var("GLIBC_TUNABLES").into_iter();
                let all: Vec<_> = own.chain([GLIBC_SWITCH.into()]).collect();
                command.env("GLIBC_TUNABLES", all.join(":"));
            }
        }
        command.args(["--quiet", "--config"]).arg::<PathBuf>(config).arg("--").args(&self.command);
        Ok((Child::spawn(command, Stdio::null())?, file))
    }
}

impl Experiment for CommandTrial {
    /// One run fills the page cache, and shows what stays on base pages.
    async fn warm_up(&mut self) -> anyhow::Result<Remainder> {
        let (mut child, _config) = self.start(Arm::Managed)?;
        let (pid, mut advice) = (child.pid().unwrap_or_default(), Vec::new());
        tokio::select! {
            result = child.succeed("the command") => result?,
            () = watch_advice(pid, &mut advice) => {}
        }
        // The command has ended, so there is nothing to wait for.
        advice.retain(|advice| advice.remedy != "wait");
        Ok(Remainder { advice, unswitched_bytes: 0 })
    }

    async fn run(&mut self, arm: Arm) -> anyhow::Result<Run> {
        let (mut tree, mut peak) = (Tree::new(), Peak::default());
        let started = Instant::now();
        let (mut child, _config) = self.start(arm)?;
        tree.members.extend(child.pid());
        let usage = tokio::select! {
            usage = child.usage() => usage?,
            never = watch_memory(tree, &mut peak) => match never {},
        };
        let value = started.elapsed().as_secs_f64();
        child.succeed("the command").await?;
        // Samples thin out on a slow or crowded host, and can miss a whole peak.
        let held_bytes = peak.held.max(usage.peak_resident.0);
        Ok(Run { value, held_bytes, huge_bytes: peak.huge })
    }
}
