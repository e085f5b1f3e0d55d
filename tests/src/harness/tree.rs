//! The kernel's view of a process and its children together.

use std::fs;

use hugepaged_types::Bytes;
use procfs::process::Process;

/// Smaller mappings are libraries and the like.
const LARGE: Bytes = Bytes::mib(16);

#[derive(Clone, Copy, Debug, Default)]
pub struct TreeMemory {
    pub processes: usize,
    /// PSS, which counts a shared page once.
    pub proportional: Bytes,
    pub page_tables: Bytes,
    /// The most that one process has in large mappings of files and shared memory: under PMDs, and
    /// resident at all.
    pub pmd_mapped: Bytes,
    pub mapped: Bytes,
}

impl TreeMemory {
    /// This walks all their page tables.
    pub fn of(parent: i32) -> Self {
        let children =
            fs::read_to_string(format!("/proc/{parent}/task/{parent}/children")).unwrap();
        let pids = children.split_whitespace().map(|pid| pid.parse().unwrap()).chain([parent]);
        let mut memory = Self::default();
        for process in pids.flat_map(Process::new) {
            let (Ok(maps), Ok(status)) = (process.smaps(), process.status()) else { continue };
            let sum = |is_large_only: bool, key: &str| {
                let wanted = maps.iter().filter(|map| {
                    !is_large_only
                        || (map.inode != 0 && Bytes(map.address.1 - map.address.0) >= LARGE)
                });
                Bytes(wanted.filter_map(|map| map.extension.map.get(key)).sum())
            };
            memory.processes += 1;
            memory.proportional += sum(false, "Pss");
            memory.page_tables += Bytes::kib(status.vmpte.unwrap_or(0));
            let pmd_mapped = sum(true, "ShmemPmdMapped") + sum(true, "FilePmdMapped");
            memory.pmd_mapped = memory.pmd_mapped.max(pmd_mapped);
            memory.mapped = memory.mapped.max(sum(true, "Rss"));
        }
        memory
    }

    pub fn total(&self) -> Bytes {
        self.proportional + self.page_tables
    }
}
