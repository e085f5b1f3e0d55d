//! Neither the reserve nor the pool keeps memory from going offline, outside `ZONE_MOVABLE` too.

use std::fs;
use std::ops::Range;

use crate::support::PAGE;
use crate::support::guest::{read, write};
use crate::tables::Tables;

const MEMORY: &str = "/sys/devices/system/memory";

/// Takes the memory block of these frames offline and back, if it can.
fn cycle(frames: &Range<u64>) -> bool {
    let state = format!("{MEMORY}/memory{}/state", frames.start / (frames.end - frames.start));
    let is_offline = fs::write(&state, "offline").is_ok();
    if is_offline {
        write(&state, "online_kernel");
    }
    is_offline
}

/// The last node's memory blocks that hold nothing of the kernel's.
fn removable(lab: &Tables) -> Vec<Range<u64>> {
    let size = u64::from_str_radix(read(&format!("{MEMORY}/block_size_bytes")).trim(), 16).unwrap();
    let frames = size / PAGE as u64;
    let entries = fs::read_dir(format!("/sys/devices/system/node/node{}", lab.far)).unwrap();
    let number = |it: fs::DirEntry| it.file_name().to_str()?.strip_prefix("memory")?.parse().ok();
    let blocks = entries.flatten().filter_map(number).map(|it: u64| it * frames..(it + 1) * frames);
    let removable = Vec::from_iter(blocks.filter(cycle));
    assert_ne!(removable, []);
    removable
}

#[test]
#[ignore = "needs the patched kernel: ./dev test --kernel"]
fn memory_with_held_blocks_goes_offline() {
    let lab = Tables::enter();
    let frames = removable(&lab).remove(0);
    assert!(lab.device.evacuate(frames.clone(), &[], 0, 0).unwrap().held > 0);
    assert!(cycle(&frames));
    assert_eq!(lab.stock(&frames), (0, 0));
}

#[test]
#[ignore = "needs the patched kernel: ./dev test --kernel"]
fn memory_with_unused_blocks_of_the_pool_goes_offline() {
    let lab = Tables::enter();
    let removable = removable(&lab);
    let is_pooled = |frames: &&Range<u64>| {
        lab.device.pool().unwrap().iter().any(|block| frames.contains(&block.frame))
    };
    let grow = |blocks| {
        assert_eq!(lab.device.resize_pool(lab.far.into(), blocks).unwrap(), blocks);
        removable.iter().find(is_pooled)
    };
    let frames = (1..).find_map(grow).unwrap();
    assert!(cycle(frames));
    assert!(!is_pooled(&frames));
}
