//! `status`.

use std::time::Duration;

use hugepaged_api::{RuleStatus, Status, VcpuGroup};

use super::format::{Column, limit, size, table};

pub fn activity(status: &Status) -> String {
    match (status.paused, status.resumes_in_seconds) {
        (true, Some(seconds)) => format!("paused for another {seconds:.0} s"),
        (true, None) => "paused until resume".into(),
        (false, _) if status.dry_run => "dry run".into(),
        (false, _) => "running".into(),
    }
}

/// With runs of CPUs as the kernel writes them, such as `0-3,8`.
fn vcpu_group(number: usize, group: &VcpuGroup) -> String {
    let runs = group.cpus.chunk_by(|a, b| a.checked_add(1) == Some(*b)).map(|run| match run {
        [first, .., last] => format!("{first}-{last}"),
        _ => run[0].to_string(),
    });
    let node = group.host_node.map(|node| format!(", on the host's node {node}"));
    format!("{number}: vCPUs {}{}", runs.collect::<Vec<_>>().join(","), node.unwrap_or_default())
}

const RULE_COLUMNS: &[Column<'_, RuleStatus>] = &[
    ("RULE", &|it| it.name.clone()),
    (">PROCESSES", &|it| match it.processes {
        0 => "matches nothing".into(),
        count => count.to_string(),
    }),
    (">HUGE", &|it| size(it.huge_bytes)),
    (">MAX HUGE", &|it| limit(it.max_huge_bytes)),
];

pub fn status(status: &Status) -> String {
    let mut text = String::new();
    let mut line = |label: &str, value: String| text += &format!("{label:<11}{value}\n");
    let activity = activity(status);
    let uptime = humantime::format_duration(Duration::from_secs(status.uptime_seconds));
    line("hugepaged", format!("{}, {activity}, up {uptime}", status.version));
    line("backend", format!("{}, host THP {}", status.backend, status.host_thp));
    let caveat = if status.sampler == "residency" { " alone: hotness is unknown" } else { "" };
    line("sampler", format!("{}{caveat}", status.sampler));
    line("overhead", status.overhead_source.clone());
    let chosen_by = if status.policy == status.configured_policy { "" } else { " (auto)" };
    let per_second = if status.rate_bytes_per_second.is_some() { "/s" } else { "" };
    let rate = limit(status.rate_bytes_per_second);
    line("policy", format!("{}{chosen_by}, rate {rate}{per_second}", status.policy));
    line("tables", status.page_tables.clone());
    let replicas = size(status.replica_bytes);
    match status.replicated_processes {
        0 => line("replicas", status.replication.clone()),
        count => line("replicas", format!("{replicas} for {count} of the processes")),
    }
    (0..).zip(&status.vcpu_groups).for_each(|(number, it)| line("group", vcpu_group(number, it)));
    let (managed, observed) = (status.managed_processes, status.observed_processes);
    line("processes", format!("{managed} managed, {observed} observed"));
    let (monitoring, actions) = (status.monitoring_cpu_seconds, status.action_cpu_seconds);
    line("cpu", format!("{monitoring:.1} s on monitoring, {actions:.1} s on actions"));
    line("huge", format!("{} of {}", size(status.huge_bytes), limit(status.max_huge_bytes)));
    let (promoted, added) = (size(status.promoted_bytes), size(status.added_rss_bytes));
    line("promoted", format!("{promoted}, adding {added} of RSS"));
    if status.gigantic_bytes > 0 {
        line("gigantic", format!("{} of the huge memory", size(status.gigantic_bytes)));
    }
    if status.reserved_bytes > 0 {
        line("reserve", format!("{} held for faults", size(status.reserved_bytes)));
    }
    if status.demoted_bytes > 0 {
        let (split, freed) = (size(status.demoted_bytes), size(status.freed_bytes));
        line("split", format!("{split}, freeing {freed}"));
    }
    status.recovering.iter().for_each(|domain| line("recovering", domain.to_string()));
    if !status.refusals.is_empty() {
        let refusals: Vec<_> =
            status.refusals.iter().map(|(reason, count)| format!("{count} {reason}")).collect();
        line("refused", refusals.join(", "));
    }
    line("health", if status.healthy { "ok" } else { "failing" }.into());
    status.problems.iter().for_each(|problem| line("problem", problem.to_string()));
    status.warnings.iter().for_each(|warning| line("warning", warning.to_string()));
    if !status.rules.is_empty() {
        text += &format!("\n{}", table(&status.rules, RULE_COLUMNS));
    }
    text
}
