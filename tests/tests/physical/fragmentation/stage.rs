//! The gigabytes that can be emptied, held so that a test decides what lies in them.

use std::io::PipeReader;
use std::ops::Range;

use hugepaged_mmshim::Device;
use hugepaged_mmshim::abi::Status;
use hugepaged_tests::harness::lab::Setting;
use hugepaged_tests::harness::{eventually, let_the_kernel_settle};

use super::pipes::FullPipe;
use super::{BLOCK_PAGES, GIGABYTE_FRAMES, Occupants, blocks, frames};

/// Base pages everywhere would take minutes under emulation.
const BASE_PAGE_STRIDE: usize = 16;
const HEADROOM_PIPES: usize = 16;
const UNMOVABLE_PAGES: u32 = 8192;

pub struct Stage {
    device: Device,
    pub gigabytes: Vec<u32>,
    /// With the pipes whose pages spoil them.
    spoilt: Vec<(u32, Vec<PipeReader>)>,
    tolerates_kernel_memory: bool,
    _settings: [Setting; 3],
}

impl Stage {
    pub fn new() -> Self {
        // Nothing but the method under test may move pages.
        let _settings = ["compaction_proactiveness", "watermark_boost_factor", "swappiness"]
            .map(|name| Setting::new(&format!("/proc/sys/vm/{name}"), "0"));
        let device = Device::open().unwrap();
        let gigabytes = ((0..).zip(device.gigabytes().unwrap()))
            .filter(|(_, counts)| u64::from(counts.free + counts.movable) == GIGABYTE_FRAMES)
            .map(|(number, _)| number)
            .collect();
        Self { device, gigabytes, spoilt: Vec::new(), tolerates_kernel_memory: false, _settings }
    }

    /// For a test that fills all memory. The kernel then allocates in these gigabytes too, and may
    /// keep a few pages there for good.
    pub fn tolerating_kernel_memory(self) -> Self {
        Self { tolerates_kernel_memory: true, ..self }
    }

    /// Returns whether it is as empty as it has to get.
    fn try_to_empty(&self, gigabyte: u32) -> bool {
        match self.device.evacuate(frames(gigabyte), &[], u32::MAX, 0).unwrap().status.into() {
            Status::Done => true,
            Status::Unmovable => self.tolerates_kernel_memory,
            _ => false,
        }
    }

    fn hold_free_blocks(&self, gigabyte: u32) {
        self.device.evacuate(frames(gigabyte), &[], 0, 0).unwrap();
    }

    fn is_spoilt(&self, gigabyte: u32) -> bool {
        self.spoilt.iter().any(|(number, _)| *number == gigabyte)
    }

    /// Empties and holds them. What starts now puts its kernel memory elsewhere.
    pub fn clear(&self) {
        if self.tolerates_kernel_memory {
            // Most of what the kernel took is freed a moment after the cache that it served.
            let_the_kernel_settle();
        }
        for &gigabyte in &self.gigabytes {
            let is_clear = self.is_spoilt(gigabyte) || eventually(|| self.try_to_empty(gigabyte));
            assert!(is_clear, "gigabyte {gigabyte}: {:?}", self.device.gigabytes());
            self.hold_free_blocks(gigabyte);
        }
    }

    /// Leaves free blocks of the unmovable type outside, which the kernel then uses first.
    pub fn make_room_for_kernel(&self) {
        drop((0..HEADROOM_PIPES).map(|_| FullPipe::new()).collect::<Vec<_>>());
    }

    /// Scatters single pages of kernel memory over some blocks of a held gigabyte.
    pub fn spoil(&mut self, gigabyte: u32) {
        self.device.release(frames(gigabyte)).unwrap();
        let mut pipes = Vec::new();
        while self.device.gigabytes().unwrap()[gigabyte as usize].unmovable < UNMOVABLE_PAGES {
            pipes.extend((0..8).map(|_| FullPipe::new()));
        }
        self.spoilt.push((gigabyte, pipes.into_iter().map(FullPipe::keep_last_page).collect()));
        self.hold_free_blocks(gigabyte);
    }

    /// Zeroes those of the blocks that are held, which `place` would do more slowly.
    fn prepare(&self, blocks: &[Range<u64>]) -> Vec<u64> {
        let is_held =
            |block: &&Range<u64>| self.device.zero((*block).clone(), 1).unwrap().held == 1;
        blocks.iter().filter(is_held).map(|block| block.start).collect()
    }

    /// Puts base pages on `percent` of the frames of every 16th block of a held gigabyte.
    pub fn scatter_base_pages(&self, gigabyte: u32, percent: u8, seed: u64) -> Occupants {
        let chosen: Vec<_> = blocks(gigabyte).step_by(BASE_PAGE_STRIDE).collect();
        let mut random = fastrand::Rng::with_seed(seed);
        Occupants::scattered(&self.device, &self.prepare(&chosen), || random.u8(..100) < percent)
    }

    /// Puts huge pages on `percent` of the other blocks.
    pub fn scatter_huge_pages(&self, gigabyte: u32, percent: u8, seed: u64) -> Occupants {
        let others = blocks(gigabyte).enumerate().filter(|(index, _)| index % BASE_PAGE_STRIDE > 0);
        let mut chosen: Vec<_> = others.map(|(_, block)| block).collect();
        fastrand::Rng::with_seed(seed).shuffle(&mut chosen);
        chosen.truncate(chosen.len() * usize::from(percent) / 100);
        Occupants::huge(&self.device, &self.prepare(&chosen))
    }

    /// Gives back all of each held gigabyte but its first block.
    pub fn release_but_one_block(&self) {
        for frames in self.gigabytes.iter().map(|&number| frames(number)) {
            self.device.release(frames.start + BLOCK_PAGES as u64..frames.end).unwrap();
        }
    }

    pub fn release(&self) {
        self.gigabytes.iter().for_each(|&number| _ = self.device.release(frames(number)).unwrap());
    }
}
