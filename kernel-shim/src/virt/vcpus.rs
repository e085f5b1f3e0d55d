//! Where the vCPUs of a virtual machine run.

use hugepaged_types::{Cpu, MAX_CPUS, Node, VcpuNodes};

use crate::Process;
use crate::host::Topology;

/// QEMU names its vCPU threads `CPU 0/KVM` and so on, with `-name debug-threads=on`.
fn vcpu_number(thread_name: &str) -> Option<usize> {
    let number = thread_name.strip_prefix("CPU ")?.strip_suffix("/KVM")?.parse().ok()?;
    (number < MAX_CPUS).then_some(number)
}

fn by_number(threads: impl Iterator<Item = (String, Node)>) -> VcpuNodes {
    let mut nodes = VcpuNodes::new();
    for (number, node) in threads.filter_map(|(name, node)| Some((vcpu_number(&name)?, node))) {
        nodes.resize(nodes.len().max(number + 1), None);
        // A kernel worker may carry the name of the vCPU that started it, and comes later.
        nodes[number].get_or_insert(node);
    }
    nodes
}

/// The node on which each vCPU ran last.
pub(crate) fn locate(process: &Process, topology: &Topology) -> VcpuNodes {
    // A kernel without NUMA lists no node.
    let node_of = |cpu: Cpu| topology.node_of(cpu).unwrap_or_default();
    let threads = process.threads().into_iter().filter_map(|tid| process.name_and_last_cpu(tid));
    by_number(threads.map(|(name, cpu)| (name, node_of(cpu))))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn vcpus_are_told_from_other_threads_by_name_and_may_have_gaps() {
        let threads = [
            ("qemu", 5),
            ("CPU 2/KVM", 1),
            ("CPU 0/KVM", 3),
            ("CPU 0/KVM", 4),
            ("CPU 9999/KVM", 2),
        ];
        let nodes = by_number(threads.into_iter().map(|(name, node)| (name.into(), Node(node))));
        assert_eq!(nodes, [Some(Node(3)), None, Some(Node(1))]);
    }
}
