//! Virtual and physical addresses.

use std::fmt;

use crate::Bytes;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct VirtAddr(pub u64);

impl VirtAddr {
    pub const fn page_number(self) -> u64 {
        self.0 / Bytes::PAGE.0
    }
}

impl fmt::Display for VirtAddr {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:#x}", self.0)
    }
}

/// The number of a physical 4 KiB frame.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Frame(pub u64);

/// The number of an aligned 2 MiB of virtual memory: the unit of every decision.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Region(pub u64);

impl Region {
    pub const FIRST: Self = Self(0);
    /// The first region past user space, with five-level paging too.
    pub const END: Self = Self::containing(VirtAddr(1 << 56));

    pub const fn containing(address: VirtAddr) -> Self {
        Self(address.0 / Bytes::REGION.0)
    }

    pub const fn start(self) -> VirtAddr {
        self.page(0)
    }

    pub const fn page(self, index: u16) -> VirtAddr {
        VirtAddr(self.0 * Bytes::REGION.0 + index as u64 * Bytes::PAGE.0)
    }

    pub const fn next(self) -> Self {
        self.plus(1)
    }

    pub const fn plus(self, regions: u16) -> Self {
        Self(self.0 + regions as u64)
    }
}

/// The regions from `start` up to, not including, `end`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Span {
    pub start: Region,
    pub end: Region,
}

impl Span {
    pub const fn single(region: Region) -> Self {
        Self { start: region, end: region.next() }
    }

    /// The whole regions between two addresses, if there is one.
    pub fn within(start: VirtAddr, end: VirtAddr) -> Option<Self> {
        let start = Region(start.0.div_ceil(Bytes::REGION.0));
        let end = Region::containing(end);
        (start < end).then_some(Self { start, end })
    }

    pub fn contains(self, region: Region) -> bool {
        (self.start..self.end).contains(&region)
    }

    pub fn length(self) -> u64 {
        self.end.0 - self.start.0
    }

    pub fn overlap(self, other: Self) -> Option<Self> {
        Self { end: self.end.min(other.end), ..self }.from(other.start)
    }

    /// The part of the span at or after `from`, if there is one.
    pub fn from(self, from: Region) -> Option<Self> {
        let start = self.start.max(from);
        (start < self.end).then_some(Self { start, ..self })
    }

    pub fn regions(self) -> impl Iterator<Item = Region> {
        (self.start.0..self.end.0).map(Region)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_span_holds_only_whole_regions() {
        let span = Span::within(VirtAddr(0x20_1000), VirtAddr(0x7f_f000));
        assert_eq!(span, Some(Span::single(Region(2))));
        assert_eq!(Span::within(VirtAddr(0x1000), VirtAddr(0x3f_f000)), None);
    }
}
