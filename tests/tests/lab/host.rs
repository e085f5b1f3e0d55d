//! Host-wide settings and limits.

use std::process::Command;

use hugepaged_tests::harness::lab::{self, Cgroup, Setting};
use hugepaged_tests::harness::{Daemon, Subject, eventually, program};
use hugepaged_tests::order::Order;
use hugepaged_types::{Bytes, Share};

#[test]
#[ignore = "needs the VM lab: ./dev test --kernel"]
fn case_6_never_stops_promotion_unless_overridden() {
    let mut subject = Subject::reserving(6);
    subject.fill(0..6, 512);
    subject.heat(0..2);
    let daemon = Daemon::managing(&subject, "");
    daemon.wait_for_huge(&subject, 2);
    let _never = Setting::thp("never");
    assert!(eventually(|| daemon.status()["host_thp"] == "never"));
    subject.heat(0..6);
    daemon.wait_for_state(subject.pid(), "host-thp-never", Bytes::regions(4u64));
    daemon.wait_for_scans([subject.pid()]);
    assert_eq!(subject.huge(), Bytes::regions(2u64));
    assert_eq!(daemon.log().matches("THP mode is never").count(), 1);
    assert!(!daemon.ctl("status --check").status.success());

    daemon.reload("promotion.override_never = true");
    daemon.wait_for_huge(&subject, 6);
    subject.verify();
}

#[test]
#[ignore = "needs the VM lab: ./dev test --kernel"]
fn case_8_nothing_is_promoted_under_an_ancestor_at_95_percent() {
    let parent = Cgroup::new("full");
    let child = Cgroup::new("full/child");
    let mut subject = Subject::start(child.wrap(&Subject::command())).with_hot_arena(48);
    parent.limit(Share::percent(105).of(parent.usage()));
    let daemon = Daemon::managing(&subject, "");
    daemon.wait_for_state(subject.pid(), "memory-pressure", Bytes::regions(48u64));
    assert_eq!(daemon.status()["recovering"], serde_json::json!(["cgroup /full"]));
    daemon.wait_for_scans([subject.pid()]);
    assert_eq!(subject.huge(), Bytes::ZERO);
    parent.limit(Bytes::mib(256));
    daemon.wait_for_huge(&subject, 48);
    subject.verify();
}

#[test]
#[ignore = "needs the VM lab: ./dev test --kernel"]
fn case_12_a_real_time_process_is_skipped() {
    lab::require();
    let mut subject = Subject::hot(4);
    subject.order(Order::RunInRealTime);
    Daemon::managing(&subject, "").wait_for_state(subject.pid(), "real-time", Bytes::regions(4u64));
    assert_eq!(subject.huge(), Bytes::ZERO);
}

#[test]
#[ignore = "needs the VM lab: ./dev test --kernel"]
fn the_demo_works_under_always() {
    let _always = Setting::thp("always");
    let demo = Command::new(program("hugepaged-bench"))
        .args(["demo", "--size", "64M", "--seconds", "7"])
        .output()
        .unwrap();
    assert!(demo.status.success(), "{demo:?}");
}
