//! The shape of this machine's physical memory.

use std::ops::Range;
use std::path::Path;

use hugepaged_types::{self as abi, Block, Frame, Node};

use super::field;
use crate::error::read_text;
use crate::{Error, Result};

const ZONEINFO: &str = "proc/zoneinfo";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct PhysicalLayout {
    /// Leaves out the bits that memory encryption takes.
    pub address_bits: u32,
    pub five_levels: bool,
    pub ram_top: Frame,
}

impl PhysicalLayout {
    pub fn read(root: &Path) -> Result<Self> {
        let path = root.join("proc/cpuinfo");
        let cpuinfo = read_text(&path)?;
        let words = |key| {
            let line = cpuinfo.lines().find(|line| line.starts_with(key));
            line.and_then(|line| line.split_once(':'))
                .map_or("", |(_, value)| value)
                .split_whitespace()
        };
        let address_bits = words("address sizes").next().and_then(|bits| bits.parse().ok());
        Ok(Self {
            address_bits: address_bits
                .filter(|bits| (32..=52).contains(bits))
                .ok_or_else(|| Error::format(path, "address sizes"))?,
            // The kernel shows this flag only while it uses five levels.
            five_levels: words("flags").any(|flag| flag == "la57"),
            ram_top: Self::read_ram_top(root)?,
        })
    }

    pub fn read_ram_top(root: &Path) -> Result<Frame> {
        let top = read_zones(root)?.into_iter().map(|zone| zone.frames.end).max();
        top.ok_or_else(|| Error::format(root.join(ZONEINFO), "zone"))
    }
}

pub(crate) struct NodeRange {
    pub node: Node,
    pub frames: Range<Frame>,
}

pub(crate) fn read_zones(root: &Path) -> Result<Vec<NodeRange>> {
    let zone = |text: &str| {
        let start = field(text, "start_pfn:")?;
        Some(NodeRange {
            node: Node(text.split_once(',')?.0.parse().ok()?),
            frames: Frame(start)..Frame(start + field(text, "spanned")?),
        })
    };
    Ok(read_text(root.join(ZONEINFO))?.split("Node ").filter_map(zone).collect())
}

/// The whole blocks of each node, with its neighbouring zones joined.
pub(crate) fn read_nodes(root: &Path) -> Result<Vec<abi::NodeRange>> {
    let zones = read_zones(root)?;
    let joined = zones.chunk_by(|a, b| a.node == b.node && a.frames.end == b.frames.start);
    let whole_blocks = |zones: &[NodeRange]| {
        let (first, last) = (&zones[0], &zones[zones.len() - 1]);
        let start = Block(first.frames.start.0.div_ceil(abi::PAGES_PER_REGION.into()));
        abi::NodeRange { node: first.node, blocks: start..Block::containing(last.frames.end) }
    };
    Ok(joined.map(whole_blocks).collect())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::host::fixture;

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
