//! Sizes the pool that page tables come from: for each node (section IV of HugeGPT), and for each
//! group of vCPUs. Each owner's blocks stay within 2% and one block of what it uses.

use std::collections::{BTreeMap, BTreeSet};
use std::mem;

use hugepaged_types::{FrameReply, FrameRequest, Group, GroupResize, PAGES_PER_REGION};
use smart_default::SmartDefault;

use super::replica_target::{processes_with_replicators, target_of};
use crate::physical::{FrameCompletion, FrameContext, FrameTask};
use crate::prelude::*;

const BLOCK_PAGES: u64 = PAGES_PER_REGION as u64;

/// One owner's part of the pool.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
struct PoolShare {
    blocks: u32,
    free: u64,
}

impl PoolShare {
    /// A share grows with 1% spare and shrinks with 2% and a block, so that neither undoes the other.
    fn right_size(self) -> u32 {
        let used = (u64::from(self.blocks) * BLOCK_PAGES).saturating_sub(self.free);
        if self.free <= used / 100 || self.free > used / 50 + BLOCK_PAGES {
            ((used + used / 100) / BLOCK_PAGES + 1).try_into().unwrap_or(u32::MAX)
        } else {
            self.blocks
        }
    }
}

#[derive(Debug, SmartDefault)]
struct Pool<Owner> {
    shares: BTreeMap<Owner, PoolShare>,
    /// Tables may have come or gone since the blocks were last listed.
    is_stale: bool,
    /// The last list has yet to be acted on.
    is_new: bool,
    /// The kernel had no block to give.
    backoff: Backoff,
}

impl<Owner: Copy + Ord> Pool<Owner> {
    fn on_change(&mut self, change: Change) {
        self.is_stale |= matches!(change, Change::FaultGrants | Change::PageTables);
    }

    /// The first owner whose share is of the wrong size, with the present and the right size.
    fn next_resize(&self, wanted: &BTreeSet<Owner>, now: Time) -> Option<(Owner, u32, u32)> {
        if self.backoff.is_waiting(now) {
            return None;
        }
        wanted.iter().chain(self.shares.keys()).find_map(|owner| {
            let share = self.shares.get(owner).copied().unwrap_or_default();
            let blocks = if wanted.contains(owner) { share.right_size() } else { 0 };
            (blocks != share.blocks).then_some((*owner, share.blocks, blocks))
        })
    }

    /// Takes the owner and the free pages of each block, or `None` if the request failed.
    /// Returns whether any share has changed its size.
    fn listed(&mut self, blocks: Option<Vec<(Owner, u16)>>, was_resize: bool, now: Time) -> bool {
        let sizes = |pool: &Self| Vec::from_iter(pool.shares.iter().map(|(&k, it)| (k, it.blocks)));
        let before = sizes(self);
        self.is_new = true;
        if let Some(blocks) = blocks {
            self.shares.clear();
            for (owner, free_pages) in blocks {
                let share = self.shares.entry(owner).or_default();
                share.blocks += 1;
                share.free += u64::from(free_pages);
            }
        }
        let has_changed = sizes(self) != before;
        if has_changed {
            self.backoff.succeed(now);
        } else if was_resize {
            self.backoff.fail(now);
        }
        has_changed
    }
}

#[derive(Debug, Default)]
pub(crate) struct NodePool(Pool<Node>);

impl FrameTask for NodePool {
    fn poll(&mut self, cx: &mut FrameContext<'_>) -> Option<FrameRequest> {
        // Without a change there is no need to visit each process.
        let is_stale = mem::take(&mut self.0.is_stale);
        if !cx.host.kernel.can_pool_tables || !(is_stale || mem::take(&mut self.0.is_new)) {
            return None;
        }
        let pooling = cx.processes.values().filter(|process| process.thp_override.pools_tables);
        let homes = pooling.filter_map(|process| process.tables.as_ref());
        let wanted: BTreeSet<_> = homes.flat_map(|homes| homes.pool_nodes.nodes()).collect();
        if is_stale && !(wanted.is_empty() && self.0.shares.is_empty()) {
            return Some(FrameRequest::PoolTables(None));
        }
        let (node, _, blocks) = self.0.next_resize(&wanted, cx.host.now)?;
        // A pause leaves the tables where they are.
        cx.host.is_acting().then_some(FrameRequest::PoolTables(Some((node, blocks))))
    }

    fn on_reply(&mut self, done: &FrameCompletion<'_>, cx: &mut FrameContext<'_>) {
        let blocks = match done.reply {
            FrameReply::TablePool(all) => {
                Some(all.iter().map(|it| (it.node, it.free_pages)).collect())
            }
            _ => None,
        };
        if !self.0.listed(blocks, *done.request != FrameRequest::PoolTables(None), cx.host.now) {
            return;
        }
        cx.host.pool_nodes = self.0.shares.keys().copied().collect();
        // Tables that found the pool empty, or whose block has left it, can come in now.
        for process in cx.processes.values_mut() {
            if process.thp_override.pools_tables && process.tables.is_some() {
                process.sweep_tables_soon();
                cx.out.dispatch(process.id);
            }
        }
    }

    fn on_change(&mut self, change: Change) {
        self.0.on_change(change);
    }
}

#[derive(Debug, Default)]
pub(crate) struct GroupPool(Pool<Group>);

impl FrameTask for GroupPool {
    fn poll(&mut self, cx: &mut FrameContext<'_>) -> Option<FrameRequest> {
        let groups = &cx.host.groups;
        let is_stale = mem::take(&mut self.0.is_stale);
        let is_unused = groups.all().is_empty() && self.0.shares.is_empty();
        if is_unused || !(is_stale || mem::take(&mut self.0.is_new)) {
            return None;
        }
        if is_stale && !self.0.shares.is_empty() {
            return Some(FrameRequest::PoolGroups(None));
        }
        let needs_blocks = |it: &ProcessState| it.is_replicated || target_of(it, cx.host).is_ok();
        let mut wanted = BTreeSet::new();
        if cx.processes.values().any(|process| needs_blocks(process)) {
            wanted.extend(groups.numbered().map(|(group, _)| group));
        }
        let (group, present, blocks) = self.0.next_resize(&wanted, cx.host.now)?;
        // The host backs a page on the node of the vCPU that touches it first.
        let writers = if blocks > present {
            groups.all()[usize::from(group.0)].cpus.clone()
        } else {
            Vec::new()
        };
        Some(FrameRequest::PoolGroups(Some(GroupResize { group, blocks, writers })))
    }

    fn on_reply(&mut self, done: &FrameCompletion<'_>, cx: &mut FrameContext<'_>) {
        let blocks = match done.reply {
            FrameReply::GroupPool(all) => {
                Some(all.iter().map(|it| (it.group, it.free_pages)).collect())
            }
            _ => None,
        };
        if self.0.listed(blocks, *done.request != FrameRequest::PoolGroups(None), cx.host.now) {
            let pooled =
                (0..=u8::MAX).take_while(|&group| self.0.shares.contains_key(&Group(group)));
            cx.host.pooled_groups = pooled.count();
            cx.out.to_dispatch.extend(processes_with_replicators(cx.processes));
        }
    }

    fn on_change(&mut self, change: Change) {
        self.0.on_change(change);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_right_size_is_stable_has_room_and_wastes_at_most_2_percent_and_a_block() {
        let share =
            |used: u64, blocks: u32| PoolShare { blocks, free: u64::from(blocks) * 512 - used };
        for used in (0..2000).chain((2000..2_000_000).step_by(997)) {
            let least = u32::try_from(u64::div_ceil(used, 512)).unwrap();
            for blocks in [least, least + 1, least + 2, least * 2] {
                let sized = share(used, share(used, blocks).right_size());
                assert!((1..=used / 50 + 512).contains(&sized.free), "{used} in {blocks}");
                assert_eq!(sized.right_size(), sized.blocks, "{used} in {blocks}");
            }
        }
    }
}
