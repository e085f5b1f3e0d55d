//! Memory of every kind for tables to map, and system calls that nix does not wrap.

#![allow(unsafe_code)]

use std::ffi::c_void;
use std::fs::File;
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;
use std::ptr;

use nix::errno::Errno;
use nix::sys::memfd::{MFdFlags, memfd_create};

use crate::support::area::{ANONYMOUS, Area, READ_WRITE};
use crate::support::process::{Child, Process};
use crate::support::{PAGE, REGION, sys};
use crate::tables::GIGABYTE;

/// Whole gigabytes of address space, whose PMD tables serve nothing else.
pub struct Expanse {
    reservation: *mut c_void,
    length: usize,
}

impl Expanse {
    pub fn reserve(gigabytes: usize) -> Self {
        let length = (gigabytes + 1) << 30;
        // SAFETY: without MAP_FIXED, no existing memory is affected.
        let reservation = unsafe { libc::mmap(ptr::null_mut(), length, 0, ANONYMOUS, -1, 0) };
        assert_ne!(reservation, libc::MAP_FAILED, "{}", Errno::last());
        Self { reservation, length }
    }

    /// Maps a file, or anonymous memory that asks for huge pages.
    pub fn map(&self, file: Option<&File>) {
        let (start, length) = (self.pointer(0), self.length - (1 << 30));
        let shared = |file: &File| (libc::MAP_SHARED | libc::MAP_NORESERVE, file.as_raw_fd());
        let (flags, fd) = file.map_or((ANONYMOUS, -1), shared);
        // SAFETY: the range is ours, and nothing borrows it.
        let result =
            unsafe { libc::mmap(start, length, READ_WRITE, flags | libc::MAP_FIXED, fd, 0) };
        assert_eq!(result, start, "{}", Errno::last());
        if file.is_none() {
            // SAFETY: the advice changes no byte.
            Errno::result(unsafe { libc::madvise(start, length, libc::MADV_HUGEPAGE) }).unwrap();
        }
    }

    pub fn region(&self, index: usize) -> u64 {
        self.pointer(index).addr() as u64
    }

    pub fn read(&self, region: usize) -> u64 {
        // SAFETY: the region is ours, and nothing borrows it.
        unsafe { self.pointer(region).cast::<u64>().read_volatile() }
    }

    pub fn write(&self, region: usize, value: u64) {
        // SAFETY: the region is ours, and nothing borrows it.
        unsafe { self.pointer(region).cast::<u64>().write_volatile(value) }
    }

    fn pointer(&self, region: usize) -> *mut c_void {
        assert!(((region * REGION * PAGE) as u64) < self.length as u64 - GIGABYTE);
        self.reservation.map_addr(|addr| addr.next_multiple_of(1 << 30) + region * REGION * PAGE)
    }
}

impl Drop for Expanse {
    fn drop(&mut self) {
        // SAFETY: the reservation is ours, and nothing borrows it.
        unsafe { libc::munmap(self.reservation, self.length) };
    }
}

pub fn shared_memory(bytes: usize, flags: MFdFlags) -> File {
    let file = File::from(memfd_create(c"tables", flags).unwrap());
    file.set_len(bytes as u64).unwrap();
    file
}

/// Small pages, huge pages, the zero page, a file's pages and swap, in an area of [`MIXED`] regions.
pub fn mixed_child(area: &mut Area) -> Child {
    Child::paused(|parent| {
        sys::bind_to_node(Some(0));
        let file = shared_memory(2 * REGION * PAGE, MFdFlags::empty());
        area.map(0..2 * REGION, libc::MAP_SHARED, file.as_raw_fd());
        area.advise(2 * REGION..6 * REGION, libc::MADV_HUGEPAGE);
        let pages = area.all().step_by(131);
        area.write(pages.clone());
        area.check([7 * REGION + 1]);
        area.write(8 * REGION..8 * REGION + 16);
        area.swap_out(8 * REGION..8 * REGION + 16);
        assert_eq!(Process::current().huge_regions(area), 4);
        parent.pause();
        area.check(pages.chain(8 * REGION..8 * REGION + 16));
    })
}

/// Enough for more than two rounds of PTE tables.
pub const MIXED: usize = 300;

/// Returns how many of the pages are on `node` afterwards.
pub fn move_pages(process: &Process, area: &Area, pages: Range<usize>, node: i16) -> usize {
    const MOVE_ALL: i32 = 1 << 2;
    let addresses: Vec<_> = pages.map(|page| area.pointer(page)).collect();
    let nodes = vec![i32::from(node); addresses.len()];
    let mut found = vec![-1i32; addresses.len()];
    let (pid, count) = (process.pid.as_raw(), addresses.len());
    let arrays = (addresses.as_ptr(), nodes.as_ptr(), found.as_mut_ptr());
    // SAFETY: each array has `count` items and outlives the call, and no byte of a page changes.
    let result = unsafe {
        libc::syscall(libc::SYS_move_pages, pid, count, arrays.0, arrays.1, arrays.2, MOVE_ALL)
    };
    Errno::result(result).unwrap();
    found.iter().filter(|&&found| found == node.into()).count()
}

/// Each page's frame or swap slot, and its flags.
pub fn pagemap(process: &Process, area: &Area) -> Vec<u8> {
    let mut entries = vec![0; area.all().len() * 8];
    let file = File::open(process.file("pagemap")).unwrap();
    file.read_exact_at(&mut entries, area.start() / PAGE as u64 * 8).unwrap();
    entries
}

/// Old PTE tables are freed after one.
pub fn await_grace_period() {
    // SAFETY: the call takes no pointer.
    let result = unsafe { libc::syscall(libc::SYS_membarrier, libc::MEMBARRIER_CMD_GLOBAL, 0, 0) };
    Errno::result(result).unwrap();
}

/// What `migratepages` does.
pub fn migrate_pages(process: &Process, from: i16, to: i16) {
    let (pid, masks) = (process.pid.as_raw(), [1u64 << from, 1 << to]);
    // SAFETY: the kernel reads one word of each mask, which outlives the call.
    let result = unsafe {
        libc::syscall(
            libc::SYS_migrate_pages,
            pid,
            64usize,
            &raw const masks[0],
            &raw const masks[1],
        )
    };
    Errno::result(result).unwrap();
}

/// Adds a data segment, and has the CPU read its descriptor.
pub fn make_and_use_an_ldt() {
    const WRITE: i32 = 0x11;
    const SELECTOR: u16 = 0b111;
    // Entry 0, from address 0, of one byte, for 32-bit code.
    let segment = [0u32, 0, 1, 1];
    // SAFETY: the kernel reads a four-word `user_desc`, which outlives the call.
    let result = unsafe {
        libc::syscall(libc::SYS_modify_ldt, WRITE, &raw const segment, size_of_val(&segment))
    };
    assert_eq!(result, 0);
    // SAFETY: 64-bit code makes no use of this register.
    unsafe { std::arch::asm!("mov es, {:x}", in(reg) SELECTOR) };
}
