//! The start of every test, and the ways to a leaf.

use std::ops::{Deref, Range};

use hugepaged_mmshim::abi::{self, Placement, Status};

use crate::gigabyte::{ALL, Gigabyte, PAGES, REGIONS, region};
use crate::support::guest::{vmstat, wait_until};
use crate::support::hardware::Mapping;
use crate::support::lab::{Lab, lenient, strict};
use crate::support::process::Process;
use crate::support::{REGION, sys};

/// Its methods act on the calling process, which may be a child.
pub struct Rig {
    lab: Lab,
}

impl Rig {
    pub fn enter() -> Self {
        let rig = Self { lab: Lab::enter() };
        assert_eq!(leaves(), 0, "an earlier test left a leaf");
        rig
    }

    /// Brings a whole physical gigabyte into the reserve, and returns its frames and node.
    pub fn hold_gigabyte(&self) -> (Range<u64>, i16) {
        let all = self.device.gigabytes().unwrap();
        let (index, best) = (0..)
            .zip(&all)
            .filter(|(_, it)| it.unmovable == 0 && (it.free + it.movable) as usize > PAGES - REGION)
            .max_by_key(|(_, it)| it.free)
            .unwrap_or_else(|| panic!("no gigabyte can be emptied: {all:?}"));
        let frames = index * PAGES as u64..(index + 1) * PAGES as u64;
        let targets: Vec<u32> = (0..)
            .zip(&all)
            .filter_map(|(other, it)| (u64::from(other) != index && it.free > 0).then_some(other))
            .collect();
        wait_until("the gigabyte is in the reserve", || {
            let step = self.device.evacuate(frames.clone(), &targets, 1 << 16, 0).unwrap();
            usize::from(step.held) == REGIONS
        });
        (frames, best.node.try_into().unwrap())
    }

    /// A leaf of zeroes, from one fault.
    pub fn fault(&self) -> Gigabyte {
        let (frames, node) = self.hold_gigabyte();
        wait_until("the gigabyte is zeroed", || {
            usize::from(self.device.zero(frames.clone(), 512).unwrap().zeroed) == REGIONS
        });
        let (me, mut memory) = (Process::current(), Gigabyte::empty());
        sys::bind_to_node(Some(node));
        self.device.govern(me.pidfd(), abi::GOVERN_FAULT_GIGANTIC).unwrap();
        memory.write([PAGES / 3]);
        self.device.govern(me.pidfd(), 0).unwrap();
        sys::bind_to_node(None);
        assert!(memory.has_leaf(), "the fault gave {} huge pages", memory.huge_regions());
        memory
    }

    /// A leaf with a stamp on every page.
    pub fn leaf(&self) -> Gigabyte {
        let mut memory = self.fault();
        memory.write(ALL);
        memory
    }

    /// The same, less the leaf itself.
    pub fn contiguous(&self) -> Gigabyte {
        let memory = self.leaf();
        assert_eq!(self.detach(&memory), Status::Done);
        memory
    }

    /// Moves region `i` to block `i` of `frames`.
    pub fn place(&self, memory: &Gigabyte, frames: Range<u64>) {
        let me = Process::current();
        for (index, frame) in frames.step_by(REGION).enumerate() {
            let item = lenient(memory.address(region(index).start));
            let mut items = [Placement { item, frame }];
            self.device.place(me.pidfd(), &mut items, 0).unwrap();
            assert_eq!(Status::from(items[0].item.status), Status::Done, "region {index}");
        }
    }

    pub fn attach(&self, memory: &Gigabyte) -> Status {
        let mut items = [strict(memory.address(0))];
        self.device.attach(Process::current().pidfd(), &mut items).unwrap();
        items[0].status.into()
    }

    pub fn detach(&self, memory: &Gigabyte) -> Status {
        let mut items = [strict(memory.address(0))];
        self.device.detach(Process::current().pidfd(), &mut items).unwrap();
        items[0].status.into()
    }
}

impl Deref for Rig {
    type Target = Lab;

    fn deref(&self) -> &Lab {
        &self.lab
    }
}

/// In the whole guest.
pub fn leaves() -> usize {
    vmstat("nr_anon_pud_mapped")
}

/// Asserts that QEMU's monitor finds `page` under an entry of `size` that starts at `first_page`.
#[track_caller]
pub fn assert_hardware_maps(memory: &Gigabyte, page: usize, size: &str, first_page: usize) {
    let found = Mapping::of(&Process::current(), memory.address(page));
    assert_eq!((found.size.as_str(), Some(found.frame)), (size, memory.frame(first_page)));
}
