//! Huge pages that base entries map. A huge page ends up so when its owner releases, remaps or
//! protects a part of it, or writes to it after a fork. It stays allocated and charged whole until the
//! kernel itself runs short, and RSS shows only what is still mapped.

use std::collections::BTreeSet;
use std::fs::File;
use std::os::unix::fs::FileExt;

use hugepaged_types::{
    ActionResult, Block, Bytes, Frame, PAGES_PER_REGION, PartialPages, Refusal, Region, Span,
};
use nix::errno::Errno;
use procfs::PhysicalPageFlags as Flags;

use crate::actions::each;
use crate::backend::LAYOUT_MAX_AGE;
use crate::frame_flags::FrameFlags;
use crate::pagemap::{Entries, NextOccupied};
use crate::sys::{self, Advice};
use crate::{Backend, Cancel, Error, Result, Target};

const KPAGECOUNT: &str = "/proc/kpagecount";

struct Partial {
    /// Of one of its pages in the region.
    index: u16,
    stranded: u16,
    shared: bool,
}

/// The first entry for each anonymous huge page that these map some of.
fn huge_pages(entries: &Entries, flags: &FrameFlags) -> Vec<(u16, Block)> {
    let mut seen = BTreeSet::new();
    let anonymous = (0..).zip(entries).filter(|(_, entry)| !entry.is_file());
    let blocks = anonymous.filter_map(|(index, it)| Some((index, Block::containing(it.frame()?))));
    // Only in a folio of the whole block is the middle frame a tail.
    let is_huge = |block: Block| {
        let middle = flags.of(Some(Frame(block.start().0 + u64::from(PAGES_PER_REGION / 2))));
        middle.contains(Flags::COMPOUND_TAIL | Flags::THP) && !middle.contains(Flags::ZERO_PAGE)
    };
    blocks.filter(|&(_, block)| seen.insert(block) && is_huge(block)).collect()
}

fn has_huge_mapping(target: &Target, region: Region, entries: &Entries) -> Result<bool> {
    Ok(match target.pagemap.next_occupied(Span::single(region))? {
        NextOccupied::Found { huge, .. } => huge,
        NextOccupied::Nothing => false,
        // Whichever entries map it, one that is all there strands nothing.
        NextOccupied::CannotTell => entries[0].frame().is_some_and(|first| {
            first == Block::containing(first).start()
                && (first.0..).zip(entries).all(|(frame, it)| it.frame() == Some(Frame(frame)))
        }),
    })
}

fn find(target: &Target, region: Region, flags: &FrameFlags) -> Result<Vec<Partial>> {
    let entries = target.pagemap.region(region)?;
    let pages = huge_pages(&entries, flags);
    if pages.is_empty() || has_huge_mapping(target, region, &entries)? {
        return Ok(Vec::new());
    }
    let file = File::open(KPAGECOUNT).map_err(Error::file(KPAGECOUNT))?;
    let describe = |(index, block): (u16, Block)| {
        let mut mappers = [0u64; PAGES_PER_REGION as usize];
        file.read_exact_at(bytemuck::cast_slice_mut(&mut mappers), block.start().0 * 8)
            .map_err(Error::file(KPAGECOUNT))?;
        // After `mremap` it may straddle two regions. It counts where its first mapped page is.
        let first = (block.start().0..).zip(mappers).find(|&(_, count)| count > 0);
        let counts_here = first
            .is_some_and(|(first, _)| entries.iter().any(|it| it.frame() == Some(Frame(first))));
        let unmapped = mappers.iter().map(|&count| u16::from(count == 0)).sum();
        Ok(Partial {
            index,
            stranded: if counts_here { unmapped } else { 0 },
            shared: mappers.iter().any(|&count| count > 1),
        })
    };
    pages.into_iter().map(describe).collect()
}

fn private_pages(target: &Target, region: Region) -> Result<u16> {
    Ok(target.pagemap.region(region)?.iter().map(|entry| u16::from(entry.is_exclusive())).sum())
}

impl Backend {
    /// The regions need not lie in one mapping: what is left of a heap may be smaller than that.
    pub(crate) fn find_partial(
        &self,
        target: &Target,
        regions: &[Region],
    ) -> Result<Vec<PartialPages>> {
        let flags = FrameFlags::open();
        let mut found = Vec::new();
        for &region in regions {
            let pages = find(target, region, &flags)?;
            if !pages.is_empty() {
                found.push(PartialPages {
                    region,
                    stranded: pages.iter().map(|page| page.stranded).fold(0, u16::saturating_add),
                    shared: pages.iter().all(|page| page.shared),
                });
            }
        }
        Ok(found)
    }

    /// Each outcome is the zero-filled pages that the kernel freed as well.
    pub(crate) fn split_partial(
        &self,
        target: &Target,
        regions: &[Region],
        cancel: &Cancel,
    ) -> Result<Vec<ActionResult>> {
        let flags = FrameFlags::open();
        let split = |region| {
            if let Some(exclusion) = self.layout(target, LAYOUT_MAX_AGE)?.split_exclusion(region) {
                return Ok(Err(Refusal::Excluded(exclusion)));
            }
            let (pages, before) = (find(target, region, &flags)?, private_pages(target, region)?);
            if pages.is_empty() {
                return Ok(Err(Refusal::NotHuge));
            }
            let mut failure = Refusal::Pinned;
            for page in pages.iter().filter(|page| !page.shared) {
                // Advice on a part of a huge page makes the kernel split it.
                let start = region.page(page.index);
                if sys::process_madvise(target.pidfd(), start, Bytes::PAGE, Advice::Cold)
                    == Err(Errno::EINVAL)
                {
                    failure = Refusal::Locked;
                }
            }
            let left = find(target, region, &flags)?;
            Ok(if left.is_empty() {
                Ok(before.saturating_sub(private_pages(target, region)?))
            } else if left.iter().all(|page| page.shared) {
                Err(Refusal::Shared)
            } else {
                Err(failure)
            })
        };
        each(regions, |region| region, cancel, split)
    }
}
