//! Tests of 1 GiB leaves, judged by smaps, pagemap, vmstat, KVM's counters and QEMU's monitor.
//!
//! They run one at a time, in a guest with two nodes and a gigabyte that the kernel stays out of:
//! `tests/vm/run --kernel shim-debug --mem 6G --nodes 2 --swap 256M --monitor
//! --append kernelcore=1G -- BINARY --ignored --test-threads 1`.

mod aging;
mod attach;
mod gigabyte;
mod kvm;
mod lifetime;
mod memory_errors;
mod operations;
mod races;
mod refusals;
mod rig;
mod scan;
#[expect(dead_code, reason = "the ioctls suite uses the rest")]
#[path = "../ioctls/support/mod.rs"]
mod support;
#[expect(dead_code, reason = "the guests suite uses the rest")]
mod vm;
