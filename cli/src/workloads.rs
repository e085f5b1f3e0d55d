//! Processes taken together as services, and ranked by what huge pages would do for them.

use std::collections::BTreeMap;

use hugepaged_api::{Process, Text};
use serde::Serialize;

/// A pod, a unit, or a tree of processes that are in neither.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub struct Workload {
    pub name: Text,
    /// The processes, largest first.
    pub pids: Vec<i32>,
    /// "mixed" if its processes differ.
    pub mode: String,
    pub resident_bytes: u64,
    /// The part of `resident_bytes` that is shared memory. It counts once, as in `explain`.
    pub shared_bytes: u64,
    #[serde(skip)]
    pub unmanaged_shared_bytes: u64,
    pub huge_bytes: u64,
    pub page_table_bytes: u64,
    pub saved_page_table_bytes: u64,
    pub hot_bytes: u64,
    pub busy_cpus: f64,
    pub saved_cpus: Option<f64>,
    pub gain_percent: Option<f64>,
    pub bloat_bytes: Option<u64>,
    pub main_reason: Option<String>,
}

impl Workload {
    pub fn of_process(process: &Process) -> Self {
        let estimate = &process.estimate;
        Self {
            name: process.comm.clone(),
            pids: vec![process.pid],
            mode: process.mode.clone(),
            resident_bytes: process.resident_bytes,
            shared_bytes: process.shared_bytes,
            unmanaged_shared_bytes: process.unmanaged_shared_bytes,
            huge_bytes: process.huge_bytes,
            page_table_bytes: process.page_table_bytes,
            saved_page_table_bytes: process.saved_page_table_bytes,
            hot_bytes: estimate.hot_bytes,
            busy_cpus: estimate.busy_cpus,
            saved_cpus: estimate.gain_percent.map(|gain| gain / 100.0 * estimate.busy_cpus),
            gain_percent: estimate.gain_percent,
            bloat_bytes: estimate.bloat_bytes,
            main_reason: process.main_reason.clone(),
        }
    }

    fn absorb(&mut self, other: Self) {
        self.pids.extend(other.pids);
        if self.mode != other.mode {
            self.mode = "mixed".into();
        }
        let counted_twice = self.unmanaged_shared_bytes.min(other.unmanaged_shared_bytes);
        self.resident_bytes += other.resident_bytes.saturating_sub(counted_twice);
        self.shared_bytes += other.shared_bytes.saturating_sub(counted_twice);
        self.unmanaged_shared_bytes += other.unmanaged_shared_bytes - counted_twice;
        self.page_table_bytes += other.page_table_bytes;
        self.saved_page_table_bytes += other.saved_page_table_bytes;
        self.huge_bytes += other.huge_bytes;
        self.hot_bytes += other.hot_bytes;
        self.busy_cpus += other.busy_cpus;
        self.saved_cpus = self.saved_cpus.into_iter().chain(other.saved_cpus).reduce(|a, b| a + b);
        self.bloat_bytes =
            self.bloat_bytes.into_iter().chain(other.bloat_bytes).reduce(|a, b| a + b);
        self.gain_percent =
            self.saved_cpus.map(|saved| 100.0 * saved / self.busy_cpus.max(f64::MIN_POSITIVE));
    }

    /// The processes come largest first. A login session is no service, so its trees stay apart.
    pub fn group(processes: &[Process]) -> Vec<Self> {
        let mut workloads = BTreeMap::<_, Self>::new();
        for process in processes {
            let unit =
                process.unit.clone().filter(|unit| !unit.to_string().starts_with("session-"));
            let name = process.pod.clone().or(unit);
            let one = Self::of_process(process);
            let one = Self { name: name.clone().unwrap_or(one.name.clone()), ..one };
            let workload = workloads.entry(name.ok_or(process.tree));
            workload.and_modify(|all| all.absorb(one.clone())).or_insert(one);
        }
        workloads.into_values().collect()
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Ranking {
    #[default]
    Benefit,
    Bloat,
    Resident,
    Huge,
}

impl Ranking {
    pub fn sort(self, workloads: &mut [Workload]) {
        let key = |workload: &Workload| {
            let (saved, bytes) = match self {
                Self::Benefit => (workload.saved_cpus.unwrap_or(0.0), workload.hot_bytes),
                Self::Bloat => (0.0, workload.bloat_bytes.unwrap_or(0)),
                Self::Resident => (0.0, 0),
                Self::Huge => (0.0, workload.huge_bytes),
            };
            (saved, (bytes, workload.resident_bytes))
        };
        workloads.sort_by(|a, b| {
            let (a, b) = (key(a), key(b));
            b.0.total_cmp(&a.0).then(b.1.cmp(&a.1))
        });
    }
}

/// What `report` prints.
#[derive(Serialize)]
pub struct Report {
    /// Always true.
    pub estimated: bool,
    pub would_gain: Vec<Workload>,
    pub would_shrink: Vec<Workload>,
    /// Workloads that are in neither list.
    pub others: usize,
    /// The workloads among `others` that could not be sampled.
    pub unsampled: usize,
}

impl Report {
    pub fn of(processes: &[Process]) -> Self {
        let all = Workload::group(processes);
        let gains = |workload: &Workload| workload.hot_bytes > 0;
        let shrinks = |workload: &Workload| workload.bloat_bytes > Some(0);
        let ranked = |is_listed: &dyn Fn(&Workload) -> bool, ranking: Ranking| {
            let mut listed: Vec<_> =
                all.iter().filter(|workload| is_listed(workload)).cloned().collect();
            ranking.sort(&mut listed);
            listed
        };
        let others = || all.iter().filter(|workload| !gains(workload) && !shrinks(workload));
        Self {
            estimated: true,
            would_gain: ranked(&gains, Ranking::Benefit),
            would_shrink: ranked(&shrinks, Ranking::Bloat),
            others: others().count(),
            unsampled: others().filter(|workload| workload.bloat_bytes.is_none()).count(),
        }
    }
}

#[cfg(test)]
mod tests {
    use hugepaged_api::Estimate;

    use super::*;

    #[test]
    fn a_unit_gains_by_the_cpu_time_of_its_processes() {
        let process = |pid, unit: &str, busy_cpus, gain_percent| Process {
            pid,
            tree: pid,
            unit: Some(unit.into()),
            estimate: Estimate { hot_bytes: 1, busy_cpus, gain_percent, bloat_bytes: None },
            ..Process::default()
        };
        let report = Report::of(&[
            process(1, "idle.service", 0.1, Some(50.0)),
            process(2, "web.service", 3.0, Some(20.0)),
            process(3, "web.service", 1.0, None),
            process(4, "session-1.scope", 0.0, None),
            process(5, "session-1.scope", 0.0, None),
        ]);
        let pids: Vec<_> =
            report.would_gain.iter().map(|workload| workload.pids.as_slice()).collect();
        assert_eq!(pids, [&[2, 3][..], &[1], &[4], &[5]]);
        assert_eq!(report.would_gain[0].gain_percent.unwrap().round(), 15.0);
    }

    #[test]
    fn shared_memory_counts_once_and_the_unsampled_are_told_apart() {
        let backend = |pid, shared_bytes| Process {
            pid,
            unit: Some("db.service".into()),
            resident_bytes: shared_bytes + 1,
            shared_bytes,
            unmanaged_shared_bytes: shared_bytes,
            ..Process::default()
        };
        let processes = [backend(1, 80), backend(2, 100), backend(3, 90)];
        assert_eq!(Workload::group(&processes)[0].resident_bytes, 103);
        assert_eq!(Report::of(&processes).unsampled, 1);
    }
}
