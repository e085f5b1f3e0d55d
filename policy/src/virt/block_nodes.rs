//! Tells a guest that asks which node each vCPU is on, and keeps the blocks of its replicas on the
//! nodes that it names (section 3.3.3 of vMitosis). The guest is not trusted.

use std::collections::BTreeMap;

use hugepaged_types::{GuestBlock, NodeSet};

use crate::interface::GuestRefusal;
use crate::model::Guest;
use crate::prelude::*;

/// However often a guest asks, its threads are read no more often than this.
const MIN_QUERY_INTERVAL: Duration = Duration::from_secs(1);
/// NUMA balancing, a promotion or swap may move a block that was in place.
const CHECK_INTERVAL: Duration = Duration::from_secs(10);
const BATCH: usize = 8;

/// Only a guest's question starts any work, so a guest that falls silent costs nothing.
#[derive(Debug, Default)]
pub(crate) struct BlockNodes {
    named: BTreeMap<Region, Node>,
    is_asking: bool,
    query_at: Time,
    /// What the last sweep set out to do, and what is left of it.
    swept: BTreeMap<Region, Node>,
    left: Vec<(Region, Node)>,
    found_misplaced: bool,
    check_at: Time,
    /// Keeps a guest from having its blocks copied to and fro.
    backoff: Backoff,
}

impl ProcessTask for BlockNodes {
    fn due(&self, process: &ProcessState, host: &HostState) -> Option<Time> {
        let query = (self.is_asking && process.is_managed()).then_some(self.query_at);
        let may_migrate = !self.left.is_empty()
            && host.splits(process)
            && host.settings.page_tables.migrate
            && !(process.is_collapsing_pud || host.is_under_pressure(process));
        query.into_iter().chain(may_migrate.then(|| host.table_rate.ready_at())).min()
    }

    fn poll(&mut self, cx: &mut ProcessContext<'_>) -> Option<Request> {
        if self.is_asking && self.query_at <= cx.host.now {
            self.is_asking = false;
            self.query_at = cx.host.now + MIN_QUERY_INTERVAL;
            return Some(Request::LocateVcpus);
        }
        Some(Request::MigrateToNode(self.left.drain(..BATCH.min(self.left.len())).collect()))
    }

    fn on_reply(&mut self, done: &Completion<'_>, cx: &mut ProcessContext<'_>) {
        let (id, now) = (cx.process.id, cx.host.now);
        match done.reply {
            Reply::Vcpus(nodes) => {
                let in_use = nodes.iter().flatten().copied().collect();
                self.plan_sweep(in_use, cx.process.footprint.memory_allowed, now);
                cx.out.emit(Notice::VcpusLocated(id, nodes.clone()));
            }
            &Reply::MigratedToNode(result) => {
                let tried = Bytes::pages(result.moved) + Bytes::pages(result.misplaced);
                cx.host.table_rate.spend(tried, now);
                self.note_batch(tried > Bytes::ZERO, now);
                if tried > Bytes::ZERO {
                    cx.out.emit(Notice::MigratedToNode { process: id, result });
                }
            }
            _ => {
                self.left.clear();
                self.note_batch(true, now);
            }
        }
    }

    fn needs_page_access(&self) -> bool {
        false
    }
}

impl BlockNodes {
    /// Takes a guest's question. Only its table blocks can be given a node, so the same quota holds.
    pub fn ask(&mut self, nodes: &[(GuestBlock, Node)], guest: &Guest) -> Result<(), GuestRefusal> {
        let named = nodes.iter().map(|&(block, node)| Some((guest.region_of(block)?, node)));
        self.named = named.collect::<Option<_>>().ok_or(GuestRefusal::OutOfRange)?;
        self.is_asking = true;
        let count = self.named.len();
        self.named.retain(|region, _| guest.table_blocks.contains(region));
        if self.named.len() < count { Err(GuestRefusal::OverQuota) } else { Ok(()) }
    }

    /// A block goes only to a node that has one of the vCPUs, and that the cpuset allows.
    fn plan_sweep(&mut self, vcpu_nodes: NodeSet, allowed: NodeSet, now: Time) {
        let mut wanted = self.named.clone();
        wanted.retain(|_, node| vcpu_nodes.contains(*node) && allowed.contains(*node));
        self.left.retain(|(region, node)| wanted.get(region) == Some(node));
        let is_due = wanted != self.swept || self.check_at <= now;
        if is_due && self.left.is_empty() && !self.backoff.is_waiting(now) {
            self.left = wanted.iter().map(|(&region, &node)| (region, node)).collect();
            self.swept = wanted;
            self.found_misplaced = false;
            self.check_at = now + CHECK_INTERVAL;
        }
    }

    fn note_batch(&mut self, had_misplaced: bool, now: Time) {
        self.found_misplaced |= had_misplaced;
        if self.found_misplaced {
            self.backoff.fail(now);
        } else if self.left.is_empty() {
            self.backoff.succeed(now);
        }
    }
}
