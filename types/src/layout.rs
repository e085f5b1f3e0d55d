//! Where a process's pages lie, and the moves that change that.

use crate::{Block, Frame, Node, Region, Span};

/// Pages that follow each other both in the address space and in physical memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Run {
    /// The number of the first virtual page.
    pub page: u64,
    pub frame: Frame,
    pub pages: u64,
}

/// Summarises runs in constant space. Runs must come in address order, and adjacent ones are
/// joined.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct RunLengths {
    /// The first and last runs may continue in the neighbouring slices.
    pub first: Option<Run>,
    pub last: Option<Run>,
    /// The number of runs between `first` and `last`.
    pub between: u64,
    pub pages: u64,
    /// The lengths of the longest runs between `first` and `last`, in descending order.
    pub longest: Vec<u64>,
}

impl RunLengths {
    pub const KEPT: usize = 128;

    pub fn push(&mut self, run: Run) {
        self.pages += run.pages;
        let Some(first) = &mut self.first else {
            self.first = Some(run);
            return;
        };
        let open = self.last.as_mut().unwrap_or(first);
        if (open.page + open.pages, open.frame.0 + open.pages) == (run.page, run.frame.0) {
            open.pages += run.pages;
        } else {
            self.close_last();
            self.last = Some(run);
        }
    }

    /// Adds the runs of the next slice.
    pub fn append(&mut self, next: &Self) {
        let pages = self.pages + next.pages;
        next.first.into_iter().for_each(|run| self.push(run));
        if next.last.is_some() {
            self.close_last();
            self.last = next.last;
        }
        next.longest.iter().for_each(|&length| self.keep(length));
        self.between += next.between;
        self.pages = pages;
    }

    fn close_last(&mut self) {
        if let Some(run) = self.last.take() {
            self.between += 1;
            self.keep(run.pages);
        }
    }

    fn keep(&mut self, length: u64) {
        let rank = self.longest.partition_point(|&longer| longer >= length);
        self.longest.insert(rank, length);
        self.longest.truncate(Self::KEPT);
    }

    pub fn count(&self) -> u64 {
        self.between + self.first.iter().chain(&self.last).count() as u64
    }

    /// The pages in the `count` longest runs. `count` is at most [`Self::KEPT`].
    pub fn pages_in_longest(&self, count: usize) -> u64 {
        let mut all = self.clone();
        self.first.iter().chain(&self.last).for_each(|run| all.keep(run.pages));
        all.longest.iter().take(count).sum()
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RegionLayout {
    pub region: Region,
    /// The whole regions of the region's VMA.
    pub mapping: Span,
    /// The region's pages that nothing else maps.
    pub private: u16,
    /// The block that holds the most private pages at their own offset, and how many it holds.
    pub home: Option<(Block, u16)>,
    /// `None` if the pages are on several nodes, or the kernel does not report the node.
    pub node: Option<Node>,
    pub gigantic: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct LayoutSlice {
    /// The region to resume from, or [`Region::END`] after the last slice.
    pub next: Region,
    pub runs: RunLengths,
    /// The regions in address order, without stacks and whatever else may not be migrated.
    pub regions: Vec<RegionLayout>,
}

/// Migrate each page of these regions to its own offset in a block, whatever is there now.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct MoveRequest {
    pub regions: Vec<(Region, Block)>,
    /// Whether a page may also be exchanged with another page of the same process.
    pub displaces_own: bool,
}

/// What a [`MoveRequest`] did to one region, in 4 KiB pages.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct MoveResult {
    pub region: Region,
    pub moved: u16,
    pub exchanged: u16,
    /// The part of `exchanged` that was exchanged with a page of the same process.
    pub displaced: u16,
    /// Other pages that were migrated out of the target frames.
    pub evicted: u16,
    pub pinned: u16,
    pub unmovable: u16,
    pub busy: u16,
    pub shared: u16,
    pub occupied: u16,
}

impl MoveResult {
    pub fn placed(&self) -> u16 {
        self.moved + self.exchanged
    }

    /// The pages that stayed, by the name of what kept them.
    pub fn obstacles(&self) -> [(&'static str, u16); 5] {
        let Self { pinned, unmovable, shared, busy, occupied, .. } = *self;
        [
            ("pinned", pinned),
            ("unmovable", unmovable),
            ("shared", shared),
            ("busy", busy),
            ("occupied", occupied),
        ]
    }

    /// An exchange copies both ways.
    pub fn copied(&self) -> u16 {
        self.moved + 2 * self.exchanged + self.evicted
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn slices_sum_up_as_the_whole_does_wherever_they_are_cut() {
        // Runs of 1 to 200 pages, each followed by a gap in physical memory.
        let frames = (1..=200u64).flat_map(|length| (0..length).map(move |i| length * 1000 + i));
        let pages: Vec<Run> = (0..)
            .zip(frames)
            .map(|(page, frame)| Run { page, frame: Frame(frame), pages: 1 })
            .collect();
        for slice_length in [1, 2, 7, 150, 5000, pages.len()] {
            let mut whole = RunLengths::default();
            for slice in pages.chunks(slice_length) {
                let mut part = RunLengths::default();
                slice.iter().for_each(|&page| part.push(page));
                whole.append(&part);
            }
            assert_eq!((whole.count(), whole.pages), (200, 20_100));
            assert_eq!(whole.pages_in_longest(32), (169..=200).sum::<u64>());
            assert_eq!(whole.pages_in_longest(128), (73..=200).sum::<u64>());
        }
    }
}
