//! Tests of every ioctl, judged by the kernel's other interfaces.
//!
//! They change guest-wide settings, so they run one at a time, in a guest with swap:
//! `tests/vm/run --kernel shim --mem 2G --swap 256M -- BINARY --ignored --test-threads 1`.

mod alignment;
mod anchors;
mod arguments;
mod callers;
mod claim;
mod demote;
mod evacuate;
mod exchange;
mod frames;
mod govern;
mod init_on_alloc;
mod moves;
mod page_cache;
mod place;
mod poison;
mod promote;
mod random;
mod reserve;
mod scan;
mod scarcity;
mod scrub;
#[expect(dead_code, reason = "the other suites use the rest")]
mod support;
mod trade;
