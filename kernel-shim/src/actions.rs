//! Batches that change pages. An order is as old as the last sample, so each region is looked at
//! just before its action, and success is what the page tables show afterwards.

use std::path::Path;
use std::time::{Duration, Instant};

use hugepaged_types::{
    ActionResult, Destination, NodeSet, PAGES_PER_REGION, Placement, PromotionRequest, Refusal,
    Region, RegionSample, VmaExclusion, ZeroCount,
};

use crate::backend::needs_shim;
use crate::nodes::{self, PagesByNode};
use crate::paging::{Paging, Placing};
use crate::sampling::Detail;
use crate::{Backend, Cancel, Error, Result, Target, host};

type Outcome = Result<u16, Refusal>;

/// Cancels the rest of a batch after trouble that they would only repeat, so that the engine hears
/// of it first.
pub(crate) fn each<T: Copy>(
    items: &[T],
    region_of: fn(T) -> Region,
    cancel: &Cancel,
    act: impl Fn(T) -> Result<Outcome>,
) -> Result<Vec<ActionResult>> {
    let mut results = Vec::with_capacity(items.len());
    let mut is_cut_short = false;
    for &item in items {
        let started = Instant::now();
        let outcome = match (!is_cut_short && !cancel.is_cancelled()).then(|| act(item)) {
            Some(Ok(outcome)) => outcome,
            Some(Err(error)) if results.is_empty() => return Err(error),
            // What was done must still be reported. The next request meets the error again.
            Some(Err(_)) | None => Err(Refusal::Cancelled),
        };
        let result = ActionResult { region: region_of(item), outcome, took: started.elapsed() };
        is_cut_short |= result.stalled()
            || matches!(
                outcome,
                Err(Refusal::Cancelled
                    | Refusal::NoHugePageFree
                    | Refusal::CgroupFull
                    | Refusal::NotHeld)
            );
        results.push(result);
    }
    Ok(results)
}

impl Backend {
    fn paging(&self) -> Result<&dyn Paging> {
        self.paging
            .as_deref()
            .ok_or_else(|| Error::Unsupported("this kernel does not let us change pages".into()))
    }

    fn placing(&self) -> Result<&dyn Placing> {
        self.placing.as_deref().ok_or_else(needs_shim)
    }

    fn look(&self, target: &Target, region: Region) -> Result<Option<RegionSample>> {
        let sample = self.read(target, &[region], Detail::Exact)?.pop();
        target.ensure_alive()?;
        Ok(sample)
    }

    pub(crate) fn promote(
        &self,
        target: &Target,
        orders: &[PromotionRequest],
        cancel: &Cancel,
    ) -> Result<Vec<ActionResult>> {
        let full_nodes = self
            .topology
            .has_several_nodes()
            .then(|| host::full_nodes(Path::new("/")))
            .transpose()?;
        each(orders, |it| it.region, cancel, |order| self.promote_one(target, order, full_nodes))
    }

    /// `full_nodes` is `None` on a host with one node.
    fn promote_one(
        &self,
        target: &Target,
        order: PromotionRequest,
        full_nodes: Option<NodeSet>,
    ) -> Result<Outcome> {
        let look = || self.look(target, order.region);
        let holes = match admit_promotion(look()?, order) {
            Ok(holes) => holes,
            refused => return Ok(refused),
        };
        let mut pages = PagesByNode::new();
        // A block of our reserve evicts nothing.
        if let Some(full_nodes) = full_nodes.filter(|_| !matches!(order.site, Destination::Held(_)))
        {
            pages = nodes::pages_by_node(target, order.region)?;
            if nodes::may_land_on(&pages, full_nodes) {
                return Ok(Err(Refusal::NodeFull));
            }
        }
        Ok(match self.paging()?.promote(target, order, &pages)? {
            Ok(filled) if look()?.is_some_and(|sample| sample.huge) => Ok(filled.unwrap_or(holes)),
            Ok(_) | Err(Refusal::Unexplained) if self.footprint(target)?.thp_disabled => {
                Err(Refusal::ThpDisabled)
            }
            Ok(_) | Err(Refusal::Unexplained) => {
                target.layout.smaps.forget();
                self.layout(target, Duration::ZERO)?;
                admit_promotion(look()?, order).and(Err(Refusal::Unexplained))
            }
            Err(refusal) => Err(refusal),
        })
    }

    pub(crate) fn place(
        &self,
        target: &Target,
        placements: &[Placement],
        cancel: &Cancel,
    ) -> Result<Vec<ActionResult>> {
        let place = |placement: Placement| {
            if !self.is_huge(target, placement.region)? {
                return Ok(Err(Refusal::NotHuge));
            }
            confirm_placement(
                target,
                placement,
                self.placing()?.place(target, placement)?.map(|()| 0),
            )
        };
        each(placements, |placement| placement.region, cancel, place)
    }

    pub(crate) fn trade(
        &self,
        target: &Target,
        placements: &[Placement],
        cancel: &Cancel,
    ) -> Result<Vec<ActionResult>> {
        let (started, mut admitted) = (Instant::now(), Vec::new());
        for &placement in placements.iter().filter(|_| !cancel.is_cancelled()) {
            admitted.extend(self.is_huge(target, placement.region)?.then_some(placement));
        }
        let answers = self.placing()?.trade(target, &admitted)?;
        let took = started.elapsed() / placements.len().max(1).try_into().unwrap_or(u32::MAX);
        let conclude = |&placement: &Placement| {
            let outcome = match admitted.iter().position(|other| *other == placement) {
                Some(index) => confirm_placement(target, placement, answers[index])?,
                None if cancel.is_cancelled() => Err(Refusal::Cancelled),
                None => Err(Refusal::NotHuge),
            };
            Ok(ActionResult { region: placement.region, outcome, took })
        };
        placements.iter().map(conclude).collect()
    }

    /// Placing base pages would be a promotion, which no budget has allowed. A copy of a lazily
    /// freed page would be dirty.
    fn is_huge(&self, target: &Target, region: Region) -> Result<bool> {
        Ok(self.look(target, region)?.is_some_and(|it| it.huge && it.lazy_free == 0))
    }

    pub(crate) fn set_leaf(
        &self,
        target: &Target,
        head: Region,
        gigantic: bool,
    ) -> Result<ActionResult> {
        let (started, placing) = (Instant::now(), self.placing()?);
        target.ensure_alive()?;
        let answer =
            if gigantic { placing.attach(target, head) } else { placing.detach(target, head) }?;
        let is_now = self.look(target, head)?.is_some_and(|sample| sample.gigantic);
        let outcome =
            if is_now == gigantic { Ok(0) } else { answer.and(Err(Refusal::Unexplained)) };
        Ok(ActionResult { region: head, outcome, took: started.elapsed() })
    }

    pub(crate) fn count_zeroes(
        &self,
        target: &Target,
        regions: &[Region],
        is_exact: bool,
        cancel: &Cancel,
    ) -> Result<Vec<ZeroCount>> {
        let count = |region| match self.admit_split(target, region)? {
            Ok(()) if is_exact => self.paging()?.count_all_zeroes(target, region),
            Ok(()) => self.paging()?.count_zeroes(target, region),
            Err(refusal) => Ok(Err(refusal)),
        };
        let results = each(regions, |region| region, cancel, count)?;
        Ok(results
            .iter()
            .map(|result| ZeroCount { region: result.region, pages: result.outcome })
            .collect())
    }

    pub(crate) fn demote(
        &self,
        target: &Target,
        regions: &[Region],
        cancel: &Cancel,
    ) -> Result<Vec<ActionResult>> {
        let demote = |region| {
            if let Err(refusal) = self.admit_split(target, region)? {
                return Ok(Err(refusal));
            }
            let answer = self.paging()?.demote(target, region)?;
            Ok(match self.look(target, region)? {
                // `MADV_COLD` reports success also when references keep the page whole.
                Some(RegionSample { huge: true, .. }) => answer.and(Err(Refusal::Pinned)),
                after => {
                    let holes = after.map_or(PAGES_PER_REGION, |sample| {
                        sample.holes().saturating_sub(sample.swapped + sample.lazy_free)
                    });
                    answer.map(|freed| freed.unwrap_or(holes))
                }
            })
        };
        each(regions, |region| region, cancel, demote)
    }

    /// Only a private huge page can be split, and only such a one is sure to be read without a fault.
    fn admit_split(&self, target: &Target, region: Region) -> Result<Result<(), Refusal>> {
        Ok(match self.look(target, region)? {
            None | Some(RegionSample { huge: false, .. }) => Err(Refusal::NotHuge),
            Some(RegionSample { shared: 1.., .. }) => Err(Refusal::Shared),
            Some(RegionSample {
                exclusion: Some(exclusion @ VmaExclusion::Userfaultfd), ..
            }) => Err(Refusal::Excluded(exclusion)),
            Some(RegionSample { locked: true, .. }) => Err(Refusal::Locked),
            Some(_) => Ok(()),
        })
    }
}

fn confirm_placement(target: &Target, placement: Placement, answer: Outcome) -> Result<Outcome> {
    let frame = target.pagemap.entry(placement.region.start())?.frame();
    Ok(if frame == Some(placement.block.start()) {
        answer.or(Ok(0))
    } else {
        answer.and(Err(Refusal::Pinned))
    })
}

/// Whether a region is as its order assumed. Returns its holes.
fn admit_promotion(sample: Option<RegionSample>, order: PromotionRequest) -> Outcome {
    match sample.ok_or(Refusal::Unmapped)? {
        RegionSample { huge: true, .. } => Err(Refusal::AlreadyHuge),
        RegionSample { exclusion: Some(exclusion), .. } => Err(Refusal::Excluded(exclusion)),
        RegionSample { shared: 1.., .. } => Err(Refusal::Shared),
        RegionSample { swapped: 1.., .. } => Err(Refusal::Swapped),
        RegionSample { lazy_free: 1.., .. } => Err(Refusal::LazyFree),
        sample if sample.holes() > order.max_holes => Err(Refusal::TooSparse),
        sample => Ok(sample.holes()),
    }
}
