//! Hot swap: a config is read aside, and takes over whole or not at all.

use std::mem;
use std::sync::Arc;

use hugepaged_api::{Done, Error};
use hugepaged_config::Config;
use hugepaged_policy::{Event, FaultChoice, GroupSource, Settings};

use super::Responder;
use crate::event_loop::{Daemon, Message};
use crate::process_table::RuleMatches;
use crate::telemetry::health::HealthCondition;
use crate::worker::Worker;

/// Who waits for a reload. SIGHUP has no responder.
pub struct Reloads {
    reader: Worker,
    reading: Vec<Option<Responder>>,
    /// These asked after the read began, and may have changed the file since.
    next: Vec<Option<Responder>>,
}

impl Reloads {
    pub fn new(reader: Worker) -> Self {
        Self { reader, reading: Vec::new(), next: Vec::new() }
    }
}

impl Daemon {
    pub fn begin_reload(&mut self, responder: Option<Responder>) {
        if self.source.is_some() {
            self.reloads.next.push(responder);
            return self.read_config();
        }
        let message = "this run was started without --config, so there is nothing to reload";
        match responder {
            Some(responder) => responder.fail(message),
            None => tracing::info!("{message}"),
        }
    }

    fn read_config(&mut self) {
        let is_due = self.reloads.reading.is_empty() && !self.reloads.next.is_empty();
        let Some(source) = self.source.clone().filter(|_| is_due) else { return };
        self.reloads.reading = mem::take(&mut self.reloads.next);
        self.systemd.reloading();
        let mailbox = self.mailbox.clone();
        self.reloads
            .reader
            .run(move || drop(mailbox.send(Message::ConfigRead(source.reload().map(Box::new)))));
    }

    pub fn take_config(&mut self, result: Result<Config, hugepaged_config::Error>) {
        match result {
            Ok(config) => self.match_for_reload(config),
            Err(error) => self.finish_reload(Err(error)),
        }
    }

    pub fn finish_reload(
        &mut self,
        result: Result<(Arc<Config>, RuleMatches), hugepaged_config::Error>,
    ) {
        // Each refusal is news, even after another.
        self.health.set(HealthCondition::ReloadRefused, None);
        let response = match result {
            Ok((config, rule_matches)) => {
                self.apply_config(config, rule_matches);
                let policy = self.engine.report().policy();
                let message =
                    format!("reloaded: policy {policy}, rules: {}", self.config.rules.len());
                tracing::info!(event = "reload", "{message}");
                Ok(Done { message })
            }
            Err(hugepaged_config::Error { file, line, cause }) => {
                let error =
                    Error::ConfigRefused { file: file.display().to_string().into(), line, cause };
                self.health
                    .set(HealthCondition::ReloadRefused, Some(format!("reload refused: {error}")));
                Err(error)
            }
        };
        self.metrics
            .reloads
            .with_label_values(&[if response.is_ok() { "applied" } else { "refused" }])
            .inc();
        self.systemd.ready();
        for responder in mem::take(&mut self.reloads.reading).into_iter().flatten() {
            responder.respond(response.clone());
        }
        self.read_config();
    }

    pub fn apply_config(&mut self, config: Arc<Config>, rule_matches: RuleMatches) {
        let (processes, returning) = self.processes.replace_rule_matches(rule_matches);
        let settings = Settings { dry_run: self.dry_run, ..config.settings.clone() };
        self.metrics.keep_rules(&config.rules);
        self.config = config;
        self.step(Event::Configured { settings, processes });
        returning.into_iter().for_each(|event| self.step(event));
        self.focus_watchers();

        let config = &self.config;
        let mut keys = config.keys_without_effect();
        let (settings, backend) = (&config.settings, &self.backend);
        let needs = [
            (
                settings.promotion.fault != FaultChoice::Auto && !backend.can_override_thp(),
                "promotion.fault without the patched kernel",
            ),
            (
                settings.gigantic.enabled && !backend.has_gigantic_pages(),
                "gigantic.enabled without the patched kernel and a CPU with 1 GiB pages",
            ),
            (
                settings.coalesce.enabled && !backend.can_move(),
                "coalesce.enabled without the patched kernel",
            ),
            (
                config.replicates_tables() && !backend.can_replicate(),
                if backend.has_guest_calls() {
                    "page_tables.replicate outside virtual machines, with this kernel's older patch"
                } else {
                    "page_tables.replicate without the patched kernel"
                },
            ),
            (
                config.pools_tables() && !backend.can_pool_tables(),
                "page_tables.pool without the patched kernel",
            ),
            (
                settings.guests.trade && !backend.has_guest_calls(),
                "guests.trade without the patched kernel",
            ),
            (
                settings.hypervisor.trade && !backend.has_guest_calls(),
                "hypervisor.trade without the patched kernel",
            ),
            (
                settings.hypervisor.zero_free && !backend.can_zero_free_pages(),
                "hypervisor.zero_free without the patched kernel, or with free pages poisoned",
            ),
            (
                settings.hypervisor.vcpu_groups != GroupSource::Off && backend.has_several_nodes(),
                "hypervisor.vcpu_groups in a guest that is shown several nodes",
            ),
        ];
        keys.extend(needs.into_iter().filter_map(|(is_void, key)| is_void.then_some(key)));
        let message = format!("this release does not act on {}", keys.join(", "));
        self.health.set(HealthCondition::KeysWithoutEffect, (!keys.is_empty()).then_some(message));
        let message =
            "the sampler or the PMU events have changed, which takes effect at the next start";
        self.health.set(
            HealthCondition::RestartNeeded,
            (config.mechanisms != self.probed_with).then(|| message.into()),
        );
        self.serve_metrics();
        self.listen_to_guests();
    }
}
