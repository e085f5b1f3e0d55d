//! A read-only mapping of one region of an object in our own address space. It shows the object's
//! pages whichever of them its mappers have touched. Its memory is never read.

#![allow(unsafe_code)]

use std::ffi::c_void;
use std::fs::File;
use std::num::NonZeroUsize;
use std::ptr::NonNull;

use hugepaged_types::{PAGES_PER_REGION, Region, VirtAddr};
use nix::errno::Errno;
use nix::sys::mman::{self, MapFlags, ProtFlags};

const PAGE: usize = 4096;
const REGION: NonZeroUsize = NonZeroUsize::new(PAGE * PAGES_PER_REGION as usize).unwrap();
/// A reservation of this length holds an aligned region wherever it lands.
const RESERVED: NonZeroUsize = NonZeroUsize::new(2 * REGION.get()).unwrap();

/// Only advice that keeps the contents of memory.
#[repr(i32)]
enum Advice {
    Random = libc::MADV_RANDOM,
    PopulateRead = libc::MADV_POPULATE_READ,
    Collapse = libc::MADV_COLLAPSE,
}

pub(super) struct Window {
    reservation: NonNull<c_void>,
}

impl Window {
    pub fn map(file: &File, region: Region) -> nix::Result<Self> {
        let offset = region.start().0.try_into().map_err(|_| Errno::EOVERFLOW)?;
        // SAFETY: a new anonymous mapping, at an address of the kernel's choice, aliases nothing.
        let reservation = unsafe {
            mman::mmap_anonymous(None, RESERVED, ProtFlags::PROT_NONE, MapFlags::MAP_PRIVATE)
        }?;
        let window = Self { reservation };
        let start = NonZeroUsize::new(window.start().addr());
        let flags = MapFlags::MAP_SHARED | MapFlags::MAP_FIXED;
        // SAFETY: this replaces a part of our own reservation, into which no reference points.
        unsafe { mman::mmap(start, REGION, ProtFlags::PROT_READ, flags, file, offset) }?;
        Ok(window)
    }

    fn start(&self) -> *mut c_void {
        self.reservation.as_ptr().map_addr(|address| address.next_multiple_of(REGION.get()))
    }

    pub fn region(&self) -> Region {
        Region::containing(VirtAddr(self.start().addr() as u64))
    }

    fn advise(&self, length: usize, advice: Advice) -> nix::Result<()> {
        // SAFETY: the range is in our mapping, and no `Advice` changes a byte.
        Errno::result(unsafe { libc::madvise(self.start(), length, advice as i32) }).map(drop)
    }

    /// The pages that `mincore` finds in memory.
    pub fn resident(&self) -> nix::Result<u16> {
        let mut pages = [0u8; PAGES_PER_REGION as usize];
        // SAFETY: the kernel writes one byte for each page of our mapping, and `pages` has as many.
        Errno::result(unsafe { libc::mincore(self.start(), REGION.get(), pages.as_mut_ptr()) })?;
        Ok(pages.iter().map(|page| u16::from(page & 1)).sum())
    }

    /// Maps every page, without readahead. All must be resident, or this reads or allocates them.
    pub fn populate(&self) -> nix::Result<()> {
        self.advise(REGION.get(), Advice::Random)?;
        self.advise(REGION.get(), Advice::PopulateRead)
    }

    /// The kernel judges the VMA before it rounds the range down, so this collapses nothing.
    pub fn is_collapsible(&self) -> bool {
        self.advise(PAGE, Advice::Collapse) != Err(Errno::EINVAL)
    }
}

impl Drop for Window {
    fn drop(&mut self) {
        // SAFETY: this is the reservation that `map` made, and no reference points into it.
        let _ = unsafe { mman::munmap(self.reservation, RESERVED.get()) };
    }
}
