//! Coalescing on the patched kernel, judged by `pagemap`. These fill a small guest:
//! `tests/vm/suites` has the command.

mod compaction;
mod objects;

use hugepaged_tests::harness::lab::{self, free_regions, memory_hog, vmstat};
use hugepaged_tests::harness::{Daemon, Launch, Subject, eventually};
use hugepaged_tests::order::Order;
use hugepaged_types::Bytes;
use procfs::{Current, Meminfo};

/// With no huge page, only coalescing can make a run. An emulated scan costs so much that the
/// default CPU budget would override this interval, with up to 20 s.
const BASE_PAGES: &str = "coalesce.enabled = true\npromotion.policy = 'off'\n\
    sampling.steady_interval = '500ms'\nsampling.max_cpu = '30%'";

fn born_scattered(regions: u64) -> Subject {
    let mut subject = Subject::reserving(regions);
    subject.fill(0..regions, 512);
    let (runs, percent) = subject.contiguity(0..regions, 128);
    assert!(percent < 50, "it is born with {percent}% in 128 of {runs} runs");
    subject
}

fn pages(daemon: &Daemon, outcome: &str) -> u64 {
    daemon.metric(&format!("coalescing_pages_total{{outcome=\"{outcome}\"}}"))
}

#[track_caller]
fn wait_for_runs(daemon: &Daemon, subject: &Subject, regions: u64, longest: usize) {
    let is_reached = eventually(|| subject.contiguity(0..regions, longest).1 >= 95);
    let reached = subject.contiguity(0..regions, longest);
    assert!(is_reached, "{reached:?}\n{}{}", daemon.text("ps"), daemon.text("metrics"));
}

/// The layout of a process at rest is read once in 15 scans.
fn wait_for_a_layout_pass(daemon: &Daemon, subjects: &[Subject]) {
    daemon.wait_for_scans_until(subjects.iter().map(Subject::pid), |scans, _| scans > 16);
}

/// Until a pass moves no page of theirs.
fn wait_for_rest(daemon: &Daemon, subjects: &[Subject], regions: u64) {
    let frames = || subjects.iter().map(|subject| subject.frames(0..regions)).collect::<Vec<_>>();
    assert!(eventually(|| {
        let before = frames();
        wait_for_a_layout_pass(daemon, subjects);
        frames() == before
    }));
}

#[test]
#[ignore = "needs the VM lab: ./dev test --kernel"]
fn two_scattered_processes_reach_95_percent_in_32_runs_and_come_to_rest() {
    const REGIONS: u64 = 48;
    let _hog = memory_hog(3 * REGIONS);
    let mut subjects = [(); 2].map(|()| born_scattered(REGIONS));
    let daemon = Launch::on(subjects.iter().map(Subject::pid)).config(BASE_PAGES).start();
    subjects.iter().for_each(|subject| wait_for_runs(&daemon, subject, REGIONS, 32));
    wait_for_rest(&daemon, &subjects, REGIONS);

    let copied = || daemon.metric("moved_bytes_total{cause=\"coalescing\"}");
    let at_rest = copied();
    // An exchange between two of a mapping's own pages moves both.
    let moves =
        pages(&daemon, "moved") + pages(&daemon, "exchanged") + 2 * pages(&daemon, "exchanged-own");
    let per_page = moves as f64 / (2 * REGIONS * 512) as f64;
    assert!((0.95..=1.2).contains(&per_page), "{per_page} moves a page");
    for subject in &mut subjects {
        let (runs, percent) = subject.contiguity(0..REGIONS, 32);
        println!("{runs} runs, {percent}% in the longest 32, {per_page:.3} moves a page");
        let shown = daemon.row(subject.pid())["contiguity"].clone();
        assert!(shown["percent_in_longest_32"].as_f64().unwrap() >= 95.0, "{shown}");
        subject.verify();
    }
    wait_for_a_layout_pass(&daemon, &subjects);
    assert_eq!(copied(), at_rest);
}

#[test]
#[ignore = "needs the VM lab: ./dev test --kernel"]
fn at_95_percent_memory_use_95_percent_lies_in_128_runs() {
    // In so small a guest, the kernel would keep more than 5% free.
    let _watermarks = lab::Setting::new("/proc/sys/vm/min_free_kbytes", "4096");
    let total = Bytes(Meminfo::current().unwrap().mem_total).whole_regions();
    let regions = total / 3;
    let mut hog = memory_hog(regions);
    let mut subject = born_scattered(regions);
    // Filling memory also evicts cache, so one go may not do.
    while let surplus @ 1.. = free_regions().saturating_sub(total / 20 - 1) {
        hog.order(Order::Scatter { regions: surplus, percent_freed: 0 });
    }
    let free = free_regions();
    assert!(free <= total / 20, "{free} of {total} regions are free");

    let daemon = Daemon::managing(&subject, BASE_PAGES);
    wait_for_runs(&daemon, &subject, regions, 128);
    wait_for_rest(&daemon, std::slice::from_ref(&subject), regions);
    let (runs, percent) = subject.contiguity(0..regions, 128);
    println!("{runs} runs, {percent}% in the longest 128, with {free} of {total} regions free");
    assert!(pages(&daemon, "exchanged") > pages(&daemon, "moved"));
    assert_eq!(vmstat("oom_kill"), 0);
    subject.verify();
    assert_eq!(hog.try_order(&Order::Heat(Vec::new())), Some(0));
}

#[test]
#[ignore = "needs the VM lab: ./dev test --kernel"]
fn coalesced_memory_that_turns_hot_becomes_huge_where_it_lies() {
    const REGIONS: u64 = 16;
    let mut subject = Subject::reserving(REGIONS);
    (1..=512).step_by(73).for_each(|pages| subject.fill(0..REGIONS, pages));
    let daemon = Daemon::managing(&subject, "coalesce.enabled = true");
    assert!(eventually(|| subject.contiguity(0..REGIONS, 1) == (1, 100)));
    assert_eq!(subject.huge(), Bytes::ZERO);
    let (frames, allocated) = (subject.frames(0..REGIONS), vmstat("thp_collapse_alloc"));
    subject.heat(0..REGIONS);
    daemon.wait_for_huge(&subject, REGIONS);
    assert!(subject.frames(0..REGIONS) == frames);
    assert_eq!(vmstat("thp_collapse_alloc"), allocated);
    subject.verify();
}
