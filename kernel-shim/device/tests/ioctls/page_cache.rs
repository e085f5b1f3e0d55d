//! Move takes the pages of shared memory and files, whoever maps them.

use std::fs::File;
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;

use hugepaged_mmshim::abi::{MOVE_EVICT, MOVE_PAGE_CACHE, Move, Status};
use nix::sys::memfd::{MFdFlags, memfd_create};

use crate::support::area::Area;
use crate::support::disk::Disk;
use crate::support::guest::Setting;
use crate::support::lab::Lab;
use crate::support::moves::{ANY_MEANS, assert_fills_block, nothing, pages_to, region_to};
use crate::support::physical::frames_of;
use crate::support::process::Child;
use crate::support::{PAGE, REGION, sys};

const FLAGS: u32 = MOVE_PAGE_CACHE | ANY_MEANS;

fn mapping(file: &File) -> Area {
    file.set_len((REGION * PAGE) as u64).unwrap();
    let mut area = Area::empty(1);
    area.map(area.all(), libc::MAP_SHARED, file.as_raw_fd());
    area
}

fn segment() -> File {
    memfd_create(c"segment", MFdFlags::empty()).unwrap().into()
}

#[test]
#[ignore = "needs the patched kernel: ./dev test --kernel"]
fn dirty_pages_move_for_every_mapper_and_those_in_the_way_are_evicted() {
    let (lab, disk) = (Lab::enter(), Disk::new());
    for file in [segment(), disk.create("data")] {
        let mut area = mapping(&file);
        area.write_unique(area.all());
        let mut sharer = Child::paused(|parent| {
            area.check_all();
            parent.pause();
            area.check_all();
            parent.pause();
        });
        let mut occupant = Area::filled(false);
        let block = lab.line_up(&lab.me, &occupant);
        assert_eq!(lab.move_own(region_to(&area, block), ANY_MEANS).0, Status::Unsuitable);
        assert_eq!(lab.move_own(region_to(&occupant, block), FLAGS).0, Status::Unsuitable);
        assert_eq!(lab.move_own(region_to(&area, block), MOVE_PAGE_CACHE).0, Status::Occupied);

        let moved = Move { moved: 512, evicted: 512, ..nothing() };
        assert_eq!(lab.move_own(region_to(&area, block), FLAGS), (Status::Done, moved));
        sharer.step();
        assert_fills_block(&sharer, &area, block);
        occupant.check_all();

        // From the disk, if there is one.
        drop(sharer);
        file.sync_all().unwrap();
        area.advise(area.all(), libc::MADV_DONTNEED);
        crate::support::guest::write("/proc/sys/vm/drop_caches", "1");
        area.check_all();
    }
}

#[test]
#[ignore = "needs the patched kernel: ./dev test --kernel"]
fn pages_that_nobody_maps_move_too_and_no_hole_is_filled() {
    let (lab, file) = (Lab::enter(), segment());
    let (mut area, block) = (mapping(&file), lab.hold(1).start);
    file.write_all_at(&[7; 100 * PAGE], 50 * PAGE as u64).unwrap();
    let moved = Move { moved: 100, ..nothing() };
    assert_eq!(lab.move_own(region_to(&area, block), FLAGS), (Status::Done, moved));
    assert_eq!(std::os::unix::fs::MetadataExt::blocks(&file.metadata().unwrap()), 100 * 8);
    assert!((50..150).all(|page| area.bytes(page) == [7; PAGE]));
    assert!(frames_of(&lab.me, &area).into_iter().eq(block + 50..block + 150));

    let _pin = sys::pin(&area, 60);
    let (status, counts) = lab.move_own(region_to(&area, lab.hold(1).start), FLAGS);
    assert_eq!((status, counts.moved, counts.pinned), (Status::Pinned, 99, 1));
}

#[test]
#[ignore = "needs the patched kernel: ./dev test --kernel"]
fn large_folios_move_whole_or_not_at_all() {
    let lab = Lab::enter();
    for (size, pages) in [("64kB", 16), ("2048kB", 512)] {
        let _large = Setting::thp(&format!("hugepages-{size}/shmem_enabled"), "always");
        let (mut area, mut occupant) = (Area::empty(1), Area::filled(false));
        area.map(area.all(), libc::MAP_SHARED | libc::MAP_ANONYMOUS, -1);
        area.write_unique(area.all());
        let (before, block) = (frames_of(&lab.me, &area), lab.line_up(&lab.me, &occupant));
        for part in [pages_to(&area, 0, pages - 1, block), pages_to(&area, 1, pages - 1, block + 1)]
        {
            assert_eq!(lab.move_own(part, FLAGS).0, Status::AlreadyHuge);
        }
        assert_eq!(frames_of(&lab.me, &area), before);

        let flags = MOVE_PAGE_CACHE | MOVE_EVICT;
        let moved = Move { moved: 512, evicted: 512, ..nothing() };
        assert_eq!(lab.move_own(region_to(&area, block), flags), (Status::Done, moved));
        area.check_all();
        occupant.check_all();
        assert_fills_block(&lab.me, &area, block);
        assert_eq!(lab.me.pages(&area, "ShmemPmdMapped"), if pages == 512 { REGION } else { 0 });
    }
}
