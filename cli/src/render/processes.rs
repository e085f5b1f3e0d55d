//! `ps` and `explain`.

use std::cmp::Reverse;

use hugepaged_api::{Contiguity, Explanation, Overhead, PageTables, Process, RegionRun, Replicas};
use hugepaged_types::VirtAddr;

use super::advice::advice;
use super::format::{Column, or_dash, size, table};
use super::gains::{balance, forecast, percent};
use super::guests::guest_table;
use crate::workloads::{Grouping, Listing, Ranking, Workload};

fn overhead(overhead: &Overhead) -> String {
    match overhead.percent_without_huge {
        Some(percent) => format!("{percent:.1}% {}", overhead.source),
        None => format!("unknown; now {:.1}% {}", overhead.percent, overhead.source),
    }
}

fn runs(contiguity: &Contiguity) -> String {
    let Contiguity { runs, percent_in_longest_32: few, percent_in_longest_128: many, .. } =
        contiguity;
    format!("{runs}: {:.0}%, {:.0}%", few.floor(), many.floor())
}

fn tables(tables: &PageTables) -> String {
    let pooled = (tables.percent_pooled > 0.0)
        .then(|| format!(", {:.0}% pooled", tables.percent_pooled.floor()));
    format!("{:.0}% {}{}", tables.percent_local.floor(), tables.numa, pooled.unwrap_or_default())
}

fn replicas(replicas: &Replicas) -> String {
    match replicas.count {
        0 => replicas.state.clone(),
        count => format!("{count}: {}", size(replicas.bytes)),
    }
}

fn replica_line(process: &Process) -> Option<String> {
    let Replicas { state, meaning, .. } = process.replicas.as_ref()?;
    Some(format!("Replicas of the page tables of {}: {state}: {meaning}\n", process.pid))
}

const PROCESS_COLUMNS: &[Column<'_, Process>] = &[
    (">PID", &|it| it.pid.to_string()),
    ("NAME", &|it| it.comm.to_string()),
    ("POD?", &|it| or_dash(it.pod.as_ref())),
    ("CONTAINER?", &|it| or_dash(it.container.as_ref())),
    ("MODE", &|it| it.mode.clone()),
    ("RULE", &|it| or_dash(it.rule.as_ref())),
    (">RSS", &|it| size(it.resident_bytes)),
    (">HUGE", &|it| size(it.huge_bytes)),
    (">AS 1G?", &|it| or_dash((it.gigantic_bytes > 0).then(|| size(it.gigantic_bytes)))),
    (">SAVES", &|it| percent(it.forecast.estimated_time_saved)),
    (">COULD SAVE", &|it| forecast(&it.forecast)),
    (">ADDED", &|it| size(it.added_rss_bytes)),
    (">WAITING", &|it| size(it.waiting_bytes)),
    (">TABLES", &|it| size(it.page_table_bytes)),
    (">STRANDED?", &|it| or_dash((it.stranded_bytes > 0).then(|| size(it.stranded_bytes)))),
    (">RUNS: TOP 32, 128?", &|it| or_dash(it.contiguity.as_ref().map(runs))),
    (">LOCAL TABLES?", &|it| or_dash(it.page_tables.as_ref().map(tables))),
    ("REPLICAS?", &|it| or_dash(it.replicas.as_ref().map(replicas))),
    ("OVERHEAD ON 4K", &|it| or_dash(it.overhead.as_ref().map(overhead))),
    ("NOT HUGE", &|it| or_dash(it.main_reason.as_ref())),
];

const GROUP_COLUMNS: &[Column<'_, Workload>] = &[
    ("UNIT OR TREE", &|it| it.name.to_string()),
    (">PROCESSES", &|it| it.pids.len().to_string()),
    (">RSS", &|it| size(it.resident_bytes)),
    (">SHARED", &|it| size(it.shared_bytes)),
    (">HUGE", &|it| size(it.huge_bytes)),
    (">SAVES", &|it| percent(it.forecast.estimated_time_saved)),
    (">COULD SAVE", &|it| forecast(&it.forecast)),
    (">ADDED", &|it| size(it.added_rss_bytes)),
    (">TABLES", &|it| size(it.page_table_bytes)),
    (">TABLES SAVED", &|it| size(it.saved_page_table_bytes)),
    ("MODE", &|it| it.mode.clone()),
    ("NOT HUGE", &|it| or_dash(it.main_reason.as_ref())),
];

/// The totals of the units and trees that have several processes.
fn group_table(processes: &[Process]) -> Option<String> {
    let mut groups = Workload::group(processes, Grouping::Unit);
    groups.retain(|group| group.pids.len() > 1);
    Ranking::Resident.sort(&mut groups);
    (!groups.is_empty()).then(|| table(&groups, GROUP_COLUMNS))
}

const REGION_COLUMNS: &[Column<'_, RegionRun>] = &[
    (">PID", &|it| it.pid.to_string()),
    ("RANGE", &|it| format!("{}-{}", VirtAddr(it.start), VirtAddr(it.end))),
    (">RESIDENT", &|it| size(it.resident_bytes)),
    (">HOTNESS", &|it| it.coverage.map_or("unknown".into(), |pages| format!("{pages}/512"))),
    ("STATE", &|it| it.state.clone()),
];

pub fn processes(list: &Listing) -> String {
    let balance = balance(&list.processes) + ".\n";
    if let Some(groups) = &list.groups {
        return table(groups, GROUP_COLUMNS) + "\n" + &balance;
    }
    let all = &list.processes;
    let parts =
        [Some(table(all, PROCESS_COLUMNS)), group_table(all), guest_table(all), Some(balance)];
    parts.into_iter().flatten().collect::<Vec<_>>().join("\n")
}

pub fn explanation(explanation: &Explanation) -> String {
    let mut states: Vec<_> = explanation.bytes_by_state.iter().collect();
    states.sort_by_key(|(_, bytes)| Reverse(**bytes));
    let share = |bytes| 100.0 * bytes as f64 / explanation.resident_bytes.max(1) as f64;
    let columns: &[Column<'_, (&String, &u64)>] = &[
        (">SIZE", &|&(_, &bytes)| size(bytes)),
        (">SHARE", &|&(_, &bytes)| format!("{:.1}%", share(bytes))),
        ("STATE", &|&(state, _)| state.clone()),
        ("MEANING", &|&(state, _)| or_dash(explanation.meanings.get(state))),
    ];
    let mut parts = vec![table(&explanation.processes, PROCESS_COLUMNS), table(&states, columns)];
    if explanation.forecast.forecast_time_saved > Some(0.0) {
        parts.push(format!(
            "Forecast: promotion would save {} of its CPU time. `hugepagectl trial` measures that.\n",
            forecast(&explanation.forecast)
        ));
    }
    parts.extend(advice(&explanation.advice));
    if explanation.stranded_bytes > 0 {
        parts.push(format!(
            "Stranded: {} more is held, though RSS does not show it. It was released from huge pages that are not split yet.\n",
            size(explanation.stranded_bytes)
        ));
    }
    if explanation.saved_page_table_bytes > 0 {
        parts.push(format!(
            "Page tables: {}. Huge mappings of shared memory and files save about {} more.\n",
            size(explanation.page_table_bytes),
            size(explanation.saved_page_table_bytes)
        ));
    }
    parts.extend(guest_table(&explanation.processes));
    let replica_lines: String = explanation.processes.iter().filter_map(replica_line).collect();
    parts.extend(Some(replica_lines).filter(|lines| !lines.is_empty()));
    if !explanation.gigabytes_by_state.is_empty() {
        let states = explanation.gigabytes_by_state.iter();
        let states: Vec<_> = states.map(|(state, count)| format!("{count} {state}")).collect();
        parts.push(format!("Aligned gigabytes, for 1 GiB pages: {}\n", states.join(", ")));
    }
    parts.extend(explanation.regions.as_deref().map(|runs| table(runs, REGION_COLUMNS)));
    if explanation.regions_truncated {
        parts.push("There are more ranges than one reply holds.\n".into());
    }
    parts.join("\n")
}
