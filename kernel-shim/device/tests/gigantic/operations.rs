//! What a process, or the kernel, may do to memory under a leaf.

#![allow(unsafe_code)]

use std::fs::{self, File};
use std::io::{Read, pipe};
use std::os::fd::AsRawFd;
use std::os::unix::fs::OpenOptionsExt;
use std::sync::atomic::Ordering::Relaxed;
use std::{env, ptr};

use hugepaged_mmshim::abi::Status;
use nix::errno::Errno;
use nix::sys::wait::waitpid;

use crate::gigabyte::{ALL, BYTES, Gigabyte, PAGES, REGIONS, region};
use crate::rig::{Rig, leaves};
use crate::support::area::READ_WRITE;
use crate::support::guest::{vmstat, wait_until};
use crate::support::process::Child;
use crate::support::sys::{drain_lru_batches, is_readable};
use crate::support::{PAGE, REGION};

fn is_writable(memory: &Gigabyte, page: usize) -> bool {
    let (zeroes, spare) = (File::open("/dev/zero").unwrap(), memory.words(page)[1].as_ptr());
    // SAFETY: the word is an atomic, and holds no stamp.
    unsafe { libc::read(zeroes.as_raw_fd(), spare.cast(), 8) == 8 }
}

#[test]
#[ignore = "needs the patched kernel: ./dev test --kernel"]
fn a_fork_copies_on_write() {
    let rig = Rig::enter();
    let mut memory = rig.leaf();
    let child = Child::paused(|parent| {
        memory.write(ALL.step_by(1021));
        parent.pause();
        memory.check(ALL);
    });
    // Before anything else can take the leaf.
    memory.write((5..PAGES).step_by(1019));
    assert_eq!(leaves(), 0);
    child.finish();
    memory.check(ALL);
}

#[test]
#[ignore = "needs the patched kernel: ./dev test --kernel"]
fn munmap_of_a_part_unmaps_it() {
    let rig = Rig::enter();
    for gone in [region(200), 70_000..70_001] {
        let mut memory = rig.leaf();
        memory.unmap(gone.clone());
        assert!(!is_readable(memory.address(gone.start)));
        assert_eq!((memory.has_leaf(), memory.huge_regions()), (false, REGIONS - 1));
        memory.check(0..gone.start);
        memory.check(gone.end..PAGES);
    }
}

#[test]
#[ignore = "needs the patched kernel: ./dev test --kernel"]
fn mprotect_takes_effect() {
    let rig = Rig::enter();
    let memory = rig.leaf();
    for pages in [ALL, region(511), 1000..1001] {
        memory.protect(pages.clone(), libc::PROT_READ);
        assert!(!is_writable(&memory, pages.start) && !memory.has_leaf());
        memory.protect(pages.clone(), libc::PROT_NONE);
        assert!(!is_readable(memory.address(pages.start)));
        memory.protect(pages.clone(), READ_WRITE);
        assert!(is_writable(&memory, pages.start));
        let status = if pages.len() < REGION { Status::NotHuge } else { Status::Done };
        assert_eq!(rig.attach(&memory), status);
    }
    memory.check(ALL);
}

#[test]
#[ignore = "needs the patched kernel: ./dev test --kernel"]
fn mremap_of_the_whole_moves_it() {
    let rig = Rig::enter();
    let mut memory = rig.leaf();
    let (old, first) = (memory.address(0), memory.frame(0));
    memory.relocate(ALL);
    assert!(!is_readable(old));
    assert_eq!((leaves(), memory.huge_regions(), memory.frame(0)), (0, REGIONS, first));
    memory.check(ALL);
    assert_eq!(rig.attach(&memory), Status::Done);
    memory.check(ALL);
}

#[test]
#[ignore = "needs the patched kernel: ./dev test --kernel"]
fn mremap_of_a_part_moves_it() {
    let rig = Rig::enter();
    let mut memory = rig.leaf();
    let moved = 100 * REGION..300 * REGION + 17;
    let edges =
        [moved.start - 1, moved.start, moved.end - 1, moved.end].map(|it| memory.address(it));
    memory.relocate(moved.clone());
    assert_eq!(edges.map(is_readable), [true, false, false, true]);
    assert_eq!((leaves(), memory.smaps("Rss")), (0, PAGES));
    memory.check(moved);
}

#[test]
#[ignore = "needs the patched kernel: ./dev test --kernel"]
fn dontneed_leaves_zeroes() {
    let rig = Rig::enter();
    for gone in [region(0), 9000..9003] {
        let mut memory = rig.leaf();
        memory.purge(gone.clone());
        assert_eq!((memory.has_leaf(), memory.smaps("Rss")), (false, PAGES - gone.len()));
        memory.check(ALL);
    }
}

#[test]
#[ignore = "needs the patched kernel: ./dev test --kernel"]
fn mlock_keeps_the_leaf() {
    let rig = Rig::enter();
    let memory = rig.leaf();
    for pages in [PAGES / 2, PAGES] {
        // SAFETY: locking changes no byte.
        Errno::result(unsafe { libc::mlock(memory.pointer(0), pages * PAGE) }).unwrap();
        assert_eq!((memory.has_leaf(), memory.smaps("Locked")), (true, pages));
    }
    // SAFETY: nor does unlocking.
    Errno::result(unsafe { libc::munlock(memory.pointer(0), BYTES) }).unwrap();
    assert_eq!((memory.has_leaf(), memory.smaps("Locked")), (true, 0));
    memory.check(ALL);
}

#[test]
#[ignore = "needs the patched kernel: ./dev test --kernel"]
fn direct_io_pins_each_huge_page_on_its_own() {
    let rig = Rig::enter();
    let mut memory = rig.leaf();
    let path = env::var("HUGEPAGED_LAB_KERNEL_DIR").unwrap() + "/vmlinuz";
    let pages = 40 * REGION - 16..40 * REGION + 16;
    let mut expected = vec![0u64; pages.len() * PAGE / 8];
    File::open(&path).unwrap().read_exact(bytemuck::cast_slice_mut(&mut expected)).unwrap();

    let file = File::options().read(true).custom_flags(libc::O_DIRECT).open(&path).unwrap();
    let pins = vmstat("nr_foll_pin_acquired");
    // SAFETY: the range is ours, and is borrowed only as atomics.
    let read =
        unsafe { libc::read(file.as_raw_fd(), memory.pointer(pages.start), pages.len() * PAGE) };
    assert_eq!(usize::try_from(read), Ok(pages.len() * PAGE));
    fs::write("/proc/sys/vm/stat_refresh", "1").unwrap();
    assert!(vmstat("nr_foll_pin_acquired") >= pins + pages.len() && memory.has_leaf());

    for (page, words) in pages.zip(expected.chunks(PAGE / 8)) {
        assert!(memory.words(page).iter().map(|word| word.load(Relaxed)).eq(words.iter().copied()));
        memory.expect(page, words[0]);
    }
    // A split needs the exact count of references.
    for index in [39, 40] {
        assert_eq!(rig.demote(memory.address(region(index).start)).0, Status::Done);
    }
    memory.check(ALL);
}

#[test]
#[ignore = "needs the patched kernel: ./dev test --kernel"]
fn ptrace_reads_and_writes_through_a_leaf() {
    const PLACE: usize = 123_456;
    let rig = Rig::enter();
    let (mut reader, writer) = pipe().unwrap();
    let child = Child::paused(|parent| {
        let mut memory = rig.leaf();
        let message = [memory.address(PLACE), memory.words(PLACE)[0].load(Relaxed)];
        nix::unistd::write(&writer, bytemuck::bytes_of(&message)).unwrap();
        parent.pause();
        memory.expect(PLACE, 42);
        memory.check(ALL);
        assert!(memory.has_leaf());
    });
    let mut message = [0u64; 2];
    reader.read_exact(bytemuck::bytes_of_mut(&mut message)).unwrap();

    let trace = |request, address: u64, data: u64| {
        let [address, data] =
            [address, data].map(|it| ptr::without_provenance::<u8>(it.try_into().unwrap()));
        // SAFETY: none of the requests below touches our own memory.
        unsafe { libc::ptrace(request, child.pid.as_raw(), address, data) }
    };
    assert_eq!(trace(libc::PTRACE_ATTACH, 0, 0), 0);
    waitpid(child.pid, None).unwrap();
    assert_eq!(trace(libc::PTRACE_PEEKDATA, message[0], 0).to_ne_bytes(), message[1].to_ne_bytes());
    assert_eq!(trace(libc::PTRACE_POKEDATA, message[0], 42), 0);
    assert_eq!(trace(libc::PTRACE_DETACH, 0, 0), 0);
    child.finish();
}

#[test]
#[ignore = "needs the patched kernel: ./dev test --kernel"]
fn a_part_goes_to_swap_and_comes_back() {
    let rig = Rig::enter();
    let memory = rig.leaf();
    let out = 60 * REGION..64 * REGION;
    wait_until("the pages are in swap", || {
        drain_lru_batches();
        memory.advise(out.clone(), libc::MADV_PAGEOUT);
        memory.smaps("Swap") == out.len()
    });
    assert_eq!((memory.has_leaf(), memory.frame(out.start)), (false, None));
    memory.check(ALL);
    assert_eq!(memory.smaps("Rss"), PAGES);
}

/// Moves the page to `node` if there is one, and returns where it is.
fn move_page(memory: &Gigabyte, page: usize, node: Option<i32>) -> i32 {
    const MOVE: i32 = 2;
    let (pointer, mut status) = (memory.pointer(page), -1i32);
    let nodes = node.as_ref().map_or(ptr::null(), ptr::from_ref);
    // SAFETY: each array has the one item, and outlives the call.
    let result = unsafe {
        libc::syscall(
            libc::SYS_move_pages,
            0,
            1usize,
            &raw const pointer,
            nodes,
            &raw mut status,
            MOVE,
        )
    };
    assert_eq!(result, 0, "{}", Errno::last());
    status
}

#[test]
#[ignore = "needs the patched kernel: ./dev test --kernel"]
fn a_part_migrates_to_another_node() {
    let rig = Rig::enter();
    let mut memory = rig.leaf();
    let page = region(77).start;
    let other = 1 - move_page(&memory, page, None);
    assert!(memory.has_leaf());
    assert_eq!(move_page(&memory, page, Some(other)), other);
    assert_eq!((memory.has_leaf(), rig.attach(&memory)), (false, Status::Scattered));
    memory.check(ALL);

    // A stale leaf would take these writes to the old frames, and the next move would lose them.
    memory.write(region(77));
    assert_eq!(move_page(&memory, page, Some(1 - other)), 1 - other);
    memory.check(ALL);
}
