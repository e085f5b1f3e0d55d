//! The frames that a process's pages lie in, and so how contiguous its memory is.

use hugepaged_mmshim::abi;
use hugepaged_types::{
    Block, LayoutSlice, Node, PAGES_PER_REGION, Region, RegionLayout, RegionSample, Run,
    RunLengths, Span, VirtAddr, VmaExclusion,
};

use crate::host::Topology;
use crate::process::pagemap::Entry;
use crate::{Context, Process, Result};

/// Resident pages that are contiguous both virtually and physically.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Extent {
    pub run: Run,
    pub is_shared: bool,
}

/// The frames of about `limit` occupied regions. `None` if PFNs are hidden from us.
pub(crate) fn locate(cx: &Context<'_>, from: Region, limit: usize) -> Result<Option<LayoutSlice>> {
    let (scan, map) = cx.scanner.slice(cx.process, from, limit)?;
    let mut runs = RunLengths::default();
    let mut regions = Vec::new();
    for sample in &scan.samples {
        let Some(extents) = pagemap_extents(cx.process, sample)? else { return Ok(None) };
        extents.iter().for_each(|extent| runs.push(extent.run));
        let may_move =
            !matches!(sample.exclusion, Some(VmaExclusion::Stack | VmaExclusion::Userfaultfd));
        if may_move && let Some(range) = map.range_of(sample.region) {
            let is_private = |page: VirtAddr| {
                let after = extents.partition_point(|it| it.run.page <= page.page_number());
                extents[..after].last().is_some_and(|it| !it.is_shared)
            };
            // Only coalescing needs the node, which takes another call to find.
            let node = if cx.shim.has(abi::CAP_ANCHOR) {
                sole_node(cx.process, cx.topology, sample.region, is_private)?
            } else {
                None
            };
            let layout = describe(sample.region, range.span, &extents);
            regions.push(RegionLayout { node, gigantic: sample.gigantic, ..layout });
        }
    }
    Ok(Some(LayoutSlice { next: scan.resume.unwrap_or(Region::END), runs, regions }))
}

/// The node that holds all of a region's pages for which `counts` is true, if one does.
pub(crate) fn sole_node(
    process: &Process,
    topology: &Topology,
    region: Region,
    counts: impl Fn(VirtAddr) -> bool,
) -> Result<Option<Node>> {
    if let Some(node) = topology.only_node() {
        return Ok(Some(node));
    }
    let pages = process.page_nodes(region)?;
    let mut nodes = pages.into_iter().filter(|&(page, _)| counts(page)).map(|(_, node)| node);
    Ok(nodes.next().filter(|&first| nodes.all(|node| node == first)))
}

/// `None` if PFNs are hidden from us.
fn pagemap_extents(process: &Process, sample: &RegionSample) -> Result<Option<Vec<Extent>>> {
    let start = sample.region.start();
    let (entries, pages) = if sample.huge {
        (vec![process.pagemap.entry(start)?], PAGES_PER_REGION.into())
    } else {
        (process.pagemap.region(sample.region)?.into(), 1)
    };
    // Where nothing is shared, only the zero page is not exclusive.
    let is_resident =
        |entry: &Entry| entry.is_present() && (entry.is_exclusive() || sample.shared > 0);
    let extent = |(page, entry): (u64, Entry)| {
        let run = Run { page, frame: entry.frame()?, pages };
        Some(Extent { run, is_shared: !entry.is_exclusive() })
    };
    let numbered = (start.page_number()..).zip(entries);
    Ok(numbered.filter(|(_, entry)| is_resident(entry)).map(extent).collect())
}

/// Leaves out the node, and whether the region is part of a 1 GiB page.
pub(crate) fn describe(region: Region, mapping: Span, extents: &[Extent]) -> RegionLayout {
    let private = || extents.iter().filter(|extent| !extent.is_shared);
    let pages = |run: Run| u16::try_from(run.pages).unwrap_or(PAGES_PER_REGION);
    let is_at_own_index =
        |run: &Run| run.frame.0.abs_diff(run.page).is_multiple_of(PAGES_PER_REGION.into());
    let mut aligned: Vec<Run> =
        private().map(|extent| extent.run).filter(is_at_own_index).collect();
    aligned.sort_unstable_by_key(|run| run.frame);
    let block = |run: &Run| Block::containing(run.frame);
    let by_block = aligned.chunk_by(|first, second| block(first) == block(second));
    RegionLayout {
        region,
        mapping,
        private: private().map(|extent| pages(extent.run)).sum(),
        home: by_block
            .map(|runs| (block(&runs[0]), runs.iter().map(|&run| pages(run)).sum()))
            .max_by_key(|&(_, pages)| pages),
        node: None,
        gigantic: false,
    }
}

#[cfg(test)]
mod tests {
    use hugepaged_types::Frame;

    use super::*;

    #[test]
    fn a_regions_home_is_where_most_private_pages_lie_at_their_own_index() {
        let extent = |page: u64, frame, pages, is_shared| Extent {
            run: Run { page: 512 + page, frame: Frame(frame), pages },
            is_shared,
        };
        let extents = [
            extent(0, 3 * 512, 30, false),
            extent(30, 9 * 512 + 30, 40, false),
            extent(70, 7 * 512, 100, false),
            extent(170, 5 * 512 + 170, 200, true),
            extent(400, 3 * 512 + 400, 20, false),
        ];
        let layout = describe(Region(1), Span::single(Region(1)), &extents);
        assert_eq!((layout.private, layout.home), (190, Some((Block(3), 50))));
    }
}
