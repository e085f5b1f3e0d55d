//! Replicas of a process's page tables. CPU n is on node n, and is group n.

mod bits;
mod control;
mod placement;
mod stale;
mod watch;

use hugepaged_mmshim::abi::{Replica, Status};
use hugepaged_types::VirtAddr;

use crate::support::process::Process;
use crate::tables::{Tables, index};

pub const UNLIMITED: u32 = u32::MAX;

impl Tables {
    pub fn cpus(&self) -> std::ops::RangeInclusive<usize> {
        0..=index(self.far)
    }

    pub fn all_nodes(&self) -> Vec<i32> {
        (0..=self.far.into()).collect()
    }

    pub fn a_group_each(&self) -> Vec<u8> {
        (0..=self.far.try_into().unwrap()).collect()
    }

    pub fn try_replicate(&self, process: &Process, nodes: &[i32], max_tables: u32) -> Status {
        let groups = self.a_group_each();
        let started = self.device.start_replicas(process.pidfd(), nodes, &groups, max_tables);
        started.unwrap().status.into()
    }

    #[track_caller]
    pub fn replicate(&self, process: &Process) {
        assert_eq!(self.try_replicate(process, &self.all_nodes(), UNLIMITED), Status::Done);
    }

    pub fn fill(&self, process: &Process, max_tables: u32) -> Vec<Replica> {
        let mut from = VirtAddr(0);
        loop {
            let step = self.device.fill_replicas(process.pidfd(), from, max_tables).unwrap();
            if step.next == VirtAddr(0) {
                return step.items;
            }
            assert!(step.next > from);
            from = step.next;
        }
    }

    pub fn replicas(&self, process: &Process) -> Vec<Replica> {
        self.device.replicas(process.pidfd()).unwrap()
    }
}
