//! Scans address spaces with whichever sampler works, and adds what the VMAs tell.

use std::sync::Arc;
use std::time::Duration;

use hugepaged_types::{Access, Footprint, Region, RegionSample, ScanResult, Span, VmaExclusion};

use super::sampler::{Detail, Query, Sampler, Scan, sample_all};
use crate::mappings::vma::{VmaMap, Vmas};
use crate::process::footprint::FootprintReader;
use crate::{Cancel, Process, Result};

/// How old a map of VMAs may be when it is acted on. The kernel checks the VMA again anyway.
const VMA_MAP_MAX_AGE: Duration = Duration::from_secs(1);

pub(crate) struct Scanner {
    pub sampler: Box<dyn Sampler>,
    pub footprints: FootprintReader,
    /// Whether the kernel collapses anonymous memory that has no writable page.
    pub collapses_read_only: bool,
}

impl Scanner {
    pub fn recent_vma_map(&self, process: &Process) -> Result<Arc<VmaMap>> {
        self.vma_map(process, VMA_MAP_MAX_AGE)
    }

    pub fn fresh_vma_map(&self, process: &Process) -> Result<Arc<VmaMap>> {
        self.vma_map(process, Duration::ZERO)
    }

    pub fn vma_map(&self, process: &Process, max_age: Duration) -> Result<Arc<VmaMap>> {
        let collapses_read_only = self.collapses_read_only;
        process.vma_map(max_age, || Ok(Vmas { collapses_read_only, ..self.sampler.vmas(process)? }))
    }

    fn query(&self, process: &Process, query: &Query<'_>) -> Result<Scan> {
        let mut scan = self.sampler.scan(process, query)?;
        scan.samples.retain_mut(|sample| {
            let Some(range) = query.map.range_of(sample.region) else { return false };
            // Only the map knows of thread stacks. Otherwise the sampler's exclusion is newer.
            if range.exclusion == Some(VmaExclusion::Stack) || sample.exclusion.is_none() {
                sample.exclusion = range.exclusion;
            }
            sample.locked |= range.locked;
            // Linux 6.12 flags every anonymous frame as KSM's.
            sample.merged &= range.mergeable;
            if !self.sampler.sees_accesses(query.map, range) {
                sample.access = Access::Unknowable;
            }
            true
        });
        Ok(scan)
    }

    /// About `limit` occupied regions, and the map of VMAs that they were found by.
    pub fn slice(
        &self,
        process: &Process,
        from: Region,
        limit: usize,
    ) -> Result<(Scan, Arc<VmaMap>)> {
        let map = if from == Region::FIRST {
            self.fresh_vma_map(process)?
        } else {
            self.recent_vma_map(process)?
        };
        let spans: Vec<Span> =
            map.ranges.iter().filter_map(|range| range.span.from(from)).collect();
        let query =
            Query { map: &map, spans: &spans, limit, detail: Detail::Residency, is_object: false };
        Ok((self.query(process, &query)?, map))
    }

    pub fn scan(&self, process: &Process, from: Region, limit: usize) -> Result<ScanResult> {
        let (mut scan, map) = self.slice(process, from, limit)?;
        scan.keep_gigabytes_whole();
        Ok(ScanResult {
            span: Span { start: from, end: scan.resume.unwrap_or(Region::END) },
            regions: scan.samples,
            footprint: Footprint { vcpus: map.vcpus, ..self.footprints.read(process)? },
            guest_ram: map.guest_ram.clone(),
        })
    }

    /// Samples these regions, which are in address order, and leaves out the empty ones.
    pub fn read(
        &self,
        process: &Process,
        regions: &[Region],
        detail: Detail,
    ) -> Result<Vec<RegionSample>> {
        let map = self.recent_vma_map(process)?;
        sample_all(regions, |spans| {
            let query = Query { map: &map, spans, limit: usize::MAX, detail, is_object: false };
            self.query(process, &query)
        })
    }

    /// Returns the regions whose accessed bits are now clear.
    pub fn clear_accessed(
        &self,
        process: &Process,
        regions: &[Region],
        no_split: bool,
        cancel: &Cancel,
    ) -> Result<Vec<Region>> {
        let mut cleared = Vec::with_capacity(regions.len());
        for &region in regions.iter().take_while(|_| !cancel.is_cancelled()) {
            process.ensure_alive()?;
            if no_split && self.sampler.clearing_would_split(process, region)? {
                continue;
            }
            if self.sampler.clear_accessed(process, region)? {
                cleared.push(region);
            }
        }
        Ok(cleared)
    }
}
