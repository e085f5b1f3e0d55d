//! The shape of this machine's physical memory.

use std::ops::Range;
use std::path::Path;

use hugepaged_types::{Block, Frame, Node, NodeRange, PAGES_PER_REGION};

use crate::parse::{field, read_text, text_field};
use crate::{Error, Result};

const ZONEINFO: &str = "proc/zoneinfo";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct PhysicalLayout {
    /// Physical address bits, less those that memory encryption takes.
    pub address_bits: u32,
    pub five_levels: bool,
    pub ram_top: Frame,
}

impl PhysicalLayout {
    pub fn read(root: &Path) -> Result<Self> {
        let path = root.join("proc/cpuinfo");
        let cpuinfo = read_text(&path)?;
        let words = |key| text_field(&cpuinfo, key).split_whitespace();
        let address_bits = words("address sizes").next().and_then(|bits| bits.parse().ok());
        Ok(Self {
            address_bits: address_bits
                .filter(|bits| (32..=52).contains(bits))
                .ok_or_else(|| Error::format(path, "address sizes"))?,
            // The kernel shows `la57` only while it uses five-level paging.
            five_levels: words("flags").any(|flag| flag == "la57"),
            ram_top: Self::read_ram_top(root)?,
        })
    }

    pub fn read_ram_top(root: &Path) -> Result<Frame> {
        let top = read_zones(root)?.into_iter().map(|zone| zone.frames.end).max();
        top.ok_or_else(|| Error::format(root.join(ZONEINFO), "zone"))
    }
}

pub(crate) struct Zone {
    pub node: Node,
    pub frames: Range<Frame>,
}

/// Each zone's node, and its section of `/proc/zoneinfo`.
pub(super) fn read_zoneinfo(root: &Path) -> Result<Vec<(Node, String)>> {
    let section = |text: &str| Some((Node(text.split_once(',')?.0.parse().ok()?), text.to_owned()));
    Ok(read_text(root.join(ZONEINFO))?.split("Node ").filter_map(section).collect())
}

pub(crate) fn read_zones(root: &Path) -> Result<Vec<Zone>> {
    let zone = |(node, text): (Node, String)| {
        let start = field(&text, "start_pfn:")?;
        Some(Zone { node, frames: Frame(start)..Frame(start + field(&text, "spanned")?) })
    };
    Ok(read_zoneinfo(root)?.into_iter().filter_map(zone).collect())
}

/// The whole blocks of each node, with its adjacent zones joined.
pub(crate) fn read_node_ranges(root: &Path) -> Result<Vec<NodeRange>> {
    let zones = read_zones(root)?;
    let joined = zones.chunk_by(|a, b| a.node == b.node && a.frames.end == b.frames.start);
    let whole_blocks = |zones: &[Zone]| {
        let (first, last) = (&zones[0], &zones[zones.len() - 1]);
        let start = Block(first.frames.start.0.div_ceil(PAGES_PER_REGION.into()));
        NodeRange { node: first.node, blocks: start..Block::containing(last.frames.end) }
    };
    Ok(joined.map(whole_blocks).collect())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::parse::fixture;

    #[test]
    fn an_encrypting_five_level_machine_with_an_empty_zone() {
        let root = fixture(&[
            (
                "proc/cpuinfo",
                "flags\t\t: fpu la57 sme\naddress sizes\t: 46 bits physical, 57 bits virtual\n",
            ),
            (
                "proc/zoneinfo",
                "Node 0, zone Normal\n spanned 500\n start_pfn: 1000\n\
                 Node 0, zone Movable\n spanned 0\n\
                 Node 1, zone DMA32\n spanned 20\n start_pfn: 16\n",
            ),
        ]);
        let expected = PhysicalLayout { address_bits: 46, five_levels: true, ram_top: Frame(1500) };
        assert_eq!(PhysicalLayout::read(root.path()).unwrap(), expected);
    }
}
