//! Govern overrides the host's settings for one address space, while one open file lasts.

use std::os::unix::process::CommandExt;
use std::process::Command;

use hugepaged_mmshim::Device;
use hugepaged_mmshim::abi::{GOVERN_FAULT_BASE, GOVERN_FAULT_HUGE, GOVERN_NO_KHUGEPAGED, Status};
use nix::errno::Errno;
use nix::sys::prctl::set_thp_disable;

use crate::support::REGION;
use crate::support::area::Area;
use crate::support::call::{Call, FLAGS};
use crate::support::guest::{Setting, THP_MODES, counter, number, read, wait_until};
use crate::support::lab::{Lab, lenient};
use crate::support::process::{Child, Process};

fn faults_huge(advice: i32) -> bool {
    let mut area = Area::empty(1);
    area.advise(0..REGION, advice);
    area.write(7..8);
    let huge = Process::current().huge_regions(&area) == 1;
    area.check(0..16);
    huge
}

fn plain_and_advised_faults_are_huge() -> [bool; 2] {
    [libc::MADV_NORMAL, libc::MADV_HUGEPAGE].map(faults_huge)
}

fn governor_of(process: &Process, flags: u32) -> Device {
    let device = Device::open().unwrap();
    device.govern(process.pidfd(), flags).unwrap();
    device
}

#[test]
#[ignore = "needs the patched kernel: ./dev test --kernel"]
fn faults_follow_the_flags_and_then_the_host_again() {
    let lab = Lab::enter();
    for mode in THP_MODES {
        let _mode = Setting::thp("enabled", mode);
        let hosts = [mode == "always", mode != "never"];
        for (flags, expected) in [
            (GOVERN_FAULT_HUGE, [true; 2]),
            (GOVERN_FAULT_HUGE | GOVERN_NO_KHUGEPAGED, [true; 2]),
            (GOVERN_FAULT_BASE, [false; 2]),
            (GOVERN_NO_KHUGEPAGED, hosts),
        ] {
            let governor = governor_of(&lab.me, flags);
            assert_eq!(plain_and_advised_faults_are_huge(), expected, "{flags:#b} under {mode}");
            drop(governor);
            assert_eq!(plain_and_advised_faults_are_huge(), hosts, "after {flags:#b} under {mode}");
        }
    }
}

#[test]
#[ignore = "needs the patched kernel: ./dev test --kernel"]
fn a_limit_counts_the_faults_that_the_host_would_not_make_huge() {
    let (lab, _mode) = (Lab::enter(), Setting::thp("enabled", "madvise"));
    let mut child = Child::paused(|parent| {
        parent.pause();
        assert_eq!([0; 3].map(|_| faults_huge(libc::MADV_NORMAL)), [true, true, false]);
        assert!(faults_huge(libc::MADV_HUGEPAGE));
        parent.pause();
        assert_eq!([0; 2].map(|_| faults_huge(libc::MADV_NORMAL)), [true, false]);
        parent.pause();
    });
    let limit = |child: &Child, blocks| {
        lab.device.govern_limited(child.pidfd(), GOVERN_FAULT_HUGE, blocks).unwrap()
    };
    assert_eq!(limit(&child, 2), 0);
    child.step();
    assert_eq!(limit(&child, 3), 2);
    child.step();
    assert_eq!(limit(&child, 0), 3);
    lab.device.govern(child.pidfd(), GOVERN_NO_KHUGEPAGED).unwrap();
    assert_eq!(limit(&child, 0), 0, "lifting the limit resets the count");
    child.finish();
}

#[test]
#[ignore = "needs the patched kernel: ./dev test --kernel"]
fn new_flags_replace_the_old() {
    let lab = Lab::enter();
    for (flags, expected) in [
        (GOVERN_FAULT_BASE, [false; 2]),
        (GOVERN_FAULT_HUGE, [true; 2]),
        (GOVERN_FAULT_BASE, [false; 2]),
        (0, [false, true]),
    ] {
        lab.device.govern(lab.me.pidfd(), flags).unwrap();
        assert_eq!(plain_and_advised_faults_are_huge(), expected, "{flags:#b}");
    }
}

#[test]
#[ignore = "needs the patched kernel: ./dev test --kernel"]
fn a_programs_own_refusal_beats_fault_huge() {
    let lab = Lab::enter();
    let child = Child::paused(|parent| {
        parent.pause();
        assert!(faults_huge(libc::MADV_NORMAL));
        assert!(!faults_huge(libc::MADV_NOHUGEPAGE));
        set_thp_disable(true).unwrap();
        assert!(!faults_huge(libc::MADV_NORMAL));
    });
    lab.device.govern(child.pidfd(), GOVERN_FAULT_HUGE).unwrap();
    assert!(!faults_huge(libc::MADV_NORMAL), "the caller is not governed");
    child.finish();
}

#[test]
#[ignore = "needs the patched kernel: ./dev test --kernel"]
fn a_governed_process_can_still_be_promoted() {
    let (lab, mut area) = (Lab::enter(), Area::with(0..12));
    lab.device.govern(lab.me.pidfd(), GOVERN_FAULT_BASE | GOVERN_NO_KHUGEPAGED).unwrap();
    assert_eq!(lab.promote(lenient(area.start())), (Status::Done, 500));
    assert_eq!(lab.me.huge_regions(&area), 1);
    area.check_all();
}

#[test]
#[ignore = "needs the patched kernel: ./dev test --kernel"]
fn only_one_open_file_governs_an_address_space() {
    let lab = Lab::enter();
    let rival = Call::govern(&lab.me).with(FLAGS, GOVERN_FAULT_BASE);
    let first = governor_of(&lab.me, GOVERN_FAULT_HUGE);
    rival.clone().fails(&lab.raw, Errno::EBUSY);
    drop(Device::open().unwrap());
    assert!(faults_huge(libc::MADV_NORMAL), "only the governor's own close counts");

    first.govern(lab.me.pidfd(), 0).unwrap();
    rival.succeeds(&lab.raw);
    drop(first);
    assert!(!faults_huge(libc::MADV_HUGEPAGE), "the former governor has no say");
}

#[test]
#[ignore = "needs the patched kernel: ./dev test --kernel"]
fn fork_does_not_inherit_it() {
    let lab = Lab::enter();
    for flags in [GOVERN_FAULT_HUGE, GOVERN_FAULT_BASE] {
        lab.device.govern(lab.me.pidfd(), flags).unwrap();
        Child::spawn(|_| {
            assert_eq!(plain_and_advised_faults_are_huge(), [false, true]);
            governor_of(&Process::current(), flags);
        })
        .join();
    }
}

#[test]
#[ignore = "needs the patched kernel: ./dev test --kernel"]
fn exec_does_not_inherit_it() {
    let lab = Lab::enter();
    let mut child = Child::paused(|parent| {
        parent.pause();
        let error = Command::new("dd").args(["if=/dev/zero", "of=/dev/null", "bs=8M"]).exec();
        panic!("{error}");
    });
    lab.device.govern(child.pidfd(), GOVERN_FAULT_HUGE).unwrap();
    child.resume();
    let file = |name| format!("/proc/{}/{name}", child.pid);
    wait_until("dd runs", || read(&file("comm")) == "dd\n");
    wait_until("dd has filled its buffer", || counter(&file("status"), "RssAnon") >= 8192);
    assert_eq!(counter(&file("smaps_rollup"), "AnonHugePages"), 0);
    governor_of(&child, GOVERN_FAULT_BASE);
}

#[test]
#[ignore = "needs the patched kernel: ./dev test --kernel"]
fn a_killed_governor_lets_go() {
    let lab = Lab::enter();
    let governor = Child::paused(|parent| {
        let _device = governor_of(&lab.me, GOVERN_FAULT_HUGE);
        parent.pause();
    });
    assert!(faults_huge(libc::MADV_NORMAL));
    governor.kill();
    assert!(!faults_huge(libc::MADV_NORMAL));
}

#[test]
#[ignore = "needs the patched kernel: ./dev test --kernel"]
fn khugepaged_keeps_off_until_the_file_is_closed() {
    let _lab = Lab::enter();
    let _fast = Setting::thp("khugepaged/scan_sleep_millisecs", "5");
    let full_scans = || number("/sys/kernel/mm/transparent_hugepage/khugepaged/full_scans");
    for known_to_khugepaged in [false, true] {
        let mut area = Area::empty(1);
        let mut tempt_khugepaged = || {
            Child::paused(|parent| {
                let mut other = Area::empty(1);
                if known_to_khugepaged {
                    other.advise(0..REGION, libc::MADV_HUGEPAGE);
                }
                area.write(0..REGION);
                parent.pause();
                area.advise(0..REGION, libc::MADV_HUGEPAGE);
                parent.pause();
                area.check_all();
            })
        };
        let (mut governed, mut control) = (tempt_khugepaged(), tempt_khugepaged());
        let governor = governor_of(&governed, GOVERN_NO_KHUGEPAGED);
        governed.step();
        control.step();
        wait_until("khugepaged has served the control", || control.huge_regions(&area) == 1);
        let scans = full_scans();
        wait_until("khugepaged has gone round again", || full_scans() >= scans + 3);
        assert_eq!(governed.huge_regions(&area), 0);

        drop(governor);
        wait_until("khugepaged serves it again", || governed.huge_regions(&area) == 1);
        governed.finish();
        control.finish();
    }
}
