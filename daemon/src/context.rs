//! The state that the daemon's parts may read. Only the event loop changes it.

use std::sync::Arc;
use std::time::Instant;

use hugepaged_config::Config;
use hugepaged_kernel::Backend;
use hugepaged_kernel::host::ThpMode;
use hugepaged_policy::{Engine, Time};

use crate::process_table::ProcessTable;

pub struct Context {
    pub engine: Engine,
    pub backend: Arc<Backend>,
    pub config: Arc<Config>,
    pub processes: ProcessTable,
    /// `None` if sysfs could not be read.
    pub host_thp: Option<ThpMode>,
    pub dry_run: bool,
    pub started: Instant,
}

impl Context {
    pub fn now(&self) -> Time {
        Time(self.started.elapsed())
    }
}
