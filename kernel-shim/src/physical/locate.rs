//! The frames that a process's pages lie in, and so how contiguous its memory is.

use hugepaged_mmshim::abi;
use hugepaged_types::{
    Block, Frame, LayoutSlice, Node, PAGES_PER_REGION, Region, RegionLayout, RegionSample, Run,
    RunLengths, Span, VirtAddr, VmaExclusion,
};

use crate::process::pagemap::Entry;
use crate::{Context, Process, Result};

/// Resident pages that are contiguous both virtually and physically.
#[derive(Clone, Copy, Debug)]
struct Extent {
    run: Run,
    is_shared: bool,
    node: Option<Node>,
}

/// The frames of about `limit` occupied regions. `None` if PFNs are hidden from us.
pub(crate) fn locate(cx: &Context<'_>, from: Region, limit: usize) -> Result<Option<LayoutSlice>> {
    let (scan, map) = cx.scanner.slice(cx.process, from, limit)?;
    let mut runs = RunLengths::default();
    let mut regions = Vec::new();
    for sample in &scan.samples {
        let extents = if cx.shim.is_present() {
            Some(shim_extents(cx, sample)?)
        } else {
            pagemap_extents(cx.process, sample)?
        };
        let Some(extents) = extents else { return Ok(None) };
        extents.iter().for_each(|extent| runs.push(extent.run));
        let may_move =
            !matches!(sample.exclusion, Some(VmaExclusion::Stack | VmaExclusion::Userfaultfd));
        if may_move && let Some(range) = map.range_of(sample.region) {
            regions.push(describe(sample, range.span, &extents));
        }
    }
    Ok(Some(LayoutSlice { next: scan.resume.unwrap_or(Region::END), runs, regions }))
}

fn shim_extents(cx: &Context<'_>, sample: &RegionSample) -> Result<Vec<Extent>> {
    let mut cursor = sample.region.start();
    let end = sample.region.next().start();
    let limit = if sample.huge { 1 } else { PAGES_PER_REGION.into() };
    let mut extents = Vec::new();
    while cursor < end {
        let (runs, next) = cx.ioctl("MMSHIM_IOC_RUNS", |it, fd| it.runs(fd, cursor..end, limit))?;
        extents.extend(runs.iter().map(|run| Extent {
            run: Run {
                page: VirtAddr(run.addr).page_number(),
                frame: Frame(run.frame),
                pages: run.pages.into(),
            },
            is_shared: run.flags & abi::RUN_SHARED != 0,
            node: run.node.try_into().ok().map(Node),
        }));
        cursor = next;
    }
    Ok(extents)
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
        Some(Extent { run, is_shared: !entry.is_exclusive(), node: None })
    };
    let numbered = (start.page_number()..).zip(entries);
    Ok(numbered.filter(|(_, entry)| is_resident(entry)).map(extent).collect())
}

fn describe(sample: &RegionSample, mapping: Span, extents: &[Extent]) -> RegionLayout {
    let private = || extents.iter().filter(|extent| !extent.is_shared);
    let pages = |run: Run| u16::try_from(run.pages).unwrap_or(PAGES_PER_REGION);
    let is_at_own_index =
        |run: &Run| run.frame.0.abs_diff(run.page).is_multiple_of(PAGES_PER_REGION.into());
    let mut aligned: Vec<Run> =
        private().map(|extent| extent.run).filter(is_at_own_index).collect();
    aligned.sort_unstable_by_key(|run| run.frame);
    let block = |run: &Run| Block::containing(run.frame);
    let by_block = aligned.chunk_by(|first, second| block(first) == block(second));
    let first_node = private().next().and_then(|extent| extent.node);
    let is_on_one_node = private().all(|extent| extent.node == first_node);
    RegionLayout {
        region: sample.region,
        mapping,
        private: private().map(|extent| pages(extent.run)).sum(),
        home: by_block
            .map(|runs| (block(&runs[0]), runs.iter().map(|&run| pages(run)).sum()))
            .max_by_key(|&(_, pages)| pages),
        node: if is_on_one_node { first_node } else { None },
        gigantic: sample.gigantic,
    }
}

#[cfg(test)]
mod tests {
    use hugepaged_types::Access;

    use super::*;

    #[test]
    fn a_regions_home_is_where_most_private_pages_lie_at_their_own_index() {
        let extent = |page: u64, frame, pages, is_shared| Extent {
            run: Run { page: 512 + page, frame: Frame(frame), pages },
            is_shared,
            node: Some(Node(u16::from(is_shared))),
        };
        let extents = [
            extent(0, 3 * 512, 30, false),
            extent(30, 9 * 512 + 30, 40, false),
            extent(70, 7 * 512, 100, false),
            extent(170, 5 * 512 + 170, 200, true),
            extent(400, 3 * 512 + 400, 20, false),
        ];
        let sample = RegionSample::private(Region(1), 390, Access::NotRead);
        let layout = describe(&sample, Span::single(Region(1)), &extents);
        assert_eq!(
            (layout.private, layout.home, layout.node),
            (190, Some((Block(3), 50)), Some(Node(0)))
        );
    }
}
