//! Opens an object through `/proc/PID/map_files`, and asks its page cache what it holds.

use std::cell::OnceCell;
use std::fs::File;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};

use hugepaged_types::{Bytes, ObjectKind, PAGES_PER_REGION, Region};
use nix::sys::statfs::{self, FsType};

use super::window::Window;
use crate::{Error, ObjectMapping, Process, Result, sys};

/// Elsewhere, as in sysfs, FUSE or NFS, opening and mapping a file can have effects of their own.
const FILE_SYSTEMS: [(&str, FsType, ObjectKind); 6] = [
    ("tmpfs", statfs::TMPFS_MAGIC, ObjectKind::SharedMemory),
    ("ext4", statfs::EXT4_SUPER_MAGIC, ObjectKind::File),
    ("xfs", statfs::XFS_SUPER_MAGIC, ObjectKind::File),
    ("btrfs", statfs::BTRFS_SUPER_MAGIC, ObjectKind::File),
    ("f2fs", statfs::F2FS_SUPER_MAGIC, ObjectKind::File),
    ("overlay", statfs::OVERLAYFS_SUPER_MAGIC, ObjectKind::File),
];

/// Takes a file system's name in `mountinfo`.
pub(super) fn is_supported(file_system: &str) -> bool {
    FILE_SYSTEMS.iter().any(|(name, ..)| *name == file_system)
}

/// A mapped file that has not been opened yet, as it may be a device.
pub(super) struct Located(File);

impl Located {
    pub fn find(process: &Process, mapping: &ObjectMapping) -> Result<Self> {
        let (start, end) = mapping.vma;
        let path = process.path(&format!("map_files/{:x}-{:x}", start.0, end.0));
        let found = File::options().read(true).custom_flags(libc::O_PATH).open(&path);
        found.map(Self).map_err(Error::file(path))
    }

    pub fn kind(&self) -> Result<Option<ObjectKind>> {
        let magic = statfs::fstatfs(&self.0).map_err(Error::call("fstatfs"))?.filesystem_type();
        let Some(&(.., kind)) = FILE_SYSTEMS.iter().find(|it| it.1 == magic) else {
            return Ok(None);
        };
        Ok(self.0.metadata().map_err(Error::call("fstat"))?.is_file().then_some(kind))
    }

    /// Leaves the access time alone, and does not wait for a lease.
    pub fn open(&self, kind: ObjectKind) -> Result<Inode> {
        let path = format!("/proc/self/fd/{}", self.0.as_raw_fd());
        let flags = libc::O_NOATIME | libc::O_NONBLOCK;
        let file = File::options().read(true).custom_flags(flags).open(&path);
        Ok(Inode { file: file.map_err(Error::file(path))?, kind, trusts_mincore: OnceCell::new() })
    }
}

/// A region's pages, by the object's own count.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Residency {
    pub resident: u16,
    /// Before Linux 6.5, swapped pages pass for holes.
    pub swapped: u16,
}

pub(super) struct Inode {
    file: File,
    kind: ObjectKind,
    trusts_mincore: OnceCell<bool>,
}

impl Inode {
    pub fn open(process: &Process, mapping: &ObjectMapping, kind: ObjectKind) -> Result<Self> {
        let located = Located::find(process, mapping)?;
        if located.kind()? != Some(kind) {
            return Err(Error::Unsupported("the mapping has been replaced".into()));
        }
        located.open(kind)
    }

    /// Opens the object through any of these mappings that still exists.
    pub fn open_any<'p, 'm>(
        mut mappings: impl Iterator<Item = (&'p Process, &'m ObjectMapping)>,
        kind: ObjectKind,
    ) -> Option<Self> {
        mappings.find_map(|(process, mapping)| Self::open(process, mapping, kind).ok())
    }

    pub fn window(&self, region: Region) -> Result<Window> {
        Window::map(&self.file, region).map_err(Error::call("mmap"))
    }

    pub fn residency(&self, region: Region) -> Result<Residency> {
        // `cachestat` also counts what `fallocate` has allocated, but cannot see through overlayfs.
        if self.kind == ObjectKind::SharedMemory
            && let Ok(counts) = sys::cachestat(&self.file, Bytes(region.start().0), Bytes::REGION)
        {
            let pages = |count: u64| count.try_into().unwrap_or(u16::MAX).min(PAGES_PER_REGION);
            return Ok(Residency { resident: pages(counts.0), swapped: pages(counts.1) });
        }
        if !*self.trusts_mincore.get_or_init(|| self.is_empty_past_end()) {
            return Err(Error::Unsupported("reading a file's page cache needs CAP_FOWNER".into()));
        }
        Ok(Residency { resident: self.resident(region)?, swapped: 0 })
    }

    fn resident(&self, region: Region) -> Result<u16> {
        self.window(region)?.resident().map_err(Error::call("mincore"))
    }

    /// To a caller that may not know, `mincore` says that every page is resident.
    fn is_empty_past_end(&self) -> bool {
        let past_end = |size: u64| Region(size / Bytes::REGION.0).plus(512);
        self.file.metadata().is_ok_and(|it| matches!(self.resident(past_end(it.size())), Ok(0)))
    }
}
