//! Zeroes a guest's free memory, so that its host can take the pages back.

use hugepaged_types::{Block, Bytes, Frame, FreePagesZeroed};

use crate::{Error, Result, Shim};

pub(crate) fn zero(shim: &Shim, from: Block, blocks: u16) -> Result<FreePagesZeroed> {
    let done = shim.device()?.scrub(from.start().0, blocks.into());
    let done = done.map_err(Error::call("MMSHIM_IOC_SCRUB"))?;
    Ok(FreePagesZeroed {
        next: (done.next > 0).then_some(Block::containing(Frame(done.next))),
        examined: Bytes::regions(done.blocks),
        cleared: Bytes::pages(done.cleared),
    })
}
