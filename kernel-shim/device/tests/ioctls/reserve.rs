//! Loose blocks serve faults and promotions, and the whole reserve goes back when it is needed.

use std::io::{self, Read};

use hugepaged_mmshim::Device;
use hugepaged_mmshim::abi::{self, GOVERN_FAULT_BASE, GOVERN_FAULT_HUGE, Status};
use nix::fcntl::{PosixFadviseAdvice, posix_fadvise};

use crate::support::area::Area;
use crate::support::call::Call;
use crate::support::cgroup::Cgroup;
use crate::support::guest::{MGLRU, Setting, meminfo_pages, swap_disk, vmstat, wait_until, write};
use crate::support::lab::{Lab, lenient, strict};
use crate::support::physical::{gigabyte, held_pages, hold_in};
use crate::support::process::{Child, Process};
use crate::support::{REGION, sys};

/// The loose blocks, and those of them that are zeroed.
fn reserve(lab: &Lab, blocks: u32, max_zeroed: u32) -> (u32, u32) {
    let reserve = lab.device.reserve(0, blocks, max_zeroed).unwrap();
    (reserve.held, reserve.zeroed)
}

/// The allocator hands out first what was freed last.
pub fn soil_free_blocks(blocks: usize) {
    let mut area = Area::empty(blocks);
    area.advise(area.all(), libc::MADV_HUGEPAGE);
    area.all().for_each(|page| area.bytes(page).fill(0xA5));
}

/// Holds all that the kernel will give, partly fixed and partly loose.
fn hold_everything(lab: &Lab) {
    lab.device.evacuate(gigabyte(0), &[], 0, 0).unwrap();
    let mut held = 0;
    while std::mem::replace(&mut held, reserve(lab, u32::MAX, 0).0) != held {}
    assert!(meminfo_pages("MemFree") < held_pages() / 4);
}

#[test]
#[ignore = "needs the patched kernel: ./dev test --kernel"]
fn the_number_of_loose_blocks_follows_the_calls_and_counts_as_available() {
    let lab = Lab::enter();
    let available = meminfo_pages("MemAvailable");
    assert_eq!((reserve(&lab, 600, 0), held_pages()), ((512, 0), 512 * REGION));
    assert!(meminfo_pages("MemAvailable") + 100 * REGION > available);
    assert_eq!([reserve(&lab, 20, 3), reserve(&lab, 20, 2)], [(20, 3), (20, 5)]);
    assert_eq!((reserve(&lab, 6, 0), held_pages()), ((6, 5), 6 * REGION));
    assert_eq!((reserve(&lab, 0, 9), held_pages()), ((0, 0), 0));
}

#[test]
#[ignore = "needs the patched kernel: ./dev test --kernel"]
fn release_frees_no_more_than_it_is_told() {
    let lab = Lab::enter();
    let frames = gigabyte(0);
    let held = Call::evacuate(frames.clone(), 0).succeeds(&lab.raw).get::<abi::Evacuate>(0).held;
    for (max_blocks, left) in [(0, held), (3, held - 3), (512, 0)] {
        let call = Call::blocks(abi::IOC_RELEASE, frames.clone(), max_blocks).succeeds(&lab.raw);
        assert_eq!((call.get::<abi::Blocks>(0).held, held_pages()), (left, left as usize * REGION));
    }
}

#[test]
#[ignore = "needs the patched kernel: ./dev test --kernel"]
fn huge_faults_take_the_zeroed_loose_blocks_and_then_the_allocators() {
    let (lab, mut area) = (Lab::enter(), Area::empty(8));
    let fixed = lab.hold(1);
    lab.device.zero(fixed.clone(), 1).unwrap();
    soil_free_blocks(16);
    assert_eq!(reserve(&lab, 8, 5), (8, 5));
    let [served, faults] = ["thp_reserve_zeroed_alloc", "thp_fault_alloc"].map(vmstat);

    lab.device.govern(lab.me.pidfd(), GOVERN_FAULT_HUGE).unwrap();
    (0..8).for_each(|region| area.write_zeroes(region * REGION..region * REGION + 1));
    lab.device.govern(lab.me.pidfd(), 0).unwrap();
    assert_eq!(lab.me.huge_regions(&area), 8);
    assert_eq!(vmstat("thp_reserve_zeroed_alloc"), served + 5);
    assert!(vmstat("thp_fault_alloc") >= faults + 8);
    assert_eq!((held_pages(), lab.stock(&fixed)), (4 * REGION, (1, 1)));
    area.check_zeroes(area.all());
}

#[test]
#[ignore = "needs the patched kernel: ./dev test --kernel"]
fn only_the_governors_reserve_serves_a_fault() {
    let (lab, other) = (Lab::enter(), Device::open().unwrap());
    reserve(&lab, 2, 2);
    for (device, flags) in
        [(&other, 0), (&other, GOVERN_FAULT_HUGE), (&lab.device, GOVERN_FAULT_BASE)]
    {
        let mut area = Area::empty(1);
        area.advise(area.all(), libc::MADV_HUGEPAGE);
        device.govern(lab.me.pidfd(), flags).unwrap();
        area.write(0..1);
        device.govern(lab.me.pidfd(), 0).unwrap();
        assert_eq!(held_pages(), 2 * REGION, "with flags {flags:#b}");
    }
}

#[test]
#[ignore = "needs the patched kernel: ./dev test --kernel"]
fn a_fault_in_a_full_cgroup_gets_a_small_page_and_leaves_the_block() {
    let (lab, mut area, cgroup) = (Lab::enter(), Area::empty(1), Cgroup::create());
    let child = Child::paused(|parent| {
        cgroup.join();
        parent.pause();
        area.write(0..1);
        assert_eq!(Process::current().huge_regions(&area), 0);
    });
    write(&cgroup.file("memory.max"), "1500K");
    reserve(&lab, 1, 1);
    lab.device.govern(child.pidfd(), GOVERN_FAULT_HUGE).unwrap();
    child.finish();
    assert_eq!(reserve(&lab, 1, 0), (1, 1));
}

#[test]
#[ignore = "needs the patched kernel: ./dev test --kernel"]
fn promotion_uses_a_loose_block_and_leaves_zeroes_in_the_holes() {
    let lab = Lab::enter();
    for zeroed in [0, 1] {
        let mut area = Area::with(100..200);
        soil_free_blocks(4);
        assert_eq!(reserve(&lab, 1, zeroed), (1, zeroed));
        let pipe = sys::pin(&area, 100);
        assert_eq!(lab.promote(lenient(area.start())), (Status::Pinned, 0));
        assert_eq!(lab.promote(strict(area.start())), (Status::TooManyHoles, 0));
        assert_eq!(held_pages(), REGION);
        drop(pipe);

        let served = vmstat("thp_reserve_zeroed_alloc");
        assert_eq!(lab.promote(lenient(area.start())), (Status::Done, 412));
        assert_eq!(
            (held_pages(), vmstat("thp_reserve_zeroed_alloc")),
            (0, served + zeroed as usize)
        );
        area.check_all();
    }
}

#[test]
#[ignore = "needs the patched kernel: ./dev test --kernel"]
fn closing_the_device_gives_everything_back() {
    let (_lab, device) = (Lab::enter(), Device::open().unwrap());
    hold_in(&device, 0, 50);
    device.reserve(0, 250, 2).unwrap();
    let free = meminfo_pages("MemFree");
    assert_eq!(held_pages(), 300 * REGION);
    drop(device);
    assert_eq!(held_pages(), 0);
    wait_until("the blocks are free", || meminfo_pages("MemFree") > free + 250 * REGION);
}

#[test]
#[ignore = "needs the patched kernel: ./dev test --kernel"]
fn killing_the_caller_in_the_middle_of_its_work_gives_everything_back() {
    let _lab = Lab::enter();
    let child = Child::spawn(|_| {
        let device = Device::open().unwrap();
        loop {
            device.evacuate(gigabyte(0), &[], 0, 0).unwrap();
            device.zero(gigabyte(0), 512).unwrap();
            device.release(gigabyte(0)).unwrap();
        }
    });
    wait_until("the child holds blocks", || held_pages() > 100 * REGION);
    child.kill();
    assert_eq!(held_pages(), 0);
}

#[test]
#[ignore = "needs the patched kernel: ./dev test --kernel"]
fn a_full_reserve_yields_before_swap_and_causes_no_oom_kill() {
    let lab = Lab::enter();
    let [kills, swapped, shrunk] = ["oom_kill", "pswpout", "thp_reserve_shrink"].map(vmstat);
    hold_everything(&lab);
    let held = held_pages();
    let mut area = Area::empty(meminfo_pages("MemFree") / REGION + 128);
    area.advise(area.all(), libc::MADV_POPULATE_WRITE);

    assert_eq!(vmstat("oom_kill"), kills);
    // kswapd can still be freeing blocks between the two readings.
    wait_until("every freed block is counted", || {
        (vmstat("thp_reserve_shrink") - shrunk) * REGION == held - held_pages()
    });
    assert!(
        (held / 2..held - 64 * REGION).contains(&held_pages()),
        "{} of {held} pages are left",
        held_pages()
    );
    assert!(vmstat("pswpout") - swapped < area.all().len() / 50);
}

#[test]
#[ignore = "needs the patched kernel: ./dev test --kernel"]
fn a_lack_of_huge_pages_alone_leaves_the_reserve_alone() {
    let lab = Lab::enter();
    let mut sieve = Area::empty(128);
    sieve.advise(sieve.all(), libc::MADV_POPULATE_WRITE);
    hold_everything(&lab);
    // A pin in each block keeps compaction from making huge pages of the gaps.
    let _pins: Vec<_> = (0..256).map(|half| sys::pin(&sieve, half * REGION / 2)).collect();
    (0..256).for_each(|half| sieve.purge(half * REGION / 2 + 1..(half + 1) * REGION / 2));
    let (held, stalls) = (held_pages(), vmstat("compact_stall"));

    let _pool = Setting::new("/proc/sys/vm/nr_hugepages", "1000");
    assert!(vmstat("compact_stall") > stalls);
    assert!(held_pages() > held * 3 / 4, "{} of {held} pages are left", held_pages());
}

#[test]
#[ignore = "needs the patched kernel: ./dev test --kernel"]
fn a_full_reserve_yields_before_a_cgroups_page_cache() {
    const CACHE: usize = 32 << 20;
    for mglru in ["y", "n"] {
        let (lab, cgroup, disk) = (Lab::enter(), Cgroup::create(), swap_disk());
        posix_fadvise(&disk, 0, 0, PosixFadviseAdvice::POSIX_FADV_DONTNEED).unwrap();
        let _mglru = Setting::new(MGLRU, mglru);
        let mut child = Child::paused(|parent| {
            cgroup.join();
            io::copy(&mut (&disk).take(CACHE as u64), &mut io::sink()).unwrap();
            parent.pause();
            let mut area = Area::empty(meminfo_pages("MemFree") / REGION + 128);
            area.advise(area.all(), libc::MADV_POPULATE_WRITE);
            parent.pause();
        });
        hold_everything(&lab);
        let held = held_pages();
        child.step();
        let cache = cgroup.stat("file");
        assert!(cache > CACHE * 9 / 10, "{cache} bytes are left, with MGLRU at {mglru}");
        assert!(held_pages() < held - 64 * REGION);
        child.finish();
    }
}
