//! A fault takes 1 GiB from the reserve, else 2 MiB, else 4 KiB.

use std::sync::Barrier;
use std::thread;

use hugepaged_mmshim::abi::{GIGABYTE_MAPPED, GOVERN_FAULT_GIGANTIC};

use crate::rig::{
    NODE, PAGES, area_with_a_gigabyte, faulting_on, hold_gigabyte, hold_zeroed_gigabyte,
};
use crate::support::area::{Area, READ_WRITE};
use crate::support::cgroup::Cgroup;
use crate::support::guest::{Setting, counter, vmstat, write};
use crate::support::lab::Lab;
use crate::support::physical::{block_around, frames_of, gigabyte, held_pages};
use crate::support::process::{Child, Process};
use crate::support::{PAGE, REGION};

/// The pages under a leaf, and all that are resident.
fn mapped(area: &Area) -> (usize, usize) {
    let me = Process::current();
    (me.pages(area, "AnonPudMapped"), me.pages(area, "Rss"))
}

/// One write to a new gigabyte.
fn first_touch(lab: &Lab) -> (usize, usize) {
    let (mut area, pages) = area_with_a_gigabyte();
    faulting_on(lab, NODE, || area.write([pages.start + PAGES / 3]));
    mapped(&area)
}

#[test]
#[ignore = "needs the patched kernel: ./dev test --kernel"]
fn a_soiled_gigabyte_is_taken_only_once_it_is_all_zero() {
    let lab = Lab::enter();
    let number = hold_gigabyte(&lab);
    let frames = gigabyte(number);
    lab.soil(frames.clone());
    let [taken, missed] = ["thp_pud_fault_alloc", "thp_pud_fault_fallback"].map(vmstat);
    for (max_blocks, zeroed) in [(256, 256), (255, 511)] {
        lab.device.zero(frames.clone(), max_blocks).unwrap();
        assert_eq!((first_touch(&lab), lab.stock(&frames)), ((0, REGION), (512, zeroed)));
    }
    assert_eq!(vmstat("thp_pud_fault_fallback"), missed + 2);

    lab.device.zero(frames.clone(), 1).unwrap();
    let (mut area, pages) = area_with_a_gigabyte();
    faulting_on(&lab, NODE, || area.write_zeroes(pages.end - 1..pages.end));
    assert_eq!((mapped(&area), held_pages()), ((PAGES, PAGES), 0));
    assert_eq!(vmstat("thp_pud_fault_alloc"), taken + 1);
    assert!(frames_of(&lab.me, &area).into_iter().eq(frames));
    assert_eq!(lab.device.gigabytes().unwrap()[number as usize].flags, GIGABYTE_MAPPED);
    area.check_zeroes(pages);
}

#[test]
#[ignore = "needs the patched kernel: ./dev test --kernel"]
fn a_gigabyte_counts_against_the_limit_on_faults() {
    let lab = Lab::enter();
    let frames = hold_zeroed_gigabyte(&lab);
    let touch_within = |limit| {
        let (mut area, pages) = area_with_a_gigabyte();
        faulting_on(&lab, NODE, || {
            lab.device.govern_limited(lab.me.pidfd(), GOVERN_FAULT_GIGANTIC, limit).unwrap();
            area.write([pages.start]);
        });
        mapped(&area)
    };
    assert_eq!((touch_within(511), lab.stock(&frames)), ((0, REGION), (512, 512)));
    assert_eq!(touch_within(600), (PAGES, PAGES));
}

#[test]
#[ignore = "needs the patched kernel: ./dev test --kernel"]
fn a_partly_held_gigabyte_is_left_for_a_loose_block() {
    let lab = Lab::enter();
    let frames = hold_zeroed_gigabyte(&lab);
    lab.device.release(block_around(frames.start)).unwrap();
    assert_eq!(lab.device.reserve(NODE.into(), 1, 1).unwrap().zeroed, 1);
    assert_eq!(first_touch(&lab), (0, REGION));
    assert_eq!((held_pages(), lab.stock(&frames)), (511 * REGION, (511, 511)));
}

#[test]
#[ignore = "needs the patched kernel: ./dev test --kernel"]
fn only_a_write_to_an_empty_gigabyte_of_one_plain_mapping_takes_it() {
    type Spoiler = fn(&mut Area, usize);
    let lab = Lab::enter();
    let frames = hold_zeroed_gigabyte(&lab);
    let spoilers: [(&str, Spoiler); 5] = [
        ("read", |area, first| area.check([first + 5 * REGION])),
        ("cut", |area, first| area.protect(first + PAGES - 1..first + PAGES, libc::PROT_READ)),
        ("executable", |area, _| area.protect(area.all(), READ_WRITE | libc::PROT_EXEC)),
        ("unwanted", |area, _| area.advise(area.all(), libc::MADV_NOHUGEPAGE)),
        ("shared", |area, _| area.map(area.all(), libc::MAP_SHARED | libc::MAP_ANONYMOUS, -1)),
    ];
    for (name, spoil) in spoilers {
        let (mut area, pages) = area_with_a_gigabyte();
        faulting_on(&lab, NODE, || {
            spoil(&mut area, pages.start);
            area.write([pages.start]);
        });
        assert_eq!((mapped(&area).0, lab.stock(&frames)), (0, (512, 512)), "{name}");
    }
    assert_eq!(first_touch(&lab), (PAGES, PAGES));
}

#[test]
#[ignore = "needs the patched kernel: ./dev test --kernel"]
fn the_cgroups_room_decides_between_the_three_sizes() {
    let (lab, cgroup) = (Lab::enter(), Cgroup::create());
    let frames = hold_zeroed_gigabyte(&lab);
    for (file, limit, expected) in [
        ("memory.max", "1500K", (0, 1)),
        ("memory.max", "1G", (0, REGION)),
        ("memory.high", "1G", (0, REGION)),
        ("memory.max", "1040M", (PAGES, PAGES)),
    ] {
        assert_eq!(lab.stock(&frames), (512, 512));
        write(&cgroup.file(file), limit);
        Child::spawn(|_| {
            let (mut area, pages) = area_with_a_gigabyte();
            cgroup.join();
            faulting_on(&lab, NODE, || area.write([pages.start]));
            assert_eq!(mapped(&area), expected, "with {file} at {limit}");
            assert!((cgroup.usage() / PAGE).abs_diff(expected.1) < 3 * REGION);
        })
        .join();
        write(&cgroup.file(file), "max");
    }
    let events = |key| counter(&cgroup.file("memory.events"), key);
    assert_eq!((events("high"), events("oom"), cgroup.stat("anon_thp")), (0, 0, 0));
}

#[test]
#[ignore = "needs the patched kernel: ./dev test --kernel"]
#[allow(unsafe_code)]
fn threads_that_fault_together_share_one_gigabyte() {
    const THREADS: usize = 6;
    let lab = Lab::enter();
    for _ in 0..3 {
        hold_zeroed_gigabyte(&lab);
        let ((mut area, pages), start) = (area_with_a_gigabyte(), Barrier::new(THREADS));
        let touched = || pages.clone().step_by(PAGES / THREADS + 1);
        faulting_on(&lab, NODE, || {
            thread::scope(|scope| {
                for address in touched().map(|page| area.pointer(page).expose_provenance()) {
                    let start = &start;
                    scope.spawn(move || {
                        start.wait();
                        // SAFETY: the byte is the area's, and no other thread touches it.
                        unsafe { std::ptr::with_exposed_provenance_mut::<u8>(address).write(7) };
                    });
                }
            });
        });
        assert_eq!((mapped(&area), held_pages()), ((PAGES, PAGES), 0));
        assert!(touched().all(|page| area.bytes(page)[0] == 7));
    }
}

#[test]
#[ignore = "needs the patched kernel: ./dev test --kernel"]
fn a_racing_reader_costs_at_most_the_leaf() {
    let lab = Lab::enter();
    for _ in 0..3 {
        let frames = hold_zeroed_gigabyte(&lab);
        let ((mut area, pages), start) = (area_with_a_gigabyte(), Barrier::new(2));
        let address = area.pointer(pages.end - 1).expose_provenance();
        faulting_on(&lab, NODE, || {
            thread::scope(|scope| {
                scope.spawn(|| {
                    start.wait();
                    #[allow(unsafe_code)]
                    // SAFETY: the byte is the area's, and nothing writes it.
                    let byte =
                        unsafe { std::ptr::with_exposed_provenance::<u8>(address).read_volatile() };
                    assert_eq!(byte, 0);
                });
                start.wait();
                area.write([pages.start]);
            });
        });
        let outcome = (mapped(&area), lab.stock(&frames));
        assert!(
            [((PAGES, PAGES), (0, 0)), ((0, REGION), (512, 512))].contains(&outcome),
            "{outcome:?}"
        );
        area.check([pages.start]);
        lab.device.release(frames).unwrap();
    }
}

#[test]
#[ignore = "needs the patched kernel: ./dev test --kernel"]
fn a_node_keeps_its_last_gigabyte_within_reach_of_reclaim() {
    let lab = Lab::enter();
    let frames = hold_zeroed_gigabyte(&lab);
    // The reserve grows by what the node can spare, which hugetlb then takes for good.
    let (loose, mut spare) = (|blocks| lab.device.reserve(NODE.into(), blocks, 0).unwrap().held, 0);
    while std::mem::replace(&mut spare, loose(u32::MAX)) != spare {}
    loose(0);
    let path =
        format!("/sys/devices/system/node/node{NODE}/hugepages/hugepages-2048kB/nr_hugepages");
    let the_rest = Setting::new(&path, &(spare - 8).to_string());
    assert_eq!((first_touch(&lab).0, lab.stock(&frames)), (0, (512, 512)));

    drop(the_rest);
    assert_eq!(first_touch(&lab), (PAGES, PAGES));
}
