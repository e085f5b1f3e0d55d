//! Shared memory and mapped files. An object has no address space of its own, so each request is
//! carried out through the processes that map it, its mappers.

mod classifier;
mod collapse;
mod inode;
mod layout;
mod mappers;
mod pages;
mod sampling;
mod window;

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Mutex;
use std::time::Duration;

use hugepaged_types::{Footprint, ObjectKind, Region, Reply, Request, ScanResult, Span};

use self::classifier::{Classifier, kind_of};
use self::mappers::{Mappers, Roster};
use self::sampling::KnownRegion;
use crate::access::sampler::{Sampler, SamplerKind};
use crate::access::scanner::Scanner;
use crate::host::{MemoryHierarchy, Topology};
use crate::process::kpageflags::KPageFlags;
use crate::sync::lock;
use crate::thp::interleave::NodeDeficits;
use crate::{Cancel, Error, ObjectKey, ObjectMapping, Process, Result, Shim, Target};

/// An object, with what is kept about it between requests. That includes no descriptor, which
/// would keep its memory allocated and its file system busy.
#[derive(Debug)]
pub struct Object {
    key: ObjectKey,
    state: Mutex<ObjectState>,
    node_deficits: NodeDeficits,
}

#[derive(Debug, Default)]
struct ObjectState {
    /// `Some(None)` for an object that this kernel cannot put on huge pages.
    kind: Option<Option<ObjectKind>>,
    /// The same for coalescing, which also takes files that cannot have huge pages.
    movable_kind: Option<Option<ObjectKind>>,
    roster: Roster,
    regions: BTreeMap<Region, KnownRegion>,
}

impl Object {
    pub fn new(key: ObjectKey) -> Self {
        Self { key, state: Mutex::default(), node_deficits: NodeDeficits::default() }
    }
}

pub(crate) struct ObjectBackend {
    ourselves: Process,
    /// Set where the sampler of private memory cannot serve.
    sampler: Option<Box<dyn Sampler>>,
    classifier: Classifier,
    flags: KPageFlags,
    cgroups: MemoryHierarchy,
}

/// What a request on an object works with.
struct ObjectContext<'a> {
    backend: &'a ObjectBackend,
    sampler: &'a dyn Sampler,
    topology: &'a Topology,
    cancel: &'a Cancel,
    kind: ObjectKind,
    mappers: Mappers<'a>,
    regions: &'a mut BTreeMap<Region, KnownRegion>,
    node_deficits: &'a NodeDeficits,
}

impl ObjectBackend {
    pub fn new(ourselves: Process, sampler: Option<Box<dyn Sampler>>) -> Self {
        let cgroups = MemoryHierarchy::read(Path::new("/")).unwrap_or_default();
        let (classifier, flags) = (Classifier::default(), KPageFlags::open());
        Self { ourselves, sampler, classifier, flags, cgroups }
    }

    pub fn execute(
        &self,
        object: &Object,
        targets: &[&Target],
        request: &Request,
        (scanner, topology, shim, cancel): (&Scanner, &Topology, &Shim, &Cancel),
    ) -> Result<Reply> {
        let sampler = self.sampler.as_deref().unwrap_or(&*scanner.sampler);
        let ObjectState { kind, movable_kind, roster, regions } = &mut *lock(&object.state);
        let read = |process: &Process, max_age| self.read_mapper(process, max_age, scanner);
        if matches!(request, Request::Locate { .. } | Request::Move(_)) {
            let mut mappers = Mappers::new(object.key, targets, roster, &read)?;
            return self.coalesce(&mut mappers, movable_kind, request, (topology, shim, cancel));
        }
        if kind.is_none() {
            *kind = self.classify(object.key, targets, sampler);
        }
        let Some(Some(kind)) = *kind else {
            return match *request {
                Request::Scan { from, .. } => Ok(Reply::Scanned(ScanResult {
                    span: Span { start: from, end: Region::END },
                    regions: Vec::new(),
                    footprint: Footprint::default(),
                    guest_ram: Vec::new(),
                })),
                _ => Err(Error::Unsupported("this object cannot have huge pages".into())),
            };
        };
        let mappers = Mappers::new(object.key, targets, roster, &read)?;
        let node_deficits = &object.node_deficits;
        let backend = self;
        let mut cx = ObjectContext {
            backend,
            sampler,
            topology,
            cancel,
            kind,
            mappers,
            regions,
            node_deficits,
        };
        Ok(match request {
            Request::Scan { from, limit } => Reply::Scanned(cx.scan(*from, *limit)?),
            Request::ClearAccessed(regions) | Request::ClearAccessedNoSplit(regions) => {
                let no_split = matches!(request, Request::ClearAccessedNoSplit(_));
                Reply::Cleared(cx.clear_accessed(regions, no_split)?)
            }
            Request::ReadAccessed(regions) => Reply::Read(cx.read_accessed(regions)?),
            Request::MeasureOverhead { regions, window, no_split } => {
                Reply::Measured(cx.measure(regions, *window, *no_split)?)
            }
            Request::Promote(requests) => Reply::Promoted(cx.promote(requests)?),
            Request::Remap(regions) => Reply::Remapped(cx.remap(regions)?),
            Request::Demote(regions) => Reply::Demoted(cx.demote(regions)?),
            _ => return Err(Error::Unsupported("that request is for private memory".into())),
        })
    }

    fn coalesce(
        &self,
        mappers: &mut Mappers<'_>,
        kind: &mut Option<Option<ObjectKind>>,
        request: &Request,
        (topology, shim, cancel): (&Topology, &Shim, &Cancel),
    ) -> Result<Reply> {
        if matches!(request, Request::Locate { from: Region::FIRST, .. }) {
            mappers.refresh_all()?;
        }
        if kind.is_none() {
            *kind = mappers.all_mappings().find_map(|(it, mapping)| kind_of(it, mapping).ok());
        }
        // A move stalls whoever touches the page meanwhile.
        let kind = kind.flatten().filter(|&kind| !mappers.footprint(kind).real_time);
        Ok(match (request, kind) {
            (&Request::Locate { from, limit }, Some(_)) => {
                Reply::Located(Some(layout::locate(mappers, topology, from, limit)?))
            }
            (Request::Move(request), Some(kind)) => {
                let means = (&self.ourselves, shim, cancel);
                Reply::Moved(layout::move_pages(mappers, kind, request, means)?)
            }
            _ => Reply::Located(None),
        })
    }

    fn read_mapper(
        &self,
        process: &Process,
        max_age: Duration,
        scanner: &Scanner,
    ) -> Result<(Vec<ObjectMapping>, Footprint)> {
        let (mappings, vcpus) = if self.sampler.is_some() {
            // The objects' keys come from procfs. BPF's would not match, as they have a generation.
            process.smaps.read(process.thread()).map(|vmas| (vmas.objects(), vmas.vcpus))?
        } else {
            let map = scanner.vma_map(process, max_age)?;
            (map.objects.clone(), map.vcpus)
        };
        Ok((mappings, Footprint { vcpus, ..scanner.footprints.read(process)? }))
    }

    /// `None` if that cannot be told just now, as when every mapping has changed since its scan.
    fn classify(
        &self,
        key: ObjectKey,
        targets: &[&Target],
        sampler: &dyn Sampler,
    ) -> Option<Option<ObjectKind>> {
        let kind = targets.iter().find_map(|target| {
            let mapping = target.objects().into_iter().find(|mapping| mapping.object == key)?;
            match self.classifier.classify(&target.process, &mapping, &self.flags) {
                Err(error) if error.is_denied() => Some(None),
                kind => kind.ok(),
            }
        })?;
        // Only the hot parts of a file are promoted.
        let sees_heat = sampler.kind() != SamplerKind::Residency;
        Some(kind.filter(|&kind| kind == ObjectKind::SharedMemory || sees_heat))
    }
}
