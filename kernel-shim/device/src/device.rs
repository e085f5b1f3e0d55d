//! Safe calls on the open device.

#![allow(unsafe_code)]

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::fd::{AsRawFd, BorrowedFd};

use bytemuck::Pod;
use hugepaged_types::{Block, Frame, Region, Span, VirtAddr};

use crate::abi;

const PATH: &str = "/dev/mmshim";
const BLOCKS_IN_A_GIGABYTE: u32 = 512;

/// What one call of [`Device::census`] found.
#[derive(Clone, Debug)]
pub struct Census {
    tables: Vec<abi::Table>,
    histograms: Vec<u16>,
    nr_nodes: usize,
    /// The next call's start, which need not be an address. It is the range's end when finished.
    pub next: u64,
}

impl Census {
    /// Each item, with the number of its children on each node. Children come before their parent.
    pub fn tables(&self) -> impl Iterator<Item = (&abi::Table, &[u16])> {
        let row = |index: usize| &self.histograms[index * self.nr_nodes..][..self.nr_nodes];
        self.tables.iter().enumerate().map(move |(index, table)| (table, row(index)))
    }
}

/// What a call that starts or fills replicas left behind.
#[derive(Clone, Debug)]
pub struct Replicas {
    /// See [`abi::Status`].
    pub status: u16,
    /// One for each group, or none if the process is not replicated.
    pub items: Vec<abi::Replica>,
    /// Where a fill goes on. It is 0 when finished.
    pub next: VirtAddr,
}

/// Dropping it frees its reserve and replicas, and gives every process and virtual machine back to the
/// host's settings.
#[derive(Debug)]
pub struct Device {
    file: File,
    info: abi::Info,
}

impl Device {
    /// Fails with `NotFound` on a stock kernel, and with `Unsupported` on another ABI version.
    pub fn open() -> io::Result<Self> {
        let file = File::options().read(true).write(true).open(PATH)?;
        let info = abi::Info::default();
        // SAFETY: `info` holds no pointer.
        let info = unsafe { ioctl(&file, abi::IOC_INFO, info) }?;
        if info.abi_version != abi::ABI_VERSION {
            let message =
                format!("{PATH} has ABI version {}, not {}", info.abi_version, abi::ABI_VERSION);
            return Err(io::Error::new(io::ErrorKind::Unsupported, message));
        }
        Ok(Self { file, info })
    }

    pub fn info(&self) -> &abi::Info {
        &self.info
    }

    /// Up to `limit` occupied regions, and where to go on: `span.end` when finished.
    ///
    /// The kernel may stop early, even with no region to report.
    pub fn scan(
        &self,
        pidfd: BorrowedFd<'_>,
        span: Span,
        flags: u32,
        limit: usize,
    ) -> io::Result<(Vec<abi::Region>, Region)> {
        let nr_items = self.at_most_one_call(limit);
        let mut regions = vec![abi::Region::default(); nr_items as usize];
        let scan = abi::Scan {
            flags,
            pidfd: pidfd.as_raw_fd(),
            item_size: size::<abi::Region>(),
            items: address(&mut regions),
            nr_items,
            start: span.start.start().0,
            end: span.end.start().0,
            ..Default::default()
        };
        // SAFETY: `scan` names the extent of `regions`, which outlives the call.
        let scan = unsafe { ioctl(&self.file, abi::IOC_SCAN, scan) }?;
        regions.truncate(scan.nr_done as usize);
        Ok((regions, Region::containing(VirtAddr(scan.next))))
    }

    /// Sets `status` and `pages` in every item, of which there may be any number.
    ///
    /// After an error, some items may have been carried out.
    pub fn promote(
        &self,
        pidfd: BorrowedFd<'_>,
        items: &mut [abi::Item],
        flags: u32,
    ) -> io::Result<()> {
        self.run_batches(abi::IOC_PROMOTE, pidfd, items, flags)
    }

    /// Reports as [`Self::promote`] does.
    pub fn demote(&self, pidfd: BorrowedFd<'_>, items: &mut [abi::Item]) -> io::Result<()> {
        self.run_batches(abi::IOC_DEMOTE, pidfd, items, 0)
    }

    /// Reports as [`Self::promote`] does.
    pub fn place(
        &self,
        pidfd: BorrowedFd<'_>,
        items: &mut [abi::Placement],
        flags: u32,
    ) -> io::Result<()> {
        self.run_batches(abi::IOC_PLACE, pidfd, items, flags)
    }

    /// Sets `status` and the counts in every item, and is otherwise like [`Self::promote`].
    pub fn move_pages(
        &self,
        pidfd: BorrowedFd<'_>,
        items: &mut [abi::Move],
        flags: u32,
    ) -> io::Result<()> {
        self.run_batches(abi::IOC_MOVE, pidfd, items, flags)
    }

    /// Replaces the blocks that proactive compaction passes by. Those that do not exist are ignored.
    pub fn anchor(&self, ranges: &[Range<Block>]) -> io::Result<()> {
        let nr_blocks = self.info.nr_gigabytes * u64::from(BLOCKS_IN_A_GIGABYTE);
        let mut words = vec![0u64; (nr_blocks / 64).try_into().map_err(io::Error::other)?];
        for block in ranges.iter().flat_map(|range| range.start.0..range.end.0.min(nr_blocks)) {
            words[usize::try_from(block / 64).map_err(io::Error::other)?] |= 1 << (block % 64);
        }
        let anchors = abi::Anchors { blocks: address(&mut words), nr_blocks, ..Default::default() };
        // SAFETY: `anchors` names the extent of `words`, which outlives the call and is only read.
        unsafe { ioctl(&self.file, abi::IOC_ANCHOR, anchors) }.map(drop)
    }

    /// Maps each item's gigabyte with one leaf, and reports as [`Self::promote`] does.
    pub fn attach(&self, pidfd: BorrowedFd<'_>, items: &mut [abi::Item]) -> io::Result<()> {
        self.run_batches(abi::IOC_ATTACH, pidfd, items, 0)
    }

    /// Undoes [`Self::attach`], which leaves 512 huge pages.
    pub fn detach(&self, pidfd: BorrowedFd<'_>, items: &mut [abi::Item]) -> io::Result<()> {
        self.run_batches(abi::IOC_DETACH, pidfd, items, 0)
    }

    /// One step towards holding `frames`. Call again while the status is done and blocks are missing.
    pub fn evacuate(
        &self,
        frames: Range<u64>,
        targets: &[u32],
        max_copied: u32,
        flags: u32,
    ) -> io::Result<abi::Evacuate> {
        let evacuate = abi::Evacuate {
            flags,
            start: frames.start,
            end: frames.end,
            targets: targets.as_ptr().expose_provenance() as u64,
            nr_targets: self.at_most_one_call(targets.len()),
            max_copied,
            ..Default::default()
        };
        // SAFETY: `evacuate` names a part of `targets`, which is only read.
        unsafe { ioctl(&self.file, abi::IOC_EVACUATE, evacuate) }
    }

    /// Zeroes up to `max_blocks` more of the blocks held in `frames`. With none, it only counts.
    pub fn zero(&self, frames: Range<u64>, max_blocks: u32) -> io::Result<abi::Blocks> {
        self.on_blocks(abi::IOC_ZERO, frames, max_blocks)
    }

    /// Frees the blocks held in `frames`.
    pub fn release(&self, frames: Range<u64>) -> io::Result<abi::Blocks> {
        self.on_blocks(abi::IOC_RELEASE, frames, BLOCKS_IN_A_GIGABYTE)
    }

    /// Moves the number of loose blocks on `node` towards `blocks`, and zeroes some.
    pub fn reserve(&self, node: i32, blocks: u32, max_zeroed: u32) -> io::Result<abi::Reserve> {
        let reserve = abi::Reserve { node, blocks, max_zeroed, ..Default::default() };
        // SAFETY: `reserve` holds no pointer.
        unsafe { ioctl(&self.file, abi::IOC_RESERVE, reserve) }
    }

    /// One for each gigabyte of physical address space, in order.
    pub fn gigabytes(&self) -> io::Result<Vec<abi::Gigabyte>> {
        let count = u32::try_from(self.info.nr_gigabytes).map_err(io::Error::other)?;
        let mut gigabytes = vec![abi::Gigabyte::default(); count as usize];
        let mut first = 0;
        while first < count {
            let rest = &mut gigabytes[first as usize..];
            let frames = abi::Frames {
                first,
                item_size: size::<abi::Gigabyte>(),
                nr_items: self.at_most_one_call(rest.len()),
                items: address(rest),
                ..Default::default()
            };
            // SAFETY: `frames` names a part of `rest`, which outlives the call.
            let frames = unsafe { ioctl(&self.file, abi::IOC_FRAMES, frames) }?;
            first += progress(frames.nr_done, frames.nr_items)?;
        }
        Ok(gigabytes)
    }

    /// Up to `limit` items on the page tables that cover `range`, which `0..1 << 56` makes all.
    ///
    /// The kernel may stop early, even with no table to report.
    pub fn census(
        &self,
        pidfd: BorrowedFd<'_>,
        range: Range<u64>,
        nr_nodes: u16,
        limit: usize,
    ) -> io::Result<Census> {
        let nr_items = self.at_most_one_call(limit);
        let mut tables = vec![abi::Table::default(); nr_items as usize];
        let mut histograms = vec![0; tables.len() * usize::from(nr_nodes)];
        let census = abi::Tables {
            pidfd: pidfd.as_raw_fd(),
            item_size: size::<abi::Table>(),
            items: address(&mut tables),
            nr_items,
            start: range.start,
            end: range.end,
            histograms: address(&mut histograms),
            nr_nodes: nr_nodes.into(),
            ..Default::default()
        };
        // SAFETY: `census` names the extents of both arrays, which outlive the call.
        let census = unsafe { ioctl(&self.file, abi::IOC_CENSUS, census) }?;
        tables.truncate(census.nr_done as usize);
        Ok(Census { tables, histograms, nr_nodes: nr_nodes.into(), next: census.next })
    }

    /// Sets `status` and `moved` in every item, of which there may be any number.
    ///
    /// After an error, some items may have been carried out.
    pub fn migrate_tables(
        &self,
        pidfd: BorrowedFd<'_>,
        items: &mut [abi::Migration],
        flags: u32,
    ) -> io::Result<()> {
        self.run_batches(abi::IOC_MIGRATE_TABLES, pidfd, items, flags)
    }

    /// Moves the number of the pool's blocks on `node` towards `blocks`, and returns how far it came.
    pub fn resize_pool(&self, node: i32, blocks: u32) -> io::Result<u32> {
        self.resize(0, node, blocks)
    }

    /// As [`Self::resize_pool`], for a group's replicas. This thread's CPU writes new blocks first.
    pub fn resize_group_pool(&self, group: u8, blocks: u32) -> io::Result<u32> {
        self.resize(abi::POOL_GROUPS, group.into(), blocks)
    }

    /// The blocks of the pool of page tables, in order.
    pub fn pool(&self) -> io::Result<Vec<abi::Pooled>> {
        self.list_pool(0)
    }

    /// The blocks that the pool keeps for replicas, in order. Each `node` is a group.
    pub fn group_pools(&self) -> io::Result<Vec<abi::Pooled>> {
        self.list_pool(abi::POOL_GROUPS)
    }

    /// Gives group n a replica on `nodes[n]`, and CPU n the replica of `groups_by_cpu[n]`.
    pub fn start_replicas(
        &self,
        pidfd: BorrowedFd<'_>,
        nodes: &[i32],
        groups_by_cpu: &[u8],
        max_tables: u32,
    ) -> io::Result<Replicas> {
        let items = nodes.iter().map(|&node| abi::Replica { node, ..Default::default() });
        let call = abi::Replicate { flags: abi::REPLICATE_START, max_tables, ..Default::default() };
        self.replicate(pidfd, call, items.collect(), groups_by_cpu)
    }

    /// One step of copying ahead of faults. Go on from [`Replicas::next`] until that is 0.
    pub fn fill_replicas(
        &self,
        pidfd: BorrowedFd<'_>,
        from: VirtAddr,
        max_tables: u32,
    ) -> io::Result<Replicas> {
        let flags = abi::REPLICATE_FILL;
        let call = abi::Replicate { flags, max_tables, next: from.0, ..Default::default() };
        self.replicate(pidfd, call, room_for_replicas(), &[])
    }

    /// One for each group, or none if the process is not replicated.
    pub fn replicas(&self, pidfd: BorrowedFd<'_>) -> io::Result<Vec<abi::Replica>> {
        Ok(self.replicate(pidfd, abi::Replicate::default(), room_for_replicas(), &[])?.items)
    }

    /// No CPU walks a replica once this returns. Their memory is freed soon after.
    pub fn stop_replicas(&self, pidfd: BorrowedFd<'_>) -> io::Result<()> {
        let call = abi::Replicate { flags: abi::REPLICATE_STOP, ..Default::default() };
        self.replicate(pidfd, call, room_for_replicas(), &[]).map(drop)
    }

    /// Zeroes up to `max_blocks` free blocks from `frame` on.
    pub fn scrub(&self, frame: u64, max_blocks: u32) -> io::Result<abi::Scrub> {
        let scrub = abi::Scrub { next: frame, max_blocks, ..Default::default() };
        // SAFETY: `scrub` holds no pointer.
        unsafe { ioctl(&self.file, abi::IOC_SCRUB, scrub) }
    }

    /// Sets what is given, and reports on the process's virtual machine and on each node's share of it.
    pub fn guest(
        &self,
        pidfd: BorrowedFd<'_>,
        placement: Option<i32>,
        credit: Option<u32>,
    ) -> io::Result<(abi::Guest, Vec<abi::Share>)> {
        let mut shares = vec![abi::Share::default(); abi::GUEST_NODES as usize];
        let guest = abi::Guest {
            flags: placement.map_or(0, |_| abi::GUEST_PLACE)
                | credit.map_or(0, |_| abi::GUEST_GRANT),
            pidfd: pidfd.as_raw_fd(),
            item_size: size::<abi::Share>(),
            items: address(&mut shares),
            nr_items: abi::GUEST_NODES,
            placement: placement.unwrap_or(0),
            credit: credit.unwrap_or(0),
            ..Default::default()
        };
        // SAFETY: `guest` names the extent of `shares`, which outlives the call.
        let guest = unsafe { ioctl(&self.file, abi::IOC_GUEST, guest) }?;
        shares.truncate(guest.nr_done as usize);
        Ok((guest, shares))
    }

    /// Replaces the flags of the process's present address space.
    pub fn govern(&self, pidfd: BorrowedFd<'_>, flags: u32) -> io::Result<()> {
        self.govern_with(pidfd, flags, 0).map(drop)
    }

    /// As `govern`, with a limit on the blocks that its faults are granted in all. Returns how many
    /// they have been granted so far.
    pub fn govern_limited(&self, pidfd: BorrowedFd<'_>, flags: u32, limit: u32) -> io::Result<u32> {
        self.govern_with(pidfd, flags | abi::GOVERN_LIMIT_FAULTS, limit)
    }

    fn govern_with(&self, pidfd: BorrowedFd<'_>, flags: u32, blocks: u32) -> io::Result<u32> {
        let govern = abi::Govern { flags, pidfd: pidfd.as_raw_fd(), blocks, size: 0 };
        // SAFETY: `govern` holds no pointer.
        Ok(unsafe { ioctl(&self.file, abi::IOC_GOVERN, govern) }?.blocks)
    }

    fn resize(&self, flags: u32, node: i32, blocks: u32) -> io::Result<u32> {
        let resize = abi::Resize { flags, node, blocks, size: 0 };
        // SAFETY: `resize` holds no pointer.
        Ok(unsafe { ioctl(&self.file, abi::IOC_RESIZE_POOL, resize) }?.blocks)
    }

    fn list_pool(&self, flags: u32) -> io::Result<Vec<abi::Pooled>> {
        let mut all = Vec::<abi::Pooled>::new();
        let mut items = vec![abi::Pooled::default(); self.info.max_items as usize];
        loop {
            let next = all.last().map_or(0, |last| Block::containing(Frame(last.frame)).0 + 1);
            let frames = abi::Frames {
                flags,
                first: next.try_into().map_err(io::Error::other)?,
                item_size: size::<abi::Pooled>(),
                nr_items: self.info.max_items,
                items: address(&mut items),
                ..Default::default()
            };
            // SAFETY: `frames` names the extent of `items`, which outlives the call.
            let frames = unsafe { ioctl(&self.file, abi::IOC_LIST_POOL, frames) }?;
            all.extend(items.iter().take(frames.nr_done as usize));
            if frames.nr_done < frames.nr_items {
                return Ok(all);
            }
        }
    }

    fn replicate(
        &self,
        pidfd: BorrowedFd<'_>,
        call: abi::Replicate,
        mut items: Vec<abi::Replica>,
        groups_by_cpu: &[u8],
    ) -> io::Result<Replicas> {
        let call = abi::Replicate {
            pidfd: pidfd.as_raw_fd(),
            item_size: size::<abi::Replica>(),
            nr_items: self.at_most_one_call(items.len()),
            items: address(&mut items),
            cpus: groups_by_cpu.as_ptr().expose_provenance() as u64,
            nr_cpus: groups_by_cpu.len().try_into().map_err(io::Error::other)?,
            ..call
        };
        // SAFETY: `call` names the extents of both arrays, which outlive the call.
        // Only `items` is written.
        let call = unsafe { ioctl(&self.file, abi::IOC_REPLICATE, call) }?;
        items.truncate(call.nr_done as usize);
        Ok(Replicas { status: call.status, items, next: VirtAddr(call.next) })
    }

    fn on_blocks(
        &self,
        request: u32,
        Range { start, end }: Range<u64>,
        max_blocks: u32,
    ) -> io::Result<abi::Blocks> {
        let blocks = abi::Blocks { start, end, max_blocks, ..Default::default() };
        // SAFETY: `blocks` holds no pointer.
        unsafe { ioctl(&self.file, request, blocks) }
    }

    fn run_batches<T: Pod>(
        &self,
        request: u32,
        pidfd: BorrowedFd<'_>,
        mut items: &mut [T],
        flags: u32,
    ) -> io::Result<()> {
        while !items.is_empty() {
            let batch = abi::Batch {
                flags,
                pidfd: pidfd.as_raw_fd(),
                item_size: size::<T>(),
                nr_items: self.at_most_one_call(items.len()),
                items: address(items),
                ..Default::default()
            };
            // SAFETY: `batch` names a part of `items`, which outlives the call.
            // No request changes a byte of its target, so this is sound on our own memory too.
            let batch = unsafe { ioctl(&self.file, request, batch) }?;
            items = &mut items[progress(batch.nr_done, batch.nr_items)? as usize..];
        }
        Ok(())
    }

    fn at_most_one_call(&self, items: usize) -> u32 {
        u32::try_from(items).unwrap_or(u32::MAX).min(self.info.max_items)
    }
}

fn room_for_replicas() -> Vec<abi::Replica> {
    vec![abi::Replica::default(); abi::MAX_GROUPS as usize]
}

/// Keeps a loop from spinning on a call that succeeds and does nothing.
fn progress(done: u32, asked: u32) -> io::Result<u32> {
    if (1..=asked).contains(&done) {
        return Ok(done);
    }
    Err(io::Error::other(format!("{PATH} finished {done} of {asked} items")))
}

#[expect(clippy::cast_possible_truncation, reason = "the ABI's structures are tiny")]
const fn size<T: Pod>() -> u32 {
    size_of::<T>() as u32
}

fn address<T: Pod>(items: &mut [T]) -> u64 {
    items.as_mut_ptr().expose_provenance() as u64
}

/// # Safety
/// `argument` must be the structure that `request` takes. Any array that it names must be writable
/// if the kernel writes it, and hold the items that it claims.
unsafe fn ioctl<T: Pod>(file: &File, request: u32, mut argument: T) -> io::Result<T> {
    // Every argument starts with its own size.
    bytemuck::bytes_of_mut(&mut argument)[..4].copy_from_slice(&size::<T>().to_ne_bytes());
    // SAFETY: the caller vouches for the extents, and any bytes make a valid `Pod`.
    let result = unsafe { libc::ioctl(file.as_raw_fd(), request.into(), &raw mut argument) };
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(argument) }
}
