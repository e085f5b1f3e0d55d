//! The event loop: feeds the engine, and hands the engine's commands to the daemon's parts. The parts
//! never call the loop: they return events, or post to a mailbox. Nothing here blocks.

mod calls;
mod processes;
mod trial;

use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use hugepaged_config::Config;
use hugepaged_kernel::Backend;
use hugepaged_kernel::claims::Claims;
use hugepaged_kernel::host::ThpMode;
use hugepaged_policy::{
    Command, Engine, Event, GroupSource, GuestRefusal, Host, JobProgress, Notice,
};
use hugepaged_types::{FrameReply, ProcessId, Request};
use nix::sys::signal::Signal;
use sd_notify::NotifyState;
use tokio::net::UnixStream;
use tokio::sync::mpsc;

use crate::context::Context;
use crate::control::{self, Call, ConfigFiles, Jobs, PauseFile, Reloads, Trial};
use crate::cpu_meter::CpuMeter;
use crate::discovery::{Discovery, ProcessTree};
use crate::executor::Executor;
use crate::guest_channel::{Downlink, GuestMessage, Received, Uplink};
use crate::launch::signals::Signals;
use crate::launch::systemd::Systemd;
use crate::mailbox::{Delivery, Mailbox};
use crate::monitor::{Monitor, Readings};
use crate::process_table::{Matcher, ObjectTable, ProcessTable};
use crate::telemetry::{Endpoint, Recorder, Scrape, Summary, Telemetry, health_checks};
use crate::unix_socket::Listener;
use crate::worker::Worker;

/// What startup has prepared.
pub struct Parts {
    pub backend: Arc<Backend>,
    pub config: Config,
    pub config_files: Option<ConfigFiles>,
    pub config_reader: Worker,
    pub matcher: Worker,
    pub dry_run: bool,
    pub processes: ProcessTable,
    pub sources: Sources,
    pub summary: Option<Summary>,
    pub systemd: Systemd,
    pub pause_file: Option<PauseFile>,
    pub recorder: Option<Recorder>,
}

/// The threads that feed the loop. They start first, and their news waits in the inbox.
pub struct Sources {
    is_service: bool,
    queue: mpsc::UnboundedSender<Delivery<Daemon>>,
    inbox: mpsc::UnboundedReceiver<Delivery<Daemon>>,
    pub discovery: Discovery,
    monitor: Monitor,
}

impl Sources {
    /// The service has no `tree`.
    pub fn start(tree: Option<ProcessTree>, claims: Option<Claims>) -> Self {
        let (queue, inbox) = mpsc::unbounded_channel();
        Self {
            is_service: tree.is_none(),
            discovery: Discovery::start(tree, claims, Mailbox::new(&queue, Daemon::on_scan)),
            monitor: Monitor::start(Mailbox::new(&queue, Daemon::on_readings)),
            queue,
            inbox,
        }
    }
}

pub struct Daemon {
    cx: Context,
    executor: Executor,
    discovery: Discovery,
    matcher: Matcher,
    monitor: Monitor,
    jobs: Jobs,
    reloads: Reloads,
    pause_file: Option<PauseFile>,
    telemetry: Telemetry,
    endpoint: Endpoint,
    downlink: Downlink,
    uplink: Uplink,
    systemd: Systemd,
    calls: Mailbox<Call>,
    /// Taken by the first call that needs a forecast.
    calibrated: Option<Mailbox<(Option<Duration>, Call)>>,
    ended_trial_jobs: Mailbox<JobProgress>,
    inbox: mpsc::UnboundedReceiver<Delivery<Self>>,
    is_done: bool,
}

impl Daemon {
    pub fn start(parts: Parts) -> Self {
        let Sources { is_service, queue, inbox, discovery, monitor } = parts.sources;
        let configs = Mailbox::new(&queue, Self::on_config_read);
        let looks = Mailbox::new(&queue, |daemon: &mut Self, look| {
            daemon.reloads.on_look(look, &mut daemon.telemetry.health)
        });
        let cpu = CpuMeter::default();
        let mut daemon = Self {
            executor: Executor {
                backend: Arc::clone(&parts.backend),
                action_clock: cpu.action_clock.clone(),
                replies: Mailbox::new(&queue, Self::on_reply),
                frame_replies: Mailbox::new(&queue, Self::on_frame_reply),
            },
            discovery,
            matcher: Matcher::new(parts.matcher, Mailbox::new(&queue, Self::on_matched)),
            monitor,
            jobs: Jobs::new(Mailbox::new(&queue, |daemon, ()| daemon.step(Event::CancelJob))),
            reloads: Reloads::new(
                parts.config_files,
                parts.config_reader,
                parts.systemd,
                configs,
                looks,
            ),
            pause_file: parts.pause_file,
            telemetry: Telemetry::new(is_service, parts.summary),
            endpoint: Endpoint::new(Mailbox::new(&queue, Self::on_scrape)),
            downlink: Downlink::new(
                Mailbox::new(&queue, Self::on_guest),
                Mailbox::new(&queue, Self::on_guest_line),
            ),
            uplink: Uplink::default(),
            systemd: parts.systemd,
            calls: Mailbox::new(&queue, Self::on_call),
            calibrated: Some(Mailbox::new(&queue, Self::on_calibrated)),
            ended_trial_jobs: Mailbox::new(&queue, |daemon: &mut Self, progress| {
                daemon.drive_trial(|trial, cx| trial.on_job_ended(cx, &progress))
            }),
            inbox,
            is_done: false,
            cx: Context {
                engine: Engine::new(Default::default()),
                backend: parts.backend,
                config: Arc::default(),
                processes: parts.processes,
                objects: ObjectTable::default(),
                host_thp: ThpMode::read(Path::new("/")).ok(),
                cpu,
                dry_run: parts.dry_run,
                started: Instant::now(),
            },
        };
        if let Some(recorder) = parts.recorder {
            daemon.telemetry.recorders.add(&daemon.cx, recorder);
        }
        health_checks::capabilities(&mut daemon.telemetry.health, &daemon.cx, is_service);
        daemon.apply_config(Arc::new(parts.config), Vec::new());
        daemon.restore_pause();
        daemon.update_host(false);
        daemon
    }

    pub async fn run(mut self, listener: Listener, signals: Signals) {
        self.serve(&listener, &signals).await;
        self.systemd.notify(NotifyState::Stopping);
        // Whoever waits for the summary finds the socket gone and the recording complete.
        drop(listener);
        self.telemetry.recorders.finish(self.cx.now()).await;
        self.telemetry.print_summary(&self.cx);
    }

    async fn serve(&mut self, listener: &Listener, signals: &Signals) {
        let watchdog_interval = self.systemd.watchdog_interval();
        let mut watchdog =
            tokio::time::interval(watchdog_interval.unwrap_or(Duration::from_secs(3600)));
        let serving = control::serve(listener, self.calls.clone());
        tokio::pin!(serving);
        self.systemd.notify(NotifyState::Ready);
        let started = self.cx.started;
        while !self.is_done {
            let wake = self.cx.engine.next_wake().and_then(|time| started.checked_add(time.0));
            tokio::select! {
                Some(deliver) = self.inbox.recv() => deliver(self),
                Ok(signal) = signals.next() => self.on_signal(signal),
                () = tokio::time::sleep_until(wake.unwrap_or(started).into()), if wake.is_some() => self.step(Event::Tick),
                _ = watchdog.tick(), if watchdog_interval.is_some() => self.systemd.notify(NotifyState::Watchdog),
                () = &mut serving => {}
            }
        }
    }

    /// Gives the engine one event, and carries out the commands that it returns.
    fn step(&mut self, mut event: Event) {
        self.jobs.trial.iter().for_each(|trial| trial.override_mode(&mut event));
        let now = self.cx.now();
        self.telemetry.recorders.record_event(&self.cx, now, &event);
        for command in self.cx.engine.step(now, event) {
            self.telemetry.recorders.record_command(now, &command);
            match command {
                Command::Submit(id, request) => self.submit(id, request),
                Command::Cancel(id) => {
                    self.cx.processes.get(id).inspect(|entry| entry.handle.cancel());
                    self.cx.objects.get(id).inspect(|object| object.handle.cancel());
                }
                Command::SubmitFrames(request) => self.executor.submit_frames(request),
                Command::Emit(notice) => self.on_notice(&notice),
            }
        }
    }

    fn step_all(&mut self, events: Vec<Event>) {
        events.into_iter().for_each(|event| self.step(event));
    }

    fn submit(&mut self, id: ProcessId, request: Request) {
        let Context { processes, objects, .. } = &mut self.cx;
        if let Some(entry) = processes.get_mut(id) {
            self.executor.submit(id, &mut entry.handle, request);
        } else if let Some(object) = objects.get_mut(id) {
            let mappers = object.mappers.keys().filter_map(|&id| Some(&processes.get(id)?.handle));
            self.executor.submit_on_object(id, &mut object.handle, mappers, request);
        }
    }

    /// Telemetry sees every notice. A few are also for a client or a guest.
    fn on_notice(&mut self, notice: &Notice) {
        self.telemetry.on_notice(&self.cx, notice);
        self.jobs.trial.iter_mut().for_each(|trial| trial.on_notice(notice));
        match notice {
            Notice::GuestRefused(id, refusal) => self.count_guest_refusal(*id, *refusal),
            Notice::VcpusLocated(id, nodes) => self.downlink.answer(*id, nodes),
            Notice::Job(progress) if self.jobs.trial.is_some() && progress.end.is_some() => {
                self.ended_trial_jobs.send(progress.clone());
            }
            _ if self.jobs.relay(notice) => self.update_watchers(),
            _ => {}
        }
    }

    fn on_frame_reply(&mut self, reply: FrameReply) {
        self.uplink.on_frame_reply(&reply);
        health_checks::frames(&mut self.telemetry.health, &reply);
        self.step(Event::FramesReplied(reply));
    }

    fn on_scrape(&mut self, scrape: Scrape) {
        let _ = scrape.send(self.render_metrics());
    }

    fn on_guest(&mut self, stream: UnixStream) {
        if let Err(refusal) = self.downlink.admit(&self.cx, stream) {
            self.telemetry.metrics.count_guest_refusal(refusal);
        }
    }

    fn on_guest_line(&mut self, (id, line): Received) {
        match line {
            Ok(GuestMessage::Tables(blocks)) => self.step(Event::GuestTables(id, blocks)),
            Ok(GuestMessage::Homes(homes)) => self.step(Event::GuestHomes(id, homes)),
            Err(refusal) => self.count_guest_refusal(id, refusal),
        }
    }

    fn on_signal(&mut self, signal: Signal) {
        match signal {
            Signal::SIGHUP => self.reloads.request(None),
            Signal::SIGTERM | Signal::SIGINT | Signal::SIGQUIT => self.is_done = true,
            _ => {}
        }
    }

    /// The monitor's readings also pace the daemon's periodic work.
    fn on_readings(&mut self, readings: Readings) {
        // Once a reading rather than once an exit, as this walks the whole table.
        if self.cx.processes.has_shrunk() {
            self.update_watchers();
        }
        self.cx.host_thp = readings.thp;
        self.update_host(readings.is_reclaiming_to_swap);
        self.step(Event::Memory(readings.memory));
        let used = self.cx.cpu.update();
        self.step(Event::CpuUsed(used));
        health_checks::limits(&mut self.telemetry.health, readings.unreadable);
        self.telemetry.review_processes_if_due(&self.cx);
        self.poll_uplink();
        self.reloads.look_if_due(&self.telemetry.health);
        self.drive_trial(Trial::check);
        self.telemetry.log_digest_if_due();
    }

    fn update_host(&mut self, is_reclaiming_to_swap: bool) {
        let features = self.cx.backend.features;
        let clearing_is_harmful = is_reclaiming_to_swap && features.clearing_deactivates;
        let thp_never = self.cx.host_thp == Some(ThpMode::Never);
        self.step(Event::Host(Host { thp_never, clearing_is_harmful, ..features }));
        health_checks::host(&mut self.telemetry.health, &self.cx, clearing_is_harmful);
    }

    fn poll_uplink(&mut self) {
        let asks_host = self.cx.engine.group_source() == GroupSource::AskHost;
        if asks_host && let Some(nodes) = self.uplink.receive() {
            self.step(Event::VcpuNodes(nodes));
        }
        let groups = asks_host.then(|| self.cx.engine.vcpu_groups());
        let port = self.cx.config.hypervisor_port.as_deref();
        self.uplink.poll(port, groups, &mut self.telemetry.health);
    }

    fn count_guest_refusal(&mut self, id: ProcessId, refusal: GuestRefusal) {
        self.telemetry.metrics.count_guest_refusal(refusal);
        if let Some(entry) = self.cx.processes.get_mut(id) {
            *entry.guest_refusals.entry(refusal).or_default() += 1;
        }
    }

    fn render_metrics(&self) -> String {
        self.telemetry.render_metrics(&self.cx, self.uplink.blocks())
    }
}
