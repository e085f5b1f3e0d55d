//! Memory errors in the reserve.

use std::fs;

use crate::support::PAGE;
use crate::support::lab::Lab;
use crate::support::physical::{KPF_BUDDY, KPF_COMPOUND, KPF_HWPOISON, KPF_LRU, frame_flags};

#[test]
#[ignore = "needs the patched kernel: ./dev test --kernel"]
fn a_held_block_with_a_memory_error_loses_only_that_page() {
    let lab = Lab::enter();
    for index in [0, 1, 300] {
        let frames = lab.hold(1);
        let bad = frames.start + index;
        // The kernel marks the page, and answers that it cannot recover a page of its own.
        let path = "/sys/devices/system/memory/hard_offline_page";
        fs::write(path, (bad * PAGE as u64).to_string()).unwrap_err();
        lab.device.release(frames.clone()).unwrap();
        // This empties each CPU's own list of free pages.
        assert_eq!(lab.device.evacuate(frames.clone(), &[], 0, 0).unwrap().held, 0);

        assert_eq!(frame_flags(bad) & (KPF_HWPOISON | KPF_BUDDY | KPF_COMPOUND), KPF_HWPOISON);
        let is_back = |&frame: &u64| frame_flags(frame) & (KPF_BUDDY | KPF_LRU) != 0;
        let back = frames.filter(is_back).count();
        assert!(back > 400, "{back} pages are free, or in use again");
    }
}
