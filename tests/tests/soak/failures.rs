//! Kernel allocations that fail, for the daemon alone.

use std::fs;

use hugepaged_tests::harness::lab::Setting;

/// One in a hundred of the daemon's allocations in the kernel, of every kind.
pub fn inject() -> Vec<Setting> {
    // A failure while one of the host's files is closed leaves 9p with a stale handle, and every
    // process then gets `EINVAL`.
    let (start, end) = code_of("p9_client_rpc");
    let common = [
        ("reject-start", start.as_str()),
        ("reject-end", end.as_str()),
        ("task-filter", "Y"),
        ("verbose", "0"),
        ("times", "-1"),
        ("ignore-gfp-wait", "N"),
        ("probability", "1"),
    ];
    let for_pages = [("ignore-gfp-highmem", "N"), ("min-order", "0")];
    let mut settings: Vec<_> = (common.iter().map(|setting| ("failslab", setting)))
        .chain(common.iter().chain(&for_pages).map(|setting| ("fail_page_alloc", setting)))
        .map(|(kind, (name, value))| {
            Setting::new(&format!("/sys/kernel/debug/{kind}/{name}"), value)
        })
        .collect();
    // A vector drops its first element first. If the task filter went before the probability, every
    // process's allocations would fail in between.
    settings.reverse();
    settings
}

/// The addresses of a kernel function, and of the next.
fn code_of(function: &str) -> (String, String) {
    let symbols = fs::read_to_string("/proc/kallsyms").unwrap();
    let rest = symbols.lines().skip_while(|line| line.split(' ').nth(2) != Some(function));
    let mut addresses = rest.map(|line| format!("0x{}", &line[..16]));
    (addresses.next().unwrap(), addresses.next().unwrap())
}

pub fn aim_at(pid: i32, is_on: bool) {
    // Threads that start later inherit it. There is no such file without fault injection.
    for thread in fs::read_dir(format!("/proc/{pid}/task")).into_iter().flatten().flatten() {
        let _ = fs::write(thread.path().join("make-it-fail"), if is_on { "1" } else { "0" });
    }
}

/// The panics with which Rust's runtime and tokio answer a thread that cannot start.
pub fn refused_threads(log: &str) -> usize {
    let messages = ["alternative stack", "failed to spawn thread", "can't spawn worker thread"];
    messages.iter().map(|message| log.matches(message).count()).sum()
}
