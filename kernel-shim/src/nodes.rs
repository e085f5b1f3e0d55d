//! The NUMA nodes that a region's pages lie on.

use std::collections::BTreeMap;

use hugepaged_types::{Node, NodeSet, PAGES_PER_REGION, Region};

use crate::{Error, Result, Target, sys};

pub(crate) type PagesByNode = BTreeMap<Node, u16>;

pub(crate) fn pages_by_node(target: &Target, region: Region) -> Result<PagesByNode> {
    let pages: Vec<_> = (0..PAGES_PER_REGION).map(|index| region.page(index)).collect();
    let nodes =
        sys::move_pages(target.thread(), &pages, None).map_err(Error::call("move_pages"))?;
    let mut counts = PagesByNode::new();
    nodes.into_iter().flatten().for_each(|node| *counts.entry(node).or_default() += 1);
    Ok(counts)
}

/// Whether its huge page could come from one of these nodes. A few stray pages do not draw it there.
pub(crate) fn may_land_on(pages: &PagesByNode, nodes: NodeSet) -> bool {
    let most = pages.values().max().copied().unwrap_or(0);
    pages.iter().any(|(&node, &count)| count >= most / 8 && nodes.contains(node))
}
