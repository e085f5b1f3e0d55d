//! Replicas in a guest that is shown one node.

use std::time::Duration;

use hugepaged_policy::{
    Event, GroupSource, Pause, ProcessSettings, ReplicaChange, ReplicaState, Settings,
};
use hugepaged_recording::{Ending, replay};
use hugepaged_tests::sim::{Sim, SimRegion};
use hugepaged_types::{Cpu, Node, ProcessId, ReplicaLayout};

use crate::replicas::{changes, layout, opted_in, replication, shim, state, tables};

fn guest(source: GroupSource, host_nodes: &[u16], process: ProcessSettings) -> (Sim, ProcessId) {
    let mut settings = Settings::default();
    settings.hypervisor.vcpu_groups = source;
    let mut sim = Sim::new(settings);
    sim.send(Event::Host(shim(false)));
    let id = sim.spawn_with(process, false, [SimRegion::COLD; 1200]);
    replication(&mut sim, id).running_on = vec![Cpu(0), Cpu(1)];
    schedule(&mut sim, host_nodes);
    (sim, id)
}

/// Puts the vCPUs on these nodes of the host, which says so whether or not it was asked.
fn schedule(sim: &mut Sim, host_nodes: &[u16]) {
    sim.kernel.hypervisor.node_of_cpu = host_nodes.iter().copied().map(Node).collect();
    sim.send(Event::VcpuNodes(host_nodes.iter().map(|&node| Some(Node(node))).collect()));
    sim.run(60.0);
}

fn walkers(sim: &Sim, id: ProcessId) -> Vec<Vec<u16>> {
    let Some(ReplicaLayout::Groups(groups)) = layout(sim, id) else { return Vec::new() };
    groups.iter().map(|cpus| cpus.iter().map(|cpu| cpu.0).collect()).collect()
}

fn backing(sim: &Sim) -> Vec<Vec<u16>> {
    let pools = sim.kernel.hypervisor.pools.values();
    pools.map(|blocks| blocks.iter().map(|node| node.0).collect()).collect()
}

#[test]
fn either_way_each_group_walks_a_replica_in_blocks_that_it_touched_first_and_vcpus_are_followed() {
    for source in [GroupSource::AskHost, GroupSource::Measure] {
        let (mut sim, id) = guest(source, &[3, 1, 3, 1, 3, 1], opted_in());
        assert_eq!(walkers(&sim, id), [[0, 2, 4], [1, 3, 5]]);
        assert_eq!((tables(&sim, id), backing(&sim)), (1206, vec![vec![3; 3], vec![1; 3]]));
        let told: Vec<_> = sim.engine.vcpu_groups().iter().map(|it| it.host_node).collect();
        assert_eq!(told, [3, 1].map(|node| (source == GroupSource::AskHost).then_some(Node(node))));

        schedule(&mut sim, &[1, 3, 3, 1, 3, 1]);
        assert_eq!(walkers(&sim, id), [[1, 2, 4], [0, 3, 5]]);
        assert_eq!(changes(&sim), [ReplicaChange::Made]);

        schedule(&mut sim, &[1, 3, 3, 1, 2, 2]);
        assert_eq!(walkers(&sim, id), [[1, 2], [0, 3], [4, 5]]);
        assert_eq!(
            (tables(&sim, id), backing(&sim)),
            (1206, vec![vec![3; 3], vec![1; 3], vec![2; 3]])
        );

        schedule(&mut sim, &[1; 6]);
        assert_eq!((state(&sim, id), layout(&sim, id)), (Some(ReplicaState::Thin), None));
        assert!(backing(&sim).is_empty());
    }
}

#[test]
fn a_process_within_one_group_is_thin_and_a_pause_empties_the_pool() {
    let (mut sim, id) = guest(GroupSource::AskHost, &[0, 0, 1, 1], opted_in());
    assert_eq!((state(&sim, id), backing(&sim).len()), (Some(ReplicaState::Thin), 0));
    replication(&mut sim, id).running_on = vec![Cpu(1), Cpu(2)];
    sim.run(20.0);
    assert_eq!((state(&sim, id), backing(&sim).len()), (Some(ReplicaState::Replicated), 2));
    sim.send(Event::Paused(Pause::UntilResumed));
    sim.run(2.0);
    assert_eq!((layout(&sim, id), backing(&sim).len()), (None, 0));
}

#[test]
fn a_number_of_groups_that_keeps_changing_rebuilds_ever_less() {
    let (mut sim, _) = guest(GroupSource::AskHost, &[0, 1, 2], opted_in());
    for last in [1, 2].repeat(900) {
        sim.send(Event::VcpuNodes([0, 1, last].map(|node| Some(Node(node))).into()));
        sim.run(2.0);
    }
    assert!((5..40).contains(&changes(&sim).len()), "{}", changes(&sim).len());
}

#[test]
fn timing_192_vcpus_takes_a_hundredth_of_a_core_and_none_unless_replicas_are_wanted() {
    let host_nodes = Vec::from_iter((0..192).map(|cpu| cpu % 4));
    let (mut sim, id) = guest(GroupSource::Measure, &host_nodes, opted_in());
    assert!(walkers(&sim, id).iter().map(Vec::len).eq([48; 4]));
    sim.kernel.hypervisor.time_spent_timing = Duration::ZERO;
    sim.run(1000.0);
    let on_two_cpus = sim.kernel.hypervisor.time_spent_timing * 2;
    assert!((5..=10).contains(&on_two_cpus.as_secs()), "{on_two_cpus:?}");

    for (source, process) in
        [(GroupSource::Measure, ProcessSettings::default()), (GroupSource::Off, opted_in())]
    {
        let (sim, _) = guest(source, &host_nodes, process);
        assert!(
            sim.kernel.hypervisor.time_spent_timing.is_zero()
                && sim.engine.vcpu_groups().is_empty()
        );
    }
}

#[test]
fn times_that_arrive_after_a_reload_has_ended_measuring_make_no_groups() {
    let (mut sim, _) = guest(GroupSource::Measure, &[0, 1, 0, 1], opted_in());
    let so_far = sim.kernel.hypervisor.time_spent_timing;
    while sim.kernel.hypervisor.time_spent_timing == so_far {
        sim.run(0.001);
    }
    sim.send(Event::Configured { settings: Settings::default(), processes: Vec::new() });
    sim.run(60.0);
    assert_eq!(sim.engine.vcpu_groups(), []);
}

#[test]
fn a_recording_of_either_way_replays_to_the_same_requests() {
    for source in ["ask-host", "measure"] {
        let mut sim = Sim::recorded(&format!(
            "defaults.mode = 'manage'\npage_tables.replicate = true\nhypervisor.vcpu_groups = '{source}'"
        ));
        sim.send(Event::Host(shim(false)));
        let id = sim.spawn([SimRegion::COLD; 100]);
        replication(&mut sim, id).running_on = vec![Cpu(0), Cpu(1)];
        schedule(&mut sim, &[0, 1, 0, 1]);
        assert_eq!(changes(&sim), [ReplicaChange::Made]);
        let comparison = replay(&sim.tape.unwrap().file(), None).unwrap();
        assert_eq!((comparison.guesses, comparison.end), (None, Ok(Ending::AsAsked)));
    }
}
