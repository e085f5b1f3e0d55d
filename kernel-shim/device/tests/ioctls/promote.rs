//! Promote makes a huge page, or gives the real reason why not.

use std::os::fd::AsRawFd;

use hugepaged_mmshim::abi::{Item, PROMOTE_NO_RECLAIM, Status};
use nix::sys::prctl::set_thp_disable;

use crate::support::area::Area;
use crate::support::guest::{Setting, THP_MODES, vmstat};
use crate::support::lab::{Lab, lenient, outcome, strict};
use crate::support::process::Child;
use crate::support::{PAGE, REGION, sys};

#[track_caller]
fn refuses(lab: &Lab, area: &Area, item: Item, status: Status) {
    let resident = lab.me.pages(area, "Rss");
    assert_eq!(lab.promote(item), (status, 0));
    assert_eq!((lab.me.huge_regions(area), lab.me.pages(area, "Rss")), (0, resident));
}

#[track_caller]
fn promotes(lab: &Lab, area: &mut Area, item: Item, holes: u16) {
    assert_eq!(lab.promote(item), (Status::Done, holes));
    assert_eq!(lab.me.huge_regions(area), 1);
    area.check_all();
}

#[test]
#[ignore = "needs the patched kernel: ./dev test --kernel"]
fn it_works_whatever_the_hosts_mode() {
    let lab = Lab::enter();
    for mode in THP_MODES {
        for flags in [0, PROMOTE_NO_RECLAIM] {
            let mut area = Area::with(0..500);
            let _mode = Setting::thp("enabled", mode);
            let allocated = vmstat("thp_collapse_alloc");
            assert_eq!(lab.promote_in(&lab.me, lenient(area.start()), flags), (Status::Done, 12));
            assert!(vmstat("thp_collapse_alloc") > allocated);
            assert_eq!(lab.me.huge_regions(&area), 1);
            assert_eq!(lab.promote(strict(area.start())), (Status::AlreadyHuge, 0));
            area.check_all();
        }
    }
}

#[test]
#[ignore = "needs the patched kernel: ./dev test --kernel"]
fn each_item_of_a_batch_gets_its_own_status() {
    let (lab, mut area) = (Lab::enter(), Area::empty(4));
    let child = Child::paused(|parent| {
        area.write((0..10).chain(2 * REGION..3 * REGION + 2));
        parent.pause();
        area.check_all();
    });
    let at = |region| area.region(region);
    let items = [lenient(at(3)), strict(at(0)), lenient(at(1)), strict(at(2)), strict(at(3))];
    let mut items = items.map(|item| Item { status: 999, pages: 999, ..item });
    lab.device.promote(child.pidfd(), &mut items, 0).unwrap();
    let expected = [
        (Status::Done, 510),
        (Status::TooManyHoles, 0),
        (Status::Unmapped, 0),
        (Status::Done, 0),
        (Status::AlreadyHuge, 0),
    ];
    assert_eq!(items.each_ref().map(outcome), expected);
    assert_eq!((child.huge_regions(&area), lab.me.pages(&area, "Rss")), (2, 0));
    child.finish();
}

#[test]
#[ignore = "needs the patched kernel: ./dev test --kernel"]
fn the_limit_on_holes_is_exact_and_counts_the_zero_page() {
    let (lab, mut area) = (Lab::enter(), Area::with(0..412));
    area.check(412..450);
    let item = strict(area.start());
    refuses(&lab, &area, Item { max_holes: 99, ..item }, Status::TooManyHoles);
    promotes(&lab, &mut area, Item { max_holes: 100, ..item }, 100);
}

#[test]
#[ignore = "needs the patched kernel: ./dev test --kernel"]
fn the_limit_on_shared_pages_is_exact() {
    let (lab, mut area) = (Lab::enter(), Area::full());
    let child = Child::sharing(&mut area);
    area.write(100..REGION);
    let item = strict(area.start());
    refuses(&lab, &area, Item { max_shared: 99, ..item }, Status::Shared);
    promotes(&lab, &mut area, Item { max_shared: 100, ..item }, 0);
    area.write(0..REGION);
    child.finish();
}

#[test]
#[ignore = "needs the patched kernel: ./dev test --kernel"]
fn a_wholly_shared_region_is_copied_if_allowed() {
    let (lab, mut area) = (Lab::enter(), Area::full());
    let child = Child::sharing(&mut area);
    let item = lenient(area.start());
    refuses(&lab, &area, Item { max_shared: 511, ..item }, Status::Shared);
    promotes(&lab, &mut area, item, 0);
    assert_eq!(child.huge_regions(&area), 0);
    area.write(0..REGION);
    child.finish();
}

#[test]
#[ignore = "needs the patched kernel: ./dev test --kernel"]
fn pages_left_write_protected_by_a_fork_are_promoted() {
    let (lab, mut area) = (Lab::enter(), Area::full());
    Child::idle().finish();
    let item = strict(area.start());
    promotes(&lab, &mut area, item, 0);
}

#[test]
#[ignore = "needs the patched kernel: ./dev test --kernel"]
fn it_never_swaps_in() {
    let (lab, mut area) = (Lab::enter(), Area::full());
    let item = lenient(area.start());
    for swapped in [1, REGION] {
        area.swap_out(0..swapped);
        refuses(&lab, &area, item, Status::Swapped);
        assert_eq!(lab.me.pages(&area, "Swap"), swapped);
    }
    area.check_all();
}

#[test]
#[ignore = "needs the patched kernel: ./dev test --kernel"]
fn a_pinned_page_stays_where_it_is() {
    let (lab, mut area) = (Lab::enter(), Area::full());
    let item = strict(area.start());
    let pipe = sys::pin(&area, 300);
    refuses(&lab, &area, item, Status::Pinned);
    drop(pipe);
    promotes(&lab, &mut area, item, 0);
}

#[test]
#[ignore = "needs the patched kernel: ./dev test --kernel"]
fn an_empty_or_partly_mapped_region_is_unmapped() {
    let (lab, mut area) = (Lab::enter(), Area::empty(1));
    let item = lenient(area.start());
    refuses(&lab, &area, item, Status::Unmapped);
    area.check(0..10);
    refuses(&lab, &area, item, Status::Unmapped);
    area.write(0..10);
    area.advise(100..REGION, libc::MADV_DONTFORK);
    refuses(&lab, &area, item, Status::Unmapped);
    area.unmap(100..REGION);
    refuses(&lab, &area, item, Status::Unmapped);
    area.unmap(0..100);
    refuses(&lab, &area, item, Status::Unmapped);
}

#[test]
#[ignore = "needs the patched kernel: ./dev test --kernel"]
fn shared_and_file_mappings_are_unsuitable() {
    let (lab, mut area) = (Lab::enter(), Area::empty(1));
    let file = tempfile::tempfile_in("/dev/shm").unwrap();
    file.set_len((REGION * PAGE) as u64).unwrap();
    let fd = file.as_raw_fd();
    for (flags, fd) in [(libc::MAP_SHARED | libc::MAP_ANONYMOUS, -1), (libc::MAP_PRIVATE, fd)] {
        area.map(0..REGION, flags, fd);
        area.write(0..10);
        refuses(&lab, &area, lenient(area.start()), Status::Unsuitable);
        assert_eq!(lab.demote(area.start()), (Status::Unsuitable, 0));
    }
}

#[test]
#[ignore = "needs the patched kernel: ./dev test --kernel"]
fn it_respects_madv_nohugepage() {
    let (lab, mut area) = (Lab::enter(), Area::full());
    area.advise(0..REGION, libc::MADV_NOHUGEPAGE);
    refuses(&lab, &area, strict(area.start()), Status::Nohugepage);
}

#[test]
#[ignore = "needs the patched kernel: ./dev test --kernel"]
fn it_respects_pr_set_thp_disable() {
    let (lab, mut area) = (Lab::enter(), Area::empty(1));
    let mut child = Child::paused(|parent| {
        area.write(0..REGION);
        for disabled in [true, false] {
            set_thp_disable(disabled).unwrap();
            parent.pause();
        }
        area.check_all();
    });
    assert_eq!(lab.promote_in(&child, strict(area.start()), 0), (Status::ThpDisabled, 0));
    assert_eq!(child.huge_regions(&area), 0);
    child.step();
    assert_eq!(lab.promote_in(&child, strict(area.start()), 0), (Status::Done, 0));
    child.finish();
}

#[test]
#[ignore = "needs the patched kernel: ./dev test --kernel"]
fn it_fills_no_hole_that_userfaultfd_watches() {
    let (lab, mut area) = (Lab::enter(), Area::with(0..500));
    let item = lenient(area.start());
    let handler = sys::register_userfaultfd(&area);
    refuses(&lab, &area, item, Status::Userfaultfd);
    drop(handler);
    promotes(&lab, &mut area, item, 12);
}

#[test]
#[ignore = "needs the patched kernel: ./dev test --kernel"]
fn a_read_only_mapping_is_refused() {
    let (lab, mut area) = (Lab::enter(), Area::full());
    area.protect(0..REGION, libc::PROT_READ);
    refuses(&lab, &area, strict(area.start()), Status::ReadOnly);
}

#[test]
#[ignore = "needs the patched kernel: ./dev test --kernel"]
fn locked_memory_stays_locked() {
    let (lab, mut area) = (Lab::enter(), Area::full());
    area.lock();
    let item = strict(area.start());
    promotes(&lab, &mut area, item, 0);
    assert_eq!(lab.me.pages(&area, "Locked"), REGION);
}
