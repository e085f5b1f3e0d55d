//! Counts a region's resident, shared and lazily freed pages, from pagemap and kpageflags.

use hugepaged_types::{Access, PAGES_PER_REGION, Region, RegionSample};
use procfs::PhysicalPageFlags as Flags;

use crate::process::kpageflags::KPageFlags;
use crate::process::pagemap::{Entries, Entry, maps_whole_block};

pub(super) fn count(region: Region, entries: &Entries, flags: &KPageFlags) -> RegionSample {
    let mut sample = RegionSample::private(region, 0, Access::NotRead);
    let mut zero_frame = None;
    // Flags cost a call a frame. After this many shared pages, the rest are taken to be shared too,
    // which is the cautious view.
    let mut lookups_left = 4;
    for entry in entries {
        sample.swapped += u16::from(entry.is_swapped());
        if !entry.is_present() || (zero_frame.is_some() && entry.frame() == zero_frame) {
            continue;
        }
        if !entry.is_exclusive() {
            if lookups_left > 0 {
                if flags.has(entry.frame(), Flags::ZERO_PAGE) {
                    zero_frame = entry.frame();
                    continue;
                }
                lookups_left -= 1;
                sample.merged |= flags.has(entry.frame(), Flags::KSM);
            }
            sample.shared += 1;
        }
        sample.resident += 1;
    }
    sample
}

/// `None` for the huge zero page.
pub(super) fn count_huge(region: Region, first: Entry, flags: &KPageFlags) -> Option<RegionSample> {
    let is_zero = !first.is_exclusive() && flags.has(first.frame(), Flags::ZERO_PAGE);
    (!is_zero).then_some(RegionSample {
        huge: true,
        shared: if first.is_exclusive() { 0 } else { PAGES_PER_REGION },
        ..RegionSample::private(region, PAGES_PER_REGION, Access::NotRead)
    })
}

/// Detects a huge page without `PAGEMAP_SCAN`. A PTE-mapped one passes too.
pub(super) fn appears_huge(entries: &Entries, flags: &KPageFlags) -> bool {
    maps_whole_block(entries) && flags.has(entries[0].frame(), Flags::THP | Flags::ZERO_PAGE)
}

/// Whether a page was given up with `MADV_FREE`. The mark outlasts a later write, which shows only
/// in the PTE, so a marked page is lazily free only if something else says that it is still clean.
pub(super) fn is_marked_lazy_free(flags: Flags) -> bool {
    flags & (Flags::ANON | Flags::SWAPBACKED | Flags::DIRTY) == Flags::ANON
}

pub(super) fn count_marked_lazy_free(entries: &Entries, flags: &KPageFlags) -> u16 {
    flags.of_all(entries).into_iter().map(|flags| u16::from(is_marked_lazy_free(flags))).sum()
}
