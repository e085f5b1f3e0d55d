//! A file's page cache, by `cachestat` (Linux 6.5).

#![allow(unsafe_code)]

use std::fs::File;
use std::os::fd::AsRawFd;

use hugepaged_types::Bytes;
use nix::errno::Errno;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PageCache {
    pub cached: Bytes,
    pub is_dirty: bool,
}

impl PageCache {
    pub fn of(file: &File) -> Self {
        const SYS_CACHESTAT: i64 = 451;
        let (whole_file, mut counts) = ([0u64; 2], [0u64; 5]);
        let fd = file.as_raw_fd();
        // SAFETY: the arrays have the layouts of `cachestat_range` and `cachestat`.
        let result = unsafe {
            libc::syscall(SYS_CACHESTAT, fd, whole_file.as_ptr(), counts.as_mut_ptr(), 0)
        };
        Errno::result(result).unwrap();
        let [cached, dirty, ..] = counts;
        Self { cached: Bytes::pages(cached), is_dirty: dirty > 0 }
    }
}
