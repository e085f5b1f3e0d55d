//! Proactive compaction passes anchored blocks by.

use std::mem::offset_of;

use hugepaged_mmshim::{Device, abi};
use hugepaged_types::{Block, Frame};
use nix::errno::Errno::{EFAULT, EINVAL};

use crate::support::area::Area;
use crate::support::call::{BAD_POINTERS, Call};
use crate::support::guest::{Setting, wait_until, write};
use crate::support::lab::Lab;
use crate::support::physical::frames_of;

/// Every other page of a block, which is what compaction likes best.
fn comb(lab: &Lab) -> (Area, Vec<u64>) {
    let mut area = lab.small_pages_at(lab.hold(1));
    area.all().step_by(2).for_each(|page| area.purge(page..page + 1));
    let frames = frames_of(&lab.me, &area);
    (area, frames)
}

fn anchor(device: &Device, frames: &[u64]) {
    let block = Block::containing(Frame(frames[0]));
    device.anchor(std::slice::from_ref(&(block..Block(block.0 + 1)))).unwrap();
}

/// The scanner starts at the lowest frames, so the kernel has been past every comb by then.
fn compact_proactively_until_moved(lab: &Lab, (area, frames): &(Area, Vec<u64>)) {
    const PROACTIVENESS: &str = "/proc/sys/vm/compaction_proactiveness";
    // Leaves more free memory in small pieces than the kernel puts up with.
    let mut litter = Area::empty(300);
    litter.advise(litter.all(), libc::MADV_POPULATE_WRITE);
    litter.all().step_by(16).for_each(|page| litter.purge(page..page + 15));
    let _eager = Setting::new(PROACTIVENESS, "100");
    wait_until("proactive compaction moves pages", || {
        write(PROACTIVENESS, "100");
        frames_of(&lab.me, area) != *frames
    });
}

#[test]
#[ignore = "needs the patched kernel: ./dev test --kernel"]
fn proactive_compaction_passes_anchored_blocks_by_until_their_file_closes() {
    let (lab, other) = (Lab::enter(), Device::open().unwrap());
    let mut combs = [(); 3].map(|()| comb(&lab));
    combs.sort_by_key(|(_, frames)| frames[0]);
    let has_stayed = |(area, frames): &(Area, Vec<u64>)| frames_of(&lab.me, area) == *frames;
    anchor(&lab.device, &combs[2].1);
    anchor(&lab.device, &combs[0].1);
    anchor(&other, &combs[1].1);

    compact_proactively_until_moved(&lab, &combs[2]);
    assert!(has_stayed(&combs[0]) && has_stayed(&combs[1]));
    drop(other);
    compact_proactively_until_moved(&lab, &combs[1]);
    assert!(has_stayed(&combs[0]));
    // An operator's compaction is not proactive.
    write("/proc/sys/vm/compact_memory", "1");
    assert!(!has_stayed(&combs[0]));
}

#[test]
#[ignore = "needs the patched kernel: ./dev test --kernel"]
fn a_map_of_anchors_is_whole_words_within_memory() {
    let (lab, call) = (Lab::enter(), Call::anchor());
    let (blocks, count) = (offset_of!(abi::Anchors, blocks), offset_of!(abi::Anchors, nr_blocks));
    for nr_blocks in [1, lab.device.info().nr_gigabytes * 512 + 64, u64::MAX - 63] {
        call.with(count, nr_blocks).fails(&lab.raw, EINVAL);
    }
    for pointer in BAD_POINTERS {
        call.with(count, 64u64).with(blocks, pointer).fails(&lab.raw, EFAULT);
    }
}
