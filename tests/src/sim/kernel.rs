//! Answers requests from a model of each region, at about the real kernel's cost in time.

use std::collections::BTreeMap;
use std::time::Duration;

use hugepaged_policy::Time;
use hugepaged_types::{
    Access, ActionResult, Block, Bytes, Destination, Failure, FaultSize, Footprint, FrameReply,
    FrameRequest, GrowthSample, GuestCensus, Measurement, Node, NodeSet, ObjectKind,
    PAGES_PER_REGION, PartialPages, Placement, ProbeSample, ProcessId, PromotionRequest,
    REGIONS_PER_GIGABYTE, Refusal, Region, RegionSample, Reply, Request, ScanResult, Share, Span,
    ThpOverride, VcpuNodes, WalkUnit, ZeroCount,
};

use super::memory::Memory;
use super::replicas::{Replication, SimHypervisor};

const GIGABYTE: usize = REGIONS_PER_GIGABYTE as usize;
const CALL_COST: Duration = Duration::from_micros(100);
const READ_COST: Duration = Duration::from_nanos(1500);
const CLEAR_COST: Duration = Duration::from_micros(120);
const PROMOTE_COST: Duration = Duration::from_micros(1500);
const PREFAULT_COST: Duration = Duration::from_micros(300);

#[derive(Clone, Copy, Debug)]
pub struct SimRegion {
    pub resident: u16,
    /// Its pages that are not zero.
    pub data: u16,
    /// How many of its pages are in use, and how often a second each of those is touched.
    pub hot_pages: u16,
    pub touch_rate: f32,
    /// They are touched in address order, not at random.
    pub is_swept: bool,
    pub huge: bool,
    /// What is left of a huge page after a part was released. It keeps its zeroes until it is split.
    pub remnant: bool,
    /// Of the resident.
    pub lazy_free: u16,
    pub shared: bool,
    pub pinned: bool,
    /// Some mapper of an object maps its huge page by PTEs.
    pub is_pte_mapped: bool,
    /// Where it has been placed, if anywhere.
    pub block: Option<Block>,
    pub gigantic: bool,
    pub node: Node,
    /// How many of its pages lie on the next node instead.
    pub strays: u16,
    pub table_node: Node,
    /// Bits that were set by then, by filling or by an earlier phase.
    touched: u16,
    since: Time,
}

impl SimRegion {
    pub const HOT: Self = Self::new(PAGES_PER_REGION, PAGES_PER_REGION);
    pub const COLD: Self = Self::new(PAGES_PER_REGION, 0);
    pub const EMPTY: Self = Self::new(0, 0);

    pub const fn new(resident: u16, hot_pages: u16) -> Self {
        Self {
            resident,
            data: resident,
            is_swept: false,
            hot_pages,
            touch_rate: 60.0,
            huge: false,
            remnant: false,
            lazy_free: 0,
            shared: false,
            pinned: false,
            is_pte_mapped: false,
            block: None,
            gigantic: false,
            node: Node(0),
            strays: 0,
            table_node: Node(0),
            touched: resident,
            since: Time(Duration::ZERO),
        }
    }

    /// A huge page with so many pages of data.
    pub const fn bloated(data: u16) -> Self {
        Self { huge: true, data, ..Self::new(PAGES_PER_REGION, 0) }
    }

    pub const fn at_rate(self, touch_rate: f32) -> Self {
        Self { touch_rate, ..self }
    }

    pub const fn swept(self) -> Self {
        Self { is_swept: true, ..self }
    }

    /// The process touches so many pages for the first time, and leaves `data` of them not zero.
    /// Returns its faults.
    pub fn fill(&mut self, pages: u16, data: u16) -> u16 {
        (self.touched, self.data) = (pages, data);
        if self.huge {
            return 0;
        }
        self.resident = pages;
        pages
    }

    fn probe(&self, window: Duration, random: &mut fastrand::Rng) -> ProbeSample {
        let touches = f64::from(self.touch_rate) * window.as_secs_f64();
        let mut touched: Vec<bool> = if self.is_swept {
            vec![random.f64() < touches; self.hot_pages.into()]
        } else {
            (0..self.hot_pages).map(|_| random.f64() > (-touches).exp()).collect()
        };
        touched.resize(PAGES_PER_REGION.into(), false);
        ProbeSample {
            window,
            resident: self.resident,
            touched: touched.iter().map(|&page| u16::from(page)).sum(),
            edges: touched.windows(2).map(|pair| u16::from(pair[0] != pair[1])).sum(),
        }
    }

    fn touched(&self, now: Time) -> u16 {
        let share = 1.0 - (-f64::from(self.touch_rate) * now.since(self.since).as_secs_f64()).exp();
        let lately =
            (u32::from(Share::from_fraction(share).of_region()) * u32::from(self.hot_pages) / 512)
                .try_into()
                .unwrap();
        match self.touched.max(lately).min(self.resident) {
            1.. if self.huge => PAGES_PER_REGION,
            pages => pages,
        }
    }
}

/// Its regions start at address zero.
pub struct SimProcess {
    pub(super) regions: Vec<SimRegion>,
    resident_pages: u64,
    pub in_cgroup: bool,
    pub object: Option<ObjectKind>,
    /// Its scans take an hour.
    pub hangs: bool,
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

    fn gigabyte(&mut self, index: usize) -> &mut [SimRegion] {
        &mut self.regions[index / GIGABYTE * GIGABYTE..][..GIGABYTE]
    }

    fn set_leaf(&mut self, head: Region, gigantic: bool) -> ActionResult {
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

    fn place(&mut self, placement: Placement, memory: &mut Memory) -> Result<u16, Refusal> {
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

    fn sample(&self, region: Region, now: Time) -> Option<RegionSample> {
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
                ..RegionSample::private(region, model.resident, Access::Touched(model.touched(now)))
            }
            .with_lazy_free(model.lazy_free),
        )
    }

    fn watch(&self, region: Region, now: Time) -> Option<GrowthSample> {
        let model @ SimRegion { huge, resident, data, .. } = *self.regions.get(index(region))?;
        let is_touched = model.touched(now) > 0;
        let zeroes = (is_touched && resident == PAGES_PER_REGION).then(|| resident - data);
        Some(GrowthSample { region, huge, resident, is_touched, zeroes })
    }

    fn prefault(&mut self, region: Region, is_fragmented: bool, now: Time) -> Result<u16, Refusal> {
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

    fn scan(&self, from: Region, limit: usize, now: Time) -> ScanResult {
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
                cpu_time: now.0,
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
    fn count(&self, unit: WalkUnit) -> Measurement {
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

    fn demote(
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
            SimRegion { data, resident, .. } => {
                let kept = if frees { data } else { resident };
                self.change(index(region), now, |region| {
                    (region.huge, region.remnant, region.resident) = (false, false, kept)
                });
                Ok(resident - kept)
            }
        }
    }

    fn promote(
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

pub(super) fn index(region: Region) -> usize {
    region.0.try_into().unwrap()
}

pub struct Kernel {
    pub processes: BTreeMap<ProcessId, SimProcess>,
    pub memory: Memory,
    pub hypervisor: SimHypervisor,
    pub host_memory: Bytes,
    pub cgroup_limit: Bytes,
    pub is_fragmented: bool,
    pub splitting_frees: bool,
    pub pmu: Option<WalkUnit>,
    pub host_stall: Share,
    pub cgroup_swaps: bool,
    pub is_reclaiming: bool,
    random: fastrand::Rng,
    pub pages_searched: usize,
    pub pages_audited: usize,
    pub scans: usize,
    pub looks: usize,
    pub remaps: usize,
    pub censuses: usize,
    pub regions_cleared: usize,
}

impl Default for Kernel {
    fn default() -> Self {
        Self {
            processes: BTreeMap::new(),
            memory: Memory::default(),
            hypervisor: SimHypervisor::default(),
            host_memory: Bytes::gib(1 << 16),
            cgroup_limit: Bytes::gib(1 << 16),
            is_fragmented: false,
            splitting_frees: true,
            pmu: None,
            host_stall: Share::NONE,
            cgroup_swaps: false,
            is_reclaiming: false,
            random: fastrand::Rng::with_seed(1),
            pages_searched: 0,
            pages_audited: 0,
            scans: 0,
            looks: 0,
            remaps: 0,
            censuses: 0,
            regions_cleared: 0,
        }
    }
}

impl Kernel {
    pub(super) fn execute_on_frames(&mut self, request: &FrameRequest) -> (FrameReply, Duration) {
        match request {
            FrameRequest::PoolGroups(resize) => (self.pool_groups(resize.as_ref()), CALL_COST),
            FrameRequest::ListCpus => (FrameReply::Cpus(self.hypervisor.cpus()), CALL_COST),
            FrameRequest::TimeTransfers(pairs) => self.hypervisor.time(pairs),
            _ => self.memory.execute(request),
        }
    }

    /// The reply, and how long it takes to come.
    pub(super) fn execute(
        &mut self,
        id: ProcessId,
        request: &Request,
        now: Time,
    ) -> (Reply, Duration) {
        let pool_room = self.pool_room();
        let Some(process) = self.processes.get_mut(&id) else {
            return (Reply::Failed(Failure::Gone), CALL_COST);
        };
        assert!(!id.is_object() || is_for_objects(request), "an object is asked to {request:?}");
        let (items, cost, reply) = match request {
            Request::Remap(regions) => {
                let remap = |&region| {
                    let model = &mut process.regions[index(region)];
                    u32::from(!model.pinned && std::mem::take(&mut model.is_pte_mapped))
                };
                self.remaps += 1;
                (regions.len(), CLEAR_COST, Reply::Remapped(regions.iter().map(remap).sum()))
            }
            Request::Scan { from, limit } => {
                self.scans += 1;
                let scan = process.scan(*from, *limit, now);
                (scan.regions.len(), READ_COST, Reply::Scanned(scan))
            }
            Request::ClearAccessed(regions) | Request::ClearAccessedNoSplit(regions) => {
                self.regions_cleared += regions.len();
                regions.iter().for_each(|&region| {
                    process.change(index(region), now, |region| region.touched = 0)
                });
                (regions.len(), CLEAR_COST, Reply::Cleared(regions.clone()))
            }
            Request::ReadAccessed(regions) => (
                regions.len(),
                READ_COST,
                Reply::Read(
                    regions.iter().filter_map(|&region| process.sample(region, now)).collect(),
                ),
            ),
            Request::MeasureOverhead { regions, window, .. } => {
                let probe =
                    |&region| process.regions[index(region)].probe(*window, &mut self.random);
                let measurement = match self.pmu {
                    Some(unit) => process.count(unit),
                    None => Measurement::Probed(regions.iter().map(probe).collect()),
                };
                (regions.len(), *window / 8, Reply::Measured(measurement))
            }
            Request::WatchGrowth(regions) => {
                self.looks += 1;
                let samples = regions.iter().filter_map(|&region| process.watch(region, now));
                (regions.len(), READ_COST, Reply::Growth(samples.collect()))
            }
            Request::Prefault(regions) => {
                let prefault = |&region| ActionResult {
                    region,
                    outcome: process.prefault(region, self.is_fragmented, now),
                    took: PREFAULT_COST,
                };
                let results = regions.iter().map(prefault).collect();
                (regions.len(), PREFAULT_COST, Reply::Promoted(results))
            }
            Request::StopCounting => (0, CALL_COST, Reply::CountingStopped),
            Request::FindPartial(regions) => {
                let found = regions.iter().filter_map(|&region| {
                    let SimRegion { remnant, resident, shared, .. } =
                        process.regions[index(region)];
                    remnant.then_some(PartialPages {
                        region,
                        stranded: PAGES_PER_REGION - resident,
                        shared,
                    })
                });
                (regions.len(), READ_COST * 20, Reply::Partial(found.collect()))
            }
            Request::CountZeroes(regions) | Request::CountAllZeroes(regions) => {
                match request {
                    Request::CountZeroes(_) => self.pages_searched += regions.len(),
                    _ => self.pages_audited += regions.len(),
                }
                let count = |&region| ZeroCount {
                    region,
                    pages: match process.regions[index(region)] {
                        SimRegion { huge: false, .. } => Err(Refusal::NotHuge),
                        SimRegion { data, .. } => Ok(PAGES_PER_REGION - data),
                    },
                };
                (regions.len(), CLEAR_COST, Reply::Zeroes(regions.iter().map(count).collect()))
            }
            Request::Demote(regions) | Request::SplitPartial(regions) => {
                let is_partial = matches!(request, Request::SplitPartial(_));
                let demote = |&region| ActionResult {
                    region,
                    outcome: process.demote(region, is_partial, self.splitting_frees, now),
                    took: PROMOTE_COST,
                };
                let reply = if is_partial { Reply::PartialSplit } else { Reply::Demoted };
                (regions.len(), PROMOTE_COST, reply(regions.iter().map(demote).collect()))
            }
            Request::OverrideThp(governance) => {
                process.governance = *governance;
                if governance.fault_limit.is_none() {
                    process.faults_granted = 0;
                }
                let granted = governance.fault_limit.map(|_| process.faults_granted);
                (0, CALL_COST, granted.map_or(Reply::ThpOverridden, Reply::FaultsGranted))
            }
            Request::Guest(order) => (0, CALL_COST, Reply::Guest(process.visit_guest(*order))),
            Request::Replicate(order) => {
                (1, CALL_COST, Reply::Replicas(process.replicate(order, pool_room, now)))
            }
            Request::LocateVcpus => (1, CALL_COST, Reply::Vcpus(process.vcpu_nodes.clone())),
            Request::MigrateToNode(homes) => {
                (homes.len(), PROMOTE_COST, Reply::MigratedToNode(process.rehome(homes)))
            }
            Request::Place(placements) | Request::Trade(placements) => {
                let place = |&placement: &Placement| ActionResult {
                    region: placement.region,
                    outcome: process.place(placement, &mut self.memory),
                    took: PROMOTE_COST,
                };
                (
                    placements.len(),
                    PROMOTE_COST,
                    Reply::Placed(placements.iter().map(place).collect()),
                )
            }
            Request::Locate { from, limit } => {
                let slice = process.locate(*from, *limit);
                (slice.regions.len(), READ_COST * 10, Reply::Located(Some(slice)))
            }
            Request::Move(order) => {
                let regions = order.regions.iter();
                let moved = regions.map(|&(region, block)| {
                    process.move_to(region, block, order.displaces_own, &mut self.memory)
                });
                (order.regions.len(), PROMOTE_COST, Reply::Moved(moved.collect()))
            }
            Request::CountTables(_) => {
                self.censuses += 1;
                (process.regions.len(), READ_COST, Reply::Tables(process.count_tables()))
            }
            Request::MigrateTables(moves) | Request::PoolTables(moves) => {
                (moves.len(), CLEAR_COST, Reply::TablesMoved(process.migrate_tables(moves)))
            }
            Request::Attach(head) => (1, CALL_COST, Reply::Attached(process.set_leaf(*head, true))),
            Request::Detach(head) => {
                (1, CALL_COST, Reply::Detached(process.set_leaf(*head, false)))
            }
            Request::Promote(orders) => {
                let promote = |&order: &PromotionRequest| ActionResult {
                    region: order.region,
                    outcome: process.promote(order, self.is_fragmented, &mut self.memory, now),
                    took: PROMOTE_COST,
                };
                (orders.len(), PROMOTE_COST, Reply::Promoted(orders.iter().map(promote).collect()))
            }
        };
        let took = if process.hangs && matches!(request, Request::Scan { .. }) {
            Duration::from_secs(3600)
        } else {
            CALL_COST + cost * u32::try_from(items).unwrap()
        };
        (reply, took)
    }
}

fn is_for_objects(request: &Request) -> bool {
    use Request::*;
    matches!(
        request,
        Scan { .. }
            | ClearAccessed(_)
            | ClearAccessedNoSplit(_)
            | ReadAccessed(_)
            | MeasureOverhead { .. }
            | Promote(_)
            | Remap(_)
            | Demote(_)
    )
}
