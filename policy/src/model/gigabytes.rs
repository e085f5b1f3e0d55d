//! The aligned gigabytes of one process that are, or could become, 1 GiB pages.

use std::collections::BTreeMap;
use std::time::Duration;

use hugepaged_types::{Bytes, Node, REGIONS_PER_GIGABYTE, Region, ScanResult, Span};

use super::regions::{PAID_OFF, RegionTable};
use crate::time::{Failures, Time};

const COALESCING: &str = "coalescing";

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct GigabyteRecord {
    /// `None` if its regions lie on several, as by a memory policy, which one page would undo.
    pub node: Option<Node>,
    /// Since when it has been one page.
    pub mapped_at: Option<Time>,
    /// What it had on base pages at the last scan. `None` unless it is full and hot.
    pub unpromoted: Option<Bytes>,
    failures: Failures,
    retry_at: Time,
    retry_reason: &'static str,
}

impl GigabyteRecord {
    pub fn backoff_reason(&self, now: Time) -> Option<&'static str> {
        (now < self.retry_at).then_some(self.retry_reason)
    }

    pub fn back_off(&mut self, reason: &'static str, now: Time) {
        // An attempt may copy a gigabyte, so it starts a step higher than a region's.
        self.retry_at = now + self.failures.add_costly(1);
        self.retry_reason = reason;
    }

    pub fn set_mapped(&mut self, is_mapped: bool, now: Time) {
        if is_mapped {
            self.mapped_at.get_or_insert(now);
        } else if let Some(since) = self.mapped_at.take() {
            if now.since(since) >= PAID_OFF {
                self.failures.reset();
            } else {
                self.back_off("cooling-down", now);
            }
        }
    }
}

#[derive(Debug, Default)]
pub(crate) struct Gigabytes {
    by_head: BTreeMap<Region, GigabyteRecord>,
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
        base += u16::from(!record.is_huge());
    }
    (hot >= REGIONS_PER_GIGABYTE / 2).then_some(Bytes::regions(base))
}

impl Gigabytes {
    /// To be called once the scan is merged into `regions`. A new gigabyte waits `lead` for an anchor.
    pub fn merge(&mut self, scan: &ScanResult, regions: &RegionTable, lead: Duration, now: Time) {
        let mut known = self.by_head.split_off(&scan.span.start);
        self.by_head.append(&mut known.split_off(&scan.span.end));
        let heads = scan.regions.iter().enumerate().filter(|(_, sample)| sample.heads_gigabyte);
        for (index, sample) in heads {
            let mut record = known.remove(&sample.region).unwrap_or_else(|| GigabyteRecord {
                retry_at: now + lead,
                retry_reason: COALESCING,
                ..GigabyteRecord::default()
            });
            record.set_mapped(sample.gigantic, now);
            let end = sample.region.plus(REGIONS_PER_GIGABYTE);
            let mut others = scan.regions[index..].iter().take_while(|other| other.region < end);
            record.node = sample.node.filter(|_| others.all(|other| other.node == sample.node));
            record.unpromoted = unpromoted(sample.region, regions);
            self.by_head.insert(sample.region, record);
        }
    }

    pub fn iter(&self) -> impl Iterator<Item = (Region, &GigabyteRecord)> {
        self.by_head.iter().map(|(&head, record)| (head, record))
    }

    /// Delays the gigabytes that coalescing may be about to put in order, which saves copying them.
    pub fn postpone(&mut self, span: Span, until: Time) {
        let first = Region(span.start.0 - span.start.0 % u64::from(REGIONS_PER_GIGABYTE));
        let records = self.by_head.range_mut(first..span.end).map(|(_, record)| record);
        for record in records.filter(|record| record.retry_at < until) {
            record.retry_at = until;
            record.retry_reason = COALESCING;
        }
    }

    pub fn get_mut(&mut self, head: Region) -> Option<&mut GigabyteRecord> {
        self.by_head.get_mut(&head)
    }

    pub fn mapped(&self) -> impl Iterator<Item = Region> {
        self.iter().filter(|(_, record)| record.mapped_at.is_some()).map(|(head, _)| head)
    }

    pub fn mapped_bytes(&self) -> Bytes {
        Bytes::gib(self.mapped().count() as u64)
    }

    pub fn has_unmapped(&self) -> bool {
        self.by_head.values().any(|record| record.mapped_at.is_none())
    }

    pub fn waiting(&self, now: Time) -> impl Iterator<Item = (Region, &GigabyteRecord)> {
        self.iter().filter(move |(_, record)| {
            record.unpromoted.is_some()
                && record.node.is_some()
                && record.mapped_at.is_none()
                && record.backoff_reason(now).is_none()
        })
    }
}
