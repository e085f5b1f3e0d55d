//! Page tables following their process across nodes.

use hugepaged_policy::{Event, Host, Locality, Mode, Notice, ProcessSettings, Settings, Width};
use hugepaged_tests::sim::{Memory, Sim, SimRegion};
use hugepaged_types::{Bytes, Node, ProcessId};
use proptest::prelude::*;

const REGIONS: usize = 200;

fn numa(settings: Settings, process: ProcessSettings) -> (Sim, ProcessId) {
    let mut sim = Sim::new(settings);
    sim.send(Event::Host(Host { can_promote: true, can_migrate_tables: true, ..Host::default() }));
    let id = sim.spawn_with(process, false, [SimRegion::COLD; REGIONS]);
    sim.run(10.0);
    (sim, id)
}

fn usual() -> (Sim, ProcessId) {
    numa(Settings::default(), ProcessSettings::default())
}

fn run_on(sim: &mut Sim, id: ProcessId, nodes: &[u16]) {
    sim.kernel.processes.get_mut(&id).unwrap().running_on =
        nodes.iter().copied().map(Node).collect();
}

fn tables_on(sim: &Sim, id: ProcessId, node: u16) -> usize {
    let upper = sim.kernel.processes[&id].upper_table_node;
    let nodes = sim.regions(id).iter().map(|region| region.table_node).chain([upper]);
    nodes.filter(|&at| at == Node(node)).count()
}

fn moves(sim: &Sim) -> u64 {
    let of = |(_, notice): &(_, Notice)| match notice {
        Notice::TablesMoved { result, .. } => result.tables,
        _ => 0,
    };
    sim.notices.iter().map(of).sum()
}

fn locality(sim: &Sim, id: ProcessId) -> Locality {
    sim.engine.report().process(id).unwrap().locality.unwrap()
}

#[test]
fn tables_follow_the_data_once_each_and_are_then_left_alone() {
    let (mut sim, id) = usual();
    sim.run(600.0);
    assert_eq!(sim.kernel.censuses, 1);
    run_on(&mut sim, id, &[2]);
    for part in [0..10, 10..120, 120..199, 199..REGIONS] {
        sim.change(id, part, |region| region.node = Node(2));
        sim.run(15.0);
    }
    assert_eq!((tables_on(&sim, id, 2), moves(&sim)), (201, 201));
    assert_eq!(
        locality(&sim, id),
        Locality { width: Width::Thin, tables: 201, local: 201, pooled: 0 }
    );
    let censuses = sim.kernel.censuses;
    sim.run(3600.0);
    assert!(sim.kernel.censuses <= censuses + 5);
}

#[test]
fn pages_that_follow_unseen_after_a_move_are_soon_noticed() {
    let (mut sim, id) = usual();
    run_on(&mut sim, id, &[1]);
    sim.change(id, 0..REGIONS, |region| region.node = Node(1));
    sim.run(10.0);
    assert_eq!(tables_on(&sim, id, 1), 201);
    // No scan shows this.
    sim.change(id, 0..20, |region| region.table_node = Node(0));
    sim.run(40.0);
    assert_eq!(tables_on(&sim, id, 1), 201);
}

#[test]
fn leaves_go_first_so_an_upper_table_that_is_right_stays() {
    let (mut sim, id) = usual();
    sim.change(id, 0..REGIONS, |region| region.table_node = Node(1));
    run_on(&mut sim, id, &[3]);
    sim.run(20.0);
    assert_eq!((tables_on(&sim, id, 0), moves(&sim)), (201, 200));
}

#[test]
fn a_narrow_majority_moves_nothing_and_a_refused_leaf_does_not_hold_up_its_parent() {
    let (mut sim, id) = usual();
    sim.change(id, 0..REGIONS, |region| region.node = Node(1));
    sim.change(id, 0..5, |region| region.strays = 230);
    sim.change(id, 5..6, |region| region.pinned = true);
    sim.run(3600.0);
    assert_eq!((tables_on(&sim, id, 1), locality(&sim, id).local), (195, 195));
    assert!(sim.kernel.censuses < 20, "{}", sim.kernel.censuses);
}

#[test]
fn a_wide_process_keeps_its_tables_unless_a_rule_calls_it_thin() {
    for (rule, threads, expected) in [
        (None, &[0, 1][..], (Width::Wide, 0)),
        (None, &[0], (Width::Thin, 100)),
        (Some(Width::Thin), &[0, 1], (Width::Thin, 100)),
        (Some(Width::Wide), &[0], (Width::Wide, 0)),
    ] {
        let (mut sim, id) =
            numa(Settings::default(), ProcessSettings { width: rule, ..Default::default() });
        run_on(&mut sim, id, threads);
        sim.change(id, 0..100, |region| region.node = Node(1));
        sim.run(60.0);
        assert_eq!((locality(&sim, id).width, moves(&sim)), expected);
    }
}

#[test]
fn the_rate_the_switch_observing_and_a_dry_run_are_obeyed() {
    let mut slow = Settings::default();
    slow.page_tables.bytes_per_second = Bytes::kib(64);
    let mut off = Settings::default();
    off.page_tables.migrate = false;
    for (settings, mode, expected) in [
        (slow, Mode::Manage, 64..=192),
        (off, Mode::Manage, 0..=0),
        (Settings { dry_run: true, ..Settings::default() }, Mode::Manage, 0..=0),
        (Settings::default(), Mode::Observe, 0..=0),
    ] {
        let (mut sim, id) = numa(settings, ProcessSettings { mode, ..Default::default() });
        sim.change(id, 0..REGIONS, |region| region.node = Node(1));
        sim.run(10.0);
        assert!(expected.contains(&moves(&sim)), "{}", moves(&sim));
        assert!(moves(&sim) > 0 || locality(&sim, id).local == 1);
    }
}

#[test]
fn on_one_node_no_table_is_counted() {
    let mut sim = Sim::on_shim(Settings::default(), Memory::default());
    let id = sim.spawn([SimRegion::HOT; 10]);
    sim.run(3600.0);
    assert_eq!((sim.kernel.censuses, sim.engine.report().process(id).unwrap().locality), (0, None));
}

#[test]
fn a_gigabyte_that_spans_nodes_is_not_made_one_page() {
    let mut settings = Settings::default();
    (settings.gigantic.enabled, settings.coalesce.enabled) = (true, true);
    let mut sim = Sim::on_shim(settings, Memory::new(&[0; 4]));
    let id = sim.spawn([SimRegion::HOT; 512]);
    (0..512)
        .step_by(2)
        .for_each(|odd| sim.change(id, odd..odd + 1, |region| region.node = Node(1)));
    sim.run(60.0);
    assert_eq!((sim.huge(id), sim.kernel.memory.copied), (512, Bytes::GIGABYTE));
    assert_eq!(sim.engine.report().ranges(id).next().unwrap().state, "several-nodes");
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 32,
        rng_seed: proptest::test_runner::RngSeed::Fixed(1),
        failure_persistence: None,
        max_shrink_time: 2000,
        ..ProptestConfig::default()
    })]

    #[test]
    fn however_data_and_threads_move_tables_move_a_few_times_and_end_with_the_data(
        steps in prop::collection::vec((0..REGIONS, 0..3u16, 0..3u16), 1..60),
    ) {
        let (mut sim, id) = usual();
        for (start, data, thread) in steps {
            sim.change(id, start / 4..REGIONS, |region| region.node = Node(data));
            run_on(&mut sim, id, &[thread]);
            sim.run(8.0);
        }
        prop_assert!(moves(&sim) <= 5 * 201, "{}", moves(&sim));
        sim.change(id, 0..REGIONS, |region| region.node = Node(3));
        sim.run(1300.0);
        prop_assert_eq!(tables_on(&sim, id, 3), 201);
    }
}
