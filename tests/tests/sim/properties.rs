//! What must hold for every policy and every workload.

use hugepaged_policy::{AddedRss, Notice, PolicyChoice, ProcessSettings};
use hugepaged_tests::sim::{Sim, SimRegion};
use hugepaged_types::{Bytes, ProcessId, Share};
use proptest::prelude::*;

use crate::settings;

fn region() -> impl Strategy<Value = SimRegion> {
    let resident = prop_oneof![Just(512), 440..=512u16, 0..=512u16];
    (
        resident,
        prop_oneof![Just(0), 0..=512u16],
        prop::bool::weighted(0.1),
        prop::bool::weighted(0.1),
    )
        .prop_map(|(resident, hot, shared, pinned)| {
            let mut region = SimRegion::new(resident, hot.min(resident));
            (region.shared, region.pinned) = (shared, pinned);
            region
        })
}

#[derive(Clone, Debug)]
struct Scenario {
    policy: PolicyChoice,
    budget: u64,
    min_resident: u32,
    max_added: u32,
    processes: Vec<Vec<SimRegion>>,
}

impl Scenario {
    fn run(&self) -> (Sim, Vec<ProcessId>) {
        let mut sim = Sim::new(settings(self.policy, self.budget));
        let limits = ProcessSettings {
            min_resident: Share::percent(self.min_resident),
            max_added_rss: AddedRss::Share(Share::percent(self.max_added)),
            ..Default::default()
        };
        let mut ids = Vec::new();
        for regions in &self.processes {
            ids.push(sim.spawn_with(limits.clone(), false, regions.iter().copied()));
            sim.run(0.7);
        }
        sim.run(120.0);
        (sim, ids)
    }
}

fn scenario() -> impl Strategy<Value = Scenario> {
    let policy = prop::sample::select(
        &[
            PolicyChoice::Auto,
            PolicyChoice::Coverage,
            PolicyChoice::MmuOverhead,
            PolicyChoice::Sequential,
        ][..],
    );
    let processes = prop::collection::vec(prop::collection::vec(region(), 0..40), 1..4);
    (policy, 0..80u64, 0..=100u32, 0..20u32, processes).prop_map(
        |(policy, budget, min_resident, max_added, processes)| Scenario {
            policy,
            budget,
            min_resident,
            max_added,
            processes,
        },
    )
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: proptest::test_runner::RngSeed::Fixed(1),
        failure_persistence: None,
        max_shrink_time: 2000,
        ..ProptestConfig::default()
    })]

    #[test]
    fn no_policy_gets_past_a_guard(scenario in scenario()) {
        let (sim, ids) = scenario.run();
        prop_assert!(ids.iter().map(|&id| sim.huge(id) as u64).sum::<u64>() <= scenario.budget);
        for (&id, at_first) in ids.iter().zip(&scenario.processes) {
            let own: Bytes = at_first.iter().map(|region| Bytes::pages(region.resident)).sum();
            let resident = sim.kernel.processes[&id].resident();
            prop_assert!(resident <= Share::percent(100 + scenario.max_added).of(own));
            prop_assert_eq!(sim.engine.report().process(id).unwrap().resident(), resident);
        }
        for (_, id, region) in sim.attempts() {
            let at_first = scenario.processes[ids.iter().position(|known| *known == id).unwrap()][usize::try_from(region.0).unwrap()];
            prop_assert!(!at_first.shared && at_first.resident >= Share::percent(scenario.min_resident).of_region());
            prop_assert!(at_first.hot_pages >= 8 || scenario.policy == PolicyChoice::Sequential);
        }
    }

    #[test]
    fn with_room_in_the_budget_every_full_hot_region_becomes_huge(scenario in scenario()) {
        let (sim, ids) = Scenario { budget: 1000, ..scenario }.run();
        for region in ids.iter().flat_map(|&id| sim.regions(id)) {
            prop_assert!(region.huge || region.resident < 512 || region.hot_pages < 9 || region.shared || region.pinned);
        }
    }

    #[test]
    fn a_steady_workload_comes_to_rest(scenario in scenario()) {
        let (mut sim, _) = scenario.run();
        let settled = sim.notices.len();
        sim.run(300.0);
        let is_change = |(_, notice): &&(_, Notice)| matches!(notice, Notice::Acted { result, .. } if result.outcome.is_ok());
        let changes: Vec<_> = sim.notices[settled..].iter().filter(is_change).collect();
        prop_assert!(changes.is_empty(), "{:?}", changes);
    }

    #[test]
    fn the_same_events_give_the_same_decisions(scenario in scenario()) {
        prop_assert_eq!(scenario.run().0.notices, scenario.run().0.notices);
    }
}
