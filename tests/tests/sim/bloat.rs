//! Bloat recovery.

use hugepaged_abi::{Bytes, Share};
use hugepaged_policy::{Action, AddedRss, Event, Host, Mode, ProcessSettings, Settings, State};
use hugepaged_tests::sim::{Sim, SimRegion};

#[test]
fn recovery_starts_above_the_high_watermark_and_stops_below_the_low_one() {
    let mut sim = Sim::new(Settings::default());
    sim.kernel.host_memory = Bytes::mib(1200);
    let id = sim.spawn([SimRegion::bloated(32); 500]);
    sim.run(60.0);
    assert_eq!((sim.resident(id), sim.kernel.pages_searched), (Bytes::mib(1000), 0));
    sim.kernel.host_memory = Bytes::mib(1160);
    sim.run(60.0);
    assert!(
        (Bytes::mib(810)..=Bytes::mib(812)).contains(&sim.resident(id)),
        "{}",
        sim.resident(id)
    );
    assert_eq!(sim.engine.report().recovering().count(), 0);
}

#[test]
fn only_the_full_cgroup_gives_back_and_only_its_bloated_pages() {
    let mut sim = Sim::new(Settings::default());
    sim.kernel.cgroup_limit = Bytes::mib(200);
    let regions = [[SimRegion::bloated(500); 80], [SimRegion::bloated(400); 80]].concat();
    let inside = sim.spawn_with(ProcessSettings::default(), true, regions.clone());
    let observed = sim.spawn_with(
        ProcessSettings { mode: Mode::Observe, ..Default::default() },
        true,
        regions.clone(),
    );
    let outside = sim.spawn(regions);
    sim.run(50.0);
    assert_eq!([inside, observed, outside].map(|id| sim.huge(id)), [80, 160, 160]);
    assert_eq!(
        sim.kernel.pages_searched, 160,
        "pressure that lasts is no reason to search again at once"
    );
}

#[test]
fn stalls_start_recovery_below_the_watermarks() {
    let mut sim = Sim::new(Settings::default());
    let id = sim.spawn([SimRegion::bloated(32); 64]);
    sim.run(10.0);
    sim.kernel.host_stall = Share::percent(20);
    sim.run(2.0);
    assert_eq!(sim.resident(id), Bytes::mib(8));
    sim.kernel.host_stall = Share::percent(4);
    sim.run(1.0);
    assert_eq!(sim.engine.report().recovering().count(), 0);
}

#[test]
fn the_process_with_the_least_overhead_gives_back_first() {
    let mut sim = Sim::new(Settings::default());
    let mostly_zero = |mut region: SimRegion| {
        region.data = 32;
        [region; 256]
    };
    let walker = sim.spawn(mostly_zero(SimRegion::HOT.at_rate(120.0)));
    let streamer = sim.spawn(mostly_zero(SimRegion::HOT.at_rate(20.0).swept()));
    sim.run(30.0);
    assert_eq!([sim.huge(walker), sim.huge(streamer)], [256, 256]);
    sim.kernel.host_memory = Bytes::mib(1100);
    sim.run(30.0);
    assert!(sim.huge(walker) == 256 && sim.huge(streamer) < 130);
}

#[test]
fn eager_promotion_does_not_undo_recovery() {
    let mut sim = Sim::new(Settings::default());
    let eager = ProcessSettings {
        min_resident: Share::NONE,
        max_added_rss: AddedRss::Bytes(Bytes::UNLIMITED),
        ..Default::default()
    };
    let id = sim.spawn_with(eager, false, [SimRegion::new(32, 32); 500]);
    sim.run(30.0);
    assert_eq!(sim.huge(id), 500);
    sim.kernel.host_memory = Bytes::mib(1100);
    sim.run(10.0);
    let (recovered_to, promotions) = (sim.resident(id), sim.attempts().len());
    sim.run(500.0);
    assert_eq!((sim.resident(id), sim.attempts().len()), (recovered_to, promotions));
    assert!(sim.bytes_in(id, State::Recovered) > Bytes::ZERO);
}

#[test]
fn nothing_is_split_in_vain() {
    for is_known in [true, false] {
        let mut sim = Sim::new(Settings::default());
        sim.kernel.splitting_frees = false;
        sim.send(Event::Host(Host {
            can_promote: true,
            splitting_frees: !is_known,
            ..Host::default()
        }));
        sim.kernel.host_memory = Bytes::gib(4);
        sim.spawn([SimRegion::bloated(32); 2000]);
        sim.run(100.0);
        assert!(sim.actions(Action::Demote).len() <= if is_known { 0 } else { 7 * 32 });
    }
}

fn release_half(region: &mut SimRegion) {
    (region.huge, region.remnant, region.resident) = (false, true, 256);
}

/// A search that is ordered during a survey answers after it, about a page that is no longer huge.
#[test]
fn remnants_are_split_also_when_pressure_starts_during_the_survey_that_finds_them() {
    let mut sim = Sim::new(Settings::default());
    let id = sim.spawn([SimRegion::bloated(32); 8]);
    sim.run(10.0);
    sim.change(id, 0..8, release_half);
    sim.kernel.processes.get_mut(&id).unwrap().hangs = true;
    sim.send(Event::Resized(id));
    sim.run(1.0);
    sim.kernel.processes.get_mut(&id).unwrap().hangs = false;
    sim.kernel.host_stall = Share::percent(20);
    sim.run(3700.0);
    assert_eq!(sim.resident(id), Bytes::mib(1));
}

#[test]
fn remnants_that_a_fork_shares_are_split_once_it_has_ended() {
    for is_seen_first in [true, false] {
        let mut sim = Sim::new(Settings::default());
        let id = sim.spawn([SimRegion::bloated(32); 8]);
        sim.run(10.0);
        sim.change(id, 0..8, release_half);
        sim.run(60.0);
        sim.change(id, 0..8, |region| region.shared = true);
        sim.run(if is_seen_first { 60.0 } else { 0.0 });
        sim.kernel.host_stall = Share::percent(20);
        sim.run(60.0);
        assert!(sim.actions(Action::Demote).len() <= if is_seen_first { 0 } else { 8 });
        sim.change(id, 0..8, |region| region.shared = false);
        sim.run(60.0);
        assert_eq!(sim.resident(id), Bytes::mib(1));
    }
}
