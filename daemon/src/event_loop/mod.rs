//! The loop: feeds the engine and carries out its commands. Nothing here blocks.

use std::os::fd::OwnedFd;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use hugepaged_config::{Config, Mechanisms, Source};
use hugepaged_kernel::claims::Claims;
use hugepaged_kernel::host::ThpMode;
use hugepaged_kernel::{Backend, Cancel, exit};
use hugepaged_policy::{Command, Engine, Event, GuestRefusal, Host, Mode, Time};
use hugepaged_types::{Failure, FrameReply, ProcessId, Reply, Request};
use nix::sys::signal::Signal;
use tokio::net::UnixStream;
use tokio::net::unix::pipe;
use tokio::sync::{mpsc, oneshot};

use crate::control::pause_file::PauseFile;
use crate::control::{Call, Listener, Reloads, RunningJob};
use crate::discovery::{Change, Discovery, ProcessTree, Scan};
use crate::guest_channel::{Downlink, GuestMessage, Uplink};
use crate::launch::signals::Signals;
use crate::launch::stderr;
use crate::launch::systemd::Systemd;
use crate::monitor::{Cgroups, Monitor, Readings};
use crate::process_table::matcher::{Candidate, Matched, Matcher};
use crate::process_table::{Entry, ProcessTable};
use crate::telemetry::action_log::ActionLog;
use crate::telemetry::digest::Digest;
use crate::telemetry::health::{Health, HealthCondition};
use crate::telemetry::health_checks;
use crate::telemetry::metrics::{Endpoint, Metrics};
use crate::telemetry::recorder::Recorder;
use crate::telemetry::summary::Summary;
use crate::worker::Worker;

pub enum Message {
    Scanned(Scan),
    Matched(Matched),
    Monitored(Readings),
    Replied(ProcessId, Reply),
    FramesReplied(FrameReply),
    Called(Call),
    Scraped(oneshot::Sender<String>),
    GuestConnected(UnixStream),
    GuestSaid(ProcessId, Result<GuestMessage, GuestRefusal>),
    JobAbandoned,
    ConfigRead(Result<Box<Config>, hugepaged_config::Error>),
}

/// Each sender has a bounded number of messages under way.
pub type Mailbox = mpsc::UnboundedSender<Message>;

pub struct Parts {
    pub backend: Arc<Backend>,
    pub config: Config,
    pub source: Option<Source>,
    pub config_reader: Worker,
    pub matcher: Worker,
    pub dry_run: bool,
    pub processes: ProcessTable,
    /// `None` for the service.
    pub tree: Option<ProcessTree>,
    pub claims: Option<Claims>,
    pub summary: Option<Summary>,
    pub systemd: Systemd,
    pub pause_file: Option<PauseFile>,
    pub recorder: Option<Recorder>,
}

pub struct Daemon {
    pub engine: Engine,
    pub backend: Arc<Backend>,
    pub config: Arc<Config>,
    pub source: Option<Source>,
    pub dry_run: bool,
    pub processes: ProcessTable,
    pub health: Health,
    pub metrics: Metrics,
    pub endpoint: Option<Endpoint>,
    pub downlink: Option<Downlink>,
    pub uplink: Uplink,
    pub action_log: ActionLog,
    pub digest: Digest,
    pub recorders: Vec<Recorder>,
    pub host_thp: Option<ThpMode>,
    pub systemd: Systemd,
    pub pause_file: Option<PauseFile>,
    pub reloads: Reloads,
    pub matcher: Matcher,
    pub mailbox: Mailbox,
    pub job: Option<RunningJob>,
    pub probed_with: Mechanisms,
    inbox: mpsc::UnboundedReceiver<Message>,
    discovery: Discovery,
    monitor: Monitor,
    pub watched: Cgroups,
    pub is_service: bool,
    /// `None` for the service, under `--quiet`, and once it has been printed.
    summary: Option<Summary>,
    started: Instant,
    is_done: bool,
}

impl Daemon {
    pub fn start(parts: Parts) -> Self {
        let (mailbox, inbox) = mpsc::unbounded_channel();
        let mut daemon = Self {
            engine: Engine::new(Default::default()),
            backend: parts.backend,
            job: None,
            probed_with: parts.config.mechanisms.clone(),
            config: Arc::default(),
            source: parts.source,
            dry_run: parts.dry_run,
            processes: parts.processes,
            health: Health::default(),
            metrics: Metrics::new(),
            endpoint: None,
            downlink: None,
            uplink: Uplink::default(),
            action_log: ActionLog::default(),
            digest: Digest::default(),
            recorders: Vec::new(),
            host_thp: ThpMode::read(Path::new("/")).ok(),
            systemd: parts.systemd,
            pause_file: parts.pause_file,
            reloads: Reloads::new(parts.config_reader),
            matcher: Matcher::new(parts.matcher),
            is_service: parts.tree.is_none(),
            summary: parts.summary,
            discovery: Discovery::start(parts.tree, parts.claims, mailbox.clone()),
            monitor: Monitor::start(mailbox.clone()),
            watched: Cgroups::new(),
            mailbox,
            inbox,
            started: Instant::now(),
            is_done: false,
        };
        parts.recorder.into_iter().for_each(|recorder| daemon.add_recorder(recorder));
        daemon.report_capabilities();
        daemon.apply_config(Arc::new(parts.config), Vec::new());
        daemon.restore_pause();
        daemon.tell_host(false);
        daemon
    }

    pub async fn run(mut self, listener: Listener, signals: Signals) {
        self.serve(&listener, &signals).await;
        self.systemd.stopping();
        // Whoever waits for the summary finds the socket gone and the recording complete.
        drop(listener);
        self.finish_recordings().await;
        self.print_summary();
    }

    async fn serve(&mut self, listener: &Listener, signals: &Signals) {
        let watchdog_interval = self.systemd.watchdog_interval();
        let mut watchdog =
            tokio::time::interval(watchdog_interval.unwrap_or(Duration::from_secs(3600)));
        let serving = listener.serve(self.mailbox.clone());
        tokio::pin!(serving);
        self.discovery.scan_now();
        self.systemd.ready();
        while !self.is_done {
            let wake = self.engine.next_wake().and_then(|time| self.started.checked_add(time.0));
            tokio::select! {
                Some(message) = self.inbox.recv() => self.take(message),
                Ok(signal) = signals.next() => self.take_signal(signal),
                () = tokio::time::sleep_until(wake.unwrap_or(self.started).into()), if wake.is_some() => self.step(Event::Tick),
                _ = watchdog.tick(), if watchdog_interval.is_some() => self.systemd.alive(),
                () = &mut serving => {}
            }
        }
    }

    fn update_summary(&mut self) {
        let now = self.now();
        if let Some(summary) = &mut self.summary {
            let managed = self.processes.entries.iter().filter(|(_, it)| it.mode() == Mode::Manage);
            summary.update(&self.engine, managed.map(|(&id, _)| id), now);
        }
    }

    fn print_summary(&mut self) {
        self.update_summary();
        if let Some(summary) = self.summary.take() {
            summary.print(&self.metrics, self.started.elapsed(), self.dry_run);
        }
    }

    pub fn now(&self) -> Time {
        Time(self.started.elapsed())
    }

    pub fn step(&mut self, event: Event) {
        let now = self.now();
        self.record_event(now, &event);
        for command in self.engine.step(now, event) {
            self.record(now, |_| hugepaged_recording::Entry::of_command(&command));
            match command {
                Command::Submit(id, request) => self.ask(id, request),
                Command::Cancel(id) => {
                    if let Some(Entry { cancel: Some(cancel), .. }) =
                        self.processes.entries.get(&id)
                    {
                        cancel.cancel();
                    }
                }
                Command::SubmitFrames(request) => {
                    let (backend, mailbox) = (Arc::clone(&self.backend), self.mailbox.clone());
                    tokio::task::spawn_blocking(move || {
                        let _ = mailbox
                            .send(Message::FramesReplied(backend.execute_on_frames(&request)));
                    });
                }
                Command::Emit(notice) => self.tell(&notice),
            }
        }
    }

    fn ask(&mut self, id: ProcessId, request: Request) {
        let Some(entry) = self.processes.entries.get_mut(&id) else { return };
        let cancel = entry.cancel.insert(Cancel::default()).clone();
        let (handle, backend, mailbox) =
            (Arc::clone(&entry.handle), Arc::clone(&self.backend), self.mailbox.clone());
        tokio::task::spawn_blocking(move || {
            let reply = match handle.execute(&backend, &request, &cancel) {
                Reply::Failed(_) if exit::is_exiting(id.pid) => Reply::Failed(Failure::Gone),
                reply => reply,
            };
            let _ = mailbox.send(Message::Replied(id, reply));
        });
    }

    fn take(&mut self, message: Message) {
        match message {
            Message::Scanned(scan) => self.take_scan(scan),
            Message::Matched(matched) => self.take_matched(matched),
            Message::Monitored(readings) => self.take_readings(readings),
            Message::Replied(id, reply) => self.take_reply(id, reply),
            Message::FramesReplied(reply) => {
                self.report_frames(&reply);
                self.step(Event::FramesReplied(reply));
            }
            Message::Scraped(scraper) => _ = scraper.send(self.render_metrics()),
            Message::GuestConnected(stream) => self.admit_guest(stream),
            Message::GuestSaid(id, said) => self.hear_guest(id, said),
            Message::JobAbandoned => self.step(Event::CancelJob),
            Message::Called(call) => self.answer(call),
            Message::ConfigRead(result) => self.take_config(result.map(|config| *config)),
        }
    }

    fn take_reply(&mut self, id: ProcessId, reply: Reply) {
        if reply == Reply::Failed(Failure::Gone) {
            self.forget(id, Event::Replied(id, reply));
            self.discovery.forget(id);
            return;
        }
        if let Some(entry) = self.processes.entries.get_mut(&id) {
            entry.cancel = None;
        }
        let failure =
            if let Reply::Failed(failure) = &reply { Some(failure.clone()) } else { None };
        let for_summary = self.summary.is_some().then(|| reply.clone());
        self.step(Event::Replied(id, reply));
        if let Some(entry) = self.processes.entries.get_mut(&id) {
            health_checks::note_reachability(&mut entry.failure, failure, &self.engine, id);
        }
        if let Some((summary, reply)) = self.summary.as_mut().zip(for_summary) {
            summary.note_reply(id, &reply, &self.engine);
        }
    }

    /// `event` tells the engine that the process has gone.
    fn forget(&mut self, id: ProcessId, event: Event) -> Option<Entry> {
        self.update_summary();
        if let Some(summary) = &mut self.summary {
            summary.sharing.remove(id);
        }
        self.step(event);
        self.matcher.forget(id);
        self.processes.remove(id)
    }

    fn take_scan(&mut self, scan: Scan) {
        for change in scan.changes {
            match change {
                Change::Described { id, identity, stack_start, scope, description } => {
                    if let Some(summary) = &mut self.summary {
                        summary.sharing.add(id, stack_start);
                    }
                    let description = description.into();
                    self.matcher.enqueue(id, Candidate { identity, scope, description });
                }
                Change::Resized(id, resident) => self.resize(id, resident),
                Change::Gone(id) => {
                    if let Some(entry) = self.forget(id, Event::Gone(id))
                        && self.backend.can_override_thp()
                    {
                        let backend = Arc::clone(&self.backend);
                        // It may live on, claimed by a scoped run.
                        tokio::task::spawn_blocking(move || entry.handle.release(&backend));
                    }
                }
            }
        }
        self.match_next_batch();
        if let Some(pidfd) = scan.oldest {
            self.scan_on_exit(pidfd);
        }
        if scan.has_left_stderr {
            self.print_summary();
            stderr::close();
        }
        self.is_done |= scan.all_exited;
    }

    /// So that a run ends with its last process, and not a scan interval later.
    fn scan_on_exit(&self, pidfd: OwnedFd) {
        let discovery = self.discovery.clone();
        if let Ok(pidfd) = pipe::Receiver::from_owned_fd_unchecked(pidfd) {
            tokio::spawn(async move {
                let _ = pidfd.readable().await;
                discovery.scan_now();
            });
        }
    }

    /// Tells the watching threads what matters now.
    pub fn focus_watchers(&mut self) {
        self.discovery
            .set_idle(!self.processes.entries.values().any(|it| it.mode() == Mode::Manage));
        let cgroups =
            self.processes.cgroups_to_watch(self.job.as_ref().map_or(&[], |job| &job.processes));
        if cgroups != self.watched {
            self.watched.clone_from(&cgroups);
            self.monitor.watch(cgroups);
        }
    }

    fn take_readings(&mut self, readings: Readings) {
        // Once a reading rather than once an exit, as it looks at every entry.
        if self.processes.has_shrunk() {
            self.focus_watchers();
        }
        self.host_thp = readings.thp;
        self.tell_host(readings.is_reclaiming_to_swap);
        self.step(Event::Memory(readings.memory));
        let message = readings.unreadable.map(|cause| {
            format!("cannot read the memory limit of {cause}; there, only regions with no holes are promoted")
        });
        self.health.set(HealthCondition::LimitUnreadable, message);
        self.check_processes();
        self.update_summary();
        self.call_hypervisor();
        self.digest.log_if_due();
    }

    fn tell_host(&mut self, is_reclaiming_to_swap: bool) {
        let thp_never = self.host_thp == Some(ThpMode::Never);
        let clearing_is_harmful = is_reclaiming_to_swap && self.backend.clearing_deactivates();
        self.step(Event::Host(Host {
            can_promote: self.backend.can_promote(),
            splitting_frees: self.backend.splitting_frees(),
            can_override_thp: self.backend.can_override_thp(),
            can_reserve: self.backend.can_reserve(),
            can_move: self.backend.can_move(),
            can_migrate_tables: self.backend.can_migrate_tables()
                && self.backend.has_several_nodes(),
            has_gigantic_pages: self.backend.has_gigantic_pages(),
            thp_never,
            clearing_is_harmful,
            clearing_deactivates: self.backend.clearing_deactivates(),
            has_guest_calls: self.backend.has_guest_calls(),
            can_pool_tables: self.backend.can_pool_tables(),
            can_zero_free_pages: self.backend.can_zero_free_pages(),
            can_replicate: self.backend.can_replicate(),
        }));
        let message = "the host is swapping, so sampling waits: it would send hot pages to swap";
        self.health.set(HealthCondition::Swapping, clearing_is_harmful.then(|| message.into()));
        let message = "the host's THP mode is never, so nothing is promoted; promotion.override_never overrides it";
        let is_blocked = thp_never && !self.config.settings.promotion.override_never;
        self.health.set(HealthCondition::ThpNever, is_blocked.then(|| message.into()));
    }

    fn take_signal(&mut self, signal: Signal) {
        match signal {
            Signal::SIGHUP => self.begin_reload(None),
            Signal::SIGTERM | Signal::SIGINT | Signal::SIGQUIT => self.is_done = true,
            _ => {}
        }
    }
}
