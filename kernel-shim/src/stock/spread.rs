//! Keeps memory spread over NUMA nodes as it was, as under `numactl --interleave`.
//!
//! `MADV_COLLAPSE` ignores the memory policy, and takes the first node with the most pages. So the
//! huge page of a mixed region is moved to the node that collapses have deprived most.

use std::collections::BTreeMap;
use std::sync::Mutex;

use hugepaged_types::{Node, PAGES_PER_REGION, Refusal, Region};

use crate::mutex::lock;
use crate::nodes::PagesByNode;
use crate::{Target, sys};

const REGION: i64 = PAGES_PER_REGION as i64;
/// A region with fewer pages off its main node belongs on that node.
const MIN_SPREAD: u16 = PAGES_PER_REGION / 8;
/// A node that is owed more is not taking huge pages, and another collapse would only add to it.
const MAX_DEBT: i64 = 4 * REGION;

/// The pages that each node has lost to collapses in one process.
#[derive(Debug, Default)]
pub(crate) struct NodeDebts(Mutex<Debts>);

#[derive(Debug, Default)]
struct Debts(BTreeMap<Node, i64>);

impl Debts {
    fn most_owed(&self, pages: &PagesByNode) -> Option<(Node, i64)> {
        let owed = |(node, &count): (&Node, &u16)| {
            (*node, self.0.get(node).copied().unwrap_or(0) + i64::from(count))
        };
        pages.iter().map(owed).max_by_key(|&(_, debt)| debt)
    }

    fn settle(&mut self, pages: &PagesByNode, landed_on: Node) {
        for (&node, &count) in pages {
            *self.0.entry(node).or_default() += i64::from(count);
            *self.0.entry(landed_on).or_default() -= i64::from(count);
        }
    }

    /// Lets one more try through after each so many refusals, since the node may have room again.
    fn forgive(&mut self, node: Node) {
        *self.0.entry(node).or_default() -= REGION / 64;
    }
}

fn is_spread(pages: &PagesByNode) -> bool {
    pages.values().sum::<u16>() - pages.values().max().copied().unwrap_or(0) >= MIN_SPREAD
}

/// Runs `collapse`, and then moves the huge page if the spread calls for it.
pub(super) fn keeping_spread<E>(
    target: &Target,
    region: Region,
    pages: &PagesByNode,
    collapse: impl FnOnce() -> Result<Result<(), Refusal>, E>,
) -> Result<Result<(), Refusal>, E> {
    let mut debts = lock(&target.node_debts.0);
    let Some((wanted, debt)) = debts.most_owed(pages).filter(|_| is_spread(pages)) else {
        return collapse();
    };
    if debt > MAX_DEBT {
        debts.forgive(wanted);
        return Ok(Err(Refusal::NodeFull));
    }
    let outcome = collapse()?;
    if outcome.is_ok() {
        let node_after = |to| sys::move_pages(target.thread(), &[region.start()], to).ok()?[0];
        let landed_on = node_after(Some(wanted)).or_else(|| node_after(None));
        landed_on.into_iter().for_each(|node| debts.settle(pages, node));
    }
    Ok(outcome)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn huge_pages_land_in_the_proportions_that_their_base_pages_had() {
        for counts in [&[256, 256][..], &[384, 128], &[171, 171, 170], &[128; 4]] {
            let pages: PagesByNode = (0..).map(Node).zip(counts.iter().copied()).collect();
            assert!(is_spread(&pages));
            let (mut debts, mut landed) = (Debts::default(), BTreeMap::<Node, u16>::new());
            for _ in 0..PAGES_PER_REGION {
                let (node, debt) = debts.most_owed(&pages).unwrap();
                assert!(debt <= MAX_DEBT);
                debts.settle(&pages, node);
                *landed.entry(node).or_default() += 1;
            }
            assert_eq!(landed, pages);
        }
        assert!(!is_spread(&PagesByNode::from([(Node(0), 490), (Node(1), 22)])));
    }
}
