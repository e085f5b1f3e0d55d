//! Collapses, remaps and splits an object's regions. Each is checked again just before its action,
//! against the object's own page cache and against every mapper.

use std::collections::BTreeMap;
use std::path::Path;
use std::thread;
use std::time::Duration;

use hugepaged_types::{
    ActionResult, Bytes, NodeSet, ObjectKind, PAGES_PER_REGION, PromotionRequest, Refusal, Region,
    Span,
};

use super::ObjectContext;
use super::inode::{Inode, Residency};
use super::mappers::unless_gone;
use super::pages::{Charge, Pages};
use crate::access::sampler::runs_of;
use crate::host::{self, Membership};
use crate::parse::read_text;
use crate::sys::Advice;
use crate::thp::collapse_times::CollapseTimes;
use crate::thp::interleave;
use crate::thp::madvise::refusal_of_collapse;
use crate::{ObjectMapping, Outcome, Process, Result};

/// The pauses between attempts, in milliseconds. Together they outlast a time slice of the mapper.
const COLLAPSE_PAUSES: &[u64] = &[1, 3, 9, 27];
/// On a busy host a split loses every other race, however long it has waited. Its attempts are
/// cheap, since the kernel refuses a page that is really pinned before it unmaps anything.
const SPLIT_PAUSES: &[u64] = &[2; 20];

/// The inode of each mapper's memory cgroup, as far as a batch has had to look them up.
type ChargedCgroups = BTreeMap<i32, Option<u64>>;

#[derive(Default)]
struct Batch {
    full_nodes: NodeSet,
    cgroups: ChargedCgroups,
    /// The checks grow with the mappers, and must not pass for a stall.
    times: CollapseTimes,
}

/// A collapse or split unmaps the pages first, and fails if a busy mapper's fault takes a reference.
/// The region then stays unmapped until that fault has ended, so the next attempt waits for it.
fn retry_while_pinned(
    pauses: &[u64],
    mut act: impl FnMut() -> Result<Outcome<()>>,
) -> Result<Outcome<()>> {
    let mut outcome = act()?;
    if outcome == Err(Refusal::Pinned) {
        for &pause in pauses {
            thread::sleep(Duration::from_millis(pause));
            outcome = act()?;
            if !matches!(outcome, Err(Refusal::Pinned | Refusal::Unmapped)) {
                break;
            }
        }
    }
    Ok(outcome)
}

fn collapse(process: &Process, at: Region) -> Result<Outcome<()>> {
    let advised =
        process.ensure_alive().and_then(|()| process.madvise(at, Bytes::REGION, Advice::Collapse));
    Ok(unless_gone(process, advised)?
        .map_or(Err(Refusal::Unmapped), |it| it.map_err(refusal_of_collapse)))
}

impl<'a> ObjectContext<'a> {
    /// Reads all mappers again, and returns why one of them rules out any action.
    fn objection(&mut self) -> Result<Option<Refusal>> {
        self.mappers.refresh_all()?;
        let footprint = self.mappers.footprint(self.kind);
        Ok(if footprint.thp_disabled {
            Some(Refusal::ThpDisabled)
        } else {
            // The next scan tells the engine which.
            (footprint.real_time || footprint.is_unadvisable).then_some(Refusal::Cancelled)
        })
    }

    fn is_pmd_mapped(
        &self,
        process: &Process,
        mapping: &ObjectMapping,
        region: Region,
    ) -> Result<bool> {
        Ok(self.walk(process, mapping, Span::single(region), 1)?.samples.iter().any(|it| it.huge))
    }

    fn set_huge(&mut self, region: Region, is_huge: bool) {
        self.regions.entry(region).and_modify(|known| known.is_huge = is_huge);
    }

    pub(super) fn promote(&mut self, requests: &[PromotionRequest]) -> Result<Vec<ActionResult>> {
        let is_numa = self.topology.has_several_nodes();
        let full_nodes =
            if is_numa { host::full_nodes(Path::new("/"))? } else { NodeSet::default() };
        let (mut batch, cancel) = (Batch { full_nodes, ..Batch::default() }, self.cancel);
        let objection = self.objection()?;
        let promote = |request: PromotionRequest| {
            if let Some(refusal) = objection {
                return Ok(Err(refusal));
            }
            let outcome =
                retry_while_pinned(COLLAPSE_PAUSES, || self.promote_once(request, &mut batch))?;
            self.set_huge(request.region, outcome.is_ok());
            // No hole has been filled.
            Ok(outcome.map(|()| 0))
        };
        let results = cancel.run_batch(requests, |request| request.region, promote)?;
        Ok(batch.times.apply(results))
    }

    fn promote_once(&self, request: PromotionRequest, batch: &mut Batch) -> Result<Outcome<()>> {
        let region = request.region;
        let pages = match self.check(region)? {
            Ok(pages) => pages,
            Err(refusal) => return Ok(Err(refusal)),
        };
        if interleave::may_allocate_on(&pages.by_node, batch.full_nodes) {
            return Ok(Err(Refusal::NodeFull));
        }
        let Some((process, mapping)) = self.payer(request, pages.charge, &mut batch.cgroups) else {
            return Ok(Err(Refusal::OtherCgroup));
        };
        if !(pages.is_huge || self.topology.has_several_nodes()) {
            batch.times.back(region);
        }
        // The checks have taken milliseconds, in which a mapping may move or a hole be punched.
        let is_unchanged = || {
            let inode = || Inode::open(process, mapping, self.kind)?.residency(region);
            let is_full = || inode().is_ok_and(|it| it.resident == PAGES_PER_REGION);
            self.mappers.still_maps(process, mapping).map(|is_mapped| is_mapped && is_full())
        };
        let at = mapping.to_virtual(region);
        let outcome =
            self.node_deficits.preserve_interleave(process, at, &pages.by_node, || {
                if !is_unchanged()? {
                    return Ok(Err(Refusal::Unmapped));
                }
                let outcome = batch.times.time(region, || collapse(process, at))?;
                Ok(match outcome {
                    Ok(()) if !self.is_pmd_mapped(process, mapping, region)? => {
                        Err(Refusal::Unexplained)
                    }
                    // In a mapper that has no page table there, the kernel may collapse the page
                    // cache, fail to install the PMD and return EINVAL.
                    Err(Refusal::Unexplained) if self.check(region)?.is_ok_and(|it| it.is_huge) => {
                        Ok(())
                    }
                    // ENOMEM also stands for a range that is no longer mapped.
                    Err(Refusal::NoHugePageFree) if !is_unchanged()? => Err(Refusal::Unmapped),
                    outcome => outcome,
                })
            })?;
        if outcome.is_ok() {
            self.lock_again(region)?;
        }
        Ok(outcome)
    }

    /// A collapse unmaps the region from the other mappers, and a page is locked only while a
    /// locked VMA maps it.
    fn lock_again(&self, region: Region) -> Result<()> {
        for (process, mapping) in self.mappers.mappings_over(region).filter(|(_, it)| it.is_locked)
        {
            if !self.is_pmd_mapped(process, mapping, region)?
                && self.mappers.still_maps(process, mapping)?
            {
                // Where this fails, the mapper's next fault locks the page.
                let _ = collapse(process, mapping.to_virtual(region))?;
            }
        }
        Ok(())
    }

    /// Refuses a region whose collapse would fill a hole, cause I/O, or disturb a stranger.
    fn check(&self, region: Region) -> Result<Outcome<Pages>> {
        let coverage = self.mappers.coverage(&[region])[0];
        if let Some(exclusion) = coverage.exclusion(self.kind).filter(|_| coverage.is_mapped) {
            return Ok(Err(Refusal::Excluded(exclusion)));
        }
        let Some(inode) = Inode::open_any(self.mappers.mappings_over(region), self.kind) else {
            return Ok(Err(Refusal::Unmapped));
        };
        let incomplete = match self.kind {
            ObjectKind::SharedMemory => Refusal::TooSparse,
            ObjectKind::File => Refusal::NotCached,
        };
        let pages = match inode.residency(region)? {
            Residency { swapped: 1.., .. } => return Ok(Err(Refusal::Swapped)),
            Residency { resident: PAGES_PER_REGION, .. } => self.inspect(&inode, region)?,
            _ => None,
        };
        Ok(match pages {
            None => Err(incomplete),
            Some(Pages { is_dirty: true, .. }) => Err(Refusal::Dirty),
            Some(pages) if self.has_other_mapper(region, pages.mapcounts) => {
                Err(Refusal::OtherMapper)
            }
            Some(pages) => Ok(pages),
        })
    }

    /// Whether some page has more mappings than the known mappers account for.
    fn has_other_mapper(
        &self,
        region: Region,
        mut unexplained: [u64; PAGES_PER_REGION as usize],
    ) -> bool {
        for (process, mapping) in self.mappers.mappings_over(region) {
            if unexplained.iter().all(|&count| count == 0) {
                break;
            }
            let entries = process.pagemap.entries_from(mapping.address_of(region));
            for (count, entry) in unexplained.iter_mut().zip(entries.iter().flatten()) {
                *count = count.saturating_sub(entry.is_present().into());
            }
        }
        unexplained.iter().any(|&count| count > 0)
    }

    /// The mapper to collapse through. The huge page is charged to that process's cgroup, so it is
    /// one whose cgroup pays for the pages now.
    fn payer(
        &self,
        request: PromotionRequest,
        charge: Charge,
        cgroups: &mut ChargedCgroups,
    ) -> Option<(&'a Process, &ObjectMapping)> {
        let region = request.region;
        let witness = self.regions.get(&region).and_then(|known| known.witness);
        let candidates = || {
            let first = witness.into_iter().flat_map(|it| self.mappers.mappings_of(it.pid));
            let all = first.chain(self.mappers.all_mappings());
            all.filter(|(_, mapping)| mapping.is_aligned() && mapping.regions.contains(region))
        };
        let mut pays = |process: &Process| {
            let look_up = || {
                let membership = Membership::parse(&read_text(process.path("cgroup")).ok()?);
                self.backend.cgroups.charged_inode(&membership)
            };
            charge == Charge::Unaccounted
                || cgroups.entry(process.pid()).or_insert_with(look_up).map(Charge::Cgroup)
                    == Some(charge)
        };
        let payer = candidates().find(|(process, _)| pays(process));
        payer.or_else(|| candidates().next().filter(|_| request.may_move_charge))
    }

    /// Returns the number of page tables that were replaced. `regions` are in order.
    pub(super) fn remap(&mut self, regions: &[Region]) -> Result<u32> {
        if self.objection()?.is_some() {
            return Ok(0);
        }
        let coverage = regions.iter().zip(self.mappers.coverage(regions));
        let allowed =
            coverage.filter(|(_, it)| it.exclusion(self.kind).is_none()).map(|(&it, _)| it);
        let allowed = Vec::from_iter(allowed);
        let mut remapped = 0;
        for (process, mapping) in self.mappers.all_mappings().filter(|(_, it)| it.is_aligned()) {
            for span in runs_of(&allowed).filter_map(|run| mapping.regions.overlap(run)) {
                for sample in self.walk(process, mapping, span, usize::MAX)?.samples {
                    let at = mapping.to_virtual(sample.region);
                    // On base pages, the same call would be a promotion that nothing has admitted.
                    if !(sample.huge || self.cancel.is_cancelled())
                        && self.maps_huge_page(process, at)
                    {
                        remapped += u32::from(collapse(process, at)?.is_ok());
                    }
                }
            }
        }
        Ok(remapped)
    }

    /// A split frees nothing, so each outcome is zero.
    pub(super) fn demote(&mut self, regions: &[Region]) -> Result<Vec<ActionResult>> {
        let (cancel, objection) = (self.cancel, self.objection()?);
        let demote = |region| {
            if objection == Some(Refusal::Cancelled) {
                return Ok(Err(Refusal::Cancelled));
            }
            let outcome = retry_while_pinned(SPLIT_PAUSES, || self.split(region))?;
            self.set_huge(region, outcome.is_err_and(|refusal| refusal != Refusal::NotHuge));
            Ok(outcome.map(|()| 0))
        };
        cancel.run_batch(regions, |region| region, demote)
    }

    fn split(&self, region: Region) -> Result<Outcome<()>> {
        for (process, mapping) in
            self.mappers.mappings_over(region).filter(|(_, it)| it.is_aligned())
        {
            let at = mapping.to_virtual(region);
            let head = unless_gone(process, process.pagemap.entry(at.start()))?;
            let Some((head, frame)) = head.and_then(|entry| Some((entry, entry.frame()?))) else {
                continue;
            };
            let is_huge = || self.backend.flags.is_in_huge_page(frame);
            if !is_huge() {
                return Ok(Err(Refusal::NotHuge));
            } else if !head.is_exclusive() {
                return Ok(Err(Refusal::Shared));
            }
            // `MADV_COLD` on a part of a huge page makes the kernel split it.
            return Ok(
                match unless_gone(process, process.madvise(at, Bytes::PAGE, Advice::Cold))? {
                    Some(Err(_)) => Err(Refusal::Locked),
                    _ if is_huge() => Err(Refusal::Pinned),
                    _ => Ok(()),
                },
            );
        }
        Ok(Err(Refusal::Unmapped))
    }
}
