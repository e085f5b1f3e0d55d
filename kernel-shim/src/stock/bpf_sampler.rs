//! The tuned sampler: BPF reads the accessed bits, and `MADV_COLD` clears them.

use std::thread;
use std::time::Duration;

use hugepaged_types::{Access, Region, RegionSample, Span, VirtAddr};

use super::bpf::{Reader, RegionReport};
use super::{lazy_free, madvise, residency};
use crate::frame_flags::FrameFlags;
use crate::layout::{Area, Layout, Mapping, Mappings, smaps};
use crate::sampling::{Detail, Sampling, Scan};
use crate::scratch::Scratch;
use crate::{Error, Result, Target};

/// Lets a writer that waits for the target's mmap lock in between two calls.
const BREATHER: Duration = Duration::from_micros(20);
/// Walks in one scan, so that one over mostly empty tables also ends soon.
const WALK_LIMIT: usize = 64;

pub(super) struct BpfSampler {
    reader: Reader,
    flags: FrameFlags,
    /// Whether `MADV_COLD` leaves a large folio alone when it covers all of it.
    keeps_whole_folios: bool,
}

impl BpfSampler {
    pub fn probe(ourselves: &Target) -> Result<Self> {
        const FILLED: u16 = 300;
        madvise::require_cap_sys_nice()?;
        let (reader, flags) = (Reader::load(ourselves)?, FrameFlags::open());
        let keeps_whole_folios = madvise::cold_keeps_whole_folios(ourselves, &flags)?;
        let sampler = Self { reader, flags, keeps_whole_folios };
        let scratch = Scratch::new(FILLED, 1)?;
        let cleared = madvise::mark_cold(ourselves, scratch.region())?;
        let (reports, _) = sampler.reader.scan(ourselves, &[Span::single(scratch.region())], 1)?;
        match reports[..] {
            // Mid-size folios may round the count up.
            [report] if cleared && report.resident >= FILLED && report.accessed < FILLED / 2 => {
                Ok(sampler)
            }
            _ => Err(Error::Unsupported("the walk disagrees with our own memory".into())),
        }
    }

    /// A page that is mapped writable is private. Only pagemap can tell about the others.
    fn sample(
        &self,
        target: &Target,
        report: &RegionReport,
        detail: Detail,
    ) -> Result<Option<RegionSample>> {
        let region = report.region();
        let sample = if report.read_only == 0 {
            Some(RegionSample {
                huge: report.is_huge(),
                swapped: report.swapped,
                ..RegionSample::private(region, report.resident, Access::NotRead)
            })
        } else if report.is_huge() {
            residency::count_huge(region, target.pagemap.entry(region.start())?, &self.flags)
        } else {
            let counted = residency::count(region, &target.pagemap.region(region)?, &self.flags);
            Some(RegionSample { resident: report.resident, ..counted })
        };
        let lazy_free = self.lazy_free(target, report, detail)?;
        Ok(sample.map(|sample| RegionSample {
            access: Access::Touched(report.accessed),
            edges: report.edges,
            ..sample.with_lazy_free(lazy_free)
        }))
    }

    /// Pages that came back from swap are clean too. One page speaks for the rest, except before
    /// an action.
    fn lazy_free(&self, target: &Target, report: &RegionReport, detail: Detail) -> Result<u16> {
        if report.clean == 0 {
            return Ok(0);
        }
        if detail == Detail::Exact {
            let entries = target.pagemap.region(report.region())?;
            return Ok(lazy_free::count_marked(&entries, &self.flags).min(report.clean));
        }
        let entry = target.pagemap.entry(report.region().page(report.clean_index))?;
        Ok(if lazy_free::is_marked(self.flags.of(entry.frame())) { report.clean } else { 0 })
    }
}

impl Sampling for BpfSampler {
    fn name(&self) -> &'static str {
        "bpf"
    }

    fn mappings(&self, target: &Target) -> Result<Mappings> {
        let mut mappings = Mappings::default();
        let mut has_notifiers = false;
        for report in self.reader.mappings(target)? {
            has_notifiers |= report.has_notifiers != 0;
            mappings.only_advised |= report.only_advised != 0;
            // The iterator drops the lock between reads, so a mapping that grew can come twice.
            let seen_up_to = mappings.anonymous.last().map_or(0, |last| last.end.0);
            if report.anonymous != 0 && report.end > seen_up_to {
                mappings.anonymous.push(Mapping {
                    start: VirtAddr(report.start.max(seen_up_to)),
                    end: VirtAddr(report.end),
                    flags: report.vm_flags,
                });
            }
        }
        if has_notifiers {
            // Only their names tell a vCPU's mappings from a device's.
            mappings.vcpus = smaps::read_without_flags(target)?.vcpus;
        }
        Ok(mappings)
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
        let mut spans = spans.to_vec();
        for _ in 0..WALK_LIMIT {
            if spans.is_empty() || samples.len() >= limit {
                break;
            }
            let (reports, stopped_at) = self.reader.scan(target, &spans, limit - samples.len())?;
            for report in &reports {
                samples.extend(self.sample(target, report, detail)?);
            }
            spans = spans.iter().filter_map(|span| span.from(stopped_at)).collect();
        }
        Ok(Scan { samples, resume: spans.first().map(|span| span.start) })
    }

    fn sees_accesses(&self, layout: &Layout, area: &Area) -> bool {
        // A guest's accesses set bits only in KVM's tables. A device's do not use the CPU's TLB.
        layout.vcpus == 0 && !area.locked
    }

    fn clearing_would_split(&self, target: &Target, region: Region) -> Result<bool> {
        let (reports, _) = self.reader.scan(target, &[Span::single(region)], 1)?;
        if reports.first().is_none_or(RegionReport::is_huge) {
            return Ok(false);
        }
        let entries = target.pagemap.region(region)?;
        let folios = self.flags.large_folios(&entries);
        Ok(folios.iter().any(|folio| !(self.keeps_whole_folios && folio.is_whole_in(&entries))))
    }

    fn clear_accessed(&self, target: &Target, region: Region) -> Result<bool> {
        thread::sleep(BREATHER);
        madvise::mark_cold(target, region)
    }

    fn clearing_deactivates(&self) -> bool {
        true
    }
}
