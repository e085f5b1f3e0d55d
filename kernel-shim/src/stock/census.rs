//! What each physical gigabyte holds, as far as `/proc/kpageflags` tells.
//!
//! It cannot tell a free frame on a per-CPU list from one of the kernel's, so it counts too many as
//! unmovable.

use std::fs::File;
use std::io::Read;
use std::path::PathBuf;

use hugepaged_types::{Bytes, Gigabyte, GigabyteId};
use procfs::PhysicalPageFlags as Flags;

use crate::frames::Frames;
use crate::host::read_zones;
use crate::{Error, Result};

pub(crate) struct Census {
    pub root: PathBuf,
}

fn count(frames: impl Iterator<Item = Flags>) -> Gigabyte {
    let mut counts = Gigabyte::default();
    let (mut head, mut heads) = (Flags::empty(), 0);
    for flags in frames {
        // Before Linux 6.10, a tail does not show its head's flags.
        if !flags.contains(Flags::COMPOUND_TAIL) {
            (head, heads) = (flags, heads + 1);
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

impl Frames for Census {
    fn gigabytes(&self) -> Result<Vec<Gigabyte>> {
        let zones = read_zones(&self.root)?;
        let path = self.root.join("proc/kpageflags");
        let file = File::open(&path).map_err(Error::file(&path))?;
        let (mut gigabytes, mut bytes) = (Vec::new(), Vec::new());
        for id in (0..).map(GigabyteId) {
            bytes.clear();
            let mut part = (&file).take(Bytes::GIGABYTE.whole_pages() * 8);
            // The file refuses reads of less than whole words, which a buffer of its size avoids.
            bytes.reserve_exact(1 << 21);
            if part.read_to_end(&mut bytes).map_err(Error::file(&path))? == 0 {
                break;
            }
            let words = bytes.as_chunks().0.iter().map(|&word| u64::from_ne_bytes(word));
            let (start, end) = (id.blocks().start.start(), id.blocks().end.start());
            let counts = count(words.map(Flags::from_bits_truncate));
            let zone = zones.iter().find(|zone| zone.frames.start < end && start < zone.frames.end);
            let node = zone.map(|zone| zone.node).filter(|_| counts != Gigabyte::default());
            gigabytes.push(Gigabyte { node, ..counts });
        }
        Ok(gigabytes)
    }
}

#[cfg(test)]
mod tests {
    use std::iter::repeat_n;

    use hugepaged_types::Node;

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
        let counted = Census { root: root.path().into() }.gigabytes().unwrap();
        assert_eq!(counted, [mixed, Gigabyte::default(), hugetlb]);
    }
}
