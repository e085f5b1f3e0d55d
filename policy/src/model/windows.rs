//! The regions whose accessed bits are in use for sampling, and so must not be cleared by others.

use std::collections::VecDeque;

use hugepaged_types::Region;

use crate::time::Time;

/// The regions of a window that are not yet known to be hot or cold.
#[derive(Debug)]
pub(crate) struct OpenWindow {
    pub opened: Time,
    pub next_read: Time,
    pub regions: Vec<Region>,
}

#[derive(Debug, Default)]
pub(crate) struct SampleWindows {
    /// The regions that are being gathered, cleared or read, in address order.
    pub current: Vec<Region>,
    /// Windows that await another read. Confirming a hot region does not wait for them.
    pub open: VecDeque<OpenWindow>,
}

impl SampleWindows {
    pub fn contains(&self, region: Region) -> bool {
        let open = self.open.iter().map(|window| &window.regions);
        open.chain([&self.current]).any(|regions| regions.binary_search(&region).is_ok())
    }
}
