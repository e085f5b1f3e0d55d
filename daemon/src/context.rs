//! The state that the daemon's parts may read. Only the event loop changes it.

use std::sync::Arc;
use std::time::Instant;

use hugepaged_config::Config;
use hugepaged_kernel::Backend;
use hugepaged_kernel::host::ThpMode;
use hugepaged_policy::{Engine, Time};
use hugepaged_recording::RecordedProcess;
use hugepaged_types::ProcessId;

use crate::cpu_meter::CpuMeter;
use crate::process_table::{Entry, ObjectTable, ProcessTable};

pub struct Context {
    pub engine: Engine,
    pub backend: Arc<Backend>,
    pub config: Arc<Config>,
    pub processes: ProcessTable,
    pub objects: ObjectTable,
    /// `None` if sysfs could not be read.
    pub host_thp: Option<ThpMode>,
    pub cpu: CpuMeter,
    pub dry_run: bool,
    pub started: Instant,
}

impl Context {
    pub fn now(&self) -> Time {
        Time(self.started.elapsed())
    }

    /// A process's entry, or that of an object's owner.
    pub fn entry(&self, id: ProcessId) -> Option<&Entry> {
        self.processes.get(self.objects.get(id).map_or(id, |object| object.owner))
    }

    /// An object is recorded under its owner's names, so that a replay gives it the same rule.
    pub fn recorded(&self, id: ProcessId) -> Option<RecordedProcess> {
        let entry = self.entry(id)?;
        let cgroups = self.objects.get(id).map_or(&entry.cgroups, |object| &object.cgroups).clone();
        Some(RecordedProcess { id, info: entry.info().clone(), scope: entry.scope, cgroups })
    }
}
