//! The daemon on the patched kernel with several nodes, judged by each node's `PageTables` and by
//! `numa_maps`. `tests/vm/suites` has the command.

mod migration;
mod other_policies;
mod placement;
mod replicas;
mod vcpu_groups;

use std::fs;

use hugepaged_tests::harness::Subject;
use hugepaged_tests::harness::lab::{self, Setting, pin};
use hugepaged_tests::order::ARENA_START;

const BALANCING: &str = "/proc/sys/kernel/numa_balancing";

/// Confines the test, and so the daemon and whatever else it starts, to node 0. Then the tables on
/// any other node are the subject's. Returns the last node.
fn enter() -> (u64, Setting) {
    lab::require();
    pin(std::process::id().cast_signed(), 0);
    let online = fs::read_to_string("/sys/devices/system/node/online").unwrap();
    (online.trim().strip_prefix("0-").unwrap().parse().unwrap(), Setting::new(BALANCING, "0"))
}

/// In KiB.
fn tables_on(node: u64) -> u64 {
    lab::node_meminfo(node, "PageTables").0 / 1024
}

/// The arena's pages on a node.
fn pages_on(subject: &Subject, node: u64) -> u64 {
    let maps = fs::read_to_string(format!("/proc/{}/numa_maps", subject.pid())).unwrap();
    let arena = maps.lines().find(|line| line.starts_with(&format!("{ARENA_START:x} "))).unwrap();
    let count = arena.split(' ').find_map(|word| word.strip_prefix(&format!("N{node}=")));
    count.map_or(0, |count| count.parse().unwrap())
}
