//! Where a guest's physical blocks lie in the RAM that its host has given it.

use std::path::Path;

use hugepaged_types::{Block, Bytes, GuestBlock};

use crate::parse::read_text;
use crate::{Error, Result};

/// QEMU ends the RAM below 4 GiB on such a boundary. The firmware keeps a little of its top.
const LOW_ALIGNMENT: Bytes = Bytes::mib(256);

/// The guest's PCI hole below 4 GiB, in blocks.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct RamMap {
    hole: std::ops::Range<u64>,
}

impl RamMap {
    pub fn read(root: &Path) -> Result<Self> {
        let path = root.join("proc/iomem");
        Self::parse(&read_text(&path)?).ok_or_else(|| Error::format(path, "a map of RAM"))
    }

    fn parse(iomem: &str) -> Option<Self> {
        let range = |line: &str| {
            let (start, last) = line.strip_suffix(" : System RAM")?.split_once('-')?;
            let address = |hex| u64::from_str_radix(hex, 16).ok().map(Bytes);
            Some((address(start)?, address(last)?))
        };
        let (low, high): (Vec<_>, Vec<_>) =
            iomem.lines().filter_map(range).partition(|(start, _)| *start < Bytes::gib(4));
        // Without CAP_SYS_ADMIN, all addresses in `/proc/iomem` read as zero.
        let top = low.iter().map(|(_, last)| *last).max().filter(|last| *last > Bytes::ZERO)?;
        let top = Bytes(top.0.checked_next_multiple_of(LOW_ALIGNMENT.0)?);
        let resumes = high.iter().map(|(start, _)| *start).min().unwrap_or(top);
        Some(Self { hole: top.whole_regions()..resumes.max(top).whole_regions() })
    }

    pub fn guest_block(&self, block: Block) -> Option<GuestBlock> {
        let skipped = if block.0 >= self.hole.end { self.hole.end - self.hole.start } else { 0 };
        (block.0 - skipped).try_into().ok().map(GuestBlock)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn blocks_above_4_gib_follow_on_from_the_ram_below() {
        let map = RamMap::parse(
            "00001000-0009fbff : System RAM\n00100000-7e8ecfff : System RAM\n  \
             01000000-01dfffff : Kernel code\nb0000000-bfffffff : Reserved\n\
             100000000-17fffffff : System RAM\n",
        );
        let at = |block| map.as_ref().unwrap().guest_block(Block(block)).unwrap().0;
        assert_eq!([0, 1000, 2048, 2050].map(at), [0, 1000, 1024, 1026]);
        assert_eq!(RamMap::parse("00000000-00000000 : System RAM\n"), None);
    }
}
