//! The main job.

use hugepaged_tests::harness::{Daemon, Launch, Subject, eventually, lab};
use hugepaged_tests::needs_real_kernel;
use hugepaged_tests::order::Order;
use hugepaged_types::{Bytes, Share};

#[test]
fn hot_memory_becomes_huge_with_no_config_and_no_growth() {
    needs_real_kernel!();
    let regions = if lab::kernel().is_some() { 64 } else { 1024 };
    let mut subject = Subject::hot(regions);
    subject.verify();
    let before = subject.rss();
    let daemon = Launch::on([subject.pid()]).start();
    daemon.wait_for_huge(&subject, regions);
    assert!(subject.rss() <= Share::percent(101).of(before));

    daemon.wait_for_state(subject.pid(), "huge", subject.huge());
    assert_eq!(daemon.row(subject.pid())["huge_bytes"], subject.huge().0);
    let explanation = daemon.json(&format!("explain --pid {}", subject.pid()));
    let explained: u64 = explanation["bytes_by_state"]
        .as_object()
        .unwrap()
        .values()
        .filter_map(|v| v.as_u64())
        .sum();
    assert!(explained.abs_diff(subject.rss().0) <= subject.rss().0 / 50, "{explanation}");
    assert!(
        daemon
            .text("metrics")
            .contains(&format!("hugepaged_promoted_bytes_total {}\n", subject.huge().0))
    );
    daemon.text("status --check");
    subject.verify();
}

fn one_in_eight_hot(regions: u64) -> (Subject, Vec<u64>) {
    let mut subject = Subject::reserving(regions);
    subject.fill(0..regions, 512);
    let hot: Vec<u64> = (5..regions).step_by(8).collect();
    subject.heat(hot.clone());
    (subject, hot)
}

#[test]
fn a_budget_the_size_of_the_hot_set_lands_on_it() {
    needs_real_kernel!();
    let regions = if lab::kernel().is_some() { 64 } else { 256 };
    let (mut subject, hot) = one_in_eight_hot(regions);
    let daemon =
        Daemon::managing(&subject, &format!("promotion.max_huge = '{}MiB'", hot.len() * 2));
    daemon.wait_for_huge(&subject, regions / 8);
    daemon.wait_for_state(subject.pid(), "cold", Bytes::regions(regions / 8 * 7));
    assert_eq!(subject.huge_among(0..regions), hot);
    subject.verify();
}

#[test]
fn sequential_goes_by_address() {
    needs_real_kernel!();
    let (mut subject, _) = one_in_eight_hot(32);
    let daemon =
        Daemon::managing(&subject, "[promotion]\npolicy = 'sequential'\nmax_huge = '8MiB'");
    daemon.wait_for_state(subject.pid(), "max-huge", Bytes::regions(28u64));
    daemon.wait_for_huge(&subject, 4);
    assert_eq!(subject.huge_among(0..32), [0, 1, 2, 3]);
    subject.verify();
}

#[test]
fn memory_that_turns_hot_later_is_found() {
    needs_real_kernel!();
    let mut subject = Subject::reserving(8);
    subject.fill(0..8, 512);
    let daemon = Daemon::managing(&subject, "");
    daemon.wait_for_state(subject.pid(), "cold", Bytes::regions(8u64));
    subject.heat(6..8);
    daemon.wait_for_huge(&subject, 2);
    assert_eq!(subject.huge_among(0..8), [6, 7]);
    subject.verify();
}

#[test]
fn a_dry_run_decides_and_changes_nothing() {
    needs_real_kernel!();
    let subject = Subject::hot(8);
    let daemon = Launch::on([subject.pid()]).flag("--dry-run").start();
    daemon.wait_for_state(subject.pid(), "would-promote", Bytes::regions(8u64));
    daemon.wait_for_scans([subject.pid()]);
    assert_eq!(subject.huge(), Bytes::ZERO);
}

#[test]
fn locked_memory_is_promoted_too() {
    needs_real_kernel!();
    let mut subject = Subject::hot(3);
    subject.order(Order::Lock(0..3));
    Daemon::managing(&subject, "").wait_for_huge(&subject, 3);
    subject.verify();
}

#[test]
fn case_15_a_process_starts_afresh_after_exec() {
    needs_real_kernel!();
    let mut subject = Subject::hot(8);
    let daemon = Daemon::managing(&subject, "promotion.max_huge = 0");
    daemon.wait_for_state(subject.pid(), "max-huge", Bytes::regions(8u64));
    subject.order(Order::Exec);
    subject.order(Order::Reserve { regions: 8 });
    subject.fill(0..8, 512);
    subject.heat([7]);
    daemon.reload("");
    daemon.wait_for_state(subject.pid(), "cold", Bytes::regions(7u64));
    daemon.wait_for_huge(&subject, 1);
    assert_eq!(subject.huge_among(0..8), [7]);
    subject.verify();
}

#[test]
fn case_20_a_small_hot_set_in_16_tib_is_found() {
    needs_real_kernel!();
    let regions = 16 << 19;
    let mut subject = Subject::reserving(regions);
    subject.fill(regions - 4..regions, 512);
    subject.heat(regions - 4..regions);
    Daemon::managing(&subject, "").wait_for_huge(&subject, 4);
    subject.verify();
}

#[test]
fn ps_and_the_metrics_give_the_runs_that_pagemap_shows() {
    needs_real_kernel!();
    let mut subject = Subject::reserving(32);
    (1..=512).step_by(73).for_each(|pages| subject.fill(0..32, pages));
    let daemon = Daemon::managing(&subject, "");
    // The kernel's own compaction may move a few pages, and the subject has some other memory.
    let agrees = |subject: &Subject| {
        let shown = daemon.row(subject.pid())["contiguity"].clone();
        let (runs, percent) = subject.contiguity(0..32, 32);
        shown["runs"]
            .as_u64()
            .is_some_and(|shown| shown.abs_diff(runs as u64) <= 8 + runs as u64 / 50)
            && (shown["percent_in_longest_32"].as_f64().unwrap() - percent as f64).abs() < 2.0
            && shown["runs"] == daemon.metric("runs{rule=\"\"}")
    };
    assert!(eventually(|| agrees(&subject)), "{}", daemon.text("ps"));
    assert!(subject.contiguity(0..32, 32).0 > 100);
    subject.heat(0..32);
    daemon.wait_for_huge(&subject, 32);
    assert!(eventually(|| agrees(&subject)), "{}", daemon.text("ps"));
}
