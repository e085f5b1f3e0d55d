//! What each policy chooses.

use hugepaged_policy::{Event, PolicyChoice, Settings, State};
use hugepaged_tests::sim::{Sim, SimRegion};
use hugepaged_types::Bytes;

use crate::settings;

fn one_in_eight_hot() -> impl Iterator<Item = SimRegion> {
    (0..512).map(|index| if index % 8 == 7 { SimRegion::HOT } else { SimRegion::COLD })
}

#[test]
fn coverage_spends_the_budget_on_hot_regions_and_sequential_on_low_ones() {
    let hot_and_huge = |policy| {
        let mut sim = Sim::new(settings(policy, 64));
        let id = sim.spawn(one_in_eight_hot());
        sim.run(10.0);
        assert_eq!(sim.huge(id), 64);
        sim.regions(id).iter().filter(|region| region.huge && region.hot_pages > 0).count()
    };
    assert_eq!(hot_and_huge(PolicyChoice::Coverage), 64);
    assert_eq!(hot_and_huge(PolicyChoice::Sequential), 8);
}

#[test]
fn the_highest_bucket_of_any_process_goes_first_and_equals_take_turns() {
    let mut sim = Sim::new(settings(PolicyChoice::Coverage, 0));
    let with_coverage = |pages: &'static [u16]| pages.iter().map(|&hot| SimRegion::new(512, hot));
    let processes = [&[500, 225, 75][..], &[500, 375, 325, 325], &[500, 500, 375, 375, 225]]
        .map(|pages| sim.spawn(with_coverage(pages)));
    sim.run(5.0);
    // One a second, so that the order of the replies is that of the choices.
    let mut open = settings(PolicyChoice::Coverage, 99);
    open.promotion.bytes_per_second = Bytes::REGION;
    sim.send(Event::Configured { settings: open, processes: Vec::new() });
    sim.run(20.0);
    let name = |id| ['A', 'B', 'C'][processes.iter().position(|known| *known == id).unwrap()];
    // The order of the example in section 3.4 of HawkEye.
    assert_eq!(
        sim.attempts().iter().map(|(_, id, _)| name(*id)).collect::<String>(),
        "ABCCBCCBBACA"
    );
}

#[test]
fn sequential_finishes_the_oldest_process_first() {
    let mut sim = Sim::new(settings(PolicyChoice::Sequential, 0));
    let [first, second] = [(); 2].map(|()| sim.spawn([SimRegion::COLD; 20]));
    sim.run(5.0);
    sim.send(Event::Configured {
        settings: settings(PolicyChoice::Sequential, 25),
        processes: Vec::new(),
    });
    sim.run(5.0);
    assert_eq!((sim.huge(first), sim.huge(second)), (20, 5));
    assert!(sim.regions(second)[..5].iter().all(|region| region.huge));
}

#[test]
fn a_swap_of_policy_keeps_the_history() {
    let mut sim = Sim::new(settings(PolicyChoice::Coverage, 0));
    let id = sim.spawn(one_in_eight_hot());
    sim.run(5.0);
    sim.send(Event::Configured {
        settings: settings(PolicyChoice::Off, 64),
        processes: Vec::new(),
    });
    sim.run(5.0);
    assert_eq!(sim.bytes_in(id, State::PolicyOff), Bytes::regions(64u64));
    sim.send(Event::Configured {
        settings: settings(PolicyChoice::Coverage, 64),
        processes: Vec::new(),
    });
    // Too short for any new window.
    sim.run(0.19);
    assert_eq!(sim.huge(id), 64);
}

#[test]
fn a_dry_run_spends_the_budget_on_paper_only() {
    let mut sim = Sim::new(Settings { dry_run: true, ..settings(PolicyChoice::Coverage, 10) });
    let id = sim.spawn([SimRegion::HOT; 30]);
    sim.run(30.0);
    assert_eq!(sim.attempts(), []);
    assert_eq!(sim.bytes_in(id, State::WouldPromote), Bytes::regions(10u64));
    assert_eq!(sim.bytes_in(id, State::Budget), Bytes::regions(20u64));
}

#[test]
fn auto_does_not_flip_while_the_overhead_wavers_around_min_overhead() {
    let start = |settings| {
        let mut sim = Sim::new(settings);
        let id = sim.spawn([SimRegion::HOT.at_rate(20.0); 256]);
        sim.run(60.0);
        (sim, id)
    };
    let mut no_budget = settings(PolicyChoice::Auto, 0);
    let (sim, id) = start(no_budget.clone());
    let overhead = sim.engine.report().process(id).unwrap().overhead.unwrap();
    no_budget.promotion.min_overhead = overhead.without_huge.unwrap();

    let (mut sim, id) = start(no_budget);
    let mut policies = Vec::new();
    for rate in [26.0, 16.0, 26.0, 16.0, 26.0, 16.0, 2.0] {
        sim.change(id, 0..256, |region| region.touch_rate = rate);
        sim.run(60.0);
        policies.push(sim.engine.report().policy());
    }
    policies.dedup();
    assert_eq!(policies, ["mmu-overhead", "coverage"]);
}
