//! Collapses and splits transparent huge pages, through `process_madvise` or the shim.

pub mod actions;
mod backing;
pub(crate) mod collapse_times;
pub mod interleave;
pub mod madvise;
pub mod mechanism;
pub mod overrides;
pub mod partially_mapped;
pub mod prefault;
mod shim;
mod zero_filled;
