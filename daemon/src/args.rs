//! The command line.

use std::ffi::OsString;
use std::path::PathBuf;

/// Gives huge pages to the memory that earns them.
///
/// With --pid or a command, manages those processes and their descendants until they have exited.
/// With neither, runs as the system service.
#[derive(Debug, clap::Parser)]
#[command(version)]
pub struct Args {
    /// The config [service default: /etc/hugepaged/config.toml, with conf.d/*.toml]
    #[arg(long, value_name = "FILE")]
    pub config: Option<PathBuf>,

    /// The control socket [default: under /run/hugepaged]
    #[arg(long, value_name = "PATH")]
    pub socket: Option<PathBuf>,

    /// Where a pause is kept across restarts [service default: /var/lib/hugepaged]
    #[arg(long, value_name = "DIR")]
    pub state_dir: Option<PathBuf>,

    /// Sample and decide, and change no mapping
    #[arg(long)]
    pub dry_run: bool,

    /// Manage this running process; may be repeated
    #[arg(long = "pid", value_name = "PID", value_parser = clap::value_parser!(i32).range(1..))]
    pub pids: Vec<i32>,

    /// Record all observations from the start in this new file, for hugepagectl replay
    #[arg(long, value_name = "FILE")]
    pub record: Option<PathBuf>,

    /// End the recording at this size
    #[arg(long, value_name = "SIZE", default_value = "64MiB", requires = "record", value_parser = hugepaged_recording::parse_size_limit)]
    pub record_max_size: u64,

    /// Log each action
    #[arg(short, long)]
    pub verbose: bool,

    /// Print only errors
    #[arg(short, long, conflicts_with = "verbose")]
    pub quiet: bool,

    /// Become this command, with the daemon beside it
    #[arg(last = true, value_name = "COMMAND")]
    pub command: Vec<OsString>,
}

impl Args {
    pub fn is_service(&self) -> bool {
        self.pids.is_empty() && self.command.is_empty()
    }
}
