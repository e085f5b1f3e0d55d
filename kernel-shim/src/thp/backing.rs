//! Keeps a hypervisor's page faults out of a collapse.
//!
//! A hypervisor may have taken free memory back, as by free page reporting. The first touch of such
//! a huge page costs milliseconds, and a collapse makes it under its target's mmap lock.

use std::sync::LazyLock;

use crate::parse::{read_text, text_field};
use crate::scratch::Scratch;

static IS_GUEST: LazyLock<bool> = LazyLock::new(|| {
    let cpus = read_text("/proc/cpuinfo").unwrap_or_default();
    text_field(&cpus, "flags").split(' ').any(|flag| flag == "hypervisor")
});

/// Touches and frees a huge page of our own. The kernel hands this CPU the same page next.
pub(super) fn back_next_huge_page() {
    if *IS_GUEST {
        // A failure costs only time.
        _ = Scratch::huge();
    }
}
