//! Two pages trade frames, and all that belongs to the data goes with it.

use std::fs;
use std::time::{Duration, Instant};

use fastrand::Rng;
use hugepaged_mmshim::abi::{self, MOVE_EVICT, MOVE_EXCHANGE, MOVE_EXCHANGE_OWN, Move, Status};

use crate::support::area::Area;
use crate::support::cgroup::Cgroup;
use crate::support::guest::{meminfo_pages, read, vmstat, write};
use crate::support::lab::{Lab, lenient};
use crate::support::moves::{ANY_MEANS, assert_fills_block, nothing, pages_to, region_to};
use crate::support::physical::{
    BLOCK, KPF_DIRTY, KPF_IDLE, KPF_LRU, KPF_MLOCKED, KPF_SWAPBACKED, KPF_UNEVICTABLE, cgroup_of,
    frame_flags, frames_of, soft_dirty_pages, try_frame,
};
use crate::support::process::Child;
use crate::support::shortage::Shortage;
use crate::support::sys::drain_lru_batches;
use crate::support::{PAGE, REGION};

fn exchanged() -> (Status, Move) {
    (Status::Done, Move { exchanged: 512, ..nothing() })
}

fn owner(area: &mut Area, huge: bool, cgroup: &Cgroup, prepare: fn(&mut Area)) -> Child {
    Child::paused(|parent| {
        cgroup.join();
        area.fill(huge);
        prepare(area);
        parent.pause();
        area.check_all();
    })
}

#[test]
#[ignore = "needs the patched kernel: ./dev test --kernel"]
fn own_pages_trade_frames_only_if_asked_to() {
    let lab = Lab::enter();
    for huge in [false, true] {
        let (mut area, mut other) = (Area::filled(huge), Area::filled(huge));
        let (block, before) = (lab.line_up(&lab.me, &other), frames_of(&lab.me, &area));
        let item = region_to(&area, block);

        let occupied = Move { occupied: 512, ..nothing() };
        assert_eq!(lab.move_own(item, MOVE_EXCHANGE | MOVE_EVICT), (Status::Occupied, occupied));
        let displaced = Move { exchanged: 512, displaced: 512, ..nothing() };
        assert_eq!(lab.move_own(item, MOVE_EXCHANGE_OWN), (Status::Done, displaced));

        assert_fills_block(&lab.me, &area, block);
        assert_eq!(frames_of(&lab.me, &other), before);
        assert_eq!([&area, &other].map(|it| lab.me.huge_regions(it)), [usize::from(huge); 2]);
        area.check_all();
        other.check_all();
    }
}

#[test]
#[ignore = "needs the patched kernel: ./dev test --kernel"]
fn a_region_that_lies_in_reverse_is_sorted_by_one_item() {
    let (lab, mut area) = (Lab::enter(), Area::filled(false));
    let block = lab.hold(1).start;
    let reversed = (block..block + BLOCK).rev().enumerate();
    let mut items: Vec<_> = reversed.map(|(page, frame)| pages_to(&area, page, 1, frame)).collect();
    lab.device.move_pages(lab.me.pidfd(), &mut items, ANY_MEANS).unwrap();

    let counts = Move { in_place: 256, exchanged: 256, displaced: 256, ..nothing() };
    assert_eq!(lab.move_own(region_to(&area, block), MOVE_EXCHANGE_OWN), (Status::Done, counts));
    assert_fills_block(&lab.me, &area, block);
    area.check_all();
}

#[test]
#[ignore = "needs the patched kernel: ./dev test --kernel"]
fn charges_locks_and_age_follow_the_data_between_cgroups() {
    const STATE: u64 =
        KPF_DIRTY | KPF_LRU | KPF_SWAPBACKED | KPF_UNEVICTABLE | KPF_IDLE | KPF_MLOCKED;
    let lab = Lab::enter();
    for huge in [false, true] {
        let cgroups = [Cgroup::create(), Cgroup::named("mmshim-other")];
        let (mut locked, mut lazy) = (Area::empty(1), Area::empty(1));
        let locker = owner(&mut locked, huge, &cgroups[0], |area| area.lock());
        let idler = owner(&mut lazy, huge, &cgroups[1], |area| {
            // MADV_FREE passes over a page that is still in another CPU's batch.
            drain_lru_batches();
            area.advise(area.all(), libc::MADV_FREE);
        });
        drain_lru_batches();
        let block = lab.line_up(&idler, &lazy);
        write(&format!("/proc/{}/clear_refs", idler.pid), "4");
        lab.scan_span(&idler, lazy.span(), abi::SCAN_CLEAR, 1);

        let parties = [(&locker, &locked, &cgroups[0]), (&idler, &lazy, &cgroups[1])];
        let accounts = || {
            parties.map(|(child, area, cgroup)| {
                let fields = ["Rss", "Referenced", "LazyFree", "AnonHugePages", "Private_Dirty"];
                (
                    fields.map(|field| child.pages(area, field)),
                    soft_dirty_pages(child, area),
                    cgroup.stat("anon_thp"),
                )
            })
        };
        let (before, mlocked) = (accounts(), meminfo_pages("Mlocked"));
        let charges = cgroups.each_ref().map(Cgroup::usage);
        let vacated = frames_of(&locker, &locked);

        let item = region_to(&locked, block);
        assert_eq!(lab.move_in(&locker, item, MOVE_EXCHANGE_OWN).0, Status::Occupied);
        assert_eq!(lab.move_in(&locker, item, MOVE_EXCHANGE), exchanged());
        assert_fills_block(&locker, &locked, block);
        assert_eq!(frames_of(&idler, &lazy), vacated);
        assert_eq!((accounts(), meminfo_pages("Mlocked")), (before, mlocked));
        for (cgroup, charge) in cgroups.iter().zip(charges) {
            // Each of the two CPUs charges up to 64 pages ahead, and gives them back at any time.
            let usage = cgroup.usage();
            assert!(usage.abs_diff(charge) <= 2 * 64 * PAGE, "{usage} bytes after {charge}");
        }

        let states = [STATE & !KPF_IDLE, KPF_LRU | KPF_IDLE];
        for ((child, area, cgroup), state) in parties.into_iter().zip(states) {
            let inode = cgroup.inode();
            // Only the first frame of a huge page has all the flags.
            for frame in frames_of(child, area).into_iter().take(if huge { 1 } else { REGION }) {
                assert_eq!((cgroup_of(frame), frame_flags(frame) & STATE), (inode, state));
            }
        }
        locker.finish();
        idler.finish();
    }
}

fn allocated_pages() -> usize {
    let text = read("/proc/vmstat");
    let counters = text.lines().filter(|line| line.starts_with("pgalloc_"));
    counters.map(|line| line.split_once(' ').unwrap().1.parse::<usize>().unwrap()).sum()
}

#[test]
#[ignore = "needs the patched kernel: ./dev test --kernel"]
fn an_exchange_needs_no_free_memory() {
    let (lab, cgroup) = (Lab::enter(), Cgroup::create());
    let owners = [false, true].map(|huge| {
        let mut theirs = Area::empty(1);
        let child = owner(&mut theirs, huge, &cgroup, |area| area.lock());
        (lab.line_up(&child, &theirs), child)
    });
    let mut areas = [false, true].map(Area::filled);
    areas.iter().for_each(Area::lock);
    let homes = areas.each_ref().map(|area| lab.line_up(&lab.me, area));
    {
        let _shortage = Shortage::start();
        for ((area, home), (block, _)) in areas.iter().zip(homes).zip(&owners) {
            // The least of three, since other tasks allocate too.
            let allocated = [*block, home, *block].map(|frame| {
                let before = allocated_pages();
                assert_eq!(lab.move_own(region_to(area, frame), MOVE_EXCHANGE), exchanged());
                allocated_pages() - before
            });
            assert!(allocated.iter().any(|&pages| pages < REGION / 8), "{allocated:?}");
        }
    }
    for (area, (block, child)) in areas.iter_mut().zip(owners) {
        assert_fills_block(&lab.me, area, block);
        area.check_all();
        child.finish();
    }
}

const BUSY_REGIONS: usize = 4;

/// Writes, reads, forks and exits. Its first two regions are kept huge from outside.
fn keep_busy(mut rng: Rng, area: &mut Area, cgroup: &Cgroup) {
    cgroup.join();
    area.write_unique(area.all());
    for _ in 0..rng.u32(400..1200) {
        let start = rng.usize(..BUSY_REGIONS * REGION - 8);
        match rng.u16(..200) {
            0 => Child::spawn(|_| area.check(area.all().step_by(5))).join(),
            1 => area.purge(start..start + 8),
            2 => drop(fs::write(cgroup.file("memory.reclaim"), "1M")),
            3..100 => (start..start + 8).for_each(|page| area.stamp(page, rng.u64(1..))),
            _ => area.check(start..start + 8),
        }
    }
    area.check_all();
}

/// Aims pages of one process at frames of the other, and returns the pages that were exchanged.
fn trade(lab: &Lab, rng: &mut Rng, huge: bool, [from, to]: [&Child; 2], area: &Area) -> usize {
    let regions = [(); 2].map(|()| if huge { rng.usize(..2) } else { rng.usize(2..BUSY_REGIONS) });
    let mut items = Vec::new();
    if huge {
        for (child, region) in [from, to].into_iter().zip(regions) {
            drop(lab.device.promote(child.pidfd(), &mut [lenient(area.region(region))], 0));
        }
        let frame = try_frame(to, area.region(regions[1]));
        items.extend(frame.map(|it| pages_to(area, regions[0] * REGION, 512, it / BLOCK * BLOCK)));
    } else {
        for _ in 0..16 {
            let [page, other] = regions.map(|region| region * REGION + rng.usize(..REGION - 4));
            let frame = try_frame(to, area.start() + (other * PAGE) as u64);
            items.extend(frame.map(|frame| pages_to(area, page, 4, frame / 4 * 4)));
        }
    }
    if let Err(error) = lab.device.move_pages(from.pidfd(), &mut items, MOVE_EXCHANGE) {
        assert_eq!(error.raw_os_error(), Some(libc::ESRCH));
    }
    items.iter().map(|item| usize::from(item.exchanged)).sum()
}

#[test]
#[ignore = "needs the patched kernel: ./dev test --kernel"]
fn exchanges_among_writers_forks_exits_and_swapping_change_no_byte() {
    let (lab, mut area, mut rng) = (Lab::enter(), Area::empty(BUSY_REGIONS), Rng::with_seed(1));
    let cgroups = [Cgroup::create(), Cgroup::named("mmshim-other")];
    for cgroup in &cgroups {
        write(&cgroup.file("memory.swap.max"), "max");
    }
    write(&cgroups[1].file("memory.high"), "9M");
    let spawn = |rng: Rng, area: &mut Area, side: usize| {
        Child::spawn(|_| keep_busy(rng, area, &cgroups[side]))
    };
    let mut children = [0, 1].map(|side| spawn(rng.fork(), &mut area, side));

    let (swapped, give_up) = (vmstat("pswpin"), Instant::now() + Duration::from_secs(300));
    let (mut pages, mut exits) = ([0; 2], 0);
    while pages[0] < 2000 || pages[1] < 30 * REGION || exits < 4 || vmstat("pswpin") == swapped {
        assert!(Instant::now() < give_up, "only {pages:?} pages and {exits} exits");
        let (side, huge) = (rng.usize(..2), rng.u8(..3) == 0);
        let pair = [&children[side], &children[1 - side]];
        pages[usize::from(huge)] += trade(&lab, &mut rng, huge, pair, &area);
        if children[side].has_exited() {
            let fresh = spawn(rng.fork(), &mut area, side);
            std::mem::replace(&mut children[side], fresh).join();
            exits += 1;
        }
    }
    children.into_iter().for_each(Child::join);
}
