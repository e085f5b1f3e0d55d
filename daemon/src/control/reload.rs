//! `reload`, SIGHUP and `--watch`: a worker reads the config, which then takes over whole or not at all.

use std::mem;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use hugepaged_api::{Done, Error};
use hugepaged_config::{Config, Watch};
use sd_notify::NotifyState;

use super::call::Responder;
use crate::context::Context;
use crate::health::{Health, HealthCondition};
use crate::launch::systemd::Systemd;
use crate::mailbox::Mailbox;
use crate::telemetry::Telemetry;
use crate::worker::Worker;

pub type ReadResult = Result<Box<Config>, hugepaged_config::Error>;

const LOOK_INTERVAL: Duration = Duration::from_secs(2);

/// What a look at the files has found.
pub enum Look {
    Nothing,
    /// They are to be reloaded.
    Changed,
    /// They were refused, and are valid now.
    Mended,
}

pub struct ConfigFiles {
    /// Only the reader locks it.
    watch: Arc<Mutex<Watch>>,
    reloads_on_change: bool,
}

impl ConfigFiles {
    pub fn new(watch: Watch, reloads_on_change: bool) -> Self {
        Self { watch: Arc::new(Mutex::new(watch)), reloads_on_change }
    }

    fn ask<T: Send + 'static>(
        &self,
        reader: &Worker,
        mailbox: &Mailbox<T>,
        question: impl FnOnce(&mut Watch) -> T + Send + 'static,
    ) {
        let (watch, mailbox) = (Arc::clone(&self.watch), mailbox.clone());
        reader.run(move || _ = mailbox.send(question(&mut watch.lock().expect("no read panics"))));
    }
}

pub struct Reloads {
    files: Option<ConfigFiles>,
    reader: Worker,
    systemd: Systemd,
    mailbox: Mailbox<ReadResult>,
    looks: Mailbox<Look>,
    /// `None` while a look is under way.
    next_look: Option<Instant>,
    /// The requests that the reload in progress will answer. Only `reload` has a responder.
    current: Vec<Option<Responder>>,
    /// The requests that came after the read began, when the file may have changed again.
    next: Vec<Option<Responder>>,
}

impl Reloads {
    pub fn new(
        files: Option<ConfigFiles>,
        reader: Worker,
        systemd: Systemd,
        mailbox: Mailbox<ReadResult>,
        looks: Mailbox<Look>,
    ) -> Self {
        let (next_look, current, next) = (Some(Instant::now()), Vec::new(), Vec::new());
        Self { files, reader, systemd, mailbox, looks, next_look, current, next }
    }

    /// Refused files are watched in any case, so that the warning ends when they are mended.
    pub fn look_if_due(&mut self, health: &Health) {
        let Some(files) = &self.files else { return };
        let reloads = files.reloads_on_change;
        if (reloads || health.has(HealthCondition::ReloadRefused))
            && self.next_look.take_if(|due| *due <= Instant::now()).is_some()
        {
            files.ask(&self.reader, &self.looks, move |watch| match watch.has_changed() {
                true if reloads => Look::Changed,
                true if watch.reload().is_ok() => Look::Mended,
                _ => Look::Nothing,
            });
        }
    }

    pub fn on_look(&mut self, look: Look, health: &mut Health) {
        self.next_look = Some(Instant::now() + LOOK_INTERVAL);
        match look {
            Look::Nothing => {}
            Look::Changed => self.request(None),
            Look::Mended => {
                tracing::info!(event = "reload", "the config is valid again; a reload applies it");
                health.set(HealthCondition::ReloadRefused, None);
            }
        }
    }

    pub fn request(&mut self, responder: Option<Responder>) {
        let message = "this run was started without --config, so there is nothing to reload";
        if self.files.is_some() {
            self.next.push(responder);
            self.read_if_due();
        } else if let Some(responder) = responder {
            responder.fail(message);
        } else {
            tracing::info!("{message}");
        }
    }

    fn read_if_due(&mut self) {
        if self.current.is_empty()
            && !self.next.is_empty()
            && let Some(files) = &self.files
        {
            self.current = mem::take(&mut self.next);
            self.systemd.reloading();
            files.ask(&self.reader, &self.mailbox, |watch| watch.reload().map(Box::new));
        }
    }

    /// Reports that the config has been applied or refused, and starts the next reload.
    pub fn finish(
        &mut self,
        result: Result<(), hugepaged_config::Error>,
        cx: &Context,
        telemetry: &mut Telemetry,
    ) {
        let response = match result {
            Ok(()) => {
                let policy = cx.engine.report().policy();
                let message =
                    format!("reloaded: policy {policy}, rules: {}", cx.config.rules.len());
                tracing::info!(event = "reload", "{message}");
                Ok(Done { message })
            }
            Err(hugepaged_config::Error { file, line, cause }) => {
                Err(Error::ConfigRefused { file: file.display().to_string().into(), line, cause })
            }
        };
        let refusal = response.as_ref().err().map(|error| format!("reload refused: {error}"));
        telemetry.health.renew(HealthCondition::ReloadRefused, refusal);
        telemetry.metrics.count_reload(response.is_ok());
        self.systemd.notify(NotifyState::Ready);
        for responder in self.current.drain(..).flatten() {
            responder.respond(response.clone());
        }
        self.read_if_due();
    }
}
