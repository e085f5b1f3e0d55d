//! How soon heat is found, and at what cost.

use hugepaged_policy::{Event, Host, Mode, ProcessSettings, Settings, State};
use hugepaged_tests::sim::{Sim, SimProcess, SimRegion};
use hugepaged_types::Bytes;

#[test]
fn a_steady_process_is_looked_at_rarely_and_never_disturbed() {
    let mut sim = Sim::new(Settings::default());
    let id = sim.spawn([[SimRegion::HOT; 500], [SimRegion::COLD; 500]].concat());
    sim.run(30.0);
    assert_eq!(sim.huge(id), 500);
    let (scans, cleared) = (sim.kernel.scans, sim.kernel.regions_cleared);
    sim.run(100.0);
    assert!(sim.kernel.scans - scans <= 25);
    assert_eq!(sim.kernel.regions_cleared, cleared);
}

#[test]
fn a_crowd_with_no_memory_of_its_own_is_seldom_scanned_until_it_grows() {
    let mut sim = Sim::new(Settings::default());
    let ids = [(); 500].map(|()| sim.spawn([]));
    sim.run(10.0);
    let scans = sim.kernel.scans;
    sim.run(160.0);
    assert!(sim.kernel.scans - scans <= 2 * 500, "{}", sim.kernel.scans - scans);
    sim.kernel.processes.insert(ids[7], SimProcess::new(vec![SimRegion::HOT; 4], false));
    sim.send(Event::Resized(ids[7]));
    sim.run(5.0);
    assert_eq!(sim.huge(ids[7]), 4);
}

#[test]
fn a_new_phase_in_a_steady_process_is_promoted_within_six_seconds() {
    let mut sim = Sim::new(Settings::default());
    let id = sim.spawn([SimRegion::COLD; 1000]);
    sim.run(600.0);
    sim.change(id, 700..708, |region| region.hot_pages = 512);
    sim.run(6.0);
    assert_eq!(sim.huge(id), 8);
}

#[test]
fn lukewarm_memory_waits_for_one_full_window_and_not_two() {
    let mut sim = Sim::new(Settings::default());
    let id = sim.spawn([SimRegion::HOT; 8]);
    sim.change(id, 0..8, |region| region.hot_pages = 100);
    sim.run(0.9);
    assert_eq!(sim.huge(id), 0);
    sim.run(0.7);
    assert_eq!(sim.huge(id), 8);
}

#[test]
fn a_window_ends_soon_after_its_count_is_full() {
    let mut sim = Sim::new(Settings::default());
    // Nine pages in ten are touched within 0.3 s.
    let id = sim.spawn([SimRegion::HOT.at_rate(8.0); 8]);
    sim.run(0.9);
    assert_eq!(sim.huge(id), 8);
}

#[test]
fn hot_memory_does_not_wait_for_the_verdict_on_its_neighbours() {
    let mut sim = Sim::new(Settings::default());
    let id = sim.spawn([[SimRegion::HOT; 8], [SimRegion::COLD; 8]].concat());
    sim.change(id, 0..2, |region| region.hot_pages = 100);
    sim.run(0.9);
    assert_eq!((sim.huge(id), sim.bytes_in(id, State::Cold)), (6, Bytes::ZERO));
    sim.run(0.7);
    assert_eq!((sim.huge(id), sim.bytes_in(id, State::Cold)), (8, Bytes::regions(8u64)));
}

#[test]
fn a_small_hot_set_at_the_end_of_64_gib_is_found_within_half_a_minute() {
    let mut sim = Sim::new(Settings::default());
    let id = sim.spawn(
        (0..32768).map(|index| if index >= 32760 { SimRegion::HOT } else { SimRegion::COLD }),
    );
    sim.run(30.0);
    assert_eq!(sim.huge(id), 8);
}

#[test]
fn one_pass_over_memory_does_not_make_it_hot() {
    for start in 1..30 {
        let mut sim = Sim::new(Settings::default());
        let id = sim.spawn([SimRegion::COLD; 20]);
        sim.run(f64::from(start) * 0.05);
        sim.change(id, 0..20, |region| (region.hot_pages, region.touch_rate) = (512, 1e6));
        sim.run(0.001);
        sim.change(id, 0..20, |region| region.hot_pages = 0);
        sim.run(20.0);
        assert_eq!(sim.huge(id), 0, "a pass at step {start}");
    }
}

#[test]
fn observing_clears_only_a_small_share() {
    let mut sim = Sim::new(Settings::default());
    let id = sim.spawn_with(
        ProcessSettings { mode: Mode::Observe, ..Default::default() },
        false,
        [SimRegion::HOT; 4000],
    );
    sim.run(10.0);
    assert_eq!(sim.huge(id), 0);
    // A random sixteenth, twice.
    let share = sim.kernel.regions_cleared as f64 / (sim.kernel.scans * 4000) as f64;
    assert!((0.10..0.14).contains(&share), "{share}");
}

#[test]
fn case_31_a_cgroup_that_swaps_stops_the_sampling_of_its_own_processes_only() {
    let mut sim = Sim::new(Settings::default());
    sim.send(Event::Host(Host {
        can_promote: true,
        clearing_deactivates: true,
        ..Host::default()
    }));
    sim.kernel.cgroup_swaps = true;
    sim.run(1.0);
    let [inside, outside] =
        [true, false].map(|is_in| sim.spawn_with(Default::default(), is_in, [SimRegion::HOT; 10]));
    sim.run(30.0);
    assert_eq!(sim.bytes_in(inside, State::HostSwapping), sim.resident(inside));
    assert_eq!(sim.huge(outside), 10);
}

#[test]
fn no_bit_is_cleared_while_that_would_send_pages_to_swap() {
    let mut sim = Sim::new(Settings::default());
    sim.send(Event::Host(Host { can_promote: true, clearing_is_harmful: true, ..Host::default() }));
    let id = sim.spawn([SimRegion::HOT; 10]);
    sim.run(30.0);
    assert_eq!(sim.kernel.regions_cleared, 0);
    assert_eq!(sim.bytes_in(id, State::HostSwapping), sim.resident(id));
}
