//! Tells a guest that asks which node each vCPU is on, and keeps the blocks of its replicas on the
//! nodes that it names (section 3.3.3 of vMitosis). The guest is not trusted.

use std::collections::BTreeMap;
use std::time::Duration;

use hugepaged_types::{MigratedToNode, Node, NodeSet, Region, Request};

use crate::Time;
use crate::backoff::Backoff;
use crate::guards::Conditions;
use crate::process::Process;

/// However often a guest asks, its threads are read no more often than this.
const MIN_LOOK_INTERVAL: Duration = Duration::from_secs(1);
/// Balancing, a promotion or swap may move a block that was in place.
const CHECK_INTERVAL: Duration = Duration::from_secs(10);
const BATCH: usize = 8;

/// Only a question starts any work, so a guest that falls silent costs nothing.
#[derive(Debug, Default)]
pub(crate) struct BlockHomes {
    named: BTreeMap<Region, Node>,
    is_asking: bool,
    look_at: Time,
    /// What the last sweep set out to do, and what is left of it.
    swept: BTreeMap<Region, Node>,
    left: Vec<(Region, Node)>,
    found_strays: bool,
    check_at: Time,
    /// Keeps a guest from having its blocks copied to and fro.
    restlessness: Backoff,
}

impl BlockHomes {
    pub fn ask(&mut self, named: BTreeMap<Region, Node>) {
        (self.named, self.is_asking) = (named, true);
    }

    pub fn due(&self, process: &Process, conditions: &Conditions) -> Option<Time> {
        let look = (self.is_asking && process.is_managed()).then_some(self.look_at);
        let moves = !self.left.is_empty() && may_move(process, conditions);
        look.into_iter().chain(moves.then(|| conditions.table_rate.ready_at())).min()
    }

    /// To be called when due.
    pub fn request(&mut self, now: Time) -> Request {
        if self.is_asking && self.look_at <= now {
            (self.is_asking, self.look_at) = (false, now + MIN_LOOK_INTERVAL);
            return Request::LocateVcpus;
        }
        Request::MigrateToNode(self.left.drain(..BATCH.min(self.left.len())).collect())
    }

    /// A block goes only to a node that has one of the vCPUs, and that the cpuset allows.
    pub fn located(&mut self, vcpu_nodes: NodeSet, allowed: NodeSet, now: Time) {
        let mut homes = self.named.clone();
        homes.retain(|_, node| vcpu_nodes.contains(*node) && allowed.contains(*node));
        self.left.retain(|(region, node)| homes.get(region) == Some(node));
        let is_due = homes != self.swept || self.check_at <= now;
        if is_due && self.left.is_empty() && !self.restlessness.holds(now) {
            self.left = homes.iter().map(|(&region, &node)| (region, node)).collect();
            (self.swept, self.found_strays, self.check_at) = (homes, false, now + CHECK_INTERVAL);
        }
    }

    /// `None` stands for a failed request.
    pub fn rehomed(&mut self, result: Option<MigratedToNode>, now: Time) {
        if result.is_none() {
            self.left.clear();
        }
        self.found_strays |= result != Some(MigratedToNode::default());
        if self.found_strays {
            self.restlessness.fail(now);
        } else if self.left.is_empty() {
            self.restlessness.succeed(now);
        }
    }
}

fn may_move(process: &Process, conditions: &Conditions) -> bool {
    conditions.leave_for_tables(process).migrate
        && !process.is_building
        && conditions.has_room_for_replicas(process, true)
}
