//! Hands each request to the feature that carries it out.

use std::path::Path;

use hugepaged_mmshim::abi;
use hugepaged_types::{
    Census, FrameReply, FrameRequest, Gigabyte, Options, Reply, Request, WalkUnit,
};

use crate::access::sampler::Detail;
use crate::access::scanner::Scanner;
use crate::host::{self, Topology};
use crate::numa::{cache_latency, migrate, page_tables, replicas, table_pool};
use crate::overhead::accessed_bits;
use crate::overhead::pmu::Pmu;
use crate::physical::{census, locate, moves, placement, reserve};
use crate::probe::{Capability, Mechanisms, Probes};
use crate::process::footprint::FootprintReader;
use crate::thp::actions::Thp;
use crate::thp::{overrides, partially_mapped};
use crate::virt::{ept, free_pages, vcpus};
use crate::{Cancel, Context, Result, Shim, Target};

pub struct Backend {
    capabilities: Vec<Capability>,
    topology: Topology,
    scanner: Scanner,
    thp: Thp,
    pmu: Option<Pmu>,
    shim: Shim,
    // The shim's optional features. Each handle is absent unless the device has that capability.
    overrides: Shim,
    reserve: Shim,
    moves: Shim,
    page_tables: Shim,
    table_pool: Shim,
    replicas: Shim,
    ept: Shim,
    free_pages: Shim,
}

impl Backend {
    /// Tries each mechanism on our own memory.
    pub fn probe(options: &Options) -> Result<Self> {
        let mut probes = Probes::default();
        let Mechanisms { shim, sampler, thp } = probes.mechanisms(options.sampler)?;
        let pmu = probes.pmu(&options.counters);
        let topology = Topology::read(Path::new("/"));
        let footprints = FootprintReader::new(topology.clone(), !shim.is_present());
        Ok(Self {
            capabilities: probes.0,
            topology,
            scanner: Scanner { sampler, footprints },
            thp,
            pmu,
            overrides: shim.with(abi::CAP_GOVERN),
            reserve: shim.with(abi::CAP_RESERVE),
            moves: shim.with(abi::CAP_MOVE),
            page_tables: shim.with(abi::CAP_TABLES),
            table_pool: shim.with(abi::CAP_TABLE_POOL),
            replicas: shim.with(abi::CAP_REPLICATE),
            ept: shim.with(abi::CAP_GUESTS),
            free_pages: shim.with(abi::CAP_SCRUB),
            shim,
        })
    }

    pub fn name(&self) -> &'static str {
        if self.shim.is_present() { "shim" } else { "stock" }
    }

    pub fn capabilities(&self) -> &[Capability] {
        &self.capabilities
    }

    pub fn sampler(&self) -> &'static str {
        self.scanner.sampler.name()
    }

    /// Whether clearing accessed bits makes pages look unused to reclaim.
    pub fn clearing_deactivates(&self) -> bool {
        self.scanner.sampler.clearing_deactivates()
    }

    /// What the PMU counts of page walks, if there is a PMU.
    pub fn walk_unit(&self) -> Option<WalkUnit> {
        self.pmu.as_ref().map(Pmu::unit)
    }

    pub fn can_promote(&self) -> bool {
        self.thp.mechanism.is_some()
    }

    /// Whether splitting a huge page frees its zero-filled base pages.
    pub fn splitting_frees(&self) -> bool {
        self.thp.splitting_frees
    }

    pub fn can_override_thp(&self) -> bool {
        self.overrides.is_present()
    }

    pub fn can_reserve(&self) -> bool {
        self.reserve.is_present()
    }

    pub fn has_gigantic_pages(&self) -> bool {
        self.reserve.with(abi::CAP_GIGANTIC).is_present()
    }

    pub fn can_move(&self) -> bool {
        self.moves.is_present()
    }

    pub fn has_several_nodes(&self) -> bool {
        self.topology.has_several_nodes()
    }

    pub fn can_migrate_tables(&self) -> bool {
        self.page_tables.is_present()
    }

    pub fn can_pool_tables(&self) -> bool {
        self.table_pool.is_present()
    }

    pub fn can_replicate(&self) -> bool {
        self.replicas.is_present()
    }

    /// Whether second-level page tables can be placed, and blocks traded.
    pub fn has_guest_calls(&self) -> bool {
        self.ept.is_present()
    }

    pub fn can_zero_free_pages(&self) -> bool {
        self.free_pages.is_present()
    }

    /// What each physical gigabyte holds. Blocks while the kernel examines every frame.
    pub fn gigabytes(&self) -> Result<Vec<Gigabyte>> {
        census::gigabytes(&self.shim)
    }

    /// Carries out a request on a process. Blocks for as long as the kernel does.
    pub fn execute(&self, target: &Target, request: &Request, cancel: &Cancel) -> Reply {
        target.process.begin_request();
        let reply = self.dispatch(target, request, cancel);
        // If the process has gone, whatever was read by PID may be another process's.
        target.process.ensure_alive().and(reply).unwrap_or_else(|error| Reply::Failed(error.into()))
    }

    /// Carries out a host-wide request. Blocks for as long as the kernel does.
    pub fn execute_on_frames(&self, request: &FrameRequest) -> FrameReply {
        self.dispatch_on_frames(request).unwrap_or_else(|error| FrameReply::Failed(error.into()))
    }

    fn dispatch(&self, target: &Target, request: &Request, cancel: &Cancel) -> Result<Reply> {
        let Target { process, counters, node_deficits } = target;
        let Self { scanner, topology, thp, .. } = self;
        let cx = &Context { process, scanner, topology, cancel };
        Ok(match request {
            Request::Scan { from, limit } => Reply::Scanned(scanner.scan(process, *from, *limit)?),
            Request::ClearAccessed(regions) | Request::ClearAccessedNoSplit(regions) => {
                let no_split = matches!(request, Request::ClearAccessedNoSplit(_));
                Reply::Cleared(scanner.clear_accessed(process, regions, no_split, cancel)?)
            }
            Request::ReadAccessed(regions) => {
                Reply::Read(scanner.read(process, regions, Detail::Access)?)
            }
            Request::MeasureOverhead { regions, window, no_split } => Reply::Measured(
                match self.pmu.as_ref().and_then(|pmu| pmu.measure(process, counters)) {
                    Some(counted) => counted,
                    None => accessed_bits::measure(cx, regions, *window, *no_split)?,
                },
            ),
            Request::StopCounting => {
                counters.close();
                Reply::CountingStopped
            }
            Request::Promote(requests) => {
                Reply::Promoted(thp.promote(cx, node_deficits, requests)?)
            }
            Request::Demote(regions) => Reply::Demoted(thp.demote(cx, regions)?),
            Request::CountZeroes(regions) | Request::CountAllZeroes(regions) => {
                let is_exact = matches!(request, Request::CountAllZeroes(_));
                Reply::Zeroes(thp.count_zeroes(cx, regions, is_exact)?)
            }
            Request::FindPartial(regions) => {
                Reply::Partial(partially_mapped::find(process, regions)?)
            }
            Request::SplitPartial(regions) => {
                Reply::PartialSplit(partially_mapped::split(cx, regions)?)
            }
            Request::OverrideThp(settings) => {
                let granted = overrides::apply(&self.overrides, process, *settings)?;
                granted.map_or(Reply::ThpOverridden, Reply::FaultsGranted)
            }
            Request::Place(placements) => {
                Reply::Placed(placement::place(cx, &self.reserve, placements)?)
            }
            Request::Trade(placements) => {
                Reply::Placed(placement::trade(cx, &self.reserve, placements)?)
            }
            Request::Attach(head) => {
                Reply::Attached(placement::set_gigantic(cx, &self.reserve, *head, true)?)
            }
            Request::Detach(head) => {
                Reply::Detached(placement::set_gigantic(cx, &self.reserve, *head, false)?)
            }
            Request::Locate { from, limit } => {
                Reply::Located(locate::locate(cx, &self.moves, *from, *limit)?)
            }
            Request::Move(request) => Reply::Moved(moves::move_pages(cx, &self.moves, request)?),
            Request::MigrateToNode(regions) => {
                Reply::MigratedToNode(migrate::to_node(cx, regions)?)
            }
            Request::CountTables(from) => {
                Reply::Tables(page_tables::count(cx, &self.page_tables, *from)?)
            }
            Request::MigrateTables(moves) | Request::PoolTables(moves) => {
                let to_pool = matches!(request, Request::PoolTables(_));
                Reply::TablesMoved(page_tables::migrate(cx, &self.page_tables, moves, to_pool)?)
            }
            Request::Replicate(request) => {
                Reply::Replicas(replicas::execute(cx, &self.replicas, request)?)
            }
            Request::Guest(request) => Reply::Guest(ept::execute(cx, &self.ept, *request)?),
            Request::LocateVcpus => Reply::Vcpus(vcpus::locate(process, topology)),
        })
    }

    fn dispatch_on_frames(&self, request: &FrameRequest) -> Result<FrameReply> {
        let root = Path::new("/");
        Ok(match *request {
            FrameRequest::Count => FrameReply::Counted(Census {
                gigabytes: census::gigabytes(&self.shim)?,
                zones: host::read_node_ranges(root)?,
            }),
            FrameRequest::Evacuate(ref step) => {
                FrameReply::Evacuated(reserve::evacuate(&self.reserve, step)?)
            }
            FrameRequest::Zero { gigabyte, blocks } => {
                FrameReply::Reserved(reserve::zero(&self.reserve, gigabyte, blocks)?)
            }
            FrameRequest::Release(gigabyte) => {
                FrameReply::Reserved(reserve::release(&self.reserve, gigabyte)?)
            }
            FrameRequest::ReserveBlocks { node, blocks, zero } => {
                FrameReply::Reserved(reserve::resize(&self.reserve, node, blocks, zero)?)
            }
            FrameRequest::PoolTables(size) => {
                FrameReply::TablePool(table_pool::resize_and_list(&self.table_pool, size)?)
            }
            FrameRequest::PoolGroups(ref resize) => {
                let blocks = replicas::resize_and_list_pool(&self.replicas, resize.as_ref())?;
                FrameReply::GroupPool(blocks)
            }
            FrameRequest::ZeroFreePages { from, blocks } => {
                FrameReply::FreePagesZeroed(free_pages::zero(&self.free_pages, from, blocks)?)
            }
            FrameRequest::ListCpus => FrameReply::Cpus(host::online_cpus(root)?),
            FrameRequest::TimeTransfers(ref pairs) => {
                FrameReply::Transfers(cache_latency::time_transfers(pairs))
            }
        })
    }
}
