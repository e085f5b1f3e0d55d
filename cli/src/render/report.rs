//! `report`.

use super::format::{size, table};
use crate::workloads::{Report, Workload};

fn name(workload: &Workload) -> String {
    match workload.pids.as_slice() {
        [pid] => format!("{} ({pid})", workload.name),
        pids => format!("{} ({} processes)", workload.name, pids.len()),
    }
}

pub fn report(report: &Report) -> String {
    let mut text = String::from(
        "These are estimates from samples. Confirm one by trying it on that service.\n\n",
    );
    if report.would_gain.is_empty() {
        text += "No service is known to gain from huge pages. A new process takes a minute to measure.\n";
    } else {
        let rows = report.would_gain.iter().map(|workload| {
            [
                name(workload),
                workload.mode.clone(),
                size(workload.resident_bytes),
                size(workload.hot_bytes),
                workload.gain_percent.map_or("unknown".into(), |gain| format!("{gain:.1}%")),
                workload.saved_cpus.map_or("unknown".into(), |cpus| format!("{cpus:.2}")),
            ]
        });
        text += &table(
            ["WOULD GAIN", "MODE", ">RSS", ">HOT ON 4K", ">CPU TIME SAVED", ">CPUS SAVED"],
            rows,
        );
    }
    text += "\n";
    if report.would_shrink.is_empty() {
        text += "No bloat was found in huge pages.\n";
    } else {
        let rows = report.would_shrink.iter().map(|workload| {
            let bloat = workload.bloat_bytes.unwrap_or(0);
            [
                name(workload),
                workload.mode.clone(),
                size(workload.resident_bytes),
                size(workload.huge_bytes),
                size(bloat),
                format!("{:.0}%", 100.0 * bloat as f64 / workload.resident_bytes.max(1) as f64),
            ]
        });
        text += &table(["WOULD SHRINK", "MODE", ">RSS", ">HUGE", ">ZEROES", ">OF RSS"], rows);
        text += "Zeroes are freed under memory pressure in manage mode, or now by `hugepagectl reclaim`.\n";
    }
    if let neither @ 1.. = report.others - report.unsampled {
        text += &format!(
            "\n{neither} more with nothing to gain or free; `hugepagectl explain` says why.\n"
        );
    }
    if report.unsampled > 0 {
        text += &format!(
            "\n{} were not sampled: ignored, out of reach, too small, or the daemon is paused.\n",
            report.unsampled
        );
    }
    text
}
