//! The metrics that describe the present, gathered afresh for each reader.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use hugepaged_api::Text;
use hugepaged_config::Word;
use hugepaged_policy::{Locality, Mode, Pause, ProcessReport, State};
use hugepaged_types::Bytes;
use prometheus::{GaugeVec, IntCounterVec, Registry, TextEncoder};
use strum::VariantArray;

use super::counters::{Metrics, options, register};
use crate::context::Context;
use crate::health::{Health, HealthCondition};
use crate::telemetry::accounting::{account, add_up, local_tables};

/// The largest units and pods have series of their own. The rest share one, with an empty name.
const MAX_UNITS: usize = 50;

#[derive(Default)]
struct Gauges(Registry);

struct Gauge(GaugeVec);

impl Gauges {
    fn gauge(&self, name: &str, help: &str, labels: &[&str]) -> Gauge {
        Gauge(register(&self.0, GaugeVec::new(options(name, help), labels)))
    }

    fn single(&self, name: &str, help: &str, value: u64) {
        self.gauge(name, help, &[]).add(&[], value);
    }
}

impl Gauge {
    fn add(&self, labels: &[&str], value: u64) {
        self.0.with_label_values(labels).add(value as f64);
    }
}

/// A process, by its rule and by its unit or pod.
struct Row<'a> {
    rule: &'a str,
    unit: Option<String>,
    process: ProcessReport,
}

/// The counters and the gauges, in the Prometheus text format.
pub fn render(cx: &Context, metrics: &Metrics, health: &Health, table_pool_blocks: u64) -> String {
    let (gauges, report) = (Gauges::default(), cx.engine.report());
    let rows = cx.processes.iter().map(|(id, entry)| Row {
        rule: entry.rule_name(&cx.config).unwrap_or(""),
        unit: entry.info().workload(),
        process: account(&report, id, entry),
    });
    let rows: Vec<_> = rows.collect();
    describe_daemon(&gauges, cx, health, table_pool_blocks);
    describe_budgets(&gauges, cx);
    describe_rules(&gauges, &rows);
    describe_units(&gauges, &rows);
    describe_guests(&gauges, &rows);
    describe_replicas(&gauges, &rows);

    let options = options("actions_total", "Actions on one region, gigabyte or batch each.");
    let actions =
        register(&gauges.0, IntCounterVec::new(options, &["rule", "action", "reason", "outcome"]));
    for (rule, counts) in &metrics.actions {
        for (&[action, reason, outcome], &count) in counts {
            actions.with_label_values(&[rule, action, reason, outcome]).inc_by(count);
        }
    }
    let families = [metrics.registry.gather(), gauges.0.gather()].concat();
    TextEncoder::new().encode_to_string(&families).expect("gathered families are not empty")
}

fn describe_daemon(gauges: &Gauges, cx: &Context, health: &Health, table_pool_blocks: u64) {
    let report = cx.engine.report();
    let values =
        [env!("CARGO_PKG_VERSION"), cx.backend.name(), cx.backend.sampler(), report.policy()];
    let labels = ["version", "backend", "sampler", "policy"];
    gauges
        .gauge("info", "The release, its mechanisms and the policy at work.", &labels)
        .add(&values, 1);
    let processes = gauges.gauge("processes", "Known processes.", &["mode"]);
    for &(word, mode) in Mode::WORDS {
        processes.add(&[word], cx.processes.count(mode));
    }
    let conditions =
        gauges.gauge("trouble", "1 while status shows this problem or warning.", &["kind"]);
    for &kind in HealthCondition::VARIANTS {
        conditions.add(&[kind.name()], health.has(kind).into());
    }
    gauges.single("paused", "1 while paused.", (report.pause() != Pause::No).into());
    gauges.single("healthy", "1 while status --check passes.", health.problems().is_empty().into());
    gauges.single(
        "recovering",
        "Cgroups, and the host, in which bloat is being recovered.",
        report.recovering().count() as u64,
    );
    gauges.single(
        "gigantic_bytes",
        "Memory of managed processes on 1 GiB pages.",
        report.gigantic_bytes().0,
    );
    gauges.single("reserved_bytes", "Memory held for faults.", report.reserved().0);
    gauges.single(
        "vcpu_groups",
        "Groups of vCPUs that share a node of our host.",
        cx.engine.vcpu_groups().len() as u64,
    );
    gauges.single(
        "table_pool_bytes",
        "The pool that page tables come from.",
        Bytes::regions(table_pool_blocks).0,
    );
}

/// A budget or a rate that is unlimited has no series.
fn describe_budgets(gauges: &Gauges, cx: &Context) {
    let report = cx.engine.report();
    let settings = &cx.config.settings;
    let add = |gauge: &Gauge, labels: &[&str], limit: Option<Bytes>| {
        if let Some(limit) = limit
            && limit != Bytes::UNLIMITED
        {
            gauge.add(labels, limit.0);
        }
    };
    let budgets = gauges.gauge(
        "budget_bytes",
        "Limits on huge memory. With no rule, the limit on all.",
        &["rule", "key"],
    );
    let used = gauges.gauge(
        "budget_used_bytes",
        "Huge memory of managed processes. With no rule, of all.",
        &["rule"],
    );
    let matched = gauges.gauge("rule_processes", "Processes that a rule decides.", &["rule"]);
    add(&budgets, &["", "max_huge"], Some(settings.promotion.max_huge));
    used.add(&[""], 0);
    for rule in &cx.config.rules {
        add(&budgets, &[&rule.name, "max_huge"], rule.max_huge);
        add(&budgets, &[&rule.name, "min_huge"], rule.min_huge);
        used.add(&[&rule.name], 0);
        matched.add(&[&rule.name], 0);
    }
    for (id, entry) in cx.processes.iter() {
        let rule = entry.rule_name(&cx.config);
        if let Some(rule) = rule {
            matched.add(&[rule], 1);
        }
        if entry.mode() == Mode::Manage {
            rule.iter().chain(&[""]).for_each(|rule| used.add(&[rule], report.huge_bytes(id).0));
        }
    }
    let rates = gauges.gauge("rate_limit_bytes_per_second", "The configured rates.", &["key"]);
    add(&rates, &["promotion.rate"], Some(settings.promotion.bytes_per_second));
    add(&rates, &["promotion.prezero_rate"], Some(settings.promotion.zeroed_per_second));
    add(&rates, &["coalesce.rate"], Some(settings.coalesce.bytes_per_second));
    add(&rates, &["page_tables.rate"], Some(settings.page_tables.bytes_per_second));
}

fn describe_rules(gauges: &Gauges, rows: &[Row<'_>]) {
    let resident = gauges.gauge(
        "resident_bytes",
        "Resident memory, by the states of explain.",
        &["rule", "state"],
    );
    let stranded = gauges.gauge(
        "stranded_bytes",
        "Memory released from huge pages that are not split yet. It is held, and not part of RSS.",
        &["rule"],
    );
    let added = gauges.gauge(
        "added_rss_now_bytes",
        "Holes that promotions have filled and that are still resident.",
        &["rule"],
    );
    let faults = gauges.gauge(
        "fault_size_processes",
        "Processes whose faults have been given a page size.",
        &["rule", "size"],
    );
    let runs = gauges.gauge("runs", "Physically contiguous runs of anonymous memory.", &["rule"]);
    let in_runs = gauges.gauge(
        "run_bytes",
        "Memory in each process's longest 32, 128 or all runs.",
        &["rule", "longest"],
    );
    let places = gauges.gauge(
        "page_tables",
        "Page tables, by whether they lie with most of their children.",
        &["rule", "place"],
    );
    let mut totals = BTreeMap::<&str, BTreeMap<State, Bytes>>::new();
    for &Row { rule, ref process, .. } in rows {
        add_up(totals.entry(rule).or_default(), process);
        added.add(&[rule], process.added.0);
        stranded.add(&[rule], process.stranded.0);
        if let Some(size) = process.fault {
            faults.add(&[rule, size.name()], 1);
        }
        if let Some(Locality { tables, local, .. }) = process.locality {
            places.add(&[rule, "local"], local);
            places.add(&[rule, "remote"], tables - local);
        }
        if let Some(contiguity) = process.contiguity {
            runs.add(&[rule], contiguity.runs);
            in_runs.add(&[rule, "32"], contiguity.in_longest_32.0);
            in_runs.add(&[rule, "128"], contiguity.in_longest_128.0);
            in_runs.add(&[rule, "all"], contiguity.resident.0);
        }
    }
    for (rule, total) in totals {
        total.iter().for_each(|(state, bytes)| resident.add(&[rule, state.name()], bytes.0));
    }
}

fn describe_replicas(gauges: &Gauges, rows: &[Row<'_>]) {
    let processes = gauges.gauge(
        "replica_processes",
        "Processes that are to have replicas of their page tables, by whether they do or why not.",
        &["rule", "state"],
    );
    let sizes = gauges.gauge("replica_bytes", "Memory in replicas of page tables.", &["rule"]);
    for Row { rule, process, .. } in rows {
        if let Some(replicas) = &process.replicas {
            processes.add(&[rule, replicas.state.name()], 1);
            sizes.add(&[rule], replicas.size.0);
        }
    }
}

fn describe_guests(gauges: &Gauges, rows: &[Row<'_>]) {
    let machines = gauges.gauge("guests", "Processes that run a virtual machine.", &["rule"]);
    let blocks = gauges.gauge(
        "guest_table_block_bytes",
        "Where guests keep their page tables, by the size of its pages.",
        &["rule", "size"],
    );
    let places = gauges.gauge(
        "second_level_tables",
        "Second-level tables, by whether they lie with the vCPUs that walk them.",
        &["rule", "place"],
    );
    for (rule, guest) in rows.iter().filter_map(|row| Some((row.rule, row.process.guest.as_ref()?)))
    {
        machines.add(&[rule], 1);
        blocks.add(&[rule, "2MiB"], guest.huge_table_blocks.0);
        blocks.add(&[rule, "4KiB"], guest.table_blocks.saturating_sub(guest.huge_table_blocks).0);
        if let Some((local, all)) = guest.census.as_ref().map(local_tables) {
            places.add(&[rule, "local"], local);
            places.add(&[rule, "remote"], all - local);
        }
    }
}

fn describe_units(gauges: &Gauges, rows: &[Row<'_>]) {
    let mut units = BTreeMap::<&str, (BTreeMap<State, Bytes>, Bytes)>::new();
    for Row { unit, process, .. } in rows {
        let (states, hot) = units.entry(unit.as_deref().unwrap_or("")).or_default();
        add_up(states, process);
        *hot += process.estimate.hot;
    }
    let mut units: Vec<_> = (units.into_iter())
        .map(|(unit, (states, hot))| {
            let huge = states.get(&State::Huge).copied().unwrap_or_default();
            (unit, [states.values().copied().sum(), huge, hot])
        })
        .collect();
    units.sort_by_key(|(_, [resident, ..])| Reverse(*resident));
    let by_unit = [
        ("unit_resident_bytes", "Resident memory of the largest units and pods."),
        ("unit_huge_bytes", "Their memory on huge pages."),
        (
            "unit_hot_base_bytes",
            "Their memory that is hot and fit for promotion, and on base pages. An estimate.",
        ),
    ]
    .map(|(name, help)| gauges.gauge(name, help, &["unit"]));
    for (rank, (unit, sizes)) in units.into_iter().enumerate() {
        let unit = Text::from(if rank < MAX_UNITS { unit } else { "" }).to_string();
        by_unit.iter().zip(sizes).for_each(|(gauge, size)| gauge.add(&[&unit], size.0));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn many_units_make_few_series_with_the_same_sum() {
        let row = |number: u64| Row {
            rule: "",
            unit: Some(format!("unit-{number}")),
            process: ProcessReport {
                bytes_by_state: BTreeMap::from([(State::Huge, Bytes(number))]),
                ..Default::default()
            },
        };
        let gauges = Gauges::default();
        describe_units(&gauges, &(1..=1000).map(row).collect::<Vec<_>>());
        let text = TextEncoder::new().encode_to_string(&gauges.0.gather()).unwrap();
        let series = text.lines().filter(|line| line.starts_with("hugepaged_unit_huge_bytes"));
        let values: Vec<u64> =
            series.map(|line| line.rsplit(' ').next().unwrap().parse().unwrap()).collect();
        assert_eq!((values.len(), values.iter().sum()), (MAX_UNITS + 1, 500_500));
        assert!(text.contains("unit-951") && !text.contains("unit-950"));
    }
}
