//! The pool of page tables, judged by `/proc/kpageflags`.

use hugepaged_mmshim::Device;
use hugepaged_mmshim::abi::MIGRATE_TO_POOL;
use hugepaged_mmshim::abi::Status::{AlreadyThere, Done, NoMemory};
use hugepaged_mmshim::abi::{GOVERN_POOL_TABLES, TABLE_POOLED, TABLE_UNMOVABLE};

use crate::memory::{MIXED, mixed_child};
use crate::support::area::Area;
use crate::support::cgroup::Cgroup;
use crate::support::guest::wait_until;
use crate::support::physical::{KPF_PGTABLE, block_around, cgroup_of, frame_flags};
use crate::support::process::Child;
use crate::support::{REGION, sys};
use crate::tables::{Tables, total, vm_pte};

fn pooled_frames(lab: &Tables) -> Vec<u64> {
    lab.device.pool().unwrap().iter().flat_map(|block| block_around(block.frame)).collect()
}

fn tables_among(frames: &[u64]) -> Vec<u64> {
    frames.iter().copied().filter(|&frame| frame_flags(frame) & KPF_PGTABLE != 0).collect()
}

fn free_pages(lab: &Tables) -> usize {
    lab.device.pool().unwrap().iter().map(|block| block.free as usize).sum()
}

/// Waits, makes a table for each region of the area, waits, and checks its data.
fn grower(lab: &Tables, area: &mut Area, cgroup: &Cgroup) -> Child {
    let child = Child::paused(|parent| {
        cgroup.join();
        sys::bind_to_node(Some(0));
        parent.pause();
        area.write(area.all().step_by(REGION));
        parent.pause();
        area.check(area.all().step_by(REGION));
    });
    lab.device.govern(child.pidfd(), GOVERN_POOL_TABLES).unwrap();
    child
}

#[test]
#[ignore = "needs the patched kernel: ./dev test --kernel"]
fn a_chosen_process_takes_its_tables_from_the_pool_pays_for_them_and_gives_them_back() {
    let (lab, cgroup, mut area) = (Tables::enter(), Cgroup::create(), Area::empty(700));
    assert_eq!(lab.device.resize_pool(0, 2).unwrap(), 2);
    let (frames, bystander) = (pooled_frames(&lab), mixed_child(&mut Area::empty(MIXED)));
    assert_eq!((frames.len(), free_pages(&lab)), (1024, 1024));

    let mut child = grower(&lab, &mut area, &cgroup);
    let before = vm_pte(&child);
    child.step();
    let (made, tables) = (vm_pte(&child) - before, tables_among(&frames));
    assert!(made >= 699, "{made}");
    assert_eq!((tables.len(), free_pages(&lab)), (made, 1024 - made));
    assert!(tables.iter().all(|&frame| cgroup_of(frame) == cgroup.inode()));
    let census = lab.census(&child);
    assert_eq!(total(census.iter().filter(|it| it.table.flags & TABLE_POOLED != 0)), made);

    child.finish();
    wait_until("the pool is whole again", || free_pages(&lab) == 1024);
    assert_eq!(tables_among(&frames), []);
    bystander.finish();
}

#[test]
#[ignore = "needs the patched kernel: ./dev test --kernel"]
fn an_empty_pool_falls_back_and_one_that_goes_leaves_its_tables_in_use() {
    let (lab, cgroup, mut area) = (Tables::enter(), Cgroup::create(), Area::empty(700));
    let (mut child, owner) = (grower(&lab, &mut area, &cgroup), Device::open().unwrap());
    owner.resize_pool(0, 1).unwrap();
    assert_eq!(lab.device.resize_pool(0, 2).unwrap_err().raw_os_error(), Some(libc::EBUSY));
    let frames = pooled_frames(&lab);
    child.step();
    assert!(vm_pte(&child) > 700);
    assert_eq!((tables_among(&frames).len(), free_pages(&lab)), (512, 0));

    drop(owner);
    assert_eq!((tables_among(&frames).len(), pooled_frames(&lab).len()), (512, 0));
    child.finish();
    wait_until("they are freed", || tables_among(&frames).len() < 64);
    assert_eq!(lab.device.resize_pool(0, 1).unwrap(), 1);
}

#[test]
#[ignore = "needs the patched kernel: ./dev test --kernel"]
fn the_pool_shrinks_by_its_emptiest_blocks() {
    let (lab, cgroup, mut area) = (Tables::enter(), Cgroup::create(), Area::empty(100));
    lab.device.resize_pool(0, 4).unwrap();
    assert_eq!(lab.device.resize_pool(lab.far.into(), 100).unwrap(), 64);
    let mut child = grower(&lab, &mut area, &cgroup);
    child.step();
    let tables = tables_among(&pooled_frames(&lab));
    lab.device.resize_pool(0, 1).unwrap();
    lab.device.resize_pool(lab.far.into(), 0).unwrap();
    assert_eq!(
        (tables_among(&pooled_frames(&lab)), free_pages(&lab)),
        (tables.clone(), 512 - tables.len())
    );
    child.finish();
    for node in [-1, i32::from(lab.far) + 1] {
        assert_eq!(lab.device.resize_pool(node, 1).unwrap_err().raw_os_error(), Some(libc::EINVAL));
    }
}

#[test]
#[ignore = "needs the patched kernel: ./dev test --kernel"]
fn tables_that_exist_migrate_into_the_pool() {
    let (lab, mut area) = (Tables::enter(), Area::empty(MIXED));
    let child = mixed_child(&mut area);
    let all_end_as = |expected| {
        let census = lab.census(&child);
        let movable = census.iter().filter(|it| it.table.flags & TABLE_UNMOVABLE == 0);
        let mut items: Vec<_> = movable.map(|it| it.to(0)).collect();
        items.dedup();
        lab.device.migrate_tables(child.pidfd(), &mut items, MIGRATE_TO_POOL).unwrap();
        assert!(items.iter().all(|item| expected == item.status.into()), "{items:?}");
    };
    all_end_as(NoMemory);
    lab.device.resize_pool(0, 1).unwrap();
    all_end_as(Done);
    all_end_as(AlreadyThere);
    assert_eq!(tables_among(&pooled_frames(&lab)).len(), vm_pte(&child));
    child.finish();
}
