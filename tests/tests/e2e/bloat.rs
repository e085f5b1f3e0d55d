//! Bloat recovery, under pressure made by lowering the watermarks.

use hugepaged_tests::harness::{
    Daemon, Launch, Redis, Subject, eventually, lab, smaps_rollup, splitting_frees,
};
use hugepaged_tests::needs_real_kernel;
use hugepaged_tests::order::{Order, Work};
use hugepaged_types::{Bytes, Share};

const PRESSURE: &str = "[bloat]\nhigh_watermark = '0.01%'\nlow_watermark = '0%'\n";
const EAGER: &str =
    "[promotion]\npolicy = 'sequential'\nmin_resident = '0%'\nmax_added_rss = 'unlimited'\n";

/// On a kernel that cannot recover, checks instead that the daemon says so and splits nothing.
fn is_refused_as_vain(daemon: &Daemon, pid: i32) -> bool {
    if !splitting_frees() {
        assert!(eventually(
            || daemon.status()["recovering"][0] == "host" && !daemon.row(pid).is_null()
        ));
        let huge = smaps_rollup(pid, "AnonHugePages");
        daemon.wait_for_scans([pid]);
        assert!(smaps_rollup(pid, "AnonHugePages") >= huge);
        assert_eq!(daemon.log().matches("without freeing").count(), 1);
        assert!(
            String::from_utf8_lossy(&daemon.ctl(&format!("reclaim --pid {pid}")).stderr)
                .contains("without freeing")
        );
    }
    !splitting_frees()
}

#[test]
fn mostly_zero_huge_pages_fall_to_their_data_and_stay_there() {
    needs_real_kernel!();
    let regions = if lab::kernel().is_some() { 64 } else { 1024 };
    let mut subject = Subject::bloated(regions, 32);
    subject.heat(0..regions);
    let daemon = Daemon::managing(&subject, EAGER);
    daemon.wait_for_state(subject.pid(), "huge", Bytes::regions(regions));
    let before = subject.anonymous();
    daemon.reload(&format!("{EAGER}{PRESSURE}"));
    if is_refused_as_vain(&daemon, subject.pid()) {
        return;
    }
    let data = Bytes::pages(32 * regions);
    assert!(eventually(|| subject.huge() == Bytes::ZERO), "{}", subject.huge());
    assert!(subject.anonymous() <= Share::percent(110).of(data));
    assert!(eventually(
        || daemon.status()["freed_bytes"] == before.saturating_sub(subject.anonymous()).0
    ));

    daemon.reload(EAGER);
    daemon.wait_for_state(subject.pid(), "recovered", data);
    daemon.wait_for_scans([subject.pid()]);
    assert_eq!(subject.huge(), Bytes::ZERO);
    subject.verify();
}

#[test]
fn huge_pages_from_faults_are_recovered_too_and_full_ones_are_kept() {
    needs_real_kernel!();
    let mut subject = Subject::reserving(16);
    subject.advise(0..16, libc::MADV_HUGEPAGE);
    subject.order(Order::Touch { regions: 0..8, pages: 512 });
    subject.order(Order::Touch { regions: 8..16, pages: 100 });
    assert_eq!(subject.huge(), Bytes::regions(16u64));
    let daemon = Daemon::managing(&subject, PRESSURE);
    if !is_refused_as_vain(&daemon, subject.pid()) {
        assert!(eventually(|| subject.huge_among(0..16) == Vec::from_iter(0..8)));
    }
    subject.verify();
}

#[test]
fn zeroes_are_freed_also_from_a_huge_page_that_was_partly_released() {
    needs_real_kernel!();
    let mut subject = Subject::bloated(8, 32);
    let daemon = Daemon::managing(&subject, "");
    daemon.wait_for_state(subject.pid(), "huge", Bytes::regions(8u64));
    // Sparse, so that no window is opened on it: clearing its bits would split it too.
    subject.order(Order::Purge { regions: 0..8, keep: 256 });
    daemon.reload(PRESSURE);
    if !is_refused_as_vain(&daemon, subject.pid()) {
        assert!(eventually(|| subject.anonymous() < Bytes::mib(2)), "{}", subject.anonymous());
    }
    subject.verify();
}

#[test]
fn what_is_left_of_a_huge_page_is_split_once_no_fork_shares_it() {
    needs_real_kernel!();
    let mut subject = Subject::bloated(8, 32);
    let daemon = Daemon::managing(&subject, "");
    daemon.wait_for_state(subject.pid(), "huge", Bytes::regions(8u64));
    subject.order(Order::Purge { regions: 0..8, keep: 256 });
    subject.order(Order::Fork);
    daemon.reload(PRESSURE);
    if !is_refused_as_vain(&daemon, subject.pid()) {
        daemon.wait_for_scans([subject.pid()]);
        assert!(subject.anonymous() >= Bytes::mib(8));
        subject.order(Order::EndFork);
        assert!(eventually(|| subject.anonymous() < Bytes::mib(2)), "{}", subject.anonymous());
    }
    subject.verify();
}

#[test]
fn no_write_is_lost_while_its_page_is_split() {
    needs_real_kernel!();
    let mut subject = Subject::bloated(32, 32);
    subject.order(Order::Work(Work::Scribble));
    let daemon = Daemon::managing(&subject, "promotion.policy = 'off'");
    daemon.wait_for_state(subject.pid(), "huge", Bytes::regions(32u64));
    let verb = if splitting_frees() { "reclaim" } else { "demote" };
    let mut split = 0;
    for _ in 0..if lab::kernel().is_some() { 4 } else { 30 } {
        split += daemon.json(&format!("{verb} --pid {}", subject.pid()))["changed_bytes"]
            .as_u64()
            .unwrap();
        subject.advise(0..32, libc::MADV_COLLAPSE);
    }
    assert!(Bytes(split) >= Bytes::regions(64u64));
    subject.verify();
}

#[test]
fn a_dry_run_finds_bloat_and_leaves_it() {
    needs_real_kernel!();
    let subject = Subject::bloated(4, 256);
    let daemon = Launch::on([subject.pid()]).flag("--dry-run").config(PRESSURE).start();
    if !is_refused_as_vain(&daemon, subject.pid()) {
        assert!(eventually(|| daemon.text("metrics").contains("would_free_bytes_total 4194304\n")));
        assert_eq!(subject.huge(), Bytes::regions(4u64));
    }
}

/// The workload of HawkEye's figure 1: fill with small values, delete 80%, refill with large ones.
#[test]
fn redis_under_pressure_is_as_small_as_on_base_pages() {
    needs_real_kernel!("redis-server");
    let keys: u32 = if lab::kernel().is_some() { 10_000 } else { 60_000 };
    let run = |redis: &Redis, script: &str| redis.call(&["EVAL", script, "0", &keys.to_string()]);
    let [base, managed] = [false, true].map(Redis::start);
    let rss = |redis: &Redis| smaps_rollup(redis.pid(), "Rss");
    let daemon = Launch::on([managed.pid()]).config(EAGER).start();
    for redis in [&base, &managed] {
        run(redis, "for i = 1, ARGV[1] + 0 do redis.call('set', i, string.rep('v', 4000)) end");
        run(
            redis,
            "math.randomseed(1) for i = 1, ARGV[1] + 0 do if math.random() < 0.8 then redis.call('del', i) end end",
        );
        redis.call(&["MEMORY", "PURGE"]);
    }
    assert!(eventually(|| rss(&managed) > rss(&base) * 2), "eager promotion should bloat it");
    for redis in [&base, &managed] {
        run(
            redis,
            "for i = 1, ARGV[1] / 1000 do redis.call('set', 'large' .. i, string.rep('w', 2000000)) end",
        );
        redis.call(&["SCRIPT", "FLUSH"]);
        redis.call(&["MEMORY", "PURGE"]);
    }
    let (digest, bloated) = (managed.digest(), rss(&managed));
    assert_eq!(digest, base.digest());

    daemon.reload(&format!("{EAGER}{PRESSURE}"));
    if !is_refused_as_vain(&daemon, managed.pid()) {
        assert!(
            eventually(|| rss(&managed) <= Share::percent(110).of(rss(&base))),
            "{} against {}",
            rss(&managed),
            rss(&base)
        );
        daemon.wait_for_scans([managed.pid()]);
        println!(
            "RSS: {} on base pages, {bloated} bloated, {} recovered",
            rss(&base),
            rss(&managed)
        );
    }
    assert_eq!(managed.digest(), digest);
}
