//! Tables that go back and forth under running threads.

use std::fs::{self, File};
use std::io::{Read, Write};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::time::{Duration, Instant};
use std::{env, io, thread};

use fastrand::Rng;
use hugepaged_mmshim::abi::{LEVEL_PTE, Status};
use hugepaged_types::VirtAddr;
use nix::fcntl::{FallocateFlags, fallocate};
use nix::sched::{sched_getaffinity, sched_setaffinity};
use nix::sys::memfd::MFdFlags;
use nix::unistd::Pid;

use crate::gigabyte::{Gigabyte, region};
use crate::memory::{move_pages, shared_memory};
use crate::support::area::{ANONYMOUS, Area};
use crate::support::guest::{vmstat, write};
use crate::support::process::{Child, Process};
use crate::support::sys::stay_on_cpu;
use crate::support::{PAGE, REGION};
use crate::tables::{EVERYTHING, MOVABLE_LEVELS, Tables, migration};
use crate::vm::Guest;

/// For a race to do all that it must, even on a busy host.
const PATIENCE: Duration = Duration::from_secs(240);

/// Calls its argument after each step, and goes on while that is true.
type Worker = fn(&mut dyn FnMut() -> bool);

const WORKERS: [(Worker, usize); 6] = [
    (fault_and_unmap, 50),
    (fork, 5),
    (collapse_and_split, 5),
    (fault_huge_and_split, 20),
    (walk_by_rmap, 5),
    (read_directly, 50),
];

/// Runs each worker on a thread of a child, for at least its number of steps, during at least
/// `least_passes` over the child's tables. A busy table stays, so it goes on until each level has
/// had half as many moves.
fn race(least_passes: usize, workers: &[(Worker, usize)]) {
    race_with(least_passes, workers, |_, _, _| Ok(()));
}

/// Replicates the child too: afresh for each third pass, and with too few tables for each sixth.
fn race_with_replicas(least_passes: usize, workers: &[(Worker, usize)]) {
    race_with(least_passes, workers, |lab, child, passes| {
        let max_tables = if passes % 6 == 0 { 12 } else { u32::MAX };
        if passes % 3 == 0 {
            lab.device.stop_replicas(child.pidfd())?;
        }
        let (nodes, groups) = (lab.all_nodes(), lab.a_group_each());
        lab.device.start_replicas(child.pidfd(), &nodes, &groups, max_tables)?;
        lab.device.fill_replicas(child.pidfd(), VirtAddr(0), max_tables).map(drop)
    });
}

fn race_with(
    least_passes: usize,
    workers: &[(Worker, usize)],
    before_pass: fn(&Tables, &Process, usize) -> io::Result<()>,
) {
    let lab = Tables::enter();
    let without_the_child = lab.settled_counts();
    let (mut enough, announce) = io::pipe().unwrap();
    let child = Child::spawn(|_| {
        let may_stop = &AtomicBool::new(false);
        thread::scope(|scope| {
            for &(worker, least_steps) in workers {
                scope.spawn(move || {
                    let mut steps = 0;
                    worker(&mut || {
                        steps += 1;
                        steps < least_steps || !may_stop.load(Relaxed)
                    });
                });
            }
            enough.read_exact(&mut [0]).unwrap();
            may_stop.store(true, Relaxed);
        });
    });

    let mut moved = [0; MOVABLE_LEVELS.len()];
    let has_moved_enough = |moved: &[usize]| moved[1..].iter().all(|&it| it >= least_passes / 2);
    let (mut passes, mut announce, give_up) = (0, Some(announce), Instant::now() + PATIENCE);
    for node in (0..=lab.far).cycle() {
        assert!(Instant::now() < give_up, "gave up after {passes} passes, which moved {moved:?}");
        if passes >= least_passes
            && has_moved_enough(&moved)
            && let Some(mut announce) = announce.take()
        {
            announce.write_all(&[0]).unwrap();
        }
        match before_pass(&lab, &child, passes).and_then(|()| pass(&lab, &child, node, &mut moved))
        {
            Ok(()) => passes += 1,
            Err(error) if error.raw_os_error() == Some(libc::ESRCH) => break,
            Err(error) => panic!("{error}"),
        }
    }
    child.join();
    println!("{passes} passes moved {moved:?} tables of each level");
    assert!(has_moved_enough(&moved), "{moved:?}");
    lab.await_counts(&without_the_child);
}

fn pass(lab: &Tables, child: &Process, node: i16, moved: &mut [usize]) -> io::Result<()> {
    let mut range = EVERYTHING;
    while !range.is_empty() {
        let census = lab.device.census(child.pidfd(), range.clone(), 0, usize::MAX)?;
        range.start = census.next;
        let tables = census.tables().map(|(it, _)| it);
        let mut items: Vec<_> = tables
            .filter(|it| MOVABLE_LEVELS.contains(&it.level))
            .map(|it| migration(it.level, it.addr, node))
            .collect();
        items.sort_by_key(|item| (item.level, item.addr));
        lab.device.migrate_tables(child.pidfd(), &mut items, 0)?;
        for item in items {
            let expected = [Status::Done, Status::AlreadyThere, Status::Unmapped, Status::Busy];
            assert!(expected.contains(&item.status.into()), "{item:?}");
            moved[usize::from(item.level)] += usize::from(item.moved);
        }
    }
    Ok(())
}

/// After `MADV_FREE`, only the dirty bit that hardware sets keeps reclaim from dropping a page.
fn rewrite_freed_pages(go_on: &mut dyn FnMut() -> bool) {
    const REGIONS: usize = 64;
    let mut area = Area::empty(REGIONS);
    // Each write goes to another table than the last.
    let pages = (0..16).flat_map(|page| (0..REGIONS).map(move |region| region * REGION + page));
    let (abandoned, rewritten) = (pages.clone().take(REGIONS), pages.clone().skip(REGIONS));
    let mut dropped = 0;
    while go_on() {
        area.write(pages.clone());
        area.advise(area.all(), libc::MADV_FREE);
        area.write(rewritten.clone());
        area.advise(area.all(), libc::MADV_PAGEOUT);
        area.check(rewritten.clone());
        dropped += abandoned.clone().filter(|&page| area.bytes(page)[..8] == [0; 8]).count();
    }
    assert!(dropped > 0, "reclaim never looked at the dirty bits");
}

fn fault_and_unmap(go_on: &mut dyn FnMut() -> bool) {
    let (mut rng, mut area) = (Rng::with_seed(1), Area::empty(8));
    let some = |region: usize| (region * REGION..(region + 1) * REGION).step_by(37);
    while go_on() {
        let (region, other) = (rng.usize(..4), rng.usize(4..8));
        let whole = region * REGION..(region + 1) * REGION;
        area.write(some(region));
        match rng.u8(..3) {
            0 => area.map(whole, ANONYMOUS, -1),
            1 => area.purge(whole.start..whole.start + 100),
            _ => area.write(some(other)),
        }
        area.check(some(region).chain(some(other)));
    }
}

fn fork(go_on: &mut dyn FnMut() -> bool) {
    let mut area = Area::empty(4);
    let pages = area.all().step_by(61);
    while go_on() {
        area.write(pages.clone());
        let child = Child::spawn(|_| area.check(pages.clone()));
        area.write(pages.clone());
        child.join();
        area.check(pages.clone());
    }
}

fn collapse_and_split(go_on: &mut dyn FnMut() -> bool) {
    let mut area = Area::empty(2);
    let pages = area.all().step_by(29);
    let mut collapsed = 0;
    while go_on() || collapsed < 2 {
        area.write(pages.clone());
        for region in [0..REGION, REGION..2 * REGION] {
            collapsed += usize::from(area.try_advise(region, libc::MADV_COLLAPSE).is_ok());
        }
        area.check(pages.clone());
        area.purge(1..2);
        area.advise(REGION..REGION + 1, libc::MADV_COLD);
        area.check(pages.clone());
    }
}

/// Deposits come, go and are used.
fn fault_huge_and_split(go_on: &mut dyn FnMut() -> bool) {
    let (mut rng, mut area) = (Rng::with_seed(3), Area::empty(6));
    area.advise(area.all(), libc::MADV_HUGEPAGE);
    let pages = area.all().step_by(127);
    while go_on() {
        area.write(pages.clone());
        let first = rng.usize(..6) * REGION;
        if rng.bool() {
            area.purge(first + 1..first + 2);
        }
        area.check(pages.clone());
        area.map(first..first + REGION, ANONYMOUS, -1);
        area.advise(area.all(), libc::MADV_HUGEPAGE);
    }
}

/// Migration, truncation and the retraction of PTE tables all walk by rmap, without `mmap_lock`.
fn walk_by_rmap(go_on: &mut dyn FnMut() -> bool) {
    let (me, mut area) = (Process::current(), Area::empty(2));
    let file = shared_memory(REGION * PAGE, MFdFlags::empty());
    area.map(0..REGION, libc::MAP_SHARED, file.as_raw_fd());
    let pages = REGION - 16..REGION + 16;
    let (mut node, mut moved, mut retracted) = (0, 0, 0);
    while go_on() || moved == 0 || retracted == 0 {
        area.write(pages.clone());
        node ^= 1;
        moved += move_pages(&me, &area, pages.clone(), node);
        retracted += usize::from(area.try_advise(0..REGION, libc::MADV_COLLAPSE).is_ok());
        area.check(pages.clone());

        let punch = FallocateFlags::FALLOC_FL_PUNCH_HOLE | FallocateFlags::FALLOC_FL_KEEP_SIZE;
        fallocate(&file, punch, 0, (REGION * PAGE).try_into().unwrap()).unwrap();
        area.check_zeroes(pages.start..REGION);
    }
}

/// Pins its pages with GUP-fast.
fn read_directly(go_on: &mut dyn FnMut() -> bool) {
    let path = env::var("HUGEPAGED_LAB_KERNEL_DIR").unwrap() + "/vmlinuz";
    let expected = fs::read(&path).unwrap();
    let file = File::options().read(true).custom_flags(libc::O_DIRECT).open(path).unwrap();
    let (mut rng, mut area) = (Rng::with_seed(2), Area::empty(2));
    while go_on() {
        let (page, offset) = (rng.usize(REGION - 8..REGION + 8), rng.usize(..256) * PAGE);
        area.bytes(page).fill(0);
        file.read_exact_at(area.bytes(page), offset as u64).unwrap();
        assert!(*area.bytes(page) == expected[offset..][..PAGE], "a direct read was lost");
    }
}

/// KVM walks the tables with interrupts off, and with GUP-fast.
fn run_a_guest(go_on: &mut dyn FnMut() -> bool) {
    const USED: usize = 32;
    let (mut code, mut memory) = (Area::empty(1), Gigabyte::empty());
    let guest = Guest::new(&mut code, &memory);
    while go_on() {
        guest.count(0..USED);
        guest.count(0..USED);
        assert!((0..USED).all(|index| memory.words(region(index).start)[1].load(Relaxed) == 2));
        memory.purge(0..USED * REGION);
    }
}

#[test]
#[ignore = "needs the patched kernel: ./dev test --kernel"]
fn no_write_of_a_kvm_guest_is_lost() {
    race(30, &[(run_a_guest, 20)]);
}

#[test]
#[ignore = "needs the patched kernel: ./dev test --kernel"]
fn no_dirty_bit_is_lost_from_the_table_that_is_being_written() {
    const LEAST_OVERLAPS: usize = 300;
    let (lab, mut area) = (Tables::enter(), Area::empty(1));
    let (start, give_up) = (area.start(), Instant::now() + PATIENCE);
    // Counts down as the pages are rewritten.
    let (left, overlaps, over) = (AtomicUsize::new(0), AtomicUsize::new(0), AtomicBool::new(false));
    let migrate = || {
        stay_on_cpu(0);
        let mut nodes = [0, lab.far].into_iter().cycle();
        while !over.load(Relaxed) {
            let before = left.load(Relaxed);
            if before > 0 {
                let (_, moved) = lab.migrate_one(&lab.me, LEVEL_PTE, start, nodes.next().unwrap());
                overlaps.fetch_add((moved > 0 && left.load(Relaxed) != before).into(), Relaxed);
            }
        }
    };
    let rewrite = || {
        while overlaps.load(Relaxed) < LEAST_OVERLAPS {
            assert!(Instant::now() < give_up, "gave up after {overlaps:?} overlaps");
            area.write(area.all());
            area.advise(area.all(), libc::MADV_FREE);
            for page in (0..REGION).rev() {
                area.write([page]);
                left.store(page, Relaxed);
            }
            area.advise(area.all(), libc::MADV_PAGEOUT);
            area.check_all();
        }
    };
    let cpus = sched_getaffinity(Pid::from_raw(0)).unwrap();
    let outcome = thread::scope(|scope| {
        scope.spawn(migrate);
        stay_on_cpu(1);
        let outcome = catch_unwind(AssertUnwindSafe(rewrite));
        over.store(true, Relaxed);
        outcome
    });
    sched_setaffinity(Pid::from_raw(0), &cpus).unwrap();
    outcome.unwrap();
}

#[test]
#[ignore = "needs the patched kernel: ./dev test --kernel"]
fn no_dirty_bit_is_lost_while_all_tables_move() {
    race(50, &[(rewrite_freed_pages, 10)]);
}

#[test]
#[ignore = "needs the patched kernel: ./dev test --kernel"]
fn no_write_is_lost_under_faults_forks_splits_and_direct_io() {
    let pins = || {
        write("/proc/sys/vm/stat_refresh", "1");
        vmstat("nr_foll_pin_acquired")
    };
    let before = (pins(), vmstat("thp_split_pmd"));
    // Alone, a worker runs beside the migration. Together, they mostly wait for each other.
    WORKERS.iter().for_each(|&worker| race(30, &[worker]));
    race(6, &WORKERS);
    assert!(pins() > before.0 && vmstat("thp_split_pmd") > before.1);
}

#[test]
#[ignore = "needs the patched kernel: ./dev test --kernel"]
fn no_write_is_lost_while_replicas_come_and_go() {
    let before = vmstat("table_replica_fault");
    race_with_replicas(12, &[(rewrite_freed_pages, 5), (run_a_guest, 5)]);
    race_with_replicas(12, &WORKERS);
    assert!(vmstat("table_replica_fault") > before);
}
