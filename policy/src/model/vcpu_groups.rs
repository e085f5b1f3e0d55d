//! The groups of vCPUs, which keep their numbers, and so their replicas, as vCPUs move.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use hugepaged_types::{Cpu, Group, MAX_CPUS, MAX_GROUPS, Node};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct VcpuGroup {
    /// In ascending order.
    pub cpus: Vec<Cpu>,
    /// Only the host can tell this.
    pub host_node: Option<Node>,
}

impl VcpuGroup {
    /// A group's pool blocks lie on its node, so the same node counts for more than the same vCPUs.
    fn likeness(&self, other: &Self) -> (bool, usize) {
        let shared = self.cpus.iter().filter(|cpu| other.cpus.binary_search(cpu).is_ok());
        (self.host_node.is_some() && self.host_node == other.host_node, shared.count())
    }
}

/// By number. Empty until they are known.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct VcpuGroups(Vec<VcpuGroup>);

impl VcpuGroups {
    pub fn all(&self) -> &[VcpuGroup] {
        &self.0
    }

    pub fn numbered(&self) -> impl Iterator<Item = (Group, &VcpuGroup)> {
        (0..).map(Group).zip(&self.0)
    }

    pub fn of(&self, cpu: Cpu) -> Option<Group> {
        self.numbered().find(|(_, it)| it.cpus.binary_search(&cpu).is_ok()).map(|(group, _)| group)
    }

    pub fn follow_host(&mut self, vcpu_nodes: &[Option<Node>]) {
        let mut by_node = BTreeMap::<Node, Vec<Cpu>>::new();
        for (cpu, node) in (0..).map(Cpu).zip(vcpu_nodes.iter().take(MAX_CPUS)) {
            node.iter().for_each(|&node| by_node.entry(node).or_default().push(cpu));
        }
        self.replace(
            by_node.into_iter().map(|(node, cpus)| VcpuGroup { cpus, host_node: Some(node) }),
        );
    }

    pub fn follow_measurement(&mut self, sets: Vec<Vec<Cpu>>) {
        self.replace(sets.into_iter().map(|cpus| VcpuGroup { cpus, host_node: None }));
    }

    /// Each new group takes the number of the old one that is most like it, if no gap results.
    fn replace(&mut self, groups: impl Iterator<Item = VcpuGroup>) {
        let mut groups: Vec<_> = groups.collect();
        groups.sort_by_key(|group| Reverse(group.cpus.len()));
        groups.truncate(MAX_GROUPS);
        groups.sort_by(|a, b| a.cpus.cmp(&b.cpus));

        let count = groups.len();
        let mut claims: Vec<_> =
            (0..count).flat_map(|new| (0..count).map(move |number| (new, number))).collect();
        let likeness = |&(new, number): &(usize, usize)| {
            self.0.get(number).map(|old| old.likeness(&groups[new])).unwrap_or_default()
        };
        claims.sort_by_cached_key(|claim| Reverse(likeness(claim)));
        let mut unnumbered: Vec<_> = groups.into_iter().map(Some).collect();
        let mut numbered = vec![None; count];
        for (new, number) in claims {
            if numbered[number].is_none() {
                numbered[number] = unnumbered[new].take();
            }
        }
        self.0 = numbered.into_iter().flatten().collect();
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn told(groups: &mut VcpuGroups, nodes: &[u16]) -> Vec<u16> {
        groups.follow_host(&Vec::from_iter(nodes.iter().map(|&node| Some(Node(node)))));
        groups.all().iter().map(|group| group.host_node.unwrap().0).collect()
    }

    #[test]
    fn a_group_keeps_its_node_or_else_its_vcpus_and_the_last_fills_a_gap() {
        let mut groups = VcpuGroups::default();
        assert_eq!(told(&mut groups, &[5, 3, 7, 7]), [5, 3, 7]);
        assert_eq!(told(&mut groups, &[7, 5, 3, 3]), [5, 3, 7]);
        assert_eq!(told(&mut groups, &[1, 2, 3, 3]), [2, 3, 1]);
        assert_eq!(told(&mut groups, &[1, 1, 3, 3]), [1, 3]);
    }

    #[test]
    fn measured_groups_keep_their_numbers_when_a_vcpu_changes_sides() {
        let sets =
            |sets: [&[u16]; 2]| sets.map(|set| Vec::from_iter(set.iter().copied().map(Cpu))).into();
        let mut groups = VcpuGroups::default();
        groups.follow_measurement(sets([&[0, 1, 2], &[3, 4, 5]]));
        groups.follow_measurement(sets([&[0, 3, 4, 5], &[1, 2]]));
        assert_eq!([0, 1, 3].map(|cpu| groups.of(Cpu(cpu)).unwrap().0), [1, 0, 1]);
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 200, rng_seed: proptest::test_runner::RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn whatever_the_host_says_groups_are_few_follow_nodes_and_are_stable(
            answers in prop::collection::vec(prop::collection::vec(prop::option::of(0..20u16), 0..60), 1..5),
        ) {
            let mut groups = VcpuGroups::default();
            for answer in answers {
                let nodes: Vec<_> = answer.into_iter().map(|node| node.map(Node)).collect();
                groups.follow_host(&nodes);
                let distinct = std::collections::BTreeSet::from_iter(nodes.iter().flatten()).len();
                prop_assert_eq!(groups.all().len(), distinct.min(MAX_GROUPS));
                for (cpu, &node) in (0..).map(Cpu).zip(&nodes) {
                    let of_node = groups.numbered().find(|(_, it)| it.host_node == node);
                    prop_assert_eq!(groups.of(cpu), of_node.map(|(group, _)| group));
                }
                let before = groups.clone();
                groups.follow_host(&nodes);
                prop_assert_eq!(&groups, &before);
            }
        }
    }
}
