//! Batches of promotions and demotions. A request is as old as the last sample, so each region is
//! read again just before its action, and success is what the page tables show afterwards.

use std::path::Path;

use hugepaged_types::{
    ActionResult, Destination, NodeSet, PAGES_PER_REGION, PromotionRequest, Refusal, Region,
    RegionSample, VmaExclusion, ZeroCount,
};

use super::collapse_times::CollapseTimes;
use super::interleave::{self, NodeDeficits, PagesByNode};
use super::mechanism::ThpMechanism;
use crate::{Context, Error, Outcome, Result, host};

pub(crate) struct Thp(pub Option<Box<dyn ThpMechanism>>);

impl Thp {
    fn mechanism(&self) -> Result<&dyn ThpMechanism> {
        let missing = || Error::Unsupported("this kernel does not let us change pages".into());
        self.0.as_deref().ok_or_else(missing)
    }

    pub fn promote(
        &self,
        cx: &Context<'_>,
        deficits: &NodeDeficits,
        requests: &[PromotionRequest],
    ) -> Result<Vec<ActionResult>> {
        let is_numa = cx.topology.has_several_nodes();
        let full_nodes = if is_numa { Some(host::full_nodes(Path::new("/"))?) } else { None };
        let mut times = CollapseTimes::default();
        let promote = |request| self.promote_one(cx, deficits, request, full_nodes, &mut times);
        let results = cx.cancel.run_batch(requests, |request| request.region, promote)?;
        Ok(times.apply(results))
    }

    /// `full_nodes` is `None` on a host with one node.
    fn promote_one(
        &self,
        cx: &Context<'_>,
        deficits: &NodeDeficits,
        request: PromotionRequest,
        full_nodes: Option<NodeSet>,
        times: &mut CollapseTimes,
    ) -> Result<Outcome> {
        let process = cx.process;
        // This can take long, so it precedes the checks. With several nodes, it could miss the target's.
        if full_nodes.is_none() && !cx.shim.is_present() {
            times.back(request.region);
        }
        let sample = || cx.sample(request.region);
        let holes = match check_promotion(sample()?, request) {
            Ok(holes) => holes,
            refused => return Ok(refused),
        };
        let mut pages = PagesByNode::new();
        // A block of our reserve needs no reclaim, however full its node is.
        if let Some(full_nodes) = full_nodes
            && !matches!(request.site, Destination::Held(_))
        {
            pages = interleave::pages_by_node(process, request.region)?;
            if interleave::may_allocate_on(&pages, full_nodes) {
                return Ok(Err(Refusal::NodeFull));
            }
        }
        let mechanism = self.mechanism()?;
        let mut collapse = || times.time(request.region, || mechanism.collapse(process, request));
        let outcome = if mechanism.ignores_mempolicy() {
            deficits.preserve_interleave(process, request.region, &pages, collapse)?
        } else {
            collapse()?
        };
        Ok(match outcome {
            Ok(filled) if sample()?.is_some_and(|after| after.huge) => Ok(filled.unwrap_or(holes)),
            Ok(_) | Err(Refusal::Unexplained) => {
                if cx.scanner.footprints.read(process)?.thp_disabled {
                    return Ok(Err(Refusal::ThpDisabled));
                }
                // The VMA's flags may have changed since they were read.
                process.smaps.invalidate();
                cx.scanner.fresh_vma_map(process)?;
                check_promotion(sample()?, request).and(Err(Refusal::Unexplained))
            }
            Err(refusal) => Err(refusal),
        })
    }

    pub fn demote(&self, cx: &Context<'_>, regions: &[Region]) -> Result<Vec<ActionResult>> {
        let demote = |region| {
            if let Err(refusal) = check_split(cx.sample(region)?) {
                return Ok(Err(refusal));
            }
            let outcome = self.mechanism()?.split(cx.process, region)?;
            Ok(match cx.sample(region)? {
                // `MADV_COLD` reports success also when references keep the page whole.
                Some(RegionSample { huge: true, .. }) => outcome.and(Err(Refusal::Pinned)),
                after => {
                    let holes = after.map_or(PAGES_PER_REGION, |sample| {
                        sample.holes().saturating_sub(sample.swapped + sample.lazy_free)
                    });
                    outcome.map(|freed| freed.unwrap_or(holes))
                }
            })
        };
        cx.cancel.run_batch(regions, |region| region, demote)
    }

    pub fn count_zeroes(
        &self,
        cx: &Context<'_>,
        regions: &[Region],
        is_exact: bool,
    ) -> Result<Vec<ZeroCount>> {
        let count = |region| match check_split(cx.sample(region)?) {
            Ok(()) => self.mechanism()?.count_zeroes(cx.process, region, is_exact),
            Err(refusal) => Ok(Err(refusal)),
        };
        let results = cx.cancel.run_batch(regions, |region| region, count)?;
        Ok(results.iter().map(|it| ZeroCount { region: it.region, pages: it.outcome }).collect())
    }
}

/// Checks that a region is still as the request assumed, and returns its holes.
fn check_promotion(sample: Option<RegionSample>, request: PromotionRequest) -> Outcome {
    match sample.ok_or(Refusal::Unmapped)? {
        RegionSample { huge: true, .. } => Err(Refusal::AlreadyHuge),
        RegionSample { exclusion: Some(exclusion), .. } => Err(Refusal::Excluded(exclusion)),
        RegionSample { shared: 1.., .. } => Err(Refusal::Shared),
        RegionSample { swapped: 1.., .. } => Err(Refusal::Swapped),
        RegionSample { lazy_free: 1.., .. } => Err(Refusal::LazyFree),
        sample if sample.holes() > request.max_holes => Err(Refusal::TooSparse),
        sample => Ok(sample.holes()),
    }
}

/// Only a private huge page can be split, and only such a page is sure to be read without a fault.
fn check_split(sample: Option<RegionSample>) -> Outcome<()> {
    match sample {
        None | Some(RegionSample { huge: false, .. }) => Err(Refusal::NotHuge),
        Some(RegionSample { shared: 1.., .. }) => Err(Refusal::Shared),
        Some(RegionSample { exclusion: Some(exclusion @ VmaExclusion::Userfaultfd), .. }) => {
            Err(Refusal::Excluded(exclusion))
        }
        Some(RegionSample { locked: true, .. }) => Err(Refusal::Locked),
        Some(_) => Ok(()),
    }
}
