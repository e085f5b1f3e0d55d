//! Sampling without BPF: residency from pagemap, and accesses from `page_idle` where it exists.

use hugepaged_types::{Access, Region, RegionSample};

use super::bpf_reader::Reader;
use super::page_idle::PageIdle;
use super::residency;
use super::sampler::{Detail, Query, Sampler, SamplerKind, Scan};
use crate::mappings::vma::{VmaMap, VmaRange, Vmas};
use crate::process::kpageflags::KPageFlags;
use crate::process::pagemap::{Entries, NextOccupied};
use crate::{Process, Result};

/// The most regions read in one scan, occupied or not: about 50 ms.
const REGION_LIMIT: usize = 8192;

pub(crate) struct PagemapSampler {
    page_idle: Option<PageIdle>,
    flags: KPageFlags,
    /// BPF serves here only to detect `PR_THP_DISABLE_EXCEPT_ADVISED`.
    reader: Option<Reader>,
}

impl PagemapSampler {
    pub fn new(ourselves: &Process, page_idle: Option<PageIdle>) -> Self {
        let reader =
            if Reader::kernel_has_advised_mode() { Reader::load(ourselves).ok() } else { None };
        Self { page_idle, flags: KPageFlags::open(), reader }
    }

    /// A frame's `MADV_FREE` mark counts while `smaps` shows any lazily freed page in its VMA.
    /// So pages that were written again may pass for lazily free, and never the reverse.
    fn lazy_free(
        &self,
        process: &Process,
        query: &Query<'_>,
        region: Region,
        entries: &Entries,
    ) -> Result<u16> {
        let is_known = query.map.range_of(region).is_some_and(|range| range.has_lazy_free);
        if !is_known && query.detail != Detail::Exact {
            return Ok(0);
        }
        let marked = residency::count_marked_lazy_free(entries, &self.flags);
        let is_confirmed = is_known
            || (marked > 0 && process.smaps.has_lazy_free_now(process.thread(), region)?);
        Ok(if is_confirmed { marked } else { 0 })
    }

    fn sample(
        &self,
        process: &Process,
        query: &Query<'_>,
        region: Region,
        huge: Option<bool>,
    ) -> Result<Option<RegionSample>> {
        let entries = process.pagemap.region(region)?;
        let sample = if huge.unwrap_or_else(|| residency::appears_huge(&entries, &self.flags)) {
            residency::count_huge(region, entries[0], &self.flags)
        } else {
            let sample = residency::count(region, &entries, &self.flags);
            (sample.resident + sample.swapped > 0).then_some(sample)
        };
        let Some(sample) = sample else { return Ok(None) };
        let mut sample = sample.with_lazy_free(self.lazy_free(process, query, region, &entries)?);
        if query.detail == Detail::Access
            && let Some(page_idle) = &self.page_idle
        {
            let touched = page_idle.touched(&entries)?;
            sample.edges = touched.windows(2).map(|pair| u16::from(pair[0] != pair[1])).sum();
            sample.access = Access::Touched(touched.iter().map(|&page| u16::from(page)).sum());
        }
        Ok(Some(sample))
    }
}

impl Sampler for PagemapSampler {
    fn kind(&self) -> SamplerKind {
        if self.page_idle.is_some() { SamplerKind::PageIdle } else { SamplerKind::Residency }
    }

    fn vmas(&self, process: &Process) -> Result<Vmas> {
        let mut vmas = process.smaps.read(process.thread())?;
        if let Some(reader) = &self.reader {
            vmas.only_advised = reader.vmas(process)?.iter().any(|vma| vma.only_advised != 0);
        }
        Ok(vmas)
    }

    fn scan(&self, process: &Process, query: &Query<'_>) -> Result<Scan> {
        query.walk(REGION_LIMIT, |span, samples| {
            let (region, huge) = match process.pagemap.next_occupied(span)? {
                NextOccupied::Found { region, huge } => (region, Some(huge)),
                NextOccupied::Unsupported => (span.start, None),
                NextOccupied::Nothing => return Ok(None),
            };
            samples.extend(self.sample(process, query, region, huge)?);
            Ok(Some(region.next()))
        })
    }

    fn sees_accesses(&self, _: &VmaMap, _: &VmaRange) -> bool {
        self.page_idle.is_some()
    }

    fn clear_accessed(&self, process: &Process, region: Region) -> Result<bool> {
        let Some(page_idle) = &self.page_idle else { return Ok(false) };
        page_idle.mark_idle(&process.pagemap.region(region)?)?;
        Ok(true)
    }
}
