//! The things that real programs do which get in the way of huge pages.

use std::collections::BTreeSet;
use std::fs::File;
use std::hint::black_box;
use std::ops::Range;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::{Arc, Barrier};
use std::time::Duration;
use std::{mem, thread};

use nix::errno::Errno;
use nix::sys::signal::{Signal, kill};
use nix::sys::{prctl, wait};
use nix::unistd::{self, ForkResult, Pid};

use crate::arena::{address, length, pointer};

/// The page is pinned for as long as the pipe lives.
pub fn pin(region: u64) -> (OwnedFd, OwnedFd) {
    let pipe = unistd::pipe().unwrap();
    let page = libc::iovec { iov_base: pointer(address(region, 0)), iov_len: 4096 };
    // SAFETY: the kernel only reads the iovec, and takes a reference on the page that it names.
    Errno::result(unsafe { libc::vmsplice(pipe.1.as_raw_fd(), &raw const page, 1, 0) }).unwrap();
    pipe
}

pub fn lock(regions: Range<u64>) {
    // SAFETY: locking changes no memory.
    Errno::result(unsafe { libc::mlock(pointer(address(regions.start, 0)), length(&regions)) })
        .unwrap();
}

pub fn register_userfaultfd(regions: Range<u64>) {
    const API: u64 = 0xaa;
    const MODE_MISSING: u64 = 1;
    // SAFETY: the call takes no pointer.
    let fd =
        i32::try_from(Errno::result(unsafe { libc::syscall(libc::SYS_userfaultfd, 0) }).unwrap())
            .unwrap();
    let ioctl = |number: u8, words: &mut [u64]| {
        let request = nix::request_code_readwrite!(API, number, size_of_val(words));
        // SAFETY: the request states the size of `words`, which outlives the call.
        Errno::result(unsafe { libc::ioctl(fd, request, words.as_mut_ptr()) }).unwrap();
    };
    ioctl(0x3f, &mut [API, 0, 0]);
    ioctl(0, &mut [address(regions.start, 0), length(&regions) as u64, MODE_MISSING, 0]);
}

pub fn run_in_real_time() {
    let priority = libc::sched_param { sched_priority: 1 };
    // SAFETY: the kernel only reads `priority`.
    Errno::result(unsafe { libc::sched_setscheduler(0, libc::SCHED_FIFO, &raw const priority) })
        .unwrap();
}

pub fn disable_thp_except_advised() -> bool {
    const EXCEPT_ADVISED: u64 = 2;
    // SAFETY: the call takes no pointer.
    unsafe { libc::prctl(libc::PR_SET_THP_DISABLE, 1u64, EXCEPT_ADVISED, 0u64, 0u64) == 0 }
}

pub fn exit_thread() -> ! {
    // SAFETY: the thread's stack stays mapped, and no other thread waits for it.
    unsafe { libc::syscall(libc::SYS_exit, 0) };
    unreachable!()
}

pub fn run_on_marked_stack(regions: Range<u64>) -> bool {
    const MADV_GUARD_INSTALL: i32 = 102;
    extern "C" fn run(started: *mut libc::c_void) -> *mut libc::c_void {
        // SAFETY: this is the barrier that is leaked below.
        keep_stack_hot(unsafe { &*started.cast::<Barrier>() })
    }
    let (bottom, bytes) = (pointer(address(regions.start, 0)), length(&regions));
    // SAFETY: nothing uses the page.
    if unsafe { libc::madvise(bottom, 4096, MADV_GUARD_INSTALL) } != 0 {
        return false;
    }
    let started: &Barrier = Box::leak(Box::new(Barrier::new(2)));
    let (mut attributes, mut thread) = (mem::MaybeUninit::uninit(), 0);
    // SAFETY: this initialises `attributes`.
    unsafe { libc::pthread_attr_init(attributes.as_mut_ptr()) };
    // SAFETY: the range is mapped for good, and is used for nothing else.
    unsafe { libc::pthread_attr_setstack(attributes.as_mut_ptr(), bottom, bytes) };
    let argument = std::ptr::from_ref(started).cast_mut().cast();
    // SAFETY: `attributes` is initialised, and `argument` lives for good.
    let error =
        unsafe { libc::pthread_create(&raw mut thread, attributes.as_ptr(), run, argument) };
    assert_eq!(error, 0);
    started.wait();
    true
}

pub fn fork(lifetime: Duration) -> Pid {
    let parent = unistd::getpid();
    // SAFETY: the child only makes system calls.
    match unsafe { unistd::fork() }.unwrap() {
        ForkResult::Parent { child } => child,
        ForkResult::Child => {
            let _ = prctl::set_pdeathsig(Signal::SIGKILL);
            // The parent may have been killed before that took effect.
            if unistd::getppid() == parent {
                thread::sleep(lifetime);
            }
            // SAFETY: this runs no handler of the parent's.
            unsafe { libc::_exit(0) }
        }
    }
}

pub fn end(child: Pid) {
    kill(child, Signal::SIGKILL).unwrap();
    wait::waitpid(child, None).unwrap();
}

pub fn churn(count: usize) {
    for number in 0..count {
        let lifetime = Duration::from_millis(if number % 500 == 0 { 300 } else { 0 });
        wait::waitpid(fork(lifetime), None).unwrap();
    }
}

pub fn start_threads(count: usize, deep: usize) {
    let started = Arc::new(Barrier::new(count + 1));
    for number in 0..count {
        let started = Arc::clone(&started);
        let run = move || {
            if number < deep {
                keep_stack_hot(&started);
            }
            started.wait();
            loop {
                thread::park();
            }
        };
        thread::Builder::new().stack_size(8 << 20).spawn(run).unwrap();
    }
    started.wait();
}

#[inline(never)]
fn keep_stack_hot(started: &Barrier) -> ! {
    let mut frame = [1u8; 7 << 20];
    started.wait();
    loop {
        black_box(&mut frame).iter_mut().step_by(4096).for_each(|byte| *byte ^= 2);
        thread::sleep(Duration::from_millis(20));
    }
}

/// Mapped for good, with every page present.
pub fn map(bytes: usize, flags: i32, fd: i32) -> *mut libc::c_void {
    // SAFETY: a new mapping, at an address of the kernel's choice, aliases nothing.
    let start = unsafe {
        libc::mmap(
            std::ptr::null_mut(),
            bytes,
            libc::PROT_READ | libc::PROT_WRITE,
            flags | libc::MAP_POPULATE,
            fd,
            0,
        )
    };
    assert_ne!(start, libc::MAP_FAILED, "mmap: {}", Errno::last());
    start
}

pub fn map_shared(path: &Path, regions: u64) {
    let file = File::options().read(true).write(true).open(path).unwrap();
    map(length(&(0..regions)), libc::MAP_SHARED, file.as_raw_fd());
}

pub fn map_hugetlb(regions: u64) {
    map(length(&(0..regions)), libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_HUGETLB, -1);
}

pub fn fragment(regions: u64) {
    let bytes = length(&(0..regions));
    let start = map(bytes, libc::MAP_PRIVATE | libc::MAP_ANONYMOUS, -1);
    let mut entries = vec![0u8; bytes / 4096 * 8];
    File::open("/proc/self/pagemap")
        .unwrap()
        .read_exact_at(&mut entries, start.addr() as u64 / 4096 * 8)
        .unwrap();
    let mut blocks = BTreeSet::new();
    let frames =
        entries.as_chunks().0.iter().map(|entry| u64::from_ne_bytes(*entry) & ((1 << 55) - 1));
    let kept: Vec<usize> = frames
        .enumerate()
        .filter(|(_, frame)| blocks.insert(frame / 512))
        .map(|(page, _)| page * 4096)
        .collect();
    for (&page, &next) in kept.iter().zip(kept[1..].iter().chain([&bytes])) {
        // SAFETY: locking changes no memory.
        Errno::result(unsafe { libc::mlock(start.wrapping_byte_add(page), 4096) }).unwrap();
        // SAFETY: nothing refers to this mapping's contents.
        unsafe {
            libc::madvise(
                start.wrapping_byte_add(page + 4096),
                next - page - 4096,
                libc::MADV_DONTNEED,
            )
        };
    }
}

pub fn scatter(regions: u64, percent_freed: u64) {
    let bytes = length(&(0..regions));
    let start = map(bytes, libc::MAP_PRIVATE | libc::MAP_ANONYMOUS, -1);
    let mut pages: Vec<usize> = (0..bytes).step_by(4096).collect();
    fastrand::Rng::with_seed(1).shuffle(&mut pages);
    pages.truncate(pages.len() * usize::try_from(percent_freed).unwrap() / 100);
    for page in pages {
        // SAFETY: nothing refers to this mapping's contents.
        unsafe { libc::madvise(start.wrapping_byte_add(page), 4096, libc::MADV_DONTNEED) };
    }
}
