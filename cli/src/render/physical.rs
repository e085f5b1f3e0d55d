//! `physical`, and what `compact` could not empty.

use hugepaged_api::{Compaction, Gigabyte, PhysicalMemory};
use hugepaged_types::Bytes;

use super::format::{Column, or_dash, size, table};

/// Whatever is there at all gets a cell, since one unmovable page decides.
pub fn bar(gigabyte: &Gigabyte, length: u64) -> String {
    let cells = |bytes: u64| (bytes * length).div_ceil(Bytes::GIGABYTE.0);
    let parts = [
        ('X', gigabyte.unmovable_bytes),
        ('#', gigabyte.movable_bytes),
        ('r', gigabyte.reserved_bytes),
        ('.', gigabyte.free_bytes),
    ];
    let symbols =
        parts.into_iter().flat_map(|(symbol, bytes)| (0..cells(bytes)).map(move |_| symbol));
    symbols.zip(0..length).map(|(symbol, _)| symbol).collect()
}

const COLUMNS: &[Column<'_, Gigabyte>] = &[
    (">GIB", &|it| it.number.to_string()),
    (">NODE", &|it| it.node.to_string()),
    ("MAP", &|it| bar(it, 16)),
    (">FREE", &|it| size(it.free_bytes)),
    (">MOVABLE", &|it| size(it.movable_bytes)),
    (">UNMOVABLE", &|it| size(it.unmovable_bytes)),
    ("BLOCKED BY", &|it| or_dash(it.blocker.as_ref())),
];

pub fn physical_memory(memory: &PhysicalMemory) -> String {
    let caveat = "An estimate: this kernel shows some free frames as unmovable.\n";
    table(&memory.gigabytes, COLUMNS)
        + "\nX unmovable  # movable  r reserve  . free\n"
        + if memory.estimated { caveat } else { "" }
}

pub fn blockers(compaction: &Compaction) -> String {
    const NAMED: usize = 8;
    let line = |(blocker, numbers): (&String, &Vec<u32>)| {
        let meaning = match blocker.as_str() {
            "unmovable" => "hold kernel memory, which cannot move",
            "incomplete" => "are partly not memory",
            "gigantic" => "are 1 GiB pages already",
            "reserved" => "are held for faults or for a promotion",
            "anchored" => "hold mappings that are being kept contiguous",
            "no-room" => "hold more than their node has free; --drop-cache may help",
            "pinned" => "hold pages that are pinned or stay busy",
            "reserve-taken" => "were taken back under memory pressure",
            _ => "were refused by the kernel",
        };
        let named: Vec<_> = numbers.iter().take(NAMED).map(u32::to_string).collect();
        let more = if numbers.len() > NAMED { ", ..." } else { "" };
        format!("{:>4} {blocker} ({}{more}): they {meaning}\n", numbers.len(), named.join(", "))
    };
    compaction.blocked.iter().map(line).collect()
}
