//! Hands each request to the feature that carries it out.

use std::path::Path;

use hugepaged_mmshim::abi;
use hugepaged_types::{
    Census, FrameReply, FrameRequest, Gigabyte, Host, Options, Reply, Request, SamplerChoice,
    WalkUnit,
};

use crate::access::sampler::{Detail, Sampler, SamplerKind};
use crate::access::scanner::Scanner;
use crate::host::{self, Topology};
use crate::numa::{cache_latency, migrate, page_tables, replicas, table_pool};
use crate::object::{Object, ObjectBackend};
use crate::overhead::accessed_bits;
use crate::overhead::pmu::Pmu;
use crate::physical::{census, locate, moves, placement, reserve};
use crate::probe::{Probe, Probes};
use crate::process::footprint::FootprintReader;
use crate::thp::actions::Thp;
use crate::thp::{overrides, partially_mapped, prefault};
use crate::virt::{ept, free_pages, vcpus};
use crate::{Cancel, Context, Error, Process, Result, Shim, Target};

pub struct Backend {
    pub options: Options,
    pub probes: Probes,
    /// What the kernel can do. The fields that change with time are false.
    pub features: Host,
    topology: Topology,
    scanner: Scanner,
    thp: Thp,
    objects: ObjectBackend,
    pmu: Option<Pmu>,
    shim: Shim,
}

impl Backend {
    /// Takes the shim if it is usable and the options allow, or else the stock kernel's mechanisms.
    pub fn probe(options: &Options) -> Result<Self> {
        let mut probes = Probes::default();
        let opened = if options.sampler == SamplerChoice::Auto { Shim::open() } else { None };
        let shim = opened.and_then(|it| probes.record(Probe::Shim, it)).unwrap_or_default();
        let ourselves = Process::ourselves()?;
        let (sampler, (thp, collapses_read_only)): (Box<dyn Sampler>, _) = if shim.is_present() {
            (Box::new(shim.clone()), (Thp(Some(Box::new(shim.clone()))), false))
        } else {
            (probes.stock_sampler(&ourselves, options.sampler), probes.stock_thp(&ourselves))
        };
        let pmu = options.use_pmu.then(|| probes.record(Probe::Pmu, Pmu::probe(options.events())));
        let topology = Topology::read(Path::new("/"));
        // The shim scans only private memory.
        let object_sampler = shim.is_present().then(|| Probes::object_sampler(&ourselves));
        let mut features = Host {
            can_promote: thp.0.is_some(),
            splitting_frees: thp.0.is_some() && probes.failure(Probe::FreeZeroPages).is_none(),
            clearing_deactivates: object_sampler.as_ref().unwrap_or(&sampler).kind()
                == SamplerKind::Bpf,
            can_override_thp: shim.has(abi::CAP_GOVERN),
            can_reserve: shim.has(abi::CAP_LOOSE_BLOCKS),
            can_move: shim.has(abi::CAP_MOVE | abi::CAP_ANCHOR),
            can_migrate_tables: shim.has(abi::CAP_TABLES) && topology.has_several_nodes(),
            has_gigantic_pages: shim.has(abi::CAP_RESERVE | abi::CAP_GIGANTIC),
            has_guest_calls: shim.has(abi::CAP_GUESTS),
            can_pool_tables: shim.has(abi::CAP_TABLE_POOL),
            can_zero_free_pages: shim.has(abi::CAP_SCRUB),
            can_replicate: shim.has(abi::CAP_REPLICATE),
            ..Host::default()
        };
        features.can_prefault = !shim.is_present()
            && probes.can_prefault(&ourselves, &features, topology.has_several_nodes());
        let footprints = FootprintReader::new(topology.clone(), !shim.is_present());
        let scanner = Scanner { sampler, footprints, collapses_read_only };
        let objects = ObjectBackend::new(ourselves, object_sampler);
        let (options, pmu) = (options.clone(), pmu.flatten());
        Ok(Self { options, probes, features, topology, scanner, thp, objects, pmu, shim })
    }

    /// Whether the kernel has the patch, usable or not. Unlike a probe, this takes no time.
    pub fn is_kernel_patched() -> bool {
        Shim::open().is_some()
    }

    pub fn is_stock(&self) -> bool {
        !self.shim.is_present()
    }

    /// Each layer of the shim, and whether this kernel has it.
    pub fn shim_layers(&self) -> [(&'static str, bool); 9] {
        self.shim.layers()
    }

    /// Whether the kernel counts frames for us, and empties gigabytes.
    pub fn can_compact(&self) -> bool {
        self.shim.has(abi::CAP_FRAMES | abi::CAP_RESERVE)
    }

    pub fn name(&self) -> &'static str {
        if self.is_stock() { "stock" } else { "shim" }
    }

    pub fn sampler(&self) -> SamplerKind {
        self.scanner.sampler.kind()
    }

    /// What the PMU counts of page walks, if there is a PMU.
    pub fn walk_unit(&self) -> Option<WalkUnit> {
        self.pmu.as_ref().map(Pmu::unit)
    }

    pub fn has_several_nodes(&self) -> bool {
        self.topology.has_several_nodes()
    }

    /// What each physical gigabyte holds. Blocks while the kernel examines every frame.
    pub fn gigabytes(&self) -> Result<Vec<Gigabyte>> {
        census::gigabytes(&self.shim)
    }

    /// Has the patched kernel align the shared memory of a process, and of all that it starts.
    pub fn align_shared_memory(&self, pid: i32) -> Result<()> {
        overrides::align_shared_memory(&self.shim, &Target::open_pid(pid)?.process)
    }

    /// Carries out a request on a process. Blocks for as long as the kernel does.
    pub fn execute(&self, target: &Target, request: &Request, cancel: &Cancel) -> Reply {
        target.process.begin_request();
        let reply = self.dispatch(target, request, cancel);
        // If the process has gone, whatever was read by PID may be another process's.
        target.process.ensure_alive().and(reply).unwrap_or_else(|error| Reply::Failed(error.into()))
    }

    /// Carries out a request on an object, through the processes that map it. Blocks likewise.
    pub fn execute_on_object(
        &self,
        object: &Object,
        mappers: &[&Target],
        request: &Request,
        cancel: &Cancel,
    ) -> Reply {
        let Self { objects, scanner, topology, shim, .. } = self;
        let reply = objects.execute(object, mappers, request, (scanner, topology, shim, cancel));
        reply.unwrap_or_else(|error| Reply::Failed(error.into()))
    }

    /// Carries out a host-wide request. Blocks for as long as the kernel does.
    pub fn execute_on_frames(&self, request: &FrameRequest) -> FrameReply {
        self.dispatch_on_frames(request).unwrap_or_else(|error| FrameReply::Failed(error.into()))
    }

    fn dispatch(&self, target: &Target, request: &Request, cancel: &Cancel) -> Result<Reply> {
        let Target { process, counters, node_deficits } = target;
        let Self { scanner, topology, thp, shim, .. } = self;
        let cx = &Context { process, scanner, topology, shim, cancel };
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
            Request::WatchGrowth(regions) => Reply::Growth(prefault::watch(cx, regions)?),
            Request::Prefault(regions) => Reply::Promoted(prefault::prefault(cx, regions)?),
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
                let granted = overrides::apply(cx, *settings)?;
                granted.map_or(Reply::ThpOverridden, Reply::FaultsGranted)
            }
            Request::Place(placements) => Reply::Placed(placement::place(cx, placements)?),
            Request::Trade(placements) => Reply::Placed(placement::trade(cx, placements)?),
            Request::Attach(head) => Reply::Attached(placement::set_gigantic(cx, *head, true)?),
            Request::Detach(head) => Reply::Detached(placement::set_gigantic(cx, *head, false)?),
            Request::Locate { from, limit } => Reply::Located(locate::locate(cx, *from, *limit)?),
            Request::Move(request) => Reply::Moved(moves::move_pages(cx, request)?),
            Request::MigrateToNode(regions) => {
                Reply::MigratedToNode(migrate::to_node(cx, regions)?)
            }
            Request::CountTables(from) => Reply::Tables(page_tables::count(cx, *from)?),
            Request::MigrateTables(moves) | Request::PoolTables(moves) => {
                let to_pool = matches!(request, Request::PoolTables(_));
                Reply::TablesMoved(page_tables::migrate(cx, moves, to_pool)?)
            }
            Request::Replicate(request) => Reply::Replicas(replicas::execute(cx, request)?),
            Request::Guest(request) => Reply::Guest(ept::execute(cx, *request)?),
            Request::LocateVcpus => Reply::Vcpus(vcpus::locate(process, topology)),
            Request::Remap(_) => {
                return Err(Error::Unsupported("only objects are remapped".into()));
            }
        })
    }

    fn dispatch_on_frames(&self, request: &FrameRequest) -> Result<FrameReply> {
        let (shim, root) = (&self.shim, Path::new("/"));
        Ok(match *request {
            FrameRequest::Count => FrameReply::Counted(Census {
                gigabytes: census::gigabytes(shim)?,
                zones: host::read_node_ranges(root)?,
            }),
            FrameRequest::Evacuate(ref step) => {
                FrameReply::Evacuated(reserve::evacuate(shim, step)?)
            }
            FrameRequest::Zero { gigabyte, blocks } => {
                FrameReply::Reserved(reserve::zero(shim, gigabyte, blocks)?)
            }
            FrameRequest::Release(gigabyte) => {
                FrameReply::Reserved(reserve::release(shim, gigabyte)?)
            }
            FrameRequest::ReserveBlocks { node, blocks, zero } => {
                FrameReply::Reserved(reserve::resize(shim, node, blocks, zero)?)
            }
            FrameRequest::PoolTables(size) => {
                FrameReply::TablePool(table_pool::of_nodes(shim, size)?)
            }
            FrameRequest::PoolGroups(ref resize) => {
                FrameReply::GroupPool(table_pool::of_groups(shim, resize.as_ref())?)
            }
            FrameRequest::ZeroFreePages { from, blocks } => {
                FrameReply::FreePagesZeroed(free_pages::zero(shim, from, blocks)?)
            }
            FrameRequest::Anchor(ref blocks) => {
                moves::anchor(shim, blocks)?;
                FrameReply::Anchored
            }
            FrameRequest::ListCpus => FrameReply::Cpus(host::online_cpus(root)?),
            FrameRequest::TimeTransfers(ref pairs) => {
                FrameReply::Transfers(cache_latency::time_transfers(pairs))
            }
        })
    }
}
