//! Keeps memory spread over NUMA nodes as it was, as under `numactl --interleave`.
//!
//! `MADV_COLLAPSE` ignores the memory policy, and takes the first node with the most pages. So the
//! huge page of a mixed region is moved to the node that has lost the most pages to collapses.

use std::collections::BTreeMap;
use std::sync::Mutex;

use hugepaged_types::{Node, NodeSet, PAGES_PER_REGION, Refusal, Region};

use crate::sync::lock;
use crate::{Outcome, Process, Result, sys};

const REGION: i64 = PAGES_PER_REGION as i64;
/// A region with fewer pages off its main node belongs on that node.
const MIN_REMOTE_PAGES: u16 = PAGES_PER_REGION / 8;
/// A node with a larger deficit is not taking huge pages, so another collapse would add to it.
const MAX_DEFICIT: i64 = 4 * REGION;

pub(crate) type PagesByNode = BTreeMap<Node, u16>;

pub(crate) fn pages_by_node(process: &Process, region: Region) -> Result<PagesByNode> {
    let mut counts = PagesByNode::new();
    for (_, node) in process.page_nodes(region)? {
        *counts.entry(node).or_default() += 1;
    }
    Ok(counts)
}

fn pages_on_main_node(pages: &PagesByNode) -> u16 {
    pages.values().max().copied().unwrap_or(0)
}

/// Whether a region's huge page could come from one of `nodes`. A few pages there do not count.
pub(crate) fn may_allocate_on(pages: &PagesByNode, nodes: NodeSet) -> bool {
    let enough = pages_on_main_node(pages) / 8;
    pages.iter().any(|(&node, &count)| count >= enough && nodes.contains(node))
}

fn is_interleaved(pages: &PagesByNode) -> bool {
    pages.values().sum::<u16>() - pages_on_main_node(pages) >= MIN_REMOTE_PAGES
}

#[derive(Debug, Default)]
struct Deficits(BTreeMap<Node, i64>);

impl Deficits {
    /// The node whose deficit would be largest once it has lost `pages` too, and that deficit.
    fn largest(&self, pages: &PagesByNode) -> Option<(Node, i64)> {
        let deficit = |(node, &count): (&Node, &u16)| {
            (*node, self.0.get(node).copied().unwrap_or(0) + i64::from(count))
        };
        pages.iter().map(deficit).max_by_key(|&(_, deficit)| deficit)
    }

    fn record(&mut self, pages: &PagesByNode, destination: Node) {
        for (&node, &count) in pages {
            *self.0.entry(node).or_default() += i64::from(count);
            *self.0.entry(destination).or_default() -= i64::from(count);
        }
    }

    /// Lets a collapse through after every so many refusals, since the node may have room again.
    fn decay(&mut self, node: Node) {
        *self.0.entry(node).or_default() -= REGION / 64;
    }
}

/// The pages that each node has lost to collapses in one process.
#[derive(Debug, Default)]
pub(crate) struct NodeDeficits(Mutex<Deficits>);

impl NodeDeficits {
    /// Runs `collapse`, and then migrates the huge page if the region was interleaved.
    pub(crate) fn preserve_interleave<T>(
        &self,
        process: &Process,
        region: Region,
        pages: &PagesByNode,
        collapse: impl FnOnce() -> Result<Outcome<T>>,
    ) -> Result<Outcome<T>> {
        let mut deficits = lock(&self.0);
        let (wanted, deficit) = match deficits.largest(pages) {
            Some(largest) if is_interleaved(pages) => largest,
            _ => return collapse(),
        };
        if deficit > MAX_DEFICIT {
            deficits.decay(wanted);
            return Ok(Err(Refusal::NodeFull));
        }
        let outcome = collapse()?;
        let node_after = |to| sys::move_pages(process.thread(), &[region.start()], to).ok()?[0];
        if outcome.is_ok()
            && let Some(node) = node_after(Some(wanted)).or_else(|| node_after(None))
        {
            deficits.record(pages, node);
        }
        Ok(outcome)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn huge_pages_land_in_the_proportions_that_their_base_pages_had() {
        for counts in [&[256, 256][..], &[384, 128], &[171, 171, 170], &[128; 4]] {
            let pages: PagesByNode = (0..).map(Node).zip(counts.iter().copied()).collect();
            assert!(is_interleaved(&pages));
            let (mut deficits, mut landed) = (Deficits::default(), BTreeMap::<Node, u16>::new());
            for _ in 0..PAGES_PER_REGION {
                let (node, deficit) = deficits.largest(&pages).unwrap();
                assert!(deficit <= MAX_DEFICIT);
                deficits.record(&pages, node);
                *landed.entry(node).or_default() += 1;
            }
            assert_eq!(landed, pages);
        }
        assert!(!is_interleaved(&PagesByNode::from([(Node(0), 490), (Node(1), 22)])));
    }
}
