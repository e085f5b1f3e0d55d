//! Who owns the pages of a region, from its pagemap entries.

use hugepaged_types::{Access, PAGES_PER_REGION, Region, RegionSample};
use procfs::PhysicalPageFlags as Flag;

use crate::frame_flags::FrameFlags;
use crate::pagemap::{Entries, Entry};

pub(super) fn count(region: Region, entries: &Entries, flags: &FrameFlags) -> RegionSample {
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
                if flags.has(entry.frame(), Flag::ZERO_PAGE) {
                    zero_frame = entry.frame();
                    continue;
                }
                lookups_left -= 1;
                sample.merged |= flags.has(entry.frame(), Flag::KSM);
            }
            sample.shared += 1;
        }
        sample.resident += 1;
    }
    sample
}

/// `None` for the huge zero page.
pub(super) fn count_huge(region: Region, first: Entry, flags: &FrameFlags) -> Option<RegionSample> {
    let is_zero = !first.is_exclusive() && flags.has(first.frame(), Flag::ZERO_PAGE);
    (!is_zero).then_some(RegionSample {
        huge: true,
        shared: if first.is_exclusive() { 0 } else { PAGES_PER_REGION },
        ..RegionSample::private(region, PAGES_PER_REGION, Access::NotRead)
    })
}

/// For kernels that cannot say. A huge page that is mapped by base entries passes too.
pub(super) fn looks_huge(entries: &Entries, flags: &FrameFlags) -> bool {
    let Some(first) = entries[0].frame() else { return false };
    first.0.is_multiple_of(PAGES_PER_REGION.into())
        && (first.0..)
            .zip(entries)
            .all(|(frame, entry)| entry.frame().is_some_and(|f| f.0 == frame))
        && flags.has(Some(first), Flag::THP | Flag::ZERO_PAGE)
}
