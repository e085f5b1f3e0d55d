//! Moves or exchanges pages into chosen frames, which makes a mapping contiguous.

use std::ops::Range;
use std::time::{Duration, Instant};

use hugepaged_mmshim::abi;
use hugepaged_types::{Block, MoveRequest, MoveResult, PAGES_PER_REGION, Region};

use crate::{Cancel, Context, Error, Result, Shim};

/// A batch of moves ends early after this long, so that the process's other requests get a turn.
const BATCH_TIME: Duration = Duration::from_millis(100);

pub(crate) fn move_pages(cx: &Context<'_>, request: &MoveRequest) -> Result<Vec<MoveResult>> {
    let own = if request.displaces_own { abi::MOVE_EXCHANGE_OWN } else { 0 };
    let flags = abi::MOVE_EXCHANGE | abi::MOVE_EVICT | own;
    run_batch(request, cx.cancel, |region, block| {
        let mut items = [item(region, block)];
        cx.ioctl("MMSHIM_IOC_MOVE", |device, fd| device.move_pages(fd, &mut items, flags))?;
        Ok(items[0])
    })
}

pub(crate) fn item(region: Region, block: Block) -> abi::Move {
    let (addr, frame) = (region.start().0, block.start().0);
    abi::Move { addr, frame, nr_pages: PAGES_PER_REGION, ..Default::default() }
}

pub(crate) fn run_batch(
    request: &MoveRequest,
    cancel: &Cancel,
    move_region: impl Fn(Region, Block) -> Result<abi::Move>,
) -> Result<Vec<MoveResult>> {
    let started = Instant::now();
    let mut results = Vec::new();
    for &(region, block) in &request.regions {
        if cancel.is_cancelled() || started.elapsed() >= BATCH_TIME {
            break;
        }
        let item = move_region(region, block)?;
        results.push(MoveResult {
            region,
            moved: item.moved,
            exchanged: item.exchanged,
            displaced: item.displaced,
            evicted: item.evicted,
            pinned: item.pinned,
            unmovable: item.unmovable,
            busy: item.busy,
            shared: item.shared,
            occupied: item.occupied,
        });
    }
    Ok(results)
}

pub(crate) fn anchor(shim: &Shim, blocks: &[Range<Block>]) -> Result<()> {
    shim.device()?.anchor(blocks).map_err(Error::call("MMSHIM_IOC_ANCHOR"))
}
