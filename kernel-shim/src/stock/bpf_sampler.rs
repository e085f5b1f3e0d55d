//! The tuned sampler: BPF reads the accessed bits, and `MADV_COLD` clears them.

use std::thread;
use std::time::Duration;

use hugepaged_abi::{Access, Region, RegionSample, Span, VirtAddr};

use super::bpf::{Reader, RegionReport};
use super::{madvise, residency};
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
}

impl BpfSampler {
    pub fn probe(ourselves: &Target) -> Result<Self> {
        const FILLED: u16 = 300;
        madvise::require_cap_sys_nice()?;
        let sampler = Self { reader: Reader::load(ourselves)?, flags: FrameFlags::open() };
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
    fn sample(&self, target: &Target, report: &RegionReport) -> Result<Option<RegionSample>> {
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
        Ok(sample.map(|sample| RegionSample {
            access: Access::Touched(report.accessed),
            edges: report.edges,
            ..sample
        }))
    }
}

impl Sampling for BpfSampler {
    fn name(&self) -> &'static str {
        "bpf"
    }

    fn mappings(&self, target: &Target) -> Result<Mappings> {
        let mut mappings = Mappings::default();
        for report in self.reader.mappings(target)? {
            mappings.secondary_mmu |= report.secondary_mmu != 0;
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
        if mappings.secondary_mmu {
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
        _: Detail,
    ) -> Result<Scan> {
        let mut samples = Vec::new();
        let mut spans = spans.to_vec();
        for _ in 0..WALK_LIMIT {
            if spans.is_empty() || samples.len() >= limit {
                break;
            }
            let (reports, stopped_at) = self.reader.scan(target, &spans, limit - samples.len())?;
            for report in &reports {
                samples.extend(self.sample(target, report)?);
            }
            spans = spans.iter().filter_map(|span| span.from(stopped_at)).collect();
        }
        Ok(Scan { samples, resume: spans.first().map(|span| span.start) })
    }

    fn sees_accesses(&self, layout: &Layout, area: &Area) -> bool {
        !layout.secondary_mmu && !area.locked
    }

    fn clear_accessed(&self, target: &Target, region: Region) -> Result<bool> {
        thread::sleep(BREATHER);
        madvise::mark_cold(target, region)
    }

    fn clearing_deactivates(&self) -> bool {
        true
    }
}
