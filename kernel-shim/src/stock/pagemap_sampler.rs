//! Sampling without BPF: residency from pagemap, and accesses from `page_idle` where it exists.

use hugepaged_abi::{Access, Region, RegionSample, Span};

use super::page_idle::PageIdle;
use super::residency;
use crate::frame_flags::FrameFlags;
use crate::layout::{Area, Layout, Mappings, smaps};
use crate::pagemap::NextOccupied;
use crate::sampling::{Detail, Sampling, Scan};
use crate::{Result, Target};

/// Regions read in one scan, occupied or not: about 50 ms.
const VISIT_LIMIT: usize = 8192;

pub(super) struct PagemapSampler {
    page_idle: Option<PageIdle>,
    flags: FrameFlags,
}

impl PagemapSampler {
    pub fn new(page_idle: Option<PageIdle>) -> Self {
        Self { page_idle, flags: FrameFlags::open() }
    }

    fn sample(
        &self,
        target: &Target,
        region: Region,
        huge: Option<bool>,
        detail: Detail,
    ) -> Result<Option<RegionSample>> {
        let entries = target.pagemap.region(region)?;
        let mut sample = if huge.unwrap_or_else(|| residency::looks_huge(&entries, &self.flags)) {
            residency::count_huge(region, entries[0], &self.flags)
        } else {
            Some(residency::count(region, &entries, &self.flags))
                .filter(|s| s.resident + s.swapped > 0)
        };
        if let (Some(sample), Some(page_idle), Detail::Access) =
            (&mut sample, &self.page_idle, detail)
        {
            let touched = page_idle.touched(&entries)?;
            sample.edges = touched.windows(2).map(|pair| u16::from(pair[0] != pair[1])).sum();
            sample.access = Access::Touched(touched.iter().map(|&page| u16::from(page)).sum());
        }
        Ok(sample)
    }
}

impl Sampling for PagemapSampler {
    fn name(&self) -> &'static str {
        if self.page_idle.is_some() { "page_idle" } else { "residency" }
    }

    fn mappings(&self, target: &Target) -> Result<Mappings> {
        smaps::read(target)
    }

    fn scan(
        &self,
        target: &Target,
        _: &Layout,
        spans: &[Span],
        limit: usize,
        detail: Detail,
    ) -> Result<Scan> {
        let mut samples = Vec::new();
        let mut visited = 0;
        for span in spans {
            let mut cursor = span.start;
            while let Some(rest) = span.from(cursor) {
                if samples.len() >= limit || visited == VISIT_LIMIT {
                    return Ok(Scan { samples, resume: Some(cursor) });
                }
                let (region, huge) = match target.pagemap.next_occupied(rest)? {
                    NextOccupied::Found { region, huge } => (region, Some(huge)),
                    NextOccupied::CannotTell => (cursor, None),
                    NextOccupied::Nothing => break,
                };
                samples.extend(self.sample(target, region, huge, detail)?);
                visited += 1;
                cursor = region.next();
            }
        }
        Ok(Scan { samples, resume: None })
    }

    fn sees_accesses(&self, _: &Layout, _: &Area) -> bool {
        self.page_idle.is_some()
    }

    fn clear_accessed(&self, target: &Target, region: Region) -> Result<bool> {
        let Some(page_idle) = &self.page_idle else { return Ok(false) };
        page_idle.mark_idle(&target.pagemap.region(region)?)?;
        Ok(true)
    }
}
