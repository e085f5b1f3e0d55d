//! An ioctl as plain bytes, so that any part of it can be made wrong.

#![allow(unsafe_code)]

use std::fs::File;
use std::mem::offset_of;
use std::ops::Range;
use std::os::fd::AsRawFd;

use bytemuck::{Pod, bytes_of, cast_slice, pod_read_unaligned};
use hugepaged_mmshim::abi::{self, Batch};
use nix::errno::Errno;

use super::area::Area;
use super::lab::{lenient, strict};
use super::moves::pages_to;
use super::process::Process;

// Every argument that has one of these fields has it at the same offset.
pub const SIZE: usize = offset_of!(Batch, size);
pub const FLAGS: usize = offset_of!(Batch, flags);
pub const PIDFD: usize = offset_of!(Batch, pidfd);
pub const ITEM_SIZE: usize = offset_of!(Batch, item_size);
pub const ITEMS: usize = offset_of!(Batch, items);
pub const NR_ITEMS: usize = offset_of!(Batch, nr_items);
pub const NR_DONE: usize = offset_of!(Batch, nr_done);

pub const MAX_SIZE: u32 = 4096;
pub const MAX_ITEMS: u32 = 1024;
/// Null, unmapped, non-canonical, the kernel's, and wrapping around.
pub const BAD_POINTERS: [u64; 5] = [0, 4096, 1 << 63, 0xffff_ffff_8100_0000, u64::MAX - 3];

#[derive(Clone)]
pub struct Call {
    pub request: u32,
    pub argument: Vec<u8>,
    /// Empty if the request takes no array.
    pub items: Vec<u8>,
    /// Sent in place of the address of `items`. The kernel must be unable to write there.
    pub bad_items_pointer: Option<u64>,
}

impl Call {
    pub fn info() -> Self {
        Self::new(abi::IOC_INFO, abi::Info::default())
    }

    pub fn scan(process: &Process, start: u64, end: u64, room: usize) -> Self {
        let scan = abi::Scan { pidfd: raw(process), start, end, ..Default::default() };
        Self::new(abi::IOC_SCAN, scan).with_items(&vec![abi::Region::default(); room])
    }

    pub fn batch(request: u32, process: &Process, items: &[abi::Item]) -> Self {
        Self::new(request, Batch { pidfd: raw(process), ..Default::default() }).with_items(items)
    }

    pub fn place(process: &Process, items: &[abi::Placement]) -> Self {
        let batch = Batch { pidfd: raw(process), ..Default::default() };
        Self::new(abi::IOC_PLACE, batch).with_items(items)
    }

    pub fn moves(process: &Process, items: &[abi::Move]) -> Self {
        let batch = Batch { pidfd: raw(process), ..Default::default() };
        Self::new(abi::IOC_MOVE, batch).with_items(items)
    }

    /// Of no block.
    pub fn anchor() -> Self {
        Self::new(abi::IOC_ANCHOR, abi::Anchors::default())
    }

    /// Without targets.
    pub fn evacuate(Range { start, end }: Range<u64>, max_copied: u32) -> Self {
        Self::new(abi::IOC_EVACUATE, abi::Evacuate { start, end, max_copied, ..Default::default() })
    }

    pub fn blocks(request: u32, Range { start, end }: Range<u64>, max_blocks: u32) -> Self {
        Self::new(request, abi::Blocks { start, end, max_blocks, ..Default::default() })
    }

    pub fn reserve(blocks: u32, max_zeroed: u32) -> Self {
        Self::new(abi::IOC_RESERVE, abi::Reserve { blocks, max_zeroed, ..Default::default() })
    }

    pub fn frames(room: usize) -> Self {
        let gigabytes = vec![abi::Gigabyte::default(); room];
        Self::new(abi::IOC_FRAMES, abi::Frames::default()).with_items(&gigabytes)
    }

    /// Without histograms.
    pub fn census(process: &Process, start: u64, end: u64, room: usize) -> Self {
        let census = abi::Tables { pidfd: raw(process), start, end, ..Default::default() };
        Self::new(abi::IOC_CENSUS, census).with_items(&vec![abi::Table::default(); room])
    }

    pub fn migrate_tables(process: &Process, items: &[abi::Migration]) -> Self {
        let batch = Batch { pidfd: raw(process), ..Default::default() };
        Self::new(abi::IOC_MIGRATE_TABLES, batch).with_items(items)
    }

    /// It only reports.
    pub fn replicate(process: &Process) -> Self {
        let call = abi::Replicate { pidfd: raw(process), ..Default::default() };
        Self::new(abi::IOC_REPLICATE, call).with_items(&[abi::Replica::default()])
    }

    pub fn govern(process: &Process) -> Self {
        Self::new(abi::IOC_GOVERN, abi::Govern { pidfd: raw(process), ..Default::default() })
    }

    /// A valid call of each request that takes a process, aimed at the area's first region.
    pub fn each_on_a_process(process: &Process, area: &Area) -> Vec<Self> {
        vec![
            Self::scan(process, area.start(), area.end(), 1),
            Self::census(process, area.start(), area.end(), 1),
            Self::migrate_tables(process, &[abi::Migration::default()]),
            Self::batch(abi::IOC_PROMOTE, process, &[lenient(area.start())]),
            Self::batch(abi::IOC_DEMOTE, process, &[strict(area.start())]),
            Self::place(process, &[abi::Placement { item: lenient(area.start()), frame: 0 }]),
            Self::batch(abi::IOC_ATTACH, process, &[strict(0)]),
            Self::batch(abi::IOC_DETACH, process, &[strict(0)]),
            Self::moves(process, &[pages_to(area, 0, 1, 0)]),
            Self::govern(process),
        ]
    }

    pub fn each(process: &Process, area: &Area) -> Vec<Self> {
        let on_memory = vec![
            Self::info(),
            Self::frames(1),
            Self::reserve(0, 0),
            Self::anchor(),
            Self::new(abi::IOC_RESIZE_POOL, abi::Resize::default()),
            Self::new(abi::IOC_SCRUB, abi::Scrub { max_blocks: 1, ..Default::default() }),
        ];
        [on_memory, Self::each_on_frames(0..512), Self::each_on_a_process(process, area)].concat()
    }

    /// None of them copies, zeroes or frees anything.
    pub fn each_on_frames(frames: Range<u64>) -> Vec<Self> {
        vec![
            Self::evacuate(frames.clone(), 0),
            Self::blocks(abi::IOC_ZERO, frames.clone(), 0),
            Self::blocks(abi::IOC_RELEASE, frames, 0),
        ]
    }

    pub fn each_with_an_array(process: &Process, area: &Area) -> Vec<Self> {
        Self::each(process, area).into_iter().filter(|call| !call.items.is_empty()).collect()
    }

    pub fn get<T: Pod>(&self, offset: usize) -> T {
        pod_read_unaligned(&self.argument[offset..][..size_of::<T>()])
    }

    pub fn set<T: Pod>(&mut self, offset: usize, value: T) {
        self.argument[offset..][..size_of::<T>()].copy_from_slice(bytes_of(&value));
    }

    pub fn with<T: Pod>(&self, offset: usize, value: T) -> Self {
        let mut changed = self.clone();
        changed.set(offset, value);
        changed
    }

    /// The items that the kernel finished, each without any padding.
    pub fn done<T: Pod>(&self) -> Vec<T> {
        let items = self.items.chunks(self.get::<u32>(ITEM_SIZE) as usize);
        let done = items.take(self.get::<u32>(NR_DONE) as usize);
        done.map(|item| pod_read_unaligned(&item[..size_of::<T>()])).collect()
    }

    pub fn run(&mut self, device: &File) -> nix::Result<()> {
        self.back_claimed_sizes();
        // SAFETY: both buffers are as long as the kernel may take them to be.
        unsafe { ioctl(device, self.request, self.argument.as_mut_ptr() as u64) }
    }

    /// Pads the buffers with zeroes to any legal size that the argument claims, and links them.
    pub fn back_claimed_sizes(&mut self) {
        let size = self.get::<u32>(SIZE).min(MAX_SIZE) as usize;
        self.argument.resize(self.argument.len().max(size), 0);
        if !self.items.is_empty() {
            let length = self.get::<u32>(ITEM_SIZE).min(MAX_SIZE) as usize
                * self.get::<u32>(NR_ITEMS).min(MAX_ITEMS) as usize;
            self.items.resize(self.items.len().max(length), 0);
            let address = self.items.as_mut_ptr() as u64;
            self.set(ITEMS, self.bad_items_pointer.unwrap_or(address));
        }
    }

    #[track_caller]
    pub fn succeeds(mut self, device: &File) -> Self {
        assert_eq!(self.run(device), Ok(()), "{}", self.describe());
        self
    }

    #[track_caller]
    pub fn fails(mut self, device: &File, errno: Errno) {
        assert_eq!(self.run(device), Err(errno), "{}", self.describe());
    }

    pub fn describe(&self) -> String {
        let start = |bytes: &[u8]| format!("{:02x?}", &bytes[..bytes.len().min(64)]);
        format!("{:#x} on {} with {}", self.request, start(&self.argument), start(&self.items))
    }

    fn new<T: Pod>(request: u32, argument: T) -> Self {
        let argument = bytes_of(&argument).to_vec();
        Self { request, argument, items: Vec::new(), bad_items_pointer: None }
            .with(SIZE, u32::try_from(size_of::<T>()).unwrap())
    }

    fn with_items<T: Pod>(mut self, items: &[T]) -> Self {
        self.set(ITEM_SIZE, u32::try_from(size_of::<T>()).unwrap());
        self.set(NR_ITEMS, u32::try_from(items.len()).unwrap());
        Self { items: cast_slice(items).to_vec(), ..self }
    }
}

fn raw(process: &Process) -> i32 {
    process.pidfd().as_raw_fd()
}

/// # Safety
/// Whatever is writable of the argument, and of any array that it names, must be the caller's.
pub unsafe fn ioctl(device: &File, request: u32, argument: u64) -> nix::Result<()> {
    // SAFETY: the caller vouches for it.
    Errno::result(unsafe { libc::ioctl(device.as_raw_fd(), request.into(), argument) }).map(drop)
}
