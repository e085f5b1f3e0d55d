//! What each physical gigabyte holds, from the shim or from `/proc/kpageflags`.
//!
//! kpageflags cannot tell a free frame on a per-CPU list from one of the kernel's, so it shows too
//! many frames as unmovable.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use hugepaged_mmshim::abi;
use hugepaged_types::{Bytes, Gigabyte, GigabyteId, Node};
use procfs::PhysicalPageFlags as Flags;

use crate::host::read_zones;
use crate::{Error, Result, Shim};

pub(crate) fn gigabytes(shim: &Shim) -> Result<Vec<Gigabyte>> {
    if !shim.has(abi::CAP_FRAMES) {
        return read_kpageflags(Path::new("/"));
    }
    let counts = shim.device()?.gigabytes().map_err(Error::call("MMSHIM_IOC_FRAMES"))?;
    let gigabyte = |counts: &abi::Gigabyte| Gigabyte {
        node: counts.node.try_into().ok().map(Node),
        free: Bytes::pages(counts.free),
        movable: Bytes::pages(counts.movable),
        unmovable: Bytes::pages(counts.unmovable),
        held: Bytes::pages(counts.held),
        clean: Bytes::pages(counts.clean),
        is_mapped: counts.flags & abi::GIGABYTE_MAPPED != 0,
        unmovable_blocks: counts.spoilt,
    };
    Ok(counts.iter().map(gigabyte).collect())
}

fn count(frames: impl Iterator<Item = Flags>) -> Gigabyte {
    let mut counts = Gigabyte::default();
    let mut head = Flags::empty();
    let mut heads = 0;
    for flags in frames {
        // Before Linux 6.10, a tail does not show its head's flags.
        if !flags.contains(Flags::COMPOUND_TAIL) {
            head = flags;
            heads += 1;
        }
        if head.contains(Flags::NOPAGE) {
            continue;
        } else if head.contains(Flags::BUDDY) {
            counts.free += Bytes::PAGE;
        } else if head.intersects(Flags::LRU | Flags::ANON | Flags::HUGE) {
            counts.movable += Bytes::PAGE;
            if !head.intersects(
                Flags::SWAPBACKED | Flags::HUGE | Flags::MMAP | Flags::DIRTY | Flags::WRITEBACK,
            ) {
                counts.clean += Bytes::PAGE;
            }
        } else {
            counts.unmovable += Bytes::PAGE;
        }
    }
    // To move a gigantic hugetlb page takes another free gigabyte.
    if heads == 1 {
        counts.unmovable += std::mem::take(&mut counts.movable);
    }
    counts
}

fn read_kpageflags(root: &Path) -> Result<Vec<Gigabyte>> {
    let zones = read_zones(root)?;
    let path = root.join("proc/kpageflags");
    let file = File::open(&path).map_err(Error::file(&path))?;
    let mut gigabytes = Vec::new();
    let mut bytes = Vec::new();
    for id in (0..).map(GigabyteId) {
        bytes.clear();
        let mut part = (&file).take(Bytes::GIGABYTE.whole_pages() * 8);
        // The file refuses reads of partial words, which a buffer of the part's size avoids.
        bytes.reserve_exact(1 << 21);
        if part.read_to_end(&mut bytes).map_err(Error::file(&path))? == 0 {
            break;
        }
        let words = bytes.as_chunks().0.iter().map(|&word| u64::from_ne_bytes(word));
        let mut counts = count(words.map(Flags::from_bits_truncate));
        if counts != Gigabyte::default() {
            let (start, end) = (id.blocks().start.start(), id.blocks().end.start());
            let zone = zones.iter().find(|zone| zone.frames.start < end && start < zone.frames.end);
            counts.node = zone.map(|zone| zone.node);
        }
        gigabytes.push(counts);
    }
    Ok(gigabytes)
}

#[cfg(test)]
mod tests {
    use std::iter::repeat_n;

    use super::*;
    use crate::parse::fixture;

    #[test]
    fn frames_are_told_apart_and_tails_follow_their_heads() {
        const FRAMES: usize = 1 << 18;
        let runs = [
            (Flags::BUDDY, 1000),
            (Flags::LRU, 30),
            (Flags::LRU | Flags::DIRTY, 20),
            (Flags::LRU | Flags::ANON | Flags::SWAPBACKED | Flags::COMPOUND_HEAD, 1),
            (Flags::COMPOUND_TAIL, 511),
            (Flags::SLAB, 7),
            (Flags::NOPAGE, 2 * FRAMES - 1569),
            (Flags::HUGE | Flags::COMPOUND_HEAD, 1),
            (Flags::HUGE | Flags::COMPOUND_TAIL, FRAMES - 1),
        ];
        let root = fixture(&[(
            "proc/zoneinfo",
            "Node 0, zone DMA\n spanned 300000\n start_pfn: 1\n\
             Node 1, zone Normal\n spanned 262144\n start_pfn: 524288\n",
        )]);
        let words = runs.into_iter().flat_map(|(flags, count)| repeat_n(flags.bits(), count));
        let bytes: Vec<u8> = words.flat_map(u64::to_ne_bytes).collect();
        std::fs::write(root.path().join("proc/kpageflags"), bytes).unwrap();

        let mixed = Gigabyte {
            node: Some(Node(0)),
            free: Bytes::pages(1000u64),
            movable: Bytes::pages(562u64),
            clean: Bytes::pages(30u64),
            unmovable: Bytes::pages(7u64),
            ..Gigabyte::default()
        };
        let hugetlb =
            Gigabyte { node: Some(Node(1)), unmovable: Bytes::GIGABYTE, ..Gigabyte::default() };
        let counted = read_kpageflags(root.path()).unwrap();
        assert_eq!(counted, [mixed, Gigabyte::default(), hugetlb]);
    }
}
