//! Turns what happens into log lines, metrics and health.

use std::path::Path;

use hugepaged_api::Text;
use hugepaged_policy::{Engine, Mode, Notice};
use hugepaged_types::{DomainId, Failure, FrameReply, ProcessId};

use crate::event_loop::Daemon;
use crate::monitor;
use crate::telemetry::action_log::{ActionRecord, unix_time};
use crate::telemetry::health::HealthCondition;

/// The engine decides whether a process is unreachable, and `cause` keeps why. To be called once the
/// engine has the reply, with its failure if it was one.
pub fn note_reachability(
    cause: &mut Option<Failure>,
    failure: Option<Failure>,
    engine: &Engine,
    id: ProcessId,
) {
    if !engine.is_unreachable(id) {
        *cause = None;
    } else if failure.is_some() {
        *cause = failure;
    }
}

impl Daemon {
    pub fn domain_name(&self, domain: DomainId) -> Text {
        match self.watched.get(&domain) {
            None if domain != DomainId::HOST => "a cgroup with no managed process left".into(),
            cgroup => monitor::name_of(cgroup).into(),
        }
    }

    pub fn tell(&mut self, notice: &Notice) {
        self.metrics.count(notice);
        ActionRecord::of(notice).into_iter().for_each(|record| self.record_action(record));
        match notice {
            Notice::Fragmented { retry_in } => {
                let message = format!(
                    "memory is fragmented, so promotions back off; the next is in {} s",
                    retry_in.as_secs()
                );
                self.health.set(HealthCondition::Fragmented, Some(message));
            }
            Notice::RecoveryStarted(domain) => tracing::info!(
                event = "recovery",
                "memory is short, so bloat recovery starts: {}",
                self.domain_name(*domain)
            ),
            Notice::RecoveryEnded(domain) => {
                tracing::info!(
                    event = "recovery",
                    "bloat recovery ends: {}",
                    self.domain_name(*domain)
                )
            }
            Notice::GuestRefused(id, refusal) => self.count_guest_refusal(*id, *refusal),
            Notice::VcpusLocated(id, nodes) => self.answer_guest(*id, nodes),
            Notice::Job(progress) => self.relay_progress(progress),
            Notice::Compaction(progress) => self.relay_compaction(progress),
            Notice::Resumed => tracing::info!(event = "pause", "the pause has ended"),
            _ => {}
        }
    }

    fn record_action(&mut self, record: ActionRecord) {
        let entry = record.process.and_then(|id| self.processes.entries.get(&id));
        let rule = entry.and_then(|entry| entry.rule_name(&self.config));
        let workload = || entry.and_then(|entry| entry.description.info.workload());
        self.action_log.push(unix_time(), record, entry, rule);
        self.metrics.count_action(&record, rule.unwrap_or(""));
        if self.is_service {
            self.digest.add(&record, workload(), rule.unwrap_or(""));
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

    pub fn report_frames(&mut self, reply: &FrameReply) {
        self.uplink.note(reply);
        let cause = match reply {
            FrameReply::Failed(Failure::Other(cause)) => Some(cause.as_str()),
            FrameReply::Failed(_) => Some("access is denied"),
            _ => None,
        };
        let message = cause.map(|cause| format!("cannot work on physical memory: {cause}"));
        self.health.set(HealthCondition::Frames, message);
    }

    pub fn check_processes(&mut self) {
        let report = self.engine.report();
        let mut managed =
            self.processes.entries.iter().filter(|(_, entry)| entry.mode() == Mode::Manage);
        let unreachable = managed.find_map(|(_, entry)| match entry.failure.as_ref()? {
            // The lack of root has been reported already.
            Failure::Denied if !self.backend.can_promote() && !self.dry_run => None,
            Failure::Denied => {
                Some("access is denied; this needs root (CAP_SYS_PTRACE and CAP_SYS_NICE)")
            }
            Failure::Other(cause) => Some(cause.as_str()),
            Failure::Gone => None,
        });
        self.health.set(
            HealthCondition::Unreachable,
            unreachable.map(|cause| format!("a managed process is left as it is: {cause}")),
        );
        let stuck = report.stuck_processes();
        let message = format!(
            "a kernel call hangs, on {stuck} of the processes; the others are still served"
        );
        self.health.set(HealthCondition::Stuck, (stuck > 0).then_some(message));
        if !report.is_fragmented() {
            self.health.set(HealthCondition::Fragmented, None);
        }
    }

    pub fn report_capabilities(&mut self) {
        let missing = |names: &[&str]| {
            let capabilities =
                self.backend.capabilities().iter().filter(|c| names.contains(&c.name));
            let causes: Vec<_> = capabilities
                .filter_map(|c| Some(format!("{}: {}", c.name, c.missing.as_ref()?)))
                .collect();
            (!causes.is_empty()).then(|| causes.join("; "))
        };
        let cannot_promote = missing(&["promote"]).filter(|_| !self.dry_run);
        let fallback =
            missing(&["bpf", "page_idle"]).filter(|_| cannot_promote.is_none()).map(|causes| {
                let effect = match self.backend.sampler() {
                    "residency" => "residency alone, so hot and cold memory look alike",
                    other => other,
                };
                format!("{causes}; sampling falls back to {effect}")
            });
        let instead =
            if self.backend.sampler() == "residency" { "is unknown" } else { "is estimated" };
        let no_pmu = missing(&["pmu"]).filter(|_| cannot_promote.is_none());
        let no_shim = missing(&["shim"]).filter(|_| cannot_promote.is_none());
        let cannot_free = missing(&["free zero pages"]);
        self.health.set(
            HealthCondition::NoPmu,
            no_pmu.map(|cause| format!("{cause}; MMU overhead {instead}")),
        );
        self.health.set(
            HealthCondition::CannotFree,
            cannot_free.map(|cause| format!("cannot {cause}; bloat is not recovered")),
        );
        self.health.set(
            HealthCondition::ShimUnusable,
            no_shim.map(|cause| format!("{cause}; the stock backend serves")),
        );
        self.health.set(HealthCondition::SamplerFallback, fallback);
        self.health.set(
            HealthCondition::CannotPromote,
            cannot_promote.map(|cause| format!("cannot {cause}; processes are only observed")),
        );
        if !self.is_service && !Path::new("/proc/thread-self/children").exists() {
            let message = "the kernel lacks CONFIG_PROC_CHILDREN, so descendants are not managed";
            self.health.set(HealthCondition::NoChildrenLists, Some(message.into()));
        }
    }
}

#[cfg(test)]
mod tests {
    use hugepaged_policy::{Command, Event, Host, ProcessSettings, Time};
    use hugepaged_types::{Reply, Request};

    use super::*;

    #[test]
    fn a_failed_scan_makes_a_process_unreachable_and_a_failure_to_govern_does_not() {
        let id = ProcessId { generation: 1, pid: 7 };
        let mut engine = Engine::new(Default::default());
        let settings = ProcessSettings { mode: Mode::Manage, ..ProcessSettings::default() };
        let mut events = vec![
            Event::Memory(Vec::new()),
            Event::Process { id, settings, cgroups: Vec::new() },
            Event::Host(Host { can_promote: true, can_override_thp: true, ..Host::default() }),
        ];
        let mut asked = Vec::new();
        let mut step = |engine: &mut Engine, event| {
            for command in engine.step(Time::default(), event) {
                if let Command::Submit(_, request) = command {
                    asked.push(request);
                }
            }
            (!asked.is_empty()).then(|| asked.remove(0))
        };
        let mut request = None;
        while let Some(event) = events.pop() {
            request = request.or(step(&mut engine, event));
        }

        let (mut cause, mut causes) = (None, Vec::new());
        while let Some(failed) = request {
            request = step(&mut engine, Event::Replied(id, Reply::Failed(Failure::Denied)));
            note_reachability(&mut cause, Some(Failure::Denied), &engine, id);
            causes.push((matches!(failed, Request::OverrideThp(_)), cause.clone()));
        }
        assert_eq!(causes, [(false, Some(Failure::Denied)), (true, None)]);
    }
}
