//! A host that tells a guest where its vCPUs are, and keeps its replicas there.

use hugepaged_policy::{
    Event, GuestRefusal, Mode, Notice, ProcessSettings, ReplicaState, Settings,
};
use hugepaged_tests::sim::Sim;
use hugepaged_types::{Bytes, GuestBlock, Node, ProcessId};
use proptest::prelude::*;

use crate::guests::{self, name, refusals};

/// Its vCPUs are on nodes 1 and 2, and it has named blocks 1 to 4, which is its quota.
fn host(settings: Settings, process: ProcessSettings) -> (Sim, ProcessId) {
    let (mut sim, id) = guests::host(settings, process);
    sim.kernel.processes.get_mut(&id).unwrap().vcpu_nodes = vec![Some(Node(1)), Some(Node(2))];
    name(&mut sim, id, 1..5);
    (sim, id)
}

fn usual() -> (Sim, ProcessId) {
    host(Settings::default(), ProcessSettings::default())
}

/// Asks every two seconds.
fn ask(sim: &mut Sim, id: ProcessId, homes: &[(u32, u16)], times: usize) {
    for _ in 0..times {
        let homes = homes.iter().map(|&(block, node)| (GuestBlock(block), Node(node)));
        sim.send(Event::GuestHomes(id, homes.collect()));
        sim.run(2.0);
    }
}

fn off_node_0(sim: &Sim, id: ProcessId) -> Vec<(u32, u16)> {
    (0..).zip(sim.regions(id).iter().map(|it| it.node.0)).filter(|(_, node)| *node != 0).collect()
}

fn answers(sim: &Sim) -> usize {
    let told = [Some(Node(1)), Some(Node(2))];
    sim.notices
        .iter()
        .filter(|it| matches!(&it.1, Notice::VcpusLocated(_, nodes) if *nodes == told))
        .count()
}

fn moved(sim: &Sim) -> Bytes {
    let of = |(_, it): &(_, Notice)| {
        if let Notice::MigratedToNode { result, .. } = it { result.moved } else { 0 }
    };
    sim.notices.iter().map(of).map(Bytes::pages).sum()
}

#[test]
fn blocks_go_to_their_nodes_and_are_brought_back_and_a_guest_that_does_not_ask_is_not_answered() {
    let (mut sim, id) = usual();
    sim.run(60.0);
    assert_eq!(answers(&sim), 0);
    let homes = [(1, 1), (2, 2)];
    ask(&mut sim, id, &homes, 1);
    assert_eq!((answers(&sim), off_node_0(&sim, id)), (1, homes.into()));
    sim.change(id, 2..3, |region| region.node = Node(3));
    ask(&mut sim, id, &homes, 100);
    assert_eq!((off_node_0(&sim, id), moved(&sim)), (homes.into(), Bytes::regions(3u64)));
    assert_eq!(refusals(&sim), []);
}

#[test]
fn nothing_moves_past_its_ram_its_quota_or_the_nodes_of_its_vcpus() {
    let (mut sim, id) = usual();
    ask(&mut sim, id, &[(1, 1), (200, 1)], 1);
    assert_eq!((off_node_0(&sim, id), answers(&sim)), (vec![], 0));
    ask(&mut sim, id, &[(1, 1), (2, 3), (3, u16::MAX), (9, 1)], 1);
    assert_eq!(off_node_0(&sim, id), [(1, 1)]);
    assert_eq!(refusals(&sim), [GuestRefusal::OutOfRange, GuestRefusal::OverQuota]);
}

#[test]
fn a_dry_run_and_the_switch_move_nothing_and_an_observed_guest_is_not_answered() {
    let mut off = Settings::default();
    off.page_tables.migrate = false;
    for (settings, mode, expected) in [
        (off, Mode::Manage, 3),
        (Settings { dry_run: true, ..Settings::default() }, Mode::Manage, 3),
        (Settings::default(), Mode::Observe, 0),
    ] {
        let (mut sim, id) = host(settings, ProcessSettings { mode, ..Default::default() });
        ask(&mut sim, id, &[(1, 1)], 3);
        assert_eq!((answers(&sim), off_node_0(&sim, id)), (expected, vec![]));
    }
}

#[test]
fn blocks_wait_while_memory_is_short() {
    let (mut sim, id) = usual();
    for (host_memory, expected) in [(sim.resident(id), vec![]), (Bytes::gib(8), vec![(1, 1)])] {
        sim.kernel.host_memory = host_memory;
        sim.run(1.0);
        ask(&mut sim, id, &[(1, 1)], 10);
        assert_eq!(off_node_0(&sim, id), expected);
    }
}

#[test]
fn the_tables_of_the_machines_own_process_are_not_replicated() {
    let (sim, id) = host(Settings::default(), crate::replicas::opted_in());
    assert_eq!(crate::replicas::state(&sim, id), Some(ReplicaState::VirtualMachine));
}

proptest! {
    #![proptest_config(crate::seeded(16))]

    #[test]
    fn whatever_a_guest_asks_and_however_often_its_host_does_little(
        questions in prop::collection::vec(prop::collection::vec((0..8u32, 0..4u16), 0..8), 2400),
    ) {
        let (mut sim, id) = usual();
        for homes in questions {
            let homes = homes.into_iter().map(|(block, node)| (GuestBlock(block), Node(node)));
            sim.send(Event::GuestHomes(id, homes.collect()));
            sim.run(0.25);
        }
        prop_assert!(answers(&sim) <= 601 && moved(&sim) <= Bytes::regions(4u64) * 30, "{}", moved(&sim));
        let is_allowed = |&(block, node): &(u32, u16)| (1..5).contains(&block) && node < 3;
        prop_assert!(off_node_0(&sim, id).iter().all(is_allowed));
    }
}
