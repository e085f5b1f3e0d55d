//! What this kernel can do, found without the daemon's own probes. Enterprise kernels have backports
//! under old version numbers.

#![allow(unsafe_code)]

use std::path::Path;
use std::{fs, ptr};

pub fn knows_collapse() -> bool {
    // SAFETY: the range is empty, so the kernel only checks that it knows the advice.
    unsafe { libc::madvise(ptr::null_mut(), 0, libc::MADV_COLLAPSE) == 0 }
}

/// Whether it frees zero pages as it splits. This setting came with the same series of patches.
pub fn splitting_frees() -> bool {
    Path::new("/sys/kernel/mm/transparent_hugepage/shrink_underused").exists()
}

/// Only for what a kernel of at least some version must have.
pub fn kernel_version() -> Vec<u32> {
    let release = fs::read_to_string("/proc/sys/kernel/osrelease").unwrap_or_default();
    release.split(['.', '-']).take(2).filter_map(|part| part.trim().parse().ok()).collect()
}
