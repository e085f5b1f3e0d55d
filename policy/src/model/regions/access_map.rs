//! HawkEye's access map: ten queues of regions by access coverage.
//!
//! The links live in the records, so that moving a region is O(1) and allocates nothing.

use super::links::{Links, Slot, TOP_BUCKET};
use super::record::RegionRecord;

#[derive(Clone, Copy, Debug, Default)]
struct Queue {
    head: Option<Slot>,
    tail: Option<Slot>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum End {
    Head,
    Tail,
}

#[derive(Debug, Default)]
pub(super) struct AccessMap {
    buckets: [Queue; TOP_BUCKET + 1],
}

impl AccessMap {
    /// The head of the highest bucket that has one.
    pub fn hottest(&self) -> Option<Slot> {
        self.buckets.iter().rev().find_map(|queue| queue.head)
    }

    /// The tail of the lowest bucket that has one.
    pub fn coldest(&self) -> Option<Slot> {
        self.buckets.iter().find_map(|queue| queue.tail)
    }

    /// From the hottest down.
    pub fn iter<'a>(
        &'a self,
        records: &'a [RegionRecord],
    ) -> impl Iterator<Item = &'a RegionRecord> {
        let next = |slot: &Slot| records[slot.index()].links.next;
        let slots = self
            .buckets
            .iter()
            .rev()
            .flat_map(move |queue| std::iter::successors(queue.head, next));
        slots.map(|slot| &records[slot.index()])
    }

    pub fn insert(&mut self, records: &mut [RegionRecord], slot: Slot, bucket: usize, end: End) {
        let queue = &mut self.buckets[bucket];
        let links = match end {
            End::Head => Links { previous: None, next: queue.head },
            End::Tail => Links { previous: queue.tail, next: None },
        };
        records[slot.index()].links = links;
        queue.join(records, links.previous, Some(slot));
        queue.join(records, Some(slot), links.next);
    }

    pub fn remove(&mut self, records: &mut [RegionRecord], slot: Slot, bucket: usize) {
        let links = records[slot.index()].links;
        self.buckets[bucket].join(records, links.previous, links.next);
    }
}

impl Queue {
    /// Makes two slots neighbours. `None` stands for an end of the queue.
    fn join(&mut self, records: &mut [RegionRecord], first: Option<Slot>, second: Option<Slot>) {
        match first {
            Some(slot) => records[slot.index()].links.next = second,
            None => self.head = second,
        }
        match second {
            Some(slot) => records[slot.index()].links.previous = first,
            None => self.tail = first,
        }
    }
}
