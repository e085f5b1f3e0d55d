//! Shared memory and files, as the arena or beside it.

use std::fs::File;
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::path::Path;
use std::{io, ptr};

use hugepaged_tests::order::{ARENA_START, Mapped};
use libc::{MAP_ANONYMOUS, MAP_FIXED_NOREPLACE, MAP_PRIVATE, MAP_SHARED};
use libc::{PROT_EXEC, PROT_READ, PROT_WRITE};

use crate::arena::{address, length, madvise, pointer, read};

pub fn map(path: &Path, regions: u64, first_page: u64, how: Mapped) {
    let (protection, sharing) = match how {
        Mapped::Writable => (PROT_READ | PROT_WRITE, MAP_SHARED),
        Mapped::ReadOnly => (PROT_READ, MAP_SHARED),
        Mapped::AsCode => (PROT_READ | PROT_EXEC, MAP_PRIVATE),
    };
    let file = File::options().read(true).write(protection & PROT_WRITE != 0).open(path).unwrap();
    let (start, bytes, flags) =
        (pointer(ARENA_START), length(&(0..regions)), sharing | MAP_FIXED_NOREPLACE);
    let offset = (first_page * 4096).cast_signed();
    // SAFETY: MAP_FIXED_NOREPLACE leaves existing mappings alone.
    let mapped = unsafe { libc::mmap(start, bytes, protection, flags, file.as_raw_fd(), offset) };
    assert_eq!(mapped, start, "mmap: {}", io::Error::last_os_error());
}

/// Attaches a new segment, which ends with this process. At address zero, the kernel chooses.
pub fn attach(at: u64, bytes: usize) -> u64 {
    // SAFETY: the call takes no pointer.
    let id = unsafe { libc::shmget(libc::IPC_PRIVATE, bytes, 0o600) };
    // SAFETY: without SHM_REMAP, the call replaces no mapping.
    let attached = unsafe { libc::shmat(id, pointer(at), 0) };
    // SAFETY: IPC_RMID reads no buffer.
    assert_eq!(unsafe { libc::shmctl(id, libc::IPC_RMID, ptr::null_mut()) }, 0);
    assert_ne!(attached, libc::MAP_FAILED);
    attached.expose_provenance() as u64
}

pub fn map_anywhere(regions: u64, is_sysv: bool) -> u64 {
    let bytes = length(&(0..regions)) + 4096;
    let start = if is_sysv {
        attach(0, bytes)
    } else {
        let (protection, flags) = (PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS);
        // SAFETY: a new mapping, at an address of the kernel's choice, aliases nothing.
        let mapped = unsafe { libc::mmap(ptr::null_mut(), bytes, protection, flags, -1, 0) };
        assert_ne!(mapped, libc::MAP_FAILED);
        mapped.expose_provenance() as u64
    };
    madvise(start, bytes, libc::MADV_POPULATE_WRITE);
    start
}

pub fn drop_heads(regions: Range<u64>, pages: u64) {
    let bytes = usize::try_from(pages * 4096).unwrap();
    regions.for_each(|region| madvise(address(region, 0), bytes, libc::MADV_DONTNEED));
}

/// A fault maps no PMD while a VMA ends inside the region.
pub fn map_by_ptes(regions: Range<u64>) {
    for region in regions {
        madvise(address(region, 0), 4096, libc::MADV_DONTDUMP);
        madvise(address(region, 0), length(&(0..1)), libc::MADV_DONTNEED);
        (0..512).for_each(|page| _ = read(address(region, page)));
        madvise(address(region, 0), 4096, libc::MADV_DODUMP);
    }
}

pub fn seal(regions: Range<u64>) {
    let start = pointer(address(regions.start, 0));
    // SAFETY: the range is in the arena, which no reference covers.
    assert_eq!(unsafe { libc::mprotect(start, length(&regions), PROT_READ | PROT_EXEC) }, 0);
}

pub fn try_collapse(region: u64) -> bool {
    let start = pointer(address(region, 0));
    // SAFETY: a collapse changes no byte.
    let result = unsafe { libc::madvise(start, length(&(0..1)), libc::MADV_COLLAPSE) };
    result == 0 || io::Error::last_os_error().raw_os_error() != Some(libc::EINVAL)
}
