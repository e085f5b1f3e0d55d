//! The start of every test: this process, with a virtual machine.

use std::fs::File;
use std::os::unix::fs::FileExt;

use hugepaged_mmshim::abi;

use crate::support::area::Area;
use crate::support::lab::Lab;
use crate::vm::{Guest, Machine};

pub struct Host {
    pub cpus: [Guest; 2],
    pub machine: Machine,
    pub code: Area,
    pub memory: Area,
    pub lab: Lab,
}

impl Host {
    pub fn new(make_memory: impl FnOnce() -> Area) -> Self {
        let (lab, mut code, memory) = (Lab::enter(), Area::empty(1), make_memory());
        let machine = Machine::new(&mut code, memory.start()..memory.end());
        Self { cpus: [0, 1].map(|id| machine.add_cpu(id)), machine, code, memory, lab }
    }

    pub fn visit(
        &self,
        placement: Option<i32>,
        credit: Option<u32>,
    ) -> (abi::Guest, Vec<abi::Share>) {
        self.lab.device.guest(self.lab.me.pidfd(), placement, credit).unwrap()
    }

    /// What the guest has counted in a region.
    pub fn count_in(&self, region: usize) -> u32 {
        let mut bytes = [0; 4];
        let memory = File::open("/proc/self/mem").unwrap();
        memory.read_exact_at(&mut bytes, self.memory.region(region) + 8).unwrap();
        u32::from_ne_bytes(bytes)
    }
}
