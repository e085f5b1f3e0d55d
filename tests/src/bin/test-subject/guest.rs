//! The smallest KVM guest that touches the arena, which only second-level page tables then show.

use std::fs::File;
use std::os::fd::{AsRawFd, RawFd};
use std::thread;

use hugepaged_tests::order::ARENA_START;
use nix::errno::Errno;
use nix::sched::{CpuSet, sched_setaffinity};
use nix::unistd::Pid;
use nix::{request_code_none, request_code_read, request_code_write};

use crate::arena::length;
use crate::tricks::map;

const KVM: u8 = 0xae;
const ARENA_IN_GUEST: u32 = 0x20_0000;

fn ioctl<T>(fd: RawFd, request: u64, argument: Option<&mut T>) -> RawFd {
    let pointer = argument.map_or(std::ptr::null_mut(), std::ptr::from_mut);
    // SAFETY: each request takes no argument, or one of the size that its number states.
    Errno::result(unsafe { libc::ioctl(fd, request, pointer) }).unwrap()
}

/// In flat 32-bit mode: read a byte at each stride, then halt, and start again.
fn program(end: u32, stride: u32) -> Vec<u8> {
    let parts: [&[u8]; 9] = [
        &[0xbb], // mov ebx, start
        &ARENA_IN_GUEST.to_le_bytes(),
        &[0x8a, 0x03], // mov al, [ebx]
        &[0x81, 0xc3], // add ebx, stride
        &stride.to_le_bytes(),
        &[0x81, 0xfb], // cmp ebx, end
        &end.to_le_bytes(),
        &[0x72, 0xf0],       // jb to the read
        &[0xf4, 0xeb, 0xe8], // hlt; jmp to the start
    ];
    parts.concat()
}

pub fn create_machine() -> RawFd {
    let kvm = File::options().read(true).write(true).open("/dev/kvm").unwrap();
    ioctl::<()>(kvm.as_raw_fd(), request_code_none!(KVM, 0x01), None)
}

/// Each vCPU stays on its CPU, if it is given one.
pub fn run(regions: u64, stride_pages: u32, cpus: &[Option<u64>]) {
    let bytes = length(&(0..regions));
    let vm = create_machine();
    let code = map(4096, libc::MAP_PRIVATE | libc::MAP_ANONYMOUS, -1);
    let program = program(ARENA_IN_GUEST + u32::try_from(bytes).unwrap(), stride_pages * 4096);
    // SAFETY: the page is new, and longer than the program.
    unsafe { code.cast::<u8>().copy_from(program.as_ptr(), program.len()) };
    for mut slot in
        [[0, 0, 4096, code.addr() as u64], [1, ARENA_IN_GUEST.into(), bytes as u64, ARENA_START]]
    {
        ioctl(vm, request_code_write!(KVM, 0x46, size_of_val(&slot)), Some(&mut slot));
    }

    (0..).zip(cpus).for_each(|(id, &pinned)| start_vcpu(vm, id, pinned));
}

fn start_vcpu(vm: RawFd, id: u64, pinned: Option<u64>) {
    // SAFETY: the request takes a number.
    let cpu = Errno::result(unsafe { libc::ioctl(vm, request_code_none!(KVM, 0x41), id) }).unwrap();
    // As every VMM does, and by which the daemon knows one.
    map(4096, libc::MAP_SHARED, cpu);
    // `struct kvm_sregs`: eight segments of three words, two tables of two, then CR0.
    let mut special = [0u64; 39];
    ioctl(cpu, request_code_read!(KVM, 0x83, size_of_val(&special)), Some(&mut special));
    for (segment, kind) in [(0, 11u64), (1, 3), (2, 3), (5, 3)] {
        let flat = [
            0,
            0xffff_ffff | 8 << 32 | kind << 48 | 1 << 56,
            u64::from_le_bytes([0, 1, 1, 0, 1, 0, 0, 0]),
        ];
        special[segment * 3..][..3].copy_from_slice(&flat);
    }
    special[28] |= 1;
    ioctl(cpu, request_code_write!(KVM, 0x84, size_of_val(&special)), Some(&mut special));
    let mut registers = [0u64; 18];
    registers[17] = 2;
    ioctl(cpu, request_code_write!(KVM, 0x82, size_of_val(&registers)), Some(&mut registers));
    thread::spawn(move || {
        if let Some(pinned) = pinned {
            let mut set = CpuSet::new();
            set.set(pinned.try_into().unwrap()).unwrap();
            sched_setaffinity(Pid::from_raw(0), &set).unwrap();
        }
        loop {
            ioctl::<()>(cpu, request_code_none!(KVM, 0x80), None);
            thread::sleep(std::time::Duration::from_millis(10));
        }
    });
}
