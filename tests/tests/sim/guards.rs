//! Budgets, guards and back-off.

use std::time::Duration;

use hugepaged_policy::{
    Action, AddedRss, Event, Pause, ProcessSettings, RuleBudget, Settings, State,
};
use hugepaged_tests::sim::{CGROUP, Sim, SimRegion};
use hugepaged_types::{Bytes, DomainId, MemoryReading, Share, Usage};

fn gaps_between_attempts(sim: &Sim) -> Vec<Duration> {
    let mut times: Vec<_> = sim.attempts().iter().map(|(time, ..)| *time).collect();
    times.dedup();
    times.windows(2).map(|pair| pair[1].since(pair[0])).collect()
}

#[test]
fn promotion_keeps_to_the_rate_and_reaches_it() {
    let mut settings = Settings::default();
    settings.promotion.bytes_per_second = Bytes::mib(100);
    let mut sim = Sim::new(settings);
    let id = sim.spawn([SimRegion::HOT; 1000]);
    sim.run(5.0);
    let before = sim.huge(id);
    sim.run(10.0);
    assert!((495..=505).contains(&(sim.huge(id) - before)), "{}", sim.huge(id) - before);
}

#[test]
fn a_rules_budget_is_shared_by_its_processes_and_freed_by_their_exit() {
    let mut sim = Sim::new(Settings::default());
    let ruled = ProcessSettings {
        budget: Some(RuleBudget { rule: 0, min_huge: Bytes::ZERO, max_huge: Bytes::mib(20) }),
        ..Default::default()
    };
    let [first, second] =
        [(); 2].map(|()| sim.spawn_with(ruled.clone(), false, [SimRegion::HOT; 30]));
    let other = sim.spawn([SimRegion::HOT; 30]);
    sim.run(10.0);
    assert_eq!((sim.huge(first) + sim.huge(second), sim.huge(other)), (10, 30));
    assert!(sim.bytes_in(second, State::RuleBudget) >= Bytes::mib(40));
    sim.exit(first);
    sim.run(1.0);
    assert_eq!(sim.huge(second), 10);
}

#[test]
fn added_rss_stops_regions_with_holes_but_not_full_ones() {
    let mut sim = Sim::new(Settings::default());
    let id = sim.spawn([[SimRegion::new(470, 470); 100], [SimRegion::HOT; 100]].concat());
    let before = sim.kernel.processes[&id].resident();
    sim.run(60.0);
    assert!(sim.regions(id)[100..].iter().all(|region| region.huge));
    // 2% of 98,200 pages pays for 46 regions with 42 holes each.
    assert_eq!(sim.huge(id), 146);
    assert!(sim.kernel.processes[&id].resident() <= Share::percent(102).of(before));
    assert_eq!(sim.bytes_in(id, State::AddedRss), Bytes::pages(54u64 * 470));
}

fn eager() -> ProcessSettings {
    ProcessSettings {
        min_resident: Share::NONE,
        max_added_rss: AddedRss::Bytes(Bytes::UNLIMITED),
        ..Default::default()
    }
}

#[test]
fn eager_promotion_stops_at_a_cgroups_high_watermark() {
    let mut sim = Sim::new(Settings::default());
    sim.kernel.cgroup_limit = Bytes::mib(200);
    let id = sim.spawn_with(eager(), true, [SimRegion::new(64, 64); 400]);
    sim.run(60.0);
    let resident = sim.kernel.processes[&id].resident();
    assert!((Bytes::mib(160)..=Bytes::mib(170)).contains(&resident), "{resident}");
}

#[test]
fn a_reading_that_precedes_the_queued_promotions_does_not_free_their_room() {
    let mut sim = Sim::new(Settings::default());
    let limit = Bytes::mib(200);
    sim.kernel.cgroup_limit = limit;
    let id = sim.spawn_with(eager(), true, [SimRegion::new(64, 64); 400]);
    for _ in 0..20_000 {
        sim.run(0.001);
        // The simulator carries a batch out at once, and a kernel one region at a time.
        let used = Bytes::pages(400 * 64 + 448 * sim.attempts().len() as u64);
        let reading = |domain, usage| MemoryReading {
            domain,
            usage,
            stalled: None,
            is_swapping: false,
            is_reclaiming: false,
        };
        sim.send(Event::Memory(vec![
            reading(DomainId::HOST, Usage::Unlimited),
            reading(CGROUP, Usage::Limited { used, limit }),
        ]));
    }
    let resident = sim.resident(id);
    assert_eq!(sim.actions(Action::Demote), []);
    assert!((Bytes::mib(160)..=Bytes::mib(170)).contains(&resident), "{resident}");
}

#[test]
fn a_nearly_full_cgroup_gets_nothing_until_it_has_room() {
    let mut sim = Sim::new(Settings::default());
    sim.kernel.cgroup_limit = Bytes::mib(200);
    let inside = sim.spawn_with(ProcessSettings::default(), true, [SimRegion::HOT; 95]);
    let outside = sim.spawn([SimRegion::HOT; 10]);
    sim.run(30.0);
    assert_eq!((sim.huge(inside), sim.huge(outside)), (0, 10));
    assert_eq!(sim.bytes_in(inside, State::MemoryPressure), Bytes::mib(190));
    sim.kernel.cgroup_limit = Bytes::mib(400);
    sim.run(5.0);
    assert_eq!(sim.huge(inside), 95);
}

#[test]
fn a_region_purged_after_each_promotion_waits_ever_longer() {
    let mut sim = Sim::new(Settings::default());
    let id = sim.spawn([SimRegion::HOT]);
    for _ in 0..3600 {
        sim.run(0.5);
        let was_huge = sim.huge(id) == 1;
        sim.change(id, 0..1, |region| {
            (region.huge, region.resident) = (false, if was_huge { 0 } else { 512 })
        });
    }
    let gaps = gaps_between_attempts(&sim);
    assert_eq!(gaps.len(), 5, "{gaps:?}");
    assert!(gaps.windows(2).all(|pair| pair[1] > pair[0] * 2), "{gaps:?}");
    assert_eq!(sim.bytes_in(id, State::CoolingDown), Bytes::REGION);
}

#[test]
fn a_pinned_region_is_retried_a_few_times_a_day() {
    let mut sim = Sim::new(Settings::default());
    let id = sim.spawn([SimRegion::HOT]);
    sim.change(id, 0..1, |region| region.pinned = true);
    sim.run(3.0 * 3600.0);
    assert!((6..=10).contains(&sim.attempts().len()), "{:?}", gaps_between_attempts(&sim));
    sim.change(id, 0..1, |region| region.pinned = false);
    sim.run(3700.0);
    assert_eq!(sim.huge(id), 1);
}

#[test]
fn fragmentation_backs_off_exponentially_and_recovers() {
    let mut sim = Sim::new(Settings::default());
    sim.kernel.is_fragmented = true;
    let id = sim.spawn([SimRegion::HOT; 100]);
    sim.run(100.0);
    let seconds: Vec<_> = gaps_between_attempts(&sim).iter().map(Duration::as_secs).collect();
    assert_eq!(seconds, [1, 2, 4, 8, 16, 32]);
    assert_eq!(sim.bytes_in(id, State::Fragmented), Bytes::mib(200));
    sim.kernel.is_fragmented = false;
    sim.run(40.0);
    assert_eq!(sim.huge(id), 100);
}

#[test]
fn a_hung_process_holds_up_the_others_only_briefly() {
    let mut sim = Sim::new(Settings::default());
    let hung = sim.spawn([SimRegion::HOT; 2000]);
    sim.run(1.5);
    sim.kernel.processes.get_mut(&hung).unwrap().hangs = true;
    let other = sim.spawn([SimRegion::HOT; 50]);
    sim.run(7.0);
    assert_eq!(sim.huge(other), 50);
    assert!(sim.bytes_in(hung, State::Stuck) > Bytes::ZERO);
}

#[test]
fn a_timed_pause_stops_all_action_and_ends_by_itself() {
    let mut sim = Sim::new(Settings::default());
    sim.send(Event::Paused(Pause::Until(sim.now + Duration::from_secs(60))));
    let id = sim.spawn([SimRegion::HOT; 10]);
    sim.run(59.0);
    assert_eq!((sim.huge(id), sim.kernel.regions_cleared), (0, 0));
    sim.run(4.0);
    assert_eq!(sim.huge(id), 10);
}

#[test]
fn a_corrected_rate_takes_effect_at_once() {
    let mut settings = Settings::default();
    settings.promotion.bytes_per_second = Bytes::kib(64);
    let mut sim = Sim::new(settings);
    let id = sim.spawn([SimRegion::HOT; 10]);
    sim.run(2.0);
    sim.send(Event::Configured { settings: Settings::default(), processes: Vec::new() });
    sim.run(1.0);
    assert_eq!(sim.huge(id), 10);
}
