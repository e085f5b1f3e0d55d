//! Collapses and splits transparent huge pages, through `process_madvise` or the shim.

pub mod actions;
pub mod interleave;
pub mod madvise;
pub mod mechanism;
pub mod overrides;
pub mod partially_mapped;
mod shim;
mod zero_filled;
