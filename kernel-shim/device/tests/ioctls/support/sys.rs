//! System calls that nix does not wrap.

#![allow(unsafe_code)]

use std::fs::File;
use std::io::{PipeReader, PipeWriter, pipe};
use std::ops::Range;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};

use nix::errno::Errno;

use super::PAGE;
use super::area::Area;

/// # Safety
/// Unless negative, `result` must be a descriptor that nothing else owns.
unsafe fn own(result: i64) -> OwnedFd {
    let fd = Errno::result(result).unwrap().try_into().unwrap();
    // SAFETY: the caller vouches for it.
    unsafe { OwnedFd::from_raw_fd(fd) }
}

pub fn pidfd_open(pid: i32) -> OwnedFd {
    // SAFETY: the call takes no pointer.
    let result = unsafe { libc::syscall(libc::SYS_pidfd_open, pid, 0) };
    // SAFETY: pidfd_open returns a new descriptor.
    unsafe { own(result) }
}

/// Keeps the user, and every other capability.
pub fn drop_cap_sys_admin() {
    const VERSION_3: u32 = 0x2008_0522;
    const CAP_SYS_ADMIN: u32 = 21;
    let mut header = [VERSION_3, 0];
    let mut sets = [0u32; 6];
    // SAFETY: version 3 writes at most the header and six words, which outlive the call.
    let result = unsafe { libc::syscall(libc::SYS_capget, &raw mut header, &raw mut sets) };
    Errno::result(result).unwrap();
    sets[0] &= !(1 << CAP_SYS_ADMIN);
    // SAFETY: the kernel reads the same two arrays.
    let result = unsafe { libc::syscall(libc::SYS_capset, &raw mut header, &raw const sets) };
    Errno::result(result).unwrap();
}

/// Until the descriptor closes, touching a hole of the area blocks.
pub fn register_userfaultfd(area: &Area) -> OwnedFd {
    const API: u64 = 0xAA;
    const MODE_MISSING: u64 = 1;
    // SAFETY: the call takes no pointer.
    let result = unsafe { libc::syscall(libc::SYS_userfaultfd, libc::O_CLOEXEC) };
    // SAFETY: userfaultfd returns a new descriptor.
    let fd = unsafe { own(result) };
    let mut handshake = [API, 0, 0];
    let request = nix::request_code_readwrite!(API, 0x3F, size_of_val(&handshake));
    // SAFETY: the kernel updates a three-word `uffdio_api`, which outlives the call.
    Errno::result(unsafe { libc::ioctl(fd.as_raw_fd(), request, &raw mut handshake) }).unwrap();
    let mut range = [area.start(), area.end() - area.start(), MODE_MISSING, 0];
    let request = nix::request_code_readwrite!(API, 0, size_of_val(&range));
    // SAFETY: the kernel updates a four-word `uffdio_register`, which outlives the call.
    Errno::result(unsafe { libc::ioctl(fd.as_raw_fd(), request, &raw mut range) }).unwrap();
    fd
}

/// The pipe holds a reference to the page until it closes.
pub fn pin(area: &Area, page: usize) -> (PipeReader, PipeWriter) {
    let (reader, writer) = pipe().unwrap();
    let iovec = libc::iovec { iov_base: area.pointer(page), iov_len: PAGE };
    // SAFETY: the kernel only reads `iovec`, which outlives the call, and the page that it names.
    Errno::result(unsafe { libc::vmsplice(writer.as_raw_fd(), &raw const iovec, 1, 0) }).unwrap();
    (reader, writer)
}

/// Pins the page as RDMA would, and lets it go again. The kernel first migrates it out of
/// `ZONE_MOVABLE`. Returns whether it could.
pub fn pin_long_term(addr: u64) -> bool {
    let gup_test = File::open("/sys/kernel/debug/gup_test").unwrap();
    // Two times, the range, and then the pages of each call.
    let mut argument = [0, 0, addr, PAGE as u64, 1, 0, 0, 0, 0, 0];
    let request = nix::request_code_readwrite!(b'g', 3, size_of_val(&argument));
    // SAFETY: the kernel updates a ten-word `gup_test`, which outlives the call.
    let result = unsafe { libc::ioctl(gup_test.as_raw_fd(), request, &raw mut argument) };
    result == 0 && argument[3] == PAGE as u64
}

/// Maps `pages` of a file, or of shared anonymous memory, and returns the first page's number.
pub fn map_shared(hint: usize, pages: usize, file: Option<(&File, usize)>) -> usize {
    let (flags, fd, offset) = file.map_or((libc::MAP_ANONYMOUS, -1, 0), |(file, page)| {
        (0, file.as_raw_fd(), (page * PAGE).try_into().unwrap())
    });
    let (hint, flags) = (std::ptr::without_provenance_mut(hint * PAGE), flags | libc::MAP_SHARED);
    // SAFETY: without MAP_FIXED, the call replaces no mapping.
    let mapped = unsafe { libc::mmap(hint, pages * PAGE, libc::PROT_READ, flags, fd, offset) };
    assert_ne!(mapped, libc::MAP_FAILED);
    mapped.addr() / PAGE
}

/// Attaches a new SysV segment, which ends with this process, and returns its first page's number.
pub fn attach_segment(pages: usize) -> usize {
    // SAFETY: the call takes no pointer.
    let id = unsafe { libc::shmget(libc::IPC_PRIVATE, pages * PAGE, 0o600) };
    // SAFETY: the kernel chooses an address that is free.
    let attached = unsafe { libc::shmat(id, std::ptr::null(), 0) };
    // SAFETY: IPC_RMID reads no buffer.
    Errno::result(unsafe { libc::shmctl(id, libc::IPC_RMID, std::ptr::null_mut()) }).unwrap();
    assert_ne!(attached, libc::MAP_FAILED);
    attached.addr() / PAGE
}

/// Maps the ring of a new AIO context, which is a driver's mapping, and returns its address.
pub fn map_aio_ring() -> u64 {
    let mut context = 0u64;
    // SAFETY: the kernel writes one word, which outlives the call.
    Errno::result(unsafe { libc::syscall(libc::SYS_io_setup, 1, &raw mut context) }).unwrap();
    context
}

/// For this thread.
pub fn stay_on_cpu(cpu: usize) {
    let mut set = nix::sched::CpuSet::new();
    set.set(cpu).unwrap();
    nix::sched::sched_setaffinity(nix::unistd::Pid::from_raw(0), &set).unwrap();
}

/// For this thread's later faults; `None` lifts the binding.
pub fn bind_to_node(node: Option<i16>) {
    let (mode, mask) = node.map_or((libc::MPOL_DEFAULT, 0u64), |node| (libc::MPOL_BIND, 1 << node));
    set_memory_policy(mode, mask);
}

/// For shared memory, this binds that part of the file.
pub fn bind_pages(area: &Area, pages: Range<usize>, node: i16) {
    let (start, length, mask) = (area.pointer(pages.start), pages.len() * PAGE, 1u64 << node);
    // SAFETY: the kernel reads one word of mask, which outlives the call.
    let result = unsafe {
        libc::syscall(libc::SYS_mbind, start, length, libc::MPOL_BIND, &raw const mask, 64usize, 0)
    };
    Errno::result(result).unwrap();
}

pub fn set_memory_policy(mode: i32, mask: u64) {
    // SAFETY: the kernel reads one word of mask, which outlives the call.
    let result = unsafe { libc::syscall(libc::SYS_set_mempolicy, mode, &raw const mask, 64usize) };
    Errno::result(result).unwrap();
}

/// `move_pages` starts by doing this on every CPU, even for no pages.
pub fn drain_lru_batches() {
    let (pages, nodes, mut statuses) = ([0usize; 0], [0i32; 0], [0i32; 0]);
    let (pages, nodes, statuses) = (pages.as_ptr(), nodes.as_ptr(), statuses.as_mut_ptr());
    // SAFETY: with a count of zero, the kernel touches none of the arrays.
    let result =
        unsafe { libc::syscall(libc::SYS_move_pages, 0, 0usize, pages, nodes, statuses, 0) };
    Errno::result(result).unwrap();
}

/// A copy by the kernel goes through the hardware's tables, and fails where we would get a signal.
pub fn is_readable(address: u64) -> bool {
    let (_reader, writer) = pipe().unwrap();
    // SAFETY: the kernel checks the address, and only reads.
    unsafe { libc::write(writer.as_raw_fd(), address as *const _, 1) == 1 }
}
