//! Who gets a scarce budget, and how it moves.

use hugepaged_policy::{Action, OverheadSource, PolicyChoice, ProcessSettings, RuleBudget, State};
use hugepaged_tests::sim::{Sim, SimRegion};
use hugepaged_types::{Bytes, Share, WalkUnit};

use crate::settings;

/// About 15% of overhead, and about 0.3%.
const WALKER: [SimRegion; 256] = [SimRegion::HOT.at_rate(120.0); 256];
const STREAMER: [SimRegion; 256] = [SimRegion::HOT.at_rate(20.0).swept(); 256];
const SOURCES: [Option<WalkUnit>; 3] = [None, Some(WalkUnit::Cycles), Some(WalkUnit::Walks)];

fn sim(policy: PolicyChoice, budget: u64, pmu: Option<WalkUnit>) -> Sim {
    let mut sim = Sim::new(settings(policy, budget));
    sim.kernel.pmu = pmu;
    sim
}

fn ruled(weight: u16, min_huge_regions: u64) -> ProcessSettings {
    let budget = RuleBudget {
        rule: 0,
        min_huge: Bytes::regions(min_huge_regions),
        max_huge: Bytes::UNLIMITED,
    };
    ProcessSettings { weight, budget: Some(budget), ..Default::default() }
}

#[track_caller]
fn assert_at_rest(sim: &mut Sim) {
    let demotions = sim.actions(Action::Demote).len();
    sim.run(600.0);
    assert_eq!(sim.actions(Action::Demote).len(), demotions);
}

#[test]
fn each_source_finds_the_overhead_and_names_itself() {
    let names =
        [OverheadSource::Estimated, OverheadSource::MeasuredCycles, OverheadSource::CountedWalks];
    for (pmu, source) in SOURCES.into_iter().zip(names) {
        let mut sim = sim(PolicyChoice::Auto, 1000, pmu);
        let id = sim.spawn(WALKER);
        sim.run(60.0);
        // It has long been all huge, and is still judged by what it suffered before.
        let overhead = sim.engine.report().process(id).unwrap().overhead.unwrap();
        assert_eq!(
            (sim.huge(id), overhead.source, sim.engine.report().policy()),
            (256, source, "mmu-overhead")
        );
        assert!(
            (Share::percent(14)..Share::percent(17)).contains(&overhead.without_huge.unwrap()),
            "{overhead:?}"
        );
    }
}

#[test]
fn a_late_equal_gets_half_and_then_nothing_moves() {
    for policy in [PolicyChoice::Auto, PolicyChoice::Coverage] {
        for pmu in SOURCES {
            let mut sim = sim(policy, 200, pmu);
            let early = sim.spawn(WALKER);
            sim.run(60.0);
            let late = sim.spawn(WALKER);
            sim.run(10.0);
            assert!((94..=100).contains(&sim.huge(late)), "{policy:?} {pmu:?}: {}", sim.huge(late));
            assert_eq!(sim.huge(early) + sim.huge(late), 200);
            assert_at_rest(&mut sim);
        }
    }
}

#[test]
fn a_walker_takes_the_budget_from_a_streamer_that_came_first() {
    for pmu in SOURCES {
        let mut sim = sim(PolicyChoice::Auto, 256, pmu);
        let streamer = sim.spawn(STREAMER);
        // It gains so little that its promotions are spread out.
        sim.run(60.0);
        assert_eq!(sim.huge(streamer), 256, "with enough for all, all hot memory is promoted");
        let walker = sim.spawn(WALKER);
        sim.run(15.0);
        assert_eq!(sim.huge(walker), 256);
        assert_at_rest(&mut sim);
        assert_eq!(sim.bytes_in(streamer, State::LowOverhead), Bytes::mib(512));
    }
}

#[test]
fn the_most_afflicted_is_served_in_full_before_the_next() {
    let mut sim = sim(PolicyChoice::MmuOverhead, 300, Some(WalkUnit::Cycles));
    let mild = sim.spawn([SimRegion::HOT.at_rate(40.0); 256]);
    let severe = sim.spawn([SimRegion::HOT.at_rate(300.0); 256]);
    sim.run(30.0);
    assert_eq!((sim.huge(severe), sim.huge(mild)), (256, 44));
    assert_at_rest(&mut sim);
}

#[test]
fn below_the_floor_nothing_is_promoted_while_budget_or_memory_is_scarce() {
    for (budget, memory, expected) in [(100, 4096, 0), (1000, 700, 0), (1000, 4096, 256)] {
        let mut sim = sim(PolicyChoice::MmuOverhead, budget, None);
        sim.kernel.host_memory = Bytes::mib(memory);
        let streamer = sim.spawn(STREAMER);
        sim.run(30.0);
        assert_eq!(sim.huge(streamer), expected);
    }
}

#[test]
fn peers_share_by_weight() {
    let mut sim = sim(PolicyChoice::Auto, 200, None);
    let light = sim.spawn(WALKER);
    sim.run(30.0);
    let heavy = sim.spawn_with(ruled(3, 0), false, WALKER);
    sim.run(30.0);
    assert!((50..=53).contains(&sim.huge(light)) && sim.huge(light) + sim.huge(heavy) == 200);
    assert_at_rest(&mut sim);
}

#[test]
fn a_guaranteed_minimum_is_met_and_kept_however_little_it_gains() {
    let mut sim = sim(PolicyChoice::Auto, 200, None);
    let walker = sim.spawn(WALKER);
    sim.run(30.0);
    let streamer = sim.spawn_with(ruled(1, 40), false, STREAMER);
    sim.run(30.0);
    assert_eq!((sim.huge(walker), sim.huge(streamer)), (160, 40));
    assert_at_rest(&mut sim);
}

#[test]
fn the_budget_follows_a_change_of_phase_within_a_process() {
    let mut sim = sim(PolicyChoice::Auto, 128, None);
    let id = sim.spawn([[SimRegion::HOT; 128], [SimRegion::COLD; 128]].concat());
    sim.run(100.0);
    sim.change(id, 0..256, |region| region.hot_pages = 512 - region.hot_pages);
    sim.run(30.0);
    assert!(sim.regions(id).iter().all(|region| region.huge == (region.hot_pages > 0)));
    assert_at_rest(&mut sim);
}

#[test]
fn cold_huge_pages_stay_while_nobody_needs_the_budget() {
    let mut sim = sim(PolicyChoice::Auto, 64, None);
    let idle = sim.spawn([SimRegion::bloated(512); 64]);
    assert_at_rest(&mut sim);
    let busy = sim.spawn([SimRegion::HOT; 40]);
    sim.run(40.0);
    assert_eq!((sim.huge(idle), sim.huge(busy)), (24, 40));
}
