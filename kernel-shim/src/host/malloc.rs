//! The daemon's own allocator.

#![allow(unsafe_code)]

/// Has glibc give back the memory of large scans. By default it gives most threads an arena each,
/// and raises its thresholds with every large block that is freed, so that each arena keeps its peak
/// size. Setting a threshold turns that off.
pub fn keep_heap_small() {
    #[cfg(target_env = "gnu")]
    for (parameter, value) in [
        (libc::M_ARENA_MAX, 2),
        (libc::M_MMAP_THRESHOLD, 256 << 10),
        (libc::M_TRIM_THRESHOLD, 512 << 10),
    ] {
        // SAFETY: this sets a number that later calls of `malloc` and `free` read.
        unsafe { libc::mallopt(parameter, value) };
    }
}
