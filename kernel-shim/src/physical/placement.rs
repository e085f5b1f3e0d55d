//! Moves huge pages into blocks of our reserve, and maps 512 adjacent ones as a 1 GiB page.

use std::time::Instant;

use hugepaged_mmshim::abi;
use hugepaged_types::{ActionResult, Placement, Refusal, Region};

use crate::shim::{item_at, outcome_of};
use crate::{Context, Outcome, Process, Result};

pub(crate) fn place(cx: &Context<'_>, placements: &[Placement]) -> Result<Vec<ActionResult>> {
    let place_one = |placement: Placement| {
        if !may_move(cx, placement.region)? {
            return Ok(Err(Refusal::NotHuge));
        }
        let item = item_at(placement.region);
        let item = cx.shim.place(cx.process, item, placement.block, abi::PROMOTE_NO_RECLAIM)?;
        verify(cx.process, placement, outcome_of(item.status).map(|()| 0))
    };
    cx.cancel.run_batch(placements, |placement| placement.region, place_one)
}

/// As [`place`], in a guest whose host exchanges the blocks' backing instead of a copy.
/// Each outcome is the pages that the host moved.
pub(crate) fn trade(cx: &Context<'_>, placements: &[Placement]) -> Result<Vec<ActionResult>> {
    let started = Instant::now();
    let mut movable = Vec::new();
    let mut items = Vec::new();
    for &placement in placements.iter().take_while(|_| !cx.cancel.is_cancelled()) {
        let Placement { region, block } = placement;
        if may_move(cx, region)? {
            movable.push(placement);
            items.push(abi::Placement { item: item_at(region), frame: block.start().0 });
        }
    }
    let flags = abi::PROMOTE_NO_RECLAIM | abi::PLACE_TRADE;
    for batch in items.chunks_mut(abi::MAX_TRADES as usize) {
        cx.ioctl("MMSHIM_IOC_PLACE", |device, fd| device.place(fd, batch, flags))?;
    }
    let took = started.elapsed() / placements.len().max(1).try_into().unwrap_or(u32::MAX);
    let result = |&placement: &Placement| {
        let outcome = match movable.iter().position(|other| *other == placement) {
            Some(index) => {
                let item = items[index].item;
                verify(cx.process, placement, outcome_of(item.status).map(|()| item.pages))?
            }
            None if cx.cancel.is_cancelled() => Err(Refusal::Cancelled),
            None => Err(Refusal::NotHuge),
        };
        Ok(ActionResult { region: placement.region, outcome, took })
    };
    placements.iter().map(result).collect()
}

/// Only a huge page may move: placing base pages would be a promotion, which no budget has
/// allowed. A lazily freed page may not, since its copy would be dirty.
fn may_move(cx: &Context<'_>, region: Region) -> Result<bool> {
    Ok(cx.sample(region)?.is_some_and(|sample| sample.huge && sample.lazy_free == 0))
}

/// Maps the gigabyte at `head` with one PUD leaf if `gigantic`, or else with 512 PMDs.
pub(crate) fn set_gigantic(cx: &Context<'_>, head: Region, gigantic: bool) -> Result<ActionResult> {
    let started = Instant::now();
    let mut items = [item_at(head)];
    if gigantic {
        cx.ioctl("MMSHIM_IOC_ATTACH", |device, fd| device.attach(fd, &mut items))?;
    } else {
        cx.ioctl("MMSHIM_IOC_DETACH", |device, fd| device.detach(fd, &mut items))?;
    }
    let is_gigantic = cx.sample(head)?.is_some_and(|it| it.gigantic);
    let outcome = if is_gigantic == gigantic {
        Ok(0)
    } else {
        outcome_of(items[0].status).and(Err(Refusal::Unexplained))
    };
    Ok(ActionResult { region: head, outcome, took: started.elapsed() })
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
