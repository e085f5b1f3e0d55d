//! The metrics that describe the present, gathered afresh for each reader.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use hugepaged_api::Text;
use hugepaged_config::PodNames;
use hugepaged_policy::{Locality, Mode, Pause, ProcessReport, State};
use hugepaged_types::{Bytes, Named};
use prometheus::{CounterVec, GaugeVec, IntCounterVec, TextEncoder};
use strum::VariantArray;

use super::counters::{ActionCounts, Metrics};
use super::declare::metric_set;
use crate::context::Context;
use crate::health::{Health, HealthCondition};
use crate::telemetry::accounting::{Account, Ledger, add_up, local_tables};

/// The largest units and pods have series of their own. The rest share one, with an empty name.
const MAX_UNITS: usize = 50;
/// Smaller containers have no series: a scraper would give a nameless one the names of our own pod.
const MAX_CONTAINERS: usize = 250;

metric_set!(Gauges {
    info: GaugeVec = "info" ["version", "backend", "sampler", "policy"],
        "The release, its mechanisms and the policy at work.";
    processes: GaugeVec = "processes" ["mode"], "Known processes.";
    conditions: GaugeVec = "trouble" ["kind"], "1 while status shows this problem or warning.";
    cpu: CounterVec = "cpu_seconds_total" ["work"],
        "The daemon's CPU time, on monitoring and on actions.";
    paused: GaugeVec = "paused", "1 while paused.";
    healthy: GaugeVec = "healthy", "1 while status --check passes.";
    recovering: GaugeVec = "recovering",
        "Cgroups, and the host, in which bloat is being recovered.";
    gigantic: GaugeVec = "gigantic_bytes", "Memory of managed processes on 1 GiB pages.";
    reserved: GaugeVec = "reserved_bytes", "Memory held for faults.";
    vcpu_groups: GaugeVec = "vcpu_groups", "Groups of vCPUs that share a node of our host.";
    table_pool: GaugeVec = "table_pool_bytes", "The pool that page tables come from.";
    budget: GaugeVec = "budget_bytes" ["rule", "key"],
        "Limits on huge memory. With no rule, the limit on all.";
    budget_used: GaugeVec = "budget_used_bytes" ["rule"],
        "Huge memory of managed processes. With no rule, of all.";
    rule_processes: GaugeVec = "rule_processes" ["rule"], "Processes that a rule decides.";
    rate_limits: GaugeVec = "rate_limit_bytes_per_second" ["key"], "The configured rates.";
    resident: GaugeVec = "resident_bytes" ["rule", "state"],
        "Resident memory, by the states of explain.";
    stranded: GaugeVec = "stranded_bytes" ["rule"],
        "Memory released from huge pages that are not split yet. It is held, and not part of RSS.";
    added_rss_now: GaugeVec = "added_rss_now_bytes" ["rule"],
        "Holes that promotions have filled and that are still resident.";
    page_table_bytes: GaugeVec = "page_table_bytes" ["rule"], "Memory in page tables.";
    saved_page_table_bytes: GaugeVec = "saved_page_table_bytes" ["rule"],
        "Page tables that huge mappings of shared memory and files make unnecessary. An estimate.";
    fault_size_processes: GaugeVec = "fault_size_processes" ["rule", "size"],
        "Processes whose faults have been given a page size.";
    runs: GaugeVec = "runs" ["rule"], "Physically contiguous runs of anonymous memory.";
    run_bytes: GaugeVec = "run_bytes" ["rule", "longest"],
        "Memory in each process's longest 32, 128 or all runs.";
    page_tables: GaugeVec = "page_tables" ["rule", "place"],
        "Page tables, by whether they lie with most of their children.";
    replica_processes: GaugeVec = "replica_processes" ["rule", "state"],
        "Processes that are to have replicas of their page tables, by whether they do or why not.";
    replica_bytes: GaugeVec = "replica_bytes" ["rule"], "Memory in replicas of page tables.";
    guests: GaugeVec = "guests" ["rule"], "Processes that run a virtual machine.";
    guest_table_blocks: GaugeVec = "guest_table_block_bytes" ["rule", "size"],
        "Where guests keep their page tables, by the size of its pages.";
    second_level_tables: GaugeVec = "second_level_tables" ["rule", "place"],
        "Second-level tables, by whether they lie with the vCPUs that walk them.";
    unit_resident: GaugeVec = "unit_resident_bytes" ["unit"],
        "Resident memory of the largest units and pods.";
    unit_huge: GaugeVec = "unit_huge_bytes" ["unit"], "Their memory on huge pages.";
    unit_hot_base: GaugeVec = "unit_hot_base_bytes" ["unit"],
        "Their memory that is hot and fit for promotion, and on base pages. An estimate.";
    unit_page_tables: GaugeVec = "unit_page_table_bytes" ["unit"], "Their memory in page tables.";
    unit_saved_page_tables: GaugeVec = "unit_saved_page_table_bytes" ["unit"],
        "The page tables that huge mappings save them. An estimate.";
    container_resident: GaugeVec = "container_resident_bytes" ["namespace", "pod", "container"],
        "Resident memory of the largest containers in pods.";
    container_huge: GaugeVec = "container_huge_bytes" ["namespace", "pod", "container"],
        "Their memory on huge pages.";
    container_hot_base: GaugeVec = "container_hot_base_bytes" ["namespace", "pod", "container"],
        "Their memory that is hot and fit for promotion, and on base pages. An estimate.";
    actions: IntCounterVec = "actions_total" ["rule", "action", "reason", "outcome"],
        "Actions on one region, gigabyte or batch each.";
});

fn add(gauge: &GaugeVec, labels: &[&str], value: u64) {
    gauge.with_label_values(labels).add(value as f64);
}

/// A process, by its rule and by its unit or pod.
struct Row<'a> {
    rule: &'a str,
    unit: Option<String>,
    pod_names: Option<&'a PodNames>,
    process: ProcessReport,
    saved_page_tables: Bytes,
}

/// The counters and the gauges, in the Prometheus text format.
pub fn render(
    cx: &Context,
    metrics: &Metrics,
    actions: &ActionCounts,
    health: &Health,
    table_pool_blocks: u64,
) -> String {
    let (gauges, ledger) = (Gauges::register(), Ledger::of(cx));
    let rows = cx.processes.iter().map(|(id, entry)| {
        let Account { process, saved_page_tables, .. } = ledger.account(id, entry);
        let rule = entry.rule_name(&cx.config).unwrap_or("");
        let (unit, pod_names) = (entry.info().workload(), entry.info().pod_names.as_ref());
        Row { rule, unit, pod_names, process, saved_page_tables }
    });
    let rows: Vec<_> = rows.collect();
    describe_daemon(&gauges, cx, health, table_pool_blocks);
    describe_budgets(&gauges, cx);
    describe_rules(&gauges, &rows);
    describe_units(&gauges, &rows);
    describe_containers(&gauges, &rows);
    describe_guests(&gauges, &rows);
    describe_replicas(&gauges, &rows);

    for (rule, counts) in &actions.0 {
        for (&[action, reason, outcome], &count) in counts {
            gauges.actions.with_label_values(&[rule, action, reason, outcome]).inc_by(count);
        }
    }
    let families = [metrics.registry.gather(), gauges.registry.gather()].concat();
    TextEncoder::new().encode_to_string(&families).expect("gathered families are not empty")
}

fn describe_daemon(gauges: &Gauges, cx: &Context, health: &Health, table_pool_blocks: u64) {
    let report = cx.engine.report();
    let info = [
        env!("CARGO_PKG_VERSION"),
        cx.backend.name(),
        cx.backend.sampler().name(),
        report.policy(),
    ];
    add(&gauges.info, &info, 1);
    for &mode in Mode::VARIANTS {
        add(&gauges.processes, &[mode.name()], cx.processes.count(mode));
    }
    for &kind in HealthCondition::VARIANTS {
        add(&gauges.conditions, &[kind.name()], health.has(kind).into());
    }
    for (work, used) in [("monitoring", cx.cpu.monitoring), ("actions", cx.cpu.actions)] {
        gauges.cpu.with_label_values(&[work]).inc_by(used.as_secs_f64());
    }
    add(&gauges.paused, &[], (report.pause() != Pause::No).into());
    add(&gauges.healthy, &[], health.problems().is_empty().into());
    add(&gauges.recovering, &[], report.recovering().count() as u64);
    add(&gauges.gigantic, &[], report.gigantic_bytes().0);
    add(&gauges.reserved, &[], report.reserved().0);
    add(&gauges.vcpu_groups, &[], cx.engine.vcpu_groups().len() as u64);
    add(&gauges.table_pool, &[], Bytes::regions(table_pool_blocks).0);
}

/// A budget or a rate that is unlimited has no series.
fn describe_budgets(gauges: &Gauges, cx: &Context) {
    let ledger = Ledger::of(cx);
    let settings = &cx.config.settings;
    let add_limit = |gauge: &GaugeVec, labels: &[&str], limit: Option<Bytes>| {
        if let Some(limit) = limit
            && limit != Bytes::UNLIMITED
        {
            add(gauge, labels, limit.0);
        }
    };
    add_limit(&gauges.budget, &["", "max_huge"], Some(settings.promotion.max_huge));
    add(&gauges.budget_used, &[""], 0);
    for rule in &cx.config.rules {
        add_limit(&gauges.budget, &[&rule.name, "max_huge"], rule.max_huge);
        add_limit(&gauges.budget, &[&rule.name, "min_huge"], rule.min_huge);
        add(&gauges.budget_used, &[&rule.name], 0);
        add(&gauges.rule_processes, &[&rule.name], 0);
    }
    for (id, entry) in cx.processes.iter() {
        let rule = entry.rule_name(&cx.config);
        if let Some(rule) = rule {
            add(&gauges.rule_processes, &[rule], 1);
        }
        if entry.mode() == Mode::Manage {
            for rule in rule.into_iter().chain([""]) {
                add(&gauges.budget_used, &[rule], ledger.huge_bytes(id).0);
            }
        }
    }
    let rates = &gauges.rate_limits;
    add_limit(rates, &["promotion.rate"], Some(settings.promotion.bytes_per_second));
    add_limit(rates, &["promotion.prezero_rate"], Some(settings.promotion.zeroed_per_second));
    add_limit(rates, &["coalesce.rate"], Some(settings.coalesce.bytes_per_second));
    add_limit(rates, &["page_tables.rate"], Some(settings.page_tables.bytes_per_second));
}

fn describe_rules(gauges: &Gauges, rows: &[Row<'_>]) {
    let mut totals = BTreeMap::<&str, BTreeMap<State, Bytes>>::new();
    for &Row { rule, ref process, saved_page_tables, .. } in rows {
        add(&gauges.page_table_bytes, &[rule], process.page_tables.0);
        add(&gauges.saved_page_table_bytes, &[rule], saved_page_tables.0);
        add_up(totals.entry(rule).or_default(), process);
        add(&gauges.added_rss_now, &[rule], process.added.0);
        add(&gauges.stranded, &[rule], process.stranded.0);
        if let Some(size) = process.fault {
            add(&gauges.fault_size_processes, &[rule, size.name()], 1);
        }
        if let Some(Locality { tables, local, .. }) = process.locality {
            add(&gauges.page_tables, &[rule, "local"], local);
            add(&gauges.page_tables, &[rule, "remote"], tables - local);
        }
        if let Some(contiguity) = process.contiguity {
            add(&gauges.runs, &[rule], contiguity.runs);
            add(&gauges.run_bytes, &[rule, "32"], contiguity.in_longest_32.0);
            add(&gauges.run_bytes, &[rule, "128"], contiguity.in_longest_128.0);
            add(&gauges.run_bytes, &[rule, "all"], contiguity.resident.0);
        }
    }
    for (rule, total) in totals {
        for (state, bytes) in total {
            add(&gauges.resident, &[rule, state.name()], bytes.0);
        }
    }
}

fn describe_replicas(gauges: &Gauges, rows: &[Row<'_>]) {
    for Row { rule, process, .. } in rows {
        if let Some(replicas) = &process.replicas {
            add(&gauges.replica_processes, &[rule, replicas.state.name()], 1);
            add(&gauges.replica_bytes, &[rule], replicas.size.0);
        }
    }
}

fn describe_guests(gauges: &Gauges, rows: &[Row<'_>]) {
    for (rule, guest) in rows.iter().filter_map(|row| Some((row.rule, row.process.guest.as_ref()?)))
    {
        add(&gauges.guests, &[rule], 1);
        add(&gauges.guest_table_blocks, &[rule, "2MiB"], guest.huge_table_blocks.0);
        let on_base_pages = guest.table_blocks.saturating_sub(guest.huge_table_blocks);
        add(&gauges.guest_table_blocks, &[rule, "4KiB"], on_base_pages.0);
        if let Some((local, all)) = guest.census.as_ref().map(local_tables) {
            add(&gauges.second_level_tables, &[rule, "local"], local);
            add(&gauges.second_level_tables, &[rule, "remote"], all - local);
        }
    }
}

/// The processes of a unit or a container.
#[derive(Default)]
struct Group<'a> {
    states: BTreeMap<State, Bytes>,
    members: Vec<&'a Row<'a>>,
}

impl Group<'_> {
    fn resident(&self) -> u64 {
        self.states.values().map(|bytes| bytes.0).sum()
    }

    fn huge(&self) -> u64 {
        self.states.get(&State::Huge).map_or(0, |huge| huge.0)
    }

    fn sum(&self, figure: fn(&Row<'_>) -> Bytes) -> u64 {
        self.members.iter().map(|row| figure(row).0).sum()
    }
}

fn largest_first<'a, Key: Ord>(
    rows: &'a [Row<'a>],
    key: impl Fn(&'a Row<'a>) -> Option<Key>,
) -> Vec<(Key, Group<'a>)> {
    let mut groups = BTreeMap::<Key, Group<'a>>::new();
    for (key, row) in rows.iter().filter_map(|row| Some((key(row)?, row))) {
        let group = groups.entry(key).or_default();
        add_up(&mut group.states, &row.process);
        group.members.push(row);
    }
    let mut groups = Vec::from_iter(groups);
    groups.sort_by_cached_key(|(_, group)| Reverse(group.resident()));
    groups
}

fn describe_units(gauges: &Gauges, rows: &[Row<'_>]) {
    let units = largest_first(rows, |row| row.unit.as_deref().or(Some("")));
    for (rank, (unit, group)) in units.into_iter().enumerate() {
        let unit = Text::from(if rank < MAX_UNITS { unit } else { "" }).to_string();
        add(&gauges.unit_resident, &[&unit], group.resident());
        add(&gauges.unit_huge, &[&unit], group.huge());
        add(&gauges.unit_hot_base, &[&unit], group.sum(|row| row.process.estimate.hot));
        add(&gauges.unit_page_tables, &[&unit], group.sum(|row| row.process.page_tables));
        add(&gauges.unit_saved_page_tables, &[&unit], group.sum(|row| row.saved_page_tables));
    }
}

fn describe_containers(gauges: &Gauges, rows: &[Row<'_>]) {
    let containers = largest_first(rows, |row| {
        let PodNames { pod, container } = row.pod_names?;
        let (namespace, pod) = pod.split_once('/')?;
        Some([namespace, pod, container])
    });
    for (labels, group) in containers.into_iter().take(MAX_CONTAINERS) {
        add(&gauges.container_resident, &labels, group.resident());
        add(&gauges.container_huge, &labels, group.huge());
        add(&gauges.container_hot_base, &labels, group.sum(|row| row.process.estimate.hot));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A process with so many huge bytes.
    fn row(number: u64, pod_names: Option<&PodNames>) -> Row<'_> {
        Row {
            saved_page_tables: Bytes::ZERO,
            rule: "",
            unit: Some(format!("unit-{number}")),
            pod_names,
            process: ProcessReport {
                bytes_by_state: BTreeMap::from([(State::Huge, Bytes(number))]),
                ..Default::default()
            },
        }
    }

    fn series(describe: fn(&Gauges, &[Row<'_>]), rows: &[Row<'_>], name: &str) -> Vec<String> {
        let gauges = Gauges::register();
        describe(&gauges, rows);
        let text = TextEncoder::new().encode_to_string(&gauges.registry.gather()).unwrap();
        text.lines().filter_map(|line| line.strip_prefix(name)).map(Into::into).collect()
    }

    #[test]
    fn many_units_make_few_series_with_the_same_sum() {
        let rows = Vec::from_iter((1..=1000).map(|number| row(number, None)));
        let series = series(describe_units, &rows, "hugepaged_unit_huge_bytes");
        let values = series.iter().map(|line| line.rsplit(' ').next().unwrap().parse::<u64>());
        assert_eq!((series.len(), values.flatten().sum()), (MAX_UNITS + 1, 500_500));
        assert!(series.concat().contains("unit-951") && !series.concat().contains("unit-950"));
    }

    #[test]
    fn the_largest_containers_have_a_series_each_for_all_their_processes() {
        let names = |number| PodNames { pod: format!("shop/p{number}"), container: "c".into() };
        let names = Vec::from_iter((0..300).map(names));
        let mut rows = Vec::from_iter((0..).zip(&names).map(|(size, it)| row(size, Some(it))));
        rows.extend([row(1000, Some(&names[1])), row(5000, None)]);
        let series = series(describe_containers, &rows, "hugepaged_container_huge_bytes");
        assert_eq!(series.len(), MAX_CONTAINERS);
        assert!(series.contains(&r#"{container="c",namespace="shop",pod="p1"} 1001"#.into()));
        assert!(series.concat().contains("\"p51\"") && !series.concat().contains("\"p50\""));
    }
}
