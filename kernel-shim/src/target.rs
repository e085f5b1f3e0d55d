//! A managed process, with the state that features keep for it between requests.

use std::os::fd::AsRawFd;

use nix::sys::resource::{Resource, getrlimit};

use crate::mappings::file::ObjectMapping;
use crate::overhead::pmu::CounterCache;
use crate::process::identity::Identity;
use crate::thp::interleave::NodeDeficits;
use crate::{Error, Process, Result};

/// Kept for clients and for reading procfs.
const SPARE_DESCRIPTORS: u64 = 256;

#[derive(Debug)]
pub struct Target {
    pub(crate) process: Process,
    pub(crate) counters: CounterCache,
    pub(crate) node_deficits: NodeDeficits,
}

impl Target {
    /// Fails with [`Error::Gone`] unless `identity` still describes the process.
    pub fn open(identity: Identity) -> Result<Self> {
        let process = Process::open(identity)?;
        let (limit, _) = getrlimit(Resource::RLIMIT_NOFILE).map_err(Error::call("getrlimit"))?;
        // The kernel hands out the lowest free descriptor, so its number tells how many are open.
        let in_use = u64::from(process.pidfd().as_raw_fd().cast_unsigned());
        if in_use + SPARE_DESCRIPTORS.min(limit / 2) > limit {
            return Err(Error::Unsupported(format!(
                "the limit of {limit} open files leaves no room for it; each process takes two"
            )));
        }
        Ok(Self {
            process,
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
