//! Sizes the blocks that the pool keeps for each group of vCPUs, as it does those of a node.

use std::collections::BTreeMap;
use std::mem;

use hugepaged_types::{FrameReply, FrameRequest, Group, GroupResize};

use super::Context;
use super::table_pool::Stock;
use crate::backoff::Backoff;
use crate::process::Process;

#[derive(Debug, Default)]
pub(super) struct GroupPool {
    stocks: BTreeMap<Group, Stock>,
    /// Replicas or groups may have come or gone since the last look.
    pub is_stale: bool,
    /// The last look has yet to be acted on.
    is_new: bool,
    setbacks: Backoff,
}

impl GroupPool {
    pub fn step(&mut self, context: &mut Context<'_>) -> Option<FrameRequest> {
        let conditions = &*context.conditions;
        let is_stale = mem::take(&mut self.is_stale);
        let is_unused = conditions.groups.all().is_empty() && self.stocks.is_empty();
        if is_unused || !(is_stale || mem::take(&mut self.is_new)) {
            return None;
        }
        if is_stale && !self.stocks.is_empty() {
            return Some(FrameRequest::PoolGroups(None));
        }
        if self.setbacks.holds(conditions.now) {
            return None;
        }
        let needs_blocks = |process: &Process| {
            let wish = process.replicator.as_ref().map(|it| it.wish(process, conditions));
            process.is_replicated() || matches!(wish, Some(Ok(_)))
        };
        let is_needed = context.processes.values().any(|process| needs_blocks(process));
        let wanted: BTreeMap<_, _> = conditions.groups.numbered().filter(|_| is_needed).collect();
        wanted.keys().chain(self.stocks.keys()).find_map(|&group| {
            let stock = self.stocks.get(&group).copied().unwrap_or_default();
            let blocks = if wanted.contains_key(&group) { stock.right_size() } else { 0 };
            // The host backs a page on the node of the vCPU that touches it first.
            let growing = wanted.get(&group).filter(|_| blocks > stock.blocks);
            let writers = growing.map(|it| it.cpus.clone()).unwrap_or_default();
            (blocks != stock.blocks).then_some(FrameRequest::PoolGroups(Some(GroupResize {
                group,
                blocks,
                writers,
            })))
        })
    }

    pub fn take(&mut self, request: &FrameRequest, reply: &FrameReply, context: &mut Context<'_>) {
        let (now, before) = (context.conditions.now, Stock::sizes(&self.stocks));
        self.is_new = true;
        if let FrameReply::GroupPool(blocks) = reply {
            self.stocks = Stock::tally(blocks.iter().map(|it| (it.group, it.free_pages)));
        }
        let stocked = (0..=u8::MAX).take_while(|&group| self.stocks.contains_key(&Group(group)));
        context.conditions.stocked_groups = stocked.count();
        if Stock::sizes(&self.stocks) != before {
            self.setbacks.succeed(now);
            context.attend_to_replicas();
        } else if *request != FrameRequest::PoolGroups(None) {
            self.setbacks.fail(now);
        }
    }
}
