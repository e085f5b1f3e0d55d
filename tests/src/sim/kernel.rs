//! Answers requests from a model of each region, at about the real kernel's cost in time.

use std::collections::BTreeMap;
use std::time::Duration;

use hugepaged_policy::Time;
use hugepaged_types::{
    Access, ActionResult, Bytes, Failure, FrameReply, FrameRequest, Measurement, PAGES_PER_REGION,
    PartialPages, Placement, ProcessId, PromotionRequest, Refusal, Region, Reply, Request, Share,
    WalkUnit, ZeroCount,
};

use super::memory::Memory;
use super::process::SimProcess;
use super::region::SimRegion;
use super::replicas::SimHypervisor;

pub(super) const CALL_COST: Duration = Duration::from_micros(100);
const READ_COST: Duration = Duration::from_nanos(1500);
const CLEAR_COST: Duration = Duration::from_micros(120);
const PROMOTE_COST: Duration = Duration::from_micros(1500);
const PREFAULT_COST: Duration = Duration::from_micros(300);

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
    /// With page_idle, only a window shows accessed bits.
    pub scans_read_bits: bool,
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
            scans_read_bits: true,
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
                let mut scan = process.scan(*from, *limit, now);
                if !self.scans_read_bits {
                    scan.regions.iter_mut().for_each(|sample| sample.access = Access::NotRead);
                }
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
                let is_resting = (now.0.as_secs_f64() * 2.0).fract() >= process.duty;
                let probe = |&region| {
                    let model = process.regions[index(region)];
                    let model = if is_resting { model.at_rate(0.0) } else { model };
                    model.probe(*window, &mut self.random)
                };
                let measurement = match self.pmu {
                    Some(unit) => process.count(unit),
                    None if process.is_unprobeable => Measurement::Probed(Vec::new()),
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
            | Locate { .. }
            | Move(_)
    )
}
