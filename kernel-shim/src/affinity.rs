//! Work that must be done on certain CPUs.

use std::thread::{self, Scope, ScopedJoinHandle};

use hugepaged_abi::Cpu;
use nix::sched::{CpuSet, sched_setaffinity};
use nix::unistd::Pid;

use crate::{Error, Result};

/// It has a thread of its own, so that no other work inherits the affinity.
pub(crate) struct Pinned<'scope, T>(ScopedJoinHandle<'scope, Result<T>>);

impl<'scope, T: Send + 'scope> Pinned<'scope, T> {
    pub fn start(
        scope: &'scope Scope<'scope, '_>,
        cpus: &[Cpu],
        work: impl FnOnce() -> T + Send + 'scope,
    ) -> Result<Self> {
        let mut set = CpuSet::new();
        cpus.iter().try_for_each(|cpu| set.set(cpu.0.into())).map_err(Error::call("CPU_SET"))?;
        let pinned = move || {
            sched_setaffinity(Pid::from_raw(0), &set).map_err(Error::call("sched_setaffinity"))?;
            Ok(work())
        };
        thread::Builder::new().spawn_scoped(scope, pinned).map(Self).map_err(Error::call("clone"))
    }

    pub fn finish(self) -> Result<T> {
        self.0.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    }
}
