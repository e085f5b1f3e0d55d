//! Turns what happens into log lines, metrics, health, recordings and a scoped run's summary.

pub mod accounting;
mod action_log;
mod digest;
pub mod health_checks;
pub mod logging;
mod metrics;
mod recorder;
mod summary;

use std::time::Duration;

use hugepaged_api::Text;
use hugepaged_policy::{Notice, Time};
use hugepaged_types::Span;

pub use action_log::unix_time;
use action_log::{ActionLog, ActionRecord};
use digest::Digest;
use metrics::{ActionCounts, Metrics};
pub use metrics::{Endpoint, Scrape};
pub use recorder::{Recorder, Recorders};
pub use summary::Summary;

use crate::context::Context;
use crate::health::{Health, HealthCondition};

/// A review takes about 2 µs for each process, so this keeps it to 0.1% of a core.
const REVIEW_INTERVAL_PER_PROCESS: Duration = Duration::from_millis(2);

#[derive(Default)]
pub struct Telemetry {
    pub health: Health,
    pub metrics: Metrics,
    pub action_counts: ActionCounts,
    pub action_log: ActionLog,
    pub recorders: Recorders,
    /// `None` for the service, under `--quiet`, and once the summary has been printed.
    pub summary: Option<Summary>,
    /// Only the service has a digest.
    digest: Option<Digest>,
    reviewed_at: Time,
}

impl Telemetry {
    pub fn new(is_service: bool, summary: Option<Summary>) -> Self {
        Self { summary, digest: is_service.then(Digest::default), ..Self::default() }
    }

    pub fn on_notice(&mut self, cx: &Context, notice: &Notice) {
        self.metrics.count(notice);
        if let Some(record) = ActionRecord::of(notice) {
            self.record_action(cx, record);
        }
        // The few notices that get a log line of their own.
        match *notice {
            Notice::Fragmented { retry_in } => {
                let message = format!(
                    "memory is fragmented, so promotions back off; the next is in {} s",
                    retry_in.as_secs()
                );
                self.health.set(HealthCondition::Fragmented, Some(message));
            }
            Notice::RecoveryStarted(domain) => {
                let name = cx.processes.domain_name(domain);
                tracing::info!(
                    event = "recovery",
                    "memory is short, so bloat recovery starts: {name}"
                );
            }
            Notice::RecoveryEnded(domain) => {
                let name = cx.processes.domain_name(domain);
                tracing::info!(event = "recovery", "bloat recovery ends: {name}");
            }
            Notice::Resumed => tracing::info!(event = "pause", "the pause has ended"),
            _ => {}
        }
    }

    fn record_action(&mut self, cx: &Context, mut record: ActionRecord) {
        if let Some(object) = record.process.and_then(|id| cx.objects.get(id)) {
            record.process = Some(object.owner);
            record.span =
                record.span.and_then(|span| object.to_virtual(span.start)).map(Span::single);
        }
        let entry = record.process.and_then(|id| cx.processes.get(id));
        let rule = entry.and_then(|entry| entry.rule_name(&cx.config));
        let workload = || entry.and_then(|entry| entry.info().workload());
        self.action_log.push(unix_time(), record, entry, rule);
        self.action_counts.count(&record, rule.unwrap_or(""));
        if let Some(digest) = &mut self.digest {
            digest.add(&record, workload(), rule.unwrap_or(""));
        }
        tracing::debug!(
            event = "action",
            pid = record.process.map(|id| id.pid),
            unit = workload().map(|name| tracing::field::display(Text::from(name))),
            rule,
            region = record.span.map(|span| tracing::field::display(span.start.start())),
            cause = record.reason,
            outcome = record.outcome,
            "{}",
            record.action
        );
    }

    pub fn log_digest_if_due(&mut self) {
        if let Some(digest) = &mut self.digest {
            digest.log_if_due();
        }
    }

    pub fn render_metrics(&self, cx: &Context, table_pool_blocks: u64) -> String {
        metrics::render(cx, &self.metrics, &self.action_counts, &self.health, table_pool_blocks)
    }

    /// Updates what depends on every process: some health conditions, and the summary.
    pub fn review_processes_if_due(&mut self, cx: &Context) {
        let interval = REVIEW_INTERVAL_PER_PROCESS.mul_f64(cx.processes.len() as f64);
        if cx.now().since(self.reviewed_at) >= interval {
            self.reviewed_at = cx.now();
            health_checks::processes(&mut self.health, cx);
            self.update_summary(cx);
        }
    }

    pub fn update_summary(&mut self, cx: &Context) {
        if let Some(summary) = &mut self.summary {
            summary.update(cx);
        }
    }

    pub fn print_summary(&mut self, cx: &Context) {
        self.update_summary(cx);
        if let Some(summary) = self.summary.take() {
            summary.print(&self.metrics, cx.started.elapsed(), cx.dry_run);
        }
    }
}
