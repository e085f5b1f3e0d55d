//! Tests of the page-table census, migration and replicas, judged by the kernel's view and QEMU's.
//!
//! They run one at a time, in a guest with two or more nodes and a disk:
//! `tests/vm/run --kernel shim-debug --mem 2G --nodes 2 --swap 64M --monitor -- BINARY --ignored
//! --test-threads 1 --skip long_`. The `long_` tests need `--mem 8G`.

mod arguments;
mod census;
mod charges;
#[expect(dead_code, reason = "the gigantic suite uses the rest")]
#[path = "../gigantic/gigabyte.rs"]
mod gigabyte;
mod leaf;
mod memory;
mod migrate;
mod offlining;
mod pool;
mod races;
mod refusals;
mod replicas;
#[expect(dead_code, reason = "the gigantic suite uses the rest")]
#[path = "../gigantic/rig.rs"]
mod rig;
#[expect(dead_code, reason = "the ioctls suite uses the rest")]
#[path = "../ioctls/support/mod.rs"]
mod support;
mod tables;
#[expect(dead_code, reason = "other suites use the rest")]
#[path = "../gigantic/vm.rs"]
mod vm;
