//! What every sampler offers: VMAs, and the residency and accessed bits of their regions.

use hugepaged_types::{REGIONS_PER_GIGABYTE, Region, RegionSample, Span};

use crate::mappings::vma::{VmaMap, VmaRange, Vmas};
use crate::{Process, Result};

#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::IntoStaticStr)]
#[strum(serialize_all = "snake_case")]
pub enum SamplerKind {
    Shim,
    /// Its clearing of accessed bits makes pages look unused to reclaim.
    Bpf,
    PageIdle,
    /// It sees no accesses, so hot and cold memory look alike.
    Residency,
}

pub(crate) trait Sampler: Send + Sync {
    fn kind(&self) -> SamplerKind;

    fn vmas(&self, process: &Process) -> Result<Vmas>;

    fn scan(&self, process: &Process, query: &Query<'_>) -> Result<Scan>;

    /// Whether the accessed bits in this range show all accesses, and can be cleared.
    fn sees_accesses(&self, map: &VmaMap, range: &VmaRange) -> bool;

    /// Returns false if the kernel refuses this region.
    fn clear_accessed(&self, process: &Process, region: Region) -> Result<bool>;

    /// Whether clearing works on a page that several processes map. `MADV_COLD` passes over those.
    fn clears_shared_pages(&self) -> bool {
        true
    }

    /// Whether clearing this region would split a large folio.
    fn clearing_would_split(&self, _process: &Process, _region: Region) -> Result<bool> {
        Ok(false)
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Detail {
    /// Residency, and accessed bits where they cost nothing more.
    Residency,
    Access,
    /// Residency, with nothing estimated: an action depends on it.
    Exact,
}

/// Asks for about `limit` occupied regions of `spans`, which are in address order.
pub(crate) struct Query<'a> {
    pub map: &'a VmaMap,
    pub spans: &'a [Span],
    pub limit: usize,
    pub detail: Detail,
    /// The spans map a file or shared memory, so what concerns private memory is left out.
    pub is_object: bool,
}

impl Query<'_> {
    /// Calls `step` on the rest of each span, until `limit` or `max_steps` is reached. A step adds
    /// its samples, and returns the region to resume at, or `None` if it found nothing more.
    pub fn walk(
        &self,
        max_steps: usize,
        mut step: impl FnMut(Span, &mut Vec<RegionSample>) -> Result<Option<Region>>,
    ) -> Result<Scan> {
        let mut samples = Vec::new();
        let mut steps = 0;
        for span in self.spans {
            let mut cursor = span.start;
            while let Some(rest) = span.from(cursor) {
                if samples.len() >= self.limit || steps == max_steps {
                    return Ok(Scan { samples, resume: Some(cursor) });
                }
                let Some(next) = step(rest, &mut samples)? else { break };
                cursor = next;
                steps += 1;
            }
        }
        Ok(Scan { samples, resume: None })
    }
}

/// The runs of neighbours among regions that are in order.
pub(crate) fn runs_of(regions: &[Region]) -> impl Iterator<Item = Span> {
    let runs = regions.chunk_by(|first, second| first.next() == *second);
    runs.map(|run| Span { start: run[0], end: run[run.len() - 1].next() })
}

/// Resumes `scan` until it has covered these regions, which are in order.
pub(crate) fn sample_all(
    regions: &[Region],
    scan: impl Fn(&[Span]) -> Result<Scan>,
) -> Result<Vec<RegionSample>> {
    let mut spans = Vec::from_iter(runs_of(regions));
    let mut samples = Vec::with_capacity(regions.len());
    while !spans.is_empty() {
        let scan = scan(&spans)?;
        samples.extend(scan.samples);
        let resume = scan.resume.unwrap_or(Region::END);
        spans = spans.iter().filter_map(|span| span.from(resume)).collect();
    }
    Ok(samples)
}

pub(crate) struct Scan {
    pub samples: Vec<RegionSample>,
    /// The region to resume at, if the spans were not finished.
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
