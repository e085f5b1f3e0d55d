//! Replicas of a wide process's page tables.

use hugepaged_policy::{
    Event, Host, Mode, Notice, Pause, ProcessSettings, ReplicaChange, ReplicaState, Settings, Width,
};
use hugepaged_tests::sim::{Replication, Sim, SimRegion};
use hugepaged_types::{Bytes, Node, ProcessId, ReplicaLayout, ReplicaRefusal};
use proptest::prelude::*;

const REGIONS: usize = 1000;

pub fn opted_in() -> ProcessSettings {
    ProcessSettings { replicates_tables: true, ..ProcessSettings::default() }
}

pub fn shim(has_several_nodes: bool) -> Host {
    Host {
        can_promote: true,
        can_override_thp: true,
        can_migrate_tables: has_several_nodes,
        can_replicate: true,
        ..Host::default()
    }
}

/// Its data and its threads are on nodes 0 and 1.
fn wide_on(host: Host, settings: Settings, process: ProcessSettings) -> (Sim, ProcessId) {
    let mut sim = Sim::new(settings);
    sim.send(Event::Host(host));
    let id = sim.spawn_with(process, true, [SimRegion::COLD; REGIONS]);
    sim.change(id, REGIONS / 2..REGIONS, |region| region.node = Node(1));
    run_on(&mut sim, id, &[0, 1]);
    (sim, id)
}

fn replicated() -> (Sim, ProcessId) {
    let (mut sim, id) = wide_on(shim(true), Settings::default(), opted_in());
    sim.run(10.0);
    assert_eq!(nodes(&sim, id), [0, 1]);
    (sim, id)
}

fn run_on(sim: &mut Sim, id: ProcessId, nodes: &[u16]) {
    sim.kernel.processes.get_mut(&id).unwrap().running_on =
        nodes.iter().copied().map(Node).collect();
}

pub fn replication(sim: &mut Sim, id: ProcessId) -> &mut Replication {
    &mut sim.kernel.processes.get_mut(&id).unwrap().replication
}

/// These three go by the simulated kernel.
pub fn layout(sim: &Sim, id: ProcessId) -> Option<&ReplicaLayout> {
    sim.kernel.processes[&id].replication.replicas.as_ref().map(|replicas| &replicas.layout)
}

fn nodes(sim: &Sim, id: ProcessId) -> Vec<u16> {
    let Some(ReplicaLayout::Nodes(nodes)) = layout(sim, id) else { return Vec::new() };
    nodes.nodes().map(|node| node.0).collect()
}

pub fn tables(sim: &Sim, id: ProcessId) -> u32 {
    sim.kernel.processes[&id].replication.replicas.as_ref().map_or(0, |it| it.each.tables)
}

pub fn state(sim: &Sim, id: ProcessId) -> Option<ReplicaState> {
    sim.engine.report().replicas(id).map(|replicas| replicas.state)
}

pub fn changes(sim: &Sim) -> Vec<ReplicaChange> {
    let of = |(_, it): &(_, Notice)| {
        if let Notice::Replicas { change, .. } = it { Some(*change) } else { None }
    };
    sim.notices.iter().filter_map(of).collect()
}

fn is_within_limit(sim: &Sim, id: ProcessId) -> bool {
    Bytes::pages(tables(sim, id)) * 400 <= sim.resident(id)
}

#[test]
fn a_wide_process_gets_a_full_replica_on_each_of_its_nodes_once() {
    let (mut sim, id) = replicated();
    let fill_steps = replication(&mut sim, id).fill_steps;
    sim.run(3600.0);
    assert_eq!((changes(&sim), tables(&sim, id)), (vec![ReplicaChange::Made], 1006));
    assert_eq!(replication(&mut sim, id).fill_steps, fill_steps);
    let report = sim.engine.report().replicas(id).unwrap();
    assert_eq!((report.state, report.size), (ReplicaState::Replicated, Bytes::pages(2 * 1006u32)));
}

#[test]
fn whatever_has_no_replicas_says_why() {
    let (usual, numa) = (Settings::default, shim(true));
    let older = Host { can_replicate: false, ..numa };
    for (host, settings, process, expected) in [
        (numa, usual(), ProcessSettings::default(), None),
        (older, usual(), opted_in(), Some(ReplicaState::Unavailable)),
        (shim(false), usual(), opted_in(), Some(ReplicaState::OneNode)),
        (numa, Settings { dry_run: true, ..usual() }, opted_in(), Some(ReplicaState::DryRun)),
        (
            numa,
            usual(),
            ProcessSettings { mode: Mode::Observe, ..opted_in() },
            Some(ReplicaState::Unmanaged),
        ),
        (
            numa,
            usual(),
            ProcessSettings { width: Some(Width::Thin), ..opted_in() },
            Some(ReplicaState::Thin),
        ),
    ] {
        let (mut sim, id) = wide_on(host, settings, process);
        sim.run(60.0);
        let told = expected.filter(|&it| it == ReplicaState::DryRun).map(ReplicaChange::Refused);
        assert_eq!(
            (state(&sim, id), layout(&sim, id), changes(&sim)),
            (expected, None, Vec::from_iter(told))
        );
    }
}

#[test]
fn a_process_that_turns_thin_loses_them_and_its_tables_migrate() {
    let (mut sim, id) = replicated();
    run_on(&mut sim, id, &[1]);
    sim.change(id, 0..REGIONS, |region| region.node = Node(1));
    sim.run(60.0);
    assert_eq!(changes(&sim), [ReplicaChange::Made, ReplicaChange::Dropped(ReplicaState::Thin)]);
    assert!(
        layout(&sim, id).is_none() && sim.regions(id).iter().all(|it| it.table_node == Node(1))
    );
}

#[test]
fn a_new_node_gets_a_replica_soon_and_one_that_is_left_keeps_its_own_for_minutes() {
    let (mut sim, id) = replicated();
    run_on(&mut sim, id, &[1, 3]);
    sim.run(60.0);
    assert_eq!(nodes(&sim, id), [0, 1, 3]);
    sim.run(300.0);
    assert_eq!((nodes(&sim, id), changes(&sim).len()), (vec![1, 3], 3));
}

#[test]
fn they_go_at_the_high_watermark_and_return_only_below_the_low_one() {
    for in_cgroup in [false, true] {
        let (mut sim, id) = replicated();
        for (percent_used, seconds, expected) in
            [(80, 60.0, 2), (90, 0.6, 0), (80, 600.0, 0), (60, 10.0, 2)]
        {
            let limit = Bytes(sim.resident(id).0 * 100 / percent_used);
            *if in_cgroup { &mut sim.kernel.cgroup_limit } else { &mut sim.kernel.host_memory } =
                limit;
            sim.run(seconds);
            assert_eq!(nodes(&sim, id).len(), expected, "at {percent_used}%");
        }
        assert_eq!(changes(&sim)[1], ReplicaChange::Dropped(ReplicaState::MemoryPressure));
    }
}

#[test]
fn a_pause_or_a_reload_drops_them_at_once_and_undoing_that_brings_them_back() {
    let reload = |process| {
        let id = ProcessId { generation: 1, pid: 1 };
        Event::Configured { settings: Settings::default(), processes: vec![(id, process)] }
    };
    for (event, why) in [
        (Event::Paused(Pause::UntilResumed), ReplicaState::Paused),
        (reload(ProcessSettings::default()), ReplicaState::Off),
        (reload(ProcessSettings { mode: Mode::Observe, ..opted_in() }), ReplicaState::Unmanaged),
        (reload(ProcessSettings { mode: Mode::Ignore, ..opted_in() }), ReplicaState::Unmanaged),
    ] {
        let (mut sim, id) = replicated();
        sim.send(reload(opted_in()));
        sim.run(10.0);
        sim.send(event);
        sim.run(0.1);
        assert_eq!(layout(&sim, id), None);
        sim.run(60.0);
        assert_eq!(changes(&sim), [ReplicaChange::Made, ReplicaChange::Dropped(why)]);
        sim.send(Event::Paused(Pause::No));
        sim.send(Event::Process { id, settings: opted_in(), cgroups: Vec::new() });
        sim.run(10.0);
        assert_eq!(nodes(&sim, id), [0, 1]);
    }
}

/// The process keeps one CPU busy, so they are taken to save 5 ms a second.
#[test]
fn they_outlast_a_burst_and_light_churn_and_are_tried_ever_less_under_heavy_churn() {
    for (faults, flushes) in [(4000, 0), (0, 40_000)] {
        let (mut sim, id) = replicated();
        let mut churn = |share: u64, seconds| {
            let process = replication(&mut sim, id);
            (process.faults_per_second, process.flushes_per_second) =
                (faults * share / 100, flushes * share / 100);
            sim.run(seconds);
            (changes(&sim), state(&sim, id).unwrap())
        };
        churn(10_000, 3.0);
        assert_eq!(churn(50, 600.0).0, [ReplicaChange::Made]);
        assert_eq!(churn(100, 10.0).0[1], ReplicaChange::Dropped(ReplicaState::Churn));
        let (changes, _) = churn(100, 3600.0);
        assert!((10..80).contains(&changes.len()), "{}", changes.len());
        assert_eq!(churn(0, 200.0).1, ReplicaState::Replicated);
    }
}

#[test]
fn the_limit_follows_growth_and_replicas_are_made_anew_after_shrinking() {
    let (mut sim, id) = wide_on(shim(true), Settings::default(), opted_in());
    let resize = |sim: &mut Sim, pages| {
        sim.change(id, 0..REGIONS, |region| region.resident = pages);
        sim.run(200.0);
        assert!(is_within_limit(sim, id));
        tables(sim, id)
    };
    assert_eq!([4, 100, 512, 480].map(|pages| resize(&mut sim, pages)), [0, 225, 1006, 1006]);
    assert_eq!(changes(&sim), [ReplicaChange::Made]);
    assert_eq!(resize(&mut sim, 200), 450);
    assert_eq!(changes(&sim)[1], ReplicaChange::Dropped(ReplicaState::Shrunk));
}

#[test]
fn a_fill_keeps_to_the_rate() {
    let mut slow = Settings::default();
    slow.page_tables.bytes_per_second = Bytes::kib(256);
    let (mut sim, id) = wide_on(shim(true), slow, opted_in());
    sim.run(10.0);
    let made = Bytes::pages(2 * tables(&sim, id));
    assert!((Bytes::mib(1)..=Bytes::mib(3) + Bytes::kib(64)).contains(&made), "{made}");
}

#[test]
fn fills_that_find_no_memory_grow_rare_and_succeed_once_there_is_some() {
    let (mut sim, id) = wide_on(shim(true), Settings::default(), opted_in());
    replication(&mut sim, id).is_starved = true;
    sim.run(3600.0);
    let fills = replication(&mut sim, id).fill_steps / REGIONS.div_ceil(64);
    assert!(fills < 40 && tables(&sim, id) == 6, "{fills}");
    replication(&mut sim, id).is_starved = false;
    sim.run(140.0);
    assert_eq!(tables(&sim, id), 1006);
}

#[test]
fn a_refusal_is_shown_and_retried_ever_less_and_lost_replicas_are_made_again() {
    let (mut sim, id) = wide_on(shim(true), Settings::default(), opted_in());
    replication(&mut sim, id).refusal = Some(ReplicaRefusal::Busy);
    sim.run(3600.0);
    assert!(changes(&sim).len() < 40 && state(&sim, id) == Some(ReplicaState::Busy));
    replication(&mut sim, id).refusal = None;
    sim.run(140.0);
    sim.notices.clear();
    assert!(replication(&mut sim, id).replicas.take().is_some());
    sim.run(140.0);
    assert_eq!(changes(&sim), [ReplicaChange::Dropped(ReplicaState::Lost), ReplicaChange::Made]);
}

proptest! {
    #![proptest_config(crate::seeded(24))]

    #[test]
    fn whatever_happens_the_engine_knows_what_the_kernel_has_and_keeps_the_limit(
        steps in prop::collection::vec((0..6u8, 1..=512u16), 1..20),
    ) {
        let (mut sim, id) = replicated();
        let mut is_paused = false;
        for (kind, value) in steps {
            let is_odd = value % 2 == 1;
            match kind {
                0 => sim.change(id, 0..REGIONS, |region| region.resident = value),
                1 => run_on(&mut sim, id, &[value % 4, value / 4 % 4]),
                2 => sim.kernel.host_memory = Bytes::mib(16) * value.into(),
                3 => replication(&mut sim, id).faults_per_second = u64::from(value) * 10,
                4 => replication(&mut sim, id).refusal = is_odd.then_some(ReplicaRefusal::NoMemory),
                _ => {
                    is_paused = is_odd;
                    sim.send(Event::Paused(if is_odd { Pause::UntilResumed } else { Pause::No }));
                }
            }
            sim.run(9.37);
            let believed = sim.engine.report().replicas(id).unwrap().layout;
            prop_assert_eq!(believed.as_ref(), layout(&sim, id));
            prop_assert!(is_within_limit(&sim, id) && !(is_paused && believed.is_some()));
        }
    }
}
