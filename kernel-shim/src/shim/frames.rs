//! Physical memory on the patched kernel.

use std::ops::Range;

use hugepaged_mmshim::abi;
use hugepaged_types::{
    Bytes, EvacuationStep, Gigabyte, GigabyteId, Node, REGIONS_PER_GIGABYTE, ReservedBlocks,
    StepResult,
};

use super::{Shim, check};
use crate::frames::{Frames, Reserving};
use crate::{Error, Result};

const WHOLE: Range<u16> = 0..REGIONS_PER_GIGABYTE;

fn frames_of(gigabyte: GigabyteId, blocks: Range<u16>) -> Range<u64> {
    gigabyte.block(blocks.start).start().0..gigabyte.block(blocks.end).start().0
}

fn holding_of(blocks: abi::Blocks) -> ReservedBlocks {
    ReservedBlocks { held: blocks.held, zeroed: blocks.zeroed }
}

impl Frames for Shim {
    fn gigabytes(&self) -> Result<Vec<Gigabyte>> {
        let counts = self.0.gigabytes().map_err(Error::call("MMSHIM_IOC_FRAMES"))?;
        let gigabyte = |counts: &abi::Gigabyte| Gigabyte {
            node: counts.node.try_into().ok().map(Node),
            free: Bytes::pages(counts.free),
            movable: Bytes::pages(counts.movable),
            unmovable: Bytes::pages(counts.unmovable),
            held: Bytes::pages(counts.held),
            clean: Bytes::pages(counts.clean),
            is_mapped: counts.flags & abi::GIGABYTE_MAPPED != 0,
            unmovable_blocks: counts.spoilt,
        };
        Ok(counts.iter().map(gigabyte).collect())
    }
}

impl Reserving for Shim {
    fn evacuate(&self, step: &EvacuationStep) -> Result<StepResult> {
        let targets: Vec<u32> = step.targets.iter().map(|target| target.0).collect();
        let max_copied = step.max_copied.whole_pages().try_into().unwrap_or(u32::MAX);
        let flags = if step.drop_cache { abi::EVACUATE_DROP_CLEAN } else { 0 }
            | if step.trade { abi::EVACUATE_TRADE } else { 0 };
        let done = (self.0)
            .evacuate(frames_of(step.source, step.blocks.clone()), &targets, max_copied, flags)
            .map_err(Error::call("MMSHIM_IOC_EVACUATE"))?;
        Ok(StepResult {
            copied: Bytes::pages(done.copied),
            dropped: Bytes::pages(done.dropped),
            held: done.held,
            obstacle: check(done.status).err(),
        })
    }

    fn zero(&self, gigabyte: GigabyteId, blocks: u16) -> Result<ReservedBlocks> {
        let done = self.0.zero(frames_of(gigabyte, WHOLE), blocks.into());
        done.map(holding_of).map_err(Error::call("MMSHIM_IOC_ZERO"))
    }

    fn release(&self, gigabyte: GigabyteId) -> Result<ReservedBlocks> {
        let done = self.0.release(frames_of(gigabyte, WHOLE));
        done.map(holding_of).map_err(Error::call("MMSHIM_IOC_RELEASE"))
    }

    fn stock(&self, node: Node, blocks: u16, zero: u16) -> Result<ReservedBlocks> {
        let done = self.0.reserve(node.0.into(), blocks.into(), zero.into());
        let done = done.map_err(Error::call("MMSHIM_IOC_RESERVE"))?;
        let [held, zeroed] = [done.held, done.zeroed].map(|n| n.try_into().unwrap_or(u16::MAX));
        Ok(ReservedBlocks { held, zeroed })
    }
}
