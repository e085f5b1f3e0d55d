//! Tests of the reserve that need whole gigabytes or two nodes.
//!
//! They run one at a time, in a guest with gigabytes that the kernel stays out of:
//! `tests/vm/run --kernel shim-debug --mem 6G --nodes 2 --append kernelcore=1G --
//! BINARY --ignored --test-threads 1`.

mod evacuate;
mod faults;
mod nodes;
mod pins;
mod rig;
#[expect(dead_code, reason = "the ioctls suite uses the rest")]
#[path = "../ioctls/support/mod.rs"]
mod support;
