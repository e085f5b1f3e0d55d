//! Memory errors in the reserve, and in a process's pages.

use hugepaged_mmshim::abi::{Move, PLACE_CLAIM, SCAN_ZEROES, Status};

use crate::support::area::Area;
use crate::support::lab::{Lab, lenient};
use crate::support::moves::{ANY_MEANS, nothing, region_to};
use crate::support::physical::{
    BLOCK, KPF_BUDDY, KPF_COMPOUND, KPF_HWPOISON, KPF_LRU, frame_flags, frames_of, hard_offline,
};
use crate::support::sys::{drain_lru_batches, is_readable};
use crate::support::{PAGE, REGION};

#[test]
#[ignore = "needs the patched kernel: ./dev test --kernel"]
fn a_held_block_with_a_memory_error_loses_only_that_page() {
    let lab = Lab::enter();
    for index in [0, 1, 300] {
        let frames = lab.hold(1);
        let bad = frames.start + index;
        // The kernel marks the page, and answers that it cannot recover a page of its own.
        hard_offline(bad).unwrap_err();
        lab.device.release(frames.clone()).unwrap();
        // This empties each CPU's own list of free pages.
        assert_eq!(lab.device.evacuate(frames.clone(), &[], 0, 0).unwrap().held, 0);

        assert_eq!(frame_flags(bad) & (KPF_HWPOISON | KPF_BUDDY | KPF_COMPOUND), KPF_HWPOISON);
        let is_back = |&frame: &u64| frame_flags(frame) & (KPF_BUDDY | KPF_LRU) != 0;
        let back = frames.filter(is_back).count();
        assert!(back > 400, "{back} pages are free, or in use again");
    }
}

const LOST: usize = 300;

/// Returns a former huge page whose page `LOST` had a memory error, and its block.
fn damaged_region(lab: &Lab) -> (Area, u64) {
    let frames = lab.hold(1);
    let area = lab.huge_pages_at(frames.clone());
    drain_lru_batches();
    hard_offline(frames.start + LOST as u64).unwrap();
    (area, frames.start)
}

#[test]
#[ignore = "needs the patched kernel: ./dev test --kernel"]
fn a_lost_page_is_never_taken_for_a_hole() {
    let lab = Lab::enter();
    let (mut area, _) = damaged_region(&lab);
    assert_eq!(lab.scan_one(&area, SCAN_ZEROES).present, 511);

    let (item, block) = (lenient(area.start()), lab.hold(1).start);
    assert_eq!(lab.promote(item), (Status::Poisoned, 0));
    assert_eq!(lab.place(item, block), (Status::Poisoned, 0));
    let moved = lab.move_own(region_to(&area, block), ANY_MEANS);
    assert_eq!(moved, (Status::Done, Move { moved: 511, ..nothing() }));
    // The rest now lies in place, where a claim would promote it with no copy.
    assert_eq!(lab.place_in(&lab.me, item, block, PLACE_CLAIM), (Status::Poisoned, 0));

    assert!(!is_readable(area.start() + (LOST * PAGE) as u64));
    area.check((0..REGION).filter(|&page| page != LOST));
}

#[test]
#[ignore = "needs the patched kernel: ./dev test --kernel"]
fn no_page_is_put_on_a_poisoned_frame() {
    let lab = Lab::enter();
    let (mut huge, mut small) = (Area::filled(true), Area::filled(false));
    let (mut occupant, block) = damaged_region(&lab);
    let step = lab.device.evacuate(block..block + BLOCK, &[], 1 << 16, 0).unwrap();
    assert_eq!((step.status.into(), step.held), (Status::Unmovable, 0));
    for area in [&huge, &small] {
        let claimed = lab.place_in(&lab.me, lenient(area.start()), block, PLACE_CLAIM);
        assert_eq!(claimed, (Status::Unmovable, 0));
    }

    let refused = Move { unmovable: 512, ..nothing() };
    assert_eq!(lab.move_own(region_to(&huge, block), ANY_MEANS), (Status::Unmovable, refused));
    let (status, counts) = lab.move_own(region_to(&small, block), ANY_MEANS);
    assert_eq!((status, counts.unmovable), (Status::Unmovable, 1), "{counts:?}");
    let misplaced = |&(page, frame): &(usize, u64)| frame != block + page as u64;
    let left = frames_of(&lab.me, &small).into_iter().enumerate().filter(misplaced);
    assert_eq!(left.map(|(page, _)| page).collect::<Vec<_>>(), [LOST]);

    huge.check_all();
    small.check_all();
    occupant.check((0..REGION).filter(|&page| page != LOST));
}
