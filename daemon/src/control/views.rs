//! The replies of the methods that only read.

use std::collections::BTreeMap;

use hugepaged_api::{self as api, Error, Subject};
use hugepaged_config::{Word, is_unit_or_pod};
use hugepaged_policy::{Blocker, Heat, Mode, OverheadSource, Pause, ProcessReport, Report, State};
use hugepaged_types::{Bytes, ProcessId, Region, Share, WalkUnit};

use super::{Caller, Responder, replicas};
use crate::event_loop::Daemon;
use crate::guest_channel;
use crate::process_table::Entry;
use crate::telemetry::accounting::{account, add_up};

const MAX_REGION_RUNS: usize = 10_000;

fn limit(bytes: Bytes) -> Option<u64> {
    (bytes != Bytes::UNLIMITED).then_some(bytes.0)
}

fn percent(share: Share) -> f64 {
    (share.fraction() * 10_000.0).round() / 100.0
}

fn percent_of(part: u64, whole: u64) -> f64 {
    percent(Share::from_fraction(part as f64 / whole as f64))
}

impl Daemon {
    pub(super) fn visible_to(&self, caller: Caller) -> impl Iterator<Item = (ProcessId, &Entry)> {
        let members = self.processes.entries.iter().map(|(&id, entry)| (id, entry));
        members.filter(move |(_, entry)| caller.may_see(entry.description.owner))
    }

    /// Another user's process reads the same as one that does not exist.
    pub(super) fn find(
        &self,
        caller: Caller,
        subject: &Subject,
    ) -> Result<Vec<(ProcessId, &Entry)>, Error> {
        let visible = self.visible_to(caller);
        let (found, wanted): (Vec<_>, _) = match subject {
            Subject { pid: Some(pid), unit: None } => {
                (visible.filter(|(id, _)| id.pid == *pid).collect(), format!("process {pid}"))
            }
            Subject { pid: None, unit: Some(unit) } => {
                let members = visible.filter(|(_, entry)| {
                    let facts = &entry.description.info;
                    is_unit_or_pod(unit, facts.unit(), facts.pod().as_deref())
                });
                (members.collect(), format!("process in unit {}", api::Text::from(unit.as_str())))
            }
            _ => return Err(Error::Failed { message: "name either a pid or a unit".into() }),
        };
        if found.is_empty() {
            let whose = if caller.is_privileged() { "" } else { ", another user's" };
            let message = format!(
                "this daemon knows no {wanted}: it may be gone, out of scope{whose} or smaller than 2 MiB"
            );
            return Err(Error::NoSuchProcess { message });
        }
        Ok(found)
    }

    fn row(&self, id: ProcessId, entry: &Entry, process: &ProcessReport) -> api::Process {
        let reasons = process
            .bytes_by_state
            .iter()
            .filter(|(state, _)| !matches!(state, State::Huge | State::Waiting));
        api::Process {
            pid: id.pid,
            comm: entry.description.info.comm.as_str().into(),
            unit: entry.description.info.unit().map(Into::into),
            pod: entry.description.info.pod().map(Into::into),
            rule: entry.rule_name(&self.config).map(Into::into),
            mode: entry.mode().word().into(),
            resident_bytes: process.resident().0,
            shared_bytes: process.bytes_in(State::SharedMemory).0,
            huge_bytes: process.bytes_in(State::Huge).0,
            gigantic_bytes: process.gigantic.0,
            overhead: process.overhead.map(|overhead| api::Overhead {
                source: overhead.source.name().into(),
                percent: percent(overhead.current),
                percent_without_huge: overhead.without_huge.map(percent),
            }),
            contiguity: process.contiguity.map(|contiguity| {
                let share = |part: Bytes| percent_of(part.0, contiguity.resident.0);
                api::Contiguity {
                    runs: contiguity.runs,
                    percent_in_longest_32: share(contiguity.in_longest_32),
                    percent_in_longest_128: share(contiguity.in_longest_128),
                    anchored_bytes: process.anchored.0,
                }
            }),
            page_tables: process.locality.map(|locality| api::PageTables {
                numa: locality.width.word().into(),
                count: locality.tables,
                percent_local: percent_of(locality.local, locality.tables),
                percent_pooled: percent_of(locality.pooled, locality.tables),
            }),
            estimate: api::Estimate {
                hot_bytes: process.estimate.hot.0,
                busy_cpus: process.estimate.busy.as_millis() as f64 / 1000.0,
                gain_percent: process.estimate.gain.map(percent),
                bloat_bytes: process.estimate.bloat.map(|bytes| bytes.0),
            },
            guest: process.guest.as_ref().map(|guest| guest_channel::describe(guest, entry)),
            replicas: process.replicas.as_ref().map(replicas::describe),
            waiting_bytes: process.bytes_in(State::Waiting).0,
            added_rss_bytes: process.added.0,
            stranded_bytes: process.stranded.0,
            main_reason: reasons
                .max_by_key(|(_, bytes)| **bytes)
                .map(|(state, _)| state.name().into()),
        }
    }

    pub(super) fn list_processes(&self, caller: Caller) -> api::ProcessList {
        let report = self.engine.report();
        let members = self.visible_to(caller).filter(|(_, entry)| entry.mode() != Mode::Ignore);
        let mut processes: Vec<_> =
            members.map(|(id, entry)| self.row(id, entry, &account(&report, id, entry))).collect();
        processes.sort_by_key(|process| (std::cmp::Reverse(process.resident_bytes), process.pid));
        api::ProcessList { processes }
    }

    pub(super) fn explain(
        &self,
        caller: Caller,
        subject: &Subject,
        with_regions: bool,
    ) -> Result<api::Explanation, Error> {
        let report = self.engine.report();
        let mut explanation =
            api::Explanation { regions: with_regions.then(Vec::new), ..Default::default() };
        let mut total = BTreeMap::new();
        for (id, entry) in self.find(caller, subject)? {
            let process = account(&report, id, entry);
            add_up(&mut total, &process);
            explanation.stranded_bytes += process.stranded.0;
            explanation.processes.push(self.row(id, entry, &process));
            for range in report.ranges(id) {
                *explanation.gigabytes_by_state.entry(range.state.into()).or_default() += 1;
            }
            if let Some(runs) = &mut explanation.regions {
                explanation.regions_truncated |= !append_runs(runs, &report, id);
            }
        }
        for (state, bytes) in total {
            explanation.resident_bytes += bytes.0;
            explanation.bytes_by_state.insert(state.name().into(), bytes.0);
            explanation.meanings.insert(state.name().into(), state.meaning().into());
        }
        Ok(explanation)
    }

    pub(super) fn status(&self) -> api::Status {
        let report = self.engine.report();
        let promotion = &self.config.settings.promotion;
        let mut rules: Vec<_> = (self.config.rules.iter())
            .map(|rule| api::RuleStatus {
                name: rule.name.clone(),
                max_huge_bytes: rule.max_huge.and_then(limit),
                ..Default::default()
            })
            .collect();
        let mut huge = Bytes::ZERO;
        for (&id, entry) in &self.processes.entries {
            let bytes = report.huge_bytes(id);
            if entry.mode() == Mode::Manage {
                huge += bytes;
            }
            if let Some(rule) = entry.rule_match.rule.and_then(|index| rules.get_mut(index)) {
                rule.processes += 1;
                rule.huge_bytes += bytes.0;
            }
        }
        let capabilities = self.backend.capabilities().iter().map(|capability| {
            let state = capability
                .missing
                .as_ref()
                .map_or("available".into(), |cause| format!("unavailable: {cause}"));
            (capability.name.to_owned(), state)
        });
        let replicas = self.processes.entries.keys().filter_map(|&id| report.replicas(id));
        let replicated: Vec<_> = replicas.filter(|replicas| replicas.layout.is_some()).collect();
        let problems = self.health.problems();
        api::Status {
            version: env!("CARGO_PKG_VERSION").into(),
            backend: self.backend.name().into(),
            sampler: self.backend.sampler().into(),
            capabilities: capabilities.collect(),
            host_thp: self.host_thp.map_or("unreadable", |mode| mode.name()).into(),
            configured_policy: promotion.policy.word().into(),
            policy: report.policy().into(),
            overhead_source: match self.backend.walk_unit() {
                Some(WalkUnit::Cycles) => OverheadSource::MeasuredCycles.name(),
                Some(WalkUnit::Walks) => OverheadSource::CountedWalks.name(),
                None if self.backend.sampler() == "residency" => "unavailable",
                None => OverheadSource::Estimated.name(),
            }
            .into(),
            page_tables: match self.config.settings.page_tables.migrate {
                _ if !self.backend.has_several_nodes() => "not needed: the host has one node",
                _ if !self.backend.can_migrate_tables() => {
                    "unavailable: this needs the patched kernel"
                }
                true => "migrating",
                false => "off",
            }
            .into(),
            replication: self.replication().into(),
            replicated_processes: replicated.len() as u64,
            replica_bytes: replicated.iter().map(|replicas| replicas.size).sum::<Bytes>().0,
            vcpu_groups: self.engine.vcpu_groups().iter().map(replicas::describe_group).collect(),
            dry_run: self.dry_run,
            paused: report.pause() != Pause::No,
            resumes_in_seconds: match report.pause() {
                Pause::Until(end) => Some(end.since(self.now()).as_secs_f64()),
                Pause::No | Pause::UntilResumed => None,
            },
            uptime_seconds: self.now().0.as_secs(),
            managed_processes: self.processes.count(Mode::Manage),
            observed_processes: self.processes.count(Mode::Observe),
            huge_bytes: huge.0,
            max_huge_bytes: limit(promotion.max_huge),
            rate_bytes_per_second: limit(promotion.bytes_per_second),
            promoted_bytes: self.metrics.promoted.get(),
            added_rss_bytes: self.metrics.added.get(),
            demoted_bytes: self.metrics.demoted_bytes().0,
            freed_bytes: self.metrics.freed.get(),
            gigantic_bytes: report.gigantic_bytes().0,
            reserved_bytes: report.reserved().0,
            recovering: report.recovering().map(|domain| self.domain_name(domain)).collect(),
            refusals: self.metrics.refusals(),
            unmatched_rules: rules
                .iter()
                .filter(|rule| rule.processes == 0)
                .map(|rule| rule.name.clone())
                .collect(),
            rules,
            healthy: problems.is_empty(),
            problems,
            warnings: self.health.warnings(),
        }
    }

    pub(super) fn describe_physical_memory(&self, responder: Responder) {
        let backend = std::sync::Arc::clone(&self.backend);
        let row = |(number, gigabyte): (u64, hugepaged_types::Gigabyte)| {
            Some(api::Gigabyte {
                number,
                node: gigabyte.node?.0.into(),
                free_bytes: gigabyte.free.0,
                movable_bytes: gigabyte.movable.0,
                unmovable_bytes: gigabyte.unmovable.0,
                reserved_bytes: gigabyte.held.0,
                clean_cache_bytes: gigabyte.clean.0,
                blocker: Blocker::of(&gigabyte).map(|blocker| blocker.name().into()),
            })
        };
        tokio::task::spawn_blocking(move || {
            let reply = backend.gigabytes().map(|all| api::PhysicalMemory {
                gigabytes: (0..).zip(all).filter_map(row).collect(),
                estimated: backend.name() == "stock",
            });
            responder.respond(reply.map_err(|error| Error::Failed { message: error.to_string() }));
        });
    }
}

/// Returns false if not all runs fit.
fn append_runs(runs: &mut Vec<api::RegionRun>, report: &Report<'_>, id: ProcessId) -> bool {
    let mut regions = report.regions(id, Region::FIRST).peekable();
    while let Some(&first) = regions.peek() {
        if runs.len() == MAX_REGION_RUNS {
            return false;
        }
        let (mut end, mut resident, mut touched) = (first.region, Bytes::ZERO, 0);
        let is_known = first.heat != Heat::Unknown;
        while let Some(region) = regions.next_if(|r| {
            r.region == end && r.state == first.state && (r.heat != Heat::Unknown) == is_known
        }) {
            end = end.next();
            resident += region.resident;
            if let Heat::Coverage(pages) = region.heat {
                touched += u64::from(pages);
            }
        }
        runs.push(api::RegionRun {
            pid: id.pid,
            start: first.region.start().0,
            end: end.start().0,
            state: first.state.name().into(),
            resident_bytes: resident.0,
            coverage: is_known.then(|| touched / (end.0 - first.region.0)),
        });
    }
    true
}
