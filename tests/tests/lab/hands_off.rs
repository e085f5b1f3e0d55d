//! What must not count as pressure, and what the daemon must leave as it is.

use std::fs;
use std::path::Path;
use std::process::Command;

use hugepaged_tests::harness::lab::{self, Cgroup, Setting};
use hugepaged_tests::harness::{
    Daemon, Launch, Subject, eventually, smaps_rollup, splitting_frees,
};
use hugepaged_tests::order::{Order, Work};
use hugepaged_types::{Bytes, Share};

#[test]
#[ignore = "needs the VM lab: ./dev test --kernel"]
fn case_29_watching_splits_no_mid_size_huge_page() {
    let switch = "/sys/kernel/mm/transparent_hugepage/hugepages-64kB/enabled";
    if !Path::new(switch).exists() {
        return assert!(!splitting_frees(), "only Linux 6.1 should lack these");
    }
    let _mid_size = Setting::new(switch, "always");
    let mut subject = Subject::reserving(8);
    subject.order(Order::Touch { regions: 0..8, pages: 512 });
    subject.order(Order::Purge { regions: 0..4, keep: 511 });
    subject.heat(0..8);
    let splits = || fs::read_to_string(switch.replace("enabled", "stats/split")).unwrap();
    let before = splits();
    let daemon = Launch::on([subject.pid()]).flag("--dry-run").start();
    daemon.wait_for_state(subject.pid(), "would-promote", Bytes::regions(4u64));
    daemon.wait_for_scans([subject.pid()]);
    assert_eq!(splits(), before);
}

#[test]
#[ignore = "needs the VM lab: ./dev test --kernel"]
fn case_31_a_small_cgroup_that_swaps_holds_up_only_itself() {
    let cgroup = Cgroup::new("swapping");
    cgroup.limit(Bytes::mib(16));
    let mut swapper = Subject::start(cgroup.wrap(&Subject::command()));
    swapper.order(Order::Reserve { regions: 12 });
    swapper.fill(0..12, 512);
    let mut other = Subject::reserving(64);
    other.fill(0..60, 512);
    // With holes, which are not filled under pressure.
    other.fill(60..64, 500);
    let daemon = Launch::on([swapper.pid(), other.pid()]).start();
    swapper.order(Order::Work(Work::Stream(12)));
    let swapped_in = lab::vmstat("pswpin");
    assert!(eventually(|| lab::vmstat("pswpin") > swapped_in + 10_000), "this needs --swap");
    daemon.wait_for_scans([swapper.pid()]);

    other.heat(60..64);
    daemon.wait_for_huge(&other, 4);
    let status = daemon.status();
    assert_eq!(status["recovering"], serde_json::json!(["cgroup /swapping"]));
    assert!(!status["warnings"].to_string().contains("swapping"), "{status}");
}

#[test]
#[ignore = "needs the VM lab: ./dev test --kernel"]
fn case_32_a_cgroup_full_of_reclaimable_slab_is_not_under_pressure() {
    let cgroup = Cgroup::new("slab");
    // Each name that is not found leaves a dentry. Those of long names are the largest.
    let look_up = "perl -e '-e sprintf(q(/sys/%0250d), $_) for 1..60000'";
    let mut filler = Command::new("sh");
    assert!(cgroup.wrap(filler.args(["-c", look_up])).status().unwrap().success());
    let slab = cgroup.usage();
    assert!(slab > Bytes::mib(16), "{slab}");
    let subject = Subject::start(cgroup.wrap(&Subject::command())).with_hot_arena(4);
    cgroup.limit(Share::percent(112).of(cgroup.usage()));
    let daemon = Daemon::managing(&subject, "");
    daemon.wait_for_huge(&subject, 4);
    assert!(!daemon.log().contains("bloat recovery starts"), "{}", daemon.log());
}

#[test]
#[ignore = "needs the VM lab: ./dev test --kernel"]
fn case_32_hot_huge_pages_that_are_mostly_data_stay_whole_in_a_full_cgroup_that_does_not_stall() {
    let cgroup = Cgroup::new("steady");
    let mut subject = Subject::start(cgroup.wrap(&Subject::command()));
    subject.order(Order::Reserve { regions: 64 });
    subject.fill(0..64, 384);
    subject.advise(0..64, libc::MADV_COLLAPSE);
    subject.order(Order::Work(Work::Tap(60)));
    cgroup.limit(Share::percent(114).of(cgroup.usage()));
    let daemon = Daemon::managing(&subject, "");
    assert!(eventually(|| daemon.status()["recovering"][0] == "cgroup /steady"));
    let kept = if splitting_frees() { 60 } else { 64 };
    assert!(eventually(|| subject.huge() <= Bytes::regions(kept)), "the cold ones stay");
    daemon.wait_for_scans([subject.pid()]);
    assert_eq!(subject.huge_among(0..64), Vec::from_iter(0..kept));
}

#[test]
#[ignore = "needs the VM lab: ./dev test --kernel"]
fn case_33_a_cpu_in_an_isolated_partition_gets_no_tlb_shootdown() {
    if !Path::new("/sys/fs/cgroup/cpuset.cpus.isolated").exists() {
        return assert!(!splitting_frees(), "only Linux 6.1 should lack these");
    }
    let cgroup = Cgroup::new("isolated");
    let _partition = [("cpuset.cpus", "1"), ("cpuset.cpus.partition", "isolated")]
        .map(|(file, value)| Setting::new(&format!("/sys/fs/cgroup/isolated/{file}"), value));
    let mut subject = Subject::start(cgroup.wrap(&Subject::command())).with_hot_arena(16);
    subject.order(Order::Work(Work::Walk(16)));
    let shootdowns = || {
        let text = fs::read_to_string("/proc/interrupts").unwrap();
        let line = text.lines().find(|line| line.trim_start().starts_with("TLB:")).unwrap();
        line.split_whitespace().nth(2).unwrap().parse::<u64>().unwrap()
    };
    let daemon = Daemon::managing(&subject, "");
    let before = shootdowns();
    daemon.wait_for_state(subject.pid(), "real-time", Bytes::regions(16u64));
    daemon.wait_for_scans([subject.pid()]);
    assert_eq!((shootdowns(), subject.huge()), (before, Bytes::ZERO));
}

#[test]
#[ignore = "needs the VM lab: ./dev test --kernel"]
fn case_35_an_mmu_notifier_hides_no_cold_memory() {
    lab::load_kvm();
    let mut subject = Subject::reserving(8);
    subject.order(Order::RegisterNotifier);
    subject.fill(0..8, 512);
    subject.heat(0..2);
    let daemon = Daemon::managing(&subject, "");
    daemon.wait_for_state(subject.pid(), "cold", Bytes::regions(6u64));
    daemon.wait_for_huge(&subject, 2);
    daemon.wait_for_scans([subject.pid()]);
    assert_eq!(smaps_rollup(subject.pid(), "AnonHugePages"), Bytes::regions(2u64));
}
