//! Memory errors under a leaf.
//!
//! Each test spoils a physical gigabyte for good, so they get a guest of their own.

use hugepaged_mmshim::abi::Status;

use crate::gigabyte::{ALL, PAGES, REGIONS};
use crate::rig::{Rig, assert_hardware_maps};
use crate::support::REGION;
use crate::support::physical::{KPF_HWPOISON, frame_flags, hard_offline};
use crate::support::sys::is_readable;

const BAD: usize = 77 * REGION + 300;

#[test]
#[ignore = "needs the patched kernel: ./dev test --kernel"]
fn a_hard_error_removes_the_leaf_and_loses_only_that_page() {
    let rig = Rig::enter();
    let memory = rig.leaf();
    assert!(is_readable(memory.address(BAD)));
    hard_offline(memory.frame(BAD).unwrap()).unwrap();

    // A stale leaf would still reach the bad frame.
    assert!(!is_readable(memory.address(BAD)));
    assert_hardware_maps(&memory, BAD + 1, "4K", BAD + 1);
    assert_eq!((memory.has_leaf(), memory.huge_regions()), (false, REGIONS - 1));
    assert_eq!(rig.attach(&memory), Status::NotHuge);
    memory.check(0..BAD);
    memory.check(BAD + 1..PAGES);
}

#[test]
#[ignore = "needs the patched kernel: ./dev test --kernel"]
fn a_soft_offline_removes_the_leaf_and_loses_nothing() {
    let rig = Rig::enter();
    let memory = rig.leaf();
    let frame = memory.frame(BAD).unwrap();
    memory.advise(BAD..BAD + 1, libc::MADV_SOFT_OFFLINE);

    assert_ne!(frame_flags(frame) & KPF_HWPOISON, 0);
    assert_ne!(memory.frame(BAD), Some(frame));
    assert_hardware_maps(&memory, BAD, "4K", BAD);
    assert_eq!((memory.has_leaf(), memory.huge_regions()), (false, REGIONS - 1));
    memory.check(ALL);
}
