//! `reload` and SIGHUP: a worker reads the config, which then takes over whole or not at all.

use std::mem;

use hugepaged_api::{Done, Error};
use hugepaged_config::{Config, Source};
use sd_notify::NotifyState;

use super::call::Responder;
use crate::context::Context;
use crate::health::HealthCondition;
use crate::launch::systemd::Systemd;
use crate::mailbox::Mailbox;
use crate::telemetry::Telemetry;
use crate::worker::Worker;

pub type ReadResult = Result<Box<Config>, hugepaged_config::Error>;

pub struct Reloads {
    source: Option<Source>,
    reader: Worker,
    systemd: Systemd,
    mailbox: Mailbox<ReadResult>,
    /// The requests that the reload in progress will answer. SIGHUP has no responder.
    current: Vec<Option<Responder>>,
    /// The requests that came after the read began, when the file may have changed again.
    next: Vec<Option<Responder>>,
}

impl Reloads {
    pub fn new(
        source: Option<Source>,
        reader: Worker,
        systemd: Systemd,
        mailbox: Mailbox<ReadResult>,
    ) -> Self {
        Self { source, reader, systemd, mailbox, current: Vec::new(), next: Vec::new() }
    }

    pub fn request(&mut self, responder: Option<Responder>) {
        let message = "this run was started without --config, so there is nothing to reload";
        if self.source.is_some() {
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
            && let Some(source) = self.source.clone()
        {
            self.current = mem::take(&mut self.next);
            self.systemd.reloading();
            let mailbox = self.mailbox.clone();
            self.reader.run(move || _ = mailbox.send(source.reload().map(Box::new)));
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
