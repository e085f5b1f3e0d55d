//! System calls that nix does not wrap.

#![allow(unsafe_code)]

use std::fs::File;
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};

use hugepaged_types::{Bytes, Node, VirtAddr};
use libbpf_rs::libbpf_sys;
use nix::errno::Errno;

/// Takes ownership of the result of a call that opens a descriptor.
///
/// # Safety
/// Unless negative, `result` must be a descriptor that nothing else owns.
unsafe fn own(result: i64) -> nix::Result<OwnedFd> {
    let fd = RawFd::try_from(result).ok().filter(|fd| *fd >= 0).ok_or_else(Errno::last)?;
    // SAFETY: the caller vouches for it.
    Ok(unsafe { OwnedFd::from_raw_fd(fd) })
}

pub(crate) fn pidfd_open(pid: i32) -> nix::Result<OwnedFd> {
    // SAFETY: the call takes no pointer.
    let result = unsafe { libc::syscall(libc::SYS_pidfd_open, pid, 0) };
    // SAFETY: pidfd_open returns a new descriptor.
    unsafe { own(result) }
}

/// Waits for a child to exit, and leaves it to be reaped. libc's `waitid` drops the usage.
pub(crate) fn usage_at_exit(pid: i32) -> nix::Result<libc::rusage> {
    // SAFETY: both structures are plain numbers, for which zeroes are valid.
    let (mut info, mut usage): (libc::siginfo_t, libc::rusage) = unsafe { std::mem::zeroed() };
    let flags = libc::WEXITED | libc::WNOWAIT;
    // SAFETY: the kernel writes only to these two, which outlive the call.
    let result = unsafe {
        libc::syscall(libc::SYS_waitid, libc::P_PID, pid, &raw mut info, flags, &raw mut usage)
    };
    Errno::result(result).map(|_| usage)
}

/// Only advice that keeps the contents of memory.
#[derive(Clone, Copy)]
#[repr(i32)]
pub(crate) enum Advice {
    Cold = 20,
    Collapse = 25,
}

pub(crate) fn process_madvise(
    pidfd: BorrowedFd<'_>,
    start: VirtAddr,
    length: Bytes,
    advice: Advice,
) -> nix::Result<()> {
    let iovec: [u64; 2] = [start.0, length.0];
    // SAFETY: the kernel reads one iovec, which outlives the call. No `Advice` changes a byte, so
    // this is sound on our own memory too.
    let result = unsafe {
        libc::syscall(
            libc::SYS_process_madvise,
            pidfd.as_raw_fd(),
            iovec.as_ptr(),
            1usize,
            advice as i32,
            0,
        )
    };
    Errno::result(result).map(drop)
}

/// Moves the pages that nothing else maps to a node, if one is given. Returns the node of each.
pub(crate) fn move_pages(
    pid: i32,
    pages: &[VirtAddr],
    to: Option<Node>,
) -> nix::Result<Vec<Option<Node>>> {
    const MPOL_MF_MOVE: i32 = 1 << 1;
    let addresses: Vec<u64> = pages.iter().map(|page| page.0).collect();
    let nodes = to.map(|node| vec![i32::from(node.0); pages.len()]);
    let mut statuses = vec![-1i32; pages.len()];
    // SAFETY: each array has `pages.len()` items and outlives the call, and only `statuses` is
    // written. Moving a page changes no byte of it.
    let result = unsafe {
        libc::syscall(
            libc::SYS_move_pages,
            pid,
            pages.len(),
            addresses.as_ptr(),
            nodes.as_ref().map_or(std::ptr::null(), Vec::as_ptr),
            statuses.as_mut_ptr(),
            MPOL_MF_MOVE,
        )
    };
    Errno::result(result)?;
    Ok(statuses.into_iter().map(|status| status.try_into().ok().map(Node)).collect())
}

/// Where a thread keeps its list of robust futexes: inside its descriptor, at the top of its stack.
pub(crate) fn robust_list(tid: i32) -> nix::Result<VirtAddr> {
    let (mut head, mut length) = (0u64, 0usize);
    // SAFETY: the kernel writes one word to each pointer, and both outlive the call.
    let result =
        unsafe { libc::syscall(libc::SYS_get_robust_list, tid, &raw mut head, &raw mut length) };
    Errno::result(result).map(|_| VirtAddr(head))
}

pub(crate) fn is_real_time(tid: i32) -> bool {
    // SAFETY: the call takes no pointer.
    let policy = unsafe { libc::sched_getscheduler(tid) };
    matches!(
        policy & !libc::SCHED_RESET_ON_FORK,
        libc::SCHED_FIFO | libc::SCHED_RR | libc::SCHED_DEADLINE
    )
}

pub(crate) fn share_address_space(first: i32, second: i32) -> nix::Result<bool> {
    const KCMP_VM: i32 = 1;
    // SAFETY: with KCMP_VM the call takes no pointer.
    let result = unsafe { libc::syscall(libc::SYS_kcmp, first, second, KCMP_VM, 0u64, 0u64) };
    Errno::result(result).map(|comparison| comparison == 0)
}

/// Runs a BPF task iterator on one thread as the returned file is read.
pub(crate) fn iterate_task(program: BorrowedFd<'_>, tid: i32) -> nix::Result<File> {
    let mut filter = libbpf_sys::bpf_iter_link_info::default();
    filter.task.tid = tid.cast_unsigned();
    let options = libbpf_sys::bpf_link_create_opts {
        sz: size_of::<libbpf_sys::bpf_link_create_opts>() as _,
        iter_info: &raw mut filter,
        iter_info_len: u32::try_from(size_of_val(&filter)).map_err(|_| Errno::E2BIG)?,
        ..Default::default()
    };
    // SAFETY: `options` states its own size and that of `filter`, and both outlive the call.
    let result = unsafe {
        libbpf_sys::bpf_link_create(
            program.as_raw_fd(),
            0,
            libbpf_sys::BPF_TRACE_ITER,
            &raw const options,
        )
    };
    // SAFETY: bpf_link_create returns a new descriptor.
    let link = unsafe { own(result.into()) }?;
    // SAFETY: the call takes no pointer.
    let result = unsafe { libbpf_sys::bpf_iter_create(link.as_raw_fd()) };
    // SAFETY: bpf_iter_create returns a new descriptor.
    unsafe { own(result.into()) }.map(File::from)
}

/// The pages of a range of a file that are cached, and those that were evicted. Linux 6.5 and later.
pub(crate) fn cachestat(file: &File, offset: Bytes, length: Bytes) -> nix::Result<(u64, u64)> {
    const SYS_CACHESTAT: i64 = 451;
    let (range, mut counts) = ([offset.0, length.0], [0u64; 5]);
    // SAFETY: the kernel reads two words of `range` and writes five to `counts`. Both outlive the call.
    let result = unsafe {
        libc::syscall(SYS_CACHESTAT, file.as_raw_fd(), range.as_ptr(), counts.as_mut_ptr(), 0)
    };
    let [cached, _dirty, _writeback, evicted, _] = counts;
    Errno::result(result).map(|_| (cached, evicted))
}

/// `struct pm_scan_arg`.
#[derive(Default)]
#[repr(C)]
struct PagemapScan {
    size: u64,
    flags: u64,
    start: u64,
    end: u64,
    walk_end: u64,
    vec: u64,
    vec_len: u64,
    max_pages: u64,
    category_inverted: u64,
    category_mask: u64,
    category_anyof_mask: u64,
    return_mask: u64,
}

/// The first page of a range that is present or swapped, and whether it is huge. Linux 6.7 and later.
pub(crate) fn first_occupied_page(
    pagemap: &File,
    start: VirtAddr,
    end: VirtAddr,
) -> nix::Result<Option<(VirtAddr, bool)>> {
    const PRESENT: u64 = 1 << 3;
    const SWAPPED: u64 = 1 << 4;
    const HUGE: u64 = 1 << 6;
    let mut found = [0u64; 3];
    let mut scan = PagemapScan {
        size: size_of::<PagemapScan>() as u64,
        start: start.0,
        end: end.0,
        vec: (&raw mut found).expose_provenance() as u64,
        vec_len: 1,
        max_pages: 1,
        category_anyof_mask: PRESENT | SWAPPED,
        return_mask: HUGE,
        ..PagemapScan::default()
    };
    let request = nix::request_code_readwrite!(b'f', 16, size_of::<PagemapScan>());
    // SAFETY: the kernel updates `scan` and writes at most one three-word `page_region` to `found`.
    // Both outlive the call.
    let result = unsafe { libc::ioctl(pagemap.as_raw_fd(), request, &raw mut scan) };
    let [address, _, categories] = found;
    Ok((Errno::result(result)? > 0).then_some((VirtAddr(address), categories & HUGE != 0)))
}
