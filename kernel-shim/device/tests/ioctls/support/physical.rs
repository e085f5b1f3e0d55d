//! Where pages are, according to the kernel, and how to put them somewhere.

use std::fs::{self, File};
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use hugepaged_mmshim::Device;
use hugepaged_mmshim::abi::{Item, Placement, Status};

use super::area::Area;
use super::guest::{vmstat, wait_until};
use super::lab::{Lab, lenient, outcome};
use super::process::Process;
use super::{PAGE, REGION};

/// In frames.
pub const BLOCK: u64 = 512;
pub const GIGABYTE: u64 = 1 << 18;

pub const KPF_DIRTY: u64 = 1 << 4;
pub const KPF_LRU: u64 = 1 << 5;
pub const KPF_BUDDY: u64 = 1 << 10;
pub const KPF_SWAPBACKED: u64 = 1 << 14;
pub const KPF_COMPOUND: u64 = 3 << 15;
pub const KPF_HUGETLB: u64 = 1 << 17;
pub const KPF_UNEVICTABLE: u64 = 1 << 18;
pub const KPF_HWPOISON: u64 = 1 << 19;
pub const KPF_IDLE: u64 = 1 << 25;
pub const KPF_PGTABLE: u64 = 1 << 26;
pub const KPF_MLOCKED: u64 = 1 << 33;

fn words(path: &str, first: u64, count: usize) -> Option<Vec<u64>> {
    let mut words = vec![0; count];
    File::open(path).ok()?.read_exact_at(bytemuck::cast_slice_mut(&mut words), first * 8).ok()?;
    Some(words)
}

fn pagemap(process: &Process, addr: u64, pages: usize) -> Option<impl Iterator<Item = u64>> {
    let entries = words(&format!("/proc/{}/pagemap", process.pid), addr / PAGE as u64, pages)?;
    Some(entries.into_iter().filter(|entry| entry >> 63 == 1).map(|entry| entry & ((1 << 55) - 1)))
}

/// `None` if the page is absent or the process is dead.
pub fn try_frame(process: &Process, addr: u64) -> Option<u64> {
    pagemap(process, addr, 1)?.next()
}

/// Of the pages that are present, in order.
pub fn frames_of(process: &Process, area: &Area) -> Vec<u64> {
    pagemap(process, area.start(), area.all().len()).unwrap().collect()
}

/// Always 0 on a kernel without `CONFIG_MEM_SOFT_DIRTY`.
pub fn soft_dirty_pages(process: &Process, area: &Area) -> usize {
    let path = format!("/proc/{}/pagemap", process.pid);
    let entries = words(&path, area.start() / PAGE as u64, area.all().len()).unwrap();
    entries.into_iter().filter(|entry| entry >> 55 & 1 == 1).count()
}

pub fn frame_flags(frame: u64) -> u64 {
    words("/proc/kpageflags", frame, 1).unwrap()[0]
}

/// Reports an uncorrected memory error. The frame is lost until the guest ends.
pub fn hard_offline(frame: u64) -> io::Result<()> {
    fs::write("/sys/devices/system/memory/hard_offline_page", (frame * PAGE as u64).to_string())
}

/// The inode of the cgroup that is charged for the frame.
pub fn cgroup_of(frame: u64) -> u64 {
    words("/proc/kpagecgroup", frame, 1).unwrap()[0]
}

/// The blocks in which the first `count` frames have this bit of kpageflags.
pub fn blocks_with(flag: u64, count: usize, frames: Range<u64>) -> Vec<u64> {
    let has_it = |&block: &u64| {
        words("/proc/kpageflags", block, count).is_some_and(|it| it.iter().all(|f| f & flag != 0))
    };
    frames.step_by(REGION).filter(has_it).collect()
}

pub fn gigabyte(number: u32) -> Range<u64> {
    u64::from(number) * GIGABYTE..u64::from(number + 1) * GIGABYTE
}

pub fn block_around(frame: u64) -> Range<u64> {
    let start = frame / BLOCK * BLOCK;
    start..start + BLOCK
}

/// In all reserves.
pub fn held_pages() -> usize {
    vmstat("nr_kernel_misc_reclaimable")
}

/// Holds a run of blocks that were free, from the middle of a gigabyte.
pub fn hold_in(device: &Device, number: u32, blocks: u16) -> Range<u64> {
    let length = u64::from(blocks) * BLOCK;
    let starts = gigabyte(number).step_by(REGION).skip(128).take(384 - usize::from(blocks));
    let can_be_held = |run: &Range<u64>| {
        let held = device.evacuate(run.clone(), &[], 0, 0).unwrap().held == blocks;
        if !held {
            device.release(run.clone()).unwrap();
        }
        held
    };
    starts.map(|start| start..start + length).find(can_be_held).expect("no run of blocks is free")
}

impl Lab {
    pub fn hold(&self, blocks: u16) -> Range<u64> {
        hold_in(&self.device, 0, blocks)
    }

    /// Held blocks in which no byte is zero.
    pub fn hold_soiled(&self, blocks: u16) -> Range<u64> {
        let frames = self.hold(blocks);
        self.soil(frames.clone());
        frames
    }

    /// Takes held blocks through a life as a process's memory, and holds them again.
    pub fn soil(&self, frames: Range<u64>) {
        let blocks = frames.clone().step_by(REGION).count();
        let mut area = Area::empty(blocks);
        self.place_all(&area, frames.clone());
        area.all().for_each(|page| area.bytes(page).fill(0xA5));
        drop(area);
        wait_until("the blocks are held again", || {
            usize::from(self.device.evacuate(frames.clone(), &[], 1 << 16, 0).unwrap().held)
                == blocks
        });
    }

    pub fn place_in(&self, process: &Process, item: Item, frame: u64, flags: u32) -> (Status, u16) {
        let mut items = [Placement { item, frame }];
        self.device.place(process.pidfd(), &mut items, flags).unwrap();
        outcome(&items[0].item)
    }

    pub fn place(&self, item: Item, frame: u64) -> (Status, u16) {
        self.place_in(&self.me, item, frame, 0)
    }

    pub fn place_all(&self, area: &Area, frames: Range<u64>) {
        for (region, frame) in frames.step_by(REGION).enumerate() {
            assert_eq!(self.place(lenient(area.region(region)), frame).0, Status::Done);
        }
    }

    /// Turns held blocks into written huge pages.
    pub fn huge_pages_at(&self, frames: Range<u64>) -> Area {
        let mut area = Area::empty(frames.clone().step_by(REGION).count());
        self.place_all(&area, frames.clone());
        area.write(area.all());
        assert!(frames_of(&self.me, &area).into_iter().eq(frames));
        area
    }

    pub fn small_pages_at(&self, frames: Range<u64>) -> Area {
        let area = self.huge_pages_at(frames);
        for region in 0..area.all().len() / REGION {
            assert_eq!(self.demote(area.region(region)), (Status::Done, 0));
        }
        area
    }

    /// The blocks of the range that are held, and those of them that are zeroed.
    pub fn stock(&self, frames: &Range<u64>) -> (u16, u16) {
        let blocks = self.device.zero(frames.clone(), 0).unwrap();
        (blocks.held, blocks.zeroed)
    }
}
