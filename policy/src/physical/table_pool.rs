//! Sizes the pool that a guest's chosen processes get their page tables from (section IV of
//! HugeGPT). On each node, it stays within 2% and one block of what is in use.

use std::collections::BTreeMap;

use hugepaged_types::{FrameReply, FrameRequest, Node, NodeSet, PAGES_PER_REGION};

use super::Context;
use crate::backoff::Backoff;

const BLOCK_PAGES: u64 = PAGES_PER_REGION as u64;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Stock {
    pub blocks: u32,
    free: u64,
}

impl Stock {
    /// From the owner and the free pages of each block.
    pub fn tally<K: Ord>(blocks: impl Iterator<Item = (K, u16)>) -> BTreeMap<K, Self> {
        let mut stocks = BTreeMap::<K, Self>::new();
        for (owner, free_pages) in blocks {
            let stock = stocks.entry(owner).or_default();
            (stock.blocks, stock.free) = (stock.blocks + 1, stock.free + u64::from(free_pages));
        }
        stocks
    }

    pub fn sizes<K: Copy>(stocks: &BTreeMap<K, Self>) -> Vec<(K, u32)> {
        stocks.iter().map(|(&owner, stock)| (owner, stock.blocks)).collect()
    }

    /// It grows with 1% spare and shrinks with 2% and a block, so that neither undoes the other.
    pub fn right_size(self) -> u32 {
        let used = (u64::from(self.blocks) * BLOCK_PAGES).saturating_sub(self.free);
        if self.free <= used / 100 || self.free > used / 50 + BLOCK_PAGES {
            ((used + used / 100) / BLOCK_PAGES + 1).try_into().unwrap_or(u32::MAX)
        } else {
            self.blocks
        }
    }
}

#[derive(Debug, Default)]
pub(super) struct TablePool {
    stocks: BTreeMap<Node, Stock>,
    /// Tables may have come or gone since the last look.
    pub is_stale: bool,
    /// The last look has yet to be acted on.
    is_new: bool,
    no_block_free: Backoff,
}

impl TablePool {
    pub fn step(&mut self, context: &mut Context<'_>) -> Option<FrameRequest> {
        // Without a change there is no need to visit each process.
        let is_stale = std::mem::take(&mut self.is_stale);
        if !context.conditions.host.can_pool_tables
            || !(is_stale || std::mem::take(&mut self.is_new))
        {
            return None;
        }
        let pooling = context.processes.values().filter(|process| process.governed.pools_tables);
        let keepers = pooling.filter_map(|process| process.tables.as_ref());
        let wanted: NodeSet = keepers.flat_map(|keeper| keeper.pool_nodes.nodes()).collect();
        if is_stale && (wanted.count() > 0 || !self.stocks.is_empty()) {
            return Some(FrameRequest::PoolTables(None));
        }
        let is_waiting = self.no_block_free.holds(context.conditions.now);
        // A pause leaves the tables where they are.
        let may_resize = context.conditions.is_acting() && !is_waiting;
        wanted.nodes().chain(self.stocks.keys().copied()).filter(|_| may_resize).find_map(|node| {
            let stock = self.stocks.get(&node).copied().unwrap_or_default();
            let blocks = if wanted.contains(node) { stock.right_size() } else { 0 };
            (blocks != stock.blocks).then_some(FrameRequest::PoolTables(Some((node, blocks))))
        })
    }

    pub fn take(&mut self, request: &FrameRequest, reply: &FrameReply, context: &mut Context<'_>) {
        let before = Stock::sizes(&self.stocks);
        self.is_new = true;
        if let FrameReply::TablePool(blocks) = reply {
            self.stocks = Stock::tally(blocks.iter().map(|it| (it.node, it.free_pages)));
        }
        context.conditions.pool_nodes = self.stocks.keys().copied().collect();
        if Stock::sizes(&self.stocks) == before {
            if *request != FrameRequest::PoolTables(None) {
                self.no_block_free.fail(context.conditions.now);
            }
            return;
        }
        self.no_block_free.succeed(context.conditions.now);
        // Tables that found the pool empty, or whose block has left it, can come in now.
        for (&id, process) in context.processes.iter_mut() {
            if let Some(keeper) = process.tables.as_mut().filter(|_| process.governed.pools_tables)
            {
                keeper.look_again();
                context.ordered.push(id);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_right_size_is_stable_has_room_and_wastes_at_most_2_percent_and_a_block() {
        let stock = |used: u64, blocks: u32| Stock { blocks, free: u64::from(blocks) * 512 - used };
        for used in (0..2000).chain((2000..2_000_000).step_by(997)) {
            let least = u32::try_from(u64::div_ceil(used, 512)).unwrap();
            for blocks in [least, least + 1, least + 2, least * 2] {
                let sized = stock(used, stock(used, blocks).right_size());
                assert!((1..=used / 50 + 512).contains(&sized.free), "{used} in {blocks}");
                assert_eq!(sized.right_size(), sized.blocks, "{used} in {blocks}");
            }
        }
    }
}
