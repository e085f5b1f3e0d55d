//! Frames that nobody owns up to.

use std::fs;

use hugepaged_tests::harness::lab::vmstat;
use hugepaged_types::Bytes;
use procfs::{Current, Meminfo};

/// Neither free, nor a process's, nor cache, nor the kernel's by any of its counters. A leaked frame
/// adds to this, whether or not it is on an LRU list.
pub fn unaccounted() -> Bytes {
    // This runs the shrinkers too, which free the huge zero page and what waits to be split.
    (0..3).for_each(|_| fs::write("/proc/sys/vm/drop_caches", "3").unwrap());
    fs::read("/proc/sys/vm/stat_refresh").unwrap();
    let zones = fs::read_to_string("/proc/zoneinfo").unwrap();
    let in_cpu_lists = zones
        .lines()
        .filter_map(|line| line.trim().strip_prefix("count:")?.trim().parse::<i64>().ok());
    let counters = [
        "nr_free_pages",
        "nr_anon_pages",
        "nr_file_pages",
        "nr_slab_reclaimable",
        "nr_slab_unreclaimable",
        "nr_page_table_pages",
    ];
    let pages: i64 = counters.into_iter().map(vmstat).chain(in_cpu_lists).sum();
    let memory = Meminfo::current().unwrap();
    let known = Bytes::pages(pages.cast_unsigned())
        + Bytes(
            [memory.kernel_stack, memory.per_cpu, Some(memory.vmalloc_used)]
                .into_iter()
                .flatten()
                .sum(),
        );
    Bytes(memory.mem_total).saturating_sub(known)
}
