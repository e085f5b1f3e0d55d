//! Runs the real programs against real processes, and asks the kernel what happened.

mod advice;
mod daemon;
mod held;
mod interceptor;
mod kernel;
pub mod lab;
mod memcached;
mod page_cache;
pub mod papers;
mod postgres;
mod redis;
mod segment;
mod subject;
mod tree;
pub mod twin;

use std::io::Write;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};
use std::{env, fs, thread};

pub use daemon::{COUNT_FORKS, Daemon, Launch, public_copy};
pub use held::held;
pub use interceptor::{Collapses, Interceptor, without_madv_collapse};
pub use kernel::{kernel_version, knows_collapse, splitting_frees};
pub use memcached::Memcached;
pub use page_cache::PageCache;
pub use postgres::Postgres;
pub use redis::Redis;
pub use segment::Segment;
pub use subject::{Subject, smaps_rollup};
pub use tree::TreeMemory;

/// A program of this workspace, from the folder that the test was built into.
pub fn program(name: &str) -> PathBuf {
    let path = env::current_exe().unwrap().ancestors().nth(2).unwrap().join(name);
    assert!(
        path.exists(),
        "{} is missing: run `cargo test` for the whole workspace",
        path.display()
    );
    path
}

/// Only a guard against hanging: no test measures speed.
pub fn patience() -> Duration {
    Duration::from_secs(if lab::kernel().is_some() { 150 } else { 60 })
}

/// Returns whether the condition came true in time.
pub fn eventually(mut condition: impl FnMut() -> bool) -> bool {
    let deadline = Instant::now() + patience();
    while !condition() {
        if Instant::now() > deadline {
            return false;
        }
        thread::sleep(Duration::from_millis(if lab::kernel().is_some() { 400 } else { 100 }));
    }
    true
}

/// A collapse fails with `EAGAIN` while the host's compaction holds one of the pages. A real pin
/// outlasts these attempts.
pub fn outwait_compaction<T>(mut collapse: impl FnMut() -> T, is_held: impl Fn(&T) -> bool) -> T {
    for _ in 0..20 {
        match collapse() {
            outcome if is_held(&outcome) => thread::sleep(Duration::from_millis(50)),
            outcome => return outcome,
        }
    }
    collapse()
}

/// For the kernel's own background work, which gives no sign that it is done.
pub fn let_the_kernel_settle() {
    thread::sleep(Duration::from_secs(3));
}

/// What this machine lacks for the end-to-end tests, or for one that runs these programs.
pub fn missing(programs: &[&str]) -> Option<String> {
    let thp = fs::read_to_string("/sys/kernel/mm/transparent_hugepage/enabled").unwrap_or_default();
    let path = env::var("PATH").unwrap_or_default();
    let is_installed =
        |name: &&str| path.split(':').any(|folder| Path::new(folder).join(name).exists());
    if !nix::unistd::Uid::effective().is_root() {
        Some("root; run ./dev test".into())
    } else if !knows_collapse() {
        Some("MADV_COLLAPSE, of Linux 6.1".into())
    } else if thp.is_empty() || thp.contains("[never]") {
        Some("transparent huge pages in mode madvise or always".into())
    } else {
        programs
            .iter()
            .find(|name| !is_installed(name))
            .map(|name| format!("the program {name}; run ./dev test"))
    }
}

/// Says so past the test runner's capture. In CI, where nothing is missing, it fails instead.
pub fn skip(needs: &str) {
    let test = thread::current().name().unwrap_or("a test").to_owned();
    assert!(env::var_os("HUGEPAGED_NO_SKIP").is_none(), "{test} needs {needs}");
    let _ = writeln!(std::io::stderr(), "SKIPPED: {test} needs {needs}");
}

/// Skips the test unless it can manage real processes, and these programs are installed.
#[macro_export]
macro_rules! needs_real_kernel {
    ($($program:literal),*) => {
        if let Some(needs) = $crate::harness::missing(&[$($program),*]) {
            return $crate::harness::skip(&needs);
        }
    };
}
