//! Real memory pressure, and kinds of memory that take host-wide settings to make.

use std::os::unix::process::ExitStatusExt;
use std::process::Command;
use std::time::Duration;
use std::{fs, thread};

use hugepaged_tests::harness::lab::{self, Cgroup, Setting};
use hugepaged_tests::harness::{
    Daemon, Launch, Subject, eventually, smaps_rollup, splitting_frees,
};
use hugepaged_tests::order::Order;
use hugepaged_types::Bytes;
use procfs::{Current, Meminfo};

#[test]
#[ignore = "needs the VM lab: ./dev test --kernel"]
fn a_bloated_workload_that_is_oom_killed_on_its_own_finishes_with_the_daemon() {
    const REGIONS: u64 = 200;
    let _always = Setting::thp("always");
    let cgroup = Cgroup::new("bloated");
    cgroup.limit(Bytes::mib(192));
    cgroup.forbid_swap();
    let start = || {
        let mut subject = Subject::start(cgroup.wrap(&Subject::command()));
        subject.order(Order::Reserve { regions: REGIONS });
        subject
    };
    // Needs 25 MiB, and takes 400 MiB on huge pages. It slows down near the limit, since emulation
    // splits slowly.
    let finishes = |subject: &mut Subject| {
        (0..REGIONS).all(|region| {
            let is_tight = cgroup.usage() > Bytes::mib(176);
            thread::sleep(Duration::from_millis(if is_tight { 400 } else { 40 }));
            subject.try_order(&Order::Touch { regions: region..region + 1, pages: 32 }).is_some()
        })
    };
    let mut alone = start();
    assert!(!finishes(&mut alone));
    assert_eq!(alone.wait().signal(), Some(libc::SIGKILL));

    let mut managed = start();
    let daemon = Daemon::managing(&managed, "");
    if !splitting_frees() {
        return assert!(daemon.log().contains("bloat is not recovered"));
    }
    assert!(finishes(&mut managed));
    assert!(daemon.log().contains("bloat recovery starts: cgroup /bloated"));
    // Checking reads the holes, which must not be given huge pages for that.
    managed.order(Order::DisableThp(true));
    managed.verify();
}

#[test]
#[ignore = "needs the VM lab: ./dev test --kernel"]
fn case_9_fragmented_memory_full_of_cache_reads_fragmented() {
    let _immovable = Setting::new("/proc/sys/vm/compact_unevictable_allowed", "0");
    let mut fragmenter = Subject::reserving(1);
    fragmenter.order(Order::DisableThp(true));
    let spare =
        Bytes(Meminfo::current().unwrap().mem_available.unwrap()).saturating_sub(Bytes::mib(48));
    fragmenter.order(Order::Fragment(spare.whole_regions()));
    let cache = Command::new("sh")
        .args(["-c", "cat /usr/lib/x86_64-linux-gnu/*.so* 2>/dev/null | head -c 200M >/dev/null"])
        .status();
    assert!(cache.unwrap().success());

    // Born into scattered frames, so that a promotion frees no block for the next.
    let mut subject = Subject::hot(64);
    let daemon = Daemon::managing(&subject, "");
    let refusals = || daemon.status()["refusals"]["fragmented"].as_u64().unwrap_or(0);
    daemon.wait_for_state(subject.pid(), "fragmented", Bytes::REGION);
    daemon.wait_for_scans([subject.pid()]);
    assert!(refusals() <= 40, "{}", refusals());
    // A stray free block lifts the warning until the next failure.
    assert!(eventually(|| daemon.status()["warnings"].to_string().contains("fragmented")));
    drop(fragmenter);
    daemon.wait_for_huge(&subject, 64);
    subject.verify();
}

#[test]
#[ignore = "needs the VM lab: ./dev test --kernel"]
fn case_12_merged_swapped_hugetlb_and_ballooned_memory_is_skipped() {
    let _settings = [
        ("/proc/sys/vm/nr_hugepages", "2"),
        ("/sys/kernel/mm/ksm/pages_to_scan", "2000"),
        ("/sys/kernel/mm/ksm/run", "1"),
    ]
    .map(|(path, value)| Setting::new(path, value));
    let mut subject = Subject::reserving(4);
    let pid = subject.pid();
    subject.fill(0..3, 512);
    subject.order(Order::FillAlike(3..4));
    subject.advise(3..4, libc::MADV_MERGEABLE);
    subject.advise(1..2, libc::MADV_PAGEOUT);
    subject.order(Order::Rewrite(1..2));
    // A balloon gives pages back like this.
    subject.order(Order::Purge { regions: 2..3, keep: 256 });
    subject.order(Order::MapHugetlb(2));
    assert!(eventually(|| fs::read_to_string("/sys/kernel/mm/ksm/pages_sharing")
        .unwrap()
        .trim()
        .parse::<u32>()
        .unwrap()
        >= 500));
    let swapped = smaps_rollup(pid, "Swap");
    assert!(swapped > Bytes::mib(1), "this needs --swap");

    // Address order asks for no heat, so only the guards stand in the way.
    let daemon = Daemon::managing(&subject, "promotion.policy = 'sequential'");
    daemon.wait_for_huge(&subject, 1);
    for (state, bytes) in [
        ("swapped", Bytes::PAGE),
        ("sparse", Bytes::mib(1)),
        ("ksm-merged", Bytes::REGION),
        ("hugetlb", Bytes::mib(4)),
    ] {
        daemon.wait_for_state(pid, state, bytes);
    }
    let before = subject.anonymous();
    daemon.ctl(&format!("reclaim --pid {pid}"));
    daemon.wait_for_scans([subject.pid()]);
    assert_eq!(
        (subject.huge_among(0..4), smaps_rollup(pid, "Swap"), subject.anonymous()),
        (vec![0], swapped, before)
    );
    subject.verify();
}

#[test]
#[ignore = "needs the VM lab: ./dev test --kernel"]
fn case_13_a_segment_of_a_hundred_idle_processes_is_counted_once_and_left_alone() {
    let unit = Cgroup::new("system.slice/database.service");
    let segment = tempfile::NamedTempFile::new_in("/dev/shm").unwrap();
    fs::write(&segment, vec![1; 8 << 20]).unwrap();
    let backends: Vec<Subject> = (0..100)
        .map(|_| {
            let mut subject = Subject::start(unit.wrap(&Subject::command()));
            subject.order(Order::MapShared { path: segment.path().into(), regions: 4 });
            // A hundred idle threads would keep two emulated CPUs busy.
            nix::sys::signal::kill(
                nix::unistd::Pid::from_raw(subject.pid()),
                nix::sys::signal::SIGSTOP,
            )
            .unwrap();
            subject
        })
        .collect();
    let daemon = Launch::on(backends.iter().map(Subject::pid)).start();
    assert!(eventually(|| daemon.status()["managed_processes"] == 100));
    assert!(eventually(|| {
        let states = &daemon.json("explain --unit database")["bytes_by_state"];
        states["measuring"].is_null() && states["shared-memory"].is_null()
    }));
    let explanation = daemon.json("explain --unit database");
    let rows = explanation["processes"].as_array().unwrap();
    let sum = |key: &str| Bytes(rows.iter().map(|row| row[key].as_u64().unwrap()).sum());
    assert_eq!(sum("shared_bytes"), Bytes::mib(8), "{explanation}");
    assert_eq!(Meminfo::current().unwrap().shmem_hugepages, Some(0));
}

#[test]
#[ignore = "needs the VM lab: ./dev test --kernel"]
fn case_14_a_busy_guest_is_never_cold() {
    lab::load_kvm();
    let mut subject = Subject::reserving(4);
    subject.fill(0..4, 512);
    subject.order(Order::RunGuest(2));
    let daemon = Daemon::managing(&subject, "promotion.max_huge = 0");
    let runs =
        || daemon.json(&format!("explain --regions --pid {}", subject.pid()))["regions"].clone();
    if daemon.status()["sampler"] == "bpf" {
        daemon.wait_for_state(subject.pid(), "max-huge", Bytes::regions(4u64));
        assert!(runs()[0]["coverage"].is_null(), "{}", runs());
    } else {
        daemon.wait_for_state(subject.pid(), "max-huge", Bytes::regions(2u64));
        daemon.wait_for_state(subject.pid(), "cold", Bytes::regions(2u64));
        assert!(
            runs()[0]["coverage"].as_u64() > Some(100)
                && runs()[0]["start"] == Subject::region(0).start().0,
            "{}",
            runs()
        );
    }
    daemon.reload("");
    daemon.wait_for_huge(&subject, 2);
    subject.verify();
}
