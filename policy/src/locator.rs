//! Passes over where a process's pages lie. They measure its contiguity, describe its mappings for
//! anchoring, and find the regions that are not at their anchors.

use std::collections::BTreeMap;
use std::time::Duration;

use hugepaged_types::{
    Block, Bytes, LayoutSlice, Node, Region, RegionLayout, Request, RunLengths, Span,
};

use crate::Time;
use crate::physical::anchors::{Anchor, Offset};

/// Regions in one request: reading them costs ten times what a scan does.
const SLICE_LIMIT: usize = 512;
/// A pass waits for a change to settle, and for this many times as long as the last one took.
const SETTLE: Duration = Duration::from_secs(2);
const REST_FACTOR: u32 = 50;
/// With no change in sight, it waits this many steady intervals, or this many times its cost.
const STEADY_INTERVALS: u32 = 15;
const STEADY_REST_FACTOR: u32 = 2000;
/// Offsets followed for each mapping. One that holds an eighth of its pages is sure to be among them.
const OFFSETS: usize = 8;

/// Of the whole regions of its anonymous mappings.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Contiguity {
    pub runs: u64,
    pub resident: Bytes,
    pub in_longest_32: Bytes,
    pub in_longest_128: Bytes,
}

/// The private pages of one mapping.
#[derive(Clone, Debug, PartialEq, Eq)]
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
        Self {
            span,
            extent: Span::single(first),
            occupied: 0,
            pages: 0,
            offsets: BTreeMap::new(),
            leaves: BTreeMap::new(),
            regions_by_node: BTreeMap::new(),
        }
    }

    fn add(&mut self, layout: &RegionLayout) {
        self.extent.end = layout.region.next();
        self.occupied += 1;
        self.pages += u64::from(layout.private);
        layout
            .node
            .into_iter()
            .for_each(|node| *self.regions_by_node.entry(node).or_default() += 1);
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

#[derive(Debug, Default)]
struct Pass {
    cursor: Region,
    runs: RunLengths,
    mappings: Vec<Mapping>,
    cost: Duration,
}

#[derive(Debug, Default)]
pub(crate) struct Locator {
    pub contiguity: Option<Contiguity>,
    /// A copy of the plan's, in address order.
    pub anchors: Vec<Anchor>,
    /// Of the slice just read. The pass goes on when they have been dealt with.
    pub misplaced: BTreeMap<Region, Block>,
    /// Of the pass just ended, if it is coalesced. The next begins when they have been taken.
    pub mappings: Option<Vec<Mapping>>,
    pass: Option<Box<Pass>>,
    ended_at: Option<Time>,
    cost: Duration,
    /// Its anonymous and its huge memory then.
    sizes: [Bytes; 2],
    /// The coalescer wants the next pass by then.
    pub wanted_at: Option<Time>,
}

impl Locator {
    pub fn anchor_of(&self, region: Region) -> Option<&Anchor> {
        let index = self.anchors.partition_point(|anchor| anchor.span.end <= region);
        self.anchors.get(index).filter(|anchor| anchor.span.contains(region))
    }

    pub fn anchored_block(&self, region: Region) -> Option<Block> {
        self.anchor_of(region).map(|anchor| anchor.block(region))
    }

    pub fn stop_coalescing(&mut self) {
        (self.anchors, self.misplaced, self.mappings) = Default::default();
    }

    pub fn due(&self, sizes: [Bytes; 2], steady_interval: Duration) -> Option<Time> {
        if !self.misplaced.is_empty() || self.mappings.is_some() {
            return None;
        }
        let Some(ended_at) = self.ended_at.filter(|_| self.pass.is_none()) else {
            return (self.pass.is_some() || sizes[0] >= Bytes::REGION).then_some(Time::default());
        };
        let has_changed = (self.sizes.iter().zip(sizes))
            .any(|(then, now)| then.0.abs_diff(now.0) >= Bytes::REGION.0.max(sizes[0].0 / 64));
        let rest = if has_changed {
            SETTLE.max(steady_interval / 2).max(self.cost * REST_FACTOR)
        } else {
            (steady_interval * STEADY_INTERVALS).max(self.cost * STEADY_REST_FACTOR)
        };
        self.wanted_at.into_iter().chain([ended_at + rest]).min()
    }

    pub fn request(&mut self) -> Request {
        Request::Locate { from: self.pass.get_or_insert_default().cursor, limit: SLICE_LIMIT }
    }

    /// `None` abandons the pass.
    pub fn take(
        &mut self,
        slice: Option<&LayoutSlice>,
        took: Duration,
        coalesces: bool,
        sizes: [Bytes; 2],
        now: Time,
    ) {
        let Some(mut pass) = self.pass.take() else { return };
        pass.cost += took.min(SETTLE);
        if let Some(slice) = slice {
            pass.runs.append(&slice.runs);
            pass.cursor = slice.next;
            for layout in slice.regions.iter().filter(|layout| coalesces && layout.private > 0) {
                self.note(layout, &mut pass.mappings);
            }
            if slice.next != Region::END {
                return self.pass = Some(pass);
            }
            self.mappings = coalesces.then_some(pass.mappings);
        }
        self.contiguity = slice.map(|_| Contiguity {
            runs: pass.runs.count(),
            resident: Bytes::pages(pass.runs.pages()),
            in_longest_32: Bytes::pages(pass.runs.pages_in_longest(32)),
            in_longest_128: Bytes::pages(pass.runs.pages_in_longest(128)),
        });
        (self.ended_at, self.cost, self.sizes, self.wanted_at) =
            (Some(now), pass.cost, sizes, None);
    }

    fn note(&mut self, layout: &RegionLayout, mappings: &mut Vec<Mapping>) {
        // The mapping may have changed its bounds since the last slice.
        if !mappings.last().is_some_and(|last| last.span.contains(layout.region)) {
            let end_of_last = mappings.last().map_or(Region::FIRST, |last| last.span.end);
            let span = layout.mapping.from(end_of_last).unwrap_or(layout.mapping);
            mappings.push(Mapping::new(span, layout.region));
        }
        mappings.last_mut().expect("there is one now").add(layout);

        // Pages on other nodes are there by a memory policy, or to be near their threads.
        let anchor =
            self.anchor_of(layout.region).filter(|anchor| Some(anchor.node) == layout.node);
        if let Some(block) = anchor.map(|anchor| anchor.block(layout.region))
            && !layout.gigantic
            && layout.home != Some((block, layout.private))
        {
            self.misplaced.insert(layout.region, block);
        }
    }
}
