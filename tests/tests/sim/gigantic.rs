//! 1 GiB pages by promotion.

use hugepaged_policy::{Action, Event, Pause, PolicyChoice, Settings};
use hugepaged_tests::sim::{Memory, Sim, SimRegion};
use hugepaged_types::{Bytes, GigabyteId, GuestCensus, Node, NodeShare, ProcessId};

fn enabled() -> Settings {
    let mut settings = Settings::default();
    settings.gigantic.enabled = true;
    settings
}

fn empty_host(settings: Settings) -> Sim {
    Sim::on_shim(settings, Memory::new(&[0; 8]))
}

fn states(sim: &Sim, id: ProcessId) -> Vec<&'static str> {
    sim.engine.report().ranges(id).map(|range| range.state).collect()
}

fn huge(mut region: SimRegion) -> SimRegion {
    region.huge = true;
    region
}

#[test]
fn hot_full_gigabytes_become_one_page_each_and_the_rest_uses_2_mib() {
    let mut sim = empty_host(enabled());
    let mut regions = [SimRegion::HOT; 3 * 512 + 100];
    regions[512 + 7] = SimRegion::new(100, 100);
    let id = sim.spawn(regions);
    sim.run(20.0);
    assert_eq!((sim.gigantic(id), sim.huge(id)), (2, regions.len() - 1));
    assert_eq!(states(&sim, id), ["gigantic", "not-hot-and-full", "gigantic"]);
    assert_eq!(sim.kernel.memory.held(), Bytes::ZERO);
    let copied = sim.kernel.memory.copied;
    assert!(copied < Bytes::regions(regions.len() as u64 * 11 / 10), "{copied}: copied twice");
    sim.run(600.0);
    assert_eq!(sim.kernel.memory.copied, copied);
}

#[test]
fn huge_pages_from_faults_must_prove_their_heat() {
    let mut sim = empty_host(enabled());
    let id = sim.spawn([[huge(SimRegion::COLD); 512], [huge(SimRegion::HOT); 512]].concat());
    sim.run(60.0);
    assert_eq!(states(&sim, id), ["not-hot-and-full", "gigantic"]);
}

#[test]
fn a_budget_is_shared_before_it_is_made_gigantic() {
    for (budget, expected) in [(1000, (0, 500)), (1024, (1, 512))] {
        let mut settings = enabled();
        settings.promotion.max_huge = Bytes::regions(budget as u64);
        let mut sim = empty_host(settings);
        let ids = [(); 2].map(|()| sim.spawn([SimRegion::HOT; 512]));
        sim.run(60.0);
        for id in ids {
            assert_eq!(sim.gigantic(id), expected.0);
            assert!(sim.huge(id).abs_diff(expected.1) < 12, "{}", sim.huge(id));
        }
        assert_eq!(ids.map(|id| sim.huge(id)).iter().sum::<usize>(), budget);
    }
}

#[test]
fn the_rate_covers_all_copying_and_others_get_their_part_of_it() {
    let mut settings = enabled();
    settings.promotion.bytes_per_second = Bytes::mib(64);
    let mut sim = Sim::on_shim(settings, Memory::new(&[200; 4]));
    let large = sim.spawn([SimRegion::HOT; 512]);
    sim.run(3.0);
    let small = sim.spawn([SimRegion::HOT; 100]);
    sim.run(15.0);
    assert!(sim.kernel.memory.copied <= Bytes::mib(64 * 18 + 32));
    assert_eq!((sim.gigantic(large), sim.huge(small)), (0, 100));
    sim.run(15.0);
    assert_eq!(sim.gigantic(large), 1);
}

#[test]
fn a_pinned_gigabyte_is_passed_over_for_the_next() {
    let mut sim = Sim::on_shim(enabled(), Memory::new(&[50, 100, 300]));
    sim.kernel.memory.gigabyte(GigabyteId(0))[40].pinned = true;
    let id = sim.spawn([SimRegion::HOT; 512]);
    sim.run(30.0);
    assert_eq!(sim.gigantic(id), 1);
    assert_eq!(sim.regions(id)[0].block, Some(GigabyteId(1).block(0)));
    assert_eq!(sim.kernel.memory.held(), Bytes::ZERO);
}

#[test]
fn without_a_gigabyte_or_with_a_pin_2_mib_pages_serve_and_retries_thin_out() {
    let mut sim = Sim::on_shim(enabled(), Memory::new(&[0]));
    sim.kernel.memory.blocks[3].unmovable = 1;
    let id = sim.spawn([SimRegion::HOT; 512]);
    sim.run(10.0);
    assert_eq!((sim.huge(id), states(&sim, id)), (512, vec!["no-free-gigabyte"]));

    let mut sim = empty_host(enabled());
    let id = sim.spawn([huge(SimRegion::HOT); 512]);
    sim.change(id, 9..10, |region| region.pinned = true);
    sim.run(3600.0);
    assert_eq!((sim.kernel.memory.held(), states(&sim, id)), (Bytes::ZERO, vec!["pinned"]));
    assert!(sim.kernel.memory.copied <= Bytes::gib(6), "{}", sim.kernel.memory.copied);
}

#[test]
fn after_a_fork_the_page_comes_back_in_place() {
    let mut sim = empty_host(enabled());
    let id = sim.spawn([SimRegion::HOT; 512]);
    sim.run(10.0);
    sim.change(id, 0..512, |region| region.shared = true);
    sim.run(10.0);
    assert_eq!(sim.gigantic(id), 0);
    let copied = sim.kernel.memory.copied;
    sim.change(id, 0..512, |region| region.shared = false);
    sim.run(10.0);
    assert_eq!((sim.gigantic(id), sim.kernel.memory.copied), (1, copied));
}

#[test]
fn bloat_is_recovered_from_a_gigantic_page() {
    let mut sim = empty_host(enabled());
    let id = sim.spawn([SimRegion::HOT; 512]);
    sim.run(10.0);
    assert_eq!(sim.gigantic(id), 1);
    sim.change(id, 0..400, |region| region.data = 12);
    sim.kernel.host_memory = Bytes::mib(1100);
    sim.run(60.0);
    assert!(sim.gigantic(id) == 0 && sim.resident(id) <= Bytes::mib(770));
}

#[test]
fn a_pause_gives_the_gigabyte_back_and_switching_off_unmaps_without_splitting() {
    let mut settings = enabled();
    settings.promotion.bytes_per_second = Bytes::mib(100);
    let mut sim = empty_host(settings);
    let id = sim.spawn([SimRegion::HOT; 512]);
    sim.run(5.0);
    assert!(sim.kernel.memory.held() > Bytes::ZERO);
    sim.send(Event::Paused(Pause::UntilResumed));
    sim.run(1.0);
    assert_eq!(sim.kernel.memory.held(), Bytes::ZERO);
    sim.send(Event::Paused(Pause::No));
    sim.run(30.0);
    assert_eq!(sim.gigantic(id), 1);
    let mut settings = Settings::default();
    settings.promotion.policy = PolicyChoice::Off;
    sim.send(Event::Configured { settings, processes: Vec::new() });
    sim.run(30.0);
    assert_eq!((sim.gigantic(id), sim.huge(id), sim.actions(Action::Detach).len()), (0, 512, 1));
}

#[test]
fn a_dry_run_holds_and_moves_nothing() {
    let mut sim = empty_host(Settings { dry_run: true, ..enabled() });
    sim.spawn([huge(SimRegion::HOT); 512]);
    sim.run(30.0);
    assert_eq!(sim.kernel.memory.copied + sim.kernel.memory.held(), Bytes::ZERO);
}

#[test]
fn guest_ram_gets_them_only_when_the_config_says_so() {
    for is_allowed in [false, true] {
        let mut settings = enabled();
        settings.guests.gigantic = is_allowed;
        let mut sim = empty_host(settings);
        let id = sim.spawn([SimRegion::HOT; 512]);
        let shares = vec![NodeShare { node: Node(0), tables: 1, roots: 0, vcpus: 1 }];
        let guest = GuestCensus { shares, ..GuestCensus::default() };
        sim.kernel.processes.get_mut(&id).unwrap().guest = Some(guest);
        sim.run(60.0);
        assert_eq!(sim.huge(id), 512);
        assert_eq!(states(&sim, id), [if is_allowed { "gigantic" } else { "disabled" }]);
    }
}
