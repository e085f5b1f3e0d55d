//! Sums over a table's records, kept up as each changes.

use hugepaged_types::{Bytes, PAGES_PER_REGION};
use smart_default::SmartDefault;
use strum::VariantArray;

use super::record::{RegionRecord, Stage};
use crate::interface::State;

#[derive(Debug, SmartDefault)]
pub(crate) struct Totals {
    #[default([Bytes::ZERO; _])]
    pub(super) by_state: [Bytes; State::VARIANTS.len()],
    /// What the queued regions would take from a budget.
    pub demand: Bytes,
    /// The demand that is worth splitting other pages for: a region that has failed may fail again.
    pub claim: Bytes,
    /// The regions that are huge, or about to be.
    pub committed: Bytes,
    pub hot_huge: Bytes,
    pub shared_huge: Bytes,
    pub splittable: Bytes,
    /// The huge pages, and the changed regions of base pages, that have yet to be searched.
    pub unsearched: Bytes,
    pub changed_base: Bytes,
    /// The huge pages of unknown origin, whose zero pages have not been counted.
    pub unchecked: Bytes,
    /// The filled holes of the huge pages whose holes are known.
    pub added: Bytes,
    /// Holes that we are about to fill.
    pub promised: Bytes,
}

impl Totals {
    pub(super) fn count(&mut self, record: &RegionRecord, sign: i64) {
        let add = |total: &mut Bytes, pages: u16| {
            total.0 = total.0.wrapping_add_signed(sign * Bytes::pages(pages).0.cast_signed())
        };
        let add_if = |total, applies: bool| add(total, if applies { PAGES_PER_REGION } else { 0 });
        let (stage, is_huge) = (record.stage, record.is_huge());
        add(&mut self.by_state[record.state as usize], record.resident);
        add_if(&mut self.demand, stage == Stage::Queued);
        add_if(&mut self.claim, stage == Stage::Queued && !record.failures.any());
        add_if(&mut self.committed, is_huge || stage == Stage::Pending);
        add_if(&mut self.hot_huge, is_huge && record.bucket() > 0);
        add_if(&mut self.shared_huge, is_huge && record.shared);
        add_if(&mut self.splittable, stage == Stage::Splittable);
        add_if(&mut self.unsearched, stage == Stage::Splittable && !record.is_searched);
        add_if(&mut self.changed_base, record.is_changed_base());
        add_if(&mut self.unchecked, record.is_unchecked());
        add(&mut self.added, record.added);
        add(&mut self.promised, if stage == Stage::Pending { record.holes() } else { 0 });
    }
}
