//! Everything before the loop. Whatever can be refused is refused before a command starts.

use std::fs::File;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use hugepaged_api::{RUNTIME_DIR, SCOPED_SOCKET_PREFIX, SERVICE_SOCKET, Text};
use hugepaged_config::{Config, SERVICE_CONFIG, Source};
use hugepaged_kernel::Backend;
use hugepaged_kernel::claims::Claims;
use hugepaged_kernel::host::{self, MemoryHierarchy};
use hugepaged_recording::{Ending, create_file};
use nix::sched::{CloneFlags, setns};
use nix::sys::prctl;
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::unistd::Uid;

use crate::args::Args;
use crate::aside::Aside;
use crate::control::Listener;
use crate::daemon::{Daemon, Parts};
use crate::discovery::Family;
use crate::logging;
use crate::pause_file::PauseFile;
use crate::recorder::Recorder;
use crate::roster::Roster;
use crate::signals;
use crate::supervisor::Supervisor;
use crate::systemd::Systemd;

const SERVICE_STATE_DIR: &str = "/var/lib/hugepaged";
/// Far more than the work needs, so that calls which hang leave threads for the rest.
const MAX_WORKERS: usize = 64;

/// Returns the exit status.
pub fn run(args: &Args) -> anyhow::Result<i32> {
    let signal_mask = signals::block()?;
    if args.is_service() {
        enter_cgroup_namespace_of_init();
    }
    // This starts a thread, which must have the signals blocked too.
    let _log = logging::init(args.verbose);
    let root = Path::new("/");
    host::require_supported(root, std::env::consts::ARCH)?;
    let source = config_source(args);
    let config = source.as_ref().map_or_else(|| Ok(Config::default()), Source::load)?;

    // Without root there is nothing to claim a process for.
    let claims = Claims::open(Path::new(RUNTIME_DIR)).ok();
    let mut family = Family::default();
    for &pid in &args.pids {
        family.add_running(pid, claims.as_ref())?;
    }
    let backend = probe(&config)?;

    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .max_blocking_threads(MAX_WORKERS)
        .thread_keep_alive(Duration::MAX)
        .build()?;
    // While it has one worker, tokio queues work when the host refuses it another.
    runtime.spawn_blocking(|| ());
    let start_aside = || Aside::start().context("cannot start a thread");
    let config_reader = start_aside()?;
    let matcher = start_aside()?;
    let entered = runtime.enter();
    let socket = args.socket.clone().unwrap_or_else(|| default_socket(args, claims.is_some()));
    let listener = Listener::bind(&socket)
        .with_context(|| format!("cannot listen on {}", socket.display()))?;
    let roster = Roster::new(MemoryHierarchy::read(root)?);
    tracing::info!(
        event = "start",
        "{} backend, {} sampler, control socket {}",
        backend.name(),
        backend.sampler(),
        Text::from(socket.display().to_string())
    );

    let create =
        |path| create_file(path).with_context(|| format!("cannot record in {}", path.display()));
    let writer = args.record.as_ref().map(|_| start_aside()).transpose()?;
    let recording = args.record.as_deref().map(create).transpose()?.zip(writer);

    if !args.command.is_empty() {
        family.adopt_orphans();
    }
    let supervisor = (!args.command.is_empty())
        .then(|| Supervisor::start(&args.command, signal_mask))
        .transpose()
        // An empty recording would be in the way of the next try.
        .inspect_err(|_| args.record.iter().for_each(|path| _ = std::fs::remove_file(path)))?;
    if let Some(supervisor) = &supervisor {
        family.add_command(supervisor.pid());
    }
    // Each process takes two descriptors. The command keeps the limit that it was given.
    let _ = getrlimit(Resource::RLIMIT_NOFILE)
        .and_then(|(_, hard)| setrlimit(Resource::RLIMIT_NOFILE, hard, hard));

    let state_dir =
        args.state_dir.clone().or_else(|| args.is_service().then(|| SERVICE_STATE_DIR.into()));
    let daemon = Daemon::start(Parts {
        backend: Arc::new(backend),
        config,
        source,
        config_reader,
        matcher,
        dry_run: args.dry_run,
        roster,
        family: (!args.is_service()).then_some(family),
        claims,
        systemd: Systemd { enabled: supervisor.is_none() },
        supervisor,
        pause_file: state_dir
            .map(|dir| start_aside().map(|it| PauseFile::open(&dir, it)))
            .transpose()?,
        recorder: recording.map(|(file, writer)| record(writer, file, args.record_max_size)),
    });
    drop(entered);
    let status = runtime.block_on(daemon.run(&listener));
    runtime.shutdown_background();
    status
}

/// A container that shares the host's processes still has a view of cgroups of its own, in which
/// theirs have no usable path. Anywhere else this changes nothing. Later threads inherit it.
fn enter_cgroup_namespace_of_init() {
    let inode = |path| Path::new(path).metadata().map(|namespace| namespace.ino()).ok();
    let (own, inits) = ("/proc/self/ns/cgroup", "/proc/1/ns/cgroup");
    if inode(own) != inode(inits)
        && let Ok(namespace) = File::open(inits)
    {
        // If this is refused, the limits that cannot be read are reported.
        let _ = setns(namespace, CloneFlags::CLONE_NEWCGROUP);
    }
}

fn record(writer: Aside, file: File, max_bytes: u64) -> Recorder {
    Recorder::start(writer, file, max_bytes, true, |ending| match ending {
        Ok(Ending::DaemonExited) => {}
        Ok(ending) => {
            tracing::warn!(event = "recording", "the recording has ended: {}", ending.describe())
        }
        Err(error) => tracing::warn!(event = "recording", "the recording has ended: {error}"),
    })
}

fn config_source(args: &Args) -> Option<Source> {
    match &args.config {
        Some(file) => Some(Source::file(file)),
        // Once it has been there, a missing file is an editor at work, not a wish for defaults.
        None if args.is_service() => Some(Source {
            may_be_missing: !Path::new(SERVICE_CONFIG).exists(),
            ..Source::file(SERVICE_CONFIG)
        }),
        None => None,
    }
}

fn default_socket(args: &Args, owns_runtime_dir: bool) -> PathBuf {
    if args.is_service() {
        return SERVICE_SOCKET.into();
    }
    let folder = if owns_runtime_dir && Uid::effective().is_root() {
        RUNTIME_DIR.into()
    } else {
        std::env::temp_dir()
    };
    folder.join(format!("{SCOPED_SOCKET_PREFIX}{}.sock", std::process::id()))
}

fn probe(config: &Config) -> anyhow::Result<Backend> {
    // An inherited PR_SET_THP_DISABLE would fail the probes, and a command must still inherit it.
    let inherited = prctl::get_thp_disable().unwrap_or(false);
    if inherited {
        prctl::set_thp_disable(false)?;
    }
    let backend = Backend::probe(&config.mechanisms.options());
    if inherited {
        prctl::set_thp_disable(true)?;
    }
    Ok(backend?)
}
