//! Huge pages for empty regions, on a stock kernel.
//!
//! `MADV_COLLAPSE` refuses a region without a page table. Reading one byte through `/proc/PID/mem`
//! maps the zero page there, and recent kernels then collapse the region into a zeroed huge page.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::time::Duration;

use hugepaged_types::{
    Access, ActionResult, Bytes, GrowthSample, PAGES_PER_REGION, Refusal, Region, RegionSample,
    VmaExclusion,
};

use super::backing;
use super::madvise::refusal_of_collapse;
use super::zero_filled::{self, open_memory};
use crate::access::sampler::Detail;
use crate::mappings::vma::VmaMap;
use crate::scratch::Scratch;
use crate::sys::Advice;
use crate::{Context, Error, Outcome, Process, Result};

/// The read would fault in whatever is mapped there, so the VMA must have been seen just now.
const VMA_MAP_MAX_AGE: Duration = Duration::from_millis(1);

pub(crate) fn probe(ourselves: &Process) -> Result<()> {
    let scratch = Scratch::new(1, 1)?.emptied()?;
    match collapse_empty(ourselves, open_memory(ourselves).as_ref(), scratch.region())? {
        Err(Refusal::Unexplained | Refusal::Unreadable) => {
            Err(Error::Unsupported("this kernel does not collapse an empty region".into()))
        }
        // A lack of memory just now does not mean that the call is unsupported.
        _ => Ok(()),
    }
}

fn collapse_empty(process: &Process, memory: Option<&File>, region: Region) -> Result<Outcome<()>> {
    let read = memory.and_then(|it| it.read_at(&mut [0], region.start().0).ok());
    if read != Some(1) {
        return Ok(Err(Refusal::Unreadable));
    }
    Ok(process.madvise(region, Bytes::REGION, Advice::Collapse)?.map_err(refusal_of_collapse))
}

/// Locked memory is left out, as its accessed bits cannot be cleared nor its huge pages split.
fn check_mapping(map: &VmaMap, region: Region) -> Outcome<()> {
    let range = map.range_of(region).ok_or(Refusal::Unmapped)?;
    match range.exclusion {
        Some(exclusion) => Err(Refusal::Excluded(exclusion)),
        None if range.locked => Err(Refusal::Locked),
        None if !range.writable => Err(Refusal::Excluded(VmaExclusion::ReadOnly)),
        None => Ok(()),
    }
}

pub(crate) fn prefault(cx: &Context<'_>, regions: &[Region]) -> Result<Vec<ActionResult>> {
    let process = cx.process;
    let memory = open_memory(process);
    let prefault = |region| {
        // Backing can take milliseconds, in which the program may arrive.
        let is_occupied = || cx.sample(region).map(|sample| sample.is_some());
        if is_occupied()? {
            return Ok(Err(Refusal::Occupied));
        }
        backing::back_next_huge_page();
        if let Err(refusal) = check_mapping(&*cx.scanner.vma_map(process, VMA_MAP_MAX_AGE)?, region)
        {
            return Ok(Err(refusal));
        }
        if is_occupied()? {
            return Ok(Err(Refusal::Occupied));
        }
        if let Err(refusal) = collapse_empty(process, memory.as_ref(), region)? {
            return Ok(Err(refusal));
        }
        if !cx.sample(region)?.is_some_and(|after| after.huge) {
            return Ok(Err(Refusal::Unexplained));
        }
        // The accessed bit is to show when the program arrives.
        _ = process.madvise(region, Bytes::REGION, Advice::Cold)?;
        Ok(Ok(0))
    };
    cx.cancel.run_batch(regions, |region| region, prefault)
}

pub(crate) fn watch(cx: &Context<'_>, regions: &[Region]) -> Result<Vec<GrowthSample>> {
    let map = cx.scanner.vma_map(cx.process, VMA_MAP_MAX_AGE)?;
    let mut occupied = cx.scanner.read(cx.process, regions, Detail::Access)?.into_iter().peekable();
    let mut memory = None;
    let mut sample = |&region: &Region| {
        let found = occupied.next_if(|sample| sample.region == region).unwrap_or_default();
        check_mapping(&map, region).ok()?;
        let RegionSample { huge, resident, access, .. } = found;
        let is_touched = matches!(access, Access::Touched(1..));
        // Reading would map a hole, and would set an accessed bit.
        let mut zeroes = None;
        if is_touched && resident == PAGES_PER_REGION {
            let memory = memory.get_or_insert_with(|| open_memory(cx.process));
            zeroes = memory.as_ref().and_then(|memory| zero_filled::sample(memory, region));
        }
        Some(GrowthSample { region, huge, resident, is_touched, zeroes })
    };
    Ok(regions.iter().filter_map(&mut sample).collect())
}
