//! Memory that must be left as it is. Beside it lies memory that is promoted, to show that the
//! daemon has had its chance.

use std::time::Instant;

use hugepaged_tests::harness::{
    Collapses, Daemon, Interceptor, Launch, Subject, eventually, lab, smaps_rollup,
};
use hugepaged_tests::needs_real_kernel;
use hugepaged_tests::order::Order;
use hugepaged_types::{Bytes, Share};
use nix::errno::Errno;

#[test]
fn case_1_hot_pages_in_released_regions_are_not_promoted() {
    needs_real_kernel!();
    let mut subject = Subject::hot(34);
    subject.order(Order::Purge { regions: 2..34, keep: 64 });
    subject.order(Order::ReadHoles(18..34));
    let before = subject.rss();
    let daemon = Daemon::managing(&subject, "");
    daemon.wait_for_huge(&subject, 2);
    daemon.wait_for_state(subject.pid(), "sparse", Bytes::pages(32u64 * 64));
    daemon.wait_for_scans([subject.pid()]);
    assert_eq!(subject.huge_among(0..34), [0, 1]);
    assert!(subject.rss() <= Share::percent(101).of(before));
    subject.verify();
}

#[test]
fn min_resident_and_max_added_rss_can_be_relaxed() {
    needs_real_kernel!();
    let mut subject = Subject::hot(8);
    subject.order(Order::Purge { regions: 0..8, keep: 256 });
    let daemon =
        Daemon::managing(&subject, "[promotion]\nmin_resident = '0%'\nmax_added_rss = '3MiB'");
    daemon.wait_for_state(subject.pid(), "max-added-rss", Bytes::mib(5));
    daemon.wait_for_huge(&subject, 3);
    assert_eq!(subject.huge(), Bytes::regions(3u64));
    subject.verify();
}

#[test]
fn case_2_a_region_purged_after_each_promotion_cools_down_for_longer() {
    needs_real_kernel!();
    let mut subject = Subject::hot(1);
    let daemon = Daemon::managing(&subject, "");
    daemon.wait_for_huge(&subject, 1);
    for at_least in [3.9, 15.9] {
        daemon.wait_for_state(subject.pid(), "huge", Bytes::REGION);
        let purged = Instant::now();
        subject.order(Order::Purge { regions: 0..1, keep: 100 });
        subject.fill(0..1, 512);
        // A busy machine could miss the first, short one.
        if at_least > 10.0 {
            daemon.wait_for_state(subject.pid(), "cooling-down", Bytes::REGION);
        }
        daemon.wait_for_huge(&subject, 1);
        assert!(purged.elapsed().as_secs_f64() >= at_least);
    }
    subject.verify();
}

#[test]
fn case_3_pages_shared_with_a_snapshot_are_skipped_until_it_ends() {
    needs_real_kernel!();
    let mut subject = Subject::reserving(18);
    subject.fill(0..16, 512);
    let child = i32::try_from(subject.order(Order::Fork)).unwrap();
    subject.fill(16..18, 512);
    subject.heat(0..18);
    let parent = subject.pid();
    let combined_pss = || smaps_rollup(parent, "Pss_Anon") + smaps_rollup(child, "Pss_Anon");
    let before = combined_pss();
    let daemon = Daemon::managing(&subject, "");
    daemon.wait_for_huge(&subject, 2);
    daemon.wait_for_state(parent, "shared", Bytes::regions(16u64));
    daemon.wait_for_state(child, "shared", Bytes::regions(16u64));
    assert_eq!(subject.huge_among(0..18), [16, 17]);
    assert!(combined_pss() <= before + Bytes::kib(64));

    subject.order(Order::EndFork);
    // Older kernels collapse no region that is write-protected throughout.
    subject.order(Order::Rewrite(0..16));
    daemon.wait_for_huge(&subject, 18);
    subject.verify();
}

#[test]
fn case_5_opt_outs_are_named_and_never_tried() {
    needs_real_kernel!();
    let mut disabled = Subject::start(Subject::command());
    disabled.order(Order::DisableThp(true));
    disabled.order(Order::Exec);
    let disabled = disabled.with_hot_arena(4);
    let mut advised = Subject::hot(5);
    advised.advise(1..5, libc::MADV_NOHUGEPAGE);
    let (collapses, daemon) = Interceptor::start(Launch::on([disabled.pid(), advised.pid()]));
    daemon.wait_for_huge(&advised, 1);
    daemon.wait_for_state(disabled.pid(), "thp-disabled", Bytes::regions(4u64));
    daemon.wait_for_state(advised.pid(), "madv-nohugepage", Bytes::regions(4u64));
    daemon.wait_for_scans([disabled.pid(), advised.pid()]);
    assert!(collapses.calls() <= 1);
    assert!(
        daemon.text(&format!("explain --pid {}", disabled.pid())).contains("PR_SET_THP_DISABLE")
    );
    assert!(daemon.text(&format!("explain --pid {}", advised.pid())).contains("MADV_NOHUGEPAGE"));
    advised.verify();
}

#[test]
fn case_7_no_stack_is_promoted_even_when_full_and_hot() {
    needs_real_kernel!();
    let mut subject = Subject::hot(8);
    subject.order(Order::DisableThp(true));
    subject
        .order(Order::Threads { count: if lab::kernel().is_some() { 300 } else { 2000 }, deep: 2 });
    subject.order(Order::DisableThp(false));
    let daemon = Daemon::managing(&subject, "");
    daemon.wait_for_huge(&subject, 8);
    daemon.wait_for_state(subject.pid(), "stack", Bytes::mib(8));
    daemon.wait_for_scans([subject.pid()]);
    assert_eq!((subject.huge_among(0..8).len(), subject.huge()), (8, Bytes::regions(8u64)));
    subject.verify();
}

#[test]
fn case_9_failed_allocations_back_off_and_read_fragmented() {
    needs_real_kernel!();
    let mut subject = Subject::reserving(40);
    subject.fill(0..40, 512);
    // The shim reports this in an item, which seccomp cannot fake. The lab suite fragments memory.
    let (collapses, daemon) =
        Interceptor::start(Launch::on([subject.pid()]).config("sampling.sampler = 'bpf'"));
    collapses.set(Collapses::Fail(Errno::ENOMEM));
    subject.heat(0..40);
    daemon.wait_for_state(subject.pid(), "fragmented", Bytes::regions(40u64));
    daemon.wait_for_scans([subject.pid()]);
    assert!(collapses.calls() <= 7, "{}", collapses.calls());
    assert!(daemon.status()["warnings"].to_string().contains("fragmented"));
    collapses.set(Collapses::Pass);
    daemon.wait_for_huge(&subject, 40);
    subject.verify();
}

#[test]
fn case_11_a_pinned_region_is_retried_only_a_few_times() {
    needs_real_kernel!();
    let mut subject = Subject::hot(3);
    subject.order(Order::Pin(1));
    let started = std::time::Instant::now();
    let (collapses, daemon) = Interceptor::start(Launch::on([subject.pid()]));
    daemon.wait_for_huge(&subject, 2);
    assert!(eventually(|| daemon.status()["refusals"]["pinned"].as_u64() >= Some(3)));
    daemon.wait_for_state(subject.pid(), "pinned", Bytes::REGION);
    daemon.wait_for_scans([subject.pid()]);
    // The waits between attempts are 1 s, 4 s, 16 s and so on.
    let calls = collapses.calls();
    let attempts =
        [0, 1, 5, 21, 85].iter().filter(|&&at| started.elapsed().as_secs() >= at).count();
    assert!(calls <= 2 + attempts, "{calls} after {:?}", started.elapsed());
    subject.verify();
}

#[test]
fn case_12_userfaultfd_memory_is_skipped() {
    needs_real_kernel!();
    let mut subject = Subject::hot(3);
    subject.order(Order::RegisterUserfaultfd(1..3));
    subject.advise(2..3, libc::MADV_NOHUGEPAGE);
    let daemon = Daemon::managing(&subject, "");
    daemon.wait_for_huge(&subject, 1);
    daemon.wait_for_state(subject.pid(), "userfaultfd", Bytes::regions(2u64));
    assert_eq!(subject.huge_among(0..3), [0]);
    subject.verify();
}
