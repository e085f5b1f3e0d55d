//! The daemon's own allocator.

#![allow(unsafe_code)]

/// glibc gives most threads an arena each, which keeps its peak size. With dozens of workers that
/// take turns at large scans, the daemon would seem to leak for hours.
pub fn limit_malloc_arenas() {
    #[cfg(target_env = "gnu")]
    // SAFETY: this sets a number that `malloc` reads when a thread first allocates.
    unsafe {
        libc::mallopt(libc::M_ARENA_MAX, 2);
    }
}
