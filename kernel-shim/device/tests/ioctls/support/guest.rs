//! Guest-wide settings and counters.

use std::fs::{self, File};
use std::thread::sleep;
use std::time::{Duration, Instant};

pub const THP_MODES: [&str; 3] = ["always", "madvise", "never"];
pub const MGLRU: &str = "/sys/kernel/mm/lru_gen/enabled";
pub const NUMA_BALANCING: &str = "/proc/sys/kernel/numa_balancing";

/// Puts the old value back when dropped.
#[must_use]
pub struct Setting {
    path: String,
    old: String,
}

impl Setting {
    pub fn new(path: &str, value: &str) -> Self {
        let text = read(path);
        let old = text.split(['[', ']']).nth(1).unwrap_or(&text).to_owned();
        write(path, value);
        Self { path: path.into(), old }
    }

    pub fn thp(name: &str, value: &str) -> Self {
        Self::new(&format!("/sys/kernel/mm/transparent_hugepage/{name}"), value)
    }
}

impl Drop for Setting {
    fn drop(&mut self) {
        write(&self.path, &self.old);
    }
}

pub fn read(path: &str) -> String {
    fs::read_to_string(path).unwrap_or_else(|error| panic!("{path}: {error}"))
}

pub fn write(path: &str, value: &str) {
    fs::write(path, value).unwrap_or_else(|error| panic!("{path}: {error}"));
}

pub fn number(path: &str) -> usize {
    read(path).trim().parse().unwrap()
}

/// The sum of the numbers that follow `key` at the start of a line.
pub fn counter(path: &str, key: &str) -> usize {
    let value = |line: &str| {
        let mut words = line.split_whitespace();
        (words.next()?.trim_end_matches(':') == key).then(|| words.next()?.parse().ok())?
    };
    let sum = read(path).lines().filter_map(value).reduce(|sum: usize, value| sum + value);
    sum.unwrap_or_else(|| panic!("{path} has no {key}"))
}

pub fn vmstat(key: &str) -> usize {
    counter("/proc/vmstat", key)
}

pub fn meminfo_pages(key: &str) -> usize {
    // Each CPU holds back small changes for a second.
    write("/proc/sys/vm/stat_refresh", "1");
    counter("/proc/meminfo", key) / 4
}

pub fn nodes() -> Vec<i16> {
    let names = fs::read_dir("/sys/devices/system/node").unwrap().map(|e| e.unwrap().file_name());
    names.filter_map(|name| name.to_str()?.strip_prefix("node")?.parse().ok()).collect()
}

/// The guest's only disk, and so its surest source of page cache.
pub fn swap_disk() -> File {
    let swaps = read("/proc/swaps");
    let path = swaps.split_whitespace().find(|word| word.starts_with('/'));
    File::open(path.expect("the guest needs swap")).unwrap()
}

#[track_caller]
pub fn wait_until(what: &str, mut condition: impl FnMut() -> bool) {
    let give_up = Instant::now() + Duration::from_secs(60);
    while !condition() {
        assert!(Instant::now() < give_up, "gave up waiting until {what}");
        sleep(Duration::from_millis(2));
    }
}
