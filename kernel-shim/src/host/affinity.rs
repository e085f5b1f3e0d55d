//! The CPUs that threads may run on.

use std::collections::BTreeSet;
use std::thread::{self, Scope, ScopedJoinHandle};

use hugepaged_types::Cpu;
use nix::sched::{CpuSet, sched_getaffinity, sched_setaffinity};
use nix::unistd::Pid;

use super::isolation::IsolatedCpus;
use crate::{Error, Result};

/// A thread's affinity mask, which is empty if the thread has exited.
pub(crate) fn allowed_cpus(tid: i32) -> BTreeSet<Cpu> {
    let set = sched_getaffinity(Pid::from_raw(tid)).unwrap_or_default();
    let all = (0..).map(Cpu).take(CpuSet::count());
    all.filter(|cpu| set.is_set(cpu.0.into()) == Ok(true)).collect()
}

fn set_of<'a>(cpus: impl IntoIterator<Item = &'a Cpu>) -> Result<CpuSet> {
    let mut set = CpuSet::new();
    cpus.into_iter().try_for_each(|cpu| set.set(cpu.0.into())).map_err(Error::call("CPU_SET"))?;
    Ok(set)
}

/// Removes isolated CPUs from the affinity of this thread and of those that it starts, unless no
/// other CPU is allowed.
pub fn keep_off_isolated_cpus() {
    let (allowed, isolated) = (allowed_cpus(0), IsolatedCpus::default().get());
    if !allowed.is_disjoint(&isolated)
        && let Ok(others) = set_of(allowed.difference(&isolated))
    {
        let _ = sched_setaffinity(Pid::from_raw(0), &others);
    }
}

/// Work on chosen CPUs. It has a thread of its own, so that no other work inherits the affinity.
pub(crate) struct AffineThread<'scope, T>(ScopedJoinHandle<'scope, Result<T>>);

impl<'scope, T: Send + 'scope> AffineThread<'scope, T> {
    pub fn spawn(
        scope: &'scope Scope<'scope, '_>,
        cpus: &[Cpu],
        work: impl FnOnce() -> T + Send + 'scope,
    ) -> Result<Self> {
        let set = set_of(cpus)?;
        let run = move || {
            sched_setaffinity(Pid::from_raw(0), &set).map_err(Error::call("sched_setaffinity"))?;
            Ok(work())
        };
        thread::Builder::new().spawn_scoped(scope, run).map(Self).map_err(Error::call("clone"))
    }

    pub fn join(self) -> Result<T> {
        self.0.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    }
}
