//! What the measurements of `./dev bench papers` share. `tests/vm/papers` gathers their figures.

use std::fmt::Display;
use std::path::Path;
use std::thread;
use std::time::{Duration, Instant};

use super::lab::{self, free_regions, memory_hog};

/// A figure that has stood for so long is final.
const REST: Duration = Duration::from_secs(30);
const LONGEST_WAIT: Duration = Duration::from_secs(300);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Arm {
    Stock,
    Hugepaged,
}

impl Arm {
    /// The stock arm runs on a kernel without the shim.
    pub fn of_this_kernel() -> Self {
        lab::require();
        if Path::new("/dev/mmshim").exists() { Self::Hugepaged } else { Self::Stock }
    }

    pub fn daemon<T>(self, start: impl FnOnce() -> T) -> Option<T> {
        (self == Self::Hugepaged).then(start)
    }

    pub fn report(self, machine: &str, figure: impl Display) {
        println!("\nfigure\t{machine}\t{self:?}\t{figure}");
    }
}

/// Reports the figure on the machine as it has booted, and with half of its memory free as single
/// pages.
pub fn on_both_machines(mut measure: impl FnMut(Arm) -> u64) {
    let arm = Arm::of_this_kernel();
    arm.report("Fresh", measure(arm));
    let _hog = memory_hog(free_regions() / 2);
    arm.report("Fragmented", measure(arm));
}

/// Both arms wait alike, so the kernel's own background work has its chance.
pub fn at_rest(mut figure: impl FnMut() -> u64) -> u64 {
    let started = Instant::now();
    let (mut last, mut changed) = (figure(), started);
    while changed.elapsed() < REST && started.elapsed() < LONGEST_WAIT {
        thread::sleep(Duration::from_secs(2));
        let now = figure();
        if now != last {
            (last, changed) = (now, Instant::now());
        }
    }
    last
}
