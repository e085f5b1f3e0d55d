//! PTE-mapped and partially mapped huge pages. A huge page loses its PMD mapping when its owner
//! releases, remaps or protects a part of it, or writes to it after a fork. It stays allocated and
//! charged whole until the deferred split shrinker runs, and RSS shows only what is still mapped.

use std::collections::BTreeSet;
use std::fs::File;
use std::os::unix::fs::FileExt;

use hugepaged_types::{
    ActionResult, Block, Bytes, Frame, PAGES_PER_REGION, PartialPages, Refusal, Region, Span,
};
use nix::errno::Errno;
use procfs::PhysicalPageFlags as Flags;

use crate::process::kpageflags::KPageFlags;
use crate::process::pagemap::{Entries, NextOccupied, maps_whole_block};
use crate::sys::{self, Advice};
use crate::{Context, Error, Process, Result};

const KPAGECOUNT: &str = "/proc/kpagecount";

struct PteMappedThp {
    /// The index in the region of one of the huge page's base pages.
    index: u16,
    /// The base pages that no process maps.
    unmapped: u16,
    shared: bool,
}

/// The first entry for each anonymous huge page that the entries map some of.
fn huge_pages(entries: &Entries, flags: &KPageFlags) -> Vec<(u16, Block)> {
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

fn is_pmd_mapped(process: &Process, region: Region, entries: &Entries) -> Result<bool> {
    Ok(match process.pagemap.next_occupied(Span::single(region))? {
        NextOccupied::Found { huge, .. } => huge,
        NextOccupied::Nothing => false,
        // A huge page that is mapped in full wastes nothing, whether by a PMD or by PTEs.
        NextOccupied::Unsupported => maps_whole_block(entries),
    })
}

fn pte_mapped(process: &Process, region: Region, flags: &KPageFlags) -> Result<Vec<PteMappedThp>> {
    let entries = process.pagemap.region(region)?;
    let pages = huge_pages(&entries, flags);
    if pages.is_empty() || is_pmd_mapped(process, region, &entries)? {
        return Ok(Vec::new());
    }
    let file = File::open(KPAGECOUNT).map_err(Error::file(KPAGECOUNT))?;
    let describe = |(index, block): (u16, Block)| {
        let mut mapcounts = [0u64; PAGES_PER_REGION as usize];
        file.read_exact_at(bytemuck::cast_slice_mut(&mut mapcounts), block.start().0 * 8)
            .map_err(Error::file(KPAGECOUNT))?;
        // After `mremap` a huge page may straddle two regions. It counts in that of its first
        // mapped page.
        let first = (block.start().0..).zip(mapcounts).find(|&(_, count)| count > 0);
        let counts_here = first
            .is_some_and(|(first, _)| entries.iter().any(|it| it.frame() == Some(Frame(first))));
        let unmapped = mapcounts.iter().map(|&count| u16::from(count == 0)).sum();
        Ok(PteMappedThp {
            index,
            unmapped: if counts_here { unmapped } else { 0 },
            shared: mapcounts.iter().any(|&count| count > 1),
        })
    };
    pages.into_iter().map(describe).collect()
}

fn private_pages(process: &Process, region: Region) -> Result<u16> {
    Ok(process.pagemap.region(region)?.iter().map(|entry| u16::from(entry.is_exclusive())).sum())
}

/// A region need not lie in one VMA: what is left of a heap may be smaller than a region.
pub(crate) fn find(process: &Process, regions: &[Region]) -> Result<Vec<PartialPages>> {
    let flags = KPageFlags::open();
    let mut found = Vec::new();
    for &region in regions {
        let pages = pte_mapped(process, region, &flags)?;
        if !pages.is_empty() {
            found.push(PartialPages {
                region,
                stranded: pages.iter().map(|page| page.unmapped).fold(0, u16::saturating_add),
                shared: pages.iter().all(|page| page.shared),
            });
        }
    }
    Ok(found)
}

/// Each outcome is the zero-filled pages that the kernel freed as well.
pub(crate) fn split(cx: &Context<'_>, regions: &[Region]) -> Result<Vec<ActionResult>> {
    let flags = KPageFlags::open();
    let process = cx.process;
    let split_region = |region| {
        if let Some(exclusion) = cx.scanner.recent_vma_map(process)?.split_exclusion(region) {
            return Ok(Err(Refusal::Excluded(exclusion)));
        }
        let pages = pte_mapped(process, region, &flags)?;
        let before = private_pages(process, region)?;
        if pages.is_empty() {
            return Ok(Err(Refusal::NotHuge));
        }
        let mut failure = Refusal::Pinned;
        for page in pages.iter().filter(|page| !page.shared) {
            // `MADV_COLD` on a part of a huge page makes the kernel split it.
            let start = region.page(page.index);
            if sys::process_madvise(process.pidfd(), start, Bytes::PAGE, Advice::Cold)
                == Err(Errno::EINVAL)
            {
                failure = Refusal::Locked;
            }
        }
        let left = pte_mapped(process, region, &flags)?;
        Ok(if left.is_empty() {
            Ok(before.saturating_sub(private_pages(process, region)?))
        } else if left.iter().all(|page| page.shared) {
            Err(Refusal::Shared)
        } else {
            Err(failure)
        })
    };
    cx.cancel.run_batch(regions, |region| region, split_region)
}
