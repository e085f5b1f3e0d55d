//! An aligned gigabyte of memory that knows the first word of each of its pages.

#![allow(unsafe_code)]

use std::ffi::c_void;
use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::{ptr, slice};

use hugepaged_types::Span;
use nix::errno::Errno;

use crate::support::area::{ANONYMOUS, READ_WRITE};
use crate::support::lab::region_at;
use crate::support::{PAGE, REGION, guest};

pub const REGIONS: usize = 512;
pub const PAGES: usize = REGIONS * REGION;
pub const BYTES: usize = PAGES * PAGE;
pub const ALL: Range<usize> = 0..PAGES;
/// Its mapping goes on for this many pages on both sides.
pub const MARGIN: usize = 16 * REGION;
/// Has room to align it, and to move it up by two gigabytes.
const RESERVED: usize = 5 * BYTES;

pub struct Gigabyte {
    reservation: *mut c_void,
    base: *mut c_void,
    stamps: Vec<u64>,
    last_stamp: u64,
}

pub fn region(index: usize) -> Range<usize> {
    index * REGION..(index + 1) * REGION
}

impl Gigabyte {
    pub fn empty() -> Self {
        // SAFETY: without MAP_FIXED, no existing memory is affected.
        let reservation = unsafe { libc::mmap(ptr::null_mut(), RESERVED, 0, ANONYMOUS, -1, 0) };
        assert_ne!(reservation, libc::MAP_FAILED, "{}", Errno::last());
        let base = reservation.map_addr(|addr| (addr + 2 * MARGIN * PAGE).next_multiple_of(BYTES));
        let start = base.wrapping_byte_sub(MARGIN * PAGE);
        // SAFETY: the range lies in the new reservation.
        Errno::result(unsafe { libc::mprotect(start, BYTES + 2 * MARGIN * PAGE, READ_WRITE) })
            .unwrap();
        Self { reservation, base, stamps: vec![0; PAGES], last_stamp: 0 }
    }

    pub fn pointer(&self, page: usize) -> *mut c_void {
        self.base.wrapping_byte_add(page * PAGE)
    }

    pub fn address(&self, page: usize) -> u64 {
        self.pointer(page).expose_provenance() as u64
    }

    pub fn span(&self, pages: Range<usize>) -> Span {
        Span {
            start: region_at(self.address(pages.start)),
            end: region_at(self.address(pages.end)),
        }
    }

    /// The first is the stamp, and the others are the test's.
    pub fn words(&self, page: usize) -> &[AtomicU64] {
        assert!(page < PAGES + MARGIN);
        // SAFETY: the page is in our reservation, and only `&mut self` unmaps it.
        unsafe { slice::from_raw_parts(self.pointer(page).cast(), PAGE / 8) }
    }

    pub fn write(&mut self, pages: impl IntoIterator<Item = usize>) {
        for page in pages {
            self.last_stamp += 1;
            self.expect(page, self.last_stamp.wrapping_mul(0x9E37_79B9_7F4A_7C15));
            self.words(page)[0].store(self.stamps[page], Relaxed);
        }
    }

    /// Records what someone else has written.
    pub fn expect(&mut self, page: usize, stamp: u64) {
        self.stamps[page] = stamp;
    }

    #[track_caller]
    pub fn check(&self, pages: Range<usize>) {
        for page in pages {
            assert_eq!(self.words(page)[0].load(Relaxed), self.stamps[page], "page {page} changed");
        }
    }

    pub fn advise(&self, pages: Range<usize>, advice: i32) {
        // SAFETY: the range is ours, and is borrowed only as atomics, which may change.
        let result =
            unsafe { libc::madvise(self.pointer(pages.start), pages.len() * PAGE, advice) };
        Errno::result(result).unwrap();
    }

    pub fn purge(&mut self, pages: Range<usize>) {
        self.advise(pages.clone(), libc::MADV_DONTNEED);
        self.stamps[pages].fill(0);
    }

    pub fn protect(&self, pages: Range<usize>, protection: i32) {
        let start = self.pointer(pages.start);
        // SAFETY: the range is ours, and no byte changes.
        Errno::result(unsafe { libc::mprotect(start, pages.len() * PAGE, protection) }).unwrap();
    }

    pub fn unmap(&mut self, pages: Range<usize>) {
        // SAFETY: the range is ours, and nothing borrows it.
        let result = unsafe { libc::munmap(self.pointer(pages.start), pages.len() * PAGE) };
        Errno::result(result).unwrap();
    }

    /// Moves these pages up by two gigabytes, and from then on looks for every page there.
    pub fn relocate(&mut self, pages: Range<usize>) {
        let (source, length) = (self.pointer(pages.start), pages.len() * PAGE);
        self.base = self.pointer(2 * PAGES);
        let (target, flags) =
            (self.pointer(pages.start), libc::MREMAP_MAYMOVE | libc::MREMAP_FIXED);
        // SAFETY: both ranges are ours, and nothing borrows them.
        assert_eq!(unsafe { libc::mremap(source, length, length, flags, target) }, target);
    }

    /// A field of smaps, in pages, summed over the reservation.
    pub fn smaps(&self, field: &str) -> usize {
        let ours = self.reservation.addr()..self.reservation.addr() + RESERVED;
        let (mut inside, mut kib) = (false, 0);
        for line in guest::read("/proc/self/smaps").lines() {
            let mut words = line.split_whitespace();
            let first = words.next().unwrap();
            if let Some((start, _)) = first.split_once('-') {
                inside = ours.contains(&usize::from_str_radix(start, 16).unwrap());
            } else if inside && first.strip_suffix(':') == Some(field) {
                kib += words.next().unwrap().parse::<usize>().unwrap();
            }
        }
        kib / 4
    }

    pub fn huge_regions(&self) -> usize {
        self.smaps("AnonHugePages") / REGION
    }

    pub fn has_leaf(&self) -> bool {
        let pages = self.smaps("AnonPudMapped");
        assert!(pages == 0 || pages == PAGES, "a leaf of {pages} pages");
        pages == PAGES
    }

    /// According to pagemap.
    pub fn frame(&self, page: usize) -> Option<u64> {
        let mut entry = [0; 8];
        let offset = self.address(page) / PAGE as u64 * 8;
        File::open("/proc/self/pagemap").unwrap().read_exact_at(&mut entry, offset).unwrap();
        let entry = u64::from_ne_bytes(entry);
        (entry >> 63 == 1).then_some(entry & ((1 << 55) - 1))
    }
}

impl Drop for Gigabyte {
    fn drop(&mut self) {
        // SAFETY: the reservation is ours, and nothing borrows it.
        unsafe { libc::munmap(self.reservation, RESERVED) };
    }
}
