//! What every sampler offers: mappings, and the residency and accessed bits of their regions.

use hugepaged_types::{REGIONS_PER_GIGABYTE, Region, RegionSample, Span};

use crate::layout::{Area, Layout, Mappings};
use crate::{Result, Target};

pub(crate) struct Scan {
    pub samples: Vec<RegionSample>,
    /// Where to go on, if the spans were not finished.
    pub resume: Option<Region>,
}

impl Scan {
    /// Leaves a gigabyte that could be one page to the next slice, if this one cuts it short.
    pub fn keep_gigabytes_whole(&mut self) {
        if let Some(index @ 1..) = self.samples.iter().rposition(|sample| sample.heads_gigabyte)
            && let head = self.samples[index].region
            && self.resume.is_some_and(|next| next < head.plus(REGIONS_PER_GIGABYTE))
        {
            self.samples.truncate(index);
            self.resume = Some(head);
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Detail {
    /// Accessed bits too, where they cost nothing more.
    Residency,
    Access,
    /// Residency, with nothing estimated: an action depends on it.
    Exact,
}

pub(crate) trait Sampling: Send + Sync {
    fn name(&self) -> &'static str;

    fn mappings(&self, target: &Target) -> Result<Mappings>;

    /// Reports about `limit` occupied regions of the spans, which are in address order.
    fn scan(
        &self,
        target: &Target,
        layout: &Layout,
        spans: &[Span],
        limit: usize,
        detail: Detail,
    ) -> Result<Scan>;

    /// Whether accessed bits in this area show all accesses, and can be cleared.
    fn sees_accesses(&self, layout: &Layout, area: &Area) -> bool;

    /// Returns false if the kernel refuses this region.
    fn clear_accessed(&self, target: &Target, region: Region) -> Result<bool>;

    /// Whether clearing this region would split a large folio.
    fn clearing_would_split(&self, _target: &Target, _region: Region) -> Result<bool> {
        Ok(false)
    }

    /// Whether clearing makes pages look unused to reclaim.
    fn clearing_deactivates(&self) -> bool {
        false
    }
}

#[cfg(test)]
mod tests {
    use hugepaged_types::Access;

    use super::*;

    #[test]
    fn a_slice_ends_before_a_gigabyte_that_it_would_cut() {
        for (end, expected) in [(700, 512), (1024, 1024)] {
            let sample = |number: u64| RegionSample {
                heads_gigabyte: number == 512,
                ..RegionSample::private(Region(number), 1, Access::NotRead)
            };
            let mut scan =
                Scan { samples: (1..end).map(sample).collect(), resume: Some(Region(end)) };
            scan.keep_gigabytes_whole();
            assert_eq!(
                (scan.samples.len() as u64 + 1, scan.resume),
                (expected, Some(Region(expected)))
            );
        }
    }
}
