//! Bloat recovery.

use hugepaged_policy::{Action, AddedRss, Event, Host, Mode, ProcessSettings, Settings, State};
use hugepaged_tests::sim::{Sim, SimRegion};
use hugepaged_types::{Bytes, ProcessId, Share};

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

/// Hot huge pages that are mostly zero, under pressure that never ends.
fn under_lasting_pressure(change_first: fn(&mut SimRegion)) -> (Sim, ProcessId) {
    let mut sim = Sim::new(Settings::default());
    sim.kernel.host_memory = Bytes::mib(1);
    let id = sim.spawn([SimRegion::bloated(32); 2]);
    sim.change(id, 0..2, |region| region.hot_pages = 32);
    sim.change(id, 0..1, change_first);
    (sim, id)
}

#[test]
fn a_page_that_was_pinned_for_a_moment_does_not_wait_for_the_next_full_pass() {
    let (mut sim, id) = under_lasting_pressure(|region| region.pinned = true);
    sim.run(3.0);
    assert_eq!(sim.huge(id), 1);
    sim.change(id, 0..1, |region| region.pinned = false);
    sim.run(15.0);
    assert_eq!(sim.resident(id), Bytes::pages(64u64));
}

#[test]
fn a_split_that_only_unmapped_the_huge_page_is_finished() {
    let (mut sim, id) = under_lasting_pressure(|region| region.loses_split_race = true);
    sim.run(15.0);
    assert_eq!(sim.resident(id), Bytes::pages(64u64));
    assert_eq!(sim.bytes_in(id, State::Recovered), Bytes::pages(64u64));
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
        sim.kernel.pages_searched,
        2 * 160,
        "each is searched at once and when it is found cold, however long the pressure lasts"
    );
}

#[test]
fn case_32_a_hot_huge_page_that_is_mostly_data_is_split_only_for_stalls() {
    let mut sim = Sim::new(Settings::default());
    sim.kernel.host_memory = Bytes::mib(230);
    let hot = |data| {
        let mut region = SimRegion::bloated(data);
        region.hot_pages = data;
        region
    };
    let id = sim.spawn([[hot(400); 95].as_slice(), &[hot(200); 5]].concat());
    sim.run(300.0);
    assert_eq!(sim.huge(id), 95);
    sim.kernel.host_stall = Share::percent(20);
    sim.run(5.0);
    assert_eq!(sim.huge(id), 0);
}

#[test]
fn a_search_that_is_cut_short_resumes_where_it_stopped() {
    let mut sim = Sim::new(Settings::default());
    let id = sim.spawn([SimRegion::bloated(512); 100]);
    sim.kernel.host_memory = Bytes::mib(230);
    sim.run(5.0);
    sim.kernel.host_memory = Bytes::gib(1);
    sim.change(id, 0..100, |region| (region.data, region.hot_pages) = (32, 32));
    sim.run(70.0);
    for _ in 0..3 {
        sim.kernel.host_memory = Share::percent(116).of(sim.resident(id));
        sim.run(2.0);
    }
    let split: Vec<u64> = sim.actions(Action::Demote).iter().map(|(.., region)| region.0).collect();
    assert!(split.len() > 40 && split == Vec::from_iter(0..split.len() as u64), "{split:?}");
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
