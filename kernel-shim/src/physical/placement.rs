//! Moves huge pages into blocks of our reserve, and maps 512 adjacent ones as a 1 GiB page.

use std::sync::Arc;
use std::time::Instant;

use hugepaged_mmshim::abi;
use hugepaged_types::{ActionResult, Placement, Refusal, Region};

use crate::Result;
use crate::access::scanner::Scanner;
use crate::batch::{Cancel, Outcome, run_batch};
use crate::process::Process;
use crate::shim::{Shim, item_at, outcome_of, process_error};

pub(crate) struct Placer {
    pub shim: Shim,
    pub scanner: Arc<Scanner>,
}

impl Placer {
    pub fn place(
        &self,
        process: &Process,
        placements: &[Placement],
        cancel: &Cancel,
    ) -> Result<Vec<ActionResult>> {
        let place = |placement: Placement| {
            if !self.may_move(process, placement.region)? {
                return Ok(Err(Refusal::NotHuge));
            }
            let item = item_at(placement.region);
            let item = self.shim.place(process, item, placement.block, abi::PROMOTE_NO_RECLAIM)?;
            verify(process, placement, outcome_of(item.status).map(|()| 0))
        };
        run_batch(placements, |placement| placement.region, cancel, place)
    }

    /// As [`Self::place`], in a guest whose host exchanges the blocks' backing instead of a copy.
    /// Each outcome is the pages that the host moved.
    pub fn trade(
        &self,
        process: &Process,
        placements: &[Placement],
        cancel: &Cancel,
    ) -> Result<Vec<ActionResult>> {
        let started = Instant::now();
        let mut movable = Vec::new();
        let mut items = Vec::new();
        for &placement in placements.iter().take_while(|_| !cancel.is_cancelled()) {
            let Placement { region, block } = placement;
            if self.may_move(process, region)? {
                movable.push(placement);
                items.push(abi::Placement { item: item_at(region), frame: block.start().0 });
            }
        }
        let device = self.shim.device()?;
        let flags = abi::PROMOTE_NO_RECLAIM | abi::PLACE_TRADE;
        for batch in items.chunks_mut(abi::MAX_TRADES as usize) {
            device
                .place(process.pidfd(), batch, flags)
                .map_err(process_error("MMSHIM_IOC_PLACE"))?;
        }
        let took = started.elapsed() / placements.len().max(1).try_into().unwrap_or(u32::MAX);
        let result = |&placement: &Placement| {
            let outcome = match movable.iter().position(|other| *other == placement) {
                Some(index) => {
                    let item = items[index].item;
                    verify(process, placement, outcome_of(item.status).map(|()| item.pages))?
                }
                None if cancel.is_cancelled() => Err(Refusal::Cancelled),
                None => Err(Refusal::NotHuge),
            };
            Ok(ActionResult { region: placement.region, outcome, took })
        };
        placements.iter().map(result).collect()
    }

    /// Only a huge page may move: placing base pages would be a promotion, which no budget has
    /// allowed. A lazily freed page may not, since its copy would be dirty.
    fn may_move(&self, process: &Process, region: Region) -> Result<bool> {
        let sample = self.scanner.read_exact(process, region)?;
        Ok(sample.is_some_and(|sample| sample.huge && sample.lazy_free == 0))
    }

    /// Maps the gigabyte at `head` with one PUD leaf if `gigantic`, or else with 512 PMDs.
    pub fn set_gigantic(
        &self,
        process: &Process,
        head: Region,
        gigantic: bool,
    ) -> Result<ActionResult> {
        let started = Instant::now();
        let device = self.shim.device()?;
        process.ensure_alive()?;
        let mut items = [item_at(head)];
        if gigantic {
            device
                .attach(process.pidfd(), &mut items)
                .map_err(process_error("MMSHIM_IOC_ATTACH"))?;
        } else {
            device
                .detach(process.pidfd(), &mut items)
                .map_err(process_error("MMSHIM_IOC_DETACH"))?;
        }
        let is_gigantic = self.scanner.read_exact(process, head)?.is_some_and(|it| it.gigantic);
        let outcome = if is_gigantic == gigantic {
            Ok(0)
        } else {
            outcome_of(items[0].status).and(Err(Refusal::Unexplained))
        };
        Ok(ActionResult { region: head, outcome, took: started.elapsed() })
    }
}

/// Corrects the kernel's reported outcome by the frame that pagemap shows now.
fn verify(process: &Process, placement: Placement, reported: Outcome) -> Result<Outcome> {
    let frame = process.pagemap.entry(placement.region.start())?.frame();
    Ok(if frame == Some(placement.block.start()) {
        reported.or(Ok(0))
    } else {
        reported.and(Err(Refusal::Pinned))
    })
}
