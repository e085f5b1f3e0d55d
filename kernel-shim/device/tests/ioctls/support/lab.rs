//! The start of every test, and short forms of the device's calls.

use std::fs::File;

use hugepaged_mmshim::Device;
use hugepaged_mmshim::abi::{self, Item, Status};
use hugepaged_types::{Region, Span, VirtAddr};

use super::area::Area;
use super::guest::{NUMA_BALANCING, Setting};
use super::process::Process;

pub const DEVICE: &str = "/dev/mmshim";

pub struct Lab {
    pub device: Device,
    /// The same device, for calls that the bindings would never make.
    pub raw: File,
    pub me: Process,
    _settings: [Setting; 7],
}

impl Lab {
    /// Leaves a guest in which no huge page appears, and no page moves, unless a test asks for it.
    pub fn enter() -> Self {
        assert!(std::env::var_os("HUGEPAGED_LAB").is_some(), "this test runs only in the VM lab");
        Self {
            device: Device::open().unwrap(),
            raw: File::open(DEVICE).unwrap(),
            me: Process::current(),
            _settings: [
                Setting::thp("enabled", "madvise"),
                Setting::thp("khugepaged/max_ptes_none", "0"),
                // Its next round would join what a test has just split.
                Setting::thp("khugepaged/scan_sleep_millisecs", "3600000"),
                Setting::new(NUMA_BALANCING, "0"),
                Setting::new("/proc/sys/vm/compaction_proactiveness", "0"),
                // A boost wakes kswapd and kcompactd, and moves the marks that the reserve goes by.
                Setting::new("/proc/sys/vm/watermark_boost_factor", "0"),
                // Else a CPU's own list can hide 200 MiB of free memory from the counters and from kswapd.
                Setting::new("/proc/sys/vm/percpu_pagelist_high_fraction", "100000"),
            ],
        }
    }

    pub fn scan_span(
        &self,
        process: &Process,
        mut span: Span,
        flags: u32,
        limit: usize,
    ) -> Vec<abi::Region> {
        let mut all = Vec::new();
        while span.start < span.end {
            let (regions, next) = self.device.scan(process.pidfd(), span, flags, limit).unwrap();
            assert!(span.start < next && next <= span.end, "{next:?} after {span:?}");
            assert!(regions.len() <= limit);
            all.extend(regions);
            span.start = next;
        }
        all
    }

    pub fn scan(&self, area: &Area, flags: u32) -> Vec<abi::Region> {
        self.scan_span(&self.me, area.span(), flags, usize::MAX)
    }

    #[track_caller]
    pub fn scan_one(&self, area: &Area, flags: u32) -> abi::Region {
        let regions = self.scan(area, flags);
        assert_eq!(regions.len(), 1, "{regions:?}");
        regions[0]
    }

    pub fn promote_in(&self, process: &Process, item: Item, flags: u32) -> (Status, u16) {
        let mut items = [item];
        self.device.promote(process.pidfd(), &mut items, flags).unwrap();
        outcome(&items[0])
    }

    pub fn promote(&self, item: Item) -> (Status, u16) {
        self.promote_in(&self.me, item, 0)
    }

    pub fn demote_in(&self, process: &Process, addr: u64) -> (Status, u16) {
        let mut items = [strict(addr)];
        self.device.demote(process.pidfd(), &mut items).unwrap();
        outcome(&items[0])
    }

    pub fn demote(&self, addr: u64) -> (Status, u16) {
        self.demote_in(&self.me, addr)
    }
}

/// Allows no hole and no shared page, which is also the form that demote takes.
pub fn strict(addr: u64) -> Item {
    Item { addr, ..Item::default() }
}

pub fn lenient(addr: u64) -> Item {
    Item { addr, max_holes: 512, max_shared: 512, ..Item::default() }
}

pub fn outcome(item: &Item) -> (Status, u16) {
    (item.status.into(), item.pages)
}

pub fn region_at(addr: u64) -> Region {
    Region::containing(VirtAddr(addr))
}
