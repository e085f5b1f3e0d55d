//! A managed process, with the state that features keep for it between requests.

use crate::mappings::file::ObjectMapping;
use crate::overhead::pmu::CounterCache;
use crate::process::identity::Identity;
use crate::thp::interleave::NodeDeficits;
use crate::{Process, Result};

#[derive(Debug)]
pub struct Target {
    pub(crate) process: Process,
    pub(crate) counters: CounterCache,
    pub(crate) node_deficits: NodeDeficits,
}

impl Target {
    /// Fails with [`crate::Error::Gone`] unless `identity` still describes the process.
    pub fn open(identity: Identity) -> Result<Self> {
        Ok(Self {
            process: Process::open(identity)?,
            counters: CounterCache::default(),
            node_deficits: NodeDeficits::default(),
        })
    }

    /// Opens whichever process has this PID now.
    pub fn open_pid(pid: i32) -> Result<Self> {
        Self::open(Identity::read(pid)?)
    }

    /// The files and shared memory that the process mapped at its last scan. This may block.
    pub fn objects(&self) -> Vec<ObjectMapping> {
        self.process.last_vma_map().map(|map| map.objects.clone()).unwrap_or_default()
    }

    pub fn object_count(&self) -> usize {
        self.process.last_vma_map().map_or(0, |map| map.objects.len())
    }

    pub fn pid(&self) -> i32 {
        self.process.pid()
    }
}
