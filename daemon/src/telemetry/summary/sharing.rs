//! Adds up the memory of several processes, counting once what they share.
//!
//! PSS would be exact, but reading it walks every page table under the process's mmap lock.

use std::collections::BTreeMap;

use hugepaged_policy::{Engine, ProcessReport, State};
use hugepaged_types::{Bytes, ProcessId, Region, ScanResult};

/// The start of the main stack, which identifies a program image: a fork keeps it, and `exec`
/// randomises it anew.
type Image = u64;

#[derive(Default)]
pub struct Sharing(BTreeMap<ProcessId, Sharer>);

#[derive(Default)]
struct Sharer {
    image: Image,
    /// The pages shared copy-on-write with an older process, and their sum by state.
    inherited: BTreeMap<Region, (State, Bytes)>,
    inherited_by_state: BTreeMap<State, Bytes>,
}

impl Sharer {
    fn clear(&mut self, scan: &ScanResult) {
        while let Some((&region, &(state, bytes))) =
            self.inherited.range(scan.span.start..scan.span.end).next()
        {
            self.inherited.remove(&region);
            self.inherited_by_state.entry(state).and_modify(|sum| *sum = sum.saturating_sub(bytes));
        }
    }
}

impl Sharing {
    pub fn add(&mut self, id: ProcessId, stack_start: u64) {
        self.0.entry(id).or_default().image = stack_start;
    }

    pub fn remove(&mut self, id: ProcessId) {
        self.0.remove(&id);
    }

    /// Call this once the engine has the scan.
    pub(super) fn on_scan(&mut self, id: ProcessId, scan: &ScanResult, engine: &Engine) {
        let Some(sharer) = self.0.get_mut(&id) else { return };
        sharer.clear(scan);
        let image = sharer.image;
        let mut shared = scan.regions.iter().filter(|it| it.shared > 0 && !it.merged).peekable();
        if shared.peek().is_none() {
            return;
        }
        let report = engine.report();
        let state_of = |id, region| {
            report.regions(id, region).next().filter(|it| it.region == region).map(|it| it.state)
        };
        // The oldest process that has the region counts it, and one not scanned yet may have any.
        let counts = |id, region| {
            state_of(id, region).is_some() || report.regions(id, Region::FIRST).next().is_none()
        };
        let older = self.0.range(..id).filter(|(_, other)| other.image == image);
        let older: Vec<ProcessId> = older.map(|(&id, _)| id).collect();
        let Some(sharer) = self.0.get_mut(&id) else { return };
        for sample in shared.filter(|it| older.iter().any(|&id| counts(id, it.region))) {
            if let Some(state) = state_of(id, sample.region) {
                let bytes = Bytes::pages(sample.shared);
                sharer.inherited.insert(sample.region, (state, bytes));
                *sharer.inherited_by_state.entry(state).or_default() += bytes;
            }
        }
    }

    /// Scans do not tell who shares the pages outside regions. Those count as the most
    /// that one process has: of all, or for small anonymous mappings, of each process and its forks.
    pub(super) fn total(
        &self,
        processes: impl Iterator<Item = (ProcessId, ProcessReport)>,
    ) -> BTreeMap<State, Bytes> {
        let mut total = BTreeMap::<State, Bytes>::new();
        let mut small_mappings = BTreeMap::<Image, Bytes>::new();
        for (id, process) in processes {
            let Some(sharer) = self.0.get(&id) else { continue };
            for (state, bytes) in process.bytes_by_state {
                let sum = total.entry(state).or_default();
                match state {
                    State::File | State::SharedMemory | State::Hugetlb => *sum = bytes.max(*sum),
                    State::SmallMapping => {
                        let most = small_mappings.entry(sharer.image).or_default();
                        *sum += bytes.saturating_sub(*most);
                        *most = bytes.max(*most);
                    }
                    _ => {
                        let inherited = sharer.inherited_by_state.get(&state).copied();
                        *sum += bytes.saturating_sub(inherited.unwrap_or_default());
                    }
                }
            }
        }
        total
    }
}
