//! The virtual machines among the processes of `ps` and `explain`.

use std::collections::BTreeMap;

use hugepaged_api::{Guest, Process, SecondLevel};

use super::format::{Column, or_dash, size, table};

fn second_level(tables: &SecondLevel) -> String {
    let local = (100 * tables.local_tables).checked_div(tables.tables).unwrap_or(100);
    format!("{local}% local, {}", tables.placement)
}

fn counts(counts: &BTreeMap<String, u64>) -> String {
    let counted = counts.iter().filter(|(_, count)| **count > 0);
    let words: Vec<_> = counted.map(|(name, count)| format!("{count} {name}")).collect();
    or_dash((!words.is_empty()).then(|| words.join(", ")))
}

fn table_blocks(guest: &Guest) -> String {
    let [huge, all] = [guest.huge_table_block_bytes, guest.table_block_bytes];
    or_dash((all > 0).then(|| format!("{} of {}", size(huge), size(all))))
}

const COLUMNS: &[Column<'_, (i32, Guest)>] = &[
    (">VM", &|(pid, _)| pid.to_string()),
    (">VCPUS", &|(_, it)| it.vcpus.to_string()),
    (">RAM", &|(_, it)| size(it.ram_bytes)),
    (">ITS TABLES ON HUGE PAGES?", &|(_, it)| table_blocks(it)),
    ("SECOND-LEVEL TABLES?", &|(_, it)| or_dash(it.second_level.as_ref().map(second_level))),
    ("TRADED BLOCKS?", &|(_, it)| counts(&it.trades)),
    ("REFUSED MESSAGES?", &|(_, it)| counts(&it.refusals)),
];

/// `None` if there is no virtual machine.
pub(super) fn guest_table(processes: &[Process]) -> Option<String> {
    let rows: Vec<_> =
        processes.iter().filter_map(|it| Some((it.pid, it.guest.clone()?))).collect();
    (!rows.is_empty()).then(|| table(&rows, COLUMNS))
}
