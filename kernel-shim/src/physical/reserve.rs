//! Our reserve of free 2 MiB blocks. The kernel takes them back under memory pressure, and when the
//! backend is dropped.

use std::ops::Range;

use hugepaged_mmshim::abi;
use hugepaged_types::{
    Bytes, EvacuationStep, GigabyteId, Node, REGIONS_PER_GIGABYTE, ReservedBlocks, StepResult,
};

use crate::shim::outcome_of;
use crate::{Error, Result, Shim};

const ALL_BLOCKS: Range<u16> = 0..REGIONS_PER_GIGABYTE;

fn frames_of(gigabyte: GigabyteId, blocks: Range<u16>) -> Range<u64> {
    gigabyte.block(blocks.start).start().0..gigabyte.block(blocks.end).start().0
}

fn reserved_blocks(blocks: abi::Blocks) -> ReservedBlocks {
    ReservedBlocks { held: blocks.held, zeroed: blocks.zeroed }
}

pub(crate) fn evacuate(shim: &Shim, step: &EvacuationStep) -> Result<StepResult> {
    let frames = frames_of(step.source, step.blocks.clone());
    let targets: Vec<u32> = step.targets.iter().map(|target| target.0).collect();
    let max_copied = step.max_copied.whole_pages().try_into().unwrap_or(u32::MAX);
    let drop_clean = if step.drop_cache { abi::EVACUATE_DROP_CLEAN } else { 0 };
    let trade = if step.trade { abi::EVACUATE_TRADE } else { 0 };
    let done = shim.device()?.evacuate(frames, &targets, max_copied, drop_clean | trade);
    let done = done.map_err(Error::call("MMSHIM_IOC_EVACUATE"))?;
    Ok(StepResult {
        copied: Bytes::pages(done.copied),
        dropped: Bytes::pages(done.dropped),
        held: done.held,
        obstacle: outcome_of(done.status).err(),
    })
}

pub(crate) fn zero(shim: &Shim, gigabyte: GigabyteId, blocks: u16) -> Result<ReservedBlocks> {
    let done = shim.device()?.zero(frames_of(gigabyte, ALL_BLOCKS), blocks.into());
    done.map(reserved_blocks).map_err(Error::call("MMSHIM_IOC_ZERO"))
}

pub(crate) fn release(shim: &Shim, gigabyte: GigabyteId) -> Result<ReservedBlocks> {
    let done = shim.device()?.release(frames_of(gigabyte, ALL_BLOCKS));
    done.map(reserved_blocks).map_err(Error::call("MMSHIM_IOC_RELEASE"))
}

/// Moves the node's number of loose blocks towards `blocks`, and zeroes up to `zero` of them.
pub(crate) fn resize(shim: &Shim, node: Node, blocks: u16, zero: u16) -> Result<ReservedBlocks> {
    let done = shim.device()?.reserve(node.0.into(), blocks.into(), zero.into());
    let done = done.map_err(Error::call("MMSHIM_IOC_RESERVE"))?;
    let [held, zeroed] = [done.held, done.zeroed].map(|n| n.try_into().unwrap_or(u16::MAX));
    Ok(ReservedBlocks { held, zeroed })
}
