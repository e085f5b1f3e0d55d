//! A host's policies for its virtual machines, and a guest's for its free memory.

use hugepaged_policy::{
    Event, GuestRefusal, Host, Mode, Notice, PolicyChoice, ProcessSettings, Settings, State,
};
use hugepaged_tests::sim::{Memory, Sim, SimRegion};
use hugepaged_types::{Bytes, GuestBlock, GuestCensus, Node, NodeShare, ProcessId, TablePlacement};
use proptest::prelude::*;

/// Its quota is four blocks.
const REGIONS: usize = 200;

pub fn host(settings: Settings, process: ProcessSettings) -> (Sim, ProcessId) {
    let mut sim = Sim::new(settings);
    sim.send(Event::Host(Host {
        can_promote: true,
        splitting_frees: true,
        can_migrate_tables: true,
        has_guest_calls: true,
        ..Host::default()
    }));
    let id = sim.spawn_with(process, false, [SimRegion::COLD; REGIONS]);
    let share = |node, tables| NodeShare { node: Node(node), tables, roots: 0, vcpus: 0 };
    let shares = vec![share(0, 200), share(1, 0)];
    sim.kernel.processes.get_mut(&id).unwrap().guest =
        Some(GuestCensus { shares, ..GuestCensus::default() });
    run_vcpus(&mut sim, id, [2, 0]);
    sim.run(10.0);
    (sim, id)
}

fn cold_guest(process: ProcessSettings) -> (Sim, ProcessId) {
    host(Settings::default(), process)
}

fn run_vcpus(sim: &mut Sim, id: ProcessId, on_each_node: [u16; 2]) {
    let guest = sim.kernel.processes.get_mut(&id).unwrap().guest.as_mut().unwrap();
    guest.shares.iter_mut().zip(on_each_node).for_each(|(share, vcpus)| share.vcpus = vcpus);
}

pub fn name(sim: &mut Sim, id: ProcessId, blocks: impl IntoIterator<Item = u32>) {
    sim.send(Event::GuestTables(id, blocks.into_iter().map(GuestBlock).collect()));
    sim.run(1.0);
}

fn huge_blocks(sim: &Sim, id: ProcessId) -> Vec<usize> {
    (0..REGIONS).filter(|&index| sim.regions(id)[index].huge).collect()
}

pub fn refusals(sim: &Sim) -> Vec<GuestRefusal> {
    let of = |(_, it): &(_, Notice)| {
        if let Notice::GuestRefused(_, why) = it { Some(*why) } else { None }
    };
    sim.notices.iter().filter_map(of).collect()
}

fn placements(sim: &Sim) -> Vec<TablePlacement> {
    let of = |(_, notice): &(_, Notice)| match notice {
        Notice::SecondLevelPlaced { placement, .. } => Some(*placement),
        _ => None,
    };
    sim.notices.iter().filter_map(of).collect()
}

#[test]
fn a_hot_region_with_one_hole_may_be_a_balloons_and_stays() {
    let (mut sim, id) = cold_guest(ProcessSettings::default());
    sim.change(id, 0..REGIONS, |region| region.hot_pages = 500);
    sim.change(id, 50..REGIONS, |region| region.resident = 511);
    sim.run(60.0);
    assert_eq!(huge_blocks(&sim, id), Vec::from_iter(0..50));
    assert_eq!(sim.bytes_in(id, State::Ballooned), Bytes::pages(150 * 511u64));
}

#[test]
fn named_blocks_become_huge_whatever_the_policy_and_again_after_a_split() {
    for policy in [PolicyChoice::Auto, PolicyChoice::Off] {
        let (mut sim, id) = host(super::settings(policy, 100), ProcessSettings::default());
        sim.change(id, 7..8, |region| region.resident = 3);
        sim.run(10.0);
        name(&mut sim, id, [7, 199]);
        assert_eq!(huge_blocks(&sim, id), [7, 199]);
        sim.change(id, 7..8, |region| region.huge = false);
        sim.run(120.0);
        assert_eq!((huge_blocks(&sim, id), refusals(&sim)), (vec![7, 199], vec![]));
    }
}

#[test]
fn a_guest_gets_nothing_past_its_ram_the_budget_or_its_mode() {
    let (mut sim, id) = cold_guest(ProcessSettings::default());
    name(&mut sim, id, [1, 200]);
    assert_eq!((sim.huge(id), refusals(&sim)), (0, vec![GuestRefusal::OutOfRange]));

    let (mut sim, id) = host(super::settings(PolicyChoice::Auto, 1), ProcessSettings::default());
    name(&mut sim, id, 0..4);
    assert_eq!(sim.huge(id), 1);

    let (mut sim, id) = cold_guest(ProcessSettings { mode: Mode::Observe, ..Default::default() });
    name(&mut sim, id, 0..4);
    run_vcpus(&mut sim, id, [0, 2]);
    sim.run(60.0);
    assert_eq!((sim.huge(id), placements(&sim)), (0, vec![]));
}

#[test]
fn tables_follow_a_thin_guest_that_stays_and_not_one_that_visits() {
    let (mut sim, id) = cold_guest(ProcessSettings::default());
    for (vcpus, seconds) in [([0, 2], 4.5), ([2, 0], 60.0), ([1, 1], 60.0)] {
        run_vcpus(&mut sim, id, vcpus);
        sim.run(seconds);
    }
    assert_eq!(placements(&sim), []);
    run_vcpus(&mut sim, id, [0, 2]);
    sim.run(3600.0);
    assert_eq!(placements(&sim), [TablePlacement::On(Node(1))]);
}

#[test]
fn a_guest_that_keeps_moving_is_followed_ever_less() {
    let (mut sim, id) = cold_guest(ProcessSettings::default());
    for vcpus in [[0, 2], [2, 0]].repeat(90) {
        run_vcpus(&mut sim, id, vcpus);
        sim.run(20.0);
    }
    assert!((2..=12).contains(&placements(&sim).len()), "{:?}", placements(&sim));
}

#[test]
fn a_wide_guest_has_replicas_while_there_is_room() {
    let (mut sim, id) =
        cold_guest(ProcessSettings { replicates_tables: true, ..Default::default() });
    run_vcpus(&mut sim, id, [1, 1]);
    sim.run(60.0);
    assert_eq!(placements(&sim), [TablePlacement::Replicated]);
    sim.kernel.host_memory = sim.resident(id);
    sim.run(600.0);
    assert_eq!(placements(&sim), [TablePlacement::Replicated, TablePlacement::Anywhere]);
}

#[test]
fn credit_to_trade_is_a_seconds_worth_and_only_by_choice() {
    let credit = |(sim, id): (Sim, ProcessId)| sim.kernel.processes[&id].credit;
    let mut settings = Settings::default();
    (settings.guests.trade, settings.guests.traded_per_second) = (true, Bytes::mib(64));
    let observed = ProcessSettings { mode: Mode::Observe, ..Default::default() };
    assert_eq!(credit(host(settings.clone(), observed)), Bytes::ZERO);
    assert_eq!(credit(host(settings, ProcessSettings::default())), Bytes::mib(64));
    assert_eq!(credit(cold_guest(ProcessSettings::default())), Bytes::ZERO);
}

#[test]
fn free_memory_is_swept_at_the_start_and_when_some_is_freed() {
    let mut settings = Settings::default();
    settings.hypervisor.zero_free = true;
    let mut sim = Sim::new(settings);
    sim.kernel.memory = Memory::new(&[0]);
    sim.send(Event::Host(Host {
        can_override_thp: true,
        can_zero_free_pages: true,
        ..Host::default()
    }));
    let id = sim.spawn([SimRegion::COLD; REGIONS]);
    sim.run(300.0);
    assert_eq!(sim.kernel.memory.zeroed, Bytes::gib(1));
    sim.exit(id);
    sim.run(60.0);
    assert_eq!(sim.kernel.memory.zeroed, Bytes::gib(2));
}

proptest! {
    #![proptest_config(crate::seeded(32))]

    #[test]
    fn whatever_a_guest_names_it_gets_at_most_twice_its_quota(
        messages in prop::collection::vec(prop::collection::vec(0..205u32, 0..12), 1..100),
    ) {
        let (mut sim, id) = cold_guest(ProcessSettings::default());
        for blocks in messages {
            name(&mut sim, id, blocks);
            let guest = sim.engine.report().process(id).unwrap().guest.unwrap();
            prop_assert!(guest.table_blocks <= Bytes::regions(4u64));
        }
        prop_assert!(sim.huge(id) <= 8);
    }
}
