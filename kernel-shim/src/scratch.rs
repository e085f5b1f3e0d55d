//! A region of our own memory, on which capabilities are probed and huge pages are touched.

#![allow(unsafe_code)]

use std::ffi::c_void;
use std::num::NonZeroUsize;
use std::ptr::NonNull;

use hugepaged_types::{PAGES_PER_REGION, Region, VirtAddr};
use nix::sys::mman::{self, MapFlags, MmapAdvise, ProtFlags};

use crate::{Error, Result};

const PAGE: usize = 4096;
const REGION: usize = PAGE * PAGES_PER_REGION as usize;
/// A mapping of this length holds an aligned region wherever it lands.
const LENGTH: NonZeroUsize = NonZeroUsize::new(2 * REGION).unwrap();

pub(crate) struct Scratch {
    mapping: NonNull<c_void>,
}

impl Scratch {
    /// Fills the first `pages` pages, as base pages whatever the host's THP mode, and starts each
    /// with `word`.
    pub fn new(pages: u16, word: u64) -> Result<Self> {
        let scratch = Self::reserve()?;
        // A first touch while only one page is writable cannot take a huge page, and leaves a page
        // table behind that later faults must use.
        scratch.make_writable(PAGE)?;
        scratch.write(0, word);
        scratch.make_writable(REGION)?;
        (1..pages.min(PAGES_PER_REGION)).for_each(|page| scratch.write(page, word));
        Ok(scratch)
    }

    /// Touches the region as one huge page, if the kernel grants that.
    pub fn huge() -> Result<Self> {
        let scratch = Self::reserve()?;
        scratch.make_writable(REGION)?;
        scratch.advise(MmapAdvise::MADV_HUGEPAGE)?;
        scratch.write(0, 1);
        Ok(scratch)
    }

    fn reserve() -> Result<Self> {
        // SAFETY: a new anonymous mapping, at an address of the kernel's choice, aliases nothing.
        let mapping = unsafe {
            mman::mmap_anonymous(None, LENGTH, ProtFlags::PROT_NONE, MapFlags::MAP_PRIVATE)
        };
        Ok(Self { mapping: mapping.map_err(Error::call("mmap"))? })
    }

    /// Frees its pages. The mapping still counts as written to.
    pub fn emptied(self) -> Result<Self> {
        self.advise(MmapAdvise::MADV_DONTNEED).map(|()| self)
    }

    fn advise(&self, advice: MmapAdvise) -> Result<()> {
        let start = NonNull::new(self.start()).expect("rounding up keeps it above zero");
        // SAFETY: the region lies inside our mapping, and no reference points into it.
        unsafe { mman::madvise(start, REGION, advice) }.map_err(Error::call("madvise"))
    }

    fn start(&self) -> *mut c_void {
        self.mapping.as_ptr().map_addr(|address| address.next_multiple_of(REGION))
    }

    pub fn region(&self) -> Region {
        Region::containing(VirtAddr(self.start().addr() as u64))
    }

    /// Splits a huge page's PMD into PTEs, and leaves the folio whole.
    pub fn split_pmd(&self) -> Result<()> {
        self.protect(PAGE, ProtFlags::PROT_READ)?;
        self.make_writable(PAGE)
    }

    pub fn sealed(self) -> Result<Self> {
        self.protect(REGION, ProtFlags::PROT_READ).map(|()| self)
    }

    fn make_writable(&self, length: usize) -> Result<()> {
        self.protect(length, ProtFlags::PROT_READ | ProtFlags::PROT_WRITE)
    }

    fn protect(&self, length: usize, protection: ProtFlags) -> Result<()> {
        let start = NonNull::new(self.start()).expect("rounding up keeps it above zero");
        // SAFETY: the region lies inside our mapping, and no reference points into it.
        unsafe { mman::mprotect(start, length, protection) }.map_err(Error::call("mprotect"))
    }

    fn write(&self, page: u16, word: u64) {
        let address = self.start().wrapping_byte_add(usize::from(page) * PAGE);
        // SAFETY: the caller has made this page of our region writable, and no reference points to it.
        unsafe { address.cast::<u64>().write_volatile(word) };
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        // SAFETY: this is the mapping that `reserve` made, and no reference points into it.
        let _ = unsafe { mman::munmap(self.mapping, LENGTH.get()) };
    }
}
