//! `ps` and `explain`.

use std::cmp::Reverse;

use hugepaged_api::{
    Contiguity, Explanation, Overhead, PageTables, Process, ProcessList, RegionRun, Replicas,
};
use hugepaged_types::VirtAddr;

use super::format::{or_dash, size, table};
use super::guests::guest_table;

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

fn process_table(processes: &[Process]) -> String {
    let rows = processes.iter().map(|process| {
        [
            process.pid.to_string(),
            process.comm.to_string(),
            process.mode.clone(),
            or_dash(process.rule.as_ref()),
            size(process.resident_bytes),
            size(process.huge_bytes),
            or_dash((process.gigantic_bytes > 0).then(|| size(process.gigantic_bytes)).as_ref()),
            size(process.waiting_bytes),
            or_dash((process.stranded_bytes > 0).then(|| size(process.stranded_bytes)).as_ref()),
            or_dash(process.contiguity.as_ref().map(runs).as_ref()),
            or_dash(process.page_tables.as_ref().map(tables).as_ref()),
            or_dash(process.replicas.as_ref().map(replicas).as_ref()),
            or_dash(process.overhead.as_ref().map(overhead).as_ref()),
            or_dash(process.main_reason.as_ref()),
        ]
    });
    table(
        [
            ">PID",
            "NAME",
            "MODE",
            "RULE",
            ">RSS",
            ">HUGE",
            ">AS 1G?",
            ">WAITING",
            ">STRANDED?",
            ">RUNS: TOP 32, 128?",
            ">LOCAL TABLES?",
            "REPLICAS?",
            "OVERHEAD ON 4K",
            "NOT HUGE",
        ],
        rows,
    )
}

pub fn processes(list: &ProcessList) -> String {
    let parts = [Some(process_table(&list.processes)), guest_table(&list.processes)];
    parts.into_iter().flatten().collect::<Vec<_>>().join("\n")
}

pub fn explanation(explanation: &Explanation) -> String {
    let mut states: Vec<_> = explanation.bytes_by_state.iter().collect();
    states.sort_by_key(|(_, bytes)| Reverse(**bytes));
    let rows = states.into_iter().map(|(state, &bytes)| {
        let share = 100.0 * bytes as f64 / explanation.resident_bytes.max(1) as f64;
        [
            size(bytes),
            format!("{share:.1}%"),
            state.clone(),
            or_dash(explanation.meanings.get(state)),
        ]
    });
    let mut parts = vec![
        process_table(&explanation.processes),
        table([">SIZE", ">SHARE", "STATE", "MEANING"], rows),
    ];
    if explanation.stranded_bytes > 0 {
        parts.push(format!(
            "Stranded: {} more is held, though RSS does not show it. It was released from huge pages that are not split yet.\n",
            size(explanation.stranded_bytes)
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
    parts.extend(explanation.regions.as_deref().map(region_table));
    if explanation.regions_truncated {
        parts.push("There are more ranges than one reply holds.\n".into());
    }
    parts.join("\n")
}

fn region_table(runs: &[RegionRun]) -> String {
    let rows = runs.iter().map(|run| {
        [
            run.pid.to_string(),
            format!("{}-{}", VirtAddr(run.start), VirtAddr(run.end)),
            size(run.resident_bytes),
            run.coverage.map_or("unknown".into(), |pages| format!("{pages}/512")),
            run.state.clone(),
        ]
    });
    table([">PID", "RANGE", ">RESIDENT", ">HOTNESS", "STATE"], rows)
}
