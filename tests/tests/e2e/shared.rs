//! Shared memory belongs to its object: it is judged, promoted, budgeted and shown once.

use std::fs;
use std::process::Command;

use hugepaged_tests::harness::{
    Daemon, Launch, Segment, Subject, eventually, program, smaps_rollup,
};
use hugepaged_tests::needs_real_kernel;
use hugepaged_tests::order::{Mapped, Order};
use hugepaged_types::Bytes;
use nix::sys::signal::Signal;
use nix::unistd::Pid;
use procfs::process::Process;

fn managing<'a>(subjects: impl IntoIterator<Item = &'a Subject>, config: &str) -> Daemon {
    Launch::on(subjects.into_iter().map(Subject::pid)).config(config).start()
}

fn bytes(value: &serde_json::Value) -> Bytes {
    Bytes(value.as_u64().unwrap())
}

/// The shared memory that `smaps` shows and `status` lacks. On Linux 6.1 that can be MiB, as each
/// thread adds its pages to the RSS only after 64 faults.
fn uncounted_rss(subject: &Subject) -> Bytes {
    let counted = Process::new(subject.pid()).unwrap().status().unwrap().rssshmem.unwrap();
    smaps_rollup(subject.pid(), "ShmemPmdMapped").saturating_sub(Bytes::kib(counted))
}

#[test]
fn case_36_the_hot_part_of_each_kind_of_shared_memory_is_promoted() {
    needs_real_kernel!();
    let (memfd, tmpfs) = (Segment::new(8), tempfile::NamedTempFile::new_in("/dev/shm").unwrap());
    tmpfs.as_file().set_len(Bytes::mib(16).0).unwrap();
    let (mut anonymous, mut sysv) = (Subject::reserving(8), Subject::start(Subject::command()));
    anonymous.order(Order::Share(0..8));
    sysv.order(Order::Attach { regions: 8 });
    let mut subjects =
        [anonymous, sysv, memfd.mapper(), Subject::mapping(tmpfs.path(), 8, Mapped::Writable)];
    for subject in &mut subjects {
        subject.fill(0..8, 512);
        subject.heat(2..6);
    }
    let daemon = managing(&subjects, "");
    for subject in &mut subjects {
        daemon.wait_for_pmds(subject, 4);
        daemon.wait_for_state(subject.pid(), "cold", Bytes::mib(8));
        assert_eq!(subject.huge_among(0..8), [2, 3, 4, 5]);
        subject.verify();
    }
    daemon.text("status --check");
}

#[test]
fn case_13_a_segment_is_promoted_once_and_counted_once_in_every_view() {
    needs_real_kernel!();
    let segment = Segment::new(16);
    let mut mappers = [(); 4].map(|()| segment.hot_mapper());
    let mut daemon = managing(&mappers, "");
    for mapper in &mut mappers {
        daemon.wait_for_pmds(mapper, 16);
        daemon.wait_for_state(mapper.pid(), "huge", Bytes::mib(32));
        mapper.verify();
    }
    let status = daemon.status();
    assert_eq!([&status["promoted_bytes"], &status["huge_bytes"]].map(bytes), [Bytes::mib(32); 2]);
    let rows = daemon.json("ps");
    let sum = |key: &str| {
        rows["processes"].as_array().unwrap().iter().map(|it| bytes(&it[key])).sum::<Bytes>()
    };
    assert_eq!([sum("huge_bytes"), sum("shared_bytes")], [Bytes::mib(32); 2]);
    assert_eq!(daemon.metric(r#"resident_bytes{rule="",state="huge"}"#), Bytes::mib(32).0);
    // Each mapper is spared one page table for each region.
    let saved = || daemon.metric(r#"saved_page_table_bytes{rule=""}"#);
    let uncounted = || mappers.iter().map(uncounted_rss).sum::<Bytes>();
    let expected = || Bytes::pages(4 * 16u16).0 - uncounted().0 / 512;
    assert!(eventually(|| saved() == expected()), "{} against {}", saved(), expected());

    let log = daemon.json("log");
    let owner = mappers[0].pid();
    let arena = Subject::region(0).start().0..Subject::region(16).start().0;
    for action in log["actions"].as_array().unwrap() {
        assert!(
            action["pid"] == owner && arena.contains(&action["start"].as_u64().unwrap()),
            "{log}"
        );
    }
    drop(mappers);
    assert!(daemon.exit_status().success());
    assert!(daemon.log().contains("32 MiB huge"), "{}", daemon.log());
}

#[test]
fn a_tree_of_forks_is_one_group() {
    needs_real_kernel!();
    let segment = Segment::new(8);
    let mut parent = segment.hot_mapper();
    let child = i32::try_from(parent.order(Order::Fork)).unwrap();
    let daemon = managing([&parent], "");
    daemon.wait_for_pmds(&parent, 8);
    // The child has touched nothing, and is known only because it maps the segment.
    daemon.wait_for_state(child, "huge", Bytes::mib(16));
    assert_eq!(daemon.row(child)["tree"], parent.pid());
    let tree = daemon.json(&format!("explain --tree {}", parent.pid()));
    assert_eq!(tree["processes"].as_array().unwrap().len(), 2);
    assert_eq!(bytes(&tree["bytes_by_state"]["huge"]), Bytes::mib(16));
    let table = daemon.text("ps");
    let group = table.lines().skip_while(|line| !line.starts_with("UNIT OR TREE")).nth(1);
    assert!(group.is_some_and(|line| line.matches("16 MiB").count() == 2), "{table}");
}

#[test]
fn a_budget_is_spent_once_however_many_map_the_segment() {
    needs_real_kernel!();
    let segment = Segment::new(8);
    let mappers = [(); 3].map(|()| segment.hot_mapper());
    let daemon = managing(&mappers, "promotion.max_huge = '8MiB'");
    mappers.iter().for_each(|mapper| daemon.wait_for_pmds(mapper, 4));
    daemon.wait_for_state(mappers[2].pid(), "max-huge", Bytes::mib(8));
    daemon.wait_for_scans(mappers.iter().map(Subject::pid));
    assert_eq!(mappers.each_ref().map(Subject::pmd_mapped), [Bytes::mib(8); 3]);
}

#[test]
fn holes_are_judged_by_the_object_and_none_is_filled() {
    needs_real_kernel!();
    let segment = Segment::new(8);
    let mut loader = segment.mapper();
    loader.fill(0..4, 512);
    loader.fill(4..8, 511);
    drop(loader);
    let allocated = segment.allocated();
    // Its own page tables show each region as nearly empty.
    let mut reader = segment.mapper();
    reader.adopt(0..8, 32);
    reader.heat(0..8);
    let daemon = managing([&reader], "[promotion]\nmin_resident = '0%'\nmax_added_rss = '1GiB'");
    daemon.wait_for_pmds(&reader, 4);
    daemon.wait_for_state(reader.pid(), "sparse", Bytes::pages(4 * 511u16));
    daemon.json(&format!("promote --pid {}", reader.pid()));
    assert_eq!((reader.pmd_mapped(), segment.allocated()), (Bytes::mib(8), allocated));
}

#[test]
fn any_mapper_can_make_a_region_hot_and_mappers_come_and_go() {
    needs_real_kernel!();
    let segment = Segment::new(12);
    let mut loader = segment.mapper();
    loader.fill(0..12, 512);
    // More than one pass looks at. Each uses one region, and the last two regions nobody uses.
    let workers = Vec::from_iter((0..10).map(|region| {
        let mut worker = segment.mapper();
        worker.adopt(region..region + 1, 512);
        worker.heat([region]);
        worker
    }));
    let daemon = managing(workers.iter().chain([&loader]), "");
    workers.iter().for_each(|worker| daemon.wait_for_pmds(worker, 1));
    daemon.wait_for_state(loader.pid(), "cold", Bytes::mib(4));

    let last = workers.into_iter().next_back().unwrap();
    drop(loader);
    assert!(eventually(|| daemon.status()["managed_processes"] == 1));
    daemon.wait_for_scans([last.pid()]);
    assert_eq!(bytes(&daemon.row(last.pid())["huge_bytes"]), Bytes::mib(20));
    assert_eq!(bytes(&daemon.status()["promoted_bytes"]), Bytes::mib(20));
}

#[test]
fn any_mappers_opt_out_or_rule_holds_for_the_object() {
    needs_real_kernel!();
    let segment = Segment::new(8);
    let (first, mut second) = (segment.hot_mapper(), segment.hot_mapper());
    second.order(Order::Rename(b"second".into()));
    second.order(Order::DisableThp(true));
    second.advise(0..4, libc::MADV_NOHUGEPAGE);
    let daemon = managing([&first, &second], "");
    let expect_none = |state| {
        daemon.wait_for_state(first.pid(), state, Bytes::mib(8));
        daemon.wait_for_scans([first.pid()]);
        assert_eq!(first.pmd_mapped(), Bytes::ZERO, "{state}");
    };
    expect_none("thp-disabled");
    daemon.reload("[[rule]]\nname = 'it'\ncomm = 'second'\nmode = 'observe'");
    second.order(Order::DisableThp(false));
    expect_none("observed");
    daemon.json(&format!("promote --pid {}", first.pid()));
    assert_eq!(first.pmd_mapped(), Bytes::ZERO);

    daemon.reload("");
    daemon.wait_for_pmds(&first, 4);
    daemon.wait_for_state(first.pid(), "madv-nohugepage", Bytes::mib(8));
    assert_eq!(first.huge_among(0..8), [4, 5, 6, 7]);
}

#[test]
fn pages_that_an_unmanaged_process_maps_are_left_alone() {
    needs_real_kernel!();
    let segment = Segment::new(8);
    let (mut managed, mut stranger) = (segment.hot_mapper(), segment.mapper());
    // No page is mapped twice: the stranger has the first few of a region, and the other the rest.
    managed.heat([]);
    managed.order(Order::DropHeads { regions: 0..8, pages: 32 });
    stranger.adopt(0..4, 1);
    let daemon = managing([&managed], "promotion.policy = 'sequential'");
    daemon.wait_for_pmds(&managed, 4);
    daemon.wait_for_state(managed.pid(), "other-mapper", Bytes::mib(8));
    assert_eq!(managed.huge_among(0..8), [4, 5, 6, 7]);
    drop(stranger);
    daemon.wait_for_pmds(&managed, 8);
}

#[test]
fn an_idle_mappers_mlock_outlasts_the_promotion() {
    needs_real_kernel!();
    let segment = Segment::new(4);
    let (worker, mut locker) = (segment.hot_mapper(), segment.mapper());
    locker.order(Order::Lock(0..4));
    let locked = || smaps_rollup(locker.pid(), "Locked");
    let before = locked();
    nix::sys::signal::kill(Pid::from_raw(locker.pid()), Signal::SIGSTOP).unwrap();
    let daemon = managing([&worker, &locker], "");
    daemon.wait_for_pmds(&worker, 4);
    assert!(eventually(|| locked() >= before) && before > Bytes::ZERO, "{} of {before}", locked());
}

#[test]
fn memory_that_is_given_back_is_freed_and_stays_so() {
    needs_real_kernel!();
    let segment = Segment::new(8);
    let mut subject = segment.hot_mapper();
    let daemon = managing([&subject], "");
    daemon.wait_for_pmds(&subject, 8);
    subject.order(Order::Punch { regions: 0..4, keep: 500 });
    daemon.wait_for_state(subject.pid(), "sparse", Bytes::pages(4 * 500u16));
    daemon.wait_for_scans([subject.pid()]);
    assert_eq!(segment.allocated(), Bytes::mib(16).saturating_sub(Bytes::pages(4 * 12u16)));
    subject.order(Order::VerifyData);

    // A descriptor or a mapping of the daemon's would keep all of it allocated.
    let links = || fs::read_dir(format!("/proc/{}/fd", daemon.pid())).unwrap().flatten();
    let is_segment = |text: &str| text.contains("memfd:segment");
    assert!(eventually(|| {
        !links().flat_map(|it| fs::read_link(it.path())).any(|it| is_segment(&it.to_string_lossy()))
            && !is_segment(&fs::read_to_string(format!("/proc/{}/maps", daemon.pid())).unwrap())
    }));
}

#[test]
fn a_mapper_that_is_left_with_page_tables_gets_pmds() {
    needs_real_kernel!();
    let segment = Segment::new(4);
    let (first, mut second) = (segment.hot_mapper(), segment.hot_mapper());
    let daemon = managing([&first, &second], "");
    daemon.wait_for_pmds(&second, 4);
    daemon.json("pause");
    second.order(Order::MapByPtes(0..4));
    assert_eq!(second.pmd_mapped(), Bytes::ZERO);
    daemon.json("resume");
    daemon.wait_for_pmds(&second, 4);
    assert_eq!(bytes(&daemon.status()["promoted_bytes"]), Bytes::mib(8));
}

#[test]
fn a_dry_run_changes_nothing_and_an_operator_can_promote_and_demote() {
    needs_real_kernel!();
    let segment = Segment::new(4);
    let mut subject = segment.hot_mapper();
    let dry_run = Launch::on([subject.pid()]).flag("--dry-run").start();
    dry_run.wait_for_state(subject.pid(), "would-promote", Bytes::mib(8));
    assert_eq!(subject.pmd_mapped(), Bytes::ZERO);
    drop(dry_run);

    let daemon = managing([&subject], "promotion.policy = 'off'");
    daemon.wait_for_state(subject.pid(), "policy-off", Bytes::mib(8));
    let job =
        |name| bytes(&daemon.json(&format!("{name} --pid {}", subject.pid()))["changed_bytes"]);
    assert_eq!((job("promote"), subject.pmd_mapped()), (Bytes::mib(8), Bytes::mib(8)));
    assert_eq!((job("demote"), subject.pmd_mapped()), (Bytes::mib(8), Bytes::ZERO));
    subject.verify();
}

#[test]
fn a_busy_mapper_defeats_no_collapse_or_split() {
    needs_real_kernel!();
    let segment = Segment::new(4);
    let mut subject = segment.hot_mapper();
    let daemon = managing([&subject], "promotion.policy = 'off'");
    daemon.wait_for_state(subject.pid(), "policy-off", Bytes::mib(8));
    for name in ["promote", "demote"].repeat(30) {
        let job = daemon.json(&format!("{name} --pid {}", subject.pid()));
        assert_eq!(bytes(&job["changed_bytes"]), Bytes::mib(8), "{name}: {job}");
    }
    subject.verify();
}

#[test]
fn the_packaged_capabilities_suffice_for_another_users_segment() {
    needs_real_kernel!();
    let file = tempfile::NamedTempFile::new_in("/dev/shm").unwrap();
    file.as_file().set_len(Bytes::mib(8).0).unwrap();
    std::os::unix::fs::chown(&file, Some(crate::NOBODY), None).unwrap();
    let mut subject = Subject::mapping(file.path(), 4, Mapped::Writable);
    subject.fill(0..2, 512);
    subject.fill(2..4, 400);
    subject.heat(0..4);
    let daemon = Launch::on([subject.pid()]).confined_as_packaged().start();
    daemon.wait_for_pmds(&subject, 2);
    daemon.wait_for_state(subject.pid(), "sparse", Bytes::pages(2 * 400u16));
}

#[test]
fn case_37_a_misaligned_segment_is_named_with_both_cures() {
    needs_real_kernel!();
    let segment = Segment::new(9);
    let mut subject = Subject::start(Subject::command());
    let (path, how) = (segment.path(), Mapped::Writable);
    subject.order(Order::MapObject { path, regions: 8, first_page: 1, how });
    subject.fill(0..8, 512);
    subject.heat(0..8);
    let daemon = managing([&subject], "");
    daemon.wait_for_state(subject.pid(), "misaligned", Bytes::mib(14));
    let text = daemon.text(&format!("explain --pid {}", subject.pid()));
    assert!(text.contains("shmem_enabled=advise") && text.contains("--preload"), "{text}");
    let paste = daemon.advice_on(subject.pid(), "misaligned").paste;
    assert_eq!(paste, "LD_PRELOAD=/usr/lib/hugepaged/libhugepaged-align.so");
    assert_eq!(daemon.status()["refusals"], serde_json::json!({}));
}

#[test]
fn case_37_preload_aligns_what_the_kernel_would_not() {
    needs_real_kernel!();
    let mut command = Command::new(program("hugepaged"));
    let folder = tempfile::tempdir().unwrap();
    // The segments are filled and then left, so the policy is one that does not ask what is hot.
    fs::write(folder.path().join("config"), "promotion.policy = 'sequential'").unwrap();
    command.current_dir(&folder).args([
        "--quiet",
        "--socket=socket",
        "--config=config",
        "--preload",
        "--",
    ]);
    command.arg(program("test-subject"));
    let mut subject = Subject::start(command);
    for is_sysv in [false, true, false, true] {
        assert_eq!(subject.order(Order::MapAnywhere { regions: 4, is_sysv }) % Bytes::REGION.0, 0);
    }
    assert!(eventually(|| smaps_rollup(subject.pid(), "ShmemPmdMapped") == Bytes::mib(32)));
}
