//! Which parts of an address space could hold huge pages, and what bars the others.

pub(crate) mod smaps;

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use hugepaged_types::{Bytes, Region, Span, VirtAddr, VmaExclusion};

use crate::mutex::lock;
use crate::pagemap::Entry;
use crate::{Result, Target, sys};

/// An inaccessible mapping up to this size may be the guard below a thread's stack.
const MAX_GUARD: Bytes = Bytes::mib(1);

/// Smaller mappings of QEMU are video memory, ROMs or the arenas of `malloc`.
const MIN_GUEST_RAM: Bytes = Bytes::mib(128);

/// The kernel's `VM_*` flags that matter here.
pub(crate) mod vm {
    pub const READ: u64 = 0x1;
    pub const WRITE: u64 = 0x2;
    pub const GROWSDOWN: u64 = 0x100;
    pub const UFFD_MISSING: u64 = 0x200;
    pub const UFFD_WP: u64 = 0x1000;
    pub const LOCKED: u64 = 0x2000;
    pub const HUGEPAGE: u64 = 0x2000_0000;
    pub const NOHUGEPAGE: u64 = 0x4000_0000;
    pub const MERGEABLE: u64 = 0x8000_0000;
    /// These two are not the kernel's: `smaps` shows some `LazyFree`, or `THPeligible: 0`.
    pub const HAS_LAZY_FREE: u64 = 1 << 63;
    pub const INELIGIBLE: u64 = 1 << 62;
}

/// A private anonymous mapping.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Mapping {
    pub start: VirtAddr,
    pub end: VirtAddr,
    pub flags: u64,
}

impl Mapping {
    fn guards(&self, above: &Self) -> bool {
        self.flags & vm::READ == 0
            && self.end == above.start
            && Bytes(self.end.0 - self.start.0) <= MAX_GUARD
    }

    fn exclusion(&self, only_advised: bool) -> Option<VmaExclusion> {
        let has = |flags| self.flags & flags != 0;
        // This one goes first, as it also bars splitting.
        if has(vm::UFFD_MISSING | vm::UFFD_WP) {
            Some(VmaExclusion::Userfaultfd)
        } else if has(vm::GROWSDOWN) {
            Some(VmaExclusion::Stack)
        } else if has(vm::NOHUGEPAGE) {
            Some(VmaExclusion::NoHugePage)
        } else if !has(vm::WRITE) {
            Some(VmaExclusion::ReadOnly)
        } else {
            (only_advised && !has(vm::HUGEPAGE)).then_some(VmaExclusion::NotAdvised)
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Mappings {
    /// In address order.
    pub anonymous: Vec<Mapping>,
    /// The process is under `PR_THP_DISABLE_EXCEPT_ADVISED`.
    pub only_advised: bool,
    pub vcpus: u16,
}

impl Mappings {
    /// QEMU aligns each memory backend to a region and puts a guard above it. It maps the first one
    /// first, which is highest.
    fn guest_ram(&self) -> Vec<Span> {
        let is_ram = |pair: &&[Mapping]| {
            let [ram, guard] = [pair[0], pair[1]];
            self.vcpus > 0
                && ram.flags & vm::WRITE != 0
                && (guard.start, guard.flags & vm::READ) == (ram.end, 0)
                && ram.start.0.is_multiple_of(Bytes::REGION.0)
                && Bytes(ram.end.0 - ram.start.0) >= MIN_GUEST_RAM
        };
        let backends = self.anonymous.windows(2).rev().filter(is_ram);
        backends.filter_map(|pair| Span::within(pair[0].start, pair[0].end)).collect()
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Area {
    pub span: Span,
    pub exclusion: Option<VmaExclusion>,
    pub locked: bool,
    /// By KSM.
    pub mergeable: bool,
    /// Only `smaps` tells this.
    pub has_lazy_free: bool,
}

#[derive(Debug, Default)]
pub(crate) struct Layout {
    pub areas: Vec<Area>,
    /// Mappings of any size under userfaultfd.
    userfaultfd: Vec<Mapping>,
    pub vcpus: u16,
    pub guest_ram: Vec<Span>,
}

impl Layout {
    /// `stack_tops` is called at most once, and returns sorted addresses.
    fn new(
        mappings: &Mappings,
        is_marker: impl Fn(VirtAddr) -> bool,
        stack_tops: impl Fn() -> Vec<VirtAddr>,
    ) -> Self {
        let mut tops = None;
        let mut areas = Vec::new();
        let mut below: Option<&Mapping> = None;
        for mapping in &mappings.anonymous {
            let is_guarded = below.replace(mapping).is_some_and(|below| below.guards(mapping));
            let span = Span::within(mapping.start, mapping.end);
            let Some(span) = span.filter(|_| mapping.flags & vm::READ != 0) else { continue };
            let [locked, mergeable, has_lazy_free] = [vm::LOCKED, vm::MERGEABLE, vm::HAS_LAZY_FREE]
                .map(|flag| mapping.flags & flag != 0);
            let exclusion = mapping.exclusion(mappings.only_advised);
            let area = Area { span, exclusion, locked, mergeable, has_lazy_free };
            // From glibc 2.42 on, the guard is a marker in the stack's own mapping.
            let is_guarded = is_guarded || is_marker(mapping.start);

            // The kernel merges a stack with a like mapping above it, so a stack ends at its thread's
            // descriptor, not at the end of its mapping.
            let mut stack_end = span.start;
            if is_guarded && area.exclusion != Some(VmaExclusion::Userfaultfd) {
                let tops: &Vec<_> = tops.get_or_insert_with(&stack_tops);
                let top = tops[..tops.partition_point(|top| *top < mapping.end)].last();
                if let Some(&top) = top.filter(|top| **top >= mapping.start) {
                    stack_end = Region::containing(top).next().clamp(span.start, span.end);
                }
            }
            if stack_end > span.start {
                let span = Span { end: stack_end, ..span };
                areas.push(Area { span, exclusion: Some(VmaExclusion::Stack), ..area });
            }
            areas.extend(span.from(stack_end).map(|span| Area { span, ..area }));
        }
        let is_registered = |it: &Mapping| it.exclusion(false) == Some(VmaExclusion::Userfaultfd);
        let userfaultfd = mappings.anonymous.iter().copied().filter(is_registered).collect();
        Self { areas, userfaultfd, vcpus: mappings.vcpus, guest_ram: mappings.guest_ram() }
    }

    /// What rules out a split anywhere in the region, which need not lie in one mapping.
    pub fn split_exclusion(&self, region: Region) -> Option<VmaExclusion> {
        let overlaps = |it: &Mapping| it.start < region.next().start() && region.start() < it.end;
        self.userfaultfd.iter().any(overlaps).then_some(VmaExclusion::Userfaultfd)
    }

    pub fn area_of(&self, region: Region) -> Option<&Area> {
        let index = self.areas.partition_point(|area| area.span.end <= region);
        self.areas.get(index).filter(|area| area.span.contains(region))
    }
}

/// The main thread is left out: its descriptor lies beside the heap, not on its stack.
fn stack_tops(target: &Target) -> Vec<VirtAddr> {
    let others = target.threads().into_iter().filter(|&tid| tid != target.pid());
    let mut tops: Vec<_> = others.filter_map(|tid| sys::robust_list(tid).ok()).collect();
    tops.sort_unstable();
    tops
}

#[derive(Debug, Default)]
pub(crate) struct LayoutCache {
    latest: Mutex<Option<(Instant, Arc<Layout>)>>,
    pub smaps: smaps::Cache,
}

impl LayoutCache {
    pub fn get(
        &self,
        target: &Target,
        max_age: Duration,
        read: impl FnOnce() -> Result<Mappings>,
    ) -> Result<Arc<Layout>> {
        let mut latest = lock(&self.latest);
        if let Some((_, layout)) =
            latest.as_ref().filter(|(read_at, _)| read_at.elapsed() < max_age)
        {
            return Ok(Arc::clone(layout));
        }
        let is_marker = |page| target.pagemap.entry(page).is_ok_and(Entry::is_swapped);
        let layout = Arc::new(Layout::new(&read()?, is_marker, || stack_tops(target)));
        *latest = Some((Instant::now(), Arc::clone(&layout)));
        Ok(layout)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MIB: u64 = 1 << 20;

    fn exclusions(
        anonymous: &[(u64, u64, u64)],
        stack_top: u64,
    ) -> Vec<(u64, u64, Option<VmaExclusion>)> {
        let mapping =
            |&(start, end, flags)| Mapping { start: VirtAddr(start), end: VirtAddr(end), flags };
        let mappings =
            Mappings { anonymous: anonymous.iter().map(mapping).collect(), ..Default::default() };
        let layout = Layout::new(&mappings, |_| false, || vec![VirtAddr(stack_top)]);
        layout.areas.iter().map(|a| (a.span.start.0, a.span.end.0, a.exclusion)).collect()
    }

    #[test]
    fn a_heap_merged_with_the_stack_below_it_is_not_a_stack() {
        let mappings = [(8 * MIB - 4096, 8 * MIB, 0), (8 * MIB, 64 * MIB, vm::READ | vm::WRITE)];
        let expected = [(4, 8, Some(VmaExclusion::Stack)), (8, 32, None)];
        assert_eq!(exclusions(&mappings, 16 * MIB - 64), expected);
    }

    #[test]
    fn guest_ram_is_what_is_large_aligned_and_guarded_in_a_process_with_vcpus() {
        let guarded = |start: u64, end: u64| {
            [(start, end, vm::READ | vm::WRITE), (end, end + 4096, 0)].map(|(start, end, flags)| {
                Mapping { start: VirtAddr(start), end: VirtAddr(end), flags }
            })
        };
        let (video, unaligned) = (guarded(2 * MIB, 18 * MIB), guarded(20 * MIB + 4096, 300 * MIB));
        let (second, first) = (guarded(512 * MIB, 768 * MIB), guarded(1024 * MIB, 2048 * MIB));
        let anonymous = [video, unaligned, second, first].concat();
        let mut mappings = Mappings { anonymous, ..Default::default() };
        assert_eq!(mappings.guest_ram(), []);
        mappings.vcpus = 1;
        let spans: Vec<_> = mappings.guest_ram().iter().map(|it| (it.start.0, it.end.0)).collect();
        assert_eq!(spans, [(512, 1024), (256, 384)]);
    }

    #[test]
    fn a_stack_needs_both_a_guard_and_a_thread() {
        let heap = (8 * MIB, 64 * MIB, vm::READ | vm::WRITE);
        assert_eq!(exclusions(&[heap], 16 * MIB), [(4, 32, None)]);
        assert_eq!(exclusions(&[(8 * MIB - 4096, 8 * MIB, 0), heap], 99 * MIB), [(4, 32, None)]);
    }
}
