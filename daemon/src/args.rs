//! The command line.

use std::ffi::OsString;
use std::path::PathBuf;

/// Puts hot memory on transparent huge pages, and splits underused ones.
///
/// With --pid or a command, hugepaged manages those processes and their descendants until they
/// exit. With neither, it runs as the system service, which only observes until a rule in the
/// config selects processes to manage. Use hugepagectl to query and control it.
#[derive(Debug, clap::Parser)]
#[command(version)]
pub struct Args {
    /// Read this config file [service default: /etc/hugepaged/config.toml, with conf.d/*.toml]
    #[arg(long, value_name = "FILE")]
    pub config: Option<PathBuf>,

    /// Reload the config whenever its files change
    #[arg(long)]
    pub watch: bool,

    /// Listen for hugepagectl on this socket [default: under /run/hugepaged]
    #[arg(long, value_name = "PATH")]
    pub socket: Option<PathBuf>,

    /// Save the pause state in this directory [service default: /var/lib/hugepaged]
    #[arg(long, value_name = "DIR")]
    pub state_dir: Option<PathBuf>,

    /// Sample and decide, but change no mapping
    #[arg(long)]
    pub dry_run: bool,

    /// Start the command with a library that aligns large shared mappings for huge pages
    #[arg(long, requires = "command")]
    pub preload: bool,

    /// Manage this running process; may be repeated
    #[arg(long = "pid", value_name = "PID", value_parser = clap::value_parser!(i32).range(1..))]
    pub pids: Vec<i32>,

    /// Record all observations to this new file, for hugepagectl replay
    #[arg(long, value_name = "FILE")]
    pub record: Option<PathBuf>,

    /// Stop recording at this size
    #[arg(long, value_name = "SIZE", default_value = "64MiB", requires = "record", value_parser = hugepaged_recording::parse_size_limit)]
    pub record_max_size: u64,

    /// Log each action
    #[arg(short, long)]
    pub verbose: bool,

    /// Print only errors
    #[arg(short, long, conflicts_with = "verbose")]
    pub quiet: bool,

    /// Run this command and manage it; signals and the exit status are those of the command
    #[arg(last = true, value_name = "COMMAND")]
    pub command: Vec<OsString>,
}

impl Args {
    pub fn is_service(&self) -> bool {
        self.pids.is_empty() && self.command.is_empty()
    }
}
