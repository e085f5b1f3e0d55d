//! A KVM guest that counts in our memory, and makes hypercalls.

#![allow(unsafe_code)]

use std::fs::File;
use std::ops::Range;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::ptr;
use std::sync::atomic::Ordering::Relaxed;

use nix::errno::Errno;
use nix::{request_code_none, request_code_read, request_code_write};

use crate::gigabyte::{BYTES, Gigabyte, REGIONS, region};
use crate::support::area::Area;
use crate::support::guest::number;
use crate::support::{PAGE, REGION};

const KVM: u8 = 0xae;
/// In flat 32-bit mode: count in the second word of each region from ebx to ecx.
const PROGRAM: &[&[u8]] = &[
    &[0xff, 0x43, 0x08],          // inc dword [ebx + 8]
    &[0x81, 0xc3, 0, 0, 0x20, 0], // add ebx, 2 MiB
    &[0x39, 0xcb],                // cmp ebx, ecx
    &[0x72, 0xf3],                // jb to the start
    &[0xf4],                      // hlt
    &[0x0f, 0x01, 0xd9, 0xf4],    // vmmcall; hlt
];
const HYPERCALL_AT: u64 = 14;
/// The guest's address of the memory under test, and of the page after its code.
pub const MEMORY_AT: u64 = BYTES as u64;
pub const SCRATCH_AT: u64 = PAGE as u64;

fn ioctl(fd: &impl AsRawFd, request: u64, words: Option<&mut [u64]>) -> i32 {
    let pointer = words.map_or(ptr::null_mut(), <[u64]>::as_mut_ptr);
    // SAFETY: each request takes no argument, or one of the size that its number states.
    Errno::result(unsafe { libc::ioctl(fd.as_raw_fd(), request, pointer) }).unwrap()
}

fn set(fd: &impl AsRawFd, number: u8, words: &mut [u64]) {
    ioctl(fd, request_code_write!(KVM, number, size_of_val(words)), Some(words));
}

fn create(fd: &impl AsRawFd, number: u8, id: u64) -> OwnedFd {
    // SAFETY: the requests that create a VM or a vCPU take no pointer.
    let result = unsafe { libc::ioctl(fd.as_raw_fd(), request_code_none!(KVM, number), id) };
    // SAFETY: they return a new descriptor.
    unsafe { OwnedFd::from_raw_fd(Errno::result(result).unwrap()) }
}

/// Sees the first two pages of `code` at 0, and the memory at [`MEMORY_AT`].
pub struct Machine {
    vm: OwnedFd,
    memory: Range<u64>,
}

/// One vCPU.
pub struct Guest(OwnedFd);

impl Machine {
    pub fn new(code: &mut Area, memory: Range<u64>) -> Self {
        let program = PROGRAM.concat();
        code.bytes(0)[..program.len()].copy_from_slice(&program);
        let vm = create(&File::options().read(true).write(true).open("/dev/kvm").unwrap(), 0x01, 0);
        set(&vm, 0x46, &mut [0, 0, 2 * PAGE as u64, code.start()]);
        let machine = Self { vm, memory };
        machine.log_writes(false);
        machine
    }

    pub fn log_writes(&self, is_on: bool) {
        let Range { start, end } = self.memory;
        set(&self.vm, 0x46, &mut [1 | u64::from(is_on) << 32, MEMORY_AT, end - start, start]);
    }

    /// KVM changes this flag only by replacing the slot.
    pub fn make_read_only(&self) {
        let Range { start, end } = self.memory;
        set(&self.vm, 0x46, &mut [1, MEMORY_AT, 0, start]);
        set(&self.vm, 0x46, &mut [1 | 2 << 32, MEMORY_AT, end - start, start]);
    }

    /// The pages that were written since the last call.
    pub fn written(&self) -> Vec<usize> {
        let pages = usize::try_from(self.memory.end - self.memory.start).unwrap() / PAGE;
        let mut bitmap = vec![0u64; pages / 64];
        set(&self.vm, 0x42, &mut [1, bitmap.as_mut_ptr().expose_provenance() as u64]);
        (0..pages).filter(|page| bitmap[page / 64] >> (page % 64) & 1 == 1).collect()
    }

    pub fn add_cpu(&self, id: u64) -> Guest {
        let cpu = create(&self.vm, 0x41, id);
        // `struct kvm_sregs`: eight segments of three words, two tables of two, then CR0.
        let mut special = [0; 39];
        ioctl(&cpu, request_code_read!(KVM, 0x83, size_of_val(&special)), Some(&mut special));
        for (segment, kind) in [(0, 11u64), (1, 3), (2, 3), (5, 3)] {
            let limit_and_type = 0xffff_ffff | 8 << 32 | kind << 48 | 1 << 56;
            let flat = [0, limit_and_type, u64::from_le_bytes([0, 1, 1, 0, 1, 0, 0, 0])];
            special[segment * 3..][..3].copy_from_slice(&flat);
        }
        special[28] |= 1;
        set(&cpu, 0x84, &mut special);
        Guest(cpu)
    }
}

impl Guest {
    pub fn new(code: &mut Area, memory: &Gigabyte) -> Self {
        Machine::new(code, memory.address(0)..memory.address(0) + BYTES as u64).add_cpu(0)
    }

    pub fn count(&self, regions: Range<usize>) {
        let address = |index| MEMORY_AT + (index * REGION * PAGE) as u64;
        self.run(0, [0, address(regions.start), address(regions.end)]);
    }

    pub fn hypercall(&self, number: u32, arguments: [u64; 2]) -> u32 {
        self.run(HYPERCALL_AT, [number.into(), arguments[0], arguments[1]]).try_into().unwrap()
    }

    /// With these in rax, rbx and rcx, until it halts. Returns rax.
    fn run(&self, from: u64, values: [u64; 3]) -> u64 {
        // `struct kvm_regs`: rax, rbx, rcx and so on, then rip and rflags.
        let mut registers = [0; 18];
        registers[..3].copy_from_slice(&values);
        (registers[16], registers[17]) = (from, 2);
        set(&self.0, 0x82, &mut registers);
        ioctl(&self.0, request_code_none!(KVM, 0x80), None);
        ioctl(
            &self.0,
            request_code_read!(KVM, 0x81, size_of_val(&registers)),
            Some(&mut registers),
        );
        registers[0]
    }
}

pub fn counts(memory: &Gigabyte) -> Vec<u64> {
    (0..REGIONS).map(|index| memory.words(region(index).start)[1].load(Relaxed)).collect()
}

/// KVM's entries of 1 GiB and of 2 MiB.
pub fn second_level() -> [usize; 2] {
    ["1g", "2m"].map(|size| number(&format!("/sys/kernel/debug/kvm/pages_{size}")))
}
