//! What replicas of the page tables add to `mmap`, `mprotect` and `munmap` of 4 KiB pages.
//!
//! Each CPU is a group of its own, so there are as many replicas as CPUs. It needs root, the patched
//! kernel and 5 GiB of free memory. `docs/contributing/lab-results.md` has the method.

#![allow(unsafe_code)]

use std::ffi::c_void;
use std::num::NonZero;
use std::os::fd::{AsFd, FromRawFd, OwnedFd};
use std::ptr::NonNull;
use std::time::{Duration, Instant};
use std::{io, process, thread};

use hugepaged_mmshim::Device;
use hugepaged_mmshim::abi::{MAX_GROUPS, Status};
use hugepaged_types::VirtAddr;
use nix::errno::Errno;
use nix::sys::mman::{MapFlags, ProtFlags, mmap_anonymous, mprotect, munmap};
use nix::sys::prctl::set_thp_disable;

const PAGE: usize = 4096;
const STEPS: [&str; 4] = ["mmap", "mprotect", "next read", "munmap"];
/// The name and bytes of a mapping, the mappings in a round, and the pairs of rounds.
const SIZES: [(&str, usize, usize, usize); 3] =
    [("4 KiB", PAGE, 4096, 15), ("4 MiB", 4 << 20, 32, 15), ("4 GiB", 4 << 30, 1, 5)];

struct Replicator {
    device: Device,
    me: OwnedFd,
    groups: Vec<u8>,
}

impl Replicator {
    fn open() -> io::Result<Self> {
        // SAFETY: the call takes no pointer.
        let me = Errno::result(unsafe { libc::syscall(libc::SYS_pidfd_open, process::id(), 0) })?;
        // SAFETY: pidfd_open returns a new descriptor.
        let me = unsafe { OwnedFd::from_raw_fd(me.try_into().map_err(io::Error::other)?) };
        let cpus = thread::available_parallelism()?.get().min(MAX_GROUPS as usize);
        Ok(Self { device: Device::open()?, me, groups: (0..).take(cpus).collect() })
    }

    fn start(&self) -> io::Result<()> {
        let nodes: Vec<_> = self.groups.iter().map(|&cpu| node_of(cpu)).collect();
        let started = self.device.start_replicas(self.me.as_fd(), &nodes, &self.groups, u32::MAX);
        match started?.status.into() {
            Status::Done => Ok(()),
            refusal => Err(io::Error::other(format!("cannot replicate: {refusal:?}"))),
        }
    }

    /// So that each call finds its entries in every replica.
    fn fill(&self) -> io::Result<()> {
        let mut from = VirtAddr(0);
        loop {
            from = self.device.fill_replicas(self.me.as_fd(), from, u32::MAX)?.next;
            if from == VirtAddr(0) {
                return Ok(());
            }
        }
    }
}

fn node_of(cpu: u8) -> i32 {
    let has = |node: &i32| {
        std::path::Path::new(&format!("/sys/devices/system/cpu/cpu{cpu}/node{node}")).exists()
    };
    (0..1024).find(has).unwrap_or(0)
}

fn timed<T>(work: impl FnOnce() -> nix::Result<T>) -> io::Result<(Duration, T)> {
    let start = Instant::now();
    let result = work()?;
    Ok((start.elapsed(), result))
}

fn read_each_page(mapping: NonNull<c_void>, bytes: usize) {
    for offset in (0..bytes).step_by(PAGE) {
        // SAFETY: the offset lies in a readable mapping of ours.
        unsafe { mapping.as_ptr().cast::<u8>().wrapping_add(offset).read_volatile() };
    }
}

/// The time of each of [`STEPS`].
fn round(replicator: &Replicator, bytes: usize, count: usize) -> io::Result<[Duration; 4]> {
    let length = NonZero::new(bytes).ok_or(Errno::EINVAL)?;
    let rights = ProtFlags::PROT_READ | ProtFlags::PROT_WRITE;
    let flags = MapFlags::MAP_PRIVATE | MapFlags::MAP_POPULATE;
    // SAFETY: without an address, no existing memory is affected.
    let map = |_| unsafe { mmap_anonymous(None, length, rights, flags) };
    let (mapping, all) = timed(|| (0..count).map(map).collect::<nix::Result<Vec<_>>>())?;
    let on_all = |call: &dyn Fn(NonNull<c_void>) -> nix::Result<()>| {
        timed(|| all.iter().copied().try_for_each(call)).map(|(time, ())| time)
    };

    replicator.fill()?;
    // SAFETY: the mapping is ours, and is only read from here on.
    let protecting = on_all(&|it| unsafe { mprotect(it, bytes, ProtFlags::PROT_READ) })?;
    let reading = on_all(&|it| {
        read_each_page(it, bytes);
        Ok(())
    })?;
    replicator.fill()?;
    // SAFETY: the mapping is ours, and is not used again.
    let unmapping = on_all(&|it| unsafe { munmap(it, bytes) })?;
    Ok([mapping, protecting, reading, unmapping])
}

/// The least, the median and the greatest.
fn spread(mut values: Vec<f64>) -> [f64; 3] {
    values.sort_by(f64::total_cmp);
    [0, values.len() / 2, values.len() - 1].map(|index| values[index])
}

#[expect(clippy::cast_precision_loss, reason = "a round has a million pages at most")]
fn main() -> io::Result<()> {
    set_thp_disable(true)?;
    let replicator = Replicator::open()?;
    println!("Million PTEs a second, with {} replicas.", replicator.groups.len());
    println!("| Step | Size | Plain | Replicated | Ratio (range) |\n|---|---|---|---|---|");
    for (name, bytes, count, pairs) in SIZES {
        let mut rounds = Vec::new();
        for _ in 0..pairs {
            let plain = round(&replicator, bytes, count)?;
            replicator.start()?;
            rounds.push([plain, round(&replicator, bytes, count)?]);
            replicator.device.stop_replicas(replicator.me.as_fd())?;
        }
        let millions = (bytes / PAGE * count) as f64 / 1e6;
        for (step, call) in STEPS.iter().enumerate() {
            let rates = rounds.iter().map(|pair| pair.map(|it| millions / it[step].as_secs_f64()));
            let [plain, replicated] = [0, 1].map(|it| rates.clone().map(|pair| pair[it]).collect());
            let ([_, plain, _], [_, replicated, _]) = (spread(plain), spread(replicated));
            let [least, ratio, most] = spread(rates.map(|pair| pair[1] / pair[0]).collect());
            println!(
                "| {call} | {name} | {plain:.3} | {replicated:.3} | {ratio:.2} ({least:.2}–{most:.2}) |"
            );
        }
    }
    Ok(())
}
