//! A process's memory totals, CPU time and scheduling constraints.

use std::collections::BTreeSet;
use std::time::Duration;

use hugepaged_types::{Bytes, Cpu, Footprint, Node, NodeSet};

use super::handle::Process;
use super::identity::Identity;
use crate::host::{IsolatedCpus, Topology, affinity};
use crate::parse::{field, numbers_in, read_text, text_field};
use crate::{Result, sys};

pub(crate) struct FootprintReader {
    topology: Topology,
    isolated: IsolatedCpus,
    /// `process_madvise` finds an address space only through its main thread.
    needs_main_thread: bool,
}

impl FootprintReader {
    pub fn new(topology: Topology, needs_main_thread: bool) -> Self {
        Self { topology, isolated: IsolatedCpus::default(), needs_main_thread }
    }

    /// Leaves `vcpus`, which only the VMAs tell, at zero.
    pub fn read(&self, process: &Process) -> Result<Footprint> {
        let isolated = self.isolated.get();
        let status = read_text(process.path("status"))?;
        let size = |key| Bytes::kib(field(&status, key).unwrap_or(0));
        let stat = Identity::read_stat(process.pid())?;
        let threads = process.threads();
        let mut running_on = NodeSet::default();
        let mut memory_allowed = NodeSet::default();
        if self.topology.has_several_nodes() {
            let cpus = process.recent_cpus(&threads);
            running_on = cpus.filter_map(|cpu| self.topology.node_of(cpu)).collect();
            memory_allowed =
                numbers_in(text_field(&status, "Mems_allowed_list")).map(Node).collect();
        }
        Ok(Footprint {
            anonymous: size("RssAnon:"),
            file: size("RssFile:"),
            shared_memory: size("RssShmem:"),
            hugetlb: size("HugetlbPages:"),
            cpu_time: Duration::from_millis(stat.utime * 1000 / procfs::ticks_per_second()),
            thp_disabled: field(&status, "THP_enabled:") == Some(0),
            real_time: threads
                .into_iter()
                .any(|tid| sys::is_real_time(tid) || is_isolated(process, tid, &isolated)),
            running_on,
            memory_allowed,
            vcpus: 0,
            page_tables: size("VmPTE:"),
            object: None,
            is_unadvisable: self.needs_main_thread && process.thread() != process.pid(),
        })
    }
}

/// The scheduler may put any thread on a `nohz_full` CPU, so a thread that is allowed on other CPUs
/// too counts as isolated only while it runs there.
fn is_isolated(process: &Process, tid: i32, isolated: &BTreeSet<Cpu>) -> bool {
    if isolated.is_empty() {
        return false;
    }
    let allowed = affinity::allowed_cpus(tid);
    !allowed.is_disjoint(isolated)
        && (allowed.is_subset(isolated)
            || process.name_and_last_cpu(tid).is_some_and(|(_, cpu)| isolated.contains(&cpu)))
}
