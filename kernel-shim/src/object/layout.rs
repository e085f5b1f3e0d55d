//! Where an object's pages lie in physical memory, and the moves that make them contiguous. Regions
//! are numbered by file offset, so all mappers agree on where a page belongs.

use std::collections::BTreeSet;

use hugepaged_mmshim::abi;
use hugepaged_types::{
    LayoutSlice, MoveRequest, MoveResult, ObjectKind, PAGES_PER_REGION, Region, RegionLayout, Run,
    RunLengths, Span,
};

use super::inode::Inode;
use super::mappers::{Mappers, unless_gone};
use crate::host::Topology;
use crate::physical::locate::{Extent, describe, sole_node};
use crate::physical::moves;
use crate::process::pagemap::NextOccupied;
use crate::{Cancel, ObjectMapping, Process, Result, Shim};

/// A region's frames are read from at most so many mappings.
const MAPPINGS_READ: usize = 8;

type Mapping<'a> = (&'a Process, &'a ObjectMapping);

/// An even sample, since a server's first processes often touch the least.
fn sample<'a>(mappings: impl Iterator<Item = Mapping<'a>>) -> Vec<Mapping<'a>> {
    let all = Vec::from_iter(mappings);
    all.iter().copied().step_by(all.len().div_ceil(MAPPINGS_READ).max(1)).collect()
}

/// The ranges of regions that are mapped without a gap, in order.
fn mapped_spans(mappers: &Mappers<'_>) -> Vec<Span> {
    let mut spans = Vec::from_iter(mappers.all_mappings().map(|(_, mapping)| mapping.regions));
    spans.sort_unstable_by_key(|span| span.start);
    spans.dedup_by(|next, joined| {
        let touches = next.start <= joined.end;
        if touches {
            joined.end = joined.end.max(next.end);
        }
        touches
    });
    spans
}

/// The first `limit` regions from `from` on, or some more, in which the mapping may have a page.
fn occupied((process, mapping): Mapping<'_>, from: Region, limit: usize) -> Result<Vec<Region>> {
    let Some(span) = mapping.regions.from(from) else { return Ok(Vec::new()) };
    // A region of a misaligned mapping reaches into the next virtual one.
    let spill = u16::from(!mapping.is_aligned());
    let mut rest = Span {
        start: mapping.to_virtual(span.start),
        end: mapping.to_virtual(span.end).plus(spill),
    };
    let mut found = Vec::new();
    while rest.start < rest.end && found.len() <= 2 * limit {
        let at = match process.pagemap.next_occupied(rest)? {
            NextOccupied::Found { region, .. } => region,
            NextOccupied::Unsupported => rest.start,
            NextOccupied::Nothing => break,
        };
        let last = mapping.to_object(at);
        found.extend((last.0.saturating_sub(spill.into())..=last.0).map(Region));
        rest.start = at.next();
    }
    found.retain(|&region| span.contains(region));
    Ok(found)
}

/// The pages of a region that any of these mappings maps.
fn extents(mappings: &[Mapping<'_>], region: Region) -> Result<Vec<Extent>> {
    let mut frames = [None; PAGES_PER_REGION as usize];
    for (process, mapping) in mappings {
        let entries = process.pagemap.entries_from(mapping.address_of(region));
        let Some(entries) = unless_gone(process, entries)? else { continue };
        for (frame, entry) in frames.iter_mut().zip(entries).filter(|(_, it)| it.is_file()) {
            *frame = frame.or(entry.frame());
        }
        if frames.iter().all(Option::is_some) {
            break;
        }
    }
    let numbered = (region.start().page_number()..).zip(frames);
    let run = |(page, frame): (u64, Option<_>)| Some(Run { page, frame: frame?, pages: 1 });
    Ok(numbered.filter_map(run).map(|run| Extent { run, is_shared: false }).collect())
}

pub(super) fn locate(
    mappers: &Mappers<'_>,
    topology: &Topology,
    from: Region,
    limit: usize,
) -> Result<LayoutSlice> {
    let spans = mapped_spans(mappers);
    let mut candidates = BTreeSet::new();
    for mapping in sample(mappers.all_mappings()) {
        let found = unless_gone(mapping.0, occupied(mapping, from, limit + 1))?;
        candidates.extend(found.into_iter().flatten());
    }
    let next = candidates.iter().nth(limit).copied().unwrap_or(Region::END);
    let mut slice = LayoutSlice { next, runs: RunLengths::default(), regions: Vec::new() };
    for &region in candidates.range(..next) {
        let mappings = sample(mappers.mappings_over(region));
        let extents = extents(&mappings, region)?;
        let Some(&span) = spans.iter().find(|span| span.contains(region)) else { continue };
        if extents.is_empty() {
            continue;
        }
        extents.iter().for_each(|extent| slice.runs.push(extent.run));
        let node = mappings.iter().find_map(|(process, mapping)| {
            sole_node(process, topology, mapping.to_virtual(region), |_| true).ok()?
        });
        slice.regions.push(RegionLayout { node, ..describe(region, span, &extents) });
    }
    Ok(slice)
}

/// Moves the cached pages through a window of our own, which is aligned whatever the mappers' are.
pub(super) fn move_pages(
    mappers: &Mappers<'_>,
    kind: ObjectKind,
    request: &MoveRequest,
    (ourselves, shim, cancel): (&Process, &Shim, &Cancel),
) -> Result<Vec<MoveResult>> {
    let inode = Inode::open_any(mappers.all_mappings(), kind);
    moves::run_batch(request, cancel, |region, block| {
        // Every mapping has just changed, which the next pass will show.
        let Some(inode) = &inode else { return Ok(abi::Move::default()) };
        let window = inode.window(region)?;
        let mut items = [moves::item(window.region(), block)];
        let flags = abi::MOVE_PAGE_CACHE | abi::MOVE_EVICT;
        shim.call("MMSHIM_IOC_MOVE", ourselves, |it, fd| it.move_pages(fd, &mut items, flags))?;
        Ok(items[0])
    })
}
