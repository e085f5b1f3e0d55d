//! Everything before the loop. Whatever can be refused is refused before a command starts.

use std::fs::File;
use std::io::Read;
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use hugepaged_api::{RUNTIME_DIR, SERVICE_SOCKET, Text, scoped_socket};
use hugepaged_config::{Config, SERVICE_CONFIG, Source, Watch};
use hugepaged_kernel::Backend;
use hugepaged_kernel::claims::Claims;
use hugepaged_kernel::host::{self, MemoryHierarchy};
use hugepaged_recording::{Ending, create_file};
use hugepaged_types::Named;
use nix::sched::{CloneFlags, setns};
use nix::sys::prctl;
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::unistd::Uid;
use tracing::Level;

use crate::args::Args;
use crate::control::{ConfigFiles, PauseFile};
use crate::discovery::ProcessTree;
use crate::event_loop::{Daemon, Parts, Sources};
use crate::launch::launcher::{self, Launcher};
use crate::launch::signals::{self, Signals};
use crate::launch::stderr::SummarySink;
use crate::launch::systemd::Systemd;
use crate::process_table::ProcessTable;
use crate::telemetry::{Recorder, Summary, logging};
use crate::unix_socket::Listener;
use crate::worker::Worker;

const SERVICE_STATE_DIR: &str = "/var/lib/hugepaged";
/// Far more threads than the work needs, so that calls which hang leave threads for the rest.
const MAX_WORKERS: usize = 64;
/// A command's daemon may share the command's limit on tasks.
const COMMAND_WORKERS: usize = 4;
/// The workers, the loop, the log, discovery, the monitor, the rule matcher, and the readers of
/// configs and of command lines.
const COMMAND_THREADS: u64 = COMMAND_WORKERS as u64 + 7;
/// How long the daemon of a command that has just ended may take to give up its socket.
const SOCKET_TIMEOUT: Duration = Duration::from_secs(5);

pub fn run(args: &Args) -> anyhow::Result<()> {
    host::require_supported(Path::new("/"), std::env::consts::ARCH)?;
    // The config may be an inherited descriptor, which a command's daemon does not keep.
    let source = config_source(args);
    let files = source.clone().map(|source| ConfigFiles::new(Watch::start(source), args.watch));
    let config = source.as_ref().map_or_else(|| Ok(Config::default()), Source::load)?;
    if args.command.is_empty() {
        return serve(args, config, files, None);
    }
    let launcher = launcher::fork_daemon(args, COMMAND_THREADS)?;
    if let Err(error) = serve(args, config, files, Some(&launcher)) {
        launcher.refuse(&error);
    }
    Ok(())
}

fn serve(
    args: &Args,
    config: Config,
    config_files: Option<ConfigFiles>,
    launcher: Option<&Launcher>,
) -> anyhow::Result<()> {
    signals::block()?;
    host::keep_heap_small();
    hugepaged_kernel::keep_off_isolated_cpus();
    if args.is_service() {
        enter_cgroup_namespace_of_init();
    }
    // Each process takes two descriptors.
    let _ = getrlimit(Resource::RLIMIT_NOFILE)
        .and_then(|(_, hard)| setrlimit(Resource::RLIMIT_NOFILE, hard, hard));
    // Logging starts a thread, which must have the signals blocked too.
    let _log = logging::init(log_level(args));

    // Without root there is nothing to claim a process for.
    let claims = Claims::open(Path::new(RUNTIME_DIR)).ok();
    let tree = (!args.is_service()).then(|| build_tree(args, launcher, claims.as_ref()));
    let tree = tree.transpose()?;
    // An inherited PR_SET_THP_DISABLE would fail the probes. A command is another process by now,
    // and keeps its own.
    let _ = prctl::set_thp_disable(false);
    // Loading the BPF sampler takes 30 ms, so a command starts before a stock kernel is probed.
    let probe = || Backend::probe(&config.mechanisms);
    let patched = Backend::is_kernel_patched().then(probe).transpose()?;

    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .max_blocking_threads(if launcher.is_some() { COMMAND_WORKERS } else { MAX_WORKERS })
        .thread_keep_alive(Duration::MAX)
        .build()?;
    // While it has one worker, tokio queues work when the host refuses it another.
    runtime.spawn_blocking(|| ());
    let start_worker = || Worker::start().context("cannot start a thread");
    let config_reader = start_worker()?;
    let matcher = start_worker()?;
    let entered = runtime.enter();
    let signals = Signals::open()?;
    let socket = match &args.socket {
        Some(socket) => socket.clone(),
        None => default_socket(args, launcher, claims.is_some()),
    };
    if launcher.is_some() {
        await_predecessor(&socket);
    }
    let listener = Listener::bind(&socket)
        .with_context(|| format!("cannot listen on {}", socket.display()))?;
    let processes = ProcessTable::new(MemoryHierarchy::read(Path::new("/"))?);

    let state_dir =
        args.state_dir.clone().or_else(|| args.is_service().then(|| SERVICE_STATE_DIR.into()));
    let pause_file =
        state_dir.map(|dir| start_worker().map(|it| PauseFile::open(&dir, it))).transpose()?;
    let create =
        |path| create_file(path).with_context(|| format!("cannot record in {}", path.display()));
    let writer = args.record.as_ref().map(|_| start_worker()).transpose()?;
    let recording = args.record.as_deref().map(create).transpose()?.zip(writer);
    let sink = launcher.map_or(SummarySink::Stderr, |it| SummarySink::for_child_of(it.parent));

    // A command maps its segments before a scan can find it.
    let is_paused = |file: &PauseFile| !file.load().is_ok_and(|saved| !saved.paused);
    if let Some((launcher, backend)) = launcher.zip(patched.as_ref())
        && !(backend.is_stock() || args.dry_run || pause_file.as_ref().is_some_and(is_paused))
        && config.promotes_any_command()
        && let Err(error) = backend.align_shared_memory(launcher.pid)
    {
        tracing::debug!("{error}; the command's shared memory may be misaligned");
    }

    let recorder = recording.map(|(file, writer)| record(writer, file, args.record_max_size));
    let sources = Sources::start(tree, claims);
    // The daemon has its threads by now, whatever the command does with its limit on tasks.
    if !launcher.is_none_or(Launcher::release) {
        if let Some(path) = &args.record {
            // An empty recording would be in the way of the next try.
            let _ = std::fs::remove_file(path);
        }
        return Ok(());
    }
    sources.discovery.scan_now();
    let backend = patched.map_or_else(probe, Ok)?;
    tracing::info!(
        event = "start",
        "{} backend, {} sampler, control socket {}",
        backend.name(),
        backend.sampler().name(),
        Text::from(socket.display().to_string())
    );

    let daemon = Daemon::start(Parts {
        backend: Arc::new(backend),
        config,
        config_files,
        config_reader,
        matcher,
        dry_run: args.dry_run,
        processes,
        sources,
        summary: (!args.is_service() && !args.quiet).then(|| Summary::new(sink)),
        systemd: Systemd { enabled: launcher.is_none() },
        pause_file,
        recorder,
    });
    drop(entered);
    runtime.block_on(daemon.run(listener, signals));
    runtime.shutdown_background();
    Ok(())
}

fn log_level(args: &Args) -> Level {
    if args.quiet {
        Level::ERROR
    } else if args.verbose {
        Level::DEBUG
    } else {
        Level::INFO
    }
}

fn build_tree(
    args: &Args,
    launcher: Option<&Launcher>,
    claims: Option<&Claims>,
) -> anyhow::Result<ProcessTree> {
    let mut tree = ProcessTree::follow();
    for &pid in &args.pids {
        tree.add_running(pid, claims)?;
    }
    if let Some(launcher) = launcher {
        tree.add_command(launcher.pid, launcher.program.as_deref(), claims)?;
    }
    Ok(tree)
}

/// A daemon ends just after its command, by when a script may have started the next.
fn await_predecessor(socket: &Path) {
    if let Ok(mut stream) = UnixStream::connect(socket) {
        let _ = stream.set_read_timeout(Some(SOCKET_TIMEOUT)).and_then(|()| stream.read(&mut [0]));
    }
}

/// A container that shares the host's PID namespace still has its own cgroup namespace, in which the
/// host's cgroups have no usable path. Elsewhere this changes nothing. Later threads inherit it.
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

fn record(writer: Worker, file: File, max_bytes: u64) -> Recorder {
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
        // If the file exists now, its absence at a reload means an editor at work, not defaults.
        None if args.is_service() => Some(Source {
            may_be_missing: !Path::new(SERVICE_CONFIG).exists(),
            ..Source::file(SERVICE_CONFIG)
        }),
        None => None,
    }
}

fn default_socket(args: &Args, launcher: Option<&Launcher>, owns_runtime_dir: bool) -> PathBuf {
    if args.is_service() {
        return SERVICE_SOCKET.into();
    }
    let folder = if owns_runtime_dir && Uid::effective().is_root() {
        RUNTIME_DIR.into()
    } else {
        std::env::temp_dir()
    };
    let named_after = |pid| scoped_socket(&folder, pid);
    // The caller knows only the command's PID. An earlier command may have had that PID, and its
    // daemon may live on with its descendants.
    let commands = launcher.map(|launcher| named_after(launcher.pid));
    commands
        .filter(|path| UnixStream::connect(path).is_err())
        .unwrap_or_else(|| named_after(std::process::id().cast_signed()))
}
