//! The command line.

use std::path::PathBuf;
use std::time::{Duration, SystemTime};

use hugepaged_types::Bytes;

/// Queries and controls hugepaged.
#[derive(clap::Parser)]
#[command(version)]
pub struct Args {
    /// The daemon's socket [default: the service's, or that of the only scoped run]
    #[arg(long, global = true, value_name = "PATH", env = "HUGEPAGED_SOCKET")]
    pub socket: Option<PathBuf>,

    /// Print JSON
    #[arg(long, global = true)]
    pub json: bool,

    #[command(subcommand)]
    pub command: Command,
}

#[derive(clap::Subcommand)]
pub enum Command {
    /// Say what this kernel allows, what works against hugepaged, and what to do; needs no daemon
    Doctor,
    /// Show the backend, policies, budgets, totals and health
    Status {
        /// Fail if the daemon cannot do its job
        #[arg(long)]
        check: bool,
    },
    /// List processes
    Ps,
    /// Watch processes or units, with a heat map and the map of physical memory
    Top {
        /// The time between updates
        #[arg(long, value_name = "DURATION", default_value = "2s", value_parser = humantime::parse_duration)]
        interval: Duration,
    },
    /// Rank services by what they would gain or free, as an estimate
    Report,
    /// Account for every resident byte: huge, waiting, or why not
    Explain {
        #[command(flatten)]
        subject: Subject,
        /// Also list the address ranges
        #[arg(long)]
        regions: bool,
    },
    /// List the latest actions, each with its reason and outcome
    Log(Log),
    /// Print the metrics in the Prometheus text format
    Metrics,
    /// Show what each gigabyte of physical memory holds, and what keeps it from being a 1 GiB page
    Physical,
    /// Read the config again; a bad one changes nothing
    Reload,
    /// Stop all action
    Pause {
        /// Resume after this long, such as 90s or 2h
        #[arg(long = "for", value_name = "DURATION", value_parser = humantime::parse_duration)]
        length: Option<Duration>,
    },
    /// End a pause
    Resume,
    /// Promote now whatever passes the guards, hot or not
    Promote(Job),
    /// Split huge pages, and keep them split for ten minutes
    Demote(Job),
    /// Free the zero-filled pages inside huge pages
    Reclaim(Job),
    /// Make free gigabytes of physical memory (patched kernel)
    Compact(Compact),
    /// Record what the daemon observes, until interrupted
    Record(Record),
    /// Run a recording through a config, and compare the decisions; needs no daemon and no root
    Replay {
        /// A file from `hugepagectl record` or `hugepaged --record`
        file: PathBuf,
        /// The config to try [default: the recorded one]
        #[arg(long, value_name = "FILE")]
        config: Option<PathBuf>,
    },
    /// Work with config files, with no daemon
    #[command(subcommand)]
    Config(ConfigCommand),
}

#[derive(clap::Subcommand)]
pub enum ConfigCommand {
    /// Validate a file with its drop-ins, and print the effective config
    Check {
        /// A config, or a drop-in, which is checked with the rest of its config
        file: PathBuf,
        /// Read the drop-ins from here [default: conf.d beside a file named config.toml]
        #[arg(long, value_name = "DIR")]
        drop_ins: Option<PathBuf>,
    },
}

#[derive(clap::Args)]
#[group(required = true, multiple = false)]
pub struct Subject {
    /// One process
    #[arg(long)]
    pid: Option<i32>,
    /// All processes of a systemd unit, or of a pod
    #[arg(long)]
    unit: Option<String>,
}

impl From<Subject> for hugepaged_api::Subject {
    fn from(Subject { pid, unit }: Subject) -> Self {
        Self { pid, unit }
    }
}

#[derive(clap::Args)]
pub struct Job {
    #[command(flatten)]
    subject: Subject,
    /// The most to promote, to split, or to free, such as 512M
    #[arg(long, value_name = "SIZE", value_parser = size)]
    max: Option<u64>,
    /// Say what would happen, and change nothing
    #[arg(long)]
    dry_run: bool,
}

fn size(text: &str) -> Result<u64, &'static str> {
    match hugepaged_config::parse_size(text).ok_or("expected a size such as 512M or 2GiB")? {
        size if size < Bytes::PAGE => Err("that is less than a page; is the unit missing?"),
        size => Ok(size.0),
    }
}

impl From<Job> for hugepaged_api::Job {
    fn from(job: Job) -> Self {
        Self { subject: job.subject.into(), max_bytes: job.max, dry_run: Some(job.dry_run) }
    }
}

#[derive(clap::Args)]
pub struct Compact {
    /// How many should be free afterwards; fail if fewer are [default: as many as can be]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    gigabytes: Option<u32>,
    /// Only on this NUMA node
    #[arg(long, value_name = "N")]
    node: Option<u16>,
    /// Drop the clean page cache that is in the way, rather than move it
    #[arg(long)]
    drop_cache: bool,
    /// Say what would happen, and change nothing
    #[arg(long)]
    dry_run: bool,
}

impl From<Compact> for hugepaged_api::Compact {
    fn from(Compact { gigabytes, node, drop_cache, dry_run }: Compact) -> Self {
        Self { gigabytes, node, drop_cache: Some(drop_cache), dry_run: Some(dry_run) }
    }
}

#[derive(clap::Args)]
pub struct Log {
    /// From this time: so long ago, such as 10m, or in UTC, such as "2026-01-31 14:00:00"
    #[arg(long, value_name = "TIME", value_parser = unix_time)]
    since: Option<f64>,
    /// Up to this time
    #[arg(long, value_name = "TIME", value_parser = unix_time)]
    until: Option<f64>,
    /// Of one process
    #[arg(long)]
    pid: Option<i32>,
    /// Of a systemd unit, or of a pod
    #[arg(long)]
    unit: Option<String>,
    /// Only so many of the newest
    #[arg(short = 'n', long, value_name = "N")]
    lines: Option<usize>,
}

fn unix_time(text: &str) -> Result<f64, &'static str> {
    let seconds = |time: SystemTime| {
        time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default().as_secs_f64()
    };
    let ago = humantime::parse_duration(text.trim_end_matches("ago").trim());
    let spelled_out = ["", ":00", " 00:00:00"]
        .iter()
        .find_map(|rest| humantime::parse_rfc3339_weak(&format!("{text}{rest}")).ok());
    (spelled_out.map(seconds))
        .or(ago.ok().map(|ago| seconds(SystemTime::now()) - ago.as_secs_f64()))
        .ok_or("expected a time ago, such as 10m, or one in UTC, such as \"2026-01-31 14:00:00\"")
}

impl From<Log> for hugepaged_api::LogFilter {
    fn from(Log { since, until, pid, unit, lines }: Log) -> Self {
        Self { since, until, pid, unit, limit: lines }
    }
}

#[derive(clap::Args)]
pub struct Record {
    /// A new file. It will hold the command lines of processes
    pub file: PathBuf,
    /// Stop after this long, such as 90s or 2h
    #[arg(long = "for", value_name = "DURATION", value_parser = humantime::parse_duration)]
    pub length: Option<Duration>,
    /// Stop at this size
    #[arg(long, value_name = "SIZE", default_value = "64MiB", value_parser = hugepaged_recording::parse_size_limit)]
    pub max_size: u64,
}
