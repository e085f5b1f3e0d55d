//! The virtual machines among the processes of `ps` and `explain`.

use std::collections::BTreeMap;

use hugepaged_api::{Process, SecondLevel};

use super::format::{or_dash, size, table};

fn second_level(tables: &SecondLevel) -> String {
    let local = (100 * tables.local_tables).checked_div(tables.tables).unwrap_or(100);
    format!("{local}% local, {}", tables.placement)
}

fn counts(counts: &BTreeMap<String, u64>) -> String {
    let counted = counts.iter().filter(|(_, count)| **count > 0);
    let words: Vec<_> = counted.map(|(name, count)| format!("{count} {name}")).collect();
    or_dash((!words.is_empty()).then(|| words.join(", ")).as_ref())
}

/// `None` if there is no virtual machine.
pub(super) fn guest_table(processes: &[Process]) -> Option<String> {
    let row = |process: &Process| {
        let guest = process.guest.as_ref()?;
        let blocks = (guest.table_block_bytes > 0).then(|| {
            format!("{} of {}", size(guest.huge_table_block_bytes), size(guest.table_block_bytes))
        });
        Some([
            process.pid.to_string(),
            guest.vcpus.to_string(),
            size(guest.ram_bytes),
            or_dash(blocks.as_ref()),
            or_dash(guest.second_level.as_ref().map(second_level).as_ref()),
            counts(&guest.trades),
            counts(&guest.refusals),
        ])
    };
    let rows: Vec<_> = processes.iter().filter_map(row).collect();
    let titles = [
        ">VM",
        ">VCPUS",
        ">RAM",
        ">ITS TABLES ON HUGE PAGES?",
        "SECOND-LEVEL TABLES?",
        "TRADED BLOCKS?",
        "REFUSED MESSAGES?",
    ];
    (!rows.is_empty()).then(|| table(titles, rows))
}
