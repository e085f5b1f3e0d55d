//! VMAs, and the map of their whole regions that scans go by.

use hugepaged_types::{Bytes, Region, Span, VirtAddr, VmaExclusion};

use super::file::{FileVma, ObjectMapping};

/// An inaccessible mapping up to this size may be the guard below a thread's stack.
const MAX_GUARD: Bytes = Bytes::mib(1);

/// Smaller mappings of QEMU are video memory, ROMs or the arenas of `malloc`.
const MIN_GUEST_RAM: Bytes = Bytes::mib(128);

/// The kernel's `VM_*` flags that matter here.
pub(crate) mod vm {
    pub const READ: u64 = 0x1;
    pub const WRITE: u64 = 0x2;
    pub const EXEC: u64 = 0x4;
    pub const MAYSHARE: u64 = 0x80;
    pub const GROWSDOWN: u64 = 0x100;
    pub const UFFD_MISSING: u64 = 0x200;
    pub const PFNMAP: u64 = 0x400;
    pub const UFFD_WP: u64 = 0x1000;
    pub const LOCKED: u64 = 0x2000;
    pub const IO: u64 = 0x4000;
    pub const HUGETLB: u64 = 0x40_0000;
    pub const HUGEPAGE: u64 = 0x2000_0000;
    pub const NOHUGEPAGE: u64 = 0x4000_0000;
    pub const MERGEABLE: u64 = 0x8000_0000;
    /// The last two flags are not the kernel's: `smaps` shows some `LazyFree`, or `THPeligible: 0`.
    pub const HAS_LAZY_FREE: u64 = 1 << 63;
    pub const INELIGIBLE: u64 = 1 << 62;
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Vma {
    pub start: VirtAddr,
    pub end: VirtAddr,
    pub flags: u64,
}

impl Vma {
    pub fn has(&self, any_of: u64) -> bool {
        self.flags & any_of != 0
    }

    /// The VMA's whole regions, if it has any.
    pub fn span(&self) -> Option<Span> {
        Span::within(self.start, self.end)
    }

    fn has_userfaultfd(&self) -> bool {
        self.has(vm::UFFD_MISSING | vm::UFFD_WP)
    }

    fn guards(&self, above: &Self) -> bool {
        !self.has(vm::READ)
            && self.end == above.start
            && Bytes(self.end.0 - self.start.0) <= MAX_GUARD
    }

    /// What the process has asked for that rules out promotion.
    pub fn opt_out(&self, only_advised: bool) -> Option<VmaExclusion> {
        // Userfaultfd comes first, as it also rules out splitting.
        if self.has_userfaultfd() {
            Some(VmaExclusion::Userfaultfd)
        } else if self.has(vm::GROWSDOWN) {
            Some(VmaExclusion::Stack)
        } else if self.has(vm::NOHUGEPAGE) {
            Some(VmaExclusion::NoHugePage)
        } else {
            (only_advised && !self.has(vm::HUGEPAGE)).then_some(VmaExclusion::NotAdvised)
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Vmas {
    /// The private anonymous VMAs, in address order.
    pub anonymous: Vec<Vma>,
    /// The VMAs that hold whole regions of an object, in address order.
    pub files: Vec<FileVma>,
    /// Anonymous memory need not be writable to be collapsed.
    pub collapses_read_only: bool,
    /// The process is under `PR_THP_DISABLE_EXCEPT_ADVISED`.
    pub only_advised: bool,
    pub vcpus: u16,
}

impl Vmas {
    pub fn add_file(&mut self, file: FileVma) {
        if file.regions().is_some() {
            self.files.push(file);
        }
    }

    pub fn objects(&self) -> Vec<ObjectMapping> {
        self.files.iter().filter_map(|file| file.mapping(self.only_advised)).collect()
    }

    fn exclusion(&self, vma: &Vma) -> Option<VmaExclusion> {
        let is_sealed = !(vma.has(vm::WRITE) || self.collapses_read_only);
        vma.opt_out(self.only_advised).or(is_sealed.then_some(VmaExclusion::ReadOnly))
    }

    /// QEMU aligns each memory backend to a region and puts a guard above it. The first backend is
    /// mapped first, and so lies highest.
    fn guest_ram(&self) -> Vec<Span> {
        let is_ram = |pair: &&[Vma]| {
            let [ram, guard] = [pair[0], pair[1]];
            self.vcpus > 0
                && ram.has(vm::WRITE)
                && guard.start == ram.end
                && !guard.has(vm::READ)
                && ram.start.0.is_multiple_of(Bytes::REGION.0)
                && Bytes(ram.end.0 - ram.start.0) >= MIN_GUEST_RAM
        };
        let backends = self.anonymous.windows(2).rev().filter(is_ram);
        backends.filter_map(|pair| pair[0].span()).collect()
    }
}

/// The whole regions of a VMA, or of the part of it that is or is not a thread's stack.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct VmaRange {
    pub span: Span,
    pub exclusion: Option<VmaExclusion>,
    pub locked: bool,
    pub writable: bool,
    /// Whether KSM may merge the pages.
    pub mergeable: bool,
    /// Whether the VMA has `MADV_FREE` pages, which only `smaps` tells.
    pub has_lazy_free: bool,
}

#[derive(Debug, Default)]
pub(crate) struct VmaMap {
    pub ranges: Vec<VmaRange>,
    /// VMAs of any size under userfaultfd.
    userfaultfd: Vec<Vma>,
    pub vcpus: u16,
    pub guest_ram: Vec<Span>,
    pub objects: Vec<ObjectMapping>,
}

impl VmaMap {
    /// `stack_tops` is called at most once, and returns sorted addresses.
    pub fn new(
        vmas: &Vmas,
        is_marker: impl Fn(VirtAddr) -> bool,
        stack_tops: impl Fn() -> Vec<VirtAddr>,
    ) -> Self {
        let mut tops = None;
        let mut ranges = Vec::new();
        let mut below: Option<&Vma> = None;
        for vma in &vmas.anonymous {
            let has_guard_vma = below.is_some_and(|below| below.guards(vma));
            below = Some(vma);
            let Some(span) = vma.span() else { continue };
            if !vma.has(vm::READ) {
                continue;
            }
            let range = VmaRange {
                span,
                exclusion: vmas.exclusion(vma),
                locked: vma.has(vm::LOCKED),
                writable: vma.has(vm::WRITE),
                mergeable: vma.has(vm::MERGEABLE),
                has_lazy_free: vma.has(vm::HAS_LAZY_FREE),
            };
            // From glibc 2.42 on, the guard is a PTE marker in the stack's own VMA.
            let is_guarded = has_guard_vma || is_marker(vma.start);

            // The kernel merges a stack with a similar VMA above, so a stack ends at its thread's
            // descriptor, not at the end of its VMA.
            let mut stack_end = span.start;
            if is_guarded && !vma.has_userfaultfd() {
                let tops: &Vec<_> = tops.get_or_insert_with(&stack_tops);
                let top = tops[..tops.partition_point(|top| *top < vma.end)].last();
                if let Some(&top) = top.filter(|top| **top >= vma.start) {
                    stack_end = Region::containing(top).next().clamp(span.start, span.end);
                }
            }
            if stack_end > span.start {
                let span = Span { end: stack_end, ..span };
                ranges.push(VmaRange { span, exclusion: Some(VmaExclusion::Stack), ..range });
            }
            ranges.extend(span.from(stack_end).map(|span| VmaRange { span, ..range }));
        }
        let userfaultfd = vmas.anonymous.iter().copied().filter(Vma::has_userfaultfd).collect();
        let (guest_ram, objects) = (vmas.guest_ram(), vmas.objects());
        Self { ranges, userfaultfd, vcpus: vmas.vcpus, guest_ram, objects }
    }

    /// What rules out a split anywhere in the region, which need not lie in one VMA.
    pub fn split_exclusion(&self, region: Region) -> Option<VmaExclusion> {
        let overlaps = |vma: &Vma| vma.start < region.next().start() && region.start() < vma.end;
        self.userfaultfd.iter().any(overlaps).then_some(VmaExclusion::Userfaultfd)
    }

    pub fn range_of(&self, region: Region) -> Option<&VmaRange> {
        let index = self.ranges.partition_point(|range| range.span.end <= region);
        self.ranges.get(index).filter(|range| range.span.contains(region))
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
            |&(start, end, flags)| Vma { start: VirtAddr(start), end: VirtAddr(end), flags };
        let vmas =
            Vmas { anonymous: anonymous.iter().map(mapping).collect(), ..Default::default() };
        let map = VmaMap::new(&vmas, |_| false, || vec![VirtAddr(stack_top)]);
        map.ranges.iter().map(|a| (a.span.start.0, a.span.end.0, a.exclusion)).collect()
    }

    #[test]
    fn a_heap_merged_with_the_stack_below_it_is_not_a_stack() {
        let vmas = [(8 * MIB - 4096, 8 * MIB, 0), (8 * MIB, 64 * MIB, vm::READ | vm::WRITE)];
        let expected = [(4, 8, Some(VmaExclusion::Stack)), (8, 32, None)];
        assert_eq!(exclusions(&vmas, 16 * MIB - 64), expected);
    }

    #[test]
    fn guest_ram_is_what_is_large_aligned_and_guarded_in_a_process_with_vcpus() {
        let guarded = |start: u64, end: u64| {
            [(start, end, vm::READ | vm::WRITE), (end, end + 4096, 0)].map(|(start, end, flags)| {
                Vma { start: VirtAddr(start), end: VirtAddr(end), flags }
            })
        };
        let (video, unaligned) = (guarded(2 * MIB, 18 * MIB), guarded(20 * MIB + 4096, 300 * MIB));
        let (second, first) = (guarded(512 * MIB, 768 * MIB), guarded(1024 * MIB, 2048 * MIB));
        let anonymous = [video, unaligned, second, first].concat();
        let mut vmas = Vmas { anonymous, ..Default::default() };
        assert_eq!(vmas.guest_ram(), []);
        vmas.vcpus = 1;
        let spans: Vec<_> = vmas.guest_ram().iter().map(|it| (it.start.0, it.end.0)).collect();
        assert_eq!(spans, [(512, 1024), (256, 384)]);
    }

    #[test]
    fn a_stack_needs_both_a_guard_and_a_thread() {
        let heap = (8 * MIB, 64 * MIB, vm::READ | vm::WRITE);
        assert_eq!(exclusions(&[heap], 16 * MIB), [(4, 32, None)]);
        assert_eq!(exclusions(&[(8 * MIB - 4096, 8 * MIB, 0), heap], 99 * MIB), [(4, 32, None)]);
    }
}
