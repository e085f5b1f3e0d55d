//! Carries out requests through whichever mechanisms this kernel offers.

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use hugepaged_types::{
    Access, CounterChoice, Footprint, Options, Region, RegionSample, Reply, Request, SamplerChoice,
    ScanResult, Span, ThpOverride, VmaExclusion, WalkUnit,
};

use crate::frames::{Frames, Reserving};
use crate::guests::{Guests, Scrubbing, TablePool};
use crate::host::{IsolatedCpus, Topology};
use crate::layout::Layout;
use crate::locate::{Locating, Moving};
use crate::paging::{Governing, Paging, Placing};
use crate::pmu::Pmu;
use crate::rehome::rehome;
use crate::replicas::Replicating;
use crate::sampling::{Detail, Sampling, Scan};
use crate::tables::Tables;
use crate::{Error, Result, Target, shim, stock};

/// How old a layout may be when it is acted on. The kernel checks the mapping again anyway.
pub(crate) const LAYOUT_MAX_AGE: Duration = Duration::from_secs(1);

/// The result of one probe.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Capability {
    pub name: &'static str,
    /// Why it is unavailable, if it is.
    pub missing: Option<String>,
}

impl Capability {
    pub(crate) fn probed<T>(name: &'static str, result: &Result<T>) -> Self {
        Self { name, missing: result.as_ref().err().map(Error::to_string) }
    }
}

/// Stops a batch between two items.
#[derive(Clone, Debug, Default)]
pub struct Cancel(Arc<AtomicBool>);

impl Cancel {
    pub fn cancel(&self) {
        self.0.store(true, Ordering::Relaxed);
    }

    pub(crate) fn is_cancelled(&self) -> bool {
        self.0.load(Ordering::Relaxed)
    }
}

pub(crate) fn needs_shim() -> Error {
    Error::Unsupported("this needs the patched kernel".into())
}

pub struct Backend {
    pub(crate) name: &'static str,
    pub(crate) sampling: Box<dyn Sampling>,
    pub(crate) paging: Option<Box<dyn Paging>>,
    pub(crate) frames: Box<dyn Frames>,
    pub(crate) reserving: Option<Box<dyn Reserving>>,
    pub(crate) placing: Option<Box<dyn Placing>>,
    pub(crate) locating: Box<dyn Locating>,
    pub(crate) moving: Option<Box<dyn Moving>>,
    pub(crate) tables: Option<Box<dyn Tables>>,
    pub(crate) replicating: Option<Box<dyn Replicating>>,
    pub(crate) guests: Option<Box<dyn Guests>>,
    pub(crate) table_pool: Option<Box<dyn TablePool>>,
    pub(crate) scrubbing: Option<Box<dyn Scrubbing>>,
    pub(crate) topology: Topology,
    pub(crate) isolated: IsolatedCpus,
    /// `process_madvise` finds an address space only through its main thread.
    pub(crate) needs_main_thread: bool,
    pub(crate) has_gigantic_pages: bool,
    pub(crate) governing: Option<Box<dyn Governing>>,
    pub(crate) splitting_frees: bool,
    pub(crate) pmu: Option<Pmu>,
    pub(crate) capabilities: Vec<Capability>,
}

impl Backend {
    /// Tries each mechanism on our own memory.
    pub fn probe(options: &Options) -> Result<Self> {
        let mut backend = match (options.sampler == SamplerChoice::Auto).then(shim::probe).flatten()
        {
            Some(Ok(backend)) => backend,
            unusable => {
                let mut backend = stock::probe(options.sampler)?;
                backend
                    .capabilities
                    .extend(unusable.iter().map(|shim| Capability::probed("shim", shim)));
                backend
            }
        };
        let pmu = match &options.counters {
            CounterChoice::Auto => Some(Pmu::probe(None)),
            CounterChoice::Events(events) => Some(Pmu::probe(Some(events.clone()))),
            CounterChoice::Off => None,
        };
        backend.capabilities.extend(pmu.iter().map(|pmu| Capability::probed("pmu", pmu)));
        backend.topology = Topology::read(Path::new("/"));
        backend.pmu = pmu.and_then(Result::ok);
        Ok(backend)
    }

    pub fn name(&self) -> &'static str {
        self.name
    }

    pub fn sampler(&self) -> &'static str {
        self.sampling.name()
    }

    pub fn can_promote(&self) -> bool {
        self.paging.is_some()
    }

    pub fn can_override_thp(&self) -> bool {
        self.governing.is_some()
    }

    pub fn can_reserve(&self) -> bool {
        self.reserving.is_some()
    }

    pub fn can_move(&self) -> bool {
        self.moving.is_some()
    }

    pub fn has_gigantic_pages(&self) -> bool {
        self.has_gigantic_pages
    }

    /// Whether splitting a huge page frees its zero-filled base pages.
    pub fn splitting_frees(&self) -> bool {
        self.splitting_frees
    }

    /// What the PMU counts of page walks, if it does.
    pub fn walk_unit(&self) -> Option<WalkUnit> {
        self.pmu.as_ref().map(Pmu::unit)
    }

    pub fn clearing_deactivates(&self) -> bool {
        self.sampling.clearing_deactivates()
    }

    pub fn capabilities(&self) -> &[Capability] {
        &self.capabilities
    }

    /// Blocks for as long as the kernel does.
    pub fn execute(&self, target: &Target, request: &Request, cancel: &Cancel) -> Reply {
        target.begin_request();
        let reply = match request {
            Request::Scan { from, limit } => self.scan(target, *from, *limit).map(Reply::Scanned),
            Request::ClearAccessed(regions) => {
                self.clear(target, regions, false, cancel).map(Reply::Cleared)
            }
            Request::ClearAccessedNoSplit(regions) => {
                self.clear(target, regions, true, cancel).map(Reply::Cleared)
            }
            Request::ReadAccessed(regions) => {
                self.read(target, regions, Detail::Access).map(Reply::Read)
            }
            Request::MeasureOverhead { regions, window, no_split } => {
                self.measure(target, regions, *window, *no_split, cancel).map(Reply::Measured)
            }
            Request::StopCounting => {
                target.counters.close();
                Ok(Reply::CountingStopped)
            }
            Request::CountZeroes(regions) => {
                self.count_zeroes(target, regions, false, cancel).map(Reply::Zeroes)
            }
            Request::CountAllZeroes(regions) => {
                self.count_zeroes(target, regions, true, cancel).map(Reply::Zeroes)
            }
            Request::FindPartial(regions) => self.find_partial(target, regions).map(Reply::Partial),
            Request::SplitPartial(regions) => {
                self.split_partial(target, regions, cancel).map(Reply::PartialSplit)
            }
            Request::Demote(regions) => self.demote(target, regions, cancel).map(Reply::Demoted),
            Request::OverrideThp(governance) => self
                .govern(target, *governance)
                .map(|it| it.map_or(Reply::ThpOverridden, Reply::FaultsGranted)),
            Request::Promote(orders) => self.promote(target, orders, cancel).map(Reply::Promoted),
            Request::Place(placements) => self.place(target, placements, cancel).map(Reply::Placed),
            Request::Locate { from, limit } => {
                self.locate(target, *from, *limit).map(Reply::Located)
            }
            Request::Move(order) => self.move_pages(target, order, cancel).map(Reply::Moved),
            Request::CountTables(from) => self.count_tables(target, *from).map(Reply::Tables),
            Request::MigrateTables(moves) => {
                self.migrate_tables(target, moves, false).map(Reply::TablesMoved)
            }
            Request::PoolTables(moves) => {
                self.migrate_tables(target, moves, true).map(Reply::TablesMoved)
            }
            Request::Trade(placements) => self.trade(target, placements, cancel).map(Reply::Placed),
            Request::Guest(order) => self.visit_guest(target, *order).map(Reply::Guest),
            Request::Replicate(order) => self.replicate(target, order).map(Reply::Replicas),
            Request::LocateVcpus => Ok(Reply::Vcpus(self.locate_vcpus(target))),
            Request::MigrateToNode(homes) => {
                rehome(target, homes, cancel).map(Reply::MigratedToNode)
            }
            Request::Attach(head) => self.set_leaf(target, *head, true).map(Reply::Attached),
            Request::Detach(head) => self.set_leaf(target, *head, false).map(Reply::Detached),
        };
        // Whatever was read by PID may be another process's, unless this one is still there.
        target.ensure_alive().and(reply).unwrap_or_else(|error| Reply::Failed(error.into()))
    }

    fn govern(&self, target: &Target, governance: ThpOverride) -> Result<Option<u32>> {
        target.ensure_alive()?;
        self.governing.as_ref().ok_or_else(needs_shim)?.govern(target, governance)
    }

    pub(crate) fn layout(&self, target: &Target, max_age: Duration) -> Result<Arc<Layout>> {
        target.layout.get(target, max_age, || self.sampling.mappings(target))
    }

    fn scan_spans(
        &self,
        target: &Target,
        layout: &Layout,
        spans: &[Span],
        limit: usize,
        detail: Detail,
    ) -> Result<Scan> {
        let mut scan = self.sampling.scan(target, layout, spans, limit, detail)?;
        scan.samples.retain_mut(|sample| {
            let Some(area) = layout.area_of(sample.region) else { return false };
            // Only the layout knows of thread stacks. Otherwise the sampler's word is the fresher.
            sample.exclusion = area
                .exclusion
                .filter(|exclusion| *exclusion == VmaExclusion::Stack)
                .or(sample.exclusion)
                .or(area.exclusion);
            sample.locked |= area.locked;
            // Linux 6.12 flags every anonymous frame as KSM's.
            sample.merged &= area.mergeable;
            if !self.sampling.sees_accesses(layout, area) {
                sample.access = Access::Unknowable;
            }
            true
        });
        Ok(scan)
    }

    /// About `limit` occupied regions, and the layout that they were found by.
    pub(crate) fn slice(
        &self,
        target: &Target,
        from: Region,
        limit: usize,
    ) -> Result<(Scan, Arc<Layout>)> {
        let max_age = if from == Region::FIRST { Duration::ZERO } else { LAYOUT_MAX_AGE };
        let layout = self.layout(target, max_age)?;
        let spans: Vec<Span> =
            layout.areas.iter().filter_map(|area| area.span.from(from)).collect();
        Ok((self.scan_spans(target, &layout, &spans, limit, Detail::Residency)?, layout))
    }

    fn scan(&self, target: &Target, from: Region, limit: usize) -> Result<ScanResult> {
        let (mut scan, layout) = self.slice(target, from, limit)?;
        scan.keep_gigabytes_whole();
        Ok(ScanResult {
            span: Span { start: from, end: scan.resume.unwrap_or(Region::END) },
            regions: scan.samples,
            footprint: Footprint { vcpus: layout.vcpus, ..self.footprint(target)? },
            guest_ram: layout.guest_ram.clone(),
        })
    }

    pub(crate) fn footprint(&self, target: &Target) -> Result<Footprint> {
        Ok(Footprint {
            is_unadvisable: self.needs_main_thread && target.thread() != target.pid(),
            ..target.footprint(&self.topology, &self.isolated.get())?
        })
    }

    pub(crate) fn read(
        &self,
        target: &Target,
        regions: &[Region],
        detail: Detail,
    ) -> Result<Vec<RegionSample>> {
        let layout = self.layout(target, LAYOUT_MAX_AGE)?;
        let runs = regions.chunk_by(|first, second| first.next() == *second);
        let mut spans: Vec<Span> =
            runs.map(|run| Span { start: run[0], end: run[run.len() - 1].next() }).collect();
        let mut samples = Vec::with_capacity(regions.len());
        while !spans.is_empty() {
            let scan = self.scan_spans(target, &layout, &spans, usize::MAX, detail)?;
            samples.extend(scan.samples);
            let resume = scan.resume.unwrap_or(Region::END);
            spans = spans.iter().filter_map(|span| span.from(resume)).collect();
        }
        Ok(samples)
    }

    fn clear(
        &self,
        target: &Target,
        regions: &[Region],
        no_split: bool,
        cancel: &Cancel,
    ) -> Result<Vec<Region>> {
        let mut cleared = Vec::with_capacity(regions.len());
        for &region in regions.iter().take_while(|_| !cancel.is_cancelled()) {
            target.ensure_alive()?;
            if no_split && self.sampling.clearing_would_split(target, region)? {
                continue;
            }
            if self.sampling.clear_accessed(target, region)? {
                cleared.push(region);
            }
        }
        Ok(cleared)
    }
}
