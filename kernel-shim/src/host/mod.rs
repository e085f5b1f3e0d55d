//! Readers of host-wide state. Each takes the root folder, so that tests can aim it at fixtures.

mod cgroup;
mod isolation;
mod memory;
mod node_room;
mod physical;
mod ram_map;
mod thp;
mod topology;

pub use cgroup::{Membership, MemoryCgroup, MemoryHierarchy};
pub(crate) use isolation::IsolatedCpus;
pub use memory::{HostMemory, ReclaimCounts};
pub(crate) use node_room::full_nodes;
pub(crate) use physical::{PhysicalLayout, read_nodes, read_zones};
pub use ram_map::RamMap;
pub use thp::{ThpMode, require_supported};
pub(crate) use topology::{Topology, numbers_in, online_cpus};

/// The number after `key` in a file of `key value` lines.
pub(crate) fn field(text: &str, key: &str) -> Option<u64> {
    text.lines().find_map(|line| {
        let mut words = line.split_whitespace();
        (words.next()? == key).then(|| words.next()?.parse().ok())?
    })
}

/// `some avg10` of a PSI file.
fn stall_share(path: &std::path::Path) -> Option<hugepaged_types::Share> {
    let text = crate::error::read_text(path).ok()?;
    let percent: f64 = text.strip_prefix("some avg10=")?.split(' ').next()?.parse().ok()?;
    Some(hugepaged_types::Share::from_fraction(percent / 100.0))
}

#[cfg(test)]
pub(crate) fn fixture(files: &[(&str, &str)]) -> tempfile::TempDir {
    let root = tempfile::tempdir().unwrap();
    for (name, text) in files {
        let path = root.path().join(name);
        std::fs::create_dir_all(path.parent().unwrap()).unwrap();
        std::fs::write(path, text).unwrap();
    }
    root
}
