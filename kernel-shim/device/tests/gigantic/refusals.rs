//! Each reason for which a gigabyte gets no leaf.

#![allow(unsafe_code)]

use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};

use hugepaged_mmshim::abi::Status;
use nix::errno::Errno;
use nix::sys::prctl::set_thp_disable;

use crate::gigabyte::{ALL, BYTES, Gigabyte, REGIONS, region};
use crate::rig::{Rig, leaves};
use crate::support::REGION;
use crate::support::area::READ_WRITE;
use crate::support::lab::strict;

fn register_userfaultfd(memory: &Gigabyte) -> OwnedFd {
    const API: u64 = 0xAA;
    const MODE_MISSING: u64 = 1;
    // SAFETY: the call takes no pointer.
    let result = unsafe { libc::syscall(libc::SYS_userfaultfd, libc::O_CLOEXEC) };
    // SAFETY: userfaultfd returns a new descriptor.
    let fd = unsafe { OwnedFd::from_raw_fd(Errno::result(result).unwrap().try_into().unwrap()) };
    let handshake = (nix::request_code_readwrite!(API, 0x3F, 24), [API, 0, 0, 0]);
    let range = [memory.address(0), BYTES as u64, MODE_MISSING, 0];
    for (request, mut words) in [handshake, (nix::request_code_readwrite!(API, 0, 32), range)] {
        // SAFETY: the kernel updates at most four words, which outlive the call.
        Errno::result(unsafe { libc::ioctl(fd.as_raw_fd(), request, &raw mut words) }).unwrap();
    }
    fd
}

#[test]
#[ignore = "needs the patched kernel: ./dev test --kernel"]
fn the_mapping_must_suit() {
    let rig = Rig::enter();
    let memory = rig.contiguous();
    for (pages, protection, status) in [
        (ALL, libc::PROT_READ, Status::ReadOnly),
        (ALL, libc::PROT_NONE, Status::ReadOnly),
        (ALL, READ_WRITE | libc::PROT_EXEC, Status::Unsuitable),
        (region(7), libc::PROT_READ, Status::Unmapped),
    ] {
        memory.protect(pages.clone(), protection);
        assert_eq!(rig.attach(&memory), status);
        memory.protect(pages, READ_WRITE);
    }

    let handler = register_userfaultfd(&memory);
    assert_eq!(rig.attach(&memory), Status::Userfaultfd);
    drop(handler);

    set_thp_disable(true).unwrap();
    let status = rig.attach(&memory);
    set_thp_disable(false).unwrap();
    assert_eq!(status, Status::ThpDisabled);

    memory.advise(ALL, libc::MADV_NOHUGEPAGE);
    assert_eq!((rig.attach(&memory), leaves()), (Status::Nohugepage, 0));
    memory.advise(ALL, libc::MADV_HUGEPAGE);
    assert_eq!(rig.attach(&memory), Status::Done);
    memory.check(ALL);
}

#[test]
#[ignore = "needs the patched kernel: ./dev test --kernel"]
fn every_region_must_be_huge_and_in_its_place() {
    let rig = Rig::enter();
    assert_eq!(rig.attach(&Gigabyte::empty()), Status::NotHuge);
    assert_eq!(rig.detach(&Gigabyte::empty()), Status::NotHuge);

    let mut memory = rig.contiguous();
    let last = region(REGIONS - 1);
    assert_eq!(rig.demote(memory.address(last.start)).0, Status::Done);
    assert_eq!(rig.attach(&memory), Status::NotHuge);
    // The old block is still in use while the new one is filled.
    assert_eq!(rig.promote(strict(memory.address(last.start))).0, Status::Done);
    assert_eq!((rig.attach(&memory), memory.huge_regions()), (Status::Scattered, REGIONS));
    memory.purge(region(3));
    assert_eq!((rig.attach(&memory), leaves()), (Status::NotHuge, 0));
    memory.check(ALL);
}

#[test]
#[ignore = "needs the patched kernel: ./dev test --kernel"]
fn lazily_freed_memory_is_not_dirtied() {
    let rig = Rig::enter();
    let mut memory = rig.leaf();
    memory.advise(region(4), libc::MADV_FREE);
    assert_eq!((memory.has_leaf(), rig.attach(&memory)), (false, Status::Busy));
    assert_eq!(memory.smaps("LazyFree"), REGION);
    memory.write(region(4));
    assert_eq!(rig.attach(&memory), Status::Done);
    memory.check(ALL);
}

#[test]
#[ignore = "needs the patched kernel: ./dev test --kernel"]
fn an_address_must_start_a_gigabyte() {
    let (rig, memory) = (Rig::enter(), Gigabyte::empty());
    let mut items = [strict(memory.address(REGION))];
    let attach = rig.device.attach(rig.me.pidfd(), &mut items);
    let detach = rig.device.detach(rig.me.pidfd(), &mut items);
    assert_eq!([attach, detach].map(|it| it.unwrap_err().raw_os_error()), [Some(libc::EINVAL); 2]);
}
