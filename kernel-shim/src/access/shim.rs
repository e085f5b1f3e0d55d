//! The patched kernel's sampler: `MMSHIM_IOC_SCAN` reads and clears the accessed bits.

use hugepaged_mmshim::abi;
use hugepaged_types::{Access, Bytes, Node, Region, RegionSample, Span, VirtAddr, VmaExclusion};

use super::sampler::{Detail, Query, Sampler, SamplerKind, Scan};
use crate::mappings::smaps;
use crate::mappings::vma::{VmaMap, VmaRange, Vmas};
use crate::{Process, Result, Shim};

/// The most ioctls in one scan. Each is bounded, so this bounds the scan.
const CALL_LIMIT: usize = 4096;

impl Sampler for Shim {
    fn kind(&self) -> SamplerKind {
        SamplerKind::Shim
    }

    fn vmas(&self, process: &Process) -> Result<Vmas> {
        smaps::read_without_flags(process.thread())
    }

    fn scan(&self, process: &Process, query: &Query<'_>) -> Result<Scan> {
        // For a KVM guest, each page's accessed bit takes the guest's MMU lock.
        let with_access = query.detail == Detail::Access || query.map.vcpus == 0;
        let flags = if with_access { abi::SCAN_ACCESSED } else { 0 };
        query.walk(CALL_LIMIT, |span, samples| {
            let regions = usize::try_from(span.length()).unwrap_or(usize::MAX);
            let limit = regions.min(query.limit - samples.len());
            let (reports, next) = self.scan_span(process, span, flags, limit)?;
            samples.extend(reports.iter().map(|report| sample_of(report, with_access)));
            Ok(Some(next))
        })
    }

    fn sees_accesses(&self, _: &VmaMap, _: &VmaRange) -> bool {
        true
    }

    fn clear_accessed(&self, process: &Process, region: Region) -> Result<bool> {
        let (reports, _) = self.scan_span(process, Span::single(region), abi::SCAN_CLEAR, 1)?;
        Ok(!reports.is_empty())
    }
}

fn sample_of(report: &abi::Region, with_access: bool) -> RegionSample {
    let has = |flag| report.flags & flag != 0;
    let exclusions = [
        (abi::REGION_USERFAULTFD, VmaExclusion::Userfaultfd),
        (abi::REGION_GROWSDOWN, VmaExclusion::Stack),
        (abi::REGION_NOHUGEPAGE, VmaExclusion::NoHugePage),
        (abi::REGION_READ_ONLY, VmaExclusion::ReadOnly),
    ];
    RegionSample {
        region: Region::containing(VirtAddr(report.addr)),
        huge: Bytes(1 << report.page_shift) > Bytes::PAGE,
        resident: report.present,
        shared: report.shared,
        merged: has(abi::REGION_KSM),
        swapped: report.swapped,
        locked: has(abi::REGION_LOCKED),
        access: if with_access { Access::Touched(report.accessed) } else { Access::NotRead },
        edges: report.edges,
        exclusion: exclusions
            .into_iter()
            .find(|(flag, _)| has(*flag))
            .map(|(_, exclusion)| exclusion),
        node: report.node.try_into().ok().map(Node),
        heads_gigabyte: has(abi::REGION_HEAD) && !has(abi::REGION_EXECUTABLE),
        gigantic: has(abi::REGION_GIGANTIC),
        ..RegionSample::default()
    }
    .with_lazy_free(report.lazy_free)
}
