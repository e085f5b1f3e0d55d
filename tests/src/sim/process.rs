//! The model of one process, and what requests do to its regions.

use hugepaged_policy::Time;
use hugepaged_types::{
    Access, ActionResult, Block, Bytes, Destination, FaultSize, Footprint, GrowthSample,
    GuestCensus, Measurement, Node, NodeSet, ObjectKind, PAGES_PER_REGION, Placement,
    PromotionRequest, REGIONS_PER_GIGABYTE, Refusal, Region, RegionSample, ScanResult, Share, Span,
    ThpOverride, VcpuNodes, WalkUnit,
};

use super::kernel::{CALL_COST, index};
use super::memory::Memory;
use super::region::SimRegion;
use super::replicas::Replication;

const GIGABYTE: usize = REGIONS_PER_GIGABYTE as usize;

/// Its regions start at address zero.
pub struct SimProcess {
    pub(super) regions: Vec<SimRegion>,
    pub(super) resident_pages: u64,
    pub in_cgroup: bool,
    pub object: Option<ObjectKind>,
    /// Its scans take an hour.
    pub hangs: bool,
    /// It runs for this share of each half second, as far as probes and its CPU time show.
    pub duty: f64,
    /// No probe can clear its pages, as they are mapped several times.
    pub is_unprobeable: bool,
    pub thp_disabled: bool,
    pub real_time: bool,
    pub governance: ThpOverride,
    pub faults_granted: u32,
    pub running_on: NodeSet,
    /// Of the one table above those of its regions.
    pub upper_table_node: Node,
    /// It runs a virtual machine, whose RAM is all its regions.
    pub guest: Option<GuestCensus>,
    pub credit: Bytes,
    pub vcpu_nodes: VcpuNodes,
    pub replication: Replication,
}

impl SimProcess {
    pub fn new(regions: Vec<SimRegion>, in_cgroup: bool) -> Self {
        let resident_pages = regions.iter().map(|region| u64::from(region.resident)).sum();
        Self {
            regions,
            resident_pages,
            in_cgroup,
            object: None,
            hangs: false,
            duty: 1.0,
            is_unprobeable: false,
            thp_disabled: false,
            real_time: false,
            governance: ThpOverride::default(),
            faults_granted: 0,
            running_on: NodeSet::from_iter([Node(0)]),
            upper_table_node: Node(0),
            guest: None,
            credit: Bytes::ZERO,
            vcpu_nodes: VcpuNodes::new(),
            replication: Replication::default(),
        }
    }

    pub fn regions(&self) -> &[SimRegion] {
        &self.regions
    }

    pub fn resident(&self) -> Bytes {
        Bytes::pages(self.resident_pages)
    }

    /// Whether its next first touch gets a huge page.
    pub fn grant_fault(&mut self) -> bool {
        let ThpOverride { fault, fault_limit, .. } = self.governance;
        let is_granted = matches!(fault, Some(FaultSize::Huge | FaultSize::Gigantic))
            && fault_limit.is_none_or(|limit| self.faults_granted < limit);
        self.faults_granted += u32::from(is_granted && fault_limit.is_some());
        is_granted
    }

    pub(super) fn change(&mut self, index: usize, now: Time, change: impl FnOnce(&mut SimRegion)) {
        let region = &mut self.regions[index];
        (region.touched, region.since) = (region.touched(now), now);
        self.resident_pages -= u64::from(region.resident);
        change(region);
        self.resident_pages += u64::from(region.resident);
        if region.gigantic && (region.shared || !region.huge) {
            self.gigabyte(index).iter_mut().for_each(|region| region.gigantic = false);
        }
    }

    pub(super) fn gigabyte(&mut self, index: usize) -> &mut [SimRegion] {
        &mut self.regions[index / GIGABYTE * GIGABYTE..][..GIGABYTE]
    }

    pub(super) fn set_leaf(&mut self, head: Region, gigantic: bool) -> ActionResult {
        let regions = self.gigabyte(index(head));
        let first = regions[0].block.filter(|block| block.0.is_multiple_of(512));
        let blocks = (0..).map(|index| first.map(|first| Block(first.0 + index)));
        let outcome = if regions.iter().any(|region| !region.huge) {
            Err(Refusal::NotHuge)
        } else if first.is_none() || regions.iter().zip(blocks).any(|(r, block)| r.block != block) {
            Err(Refusal::Scattered)
        } else {
            regions.iter_mut().for_each(|region| region.gigantic = gigantic);
            Ok(0)
        };
        ActionResult { region: head, outcome, took: CALL_COST }
    }

    pub(super) fn place(
        &mut self,
        placement: Placement,
        memory: &mut Memory,
    ) -> Result<u16, Refusal> {
        let region = &mut self.regions[index(placement.region)];
        if region.pinned {
            return Err(Refusal::Pinned);
        }
        memory.hand_out(placement.block)?;
        if let Some(old) = region.block.replace(placement.block) {
            memory.blocks[super::memory::block_at(old)].movable = 0;
        }
        Ok(0)
    }

    pub(super) fn sample(&self, region: Region, now: Time) -> Option<RegionSample> {
        let model = self.regions.get(index(region)).filter(|model| model.resident > 0)?;
        Some(
            RegionSample {
                huge: model.huge,
                shared: if model.shared { model.resident } else { 0 },
                node: Some(model.node),
                heads_gigabyte: self.object.is_none()
                    && index(region).is_multiple_of(GIGABYTE)
                    && index(region) + GIGABYTE <= self.regions.len(),
                gigantic: model.gigantic,
                is_pte_mapped: model.is_pte_mapped,
                locked: model.locked,
                ..RegionSample::private(region, model.resident, Access::Touched(model.touched(now)))
            }
            .with_lazy_free(model.lazy_free),
        )
    }

    pub(super) fn watch(&self, region: Region, now: Time) -> Option<GrowthSample> {
        let model @ SimRegion { huge, resident, data, .. } = *self.regions.get(index(region))?;
        let is_touched = model.touched(now) > 0;
        let zeroes = (is_touched && resident == PAGES_PER_REGION).then(|| resident - data);
        Some(GrowthSample { region, huge, resident, is_touched, zeroes })
    }

    pub(super) fn prefault(
        &mut self,
        region: Region,
        is_fragmented: bool,
        now: Time,
    ) -> Result<u16, Refusal> {
        match self.regions.get(index(region)) {
            None => Err(Refusal::Unmapped),
            Some(SimRegion { resident: 1.., .. }) => Err(Refusal::Occupied),
            Some(_) if is_fragmented => Err(Refusal::NoHugePageFree),
            Some(_) => {
                let zeroed = SimRegion { touched: 0, since: now, ..SimRegion::bloated(0) };
                self.change(index(region), now, |region| *region = zeroed);
                Ok(0)
            }
        }
    }

    pub(super) fn scan(&self, from: Region, limit: usize, now: Time) -> ScanResult {
        let all = Span { start: from, end: Region(self.regions.len() as u64) };
        let regions: Vec<_> =
            all.regions().filter_map(|region| self.sample(region, now)).take(limit).collect();
        let end = regions
            .last()
            .filter(|_| regions.len() == limit)
            .map_or(Region::END, |last| last.region.next());
        ScanResult {
            span: Span { start: from, end },
            regions,
            footprint: Footprint {
                anonymous: if self.object.is_some() { Bytes::ZERO } else { self.resident() },
                object: self.object,
                cpu_time: now.0.mul_f64(self.duty),
                thp_disabled: self.thp_disabled,
                real_time: self.real_time,
                running_on: self.running_on,
                memory_allowed: (0..4).map(Node).collect(),
                vcpus: self.guest.iter().flat_map(|guest| &guest.shares).map(|it| it.vcpus).sum(),
                ..Footprint::default()
            },
            guest_ram: self.guest.iter().map(|_| Span { start: Region::FIRST, ..all }).collect(),
        }
    }

    /// A second's worth, at 3 GHz and 30 cycles a walk.
    pub(super) fn count(&self, unit: WalkUnit) -> Measurement {
        let on_base = self.regions.iter().filter(|region| !region.huge && !region.is_swept);
        let walks = on_base
            .map(|region| f64::from(region.touch_rate) * f64::from(region.hot_pages))
            .sum::<f64>();
        let walks = Share::from_fraction(walks / 1e8).of(Bytes(100_000_000)).0;
        Measurement::Counted {
            unit,
            walks: if unit == WalkUnit::Cycles { walks * 30 } else { walks },
            cycles: 3_000_000_000,
        }
    }

    pub(super) fn demote(
        &mut self,
        region: Region,
        is_partial: bool,
        frees: bool,
        now: Time,
    ) -> Result<u16, Refusal> {
        match self.regions[index(region)] {
            SimRegion { huge: false, .. } if !is_partial => Err(Refusal::NotHuge),
            SimRegion { remnant: false, .. } if is_partial => Err(Refusal::NotHuge),
            SimRegion { shared: true, .. } => Err(Refusal::Shared),
            SimRegion { pinned: true, .. } => Err(Refusal::Pinned),
            SimRegion { loses_split_race: true, .. } => {
                self.change(index(region), now, |region| {
                    (region.huge, region.remnant, region.loses_split_race) = (false, true, false)
                });
                Ok(0)
            }
            SimRegion { data, resident, .. } => {
                let kept = if frees { data } else { resident };
                self.change(index(region), now, |region| {
                    (region.huge, region.remnant, region.resident) = (false, false, kept)
                });
                Ok(resident - kept)
            }
        }
    }

    pub(super) fn promote(
        &mut self,
        order: PromotionRequest,
        is_fragmented: bool,
        memory: &mut Memory,
        now: Time,
    ) -> Result<u16, Refusal> {
        let region = self.regions[index(order.region)];
        let holes = PAGES_PER_REGION - region.resident;
        match region {
            SimRegion { resident: 0, .. } => Err(Refusal::Unmapped),
            SimRegion { huge: true, .. } => Err(Refusal::AlreadyHuge),
            SimRegion { shared: true, .. } => Err(Refusal::Shared),
            _ if holes > order.max_holes => Err(Refusal::TooSparse),
            SimRegion { pinned: true, .. } => Err(Refusal::Pinned),
            _ if is_fragmented && order.site == Destination::Anywhere => {
                Err(Refusal::NoHugePageFree)
            }
            _ => {
                match order.site {
                    Destination::Held(block) => {
                        _ = self.place(Placement { region: order.region, block }, memory)?
                    }
                    Destination::Preferred(block) if region.block == Some(block) => {}
                    Destination::Preferred(block) => {
                        _ = self.move_to(order.region, block, false, memory)
                    }
                    Destination::Anywhere => {
                        self.regions[index(order.region)].block = None;
                        memory.copied += Bytes::REGION;
                    }
                }
                self.change(index(order.region), now, |region| {
                    (region.huge, region.remnant, region.resident) = (true, false, PAGES_PER_REGION)
                });
                Ok(holes)
            }
        }
    }
}
