//! Hands each request to the feature that carries it out.

use std::path::Path;
use std::sync::Arc;

use hugepaged_mmshim::abi;
use hugepaged_types::{
    Census, FrameReply, FrameRequest, Gigabyte, Options, Reply, Request, WalkUnit,
};

use crate::Result;
use crate::access::sampler::Detail;
use crate::access::scanner::Scanner;
use crate::batch::Cancel;
use crate::host::{self, Topology};
use crate::numa::page_tables::PageTables;
use crate::numa::replicas::Replicator;
use crate::numa::table_pool::TablePool;
use crate::numa::{cache_latency, migrate};
use crate::overhead::meter::OverheadMeter;
use crate::physical::census::FrameCensus;
use crate::physical::locate::Locator;
use crate::physical::moves::PageMover;
use crate::physical::placement::Placer;
use crate::physical::reserve::Reserve;
use crate::probe::{Capability, Mechanisms, Probes};
use crate::process::footprint::FootprintReader;
use crate::target::Target;
use crate::thp::actions::Thp;
use crate::thp::overrides::ThpOverrider;
use crate::thp::partially_mapped;
use crate::virt::ept::Ept;
use crate::virt::free_pages::FreePageZeroer;
use crate::virt::vcpus;

pub struct Backend {
    name: &'static str,
    capabilities: Vec<Capability>,
    splitting_frees: bool,
    has_gigantic_pages: bool,
    topology: Topology,
    scanner: Arc<Scanner>,
    overhead: OverheadMeter,
    thp: Thp,
    overrider: ThpOverrider,
    census: FrameCensus,
    reserve: Reserve,
    placer: Placer,
    locator: Locator,
    mover: PageMover,
    page_tables: PageTables,
    table_pool: TablePool,
    replicator: Replicator,
    ept: Ept,
    zeroer: FreePageZeroer,
}

impl Backend {
    /// Tries each mechanism on our own memory.
    pub fn probe(options: &Options) -> Result<Self> {
        let mut probes = Probes::default();
        let Mechanisms { shim, sampler, thp, splitting_frees } =
            probes.mechanisms(options.sampler)?;
        let pmu = probes.pmu(&options.counters);
        let topology = Topology::read(Path::new("/"));
        let footprints = FootprintReader::new(topology.clone(), !shim.is_present());
        let scanner = Arc::new(Scanner { sampler, footprints });
        let reserve = shim.with(abi::CAP_RESERVE);
        let moves = shim.with(abi::CAP_MOVE);
        Ok(Self {
            name: if shim.is_present() { "shim" } else { "stock" },
            capabilities: probes.0,
            splitting_frees,
            has_gigantic_pages: reserve.with(abi::CAP_GIGANTIC).is_present(),
            overhead: OverheadMeter { pmu, scanner: scanner.clone() },
            thp: Thp {
                mechanism: thp,
                scanner: scanner.clone(),
                is_numa: topology.has_several_nodes(),
            },
            overrider: ThpOverrider { shim: shim.with(abi::CAP_GOVERN) },
            placer: Placer { shim: reserve.clone(), scanner: scanner.clone() },
            reserve: Reserve { shim: reserve },
            locator: Locator { shim: moves.clone(), scanner: scanner.clone() },
            mover: PageMover { shim: moves },
            page_tables: PageTables {
                shim: shim.with(abi::CAP_TABLES),
                topology: topology.clone(),
            },
            table_pool: TablePool { shim: shim.with(abi::CAP_TABLE_POOL) },
            replicator: Replicator {
                shim: shim.with(abi::CAP_REPLICATE),
                topology: topology.clone(),
            },
            ept: Ept { shim: shim.with(abi::CAP_GUESTS) },
            zeroer: FreePageZeroer { shim: shim.with(abi::CAP_SCRUB) },
            census: FrameCensus { shim },
            topology,
            scanner,
        })
    }

    pub fn name(&self) -> &'static str {
        self.name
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
        self.overhead.pmu.as_ref().map(|pmu| pmu.unit())
    }

    pub fn can_promote(&self) -> bool {
        self.thp.mechanism.is_some()
    }

    /// Whether splitting a huge page frees its zero-filled base pages.
    pub fn splitting_frees(&self) -> bool {
        self.splitting_frees
    }

    pub fn can_override_thp(&self) -> bool {
        self.overrider.shim.is_present()
    }

    pub fn can_reserve(&self) -> bool {
        self.reserve.shim.is_present()
    }

    pub fn has_gigantic_pages(&self) -> bool {
        self.has_gigantic_pages
    }

    pub fn can_move(&self) -> bool {
        self.mover.shim.is_present()
    }

    pub fn has_several_nodes(&self) -> bool {
        self.topology.has_several_nodes()
    }

    pub fn can_migrate_tables(&self) -> bool {
        self.page_tables.shim.is_present()
    }

    pub fn can_pool_tables(&self) -> bool {
        self.table_pool.shim.is_present()
    }

    pub fn can_replicate(&self) -> bool {
        self.replicator.shim.is_present()
    }

    /// Whether second-level page tables can be placed, and blocks traded.
    pub fn has_guest_calls(&self) -> bool {
        self.ept.shim.is_present()
    }

    pub fn can_zero_free_pages(&self) -> bool {
        self.zeroer.shim.is_present()
    }

    /// What each physical gigabyte holds. Blocks while the kernel examines every frame.
    pub fn gigabytes(&self) -> Result<Vec<Gigabyte>> {
        self.census.gigabytes()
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
        let Self { scanner, thp, placer, page_tables, .. } = self;
        match request {
            Request::Scan { from, limit } => {
                scanner.scan(process, *from, *limit).map(Reply::Scanned)
            }
            Request::ClearAccessed(regions) | Request::ClearAccessedNoSplit(regions) => {
                let no_split = matches!(request, Request::ClearAccessedNoSplit(_));
                scanner.clear_accessed(process, regions, no_split, cancel).map(Reply::Cleared)
            }
            Request::ReadAccessed(regions) => {
                scanner.read(process, regions, Detail::Access).map(Reply::Read)
            }
            Request::MeasureOverhead { regions, window, no_split } => self
                .overhead
                .measure(process, counters, regions, *window, *no_split, cancel)
                .map(Reply::Measured),
            Request::StopCounting => {
                counters.close();
                Ok(Reply::CountingStopped)
            }
            Request::Promote(requests) => {
                thp.promote(process, node_deficits, requests, cancel).map(Reply::Promoted)
            }
            Request::Demote(regions) => thp.demote(process, regions, cancel).map(Reply::Demoted),
            Request::CountZeroes(regions) | Request::CountAllZeroes(regions) => {
                let is_exact = matches!(request, Request::CountAllZeroes(_));
                thp.count_zeroes(process, regions, is_exact, cancel).map(Reply::Zeroes)
            }
            Request::FindPartial(regions) => {
                partially_mapped::find(process, regions).map(Reply::Partial)
            }
            Request::SplitPartial(regions) => {
                partially_mapped::split(scanner, process, regions, cancel).map(Reply::PartialSplit)
            }
            Request::OverrideThp(settings) => {
                let granted = self.overrider.apply(process, *settings)?;
                Ok(granted.map_or(Reply::ThpOverridden, Reply::FaultsGranted))
            }
            Request::Place(placements) => {
                placer.place(process, placements, cancel).map(Reply::Placed)
            }
            Request::Trade(placements) => {
                placer.trade(process, placements, cancel).map(Reply::Placed)
            }
            Request::Attach(head) => placer.set_gigantic(process, *head, true).map(Reply::Attached),
            Request::Detach(head) => {
                placer.set_gigantic(process, *head, false).map(Reply::Detached)
            }
            Request::Locate { from, limit } => {
                self.locator.locate(process, *from, *limit).map(Reply::Located)
            }
            Request::Move(request) => {
                self.mover.move_pages(process, request, cancel).map(Reply::Moved)
            }
            Request::MigrateToNode(regions) => {
                migrate::migrate_to_node(process, regions, cancel).map(Reply::MigratedToNode)
            }
            Request::CountTables(from) => page_tables.count(process, *from).map(Reply::Tables),
            Request::MigrateTables(moves) | Request::PoolTables(moves) => {
                let to_pool = matches!(request, Request::PoolTables(_));
                page_tables.migrate(process, moves, to_pool).map(Reply::TablesMoved)
            }
            Request::Replicate(request) => {
                self.replicator.execute(process, request).map(Reply::Replicas)
            }
            Request::Guest(request) => self.ept.execute(process, *request).map(Reply::Guest),
            Request::LocateVcpus => Ok(Reply::Vcpus(vcpus::locate(process, &self.topology))),
        }
    }

    fn dispatch_on_frames(&self, request: &FrameRequest) -> Result<FrameReply> {
        let root = Path::new("/");
        match *request {
            FrameRequest::Count => Ok(FrameReply::Counted(Census {
                gigabytes: self.census.gigabytes()?,
                zones: host::read_node_ranges(root)?,
            })),
            FrameRequest::Evacuate(ref step) => {
                self.reserve.evacuate(step).map(FrameReply::Evacuated)
            }
            FrameRequest::Zero { gigabyte, blocks } => {
                self.reserve.zero(gigabyte, blocks).map(FrameReply::Reserved)
            }
            FrameRequest::Release(gigabyte) => {
                self.reserve.release(gigabyte).map(FrameReply::Reserved)
            }
            FrameRequest::ReserveBlocks { node, blocks, zero } => {
                self.reserve.resize(node, blocks, zero).map(FrameReply::Reserved)
            }
            FrameRequest::PoolTables(size) => {
                self.table_pool.resize_and_list(size).map(FrameReply::TablePool)
            }
            FrameRequest::PoolGroups(ref resize) => {
                self.replicator.resize_and_list_pool(resize.as_ref()).map(FrameReply::GroupPool)
            }
            FrameRequest::ZeroFreePages { from, blocks } => {
                self.zeroer.zero(from, blocks).map(FrameReply::FreePagesZeroed)
            }
            FrameRequest::ListCpus => host::online_cpus(root).map(FrameReply::Cpus),
            FrameRequest::TimeTransfers(ref pairs) => {
                Ok(FrameReply::Transfers(cache_latency::time_transfers(pairs)))
            }
        }
    }
}
