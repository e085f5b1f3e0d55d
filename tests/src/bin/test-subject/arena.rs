//! The mapping under test, and what each of its pages must hold.

use std::collections::BTreeMap;
use std::ffi::c_void;
use std::hint::black_box;
use std::ops::Range;
use std::ptr;

use hugepaged_tests::harness::outwait_compaction;
use hugepaged_tests::order::{ARENA_START, Work};
use nix::errno::Errno;
use nix::sys::prctl;

const PAGE: u64 = 4096;
const PAGES: u64 = 512;
const REGION: u64 = PAGE * PAGES;

pub fn address(region: u64, page: u64) -> u64 {
    ARENA_START + region * REGION + page * PAGE
}

pub fn pointer(address: u64) -> *mut c_void {
    ptr::with_exposed_provenance_mut(usize::try_from(address).unwrap())
}

pub fn length(regions: &Range<u64>) -> usize {
    usize::try_from((regions.end - regions.start) * REGION).unwrap()
}

/// Never zero, and different for each word.
fn expected(address: u64) -> u64 {
    address.wrapping_mul(0x9e37_79b9_7f4a_7c15) | 1
}

pub fn read(address: u64) -> u64 {
    // SAFETY: callers pass aligned addresses in mapped parts of the arena, which no reference covers.
    unsafe { pointer(address).cast::<u64>().read_volatile() }
}

fn write(address: u64) {
    store(address, expected(address));
}

fn store(address: u64, word: u64) {
    // SAFETY: as for `read`.
    unsafe { pointer(address).cast::<u64>().write_volatile(word) };
}

pub fn madvise(start: u64, length: usize, advice: i32) {
    let result = outwait_compaction(
        // SAFETY: the range is in the arena, which no reference covers.
        || Errno::result(unsafe { libc::madvise(pointer(start), length, advice) }),
        |result| *result == Err(Errno::EAGAIN),
    );
    assert_eq!(result, Ok(0), "madvise {advice}");
}

fn protect_first_page(protection: i32) {
    // SAFETY: no reference covers the page, and the caller gives access back before it is used.
    assert_eq!(unsafe { libc::mprotect(pointer(ARENA_START), 4096, protection) }, 0);
}

pub fn advise(regions: Range<u64>, advice: i32) {
    madvise(address(regions.start, 0), length(&regions), advice);
}

pub fn share(regions: Range<u64>) {
    let (start, protection) =
        (pointer(address(regions.start, 0)), libc::PROT_READ | libc::PROT_WRITE);
    let flags = libc::MAP_SHARED | libc::MAP_ANONYMOUS | libc::MAP_FIXED;
    // SAFETY: the range is in the arena, which no reference covers.
    assert_eq!(unsafe { libc::mmap(start, length(&regions), protection, flags, -1, 0) }, start);
}

pub fn fill_alike(regions: Range<u64>) {
    on_base_pages(|| {
        (address(regions.start, 0)..address(regions.end, 0))
            .step_by(4096)
            .for_each(|page| store(page, 1))
    });
}

pub fn rewrite(regions: Range<u64>) {
    regions.for_each(|region| write(address(region, 0)));
}

/// Keeps a host in `always` mode from giving huge pages to `touch`.
fn on_base_pages(touch: impl FnOnce()) {
    let was_disabled = prctl::get_thp_disable().unwrap();
    prctl::set_thp_disable(true).unwrap();
    touch();
    prctl::set_thp_disable(was_disabled).unwrap();
}

#[derive(Default)]
pub struct Arena {
    /// How many pages at the start of each region hold data. The others hold zeroes.
    filled: BTreeMap<u64, u64>,
    pub hot: Vec<u64>,
    pub work: Work,
    /// How far the work has come.
    position: u64,
}

impl Arena {
    pub fn reserve(&mut self, regions: u64) {
        let flags = libc::MAP_PRIVATE
            | libc::MAP_ANONYMOUS
            | libc::MAP_NORESERVE
            | libc::MAP_FIXED_NOREPLACE;
        let start = pointer(ARENA_START);
        // SAFETY: MAP_FIXED_NOREPLACE leaves existing mappings alone.
        let mapped = unsafe {
            libc::mmap(
                start,
                length(&(0..regions)),
                libc::PROT_READ | libc::PROT_WRITE,
                flags,
                -1,
                0,
            )
        };
        assert_eq!(mapped, start, "mmap: {}", std::io::Error::last_os_error());
    }

    pub fn fill(&mut self, regions: Range<u64>, pages: u64) {
        on_base_pages(|| self.touch(regions, pages));
    }

    pub fn touch(&mut self, regions: Range<u64>, pages: u64) {
        for region in regions {
            let filled = self.filled.entry(region).or_default();
            (address(region, *filled)..address(region, pages)).step_by(8).for_each(write);
            *filled = pages.max(*filled);
        }
    }

    pub fn adopt(&mut self, regions: Range<u64>, pages: u64) {
        for region in regions {
            (0..pages).for_each(|page| _ = read(address(region, page)));
            self.filled.insert(region, pages);
        }
    }

    pub fn read_holes(&self, regions: Range<u64>) {
        on_base_pages(|| {
            (address(regions.start, 0)..address(regions.end, 0))
                .step_by(4096)
                .for_each(|a| _ = read(a))
        });
    }

    pub fn purge(&mut self, regions: Range<u64>, keep: u64, advice: i32) {
        for region in regions {
            madvise(address(region, keep), usize::try_from((PAGES - keep) * PAGE).unwrap(), advice);
            self.filled.entry(region).and_modify(|filled| *filled = keep.min(*filled));
        }
    }

    pub fn remap(&mut self, regions: Range<u64>, to: u64, page: u64) {
        let (from, bytes) = (pointer(address(regions.start, 0)), length(&regions));
        let flags = libc::MREMAP_MAYMOVE | libc::MREMAP_FIXED;
        // SAFETY: both ranges are in the arena, which no reference covers.
        let moved = unsafe { libc::mremap(from, bytes, bytes, flags, pointer(address(to, page))) };
        assert_ne!(moved, libc::MAP_FAILED, "mremap: {}", std::io::Error::last_os_error());
        for (old, new) in regions.zip(to..) {
            // What a word must hold follows from its address, so the data is written anew.
            if let Some(pages) = self.filled.remove(&old).filter(|_| page == 0) {
                self.touch(new..new + 1, pages);
            }
        }
    }

    pub fn unmap_tails(&mut self, regions: Range<u64>, keep: u64) {
        for region in regions {
            self.filled.entry(region).and_modify(|filled| *filled = keep.min(*filled));
            let bytes = usize::try_from((PAGES - keep) * PAGE).unwrap();
            // SAFETY: no reference covers the pages, and only the filled ones are touched again.
            assert_eq!(unsafe { libc::munmap(pointer(address(region, keep)), bytes) }, 0);
        }
    }

    pub fn unmap(&mut self, region: u64) {
        self.filled.remove(&region);
        // SAFETY: no reference covers the region, and without an entry it is not touched again.
        assert_eq!(unsafe { libc::munmap(pointer(address(region, 0)), length(&(0..1))) }, 0);
    }

    /// A few milliseconds' worth. Returns whether there is more to do at once.
    pub fn work(&mut self) -> bool {
        const READS: u64 = 1 << 17;
        for &region in &self.hot {
            for page in 0..self.filled.get(&region).copied().unwrap_or(0) {
                black_box(read(address(region, page)));
            }
        }
        self.position += 1;
        let mut random = fastrand::Rng::with_seed(self.position);
        match self.work {
            Work::Nothing => return false,
            Work::Tap(regions) => {
                (0..regions).for_each(|region| _ = read(address(region, 0)));
                return false;
            }
            Work::Walk(regions) => (0..READS)
                .for_each(|_| _ = read(ARENA_START + random.u64(..regions * REGION / 8) * 8)),
            Work::Stream(regions) => {
                let lines = self.position * READS..(self.position + 1) * READS;
                lines.for_each(|line| _ = read(ARENA_START + line * 64 % (regions * REGION)));
            }
            Work::Reprotect => {
                for _ in 0..100 {
                    protect_first_page(libc::PROT_NONE);
                    protect_first_page(libc::PROT_READ | libc::PROT_WRITE);
                    black_box(read(ARENA_START));
                }
            }
            Work::Scribble => {
                let with_zeroes = self.filled.iter().filter(|(_, filled)| **filled < PAGES);
                let words: Vec<u64> = with_zeroes
                    .map(|(&region, &filled)| address(region, random.u64(filled..PAGES)))
                    .collect();
                words.iter().copied().for_each(write);
                std::thread::sleep(std::time::Duration::from_micros(200));
                for word in words {
                    assert_eq!(read(word), expected(word), "a write to {word:#x} was lost");
                    store(word, 0);
                }
            }
        }
        true
    }

    pub fn verify(&self, with_zeroes: bool) -> u64 {
        for (&region, &filled) in &self.filled {
            let end = address(region, if with_zeroes { PAGES } else { filled });
            for word in (address(region, 0)..end).step_by(8) {
                let wanted = if word < address(region, filled) { expected(word) } else { 0 };
                assert_eq!(read(word), wanted, "the word at {word:#x} has changed");
            }
        }
        self.filled.len() as u64 * PAGES
    }
}
