//! Which CPU belongs to which NUMA node.

use std::collections::BTreeMap;
use std::path::Path;

use hugepaged_types::{Cpu, MAX_CPUS, Node};

use crate::Result;
use crate::parse::{numbers_in, read_text};

#[derive(Clone, Debug)]
pub(crate) struct Topology {
    nodes: Vec<Node>,
    node_of_cpu: BTreeMap<Cpu, Node>,
}

/// The online CPUs below `MAX_CPUS`, which are the ones that a replica group can hold.
pub(crate) fn online_cpus(root: &Path) -> Result<Vec<Cpu>> {
    let list = read_text(root.join("sys/devices/system/cpu/online"))?;
    Ok(numbers_in(&list).filter(|&cpu| usize::from(cpu) < MAX_CPUS).map(Cpu).collect())
}

impl Topology {
    /// A kernel without NUMA has none of the sysfs files, and reads as a host with one node.
    pub fn read(root: &Path) -> Self {
        let list = |name: &str| {
            read_text(root.join("sys/devices/system/node").join(name)).unwrap_or_default()
        };
        let nodes: Vec<Node> = numbers_in(&list("online")).map(Node).collect();
        let mut node_of_cpu = BTreeMap::new();
        for &node in &nodes {
            let cpus = list(&format!("node{node}/cpulist"));
            node_of_cpu.extend(numbers_in(&cpus).map(|cpu| (Cpu(cpu), node)));
        }
        Self { nodes, node_of_cpu }
    }

    pub fn has_several_nodes(&self) -> bool {
        self.nodes.len() > 1
    }

    /// `None` on a host with several.
    pub fn only_node(&self) -> Option<Node> {
        (!self.has_several_nodes()).then(|| self.nodes.first().copied().unwrap_or_default())
    }

    pub fn node_limit(&self) -> u16 {
        self.nodes.last().map_or(1, |last| last.0 + 1)
    }

    pub fn nodes_with_cpus(&self) -> Vec<Node> {
        if let Some(node) = self.only_node() {
            return vec![node];
        }
        self.nodes.iter().copied().filter(|&node| self.cpus_of(node).next().is_some()).collect()
    }

    pub fn node_of(&self, cpu: Cpu) -> Option<Node> {
        self.node_of_cpu.get(&cpu).copied()
    }

    pub fn cpus_of(&self, node: Node) -> impl Iterator<Item = Cpu> {
        self.node_of_cpu.iter().filter(move |(_, at)| **at == node).map(|(&cpu, _)| cpu)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::parse::fixture;

    #[test]
    fn nodes_may_be_numbered_with_gaps_and_have_no_cpu() {
        let root = fixture(&[
            ("sys/devices/system/node/online", "0,2-3\n"),
            ("sys/devices/system/node/node0/cpulist", "0-1,4-5\n"),
            ("sys/devices/system/node/node2/cpulist", "2-3,6\n"),
            ("sys/devices/system/node/node3/cpulist", "\n"),
        ]);
        let topology = Topology::read(root.path());
        let nodes = [5, 6, 7].map(|cpu| topology.node_of(Cpu(cpu)));
        assert_eq!((nodes, topology.node_limit()), ([Some(Node(0)), Some(Node(2)), None], 4));
        assert_eq!(topology.nodes_with_cpus(), [Node(0), Node(2)]);
        assert!(!Topology::read(&root.path().join("absent")).has_several_nodes());
    }
}
