//! The backend for the patched kernel.

mod frames;
mod guests;
mod moves;
mod replicas;
mod tables;

use std::io;
use std::sync::Arc;

use hugepaged_mmshim::Device;
use hugepaged_mmshim::abi::{self, Status};
use hugepaged_types::{
    Access, Block, Bytes, Destination, FaultSize, Node, Placement, PromotionRequest, Refusal,
    Region, RegionSample, Span, ThpOverride, VirtAddr, VmaExclusion,
};

use crate::host::{IsolatedCpus, Topology};
use crate::layout::{Area, Layout, Mappings, smaps};
use crate::nodes::PagesByNode;
use crate::paging::{Governing, Paging, Placing};
use crate::sampling::{Detail, Sampling, Scan};
use crate::stock::Locator;
use crate::{Backend, Capability, Error, Result, Target};

const NEEDED: u64 = abi::CAP_SCAN
    | abi::CAP_PROMOTE
    | abi::CAP_DEMOTE
    | abi::CAP_FRAMES
    | abi::CAP_LAZY_FREE
    | abi::CAP_LIMIT_FAULTS;
/// Calls in one scan. Each is bounded, so this bounds the scan.
const CALL_LIMIT: usize = 4096;

#[derive(Clone)]
struct Shim(Arc<Device>);

/// `None` on a kernel without the patch.
pub(crate) fn probe() -> Option<Result<Backend>> {
    let device = match Device::open() {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return None,
        Err(error) => return Some(Err(Error::file("/dev/mmshim")(error))),
        Ok(device) => device,
    };
    let capabilities = device.info().capabilities;
    let has = |wanted| capabilities & wanted == wanted;
    if !has(NEEDED) {
        return Some(Err(Error::Unsupported(
            "/dev/mmshim is from an older patch; rebuild the kernel with this release's".into(),
        )));
    }
    let shim = Shim(Arc::new(device));
    Some(Ok(Backend {
        name: "shim",
        sampling: Box::new(shim.clone()),
        paging: Some(Box::new(shim.clone())),
        frames: Box::new(shim.clone()),
        reserving: has(abi::CAP_RESERVE).then(|| Box::new(shim.clone()) as _),
        placing: has(abi::CAP_RESERVE).then(|| Box::new(shim.clone()) as _),
        locating: if has(abi::CAP_MOVE) { Box::new(shim.clone()) } else { Box::new(Locator) },
        moving: has(abi::CAP_MOVE).then(|| Box::new(shim.clone()) as _),
        tables: has(abi::CAP_TABLES).then(|| Box::new(shim.clone()) as _),
        replicating: has(abi::CAP_REPLICATE).then(|| Box::new(shim.clone()) as _),
        guests: has(abi::CAP_GUESTS).then(|| Box::new(shim.clone()) as _),
        table_pool: has(abi::CAP_TABLE_POOL).then(|| Box::new(shim.clone()) as _),
        scrubbing: has(abi::CAP_SCRUB).then(|| Box::new(shim.clone()) as _),
        topology: Topology::default(),
        isolated: IsolatedCpus::default(),
        needs_main_thread: false,
        has_gigantic_pages: has(abi::CAP_RESERVE | abi::CAP_GIGANTIC),
        governing: has(abi::CAP_GOVERN).then(|| Box::new(shim) as _),
        splitting_frees: true,
        pmu: None,
        capabilities: vec![Capability { name: "shim", missing: None }],
    }))
}

fn failure(call: &'static str) -> impl FnOnce(io::Error) -> Error {
    move |cause| {
        if cause.raw_os_error() == Some(libc::ESRCH) {
            Error::Gone
        } else {
            Error::call(call)(cause)
        }
    }
}

fn sample_of(report: &abi::Region, access: Access) -> RegionSample {
    let has = |flag| report.flags & flag != 0;
    let exclusions = [
        (abi::REGION_USERFAULTFD, VmaExclusion::Userfaultfd),
        (abi::REGION_GROWSDOWN, VmaExclusion::Stack),
        (abi::REGION_NOHUGEPAGE, VmaExclusion::NoHugePage),
        (abi::REGION_READ_ONLY, VmaExclusion::ReadOnly),
    ];
    RegionSample {
        region: Region::containing(VirtAddr(report.addr)),
        huge: Bytes(1 << report.page_shift) > Bytes::PAGE,
        resident: report.present,
        shared: report.shared,
        merged: has(abi::REGION_KSM),
        swapped: report.swapped,
        locked: has(abi::REGION_LOCKED),
        access,
        edges: report.edges,
        exclusion: exclusions
            .into_iter()
            .find(|(flag, _)| has(*flag))
            .map(|(_, exclusion)| exclusion),
        node: report.node.try_into().ok().map(Node),
        heads_gigabyte: has(abi::REGION_HEAD) && !has(abi::REGION_EXECUTABLE),
        gigantic: has(abi::REGION_GIGANTIC),
        lazy_free: 0,
    }
    .with_lazy_free(report.lazy_free)
}

fn item_at(region: Region) -> abi::Item {
    abi::Item { addr: region.start().0, ..Default::default() }
}

fn outcome_of(item: &abi::Item) -> Result<Option<u16>, Refusal> {
    check(item.status).map(|()| Some(item.pages))
}

fn check(status: u16) -> Result<(), Refusal> {
    Err(match status.into() {
        Status::Done => return Ok(()),
        Status::AlreadyHuge => Refusal::AlreadyHuge,
        Status::NotHuge => Refusal::NotHuge,
        Status::Unmapped | Status::Unsuitable => Refusal::Unmapped,
        Status::NoHugePage => Refusal::Excluded(VmaExclusion::NoHugePage),
        Status::ThpDisabled => Refusal::ThpDisabled,
        Status::Userfaultfd => Refusal::Excluded(VmaExclusion::Userfaultfd),
        Status::ReadOnly => Refusal::Excluded(VmaExclusion::ReadOnly),
        Status::Locked => Refusal::Locked,
        Status::TooManyHoles => Refusal::TooSparse,
        Status::Shared => Refusal::Shared,
        Status::Swapped => Refusal::Swapped,
        Status::Pinned | Status::Busy | Status::Occupied => Refusal::Pinned,
        Status::NoMemory => Refusal::NoHugePageFree,
        Status::CgroupFull => Refusal::CgroupFull,
        Status::Scattered => Refusal::Scattered,
        Status::NotHeld => Refusal::NotHeld,
        Status::Unmovable => Refusal::Unmovable,
        Status::WrongNode => Refusal::WrongNode,
        Status::AlreadyThere | Status::Poisoned | Status::Failed | Status::Unknown(_) => {
            Refusal::Unexplained
        }
    })
}

impl Shim {
    fn scan_once(
        &self,
        target: &Target,
        span: Span,
        flags: u32,
        limit: usize,
    ) -> Result<(Vec<abi::Region>, Region)> {
        self.0.scan(target.pidfd(), span, flags, limit).map_err(failure("MMSHIM_IOC_SCAN"))
    }

    fn place_item(
        &self,
        target: &Target,
        item: abi::Item,
        block: Block,
        flags: u32,
    ) -> Result<abi::Item> {
        let mut items = [abi::Placement { item, frame: block.start().0 }];
        self.0.place(target.pidfd(), &mut items, flags).map_err(failure("MMSHIM_IOC_PLACE"))?;
        Ok(items[0].item)
    }
}

impl Sampling for Shim {
    fn name(&self) -> &'static str {
        "shim"
    }

    fn mappings(&self, target: &Target) -> Result<Mappings> {
        smaps::read_without_flags(target)
    }

    fn scan(
        &self,
        target: &Target,
        layout: &Layout,
        spans: &[Span],
        limit: usize,
        detail: Detail,
    ) -> Result<Scan> {
        // For a KVM guest, each page's accessed bit takes the guest's MMU lock.
        let with_access = detail == Detail::Access || layout.vcpus == 0;
        let flags = if with_access { abi::SCAN_ACCESSED } else { 0 };
        let mut samples = Vec::new();
        let mut calls = 0;
        for span in spans {
            let mut cursor = span.start;
            while let Some(rest) = span.from(cursor) {
                if samples.len() >= limit || calls == CALL_LIMIT {
                    return Ok(Scan { samples, resume: Some(cursor) });
                }
                let room = usize::try_from(rest.end.0 - rest.start.0)
                    .unwrap_or(usize::MAX)
                    .min(limit - samples.len());
                let (reports, next) = self.scan_once(target, rest, flags, room)?;
                let access = |report: &abi::Region| {
                    if with_access { Access::Touched(report.accessed) } else { Access::NotRead }
                };
                samples.extend(reports.iter().map(|report| sample_of(report, access(report))));
                (cursor, calls) = (next, calls + 1);
            }
        }
        Ok(Scan { samples, resume: None })
    }

    fn sees_accesses(&self, _: &Layout, _: &Area) -> bool {
        true
    }

    fn clear_accessed(&self, target: &Target, region: Region) -> Result<bool> {
        Ok(!self.scan_once(target, Span::single(region), abi::SCAN_CLEAR, 1)?.0.is_empty())
    }
}

impl Paging for Shim {
    fn promote(
        &self,
        target: &Target,
        order: PromotionRequest,
        _: &PagesByNode,
    ) -> Result<Result<Option<u16>, Refusal>> {
        let mut items = [abi::Item { max_holes: order.max_holes, ..item_at(order.region) }];
        let flags = if order.may_reclaim { 0 } else { abi::PROMOTE_NO_RECLAIM };
        match order.site {
            Destination::Anywhere => {}
            Destination::Held(block) => {
                return Ok(outcome_of(&self.place_item(target, items[0], block, flags)?));
            }
            Destination::Preferred(block) => {
                let placed = self.place_item(target, items[0], block, flags | abi::PLACE_CLAIM)?;
                if let done @ Ok(_) = outcome_of(&placed) {
                    return Ok(done);
                }
            }
        }
        self.0.promote(target.pidfd(), &mut items, flags).map_err(failure("MMSHIM_IOC_PROMOTE"))?;
        Ok(outcome_of(&items[0]))
    }

    fn demote(&self, target: &Target, region: Region) -> Result<Result<Option<u16>, Refusal>> {
        let mut items = [item_at(region)];
        self.0.demote(target.pidfd(), &mut items).map_err(failure("MMSHIM_IOC_DEMOTE"))?;
        Ok(outcome_of(&items[0]))
    }

    fn count_zeroes(&self, target: &Target, region: Region) -> Result<Result<u16, Refusal>> {
        self.count_all_zeroes(target, region)
    }

    fn count_all_zeroes(&self, target: &Target, region: Region) -> Result<Result<u16, Refusal>> {
        let (reports, _) = self.scan_once(target, Span::single(region), abi::SCAN_ZEROES, 1)?;
        Ok(reports.first().map(|report| report.zero).ok_or(Refusal::Unmapped))
    }
}

impl Placing for Shim {
    fn place(&self, target: &Target, placement: Placement) -> Result<Result<(), Refusal>> {
        let (item, flags) = (item_at(placement.region), abi::PROMOTE_NO_RECLAIM);
        Ok(check(self.place_item(target, item, placement.block, flags)?.status))
    }

    fn trade(
        &self,
        target: &Target,
        placements: &[Placement],
    ) -> Result<Vec<Result<u16, Refusal>>> {
        let item =
            |it: &Placement| abi::Placement { item: item_at(it.region), frame: it.block.start().0 };
        let mut items: Vec<_> = placements.iter().map(item).collect();
        let flags = abi::PROMOTE_NO_RECLAIM | abi::PLACE_TRADE;
        for batch in items.chunks_mut(abi::MAX_TRADES as usize) {
            self.0.place(target.pidfd(), batch, flags).map_err(failure("MMSHIM_IOC_PLACE"))?;
        }
        Ok(items.iter().map(|it| check(it.item.status).map(|()| it.item.pages)).collect())
    }

    fn attach(&self, target: &Target, head: Region) -> Result<Result<(), Refusal>> {
        let mut items = [item_at(head)];
        self.0.attach(target.pidfd(), &mut items).map_err(failure("MMSHIM_IOC_ATTACH"))?;
        Ok(check(items[0].status))
    }

    fn detach(&self, target: &Target, head: Region) -> Result<Result<(), Refusal>> {
        let mut items = [item_at(head)];
        self.0.detach(target.pidfd(), &mut items).map_err(failure("MMSHIM_IOC_DETACH"))?;
        Ok(check(items[0].status))
    }
}

impl Governing for Shim {
    fn govern(&self, target: &Target, governance: ThpOverride) -> Result<Option<u32>> {
        let fault = match governance.fault {
            None => 0,
            Some(FaultSize::Base) => abi::GOVERN_FAULT_BASE,
            Some(FaultSize::Huge) => abi::GOVERN_FAULT_HUGE,
            Some(FaultSize::Gigantic) => abi::GOVERN_FAULT_GIGANTIC,
        };
        let khugepaged = if governance.excludes_khugepaged { abi::GOVERN_NO_KHUGEPAGED } else { 0 };
        let pool = if governance.pools_tables { abi::GOVERN_POOL_TABLES } else { 0 };
        let (pidfd, flags) = (target.pidfd(), fault | khugepaged | pool);
        let granted = match governance.fault_limit {
            Some(limit) => self.0.govern_limited(pidfd, flags, limit).map(Some),
            None => self.0.govern(pidfd, flags).map(|()| None),
        };
        granted.map_err(failure("MMSHIM_IOC_GOVERN"))
    }
}
