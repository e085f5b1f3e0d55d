//! A cgroup for a test's children.

use std::fs;
use std::io::{self, Read};

use nix::fcntl::{PosixFadviseAdvice, posix_fadvise};

use super::area::Area;
use super::guest::{counter, number, swap_disk, write};
use super::process::Child;
use super::sys::drain_lru_batches;
use super::{PAGE, REGION};

/// Without swap, so that only page cache can be reclaimed.
pub struct Cgroup {
    path: String,
}

impl Cgroup {
    pub fn create() -> Self {
        Self::named("mmshim-test")
    }

    pub fn named(name: &str) -> Self {
        let cgroup = Self { path: format!("/sys/fs/cgroup/{name}") };
        fs::create_dir(&cgroup.path).unwrap();
        write(&cgroup.file("memory.swap.max"), "0");
        cgroup
    }

    pub fn file(&self, name: &str) -> String {
        format!("{}/{name}", self.path)
    }

    /// As `/proc/kpagecgroup` names it.
    pub fn inode(&self) -> u64 {
        std::os::unix::fs::MetadataExt::ino(&std::fs::metadata(self.file("")).unwrap())
    }

    pub fn join(&self) {
        write(&self.file("cgroup.procs"), "0");
    }

    pub fn stat(&self, key: &str) -> usize {
        counter(&self.file("memory.stat"), key)
    }

    pub fn usage(&self) -> usize {
        number(&self.file("memory.current"))
    }

    /// A member with one page in the area and this much clean page cache, near the cgroup's limit.
    pub fn fill(&self, area: &mut Area, cache: u64) -> Child {
        let child = Child::paused(|parent| {
            self.join();
            area.write(0..1);
            let disk = swap_disk();
            posix_fadvise(&disk, 0, 0, PosixFadviseAdvice::POSIX_FADV_DONTNEED).unwrap();
            // No readahead, which would still be under way at the limit.
            posix_fadvise(&disk, 0, 0, PosixFadviseAdvice::POSIX_FADV_RANDOM).unwrap();
            io::copy(&mut (&disk).take(cache), &mut io::sink()).unwrap();
            parent.pause();
            area.check_all();
        });
        drain_lru_batches();
        write(&self.file("memory.max"), &(self.usage() + REGION * PAGE / 4).to_string());
        child
    }
}

impl Drop for Cgroup {
    fn drop(&mut self) {
        fs::remove_dir(&self.path).unwrap();
    }
}
