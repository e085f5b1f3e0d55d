//! The metrics that describe the present, gathered afresh for each reader.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use hugepaged_api::Text;
use hugepaged_config::Word;
use hugepaged_policy::{Locality, Mode, Pause, ProcessReport, Report, State};
use hugepaged_types::Bytes;
use prometheus::{GaugeVec, IntCounterVec, Registry, TextEncoder};

use super::{options, register};
use crate::event_loop::Daemon;
use crate::guest_channel::local_tables;
use crate::telemetry::accounting::{account, add_up};
use crate::telemetry::health::HealthCondition;

/// The largest units and pods have series of their own. The rest share one, with an empty name.
const MAX_UNITS: usize = 50;

#[derive(Default)]
struct Sheet(Registry);

struct Gauge(GaugeVec);

impl Sheet {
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

impl Daemon {
    pub fn render_metrics(&self) -> String {
        let (sheet, report) = (Sheet::default(), self.engine.report());
        let rows = self.processes.entries.iter().map(|(&id, entry)| Row {
            rule: entry.rule_name(&self.config).unwrap_or(""),
            unit: entry.description.info.workload(),
            process: account(&report, id, entry),
        });
        let rows: Vec<_> = rows.collect();
        self.describe_daemon(&sheet, &report);
        self.describe_budgets(&sheet, &report);
        describe_rules(&sheet, &rows);
        describe_units(&sheet, &rows);
        describe_guests(&sheet, &rows);
        describe_replicas(&sheet, &rows);

        let options = options("actions_total", "Actions on one region, gigabyte or batch each.");
        let actions = register(
            &sheet.0,
            IntCounterVec::new(options, &["rule", "action", "reason", "outcome"]),
        );
        for (rule, counts) in &self.metrics.actions {
            for (&[action, reason, outcome], &count) in counts {
                actions.with_label_values(&[rule, action, reason, outcome]).inc_by(count);
            }
        }
        let families = [self.metrics.registry.gather(), sheet.0.gather()].concat();
        TextEncoder::new().encode_to_string(&families).expect("gathered families are not empty")
    }

    fn describe_daemon(&self, sheet: &Sheet, report: &Report<'_>) {
        let facts = [
            env!("CARGO_PKG_VERSION"),
            self.backend.name(),
            self.backend.sampler(),
            report.policy(),
        ];
        let labels = ["version", "backend", "sampler", "policy"];
        sheet
            .gauge("info", "The release, its mechanisms and the policy at work.", &labels)
            .add(&facts, 1);
        let processes = sheet.gauge("processes", "Known processes.", &["mode"]);
        Mode::WORDS
            .iter()
            .for_each(|&(word, mode)| processes.add(&[word], self.processes.count(mode)));
        let conditions =
            sheet.gauge("trouble", "1 while status shows this problem or warning.", &["kind"]);
        HealthCondition::ALL
            .iter()
            .for_each(|&kind| conditions.add(&[kind.name()], self.health.has(kind).into()));
        sheet.single("paused", "1 while paused.", (report.pause() != Pause::No).into());
        sheet.single(
            "healthy",
            "1 while status --check passes.",
            self.health.problems().is_empty().into(),
        );
        sheet.single(
            "recovering",
            "Cgroups, and the host, in which bloat is being recovered.",
            report.recovering().count() as u64,
        );
        sheet.single(
            "gigantic_bytes",
            "Memory of managed processes on 1 GiB pages.",
            report.gigantic_bytes().0,
        );
        sheet.single("reserved_bytes", "Memory held for faults.", report.reserved().0);
        sheet.single(
            "vcpu_groups",
            "Groups of vCPUs that share a node of our host.",
            self.engine.vcpu_groups().len() as u64,
        );
        sheet.single(
            "table_pool_bytes",
            "The pool that page tables come from.",
            Bytes::regions(self.uplink.blocks()).0,
        );
    }

    /// What is unlimited has no series.
    fn describe_budgets(&self, sheet: &Sheet, report: &Report<'_>) {
        let settings = &self.config.settings;
        let add = |gauge: &Gauge, labels: &[&str], limit: Option<Bytes>| {
            limit
                .filter(|limit| *limit != Bytes::UNLIMITED)
                .iter()
                .for_each(|limit| gauge.add(labels, limit.0))
        };
        let budgets = sheet.gauge(
            "budget_bytes",
            "Limits on huge memory. With no rule, the limit on all.",
            &["rule", "key"],
        );
        let used = sheet.gauge(
            "budget_used_bytes",
            "Huge memory of managed processes. With no rule, of all.",
            &["rule"],
        );
        let matched = sheet.gauge("rule_processes", "Processes that a rule decides.", &["rule"]);
        add(&budgets, &["", "max_huge"], Some(settings.promotion.max_huge));
        used.add(&[""], 0);
        for rule in &self.config.rules {
            add(&budgets, &[&rule.name, "max_huge"], rule.max_huge);
            add(&budgets, &[&rule.name, "min_huge"], rule.min_huge);
            [&used, &matched].iter().for_each(|gauge| gauge.add(&[&rule.name], 0));
        }
        for (&id, entry) in &self.processes.entries {
            let rule = entry.rule_name(&self.config);
            rule.iter().for_each(|rule| matched.add(&[rule], 1));
            if entry.mode() == Mode::Manage {
                rule.iter()
                    .chain(&[""])
                    .for_each(|rule| used.add(&[rule], report.huge_bytes(id).0));
            }
        }
        let rates = sheet.gauge("rate_limit_bytes_per_second", "The configured rates.", &["key"]);
        add(&rates, &["promotion.rate"], Some(settings.promotion.bytes_per_second));
        add(&rates, &["promotion.prezero_rate"], Some(settings.promotion.zeroed_per_second));
        add(&rates, &["coalesce.rate"], Some(settings.coalesce.bytes_per_second));
        add(&rates, &["page_tables.rate"], Some(settings.page_tables.bytes_per_second));
    }
}

fn describe_rules(sheet: &Sheet, rows: &[Row<'_>]) {
    let resident = sheet.gauge(
        "resident_bytes",
        "Resident memory, by the states of explain.",
        &["rule", "state"],
    );
    let stranded = sheet.gauge(
        "stranded_bytes",
        "Memory released from huge pages that are not split yet. It is held, and not part of RSS.",
        &["rule"],
    );
    let added = sheet.gauge(
        "added_rss_now_bytes",
        "Holes that promotions have filled and that are still resident.",
        &["rule"],
    );
    let faults = sheet.gauge(
        "fault_size_processes",
        "Processes whose faults have been given a page size.",
        &["rule", "size"],
    );
    let runs = sheet.gauge("runs", "Physically contiguous runs of anonymous memory.", &["rule"]);
    let in_runs = sheet.gauge(
        "run_bytes",
        "Memory in each process's longest 32, 128 or all runs.",
        &["rule", "longest"],
    );
    let places = sheet.gauge(
        "page_tables",
        "Page tables, by whether they lie with most of their children.",
        &["rule", "place"],
    );
    let mut totals = BTreeMap::<&str, BTreeMap<State, Bytes>>::new();
    for &Row { rule, ref process, .. } in rows {
        add_up(totals.entry(rule).or_default(), process);
        added.add(&[rule], process.added.0);
        stranded.add(&[rule], process.stranded.0);
        process.fault.iter().for_each(|size| faults.add(&[rule, size.name()], 1));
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

fn describe_replicas(sheet: &Sheet, rows: &[Row<'_>]) {
    let processes = sheet.gauge(
        "replica_processes",
        "Processes that are to have replicas of their page tables, by whether they do or why not.",
        &["rule", "state"],
    );
    let sizes = sheet.gauge("replica_bytes", "Memory in replicas of page tables.", &["rule"]);
    for Row { rule, process, .. } in rows {
        if let Some(replicas) = &process.replicas {
            processes.add(&[rule, replicas.state.name()], 1);
            sizes.add(&[rule], replicas.size.0);
        }
    }
}

fn describe_guests(sheet: &Sheet, rows: &[Row<'_>]) {
    let machines = sheet.gauge("guests", "Processes that run a virtual machine.", &["rule"]);
    let blocks = sheet.gauge(
        "guest_table_block_bytes",
        "Where guests keep their page tables, by the size of its pages.",
        &["rule", "size"],
    );
    let places = sheet.gauge(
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

fn describe_units(sheet: &Sheet, rows: &[Row<'_>]) {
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
    let gauges = [
        ("unit_resident_bytes", "Resident memory of the largest units and pods."),
        ("unit_huge_bytes", "Their memory on huge pages."),
        (
            "unit_hot_base_bytes",
            "Their memory that is hot and fit for promotion, and on base pages. An estimate.",
        ),
    ]
    .map(|(name, help)| sheet.gauge(name, help, &["unit"]));
    for (rank, (unit, sizes)) in units.into_iter().enumerate() {
        let unit = Text::from(if rank < MAX_UNITS { unit } else { "" }).to_string();
        gauges.iter().zip(sizes).for_each(|(gauge, size)| gauge.add(&[&unit], size.0));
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
        let sheet = Sheet::default();
        describe_units(&sheet, &(1..=1000).map(row).collect::<Vec<_>>());
        let text = TextEncoder::new().encode_to_string(&sheet.0.gather()).unwrap();
        let series = text.lines().filter(|line| line.starts_with("hugepaged_unit_huge_bytes"));
        let values: Vec<u64> =
            series.map(|line| line.rsplit(' ').next().unwrap().parse().unwrap()).collect();
        assert_eq!((values.len(), values.iter().sum()), (MAX_UNITS + 1, 500_500));
        assert!(text.contains("unit-951") && !text.contains("unit-950"));
    }
}
