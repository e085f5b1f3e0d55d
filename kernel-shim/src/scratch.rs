//! A region of our own memory, on which capabilities are probed.

#![allow(unsafe_code)]

use std::ffi::c_void;
use std::num::NonZeroUsize;
use std::ptr::NonNull;

use hugepaged_types::{PAGES_PER_REGION, Region, VirtAddr};
use nix::sys::mman::{self, MapFlags, ProtFlags};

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
        // SAFETY: a new anonymous mapping, at an address of the kernel's choice, aliases nothing.
        let mapping = unsafe {
            mman::mmap_anonymous(None, LENGTH, ProtFlags::PROT_NONE, MapFlags::MAP_PRIVATE)
        };
        let scratch = Self { mapping: mapping.map_err(Error::call("mmap"))? };
        // A first touch while only one page is writable cannot take a huge page, and leaves a page
        // table behind that later faults must use.
        scratch.make_writable(PAGE)?;
        scratch.write(0, word);
        scratch.make_writable(REGION)?;
        (1..pages.min(PAGES_PER_REGION)).for_each(|page| scratch.write(page, word));
        Ok(scratch)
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
        // SAFETY: `new` has made this page of our region writable, and no reference points to it.
        unsafe { address.cast::<u64>().write_volatile(word) };
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        // SAFETY: this is the mapping that `new` made, and no reference points into it.
        let _ = unsafe { mman::munmap(self.mapping, LENGTH.get()) };
    }
}
