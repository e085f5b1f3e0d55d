//! Shared memory that a test makes, and that subjects map.

use std::fs::File;
use std::os::fd::AsRawFd;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

use hugepaged_types::Bytes;
use nix::sys::memfd::{MFdFlags, memfd_create};

use super::Subject;
use crate::order::Mapped;

/// A memfd.
pub struct Segment {
    file: File,
    regions: u64,
}

impl Segment {
    pub fn new(regions: u64) -> Self {
        let file = File::from(memfd_create("segment", MFdFlags::MFD_CLOEXEC).unwrap());
        file.set_len(Bytes::regions(regions).0).unwrap();
        Self { file, regions }
    }

    pub fn path(&self) -> PathBuf {
        format!("/proc/{}/fd/{}", std::process::id(), self.file.as_raw_fd()).into()
    }

    /// A new subject that maps it, and has touched nothing.
    pub fn mapper(&self) -> Subject {
        Subject::mapping(&self.path(), self.regions, Mapped::Writable)
    }

    /// A new subject that has filled it, and keeps it hot.
    pub fn hot_mapper(&self) -> Subject {
        let mut subject = self.mapper();
        subject.fill(0..self.regions, 512);
        subject.heat(0..self.regions);
        subject
    }

    /// The memory that it holds, by the kernel's count.
    pub fn allocated(&self) -> Bytes {
        Bytes(self.file.metadata().unwrap().blocks() * 512)
    }
}
