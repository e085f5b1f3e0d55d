//! The CPUs that the operator has set aside from the kernel's noise.

use std::collections::BTreeSet;
use std::path::Path;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use hugepaged_types::Cpu;

use crate::parse::{numbers_in, read_text};
use crate::sync::lock;

/// The CPUs of `isolcpus=`, of `nohz_full=`, and of cpuset partitions, which change at run time.
const LISTS: [&str; 3] = [
    "sys/devices/system/cpu/isolated",
    "sys/devices/system/cpu/nohz_full",
    "sys/fs/cgroup/cpuset.cpus.isolated",
];
const MAX_AGE: Duration = Duration::from_secs(1);

#[derive(Debug, Default)]
pub(crate) struct IsolatedCpus(Mutex<Option<(Instant, BTreeSet<Cpu>)>>);

/// A kernel without one of the features lacks its file, or says `(null)` in it.
fn read(root: &Path) -> BTreeSet<Cpu> {
    let lists = LISTS.map(|list| read_text(root.join(list)).unwrap_or_default());
    lists.iter().flat_map(|list| numbers_in(list)).map(Cpu).collect()
}

impl IsolatedCpus {
    pub fn get(&self) -> BTreeSet<Cpu> {
        let mut latest = lock(&self.0);
        latest.take_if(|(read_at, _)| read_at.elapsed() > MAX_AGE);
        latest.get_or_insert_with(|| (Instant::now(), read(Path::new("/")))).1.clone()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::parse::fixture;

    #[test]
    fn the_three_lists_are_joined() {
        let root = fixture(&[(LISTS[0], "2-3\n"), (LISTS[1], "3,5\n"), (LISTS[2], "7\n")]);
        assert_eq!(read(root.path()), [2, 3, 5, 7].map(Cpu).into());
        let root = fixture(&[(LISTS[0], "\n"), (LISTS[1], "          (null)\n")]);
        assert_eq!(read(root.path()), BTreeSet::new());
    }
}
