//! Results of the papers that can be counted on one machine. Each takes the kernel's view, and
//! checks that no data has changed. `tests/vm/papers` runs them.

use std::time::Duration;
use std::{fs, thread};

use hugepaged_tests::harness::lab::{self, Cgroup, Setting};
use hugepaged_tests::harness::papers::{at_rest, on_both_machines};
use hugepaged_tests::harness::{Daemon, Launch, Subject};
use hugepaged_tests::order::Order;
use hugepaged_types::Bytes;

#[test]
#[ignore = "a benchmark: ./dev bench papers"]
fn runs_that_cover_90_percent() {
    const REGIONS: u64 = 128;
    let _thp = Setting::thp("always");
    on_both_machines(|arm| {
        let mut subject = Subject::reserving(REGIONS);
        subject.fill(0..REGIONS, 512);
        let _daemon = arm.daemon(|| Daemon::managing(&subject, "coalesce.enabled = true"));
        let runs = at_rest(|| {
            let mut left = usize::try_from(REGIONS * 512 * 9 / 10).unwrap();
            let is_needed = |pages: &usize| {
                let was_short = left > 0;
                left = left.saturating_sub(*pages);
                was_short
            };
            subject.runs(0..REGIONS).into_iter().take_while(is_needed).count() as u64
        });
        subject.verify();
        runs
    });
}

/// As in figure 1 of HawkEye, new data needs the memory that a sparse heap's huge pages hold.
#[test]
#[ignore = "a benchmark: ./dev bench papers"]
fn percent_of_bloat_recovered() {
    const REGIONS: u64 = 64;
    const DATA_PAGES: u64 = 64;
    on_both_machines(|arm| {
        let cgroup = Cgroup::new("bloated");
        cgroup.forbid_swap();
        let [mut sparse, mut dense] = [(); 2].map(|()| {
            let mut subject = Subject::start(cgroup.wrap(&Subject::command()));
            subject.order(Order::Reserve { regions: REGIONS });
            subject
        });
        fs::write(format!("/proc/{}/oom_score_adj", dense.pid()), "1000").unwrap();
        let on_base_pages = cgroup.usage() + Bytes::pages(REGIONS * DATA_PAGES);
        sparse.advise(0..REGIONS, libc::MADV_HUGEPAGE);
        sparse.order(Order::Touch { regions: 0..REGIONS, pages: DATA_PAGES });
        let bloated = cgroup.usage();
        // A fragmented machine has fewer huge pages to give.
        let bloat = bloated.saturating_sub(on_base_pages);
        cgroup.limit(bloated + Bytes::mib(32));
        let _daemon = arm.daemon(|| Launch::on([sparse.pid(), dense.pid()]).start());
        let has_lasted = (0..bloat.whole_regions()).all(|region| {
            thread::sleep(Duration::from_millis(500));
            dense.try_order(&Order::Fill { regions: region..region + 1, pages: 512 }).is_some()
        });
        println!(
            "{bloat} of new data {}",
            if has_lasted { "fitted" } else { "met the OOM killer" }
        );
        drop(dense);
        let recovered = bloated.saturating_sub(cgroup.usage());
        sparse.order(Order::VerifyData);
        (recovered.0 * 100 / bloat.0).min(100)
    });
}

/// Each table maps as much as any other, so their share is that of the walks.
#[test]
#[ignore = "a benchmark: ./dev bench papers"]
fn percent_of_walks_that_are_local_after_a_move() {
    const REGIONS: u64 = 2000;
    let _balancing = Setting::new("/proc/sys/kernel/numa_balancing", "1");
    lab::pin(std::process::id().cast_signed(), 0);
    on_both_machines(|arm| {
        let tables_on_1 = || lab::node_meminfo(1, "PageTables");
        let before = tables_on_1();
        let mut subject = Subject::reserving(REGIONS);
        subject.fill(0..REGIONS, 1);
        lab::pin(subject.pid(), 1);
        lab::run(&format!("migratepages {} 0 1", subject.pid()));
        let _daemon = arm.daemon(|| Daemon::managing(&subject, ""));
        let status = procfs::process::Process::new(subject.pid()).unwrap().status().unwrap();
        let all = Bytes::kib(status.vmpte.unwrap());
        let percent = at_rest(|| tables_on_1().saturating_sub(before).0 * 100 / all.0);
        subject.order(Order::VerifyData);
        percent
    });
}
