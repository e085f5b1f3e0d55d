//! Which NUMA nodes could allocate a huge page only by reclaiming.

use std::collections::BTreeMap;
use std::path::Path;

use hugepaged_types::{Bytes, Node, NodeSet};

use super::physical::read_zoneinfo;
use crate::Result;
use crate::parse::{field, text_field};

/// Free memory needed above the low watermark, for a huge page and for compaction to make one.
const MARGIN: Bytes = Bytes::mib(8);

/// A node's memory, in pages.
#[derive(Default)]
struct NodeMemory {
    managed: u64,
    /// Free pages above the low watermark and the lowmem reserve.
    spare: u64,
    file_cache: u64,
}

/// A node without free memory is full if it has little cache to give up, or if the host as a whole
/// is not short. Where cache fills every node, any allocation evicts some, and ours may too.
pub(crate) fn full_nodes(root: &Path) -> Result<NodeSet> {
    let mut nodes = BTreeMap::<Node, NodeMemory>::new();
    for (node, zone) in read_zoneinfo(root)? {
        let pages = |key| field(&zone, key).unwrap_or(0);
        let protected =
            text_field(&zone, "protection").split([' ', '(', ',', ')']).flat_map(str::parse).max();
        let memory = nodes.entry(node).or_default();
        memory.managed += pages("managed");
        memory.spare +=
            pages("nr_free_pages").saturating_sub(pages("low") + protected.unwrap_or(0));
        memory.file_cache += pages("nr_active_file") + pages("nr_inactive_file");
    }
    let host_has_plenty = nodes.values().any(|node| node.spare > node.managed / 4);
    let is_full = |memory: &NodeMemory| {
        memory.spare < MARGIN.whole_pages()
            && (host_has_plenty || memory.file_cache < memory.managed / 8)
    };
    Ok(nodes.iter().filter(|(_, memory)| is_full(memory)).map(|(&node, _)| node).collect())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::parse::fixture;

    /// Each node has 100,000 pages, of which so many are free and so many are cache.
    fn full_among(nodes: [(u64, u64); 2]) -> Vec<u16> {
        let zone = |(node, (free, cache))| {
            format!(
                "Node {node}, zone Normal\n per-node stats\n nr_inactive_file {cache}\n pages free {free}\n \
                 low 1000\n managed 100000\n protection: (0, 500, 500)\n nr_free_pages {free}\n"
            )
        };
        let text: String = nodes.into_iter().enumerate().map(zone).collect();
        let root = fixture(&[("proc/zoneinfo", &text)]);
        full_nodes(root.path()).unwrap().nodes().map(|node| node.0).collect()
    }

    #[test]
    fn a_node_is_full_unless_it_has_free_memory_or_all_are_full_of_cache() {
        assert_eq!(full_among([(3400, 0), (90_000, 0)]), [0]);
        assert_eq!(full_among([(3700, 0), (90_000, 0)]), [0; 0]);
        assert_eq!(full_among([(90_000, 0), (1500, 60_000)]), [1]);
        assert_eq!(full_among([(1500, 60_000), (1500, 60_000)]), [0; 0]);
        assert_eq!(full_among([(1500, 2000), (1500, 60_000)]), [0]);
    }
}
