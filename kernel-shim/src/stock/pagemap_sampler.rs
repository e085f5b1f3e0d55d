//! Sampling without BPF: residency from pagemap, and accesses from `page_idle` where it exists.

use hugepaged_types::{Access, Region, RegionSample, Span};

use super::bpf::Reader;
use super::page_idle::PageIdle;
use super::{lazy_free, residency};
use crate::frame_flags::FrameFlags;
use crate::layout::{Area, Layout, Mappings, smaps};
use crate::pagemap::{Entries, NextOccupied};
use crate::sampling::{Detail, Sampling, Scan};
use crate::{Result, Target};

/// Regions read in one scan, occupied or not: about 50 ms.
const VISIT_LIMIT: usize = 8192;

pub(super) struct PagemapSampler {
    page_idle: Option<PageIdle>,
    flags: FrameFlags,
    /// Only to see `PR_THP_DISABLE_EXCEPT_ADVISED`, where the config has chosen this sampler.
    reader: Option<Reader>,
}

impl PagemapSampler {
    pub fn new(ourselves: &Target, page_idle: Option<PageIdle>) -> Self {
        let reader = Reader::kernel_has_advised_mode().then(|| Reader::load(ourselves).ok());
        Self { page_idle, flags: FrameFlags::open(), reader: reader.flatten() }
    }

    /// A frame's mark counts while its mapping has any clean one, which only `smaps` tells. So pages
    /// that were written again may pass for lazily free, and never the other way round.
    fn lazy_free(
        &self,
        target: &Target,
        layout: &Layout,
        (region, entries): (Region, &Entries),
        detail: Detail,
    ) -> Result<u16> {
        let is_known = layout.area_of(region).is_some_and(|area| area.has_lazy_free);
        if !is_known && detail != Detail::Exact {
            return Ok(0);
        }
        let marked = lazy_free::count_marked(entries, &self.flags);
        let counts = is_known || (marked > 0 && smaps::has_lazy_free_now(target, region)?);
        Ok(if counts { marked } else { 0 })
    }

    fn sample(
        &self,
        target: &Target,
        layout: &Layout,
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
        if let Some(sample) = &mut sample {
            *sample = sample.with_lazy_free(self.lazy_free(
                target,
                layout,
                (region, &entries),
                detail,
            )?);
        }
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
        let mut mappings = smaps::read(target)?;
        if let Some(reader) = &self.reader {
            mappings.only_advised = reader.mappings(target)?.iter().any(|it| it.only_advised != 0);
        }
        Ok(mappings)
    }

    fn scan(
        &self,
        target: &Target,
        layout: &Layout,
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
                samples.extend(self.sample(target, layout, region, huge, detail)?);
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
