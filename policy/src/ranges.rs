//! The aligned gigabytes of one process that are, or could become, 1 GiB pages.

use std::collections::BTreeMap;
use std::time::Duration;

use hugepaged_types::{Bytes, Node, REGIONS_PER_GIGABYTE, Region, ScanResult, Span};

use crate::Time;
use crate::backoff::cool_down;
use crate::regions::{PAID_OFF, RegionTable};

const COALESCING: &str = "coalescing";

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Range {
    /// `None` if its regions lie on several, as by a memory policy, which one page would undo.
    pub node: Option<Node>,
    /// Since when it has been one page.
    pub mapped_at: Option<Time>,
    /// By [`unpromoted`], at the last scan.
    pub unpromoted: Option<Bytes>,
    strikes: u8,
    rest_until: Time,
    rest_reason: &'static str,
}

impl Range {
    pub fn setback(&self, now: Time) -> Option<&'static str> {
        (now < self.rest_until).then_some(self.rest_reason)
    }

    pub fn strike(&mut self, reason: &'static str, now: Time) {
        // An attempt may copy a gigabyte, so it starts a step higher than a region's.
        self.strikes = self.strikes.max(1).saturating_add(1);
        (self.rest_until, self.rest_reason) = (now + cool_down(self.strikes), reason);
    }

    pub fn set_mapped(&mut self, is_mapped: bool, now: Time) {
        if is_mapped {
            self.mapped_at.get_or_insert(now);
        } else if let Some(since) = self.mapped_at.take() {
            if now.since(since) >= PAID_OFF {
                self.strikes = 0;
            } else {
                self.strike("cooling-down", now);
            }
        }
    }
}

#[derive(Debug, Default)]
pub(crate) struct Ranges {
    by_head: BTreeMap<Region, Range>,
    /// The number of the process's last turn at getting a 1 GiB page.
    pub last_turn: u64,
}

/// What the gigabyte has on base pages, unless it is not full, or less than half of it is hot.
fn unpromoted(head: Region, regions: &RegionTable) -> Option<Bytes> {
    let mut records = regions.iter_from(head).map(|(_, record)| record);
    let (mut hot, mut base) = (0, 0u16);
    for index in 0..REGIONS_PER_GIGABYTE {
        let record =
            records.next().filter(|r| r.region == head.plus(index) && r.may_join_gigabyte())?;
        hot += u16::from(record.is_proven_hot());
        base += u16::from(!record.huge);
    }
    (hot >= REGIONS_PER_GIGABYTE / 2).then_some(Bytes::regions(base))
}

impl Ranges {
    /// To be called once the scan is merged into `regions`. A new range waits `lead` for an anchor.
    pub fn merge(&mut self, scan: &ScanResult, regions: &RegionTable, lead: Duration, now: Time) {
        let mut known = self.by_head.split_off(&scan.span.start);
        self.by_head.append(&mut known.split_off(&scan.span.end));
        let heads = scan.regions.iter().enumerate().filter(|(_, sample)| sample.heads_gigabyte);
        for (index, sample) in heads {
            let mut range = known.remove(&sample.region).unwrap_or_else(|| Range {
                rest_until: now + lead,
                rest_reason: COALESCING,
                ..Range::default()
            });
            range.set_mapped(sample.gigantic, now);
            let end = sample.region.plus(REGIONS_PER_GIGABYTE);
            let mut others = scan.regions[index..].iter().take_while(|other| other.region < end);
            range.node = sample.node.filter(|_| others.all(|other| other.node == sample.node));
            range.unpromoted = unpromoted(sample.region, regions);
            self.by_head.insert(sample.region, range);
        }
    }

    pub fn iter(&self) -> impl Iterator<Item = (Region, &Range)> {
        self.by_head.iter().map(|(&head, range)| (head, range))
    }

    /// Coalescing may be about to put these in order, which saves copying them.
    pub fn postpone(&mut self, span: Span, until: Time) {
        let first = Region(span.start.0 - span.start.0 % u64::from(REGIONS_PER_GIGABYTE));
        let ranges = self.by_head.range_mut(first..span.end).map(|(_, range)| range);
        for range in ranges.filter(|range| range.rest_until < until) {
            (range.rest_until, range.rest_reason) = (until, COALESCING);
        }
    }

    pub fn get_mut(&mut self, head: Region) -> Option<&mut Range> {
        self.by_head.get_mut(&head)
    }

    pub fn mapped(&self) -> impl Iterator<Item = Region> {
        self.iter().filter(|(_, range)| range.mapped_at.is_some()).map(|(head, _)| head)
    }

    pub fn mapped_bytes(&self) -> Bytes {
        Bytes::gib(self.mapped().count() as u64)
    }

    pub fn has_unmapped(&self) -> bool {
        self.by_head.values().any(|range| range.mapped_at.is_none())
    }

    pub fn waiting(&self, now: Time) -> impl Iterator<Item = (Region, &Range)> {
        self.iter().filter(move |(_, range)| {
            range.unpromoted.is_some()
                && range.node.is_some()
                && range.mapped_at.is_none()
                && range.setback(now).is_none()
        })
    }
}
