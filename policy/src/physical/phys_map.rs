//! Where in physical memory an anchor may lie, and how many unmovable blocks it would cover.

use std::collections::BTreeSet;
use std::iter::successors;
use std::ops::Range;

use hugepaged_types::{Block, Census, GigabyteId, Node, NodeRange};

pub(super) fn overlaps(first: &Range<Block>, second: &Range<Block>) -> bool {
    first.start < second.end && second.start < first.end
}

#[derive(Debug, Default)]
pub(super) struct PhysMap {
    zones: Vec<NodeRange>,
    /// A bit for each block with an unmovable frame, with the count of those before each word.
    unmovable_blocks: Vec<(u64, u64)>,
    /// Gigabytes that are in use as a whole.
    mapped: Vec<GigabyteId>,
    claimed: Vec<GigabyteId>,
    /// Made free for an operator. Only a mapping that fills one may have it.
    kept: Vec<GigabyteId>,
}

impl PhysMap {
    pub fn new(census: &Census, claimed: &BTreeSet<GigabyteId>, kept: Vec<GigabyteId>) -> Self {
        let words =
            census.gigabytes.iter().flat_map(|gigabyte| gigabyte.unmovable_blocks).chain([0]);
        let unmovable_blocks = words.scan(0, |before, word| {
            Some((word, std::mem::replace(before, *before + u64::from(word.count_ones()))))
        });
        let numbered = (0..).map(GigabyteId).zip(&census.gigabytes);
        Self {
            zones: census.zones.clone(),
            unmovable_blocks: unmovable_blocks.collect(),
            mapped: numbered.filter(|(_, counts)| counts.is_mapped).map(|(id, _)| id).collect(),
            claimed: claimed.iter().copied().collect(),
            kept,
        }
    }

    pub fn unmovable_blocks(&self, blocks: Range<Block>) -> u64 {
        let below = |block: Block| {
            let word = usize::try_from(block.0 / 64)
                .ok()
                .and_then(|index| self.unmovable_blocks.get(index));
            let (word, before) = word.or(self.unmovable_blocks.last()).copied().unwrap_or_default();
            before + u64::from((word & !(u64::MAX << (block.0 % 64))).count_ones())
        };
        below(blocks.end) - below(blocks.start)
    }

    /// The blocks that follow an obstacle.
    pub fn starts(&self) -> impl Iterator<Item = Block> {
        let after_unmovable =
            (0..).step_by(64).zip(&self.unmovable_blocks).flat_map(|(first, &(word, _))| {
                // A clean stretch of under four blocks is not worth a try.
                let ends = word & !(word >> 1 | word >> 2 | word >> 3 | word >> 4);
                let rests = successors(Some(ends), |bits| Some(bits & bits.wrapping_sub(1)));
                rests
                    .take_while(|&bits| bits != 0)
                    .map(move |bits| Block(first + u64::from(bits.trailing_zeros()) + 1))
            });
        let whole = self.mapped.iter().chain(&self.claimed).chain(&self.kept);
        (self.zones.iter().map(|zone| zone.blocks.start))
            .chain(after_unmovable)
            .chain(whole.flat_map(|id| [id.blocks().start, id.blocks().end]))
    }

    /// `is_own` is asked about each 1 GiB page in the way, by its first block.
    pub fn admits(&self, node: Node, blocks: Range<Block>, is_own: impl Fn(Block) -> bool) -> bool {
        let contains = |outer: &Range<Block>, inner: &Range<Block>| {
            outer.start <= inner.start && inner.end <= outer.end
        };
        self.zones.iter().any(|zone| zone.node == node && contains(&zone.blocks, &blocks))
            && self.unmovable_blocks(blocks.clone()) * 4 <= (blocks.end.0 - blocks.start.0) * 3
            && touched(&self.claimed, &blocks).is_empty()
            && touched(&self.mapped, &blocks).iter().all(|id| is_own(id.block(0)))
            && touched(&self.kept, &blocks).iter().all(|id| contains(&blocks, &id.blocks()))
    }
}

fn touched<'a>(sorted: &'a [GigabyteId], blocks: &Range<Block>) -> &'a [GigabyteId] {
    let start = sorted.partition_point(|id| id.blocks().end <= blocks.start);
    &sorted[start..sorted.partition_point(|id| id.blocks().start < blocks.end)]
}
