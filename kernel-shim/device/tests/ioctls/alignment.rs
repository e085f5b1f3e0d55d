//! `GOVERN_ALIGN_SHMEM` places shared memory where PMDs can map it. Each test maps in a child, so
//! that the mappings end with it.

use std::env;
use std::fs::File;
use std::process::Command;

use hugepaged_mmshim::Device;
use hugepaged_mmshim::abi::{GOVERN_ALIGN_SHMEM, GOVERN_NO_KHUGEPAGED};
use nix::sys::memfd::{MFdFlags, memfd_create};

use crate::support::REGION;
use crate::support::guest::Setting;
use crate::support::lab::Lab;
use crate::support::process::{Child, Process};
use crate::support::sys::{attach_segment, map_shared};

/// Of several mappings this long, side by side, at most one is aligned by chance.
const PAGES: usize = 2 * REGION + 1;

fn always_aligns(map: impl Fn() -> usize) -> bool {
    (0..4).all(|_| map().is_multiple_of(REGION))
}

fn anonymous_memory_is_aligned() -> bool {
    always_aligns(|| map_shared(0, PAGES, None))
}

#[test]
#[ignore = "needs the patched kernel: ./dev test --kernel"]
fn each_kind_of_shared_memory_is_aligned_by_its_offset() {
    let lab = Lab::enter();
    Child::spawn(|_| {
        let memfd = File::from(memfd_create("segment", MFdFlags::empty()).unwrap());
        let aligned = || {
            [
                anonymous_memory_is_aligned(),
                always_aligns(|| attach_segment(PAGES)),
                always_aligns(|| map_shared(0, PAGES, Some((&memfd, 7))) - 7),
            ]
        };
        for (flags, expected) in
            [(GOVERN_NO_KHUGEPAGED, false), (GOVERN_ALIGN_SHMEM, true), (0, false)]
        {
            lab.device.govern(Process::current().pidfd(), flags).unwrap();
            assert_eq!(aligned(), [expected; 3], "{flags:#b}");
        }
    })
    .join();
}

#[test]
#[ignore = "needs the patched kernel: ./dev test --kernel"]
fn a_hint_is_kept_and_so_is_a_small_mappings_own_alignment() {
    let (lab, _mthp) = (Lab::enter(), Setting::thp("hugepages-64kB/shmem_enabled", "advise"));
    Child::spawn(|_| {
        lab.device.govern(Process::current().pidfd(), GOVERN_ALIGN_SHMEM).unwrap();
        let hint = (1 << 30) + 3;
        assert_eq!(map_shared(hint, PAGES, None), hint);
        assert!((0..4).all(|_| map_shared(0, 17, None).is_multiple_of(16)));
    })
    .join();
}

#[test]
#[ignore = "needs the patched kernel: ./dev test --kernel"]
fn a_fork_inherits_it_until_the_file_is_closed() {
    let lab = Lab::enter();
    let mut child = Child::paused(|parent| {
        parent.pause();
        let mut grandchild = Child::paused(|parent| {
            assert!(anonymous_memory_is_aligned());
            parent.pause();
            assert!(!anonymous_memory_is_aligned());
        });
        parent.pause();
        grandchild.resume();
        grandchild.join();
    });
    let governor = Device::open().unwrap();
    governor.govern(child.pidfd(), GOVERN_ALIGN_SHMEM).unwrap();
    child.step();
    drop(governor);
    // A later file must not take over what the closed one left behind.
    let later = Device::open().unwrap();
    later.govern(lab.me.pidfd(), GOVERN_ALIGN_SHMEM).unwrap();
    child.finish();
}

#[test]
#[ignore = "needs the patched kernel: ./dev test --kernel"]
fn exec_inherits_it() {
    const AFTER_EXEC: &str = "HUGEPAGED_AFTER_EXEC";
    if env::var_os(AFTER_EXEC).is_some() {
        return println!("aligned: {}", anonymous_memory_is_aligned());
    }
    let lab = Lab::enter();
    for (flags, expected) in [(0, "aligned: false"), (GOVERN_ALIGN_SHMEM, "aligned: true")] {
        lab.device.govern(lab.me.pidfd(), flags).unwrap();
        let mut this_test = Command::new(env::current_exe().unwrap());
        this_test.args(["--ignored", "--nocapture", "alignment::exec_"]).env(AFTER_EXEC, "");
        let output = String::from_utf8(this_test.output().unwrap().stdout).unwrap();
        assert!(output.contains(expected), "{output}");
    }
}
