//! Moves or exchanges base pages into chosen frames, which makes a process's memory contiguous.

use std::time::{Duration, Instant};

use hugepaged_mmshim::abi;
use hugepaged_types::{MoveRequest, MoveResult, PAGES_PER_REGION};

use crate::{Context, Result};

/// A batch of moves ends early after this long, so that the process's other requests get a turn.
const BATCH_TIME: Duration = Duration::from_millis(100);

pub(crate) fn move_pages(cx: &Context<'_>, request: &MoveRequest) -> Result<Vec<MoveResult>> {
    let started = Instant::now();
    let own = if request.displaces_own { abi::MOVE_EXCHANGE_OWN } else { 0 };
    let flags = abi::MOVE_EXCHANGE | abi::MOVE_EVICT | own;
    let mut results = Vec::new();
    for &(region, block) in &request.regions {
        if cx.cancel.is_cancelled() || started.elapsed() >= BATCH_TIME {
            break;
        }
        let mut items = [abi::Move {
            addr: region.start().0,
            frame: block.start().0,
            nr_pages: PAGES_PER_REGION,
            ..Default::default()
        }];
        cx.ioctl("MMSHIM_IOC_MOVE", |device, fd| device.move_pages(fd, &mut items, flags))?;
        let [item] = items;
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
