//! Gives each large mapping a stretch of physical memory of its own (sections 3.2 and 3.4 of
//! Translation Ranger).

use std::collections::BTreeMap;
use std::ops::Range;

use hugepaged_types::{Block, PAGES_PER_REGION, ProcessId};

use super::phys_map::{PhysMap, overlaps};
use crate::model::{Anchor, GIGABYTE, Mapping, Offset};

/// Bounds the work of placing an anchor. Past it, only a larger mapping gets an anchor.
const MAX_ANCHORS: usize = 4096;
/// A block with an unmovable frame breaks the run for good, so it costs more than moving one does.
const UNMOVABLE_COST: u64 = 8 * PAGES_PER_REGION as u64;
/// For each gigabyte that could have been one page.
const MISALIGNED_COST: u64 = 128 * UNMOVABLE_COST;

/// All anchors, by their first blocks. No two overlap.
#[derive(Clone, Debug, Default)]
pub(super) struct Anchors(BTreeMap<Block, Anchor>);

impl Anchors {
    pub fn iter(&self) -> impl Iterator<Item = &Anchor> {
        self.0.values()
    }

    pub fn retain(&mut self, keep: impl Fn(ProcessId) -> bool) {
        self.0.retain(|_, anchor| keep(anchor.owner));
    }

    pub fn within(&self, blocks: Range<Block>) -> impl Iterator<Item = &Anchor> {
        let below_end = self.0.range(..blocks.end).rev().map(|(_, anchor)| anchor);
        below_end.take_while(move |anchor| overlaps(&anchor.blocks(), &blocks))
    }

    /// Makes the owner's anchors follow its mappings, which are in address order. Those that
    /// `is_old` refuses get no new one.
    pub fn reconcile(
        &mut self,
        owner: ProcessId,
        mappings: &[Mapping],
        is_old: impl Fn(&Mapping) -> bool,
        map: &PhysMap,
    ) {
        let earlier: Vec<Anchor> = self.iter().filter(|a| a.owner == owner).copied().collect();
        self.retain(|other| other != owner);

        // Each first keeps what it had, so that none takes the place of one yet to come.
        let mut claims = Vec::new();
        for mapping in mappings {
            let Some(wanted) = Anchor::wanted_by(owner, mapping) else { continue };
            let parts = earlier.iter().filter(|old| old.node == wanted.node).filter_map(|old| {
                Anchor { span: old.span.overlap(wanted.span)?, ..wanted }.at(old.offset())
            });
            let kept = parts.max_by_key(|part| part.span.length());
            self.0.extend(kept.map(|kept| (kept.first, kept)));
            if kept.map_or_else(|| is_old(mapping), |kept| kept.span != wanted.span) {
                claims.push((wanted, kept, mapping));
            }
        }
        claims.sort_by_key(|(wanted, ..)| std::cmp::Reverse(wanted.span.length()));
        for (wanted, kept, mapping) in claims {
            // A larger one may have taken its place by now.
            let kept = kept.filter(|kept| self.0.get(&kept.first) == Some(kept));
            kept.iter().for_each(|kept| _ = self.0.remove(&kept.first));
            let grown = kept.and_then(|kept| wanted.at(kept.offset())).filter(|grown| {
                map.admits(grown.node, grown.blocks(), |leaf| has_leaf(mapping, grown, leaf))
                    && self.within(grown.blocks()).all(|a| a.span.length() < grown.span.length())
            });
            if let Some(anchor) = grown.or_else(|| self.find_room(wanted, mapping, map)).or(kept) {
                self.insert(anchor);
            }
        }
    }

    pub fn evict(&mut self, blocks: Range<Block>) {
        let evicted: Vec<Block> = self.within(blocks).map(|anchor| anchor.first).collect();
        evicted.iter().for_each(|first| _ = self.0.remove(first));
    }

    fn insert(&mut self, anchor: Anchor) {
        self.evict(anchor.blocks());
        self.0.insert(anchor.first, anchor);
        if self.0.len() > MAX_ANCHORS {
            let smallest = self.iter().min_by_key(|anchor| anchor.span.length()).copied();
            smallest.iter().for_each(|smallest| _ = self.0.remove(&smallest.first));
        }
    }

    /// Places an anchor between the others if it fits, and otherwise over the smallest ones.
    fn find_room(&self, wanted: Anchor, mapping: &Mapping, map: &PhysMap) -> Option<Anchor> {
        let lengths = self.iter().map(|anchor| anchor.span.length());
        let mut evictable: Vec<u64> =
            lengths.filter(|&length| length < wanted.span.length()).chain([0]).collect();
        evictable.sort_unstable();
        evictable.dedup();
        let fit = |&length: &u64| self.best_fit(wanted, length, mapping, map);
        fit(&0).or_else(|| fit(evictable.get(evictable.partition_point(|l| fit(l).is_none()))?))
    }

    /// The first of the cheapest places that overlap no anchor longer than `evictable`.
    fn best_fit(
        &self,
        wanted: Anchor,
        evictable: u64,
        mapping: &Mapping,
        map: &PhysMap,
    ) -> Option<Anchor> {
        let span = wanted.span;
        let gigabytes = (span.end.0 / GIGABYTE).saturating_sub(span.start.0.div_ceil(GIGABYTE));
        // A small saving is not worth a place that splits the free stretches.
        let in_place =
            |offset| mapping.offsets.get(&offset).filter(|&&pages| pages * 8 >= mapping.pages);

        let starts = map.starts().chain(self.iter().map(|anchor| anchor.blocks().end));
        let offsets = starts.map(|start| Offset::between(span.start, start)).flat_map(|offset| {
            let aligned = Offset(offset.0 + (-offset.0).rem_euclid(GIGABYTE.cast_signed()));
            [offset].into_iter().chain((gigabytes > 0).then_some(aligned))
        });
        let places = offsets.chain(mapping.offsets.keys().copied()).filter_map(|o| wanted.at(o));
        let fits = places.filter(|place| {
            self.within(place.blocks()).all(|other| other.span.length() <= evictable)
                && map.admits(place.node, place.blocks(), |leaf| has_leaf(mapping, place, leaf))
        });
        fits.min_by_key(|place| {
            let to_move = mapping.pages.saturating_sub(*in_place(place.offset()).unwrap_or(&0));
            let misaligned = if place.is_gigabyte_aligned() { 0 } else { gigabytes };
            let flaws = map.unmovable_blocks(place.blocks()) * UNMOVABLE_COST
                + misaligned * MISALIGNED_COST;
            (to_move + flaws, place.first)
        })
    }
}

/// Whether the 1 GiB page that starts there is the mapping's own, and in its place.
fn has_leaf(mapping: &Mapping, anchor: &Anchor, leaf: Block) -> bool {
    mapping.leaves.get(&leaf) == Some(&anchor.offset())
}

#[cfg(test)]
mod tests;
