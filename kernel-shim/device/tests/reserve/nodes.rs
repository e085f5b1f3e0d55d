//! The reserve respects a process's nodes, and each node's shortage.

use std::fs::File;
use std::os::fd::AsRawFd;

use hugepaged_mmshim::abi::{MOVE_EXCHANGE_OWN, MOVE_PAGE_CACHE, Move, PLACE_CLAIM, Status};
use nix::sys::memfd::{MFdFlags, memfd_create};
use nix::sys::signal::Signal;
use nix::sys::wait::WaitStatus;

use crate::rig::{NODE, area_with_a_gigabyte, faulting_on, gigabytes_of, hold_zeroed_gigabyte};
use crate::support::area::Area;
use crate::support::cgroup::Cgroup;
use crate::support::guest::{Setting, vmstat, write};
use crate::support::lab::{Lab, lenient};
use crate::support::moves::{ANY_MEANS, nothing, region_to};
use crate::support::physical::{gigabyte, held_pages, hold_in};
use crate::support::process::{Child, Process};
use crate::support::{PAGE, REGION, sys};

fn loose_blocks(lab: &Lab, node: i16, blocks: u32) -> u32 {
    lab.device.reserve(node.into(), blocks, 0).unwrap().held
}

fn held_on(lab: &Lab, node: i16) -> usize {
    gigabytes_of(lab, node).iter().map(|(_, it)| it.held as usize).sum()
}

/// Confines the calling process to node 0, by policy or by cpuset.
fn confine(cgroup: &Cgroup, by_policy: bool) {
    if by_policy {
        sys::bind_to_node(Some(0));
    } else {
        write(&cgroup.file("cpuset.mems"), "0");
        cgroup.join();
    }
}

#[test]
#[ignore = "needs the patched kernel: ./dev test --kernel"]
fn place_refuses_a_node_that_the_target_may_not_use() {
    let (lab, area, cgroup) = (Lab::enter(), Area::empty(1), Cgroup::create());
    for by_policy in [true, false] {
        let child = Child::paused(|parent| {
            confine(&cgroup, by_policy);
            parent.pause();
        });
        for (node, outcome, left) in
            [(NODE, (Status::WrongNode, 0), 1), (0, (Status::Done, 512), 0)]
        {
            let frames = hold_in(&lab.device, gigabytes_of(&lab, node)[1].0, 1);
            assert_eq!(lab.place_in(&child, lenient(area.start()), frames.start, 0), outcome);
            assert_eq!(lab.stock(&frames).0, left);
        }
        child.finish();
    }
}

#[test]
#[ignore = "needs the patched kernel: ./dev test --kernel"]
fn a_fault_takes_nothing_from_a_node_that_it_may_not_use() {
    let (lab, cgroup) = (Lab::enter(), Cgroup::create());
    hold_zeroed_gigabyte(&lab);
    lab.device.reserve(NODE.into(), 4, 4).unwrap();
    for by_policy in [true, false] {
        Child::spawn(|_| {
            let (mut area, pages) = area_with_a_gigabyte();
            sys::stay_on_cpu(NODE.try_into().unwrap());
            confine(&cgroup, by_policy);
            faulting_on(&lab, 0, || {
                sys::bind_to_node(by_policy.then_some(0));
                area.write([pages.start]);
            });
        })
        .join();
        assert_eq!(held_pages(), 516 * REGION);
    }
}

#[test]
#[ignore = "needs the patched kernel: ./dev test --kernel"]
fn promotion_takes_a_loose_block_only_from_its_own_node() {
    let lab = Lab::enter();
    for (node, left) in [(0, 1), (NODE, 0)] {
        loose_blocks(&lab, NODE, 1);
        sys::bind_to_node(Some(node));
        let mut area = Area::full();
        sys::bind_to_node(None);
        assert_eq!(lab.promote(lenient(area.start())), (Status::Done, 0));
        assert_eq!((lab.scan_one(&area, 0).node, held_pages()), (node, left * REGION));
        area.check_all();
    }
}

#[test]
#[ignore = "needs the patched kernel: ./dev test --kernel"]
fn a_full_node_yields_to_a_process_confined_to_it_and_the_other_keeps_its_blocks() {
    let (lab, cgroup) = (Lab::enter(), Cgroup::create());
    let kills = vmstat("oom_kill");
    loose_blocks(&lab, NODE, 100);
    for by_policy in [true, false] {
        for (number, _) in gigabytes_of(&lab, 0) {
            lab.device.evacuate(gigabyte(number), &[], 0, 0).unwrap();
        }
        let held = held_on(&lab, 0);
        Child::spawn(|_| {
            confine(&cgroup, by_policy);
            let mut area = Area::empty(112);
            area.advise(area.all(), libc::MADV_POPULATE_WRITE);
        })
        .join();
        assert!(held_on(&lab, 0) < held - 8 * REGION);
    }
    assert_eq!((vmstat("oom_kill"), held_on(&lab, NODE)), (kills, 100 * REGION));
}

#[test]
#[ignore = "needs the patched kernel: ./dev test --kernel"]
fn another_nodes_blocks_do_not_put_off_an_oom_kill() {
    let (lab, cgroup) = (Lab::enter(), Cgroup::create());
    loose_blocks(&lab, NODE, 100);
    // Reclaim would free a huge page of zeroes, as underused or on its way to swap.
    let _whole = Setting::thp("khugepaged/max_ptes_none", "511");
    write(&cgroup.file("memory.swap.max"), "0");
    let mut hog = Child::spawn(|_| {
        confine(&cgroup, false);
        let mut area = Area::empty(2048);
        area.advise(area.all(), libc::MADV_HUGEPAGE);
        area.advise(area.all(), libc::MADV_POPULATE_WRITE);
    });
    assert_eq!(hog.reap(), WaitStatus::Signaled(hog.pid, Signal::SIGKILL, false));
    assert_eq!(held_on(&lab, NODE), 100 * REGION);
}

#[test]
#[ignore = "needs the patched kernel: ./dev test --kernel"]
fn shared_memory_keeps_to_a_policy_that_another_mapping_has_set() {
    let (lab, file) =
        (Lab::enter(), File::from(memfd_create(c"bound", MFdFlags::empty()).unwrap()));
    file.set_len((REGION * PAGE) as u64).unwrap();
    let [mut ours, theirs] = [(); 2].map(|()| {
        let mut area = Area::empty(1);
        area.map(area.all(), libc::MAP_SHARED, file.as_raw_fd());
        area
    });
    sys::bind_pages(&theirs, REGION / 2..REGION, 0);
    ours.write(ours.all());
    for (node, status) in [(NODE, Status::WrongNode), (0, Status::Done)] {
        let block = hold_in(&lab.device, gigabytes_of(&lab, node)[1].0, 1).start;
        assert_eq!(lab.move_own(region_to(&ours, block), MOVE_PAGE_CACHE).0, status);
    }
    ours.check_all();
}

fn nodes_of(lab: &Lab, area: &Area) -> Vec<i16> {
    let regions = lab.scan_span(&Process::current(), area.span(), 0, usize::MAX);
    assert!(regions.iter().all(|region| region.page_shift == 21));
    regions.iter().map(|region| region.node).collect()
}

#[test]
#[ignore = "needs the patched kernel: ./dev test --kernel"]
fn promotion_interleaves_as_huge_faults_do() {
    const WEIGHTED_INTERLEAVE: i32 = 6;
    let lab = Lab::enter();
    let _weight = Setting::new("/sys/kernel/mm/mempolicy/weighted_interleave/node1", "3");
    for (mode, on_the_second) in [(libc::MPOL_INTERLEAVE, 4), (WEIGHTED_INTERLEAVE, 6)] {
        // Some regions get a loose block, and the others the allocator's.
        assert_eq!([0, NODE].map(|node| loose_blocks(&lab, node, 1)), [1, 1]);
        Child::spawn(|_| {
            let (me, mut area) = (Process::current(), Area::empty(8));
            sys::set_memory_policy(mode, 0b11);
            area.write(area.all());
            for region in 0..8 {
                let outcome = lab.promote_in(&me, lenient(area.region(region)), 0);
                assert_eq!(outcome, (Status::Done, 0));
            }
            let promoted = nodes_of(&lab, &area);
            assert_eq!(promoted.iter().filter(|&&node| node == NODE).count(), on_the_second);
            area.check_all();

            area.purge(area.all());
            area.advise(area.all(), libc::MADV_HUGEPAGE);
            area.write(area.all().step_by(REGION));
            assert_eq!(nodes_of(&lab, &area), promoted);
        })
        .join();
        assert_eq!(held_pages(), 0);
    }
}

#[test]
#[ignore = "needs the patched kernel: ./dev test --kernel"]
fn promotion_leaves_a_node_that_the_target_may_not_use() {
    let (lab, cgroup) = (Lab::enter(), Cgroup::create());
    loose_blocks(&lab, NODE, 1);
    for by_policy in [true, false] {
        sys::bind_to_node(Some(NODE));
        let mut area = Area::full();
        sys::bind_to_node(None);
        let child = Child::paused(|parent| {
            confine(&cgroup, by_policy);
            parent.pause();
            assert_eq!(nodes_of(&lab, &area), [0]);
            area.check_all();
        });
        assert_eq!(lab.promote_in(&child, lenient(area.start()), 0), (Status::Done, 0));
        child.finish();
        assert_eq!(held_on(&lab, NODE), REGION);
    }
}

fn filled_on(node: i16, huge: bool) -> Area {
    sys::bind_to_node(Some(node));
    let area = Area::filled(huge);
    sys::bind_to_node(None);
    area
}

#[test]
#[ignore = "needs the patched kernel: ./dev test --kernel"]
fn a_move_keeps_to_the_targets_nodes_and_leaves_the_occupant_on_its_own() {
    let lab = Lab::enter();
    for huge in [false, true] {
        let (mut area, mut occupant) = (filled_on(0, huge), filled_on(NODE, huge));
        let block = hold_in(&lab.device, gigabytes_of(&lab, NODE)[1].0, 1).start;
        assert_eq!(lab.move_own(region_to(&occupant, block), 0).0, Status::Done);
        let item = region_to(&area, block);

        let mut confined = Area::empty(1);
        let child = Child::paused(|parent| {
            sys::bind_to_node(Some(0));
            confined.fill(huge);
            parent.pause();
        });
        let refusal = lab.move_in(&child, region_to(&confined, block), ANY_MEANS);
        assert_eq!(refusal, (Status::WrongNode, nothing()));
        let claim = lab.place_in(&child, lenient(confined.start()), block + 512, PLACE_CLAIM);
        assert_eq!(claim, (Status::WrongNode, 0));
        child.finish();

        assert_eq!(lab.move_own(item, MOVE_EXCHANGE_OWN).0, Status::Occupied);
        let evicted = Move { moved: 512, evicted: 512, ..nothing() };
        assert_eq!(lab.move_own(item, ANY_MEANS), (Status::Done, evicted));
        assert_eq!([&area, &occupant].map(|it| lab.scan_one(it, 0).node), [NODE; 2]);
        area.check_all();
        occupant.check_all();
    }
}
