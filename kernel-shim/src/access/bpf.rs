//! The stock kernel's best sampler: BPF reads the accessed bits, and `MADV_COLD` clears them.

use std::thread;
use std::time::Duration;

use hugepaged_types::{Access, Bytes, PAGES_PER_REGION, Region, RegionSample, Span, VirtAddr};

use super::bpf_reader::{Reader, RegionReport};
use super::residency;
use super::sampler::{Detail, Query, Sampler, SamplerKind, Scan};
use crate::mappings::file::{FileVma, ObjectKey};
use crate::mappings::smaps;
use crate::mappings::vma::{Vma, VmaMap, VmaRange, Vmas};
use crate::process::kpageflags::KPageFlags;
use crate::process::privileges;
use crate::scratch::Scratch;
use crate::sys::Advice;
use crate::{Error, Process, Result};

/// A pause between two `MADV_COLD` calls, which lets in a writer that waits for the mmap lock.
const MMAP_LOCK_PAUSE: Duration = Duration::from_micros(20);
/// The most walks in one scan, so that a scan of mostly empty tables also ends soon.
const WALK_LIMIT: usize = 64;

pub(crate) struct BpfSampler {
    reader: Reader,
    flags: KPageFlags,
    /// Whether `MADV_COLD` leaves a large folio alone when it covers all of it.
    keeps_whole_folios: bool,
}

impl BpfSampler {
    pub fn probe(ourselves: &Process) -> Result<Self> {
        const FILLED: u16 = 300;
        privileges::require_cap_sys_nice()?;
        let reader = Reader::load(ourselves)?;
        let flags = KPageFlags::open();
        let keeps_whole_folios = cold_keeps_whole_folios(ourselves, &flags)?;
        let sampler = Self { reader, flags, keeps_whole_folios };
        let scratch = Scratch::new(FILLED, 1)?;
        let cleared = mark_cold(ourselves, scratch.region())?;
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
        process: &Process,
        report: &RegionReport,
        query: &Query<'_>,
    ) -> Result<Option<RegionSample>> {
        let region = report.region();
        let sample = if report.read_only == 0 || query.is_object {
            Some(RegionSample {
                huge: report.is_huge(),
                swapped: report.swapped,
                ..RegionSample::private(region, report.resident, Access::NotRead)
            })
        } else if report.is_huge() {
            residency::count_huge(region, process.pagemap.entry(region.start())?, &self.flags)
        } else {
            let counted = residency::count(region, &process.pagemap.region(region)?, &self.flags);
            Some(RegionSample { resident: report.resident, ..counted })
        };
        let lazy_free =
            if query.is_object { 0 } else { self.lazy_free(process, report, query.detail)? };
        Ok(sample.map(|sample| RegionSample {
            access: Access::Touched(report.accessed),
            edges: report.edges,
            ..sample.with_lazy_free(lazy_free)
        }))
    }

    /// Counts lazily freed pages. Pages that came back from swap are clean too, so kpageflags must
    /// confirm: for one page as a sample, or for all of them before an action.
    fn lazy_free(&self, process: &Process, report: &RegionReport, detail: Detail) -> Result<u16> {
        if report.clean == 0 {
            return Ok(0);
        }
        if detail == Detail::Exact {
            let entries = process.pagemap.region(report.region())?;
            return Ok(residency::count_marked_lazy_free(&entries, &self.flags).min(report.clean));
        }
        let entry = process.pagemap.entry(report.region().page(report.clean_index))?;
        let is_marked = residency::is_marked_lazy_free(self.flags.of(entry.frame()));
        Ok(if is_marked { report.clean } else { 0 })
    }
}

/// Clears the region's accessed bits. A PMD mapping stays whole, as the advice covers all of it.
fn mark_cold(process: &Process, region: Region) -> Result<bool> {
    Ok(process.madvise(region, Bytes::REGION, Advice::Cold)?.is_ok())
}

/// Whether `MADV_COLD` spares a large folio that PTEs map in full, as it does from Linux 6.10 on.
/// False, the cautious answer, if no huge page can be allocated to try it on.
fn cold_keeps_whole_folios(ourselves: &Process, flags: &KPageFlags) -> Result<bool> {
    let scratch = Scratch::new(PAGES_PER_REGION, 1)?;
    let region = scratch.region();
    let _ = ourselves.madvise(region, Bytes::REGION, Advice::Collapse)?;
    scratch.split_pmd()?;
    mark_cold(ourselves, region)?;
    let entries = ourselves.pagemap.region(region)?;
    Ok(flags.large_folios(&entries).iter().any(|folio| folio.is_fully_mapped(&entries)))
}

impl Sampler for BpfSampler {
    fn kind(&self) -> SamplerKind {
        SamplerKind::Bpf
    }

    fn vmas(&self, process: &Process) -> Result<Vmas> {
        let mut vmas = Vmas::default();
        let mut has_notifiers = false;
        for report in self.reader.vmas(process)? {
            has_notifiers |= report.has_notifiers != 0;
            vmas.only_advised |= report.only_advised != 0;
            // The iterator drops the lock between reads, so a VMA that grew can come twice.
            let seen_up_to = vmas.anonymous.last().map_or(0, |last| last.end.0);
            let (start, end) = (VirtAddr(report.start), VirtAddr(report.end));
            let vma = Vma { start, end, flags: report.vm_flags };
            if report.anonymous != 0 && report.end > seen_up_to {
                vmas.anonymous.push(Vma { start: start.max(VirtAddr(seen_up_to)), ..vma });
            } else if report.anonymous == 0 && report.device != 0 {
                let (device, generation) = (report.device.into(), report.generation.into());
                let object = ObjectKey { device, inode: report.inode, generation };
                vmas.add_file(FileVma { vma, object, offset: Bytes::pages(report.pgoff) });
            }
        }
        if has_notifiers {
            // Only their names tell a vCPU's VMAs from a device's.
            vmas.vcpus = smaps::read_without_flags(process.thread())?.vcpus;
        }
        Ok(vmas)
    }

    fn scan(&self, process: &Process, query: &Query<'_>) -> Result<Scan> {
        let limit = query.limit;
        let mut samples = Vec::new();
        let mut spans = query.spans.to_vec();
        for _ in 0..WALK_LIMIT {
            if spans.is_empty() || samples.len() >= limit {
                break;
            }
            let (reports, stopped_at) = self.reader.scan(process, &spans, limit - samples.len())?;
            for report in &reports {
                samples.extend(self.sample(process, report, query)?);
            }
            spans = spans.iter().filter_map(|span| span.from(stopped_at)).collect();
        }
        Ok(Scan { samples, resume: spans.first().map(|span| span.start) })
    }

    fn sees_accesses(&self, map: &VmaMap, range: &VmaRange) -> bool {
        // A guest's accesses set bits only in KVM's tables. A device's do not use the CPU's TLB.
        map.vcpus == 0 && !range.locked
    }

    fn clearing_would_split(&self, process: &Process, region: Region) -> Result<bool> {
        let (reports, _) = self.reader.scan(process, &[Span::single(region)], 1)?;
        if reports.first().is_none_or(RegionReport::is_huge) {
            return Ok(false);
        }
        let entries = process.pagemap.region(region)?;
        let folios = self.flags.large_folios(&entries);
        Ok(folios.iter().any(|folio| !(self.keeps_whole_folios && folio.is_fully_mapped(&entries))))
    }

    fn clears_shared_pages(&self) -> bool {
        false
    }

    fn clear_accessed(&self, process: &Process, region: Region) -> Result<bool> {
        thread::sleep(MMAP_LOCK_PAUSE);
        mark_cold(process, region)
    }
}
