//! Simulated replicas of page tables, and the vCPUs and the pool of a simulated guest.

use std::collections::BTreeMap;
use std::time::Duration;

use hugepaged_policy::Time;
use hugepaged_types::{
    Block, Cpu, FrameReply, Group, GroupBlock, GroupResize, MigratedToNode, Node, PAGES_PER_REGION,
    Region, Replica, ReplicaCensus, ReplicaLayout, ReplicaRefusal, ReplicaRequest, Transfer,
};

use super::kernel::{Kernel, index};
use super::process::SimProcess;

const ROOT_TABLES: u32 = 6;
const FILL_STEP: usize = 64;
const PAIR_COST: Duration = Duration::from_micros(300);

pub struct SimReplicas {
    pub layout: ReplicaLayout,
    /// All are alike.
    pub each: Replica,
    /// The regions that have tables of their own there are the first so many.
    copied: u32,
    counted_at: Time,
}

/// How a process takes to replicas.
#[derive(Default)]
pub struct Replication {
    pub replicas: Option<SimReplicas>,
    pub faults_per_second: u64,
    pub flushes_per_second: u64,
    pub refusal: Option<ReplicaRefusal>,
    /// The nodes have no page free for a table.
    pub is_starved: bool,
    pub running_on: Vec<Cpu>,
    pub fill_steps: usize,
}

/// The machine as a guest.
#[derive(Default)]
pub struct SimHypervisor {
    pub node_of_cpu: Vec<Node>,
    /// The host's node behind each block: that of the vCPU which wrote it first.
    pub pools: BTreeMap<Group, Vec<Node>>,
    pub time_spent_timing: Duration,
}

impl SimProcess {
    /// `pool_room` is the tables that the fullest group's blocks have left.
    pub(super) fn replicate(
        &mut self,
        order: &ReplicaRequest,
        pool_room: u32,
        now: Time,
    ) -> ReplicaCensus {
        let (own, mut census) = (&mut self.replication, ReplicaCensus::default());
        match (order, &mut own.replicas) {
            (ReplicaRequest::Stop, replicas) => *replicas = None,
            (ReplicaRequest::Start { .. }, _) if own.refusal.is_some() => {
                census.refusal = own.refusal
            }
            (ReplicaRequest::Start { layout, .. }, Some(it))
                if it.layout.has_same_replicas(layout) =>
            {
                it.layout = layout.clone()
            }
            (ReplicaRequest::Start { layout: ReplicaLayout::Groups(_), .. }, _)
                if pool_room < ROOT_TABLES =>
            {
                census.refusal = Some(ReplicaRefusal::NoMemory)
            }
            (ReplicaRequest::Start { layout, .. }, replicas) => {
                let each = Replica { tables: ROOT_TABLES, ..Replica::default() };
                *replicas =
                    Some(SimReplicas { layout: layout.clone(), each, copied: 0, counted_at: now });
            }
            (&ReplicaRequest::Fill { from, max_tables }, Some(it)) => {
                own.fill_steps += 1;
                let end = self.regions.len().min(index(Region::containing(from)) + FILL_STEP);
                let on_base = self.regions[..end].iter().filter(|r| r.resident > 0 && !r.huge);
                let missing = u32::try_from(on_base.count()).unwrap().saturating_sub(it.copied);
                let room = match it.layout {
                    _ if own.is_starved => 0,
                    ReplicaLayout::Nodes(_) => u32::MAX,
                    ReplicaLayout::Groups(_) => pool_room,
                };
                let made = missing.min(room).min(max_tables.saturating_sub(it.each.tables));
                (it.copied, it.each.tables) = (it.copied + made, it.each.tables + made);
                it.each.borrowed += u64::from(missing - made);
                census.next = (end < self.regions.len()).then_some(Region(end as u64).start());
            }
            (ReplicaRequest::Query | ReplicaRequest::Fill { .. }, _) => {}
        }
        if let Some(it) = &mut own.replicas {
            let millis = u64::try_from(now.since(it.counted_at).as_millis()).unwrap();
            it.each.faults += own.faults_per_second * millis / 1000;
            it.each.flushes += own.flushes_per_second * millis / 1000;
            it.counted_at = now;
            census.replicas = vec![it.each; it.layout.count()];
        }
        ReplicaCensus { running_on: own.running_on.clone(), ..census }
    }

    pub(super) fn rehome(&mut self, homes: &[(Region, Node)]) -> MigratedToNode {
        let mut result = MigratedToNode::default();
        for &(region, node) in homes {
            match &mut self.regions[index(region)] {
                model if model.node == node => {}
                model if model.pinned => result.misplaced += u32::from(model.resident),
                model => {
                    (model.node, result.moved) = (node, result.moved + u32::from(model.resident))
                }
            }
        }
        result
    }
}

impl Kernel {
    fn pooled_tables(&self, group: Group) -> u32 {
        let all = self.processes.values().filter_map(|it| it.replication.replicas.as_ref());
        let is_pooled = |it: &&SimReplicas| matches!(&it.layout, ReplicaLayout::Groups(groups) if groups.len() > group.0.into());
        all.filter(is_pooled).map(|it| it.each.tables).sum()
    }

    pub(super) fn pool_room(&self) -> u32 {
        let room = |(&group, blocks): (&Group, &Vec<Node>)| {
            (u32::try_from(blocks.len()).unwrap() * 512).saturating_sub(self.pooled_tables(group))
        };
        self.hypervisor.pools.iter().map(room).min().unwrap_or(0)
    }

    pub(super) fn pool_groups(&mut self, resize: Option<&GroupResize>) -> FrameReply {
        let SimHypervisor { node_of_cpu, pools, .. } = &mut self.hypervisor;
        if let Some(GroupResize { group, blocks, writers }) = resize {
            let writer = writers.last().map_or(0, |cpu| cpu.0.into());
            pools.entry(*group).or_default().resize(*blocks as usize, node_of_cpu[writer]);
            pools.retain(|_, blocks| !blocks.is_empty());
        }
        let mut list = Vec::new();
        for (&group, blocks) in &self.hypervisor.pools {
            let mut used = self.pooled_tables(group);
            for _ in blocks {
                let taken = u16::try_from(used.min(PAGES_PER_REGION.into())).unwrap();
                used -= u32::from(taken);
                let block = Block(list.len() as u64);
                list.push(GroupBlock { block, group, free_pages: PAGES_PER_REGION - taken });
            }
        }
        FrameReply::GroupPool(list)
    }
}

impl SimHypervisor {
    pub(super) fn cpus(&self) -> Vec<Cpu> {
        (0..).map(Cpu).take(self.node_of_cpu.len()).collect()
    }

    pub(super) fn time(&mut self, pairs: &[[Cpu; 2]]) -> (FrameReply, Duration) {
        let transfer = |&between: &[Cpu; 2]| {
            let [first, second] = between.map(|cpu| self.node_of_cpu[usize::from(cpu.0)]);
            let time = Duration::from_nanos(if first == second { 55 } else { 125 });
            Transfer { between, time: Some(time) }
        };
        let transfers = pairs.iter().map(transfer).collect();
        let took = PAIR_COST * u32::try_from(pairs.len()).unwrap();
        self.time_spent_timing += took;
        (FrameReply::Transfers(transfers), took)
    }
}
