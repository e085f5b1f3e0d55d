//! Aligned memory that knows what each of its pages should hold.

#![allow(unsafe_code)]

use std::collections::BTreeMap;
use std::ffi::c_void;
use std::ops::Range;
use std::os::fd::RawFd;
use std::{ptr, slice};

use hugepaged_types::Span;
use libc::{MAP_ANONYMOUS, MAP_FAILED, MAP_FIXED, MAP_NORESERVE, MAP_PRIVATE};
use nix::errno::Errno;

use super::guest::wait_until;
use super::lab::region_at;
use super::process::Process;
use super::sys::drain_lru_batches;
use super::{PAGE, REGION};

pub const READ_WRITE: i32 = libc::PROT_READ | libc::PROT_WRITE;
pub const ANONYMOUS: i32 = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
const WORDS: usize = PAGE / 8;

/// Inaccessible memory on both sides keeps it from merging with a neighbour.
pub struct Area {
    reservation: *mut c_void,
    base: *mut c_void,
    pages: usize,
    /// What each page's words derive from. A page without a stamp holds zeroes.
    stamps: BTreeMap<usize, u64>,
    last_stamp: u64,
}

impl Area {
    pub fn empty(regions: usize) -> Self {
        let pages = regions * REGION;
        // SAFETY: without MAP_FIXED, no existing memory is affected.
        let reservation =
            unsafe { libc::mmap(ptr::null_mut(), reserved(pages), 0, ANONYMOUS, -1, 0) };
        assert_ne!(reservation, MAP_FAILED, "{}", Errno::last());
        let base = reservation.map_addr(|addr| (addr + PAGE).next_multiple_of(REGION * PAGE));
        let mut area = Self { reservation, base, pages, stamps: BTreeMap::new(), last_stamp: 0 };
        area.map(0..pages, ANONYMOUS, -1);
        area
    }

    /// One region, of which these pages are written.
    pub fn with(pages: Range<usize>) -> Self {
        let mut area = Self::empty(1);
        area.write(pages);
        area
    }

    pub fn full() -> Self {
        Self::with(0..REGION)
    }

    /// Makes it huge without the shim, and without drawing khugepaged to it.
    pub fn collapsed(self) -> Self {
        wait_until("MADV_COLLAPSE succeeds", || {
            self.try_advise(self.all(), libc::MADV_COLLAPSE).is_ok()
        });
        self
    }

    pub fn all(&self) -> Range<usize> {
        0..self.pages
    }

    pub fn pointer(&self, page: usize) -> *mut c_void {
        assert!(page <= self.pages);
        self.base.wrapping_byte_add(page * PAGE)
    }

    pub fn region(&self, index: usize) -> u64 {
        self.pointer(index * REGION).expose_provenance() as u64
    }

    pub fn start(&self) -> u64 {
        self.region(0)
    }

    pub fn end(&self) -> u64 {
        self.region(self.pages / REGION)
    }

    pub fn span(&self) -> Span {
        Span { start: region_at(self.start()), end: region_at(self.end()) }
    }

    pub fn write(&mut self, pages: impl IntoIterator<Item = usize>) {
        for page in pages {
            self.last_stamp += 1;
            self.stamp(page, self.last_stamp);
        }
    }

    /// Pages with the same stamp are identical, and stamp 0 writes zeroes.
    pub fn stamp(&mut self, page: usize, stamp: u64) {
        for (index, word) in self.words(page).iter_mut().enumerate() {
            *word = expected(stamp, index);
        }
        self.stamps.insert(page, stamp);
    }

    pub fn write_zeroes(&mut self, pages: Range<usize>) {
        pages.for_each(|page| self.stamp(page, 0));
    }

    /// Leaves the page out of step with its stamp.
    pub fn bytes(&mut self, page: usize) -> &mut [u8] {
        bytemuck::cast_slice_mut(self.words(page))
    }

    /// Reads every word, so it maps the zero page over holes and swaps pages in.
    #[track_caller]
    pub fn check(&mut self, pages: impl IntoIterator<Item = usize>) {
        for page in pages {
            let stamp = self.stamps.get(&page).copied().unwrap_or(0);
            for (index, word) in self.words(page).iter().enumerate() {
                assert_eq!(*word, expected(stamp, index), "word {index} of page {page} changed");
            }
        }
    }

    #[track_caller]
    pub fn check_all(&mut self) {
        self.check(self.all());
    }

    /// Faster than [`Self::check`], for large ranges.
    #[track_caller]
    pub fn check_zeroes(&mut self, pages: Range<usize>) {
        for page in pages {
            assert!(*self.bytes(page) == [0; PAGE], "page {page} is not all zero");
        }
    }

    /// Replaces pages with a new mapping, whose contents must be zeroes.
    pub fn map(&mut self, pages: Range<usize>, flags: i32, fd: RawFd) {
        let (start, length) = self.extent(&pages);
        // SAFETY: the range is this area's, and nothing borrows it.
        let result = unsafe { libc::mmap(start, length, READ_WRITE, flags | MAP_FIXED, fd, 0) };
        assert_eq!(result, start, "{}", Errno::last());
        self.forget(pages);
    }

    /// The caller maps nothing else while the gap is open.
    pub fn unmap(&mut self, pages: Range<usize>) {
        let (start, length) = self.extent(&pages);
        // SAFETY: the range is this area's, and nothing borrows it.
        Errno::result(unsafe { libc::munmap(start, length) }).unwrap();
    }

    /// Moves pages with `mremap`, and leaves fresh memory behind.
    pub fn relocate(&mut self, from: Range<usize>, to: usize) {
        let destination = to..to + from.len();
        let ((source, length), (target, _)) = (self.extent(&from), self.extent(&destination));
        let flags = libc::MREMAP_MAYMOVE | libc::MREMAP_FIXED;
        // SAFETY: both ranges are this area's, and nothing borrows them.
        if unsafe { libc::mremap(source, length, length, flags, target) } == MAP_FAILED {
            // The source spans two mappings. The kernel may have unmapped the destination by now.
            assert_eq!(Errno::last(), Errno::EFAULT);
            return self.map(destination, ANONYMOUS, -1);
        }
        let stamps: Vec<_> = from.clone().map(|page| self.stamps.get(&page).copied()).collect();
        self.map(from, ANONYMOUS, -1);
        self.stamps.extend(destination.zip(stamps.into_iter().map(Option::unwrap_or_default)));
    }

    pub fn purge(&mut self, pages: Range<usize>) {
        self.advise(pages.clone(), libc::MADV_DONTNEED);
        self.forget(pages);
    }

    pub fn advise(&mut self, pages: Range<usize>, advice: i32) {
        self.try_advise(pages, advice).unwrap();
    }

    /// Returns once these pages, and no others, are in swap.
    pub fn swap_out(&mut self, pages: Range<usize>) {
        let me = Process::current();
        wait_until("the pages are in swap, which the guest must have", || {
            drain_lru_batches();
            self.advise(pages.clone(), libc::MADV_PAGEOUT);
            me.pages(self, "Swap") == pages.len()
        });
    }

    pub fn protect(&mut self, pages: Range<usize>, protection: i32) {
        let (start, length) = self.extent(&pages);
        // SAFETY: the range is this area's, and nothing borrows it.
        Errno::result(unsafe { libc::mprotect(start, length, protection) }).unwrap();
    }

    /// Fills no hole.
    pub fn lock(&self) {
        let (start, length) = self.extent(&self.all());
        // SAFETY: locking changes no byte.
        Errno::result(unsafe { libc::mlock2(start, length, libc::MLOCK_ONFAULT) }).unwrap();
    }

    pub fn try_advise(&self, pages: Range<usize>, advice: i32) -> nix::Result<()> {
        let (start, length) = self.extent(&pages);
        // SAFETY: the range is this area's, and nothing borrows it.
        Errno::result(unsafe { libc::madvise(start, length, advice) }).map(drop)
    }

    fn extent(&self, pages: &Range<usize>) -> (*mut c_void, usize) {
        assert!(pages.end <= self.pages);
        (self.pointer(pages.start), pages.len() * PAGE)
    }

    fn words(&mut self, page: usize) -> &mut [u64] {
        assert!(page < self.pages);
        // SAFETY: the page is this area's, and the borrow of `self` is exclusive.
        unsafe { slice::from_raw_parts_mut(self.pointer(page).cast(), WORDS) }
    }

    fn forget(&mut self, pages: Range<usize>) {
        self.stamps.retain(|page, _| !pages.contains(page));
    }
}

impl Drop for Area {
    fn drop(&mut self) {
        // SAFETY: the reservation is this area's, and nothing borrows it.
        unsafe { libc::munmap(self.reservation, reserved(self.pages)) };
    }
}

fn reserved(pages: usize) -> usize {
    (pages + 2 * REGION) * PAGE
}

fn expected(stamp: u64, index: usize) -> u64 {
    stamp.wrapping_mul(0x9E37_79B9_7F4A_7C15 + 2 * index as u64)
}
