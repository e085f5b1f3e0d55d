//! A process's VMAs: which of them could hold huge pages, and what excludes the others.

pub mod file;
pub mod smaps;
pub mod vma;
