//! What a scoped run says as its processes end.

use hugepaged_policy::State;
use hugepaged_tests::harness::{Daemon, Launch, Subject, eventually, lab};
use hugepaged_tests::needs_real_kernel;
use hugepaged_tests::order::Order;
use hugepaged_types::{Bytes, Named};
use serde_json::Value;
use strum::VariantArray;

/// The MiB of a state's line.
fn mib_in(log: &str, state: &str) -> f64 {
    let line = log.lines().find_map(|line| line.split_once(&format!(" MiB {state}: ")));
    line.map_or(0.0, |(start, _)| start.rsplit(' ').next().unwrap().parse().unwrap())
}

#[test]
fn an_ordinary_exit_logs_no_warning() {
    needs_real_kernel!();
    // Freeing this much keeps the process exiting for several scans. Emulation is slower at it.
    let regions = if lab::kernel().is_some() { 32 } else { 512 };
    for _ in 0..4 {
        let mut subject = Subject::reserving(regions);
        subject.fill(0..regions, 400);
        let mut daemon = Daemon::managing(&subject, "");
        daemon.wait_for_state(subject.pid(), "sparse", Bytes::mib(regions));
        let before = daemon.log().len();
        drop(subject);
        assert!(daemon.exit_status().success());
        assert!(!daemon.log()[before..].contains("warning"), "{}", daemon.log());
    }
}

#[test]
fn the_summary_has_the_promotions_of_the_last_moment() {
    needs_real_kernel!();
    let subject = Subject::hot(16);
    let mut daemon = Daemon::managing(&subject, "[promotion]\npolicy = 'off'");
    daemon.wait_for_state(subject.pid(), "policy-off", Bytes::mib(32));
    daemon.json(&format!("promote --pid {}", subject.pid()));
    drop(subject);
    assert!(daemon.exit_status().success());
    assert_eq!(mib_in(&daemon.log(), "huge"), 32.0, "{}", daemon.log());
}

#[test]
fn the_summary_counts_pages_shared_since_a_fork_once() {
    needs_real_kernel!();
    let mut subject = Subject::reserving(32);
    subject.fill(0..32, 512);
    subject.advise(0..16, libc::MADV_COLLAPSE);
    subject.advise(16..32, libc::MADV_NOHUGEPAGE);
    let children = [(); 3].map(|()| i32::try_from(subject.order(Order::Fork)).unwrap());
    let mut daemon = Daemon::managing(&subject, "");
    for pid in children.into_iter().chain([subject.pid()]) {
        daemon.wait_for_state(pid, "huge", Bytes::mib(32));
    }
    daemon.wait_for_scans(children.into_iter().chain([subject.pid()]));
    drop(subject);
    assert!(daemon.exit_status().success());
    let log = daemon.log();
    assert_eq!([mib_in(&log, "huge"), mib_in(&log, "madv-nohugepage")], [32.0, 32.0], "{log}");
}

#[test]
fn the_summary_counts_shared_memory_and_file_pages_once() {
    needs_real_kernel!();
    for folder in ["/dev/shm", "/var/tmp"] {
        let folder = tempfile::tempdir_in(folder).unwrap();
        std::fs::write(folder.path().join("file"), vec![1; 64 << 20]).unwrap();
        let subjects = [(); 3].map(|()| {
            let mut subject = Subject::reserving(1);
            subject.order(Order::MapShared { path: folder.path().join("file"), regions: 32 });
            subject
        });
        let mut daemon = Launch::on(subjects.iter().map(Subject::pid)).start();
        // Linux 6.1 adds to a process's RSS only every 64 faults, of up to 16 pages each.
        for subject in &subjects {
            let explain = || daemon.ctl(&format!("explain --json --pid {}", subject.pid())).stdout;
            let resident =
                || serde_json::from_slice::<Value>(&explain()).ok()?["resident_bytes"].as_u64();
            assert!(eventually(|| resident() >= Some(Bytes::mib(60).0)));
        }
        daemon.wait_for_scans(subjects.iter().map(Subject::pid));
        drop(subjects);
        assert!(daemon.exit_status().success());
        let log = daemon.log();
        // The program's own text is file pages too.
        let shared: f64 = State::VARIANTS.iter().map(|state| mib_in(&log, state.name())).sum();
        assert!((60.0..80.0).contains(&shared), "{log}");
    }
}
