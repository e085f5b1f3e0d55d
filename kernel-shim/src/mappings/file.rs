//! Mappings of files and shared memory, and where they put each region of their object.

use hugepaged_types::{Bytes, Region, Span, VirtAddr, VmaExclusion};

use super::vma::{Vma, vm};

/// Tells inodes apart.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct ObjectKey {
    pub(crate) device: u64,
    pub(crate) inode: u64,
    /// A SysV segment's inode number is its ID, which is unique only in its IPC namespace.
    pub(crate) generation: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct FileVma {
    pub vma: Vma,
    pub object: ObjectKey,
    pub offset: Bytes,
}

impl FileVma {
    /// The object's regions that lie whole in the VMA, if it could map them as huge pages at all.
    pub(super) fn regions(&self) -> Option<Span> {
        let Self { vma, offset, .. } = self;
        // A private writable mapping may hold copies, and then the kernel refuses all of it.
        let has_copies = vma.has(vm::WRITE) && !vma.has(vm::MAYSHARE);
        if has_copies || vma.has(vm::HUGETLB | vm::IO | vm::PFNMAP) || !vma.has(vm::READ) {
            return None;
        }
        let end = offset.0.checked_add(vma.end.0 - vma.start.0)?;
        Span::within(VirtAddr(offset.0), VirtAddr(end)).filter(|span| span.end <= Region::END)
    }

    pub(super) fn mapping(&self, only_advised: bool) -> Option<ObjectMapping> {
        let Self { vma, object, offset } = *self;
        let regions = self.regions()?;
        Some(ObjectMapping {
            object,
            regions,
            start: VirtAddr(vma.start.0 + (regions.start.start().0 - offset.0)),
            vma: (vma.start, vma.end),
            opt_out: vma.opt_out(only_advised),
            is_writable: vma.has(vm::WRITE),
            is_executable: vma.has(vm::EXEC),
            is_locked: vma.has(vm::LOCKED),
        })
    }
}

/// The whole regions of an object that one VMA maps.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ObjectMapping {
    pub object: ObjectKey,
    /// Numbered by their offset in the object.
    pub regions: Span,
    /// The address of the first of them.
    start: VirtAddr,
    pub(crate) vma: (VirtAddr, VirtAddr),
    pub(crate) opt_out: Option<VmaExclusion>,
    /// Only a shared mapping can be.
    pub is_writable: bool,
    pub(crate) is_executable: bool,
    pub(crate) is_locked: bool,
}

impl ObjectMapping {
    /// Whether PMDs can map the regions.
    pub fn is_aligned(&self) -> bool {
        self.start.0.is_multiple_of(Bytes::REGION.0)
    }

    /// The address of a region that is not before the mapping's first.
    pub fn address_of(&self, region: Region) -> VirtAddr {
        VirtAddr(self.start.0 + Bytes::regions(region.0 - self.regions.start.0).0)
    }

    /// The virtual region in which a region of the object starts.
    pub fn to_virtual(&self, region: Region) -> Region {
        Region::containing(self.address_of(region))
    }

    pub(crate) fn to_object(self, virtual_region: Region) -> Region {
        Region(self.regions.start.0 + (virtual_region.0 - Region::containing(self.start).0))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MIB: u64 = 1 << 20;
    const SHARED: u64 = vm::READ | vm::WRITE | vm::MAYSHARE;

    fn mapping(start: u64, length: u64, offset: u64, flags: u64) -> Option<ObjectMapping> {
        let vma = Vma { start: VirtAddr(start), end: VirtAddr(start + length), flags };
        let object = ObjectKey { device: 1, inode: 1, generation: 0 };
        FileVma { vma, object, offset: Bytes(offset) }.mapping(false)
    }

    #[test]
    fn a_mapping_is_aligned_when_address_and_offset_agree() {
        let code = mapping(65 * MIB, 8 * MIB, MIB, vm::READ).unwrap();
        assert_eq!(code.regions, Span { start: Region(1), end: Region(4) });
        assert_eq!((code.is_aligned(), code.address_of(Region(2))), (true, VirtAddr(68 * MIB)));
        assert!(!mapping(65 * MIB, 8 * MIB, 0, SHARED).unwrap().is_aligned());
    }

    #[test]
    fn copies_devices_and_slivers_are_no_mappings_of_an_object() {
        assert!(mapping(64 * MIB, 8 * MIB, 0, vm::READ | vm::WRITE).is_none());
        assert!(mapping(64 * MIB, 8 * MIB, 0, SHARED | vm::PFNMAP).is_none());
        assert!(mapping(64 * MIB, 2 * MIB, 4096, SHARED).is_none());
        assert!(mapping(64 * MIB, 8 * MIB, u64::MAX - 4095, SHARED).is_none());
    }

    #[test]
    fn each_region_lies_inside_its_vma_and_converts_back() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..2000 {
            let [start, length, offset] = [(); 3].map(|()| random.u64(..8192) * 4096);
            let Some(mapping) = mapping(start, length, offset, SHARED) else { continue };
            for region in mapping.regions.regions() {
                let address = mapping.address_of(region).0;
                assert_eq!(address - start + offset, region.start().0);
                assert!(address + 2 * MIB <= start + length);
                assert_eq!(mapping.to_object(mapping.to_virtual(region)), region);
            }
        }
    }
}
