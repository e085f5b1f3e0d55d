//! Where replicas lie and what they take, judged by QEMU's monitor and the nodes' meminfo.

use hugepaged_mmshim::Device;
use hugepaged_mmshim::abi::{
    FROM_POOL, GOVERN_POOL_TABLES, NO_GROUP, SCAN_ACCESSED, SCAN_CLEAR, Status,
};

use super::UNLIMITED;
use crate::gigabyte::{ALL, Gigabyte, REGIONS, region};
use crate::support::area::Area;
use crate::support::guest::{counter, wait_until};
use crate::support::hardware::{Mapping, node_of};
use crate::support::physical::{KPF_PGTABLE, block_around, frame_flags};
use crate::support::process::{Child, Process};
use crate::support::sys::stay_on_cpu;
use crate::support::{REGION, sys};
use crate::tables::{Tables, index};

/// Has all its own tables and pages on node 0. Each step reads the area from every CPU.
fn reader(lab: &Tables, area: &mut Area, prepare: fn(&mut Area)) -> Child {
    Child::paused(|parent| {
        sys::bind_to_node(Some(0));
        prepare(area);
        loop {
            parent.pause();
            for cpu in lab.cpus() {
                stay_on_cpu(cpu);
                area.check(area.all().step_by(REGION));
            }
        }
    })
}

fn small_then_huge(area: &mut Area) {
    area.advise(REGION..2 * REGION, libc::MADV_HUGEPAGE);
    area.write([0, REGION]);
}

fn populate(area: &mut Area) {
    area.advise(area.all(), libc::MADV_POPULATE_WRITE);
}

/// The tables that each node has gained since `before`.
fn gained(lab: &Tables, before: &[usize]) -> Vec<usize> {
    lab.settled_counts().iter().zip(before).map(|(now, before)| now - before).collect()
}

#[track_caller]
fn assert_walks_on(process: &Process, addr: u64, cpu: usize, size: &str, node: usize) {
    let mapping = Mapping::on_cpu(process, addr, cpu);
    assert!(mapping.tables.iter().all(|&frame| node_of(frame) == node), "CPU {cpu}: {mapping:?}");
    assert_eq!(mapping.size, size);
}

#[test]
#[ignore = "needs the patched kernel: ./dev test --kernel"]
fn each_cpu_walks_a_root_and_tables_on_its_own_node() {
    let (lab, mut area) = (Tables::enter(), Area::empty(2));
    let mut child = reader(&lab, &mut area, small_then_huge);
    lab.replicate(&child);
    child.step();
    lab.cpus().for_each(|cpu| assert_walks_on(&child, area.start(), cpu, "4K", cpu));
}

#[test]
#[ignore = "needs the patched kernel: ./dev test --kernel"]
fn long_a_cpu_walks_the_replica_of_its_group_to_a_huge_page_until_it_leaves() {
    let (lab, mut area) = (Tables::enter(), Area::empty(2));
    let mut child = reader(&lab, &mut area, small_then_huge);
    let far = index(lab.far);
    let own = Mapping::on_cpu(&child, area.start(), far).tables;

    lab.replicate(&child);
    child.step();
    lab.cpus().for_each(|cpu| assert_walks_on(&child, area.region(1), cpu, "2M", cpu));

    let regroup = |groups: &[u8]| {
        let started = lab.device.start_replicas(child.pidfd(), &lab.all_nodes(), groups, UNLIMITED);
        assert!(started.unwrap().items.iter().all(|kept| kept.faults > 0));
    };
    regroup(&[lab.far.try_into().unwrap(), NO_GROUP]);
    assert_walks_on(&child, area.start(), 0, "4K", far);
    assert_eq!(Mapping::on_cpu(&child, area.start(), far).tables, own);

    lab.device.stop_replicas(child.pidfd()).unwrap();
    assert_eq!(Mapping::on_cpu(&child, area.start(), 0).tables, own);
}

#[test]
#[ignore = "needs the patched kernel: ./dev test --kernel"]
fn a_replica_takes_a_quarter_of_a_percent_and_a_fill_spares_its_faults() {
    const REGIONS: usize = 128;
    let (lab, mut area) = (Tables::enter(), Area::empty(REGIONS));
    let mut child = reader(&lab, &mut area, populate);
    child.step();
    let (before, rss) = (lab.settled_counts(), counter(&child.file("status"), "VmRSS") / 4);

    lab.replicate(&child);
    let filled = lab.fill(&child, UNLIMITED);
    child.step();
    let (tables, used) = (gained(&lab, &before), lab.replicas(&child));
    println!("replicas of {tables:?} pages for {rss} resident");
    for ((tables, filled), used) in tables.into_iter().zip(filled).zip(used) {
        assert!(tables > REGIONS && tables * 400 <= rss, "{tables} pages for {rss}");
        assert_eq!((used.tables as usize, used.borrowed), (tables, 0));
        assert!(used.faults - filled.faults < REGIONS as u64 / 4, "{used:?}");
    }
}

#[test]
#[ignore = "needs the patched kernel: ./dev test --kernel"]
fn long_past_its_limit_a_replica_borrows_until_a_fill_raises_it() {
    const LIMIT: u32 = 20;
    let (lab, mut area) = (Tables::enter(), Area::empty(64));
    let mut child = reader(&lab, &mut area, |area| area.write(area.all().step_by(REGION)));
    child.step();
    let (before, far) = (lab.settled_counts(), index(lab.far));
    assert_eq!(lab.try_replicate(&child, &lab.all_nodes(), LIMIT), Status::Done);
    child.step();
    assert!(gained(&lab, &before).iter().all(|&tables| tables == LIMIT as usize));
    assert!(lab.replicas(&child).iter().all(|it| it.borrowed > 0));
    let tables = Mapping::on_cpu(&child, area.region(63), far).tables;
    assert_eq!((node_of(tables[0]), node_of(tables[tables.len() - 1])), (far, 0));

    lab.fill(&child, UNLIMITED);
    assert_walks_on(&child, area.region(63), far, "4K", far);
}

#[test]
#[ignore = "needs the patched kernel: ./dev test --kernel"]
fn replicas_are_freed_at_a_stop_a_close_and_an_exit() {
    let (lab, mut area) = (Tables::enter(), Area::empty(2));
    let without_the_child = lab.settled_counts();
    let mut child = reader(&lab, &mut area, small_then_huge);
    child.step();
    let before = lab.settled_counts();
    let mut replicate_by = |device: &Device| {
        device.start_replicas(child.pidfd(), &lab.all_nodes(), &lab.a_group_each(), 99).unwrap();
        child.step();
        assert!(gained(&lab, &before).iter().all(|&tables| tables > 6));
        Process::open(child.pid)
    };

    let process = replicate_by(&lab.device);
    lab.device.stop_replicas(process.pidfd()).unwrap();
    lab.await_counts(&before);
    replicate_by(&Device::open().unwrap());
    lab.await_counts(&before);
    replicate_by(&lab.device);
    drop(child);
    lab.await_counts(&without_the_child);
}

#[test]
#[ignore = "needs the patched kernel: ./dev test --kernel"]
fn unmapped_memory_leaves_no_table_in_a_replica() {
    let (lab, mut area) = (Tables::enter(), Area::empty(64));
    let mut child = Child::paused(|parent| {
        area.write(area.all().step_by(REGION));
        parent.pause();
        // No call covers a whole table.
        area.all().step_by(REGION / 2).for_each(|page| area.unmap(page..page + REGION / 2));
        parent.pause();
    });
    lab.replicate(&child);
    let full = lab.fill(&child, UNLIMITED);
    child.step();
    wait_until("they are freed", || {
        lab.replicas(&child).iter().zip(&full).all(|(now, full)| now.tables + 60 < full.tables)
    });
}

#[test]
#[ignore = "needs the patched kernel: ./dev test --kernel"]
fn long_a_group_takes_its_replica_from_the_blocks_that_its_cpu_added_to_the_pool() {
    let (lab, mut area) = (Tables::enter(), Area::empty(2));
    let mut child = reader(&lab, &mut area, small_then_huge);
    let pooled = vec![FROM_POOL; lab.cpus().count()];
    assert_eq!(lab.try_replicate(&child, &pooled, UNLIMITED), Status::NoMemory);

    Child::spawn(|_| {
        for group in lab.a_group_each() {
            stay_on_cpu(group.into());
            assert_eq!(lab.device.resize_group_pool(group, 1).unwrap(), 1);
        }
    })
    .join();
    assert_eq!(lab.try_replicate(&child, &pooled, UNLIMITED), Status::Done);
    child.step();
    assert_eq!(lab.device.pool().unwrap(), []);
    let blocks = lab.device.group_pools().unwrap();
    assert_eq!(blocks.len(), pooled.len());
    for block in blocks {
        let (cpu, frames) = (block.node.try_into().unwrap(), block_around(block.frame));
        let tables = Mapping::on_cpu(&child, area.start(), cpu).tables;
        assert!(tables.iter().all(|frame| frames.contains(frame)), "{tables:?} in {block:?}");
        assert_eq!(node_of(block.frame), cpu);
    }

    drop(child);
    wait_until("the blocks are whole again", || {
        lab.device.group_pools().unwrap().iter().all(|block| block.free == 512)
    });
}

#[test]
#[ignore = "needs the patched kernel: ./dev test --kernel"]
fn a_process_whose_tables_are_pooled_has_its_replicas_in_the_pool_too() {
    let (lab, mut area) = (Tables::enter(), Area::empty(2));
    let child = reader(&lab, &mut area, small_then_huge);
    lab.device.resize_pool(lab.far.into(), 1).unwrap();
    lab.device.govern(child.pidfd(), GOVERN_POOL_TABLES).unwrap();
    lab.replicate(&child);
    let replica = lab.fill(&child, UNLIMITED)[index(lab.far)];
    let frames = block_around(lab.device.pool().unwrap()[0].frame);
    let tables = frames.filter(|&frame| frame_flags(frame) & KPF_PGTABLE != 0).count();
    assert_eq!(tables, replica.tables as usize);
}

#[test]
#[ignore = "needs the patched kernel: ./dev test --kernel"]
fn long_a_replica_has_a_leaf_for_as_long_as_the_process_does() {
    let lab = Tables::enter();
    let mut memory = lab.leaf();
    lab.replicate(&lab.me);
    let each_cpu_has = |size, page, memory: &Gigabyte| {
        for cpu in lab.cpus() {
            lab.fill(&lab.me, UNLIMITED);
            assert_walks_on(&lab.me, memory.address(page), cpu, size, cpu);
        }
    };
    each_cpu_has("1G", 1, &memory);

    let accessed = |flags| {
        let regions = lab.scan_span(&lab.me, memory.span(ALL), flags, usize::MAX);
        regions.iter().filter(|region| region.accessed > 0).count()
    };
    accessed(SCAN_CLEAR);
    assert_eq!(accessed(SCAN_ACCESSED), 0);
    memory.check(0..1);
    assert_eq!(accessed(SCAN_ACCESSED), REGIONS);

    memory.purge(0..1);
    for cpu in lab.cpus() {
        stay_on_cpu(cpu);
        memory.check(0..region(2).end);
    }
    each_cpu_has("2M", region(1).start, &memory);
}
