//! The memory that a managed process really holds, by its frames.

use hugepaged_tests::harness::{
    Daemon, Launch, Subject, eventually, held, smaps_rollup, splitting_frees,
};
use hugepaged_tests::needs_real_kernel;
use hugepaged_tests::order::Order;
use hugepaged_types::{Bytes, Share};

/// A subject's stacks, heap and page tables, and what it has pinned.
const OVERHEAD: Bytes = Bytes::mib(1);
/// Enough to pass `min_resident`.
const NEARLY_FULL: u64 = 466;

fn promoted(regions: u64) -> (Subject, Daemon) {
    let mut subject = Subject::reserving(4 * regions);
    subject.fill(0..regions, 512);
    subject.heat(0..regions);
    let daemon = Daemon::managing(&subject, "");
    daemon.wait_for_huge(&subject, regions);
    subject.heat([]);
    (subject, daemon)
}

#[track_caller]
fn assert_falls_to(subject: &Subject, daemon: &Daemon, data: Bytes) {
    let now = || held(subject.pid(), &[]);
    assert!(
        eventually(|| now() <= data + OVERHEAD),
        "{} for {data}\n{}",
        now(),
        daemon.text("log")
    );
}

#[test]
fn case_25_lazily_freed_pages_stay_reclaimable_and_reused_ones_are_promoted() {
    needs_real_kernel!();
    let mut subject = Subject::reserving(8);
    subject.fill(0..8, 512);
    subject.order(Order::FreeLazily { regions: 0..4, keep: 32 });
    subject.order(Order::FreeLazily { regions: 4..8, keep: 448 });
    subject.heat(0..8);
    let lazy_free = smaps_rollup(subject.pid(), "LazyFree");
    let eager = "[promotion]\nmin_resident = '0%'\nmax_added_rss = 'unlimited'";
    let daemon = Daemon::managing(&subject, eager);
    daemon.wait_for_state(subject.pid(), "lazy-free", Bytes::regions(7u64));
    daemon.ctl(&format!("promote --pid {}", subject.pid()));
    daemon.wait_for_scans([subject.pid()]);
    assert!(lazy_free > Bytes::mib(8) && smaps_rollup(subject.pid(), "LazyFree") >= lazy_free);
    assert_eq!(subject.huge(), Bytes::ZERO);

    subject.fill(0..8, 512);
    daemon.wait_for_huge(&subject, 8);
    subject.verify();
}

#[test]
fn case_25_a_huge_page_that_is_lazily_freed_whole_is_split_before_a_write_dirties_it_all() {
    needs_real_kernel!();
    let (mut subject, daemon) = promoted(4);
    subject.order(Order::FreeLazily { regions: 0..4, keep: 0 });
    assert!(eventually(|| subject.huge() == Bytes::ZERO), "{}", daemon.text("ps"));
    subject.fill(0..4, 1);
    assert!(smaps_rollup(subject.pid(), "LazyFree") > Bytes::mib(7));
}

#[test]
fn case_26_what_is_purged_from_huge_pages_is_shown_and_then_freed() {
    needs_real_kernel!();
    let (mut subject, daemon) = promoted(16);
    daemon.reload("[[rule]]\nname = 'it'\ncomm = 'test-subject'\nmode = 'observe'");
    subject.order(Order::Purge { regions: 0..16, keep: 64 });
    let (pid, stranded) = (subject.pid(), Bytes::mib(28));
    assert!(
        eventually(|| daemon.row(pid)["stranded_bytes"] == stranded.0),
        "{}",
        daemon.text("ps")
    );
    assert!(held(pid, &[]) > Bytes::mib(32));
    assert_eq!(daemon.json(&format!("explain --pid {pid}"))["stranded_bytes"], stranded.0);
    assert!(daemon.text(&format!("explain --pid {pid}")).contains("Stranded: 28 MiB"));
    assert!(daemon.text("ps").contains("STRANDED"));
    assert_eq!(daemon.metric("stranded_bytes{rule=\"it\"}"), stranded.0);

    daemon.reload("");
    assert_falls_to(&subject, &daemon, Bytes::mib(4));
    assert!(eventually(|| daemon.row(pid)["stranded_bytes"] == 0));
    subject.verify();
}

#[test]
fn case_26_also_where_what_is_left_of_the_mapping_holds_no_region() {
    needs_real_kernel!();
    let (mut subject, daemon) = promoted(8);
    subject.order(Order::UnmapTails { regions: 0..8, keep: 64 });
    assert_falls_to(&subject, &daemon, Bytes::mib(2));
    subject.order(Order::VerifyData);
}

#[test]
fn case_26_also_after_mremap_to_another_offset() {
    needs_real_kernel!();
    let (mut subject, daemon) = promoted(8);
    daemon.text("pause");
    subject.order(Order::RemapUnaligned { regions: 0..8, to: 16 });
    subject.order(Order::Purge { regions: 16..25, keep: 128 });
    daemon.text("resume");
    assert_falls_to(&subject, &daemon, Bytes::mib(4));
}

#[test]
fn case_26_also_what_was_copied_after_a_fork_once_the_child_has_ended() {
    needs_real_kernel!();
    let (mut subject, daemon) = promoted(8);
    subject.order(Order::Fork);
    subject.order(Order::Purge { regions: 0..8, keep: 256 });
    subject.fill(0..8, 512);
    daemon.wait_for_state(subject.pid(), "shared", Bytes::regions(8u64));
    subject.order(Order::EndFork);
    assert_falls_to(&subject, &daemon, Bytes::mib(16));
    subject.verify();
}

#[test]
fn case_26_also_what_was_released_before_the_daemon_started_and_what_was_pinned_at_first() {
    needs_real_kernel!();
    let mut subject = Subject::bloated(8, 512);
    subject.order(Order::Pin(0));
    subject.order(Order::Purge { regions: 0..8, keep: 64 });
    let daemon = Daemon::managing(&subject, "");
    assert_falls_to(&subject, &daemon, Bytes::mib(4));
    assert!(eventually(|| daemon.row(subject.pid())["stranded_bytes"] == Bytes::pages(448u64).0));
    subject.order(Order::Unpin);
    assert!(eventually(|| daemon.row(subject.pid())["stranded_bytes"] == 0));
    assert_falls_to(&subject, &daemon, Bytes::mib(2));
}

#[test]
fn case_28_the_cap_holds_across_mremap_and_restarts() {
    needs_real_kernel!();
    const REGIONS: u64 = 32;
    let mut subject = Subject::reserving(3 * REGIONS);
    subject.fill(0..REGIONS, NEARLY_FULL);
    let cap = Share::percent(102).of(subject.anonymous()) + Bytes::kib(64);
    let assert_stops_at_the_cap = |subject: &mut Subject, daemon: &Daemon, first| {
        subject.heat(first..first + REGIONS);
        let region_is_held_back = |run: &serde_json::Value| {
            run["state"] == "max-added-rss"
                && run["start"].as_u64() >= Some(Subject::region(first).start().0)
        };
        assert!(eventually(|| {
            let output = daemon.ctl(&format!("explain --json --regions --pid {}", subject.pid()));
            let explanation: serde_json::Value =
                serde_json::from_slice(&output.stdout).unwrap_or_default();
            explanation["regions"]
                .as_array()
                .is_some_and(|runs| runs.iter().any(region_is_held_back))
        }));
        daemon.wait_for_scans([subject.pid()]);
        assert!(
            subject.huge() > Bytes::ZERO && subject.anonymous() <= cap,
            "{}",
            subject.anonymous()
        );
    };
    let daemon = Daemon::managing(&subject, "");
    for first in [0, REGIONS] {
        assert_stops_at_the_cap(&mut subject, &daemon, first);
        subject.order(Order::Remap { regions: first..first + REGIONS, to: first + REGIONS });
    }
    drop(daemon);
    let daemon = Daemon::managing(&subject, "");
    assert_stops_at_the_cap(&mut subject, &daemon, 2 * REGIONS);
    subject.verify();
}

#[test]
fn case_28_filled_holes_are_given_back_when_the_process_shrinks() {
    needs_real_kernel!();
    let mut subject = Subject::reserving(160);
    subject.fill(0..24, NEARLY_FULL);
    subject.fill(24..160, 512);
    subject.heat(0..24);
    let daemon = Daemon::managing(&subject, "");
    daemon.wait_for_huge(&subject, 24);
    subject.order(Order::Purge { regions: 24..160, keep: 0 });
    if splitting_frees() {
        let cap = Share::percent(102).of(Bytes::pages(24 * NEARLY_FULL));
        assert_falls_to(&subject, &daemon, cap + Bytes::mib(1));
        assert!(subject.huge() > Bytes::ZERO, "no more is split than the cap asks for");
    } else {
        daemon.wait_for_scans([subject.pid()]);
        assert_eq!(subject.huge(), Bytes::regions(24u64), "a split would free nothing");
    }
    subject.verify();
}

#[test]
fn case_29_watching_splits_no_huge_page_that_lacks_a_page() {
    needs_real_kernel!();
    let observe = "[[rule]]\nname = 'it'\ncomm = 'test-subject'\nmode = 'observe'";
    let runs = [(Some("--dry-run"), ""), (None, observe)].map(|(flag, config)| {
        let mut subject = Subject::bloated(8, 32);
        subject.order(Order::Purge { regions: 0..8, keep: 511 });
        subject.heat(0..8);
        let before = subject.anonymous();
        let launch = Launch::on([subject.pid()]).config(config);
        (before, flag.into_iter().fold(launch, Launch::flag).start(), subject)
    });
    for (before, daemon, subject) in &runs {
        assert!(eventually(|| daemon.row(subject.pid())["stranded_bytes"] == Bytes::pages(8u64).0));
        daemon.wait_for_scans([subject.pid()]);
        assert!(subject.anonymous() >= *before && held(subject.pid(), &[]) > Bytes::mib(16));
    }
}
