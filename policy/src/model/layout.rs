//! Where a process's pages lie in physical memory, and the anchors where they should lie.

use std::collections::BTreeMap;
use std::ops::Range;

use hugepaged_types::{
    Block, Bytes, Node, ProcessId, REGIONS_PER_GIGABYTE, Region, RegionLayout, Span,
};

use crate::time::Time;

pub(crate) const GIGABYTE: u64 = REGIONS_PER_GIGABYTE as u64;
/// Offsets followed for each mapping. One that holds an eighth of its pages is sure to be among them.
const OFFSETS: usize = 8;

/// The physical contiguity of the whole regions of a process's anonymous mappings.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Contiguity {
    pub runs: u64,
    pub resident: Bytes,
    pub in_longest_32: Bytes,
    pub in_longest_128: Bytes,
}

/// The private pages of one mapping.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Mapping {
    pub span: Span,
    /// From its first region that has any, to its last.
    pub extent: Span,
    pub occupied: u64,
    pub pages: u64,
    /// Lower bounds on the pages that an anchor at each offset would find in place.
    pub offsets: BTreeMap<Offset, u64>,
    /// The offsets of its 1 GiB pages, by their first blocks.
    pub leaves: BTreeMap<Block, Offset>,
    pub regions_by_node: BTreeMap<Node, u64>,
}

impl Mapping {
    pub fn new(span: Span, first: Region) -> Self {
        Self { span, extent: Span::single(first), ..Self::default() }
    }

    pub fn add(&mut self, layout: &RegionLayout) {
        self.extent.end = layout.region.next();
        self.occupied += 1;
        self.pages += u64::from(layout.private);
        if let Some(node) = layout.node {
            *self.regions_by_node.entry(node).or_default() += 1;
        }
        let Some((block, pages)) = layout.home else { return };
        let offset = Offset::between(layout.region, block);
        if layout.gigantic && offset.is_gigabyte_start(layout.region) {
            self.leaves.insert(block, offset);
        }
        // Misra and Gries's count of frequent items.
        *self.offsets.entry(offset).or_default() += u64::from(pages);
        if self.offsets.len() > OFFSETS {
            let least = self.offsets.values().copied().min().unwrap_or(0);
            self.offsets.values_mut().for_each(|pages| *pages -= least);
            self.offsets.retain(|_, pages| *pages > 0);
        }
    }
}

/// The difference between a region's number and its block's.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Offset(pub i64);

impl Offset {
    pub fn between(region: Region, block: Block) -> Self {
        Self(block.0.wrapping_sub(region.0).cast_signed())
    }

    pub fn is_gigabyte_aligned(self) -> bool {
        self.0.unsigned_abs().is_multiple_of(GIGABYTE)
    }

    pub fn is_gigabyte_start(self, region: Region) -> bool {
        self.is_gigabyte_aligned() && region.0.is_multiple_of(GIGABYTE)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Anchor {
    pub owner: ProcessId,
    pub span: Span,
    pub node: Node,
    pub first: Block,
}

impl Anchor {
    pub fn block(&self, region: Region) -> Block {
        Block(self.first.0 + (region.0 - self.span.start.0))
    }

    pub fn is_gigabyte_aligned(&self) -> bool {
        self.offset().is_gigabyte_aligned()
    }

    pub fn blocks(&self) -> Range<Block> {
        self.first..self.block(self.span.end)
    }

    pub fn offset(&self) -> Offset {
        Offset::between(self.span.start, self.first)
    }

    pub fn at(self, offset: Offset) -> Option<Self> {
        Some(Self { first: Block(self.span.start.0.checked_add_signed(offset.0)?), ..self })
    }

    /// What a mapping asks for, if its pages are dense enough and nearly all on one node.
    pub fn wanted_by(owner: ProcessId, mapping: &Mapping) -> Option<Self> {
        let spans = [mapping.span, mapping.extent];
        let span = spans.into_iter().find(|span| mapping.occupied * 4 >= span.length())?;
        let mut nodes = mapping.regions_by_node.iter();
        let (&node, _) = nodes.find(|(_, regions)| **regions * 4 >= mapping.occupied * 3)?;
        Some(Self { owner, span, node, first: Block(0) })
    }
}

/// What the layout reader hands to the coalescer, and the coalescer back.
#[derive(Debug, Default)]
pub(crate) struct Layout {
    /// A copy of the plan's anchors for this process, in address order.
    pub anchors: Vec<Anchor>,
    /// The regions of the last slice that are not at their anchors. The pass waits for their moves.
    pub misplaced: BTreeMap<Region, Block>,
    /// The mappings that the last pass found. The next pass waits until the coalescer takes them.
    pub mappings: Option<Vec<Mapping>>,
    /// The coalescer wants the next pass by then.
    pub wanted_at: Option<Time>,
}

impl Layout {
    pub fn anchor_of(&self, region: Region) -> Option<&Anchor> {
        let index = self.anchors.partition_point(|anchor| anchor.span.end <= region);
        self.anchors.get(index).filter(|anchor| anchor.span.contains(region))
    }

    pub fn stop_coalescing(&mut self) {
        *self = Self { wanted_at: self.wanted_at, ..Self::default() };
    }
}
