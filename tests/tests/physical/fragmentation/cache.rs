//! Clean page cache. A block device will not do: its cache is allocated as unmovable.

use std::fs::File;
use std::io::{self, Read};
use std::os::unix::fs::FileExt;
use std::path::Path;

use hugepaged_tests::harness::lab::vmstat;
use hugepaged_types::Bytes;
use nix::fcntl::{PosixFadviseAdvice, posix_fadvise};

use super::PAGE;
use super::mapping::Mapping;

pub struct CachedFile {
    file: File,
    size: Bytes,
}

impl CachedFile {
    /// Reads that much from its start.
    pub fn read(path: &Path, size: Bytes) -> Self {
        let file = File::open(path).unwrap();
        // The kernel splices this, so no byte is copied.
        let read = io::copy(&mut (&file).take(size.0), &mut File::create("/dev/null").unwrap());
        assert_eq!(read.unwrap(), size.0, "{} is too small", path.display());
        Self { file, size }
    }

    pub fn fill_memory() -> Self {
        let file = std::env::var_os("HUGEPAGED_LARGE_FILE")
            .expect("HUGEPAGED_LARGE_FILE must name a file as large as the guest's memory");
        Self::read(file.as_ref(), Bytes::pages(vmstat("nr_free_pages").cast_unsigned()))
    }

    /// Shuffles the order in which reclaim takes its pages.
    pub fn read_at_random(&self, reads: usize, seed: u64) {
        let mut random = fastrand::Rng::with_seed(seed);
        for _ in 0..reads {
            self.file.read_exact_at(&mut [0], random.u64(..self.size.0)).unwrap();
        }
    }

    pub fn resident(&self) -> Bytes {
        let mapping = Mapping::of(&self.file, usize::try_from(self.size.0).unwrap() / PAGE);
        Bytes::pages(mapping.resident_pages() as u64)
    }
}

impl Drop for CachedFile {
    fn drop(&mut self) {
        posix_fadvise(&self.file, 0, 0, PosixFadviseAdvice::POSIX_FADV_DONTNEED).unwrap();
    }
}
