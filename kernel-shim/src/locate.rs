//! Where a process's pages lie, and moving them to chosen frames.

use std::time::{Duration, Instant};

use hugepaged_types::{
    Block, LayoutSlice, MoveRequest, MoveResult, Node, PAGES_PER_REGION, Region, RegionLayout,
    RegionSample, Run, RunLengths, Span, VmaExclusion,
};

use crate::backend::needs_shim;
use crate::{Backend, Cancel, Result, Target};

/// A batch of moves ends early after this long, so that the process's other requests get a turn.
const BATCH_TIME: Duration = Duration::from_millis(100);

#[derive(Clone, Copy, Debug)]
pub(crate) struct Piece {
    pub run: Run,
    pub is_shared: bool,
    pub node: Option<Node>,
}

pub(crate) trait Locating: Send + Sync {
    /// The region's resident pages in address order, or `None` if their frames are hidden from us.
    fn pieces(&self, target: &Target, sample: &RegionSample) -> Result<Option<Vec<Piece>>>;
}

pub(crate) trait Moving: Send + Sync {
    fn move_region(
        &self,
        target: &Target,
        region: Region,
        block: Block,
        displaces_own: bool,
    ) -> Result<MoveResult>;
}

fn describe(sample: &RegionSample, mapping: Span, pieces: &[Piece]) -> RegionLayout {
    let private = || pieces.iter().filter(|piece| !piece.is_shared);
    let pages = |run: Run| u16::try_from(run.pages).unwrap_or(PAGES_PER_REGION);
    let is_at_own_index =
        |run: &Run| run.frame.0.abs_diff(run.page).is_multiple_of(PAGES_PER_REGION.into());
    let mut aligned: Vec<Run> = private().map(|piece| piece.run).filter(is_at_own_index).collect();
    aligned.sort_unstable_by_key(|run| run.frame);
    let block = |run: &Run| Block::containing(run.frame);
    let homes = aligned.chunk_by(|first, second| block(first) == block(second));
    let node = private().next().and_then(|piece| piece.node);
    RegionLayout {
        region: sample.region,
        mapping,
        private: private().map(|piece| pages(piece.run)).sum(),
        home: homes
            .map(|runs| (block(&runs[0]), runs.iter().map(|&run| pages(run)).sum()))
            .max_by_key(|&(_, pages)| pages),
        node: node.filter(|_| private().all(|piece| piece.node == node)),
        gigantic: sample.gigantic,
    }
}

impl Backend {
    pub(crate) fn locate(
        &self,
        target: &Target,
        from: Region,
        limit: usize,
    ) -> Result<Option<LayoutSlice>> {
        let (scan, layout) = self.slice(target, from, limit)?;
        let (mut runs, mut regions) = (RunLengths::default(), Vec::new());
        for sample in &scan.samples {
            let Some(pieces) = self.locating.pieces(target, sample)? else { return Ok(None) };
            pieces.iter().for_each(|piece| runs.push(piece.run));
            let may_move =
                !matches!(sample.exclusion, Some(VmaExclusion::Stack | VmaExclusion::Userfaultfd));
            let area = layout.area_of(sample.region).filter(|_| may_move);
            regions.extend(area.map(|area| describe(sample, area.span, &pieces)));
        }
        Ok(Some(LayoutSlice { next: scan.resume.unwrap_or(Region::END), runs, regions }))
    }

    pub(crate) fn move_pages(
        &self,
        target: &Target,
        order: &MoveRequest,
        cancel: &Cancel,
    ) -> Result<Vec<MoveResult>> {
        let (started, moving) = (Instant::now(), self.moving.as_ref().ok_or_else(needs_shim)?);
        let goes_on = |_: &_| !cancel.is_cancelled() && started.elapsed() < BATCH_TIME;
        let move_one = |&(region, block)| {
            target.ensure_alive()?;
            moving.move_region(target, region, block, order.displaces_own)
        };
        order.regions.iter().take_while(goes_on).map(move_one).collect()
    }
}

#[cfg(test)]
mod tests {
    use hugepaged_types::{Access, Frame};

    use super::*;

    #[test]
    fn a_regions_home_is_where_most_private_pages_lie_at_their_own_index() {
        let piece = |page: u64, frame, pages, is_shared| Piece {
            run: Run { page: 512 + page, frame: Frame(frame), pages },
            is_shared,
            node: Some(Node(u16::from(is_shared))),
        };
        let pieces = [
            piece(0, 3 * 512, 30, false),
            piece(30, 9 * 512 + 30, 40, false),
            piece(70, 7 * 512, 100, false),
            piece(170, 5 * 512 + 170, 200, true),
            piece(400, 3 * 512 + 400, 20, false),
        ];
        let sample = RegionSample::private(Region(1), 390, Access::NotRead);
        let layout = describe(&sample, Span::single(Region(1)), &pieces);
        assert_eq!(
            (layout.private, layout.home, layout.node),
            (190, Some((Block(3), 50)), Some(Node(0)))
        );
    }
}
