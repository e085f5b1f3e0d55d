//! Pages given up with `MADV_FREE`, as far as `/proc/kpageflags` tells.
//!
//! The mark outlasts a later write, which shows only in the page's entry. So a marked page is lazily
//! free only if something else says that it is still clean.

use procfs::PhysicalPageFlags as Flags;

use crate::frame_flags::FrameFlags;
use crate::pagemap::Entries;

pub(super) fn is_marked(flags: Flags) -> bool {
    flags & (Flags::ANON | Flags::SWAPBACKED | Flags::DIRTY) == Flags::ANON
}

pub(super) fn count_marked(entries: &Entries, flags: &FrameFlags) -> u16 {
    flags.of_all(entries).into_iter().map(|flags| u16::from(is_marked(flags))).sum()
}
