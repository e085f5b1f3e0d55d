//! Move takes free frames, evicts occupants, and says why it does neither.

use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;

use hugepaged_mmshim::Device;
use hugepaged_mmshim::abi::{MOVE_EVICT, MOVE_EXCHANGE, MOVE_EXCHANGE_OWN, Move, Status};

use crate::support::area::Area;
use crate::support::guest::{Setting, meminfo_pages, number, swap_disk, vmstat};
use crate::support::lab::Lab;
use crate::support::moves::{ANY_MEANS, assert_fills_block, nothing, pages_to, region_to};
use crate::support::physical::{
    BLOCK, GIGABYTE, KPF_MLOCKED, KPF_PGTABLE, frame_flags, frames_of, hold_in,
};
use crate::support::process::Child;
use crate::support::shortage::Shortage;
use crate::support::{PAGE, REGION, sys};

#[track_caller]
fn refuses(lab: &Lab, area: &Area, item: Move, flags: u32, expected: (Status, Move)) {
    let before = frames_of(&lab.me, area);
    assert_eq!(lab.move_own(item, flags), expected);
    assert_eq!(frames_of(&lab.me, area), before);
}

#[test]
#[ignore = "needs the patched kernel: ./dev test --kernel"]
fn pages_of_either_size_move_to_free_frames_and_stay_locked() {
    let lab = Lab::enter();
    for huge in [false, true] {
        let mut area = Area::filled(huge);
        area.lock();
        let block = lab.hold(1).start;
        let item = region_to(&area, block);
        assert_eq!(lab.move_own(item, 0), (Status::Done, Move { moved: 512, ..nothing() }));
        assert_fills_block(&lab.me, &area, block);
        assert_eq!(lab.me.huge_regions(&area), huge.into());
        assert_ne!(frame_flags(block) & KPF_MLOCKED, 0);
        assert_eq!(lab.move_own(item, 0), (Status::Done, Move { in_place: 512, ..nothing() }));
        area.check_all();
    }
}

#[test]
#[ignore = "needs the patched kernel: ./dev test --kernel"]
fn only_the_present_pages_of_the_item_move() {
    let (lab, mut area) = (Lab::enter(), Area::with(0..40));
    area.purge(12..13);
    area.purge(14..15);
    area.check([14]);
    area.swap_out(16..17);
    let (before, frame) = (frames_of(&lab.me, &area), lab.hold(1).start + 101);
    let outcome = lab.move_own(pages_to(&area, 10, 10, frame), 0);
    assert_eq!(outcome, (Status::Done, Move { moved: 7, ..nothing() }));

    let after = frames_of(&lab.me, &area);
    let moved = after.iter().zip(&before).filter(|(new, old)| new != old);
    assert!(moved.map(|(new, _)| new - frame).eq([0, 1, 3, 5, 7, 8, 9]));
    area.check_all();
}

#[test]
#[ignore = "needs the patched kernel: ./dev test --kernel"]
fn large_folios_under_small_entries_are_split_and_moved() {
    let lab = Lab::enter();
    let mut remains = Area::filled(true);
    remains.purge(0..1);
    let _sizes = Setting::thp("hugepages-64kB/enabled", "always");
    let faults = "/sys/kernel/mm/transparent_hugepage/hugepages-64kB/stats/anon_fault_alloc";
    let (before, middling) = (number(faults), Area::full());
    assert!(number(faults) > before);

    for (mut area, first) in [(remains, 1), (middling, 0)] {
        let block = lab.line_up(&lab.me, &area);
        assert!(frames_of(&lab.me, &area).into_iter().eq(block + first..block + BLOCK));
        area.check_all();
    }
}

#[test]
#[ignore = "needs the patched kernel: ./dev test --kernel"]
fn page_cache_is_evicted_and_not_dropped() {
    let lab = Lab::enter();
    let (file, mut view) = (tempfile::tempfile_in("/dev/shm").unwrap(), Area::empty(1));
    file.write_all_at(&[7; PAGE], 0).unwrap();
    let disk = swap_disk();
    for file in [file, disk] {
        let (mut area, mut expected) = (Area::with(0..1), [0; PAGE]);
        view.map(0..1, libc::MAP_PRIVATE, file.as_raw_fd());
        expected.copy_from_slice(view.bytes(0));
        let frame = frames_of(&lab.me, &view)[0];
        let item = pages_to(&area, 0, 1, frame);

        let occupied = (Status::Occupied, Move { occupied: 1, ..nothing() });
        refuses(&lab, &area, item, MOVE_EXCHANGE | MOVE_EXCHANGE_OWN, occupied);
        let (status, counts) = lab.move_own(item, MOVE_EVICT);
        assert_eq!((status, counts.moved), (Status::Done, 1), "{counts:?}");
        assert!(counts.evicted >= 1);
        assert_eq!(frames_of(&lab.me, &area), [frame]);
        assert!(matches!(frames_of(&lab.me, &view)[..], [new] if new != frame));
        assert_eq!(*view.bytes(0), expected);
        area.check_all();
    }
}

#[test]
#[ignore = "needs the patched kernel: ./dev test --kernel"]
fn occupants_of_the_other_size_and_shared_ones_are_evicted_whole() {
    let lab = Lab::enter();
    for (huge, huge_occupant) in [(false, true), (true, false), (false, false), (true, true)] {
        let mut occupant = Area::filled(huge_occupant);
        let block = lab.line_up(&lab.me, &occupant);
        let sharer = (huge == huge_occupant).then(|| Child::sharing(&mut occupant));
        let mut area = Area::filled(huge);
        let item = region_to(&area, block);

        let occupied = (Status::Occupied, Move { occupied: 512, ..nothing() });
        refuses(&lab, &area, item, MOVE_EXCHANGE | MOVE_EXCHANGE_OWN, occupied);
        let evicted = Move { moved: 512, evicted: 512, ..nothing() };
        assert_eq!(lab.move_own(item, ANY_MEANS), (Status::Done, evicted));
        assert_fills_block(&lab.me, &area, block);
        assert_eq!(lab.me.huge_regions(&area), huge.into());
        assert_eq!(lab.me.huge_regions(&occupant), huge_occupant.into());
        area.check_all();
        occupant.check_all();
        sharer.into_iter().for_each(Child::finish);
    }
}

/// The first 16 MiB. Once a fault finds no block there, the rest is kept for devices.
const ZONE_DMA_END: u64 = 8 * BLOCK;

/// Faults huge pages until the allocator has none at hand.
fn use_up_free_blocks() -> Area {
    let (_lazy, mut hoard) = (Setting::thp("defrag", "never"), Area::empty(128));
    hoard.advise(hoard.all(), libc::MADV_HUGEPAGE);
    let fallbacks = vmstat("thp_fault_fallback");
    let ran_out = hoard.all().step_by(REGION).any(|page| {
        hoard.write([page]);
        vmstat("thp_fault_fallback") > fallbacks
    });
    assert!(ran_out);
    hoard
}

#[test]
#[ignore = "needs the patched kernel: ./dev test --kernel"]
fn huge_pages_are_evicted_on_a_nearly_full_guest_without_free_blocks() {
    let lab = Lab::enter();
    let mut pairs = [(); 4].map(|()| (Area::filled(false), Area::filled(true)));
    let mut ballast = Area::empty(32);
    for area in pairs.iter().flat_map(|(small, huge)| [small, huge]).chain([&ballast]) {
        area.lock();
    }
    ballast.advise(ballast.all(), libc::MADV_POPULATE_WRITE);
    let _shortage = Shortage::start();
    for page in ballast.all().step_by(128) {
        ballast.advise(page..page + 96, libc::MADV_DONTNEED_LOCKED);
    }
    let _hoard = use_up_free_blocks();
    assert!(meminfo_pages("MemFree") < meminfo_pages("MemTotal") / 18);

    let reclaimed = || vmstat("pgsteal_direct");
    let (before, mut evicted) = (reclaimed(), 0);
    for (small, huge) in &mut pairs {
        let block = frames_of(&lab.me, huge)[0];
        let (status, counts) = lab.move_own(region_to(small, block), MOVE_EVICT);
        assert_eq!(status, Status::Done, "{counts:?}");
        evicted += counts.evicted;
        assert_fills_block(&lab.me, small, block);
        assert_eq!(lab.me.huge_regions(huge), 1);
        assert!(frames_of(&lab.me, huge)[0] >= ZONE_DMA_END, "it took the lowmem reserve");
        small.check_all();
        huge.check_all();
    }
    assert!(evicted > 4 * 512, "no block had to be emptied");
    assert_eq!(reclaimed(), before);
}

#[test]
#[ignore = "needs the patched kernel: ./dev test --kernel"]
fn a_pin_on_either_side_is_reported() {
    let lab = Lab::enter();
    for (huge, pages) in [(false, 1), (true, 512)] {
        let (area, other) = (Area::filled(huge), Area::filled(huge));
        let _pin = sys::pin(&area, 0);
        let pinned = (Status::Pinned, Move { pinned: pages, ..nothing() });
        for (source, frame) in [
            (&area, lab.hold(1).start),
            (&area, frames_of(&lab.me, &other)[0]),
            (&other, frames_of(&lab.me, &area)[0]),
        ] {
            refuses(&lab, source, pages_to(source, 0, pages, frame), ANY_MEANS, pinned);
        }
    }
}

#[test]
#[ignore = "needs the patched kernel: ./dev test --kernel"]
fn the_kernels_frames_and_another_reserve_are_unmovable_and_spoil_their_blocks() {
    let (lab, small, huge) = (Lab::enter(), Area::filled(false), Area::filled(true));
    let rival = Device::open().unwrap();
    let theirs = hold_in(&rival, 0, 1).start;
    let mut tables = Area::empty(2048);
    tables.check(tables.all().step_by(REGION));
    let is_a_table = |&frame: &u64| frame_flags(frame) & KPF_PGTABLE != 0;
    let table = (0..2 * GIGABYTE).step_by(61).find(is_a_table).unwrap();

    let unmovable = |pages| (Status::Unmovable, Move { unmovable: pages, ..nothing() });
    for frame in [0, table, theirs, 1 << 40, u64::MAX] {
        refuses(&lab, &small, pages_to(&small, 0, 1, frame), ANY_MEANS, unmovable(1));
        refuses(&lab, &huge, region_to(&huge, frame / BLOCK * BLOCK), ANY_MEANS, unmovable(512));
    }

    let gigabytes = lab.device.gigabytes().unwrap();
    let spoilt = |frame: u64| {
        let block = usize::try_from(frame / BLOCK).unwrap();
        gigabytes[block / 512].spoilt[block % 512 / 64] >> (block % 64) & 1 == 1
    };
    let frames = [0, table, theirs, frames_of(&lab.me, &huge)[0]];
    assert_eq!(frames.map(spoilt), [true, true, false, false]);
}

#[test]
#[ignore = "needs the patched kernel: ./dev test --kernel"]
fn shared_pages_stay_until_they_are_written() {
    let lab = Lab::enter();
    for huge in [true, false] {
        let mut area = Area::filled(huge);
        let (sharer, block) = (Child::sharing(&mut area), lab.hold(1).start);
        let item = region_to(&area, block);
        refuses(&lab, &area, item, ANY_MEANS, (Status::Shared, Move { shared: 512, ..nothing() }));
        if !huge {
            area.write(0..12);
            let counts = Move { moved: 12, shared: 500, ..nothing() };
            assert_eq!(lab.move_own(item, 0), (Status::Shared, counts));
        }
        sharer.finish();
        assert_eq!(lab.move_own(item, MOVE_EVICT).0, Status::Done);
        area.check_all();
    }
}

#[test]
#[ignore = "needs the patched kernel: ./dev test --kernel"]
fn some_items_are_refused_whole() {
    let (lab, huge, watched) = (Lab::enter(), Area::filled(true), Area::full());
    let (mut cut, mut shared) = (Area::full(), Area::empty(1));
    let _watcher = sys::register_userfaultfd(&watched);
    cut.protect(0..1, libc::PROT_READ);
    shared.map(shared.all(), libc::MAP_SHARED | libc::MAP_ANONYMOUS, -1);
    shared.write(0..2);

    let block = lab.hold(1).start;
    for (area, status) in [
        (&huge, Status::AlreadyHuge),
        (&watched, Status::Userfaultfd),
        (&cut, Status::Unmapped),
        (&shared, Status::Unsuitable),
    ] {
        refuses(&lab, area, pages_to(area, 0, 2, block), ANY_MEANS, (status, nothing()));
    }
    assert_eq!(lab.me.huge_regions(&huge), 1);
}

#[test]
#[ignore = "needs the patched kernel: ./dev test --kernel"]
fn no_page_moves_into_what_a_low_zone_reserves_for_devices() {
    const IN_ZONE_DMA: u64 = 5 * BLOCK;
    let lab = Lab::enter();
    for huge in [false, true] {
        let area = Area::filled(huge);
        let item = region_to(&area, IN_ZONE_DMA);
        let all_of_it = Setting::new("/proc/sys/vm/lowmem_reserve_ratio", "1");
        refuses(
            &lab,
            &area,
            item,
            ANY_MEANS,
            (Status::Occupied, Move { occupied: 512, ..nothing() }),
        );
        drop(all_of_it);
        let _none = Setting::new("/proc/sys/vm/lowmem_reserve_ratio", "0");
        assert_eq!(lab.move_own(item, ANY_MEANS).0, Status::Done);
    }
}
