//! The replies of `status` and `physical`.

use std::sync::Arc;

use hugepaged_api::{self as api, Error};
use hugepaged_kernel::SamplerKind;
use hugepaged_policy::{Blocker, GroupSource, Mode, OverheadSource, Pause, VcpuGroup};
use hugepaged_types::{Bytes, Named, WalkUnit};

use super::call::Responder;
use crate::context::Context;
use crate::telemetry::Telemetry;
use crate::telemetry::accounting::Ledger;

fn limit(bytes: Bytes) -> Option<u64> {
    (bytes != Bytes::UNLIMITED).then_some(bytes.0)
}

fn describe_group(group: &VcpuGroup) -> api::VcpuGroup {
    api::VcpuGroup {
        cpus: group.cpus.iter().map(|cpu| cpu.0.into()).collect(),
        host_node: group.host_node.map(|node| node.0.into()),
    }
}

fn replication(cx: &Context) -> &'static str {
    let has_places = cx.backend.has_several_nodes() || !cx.engine.vcpu_groups().is_empty();
    match cx.config.settings.hypervisor.vcpu_groups {
        _ if cx.backend.is_stock() => "unavailable: this needs the patched kernel",
        _ if !cx.backend.features.can_replicate => {
            "unavailable: this kernel lacks CONFIG_MMSHIM_REPLICAS"
        }
        _ if !cx.config.replicates_tables() => "off",
        _ if has_places => "on",
        GroupSource::Off => "not needed: the host has one node",
        GroupSource::AskHost => "waiting: the host has not said where the vCPUs are",
        GroupSource::Measure => "waiting: the vCPUs have not been timed",
    }
}

pub fn status(cx: &Context, telemetry: &Telemetry) -> api::Status {
    let Telemetry { health, metrics, .. } = telemetry;
    let ledger = Ledger::of(cx);
    let report = &ledger.report;
    let promotion = &cx.config.settings.promotion;
    let mut rules: Vec<_> = (cx.config.rules.iter())
        .map(|rule| api::RuleStatus {
            name: rule.name.clone(),
            max_huge_bytes: rule.max_huge.and_then(limit),
            ..Default::default()
        })
        .collect();
    let mut huge = Bytes::ZERO;
    for (id, entry) in cx.processes.iter() {
        let bytes = ledger.huge_bytes(id);
        if entry.mode() == Mode::Manage {
            huge += bytes;
        }
        if let Some(rule) = entry.rule_match.rule.and_then(|index| rules.get_mut(index)) {
            rule.processes += 1;
            rule.huge_bytes += bytes.0;
        }
    }
    let capabilities = cx.backend.probes.0.iter().map(|(probe, failure)| {
        let state = failure.as_ref().map_or("available".into(), |it| format!("unavailable: {it}"));
        (probe.name().to_owned(), state)
    });
    let replicas = cx.processes.iter().filter_map(|(id, _)| report.replicas(id));
    let replicated: Vec<_> = replicas.filter(|replicas| replicas.layout.is_some()).collect();
    let problems = health.problems();
    api::Status {
        version: env!("CARGO_PKG_VERSION").into(),
        backend: cx.backend.name().into(),
        sampler: cx.backend.sampler().name().into(),
        capabilities: capabilities.collect(),
        host_thp: cx.host_thp.map_or("unreadable", |mode| mode.name()).into(),
        configured_policy: promotion.policy.name().into(),
        policy: report.policy().into(),
        overhead_source: match cx.backend.walk_unit() {
            Some(WalkUnit::Cycles) => OverheadSource::MeasuredCycles.name(),
            Some(WalkUnit::Walks) => OverheadSource::CountedWalks.name(),
            None if cx.backend.sampler() == SamplerKind::Residency => "unavailable",
            None => OverheadSource::Estimated.name(),
        }
        .into(),
        page_tables: match cx.config.settings.page_tables.migrate {
            _ if !cx.backend.has_several_nodes() => "not needed: the host has one node",
            _ if !cx.backend.features.can_migrate_tables => {
                "unavailable: this needs the patched kernel"
            }
            true => "migrating",
            false => "off",
        }
        .into(),
        replication: replication(cx).into(),
        replicated_processes: replicated.len() as u64,
        replica_bytes: replicated.iter().map(|replicas| replicas.size).sum::<Bytes>().0,
        vcpu_groups: cx.engine.vcpu_groups().iter().map(describe_group).collect(),
        dry_run: cx.dry_run,
        paused: report.pause() != Pause::No,
        resumes_in_seconds: match report.pause() {
            Pause::Until(end) => Some(end.since(cx.now()).as_secs_f64()),
            Pause::No | Pause::UntilResumed => None,
        },
        uptime_seconds: cx.now().0.as_secs(),
        monitoring_cpu_seconds: cx.cpu.monitoring.as_secs_f64(),
        action_cpu_seconds: cx.cpu.actions.as_secs_f64(),
        managed_processes: cx.processes.count(Mode::Manage),
        observed_processes: cx.processes.count(Mode::Observe),
        huge_bytes: huge.0,
        max_huge_bytes: limit(promotion.max_huge),
        rate_bytes_per_second: limit(promotion.bytes_per_second),
        promoted_bytes: metrics.promoted.get(),
        added_rss_bytes: metrics.added.get(),
        demoted_bytes: metrics.demoted_bytes().0,
        freed_bytes: metrics.freed.get(),
        gigantic_bytes: report.gigantic_bytes().0,
        reserved_bytes: report.reserved().0,
        recovering: report.recovering().map(|domain| cx.processes.domain_name(domain)).collect(),
        refusals: metrics.refusals(),
        unmatched_rules: rules
            .iter()
            .filter(|rule| rule.processes == 0)
            .map(|rule| rule.name.clone())
            .collect(),
        rules,
        healthy: problems.is_empty(),
        problems,
        warnings: health.warnings(),
    }
}

pub fn physical_memory(cx: &Context, responder: Responder) {
    let backend = Arc::clone(&cx.backend);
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
            estimated: !backend.can_compact(),
        });
        responder.respond(reply.map_err(|error| Error::Failed { message: error.to_string() }));
    });
}
