//! Place makes a held block a region's huge page, from whatever the region was.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::thread;

use hugepaged_mmshim::Device;
use hugepaged_mmshim::abi::{Item, PROMOTE_NO_RECLAIM, Status};

use crate::support::area::Area;
use crate::support::cgroup::Cgroup;
use crate::support::guest::{counter, vmstat, wait_until, write};
use crate::support::lab::{Lab, lenient, strict};
use crate::support::physical::{BLOCK, block_around, frames_of, held_pages, hold_in};
use crate::support::process::Child;
use crate::support::{PAGE, REGION, sys};

#[track_caller]
fn places(lab: &Lab, area: &mut Area, frames: &Range<u64>, holes: u16) {
    let (item, held) = (lenient(area.start()), held_pages());
    assert_eq!(lab.place(item, frames.start), (Status::Done, holes));
    assert!(frames_of(&lab.me, area).into_iter().eq(frames.clone()));
    assert_eq!((lab.me.huge_regions(area), held_pages()), (1, held - REGION));
    assert_eq!(lab.place(item, frames.start), (Status::AlreadyHuge, 0));
    area.check_all();
}

#[track_caller]
fn refuses(lab: &Lab, area: &Area, item: Item, frames: &Range<u64>, status: Status) {
    let before = frames_of(&lab.me, area);
    assert_eq!(lab.place(item, frames.start), (status, 0));
    assert_eq!((frames_of(&lab.me, area), lab.stock(frames).0), (before, 1));
}

fn zero_pages(advice: i32) -> Area {
    let mut area = Area::empty(1);
    area.advise(area.all(), advice);
    area.check(0..10);
    area
}

#[test]
#[ignore = "needs the patched kernel: ./dev test --kernel"]
fn any_region_lands_on_the_block_with_zeroes_in_its_holes() {
    let lab = Lab::enter();
    for max_zeroed in [0, 1] {
        for (mut area, holes) in [
            (Area::full(), 0),
            (Area::with(100..200), 412),
            (Area::with(100..200).collapsed(), 0),
            (Area::empty(1), 512),
            (zero_pages(libc::MADV_NORMAL), 512),
            (zero_pages(libc::MADV_HUGEPAGE), 512),
        ] {
            let frames = lab.hold_soiled(1);
            lab.device.zero(frames.clone(), max_zeroed).unwrap();
            let zeroed = vmstat("thp_reserve_zeroed_alloc");
            places(&lab, &mut area, &frames, holes);
            assert!(
                holes == 0 || vmstat("thp_reserve_zeroed_alloc") == zeroed + max_zeroed as usize
            );
        }
    }
}

#[test]
#[ignore = "needs the patched kernel: ./dev test --kernel"]
fn a_half_zeroed_range_gives_only_zeroes() {
    let (lab, mut area) = (Lab::enter(), Area::empty(6));
    let frames = lab.hold_soiled(6);
    assert_eq!(lab.stock(&frames), (6, 0));
    for (max_blocks, zeroed) in [(1, 1), (2, 3)] {
        assert_eq!(lab.device.zero(frames.clone(), max_blocks).unwrap().zeroed, zeroed);
    }
    lab.place_all(&area, frames);
    area.check_zeroes(area.all());
}

#[test]
#[ignore = "needs the patched kernel: ./dev test --kernel"]
fn only_the_callers_own_fixed_blocks_are_held() {
    let (lab, area, rival) = (Lab::enter(), Area::full(), Device::open().unwrap());
    let (theirs, released) = (hold_in(&rival, 0, 1), lab.hold(1));
    lab.device.release(released.clone()).unwrap();
    for frame in [0, theirs.start, released.start, 1 << 40, 0u64.wrapping_sub(BLOCK)] {
        assert_eq!(lab.place(lenient(area.start()), frame), (Status::NotHeld, 0));
    }
    assert_eq!(lab.me.huge_regions(&area), 0);
}

#[test]
#[ignore = "needs the patched kernel: ./dev test --kernel"]
fn promotes_limits_apply_and_a_refusal_keeps_the_block() {
    let lab = Lab::enter();
    let frames = lab.hold(1);
    let (empty, mut area) = (Area::empty(1), Area::with(0..500));
    let item = lenient(area.start());
    let nearly = Item { max_holes: 511, ..lenient(empty.start()) };
    refuses(&lab, &empty, nearly, &frames, Status::TooManyHoles);
    refuses(&lab, &area, Item { max_holes: 11, ..item }, &frames, Status::TooManyHoles);
    refuses(&lab, &area, lenient(0), &frames, Status::Unmapped);

    let child = Child::sharing(&mut area);
    refuses(&lab, &area, Item { max_shared: 499, ..item }, &frames, Status::Shared);
    child.finish();
    let handler = sys::register_userfaultfd(&area);
    refuses(&lab, &area, item, &frames, Status::Userfaultfd);
    drop(handler);
    area.swap_out(0..1);
    refuses(&lab, &area, item, &frames, Status::Swapped);
    area.protect(area.all(), libc::PROT_READ);
    refuses(&lab, &area, item, &frames, Status::ReadOnly);
    area.advise(area.all(), libc::MADV_NOHUGEPAGE);
    refuses(&lab, &area, item, &frames, Status::Nohugepage);
}

#[test]
#[ignore = "needs the patched kernel: ./dev test --kernel"]
fn a_shared_huge_page_stays_where_it_is() {
    let (lab, mut area) = (Lab::enter(), Area::full().collapsed());
    let frames = lab.hold(1);
    let child = Child::sharing(&mut area);
    refuses(&lab, &area, lenient(area.start()), &frames, Status::Shared);
    child.finish();
    places(&lab, &mut area, &frames, 0);
}

#[test]
#[ignore = "needs the patched kernel: ./dev test --kernel"]
fn a_block_gives_only_zeroes_after_a_pinned_region_refused_it() {
    let lab = Lab::enter();
    for (area, huge) in [(Area::full(), 0), (Area::full().collapsed(), 1)] {
        let frames = lab.hold_soiled(1);
        lab.device.zero(frames.clone(), 1).unwrap();
        let _pipe = sys::pin(&area, 300);
        refuses(&lab, &area, strict(area.start()), &frames, Status::Pinned);
        assert_eq!(lab.me.huge_regions(&area), huge);
        places(&lab, &mut Area::empty(1), &frames, 512);
    }
}

#[test]
#[ignore = "needs the patched kernel: ./dev test --kernel"]
fn the_target_pays_and_a_full_cgroup_kills_nobody() {
    let (lab, mut area, cgroup) = (Lab::enter(), Area::empty(2), Cgroup::create());
    let child = cgroup.fill(&mut area, 0);
    let frames = lab.hold(3);
    let place = |region, block, flags| {
        lab.place_in(&child, lenient(area.region(region)), frames.start + block * BLOCK, flags)
    };
    for flags in [PROMOTE_NO_RECLAIM, 0] {
        assert_eq!([place(0, 0, flags), place(1, 1, flags)], [(Status::CgroupFull, 0); 2]);
    }
    assert_eq!((lab.stock(&frames).0, counter(&cgroup.file("memory.events"), "oom")), (3, 0));

    write(&cgroup.file("memory.max"), "max");
    let (usage, huge_page) = (cgroup.usage(), REGION * PAGE);
    let outcomes = [place(0, 0, 0), place(1, 1, 0), place(0, 2, 0)];
    assert_eq!(outcomes, [(Status::Done, 511), (Status::Done, 512), (Status::Done, 0)]);
    assert_eq!(cgroup.stat("anon_thp"), 2 * huge_page);
    // Each CPU keeps a small stock of charges.
    assert!(cgroup.usage().abs_diff(usage + 2 * huge_page) < huge_page / 2);
    child.finish();
}

#[test]
#[ignore = "needs the patched kernel: ./dev test --kernel"]
#[allow(unsafe_code)]
fn no_write_is_lost_while_a_region_moves_about() {
    let (lab, area) = (Lab::enter(), Area::empty(1));
    // SAFETY: the area outlives the slice, and nothing else here touches its bytes.
    let words: &[AtomicU64] =
        unsafe { std::slice::from_raw_parts(area.pointer(0).cast(), REGION * PAGE / 8) };
    let counters = |writer: usize| words.iter().skip(writer).step_by(PAGE / 8);
    let rounds = thread::scope(|scope| {
        // Dropped by a panic too, so the writers always stop.
        let moving = Arc::new(());
        let writers = [0, 1].map(|writer| {
            let moving = Arc::downgrade(&moving);
            scope.spawn(move || {
                let mut rounds = 0;
                while moving.strong_count() > 0 {
                    counters(writer).for_each(|word| _ = word.fetch_add(1, Relaxed));
                    rounds += 1;
                }
                rounds
            })
        });
        for turn in 0..30 {
            let frame = lab.hold(1).start;
            wait_until("the region is placed", || {
                lab.place(lenient(area.start()), frame).0 == Status::Done
            });
            if turn % 3 > 0 {
                lab.demote(area.start());
            }
            if turn % 2 > 0 {
                lab.device.evacuate(block_around(frame), &[1], 512, 0).unwrap();
            }
        }
        drop(moving);
        writers.map(|writer| writer.join().unwrap())
    });
    for (index, word) in words.iter().enumerate() {
        let expected = rounds.get(index % (PAGE / 8)).copied().unwrap_or(0);
        assert_eq!(word.load(Relaxed), expected, "word {index}");
    }
}
