//! What the kernel does by itself to a managed process. Only the patched one can be told.

use std::fs;
use std::process::Command;

use hugepaged_tests::harness::lab::Setting;
use hugepaged_tests::harness::{Daemon, Subject, eventually, program, smaps_rollup};
use hugepaged_tests::order::Order;
use hugepaged_types::Bytes;

fn has_device() -> bool {
    fs::exists("/dev/mmshim").unwrap()
}

fn is_shim(daemon: &Daemon) -> bool {
    assert_eq!(daemon.status()["backend"], if has_device() { "shim" } else { "stock" });
    has_device()
}

fn maps_aligned(subject: &mut Subject) -> bool {
    [false, true, false, true].into_iter().all(|is_sysv| {
        subject.order(Order::MapAnywhere { regions: 2, is_sysv }).is_multiple_of(Bytes::REGION.0)
    })
}

#[test]
#[ignore = "needs the VM lab: ./dev test --kernel"]
fn case_37_the_patched_kernel_aligns_a_commands_shared_memory_unless_it_is_only_observed() {
    let sequential = "promotion.policy = 'sequential'";
    let observing = "[[rule]]\nname = 'it'\ncomm = 'test-subject'\nmode = 'observe'";
    for (flag, config, is_managed) in
        [("--quiet", sequential, true), ("--dry-run", "", false), ("--quiet", observing, false)]
    {
        let folder = tempfile::tempdir().unwrap();
        fs::write(folder.path().join("config"), config).unwrap();
        let mut command = Command::new(program("hugepaged"));
        command.current_dir(&folder).args([flag, "--socket=socket", "--config=config", "--"]);
        command.arg(program("test-subject"));
        let mut subject = Subject::start(command);
        assert_eq!(maps_aligned(&mut subject), is_managed && has_device(), "{flag} {config}");
        if is_managed && has_device() {
            assert!(eventually(|| smaps_rollup(subject.pid(), "ShmemPmdMapped") == Bytes::mib(16)));
        }
    }
}

#[test]
#[ignore = "needs the VM lab: ./dev test --kernel"]
fn case_37_the_patched_kernel_aligns_a_running_process_until_a_pause() {
    let mut subject = Subject::hot(4);
    let daemon = Daemon::managing(&subject, "");
    daemon.wait_for_huge(&subject, 4);
    assert_eq!(maps_aligned(&mut subject), is_shim(&daemon));
    daemon.text("pause");
    assert!(eventually(|| !maps_aligned(&mut subject)));
}

#[test]
#[ignore = "needs the VM lab: ./dev test --kernel"]
fn the_config_sets_the_page_size_at_first_touch_until_the_daemon_dies() {
    for (mode, size, is_granted) in [("always", "4KiB", false), ("madvise", "2MiB", true)] {
        let _mode = Setting::thp(mode);
        let mut subject = Subject::reserving(4096);
        let daemon = Daemon::managing(&subject, &format!("promotion.fault = '{size}'"));
        let mut regions = 0..;
        let mut next_touch_is_huge = || {
            let region = regions.next().unwrap();
            subject.order(Order::Touch { regions: region..region + 1, pages: 1 });
            !subject.huge_among(region..region + 1).is_empty()
        };
        if is_shim(&daemon) {
            assert!(eventually(|| next_touch_is_huge() == is_granted));
        } else {
            assert!(
                daemon.log().contains("have no effect: promotion.fault without the patched kernel")
            );
        }
        drop(daemon);
        assert!(eventually(|| next_touch_is_huge() != is_granted));
        subject.verify();
    }
}

#[test]
#[ignore = "needs the VM lab: ./dev test --kernel"]
fn khugepaged_keeps_off_a_managed_process_on_the_patched_kernel() {
    let mut subject = Subject::reserving(4);
    subject.fill(0..4, 1);
    let daemon = Daemon::managing(&subject, "");
    daemon.wait_for_state(subject.pid(), "sparse", Bytes::pages(4u64));
    daemon.wait_for_scans([subject.pid()]);
    let _fast =
        Setting::new("/sys/kernel/mm/transparent_hugepage/khugepaged/scan_sleep_millisecs", "50");
    subject.advise(0..4, libc::MADV_HUGEPAGE);
    if is_shim(&daemon) {
        // khugepaged takes processes in the order of their advice.
        let mut unmanaged = Subject::reserving(4);
        unmanaged.fill(0..4, 1);
        unmanaged.advise(0..4, libc::MADV_HUGEPAGE);
        assert!(eventually(|| unmanaged.huge() == Bytes::regions(4u64)));
        assert_eq!(subject.huge(), Bytes::ZERO);
        daemon.text("pause");
    }
    assert!(eventually(|| subject.huge() == Bytes::regions(4u64)));
}

#[test]
#[ignore = "needs the VM lab: ./dev test --kernel"]
fn the_gigabytes_add_up_to_the_hosts_free_memory() {
    let subject = Subject::reserving(1);
    let daemon = Daemon::managing(&subject, "");
    assert_eq!(daemon.status()["page_tables"], "not needed: the host has one node");
    let memory = daemon.json("physical");
    assert_eq!(memory["estimated"], !is_shim(&daemon));
    assert_eq!(memory["gigabytes"][0]["node"], 0);
    assert!(memory["gigabytes"][0]["blocker"].is_string(), "the kernel lies there");
    let free: u64 = memory["gigabytes"]
        .as_array()
        .unwrap()
        .iter()
        .map(|row| row["free_bytes"].as_u64().unwrap())
        .sum();
    let expected = <procfs::Meminfo as procfs::Current>::current().unwrap().mem_free;
    assert!(free.abs_diff(expected) < Bytes::mib(64).0, "{free} against {expected}");

    // A guest this small has no gigabyte without firmware or the kernel in it.
    let foretold = daemon.ctl("compact --gigabytes 8 --dry-run");
    assert!(!foretold.status.success());
    assert!(
        String::from_utf8_lossy(&foretold.stdout).starts_with("0 of 8 gigabytes would be free")
    );
    let refusal = String::from_utf8(daemon.ctl("compact").stderr).unwrap();
    assert_eq!(refusal.contains("needs the patched kernel"), !is_shim(&daemon), "{refusal}");
}
