//! Scans against `sampling.max_cpu`.

use std::time::Duration;

use hugepaged_policy::{Event, Mode, ProcessSettings, Settings, State};
use hugepaged_tests::sim::{Sim, SimProcess, SimRegion};
use hugepaged_types::{Bytes, ProcessId, Share};

/// Runs as the daemon does, with every scan at this cost and each of `changing` resized twice a
/// second. Returns the share of a core that scans took.
fn run(sim: &mut Sim, seconds: u32, cost: Duration, changing: &[ProcessId]) -> f64 {
    let mut total = Duration::ZERO;
    for _ in 0..seconds * 2 {
        let before = sim.kernel.scans;
        changing.iter().for_each(|&id| sim.send(Event::Resized(id)));
        sim.run(0.5);
        let used = cost * u32::try_from(sim.kernel.scans - before).unwrap();
        sim.send(Event::CpuUsed(used));
        total += used;
    }
    total.as_secs_f64() / f64::from(seconds)
}

fn crowd(sim: &mut Sim, count: usize) -> Vec<ProcessId> {
    (0..count).map(|_| sim.spawn([SimRegion::COLD])).collect()
}

#[test]
fn busy_processes_keep_to_the_budget_whatever_their_number_and_cost() {
    for (count, micros, percent) in [(1, 20_000, 1), (20, 2000, 1), (300, 300, 1), (300, 2000, 5)] {
        let mut settings = Settings::default();
        settings.sampling.max_cpu = Share::percent(percent);
        let (mut sim, cost) = (Sim::new(settings), Duration::from_micros(micros));
        let ids = crowd(&mut sim, count);
        run(&mut sim, 400, cost, &ids);
        let used = run(&mut sim, 600, cost, &ids) * 100.0 / f64::from(percent);
        assert!((0.8..=1.1).contains(&used), "{count} processes used {used} of the budget");
    }
}

#[test]
fn a_debt_does_not_keep_an_observed_process_cold_that_has_turned_hot() {
    let mut sim = Sim::new(Settings::default());
    let observed = ProcessSettings { mode: Mode::Observe, ..ProcessSettings::default() };
    let id = sim.admit(observed, SimProcess::new(vec![SimRegion::COLD; 16], false));
    sim.run(60.0);
    assert_eq!(sim.bytes_in(id, State::Cold), Bytes::mib(32));
    sim.send(Event::CpuUsed(Duration::from_secs(10)));
    sim.change(id, 0..16, |region| region.hot_pages = 512);
    sim.run(60.0);
    assert_eq!(sim.bytes_in(id, State::Observed), Bytes::mib(32));
}

#[test]
fn a_debt_does_not_keep_cold_huge_pages_from_bloat_recovery() {
    let mut sim = Sim::new(Settings::default());
    sim.kernel.host_memory = Bytes::mib(146);
    sim.send(Event::CpuUsed(Duration::from_secs(10)));
    let id = sim.spawn([SimRegion::bloated(384); 64]);
    sim.change(id, 0..60, |region| region.hot_pages = 384);
    sim.run(60.0);
    assert_eq!(sim.huge(id), 60);
}

#[test]
fn idle_processes_cost_a_tenth_of_it_and_one_that_turns_busy_is_served_at_once() {
    let (mut sim, cost) = (Sim::new(Settings::default()), Duration::from_micros(200));
    let ids = crowd(&mut sim, 1000);
    run(&mut sim, 5, cost, &[]);
    ids.iter().for_each(|&id| sim.send(Event::Idle(id, true)));
    run(&mut sim, 30, cost, &[]);
    assert!(run(&mut sim, 1000, cost, &[]) < 0.001);

    sim.change(ids[7], 0..1, |region| region.hot_pages = 512);
    sim.send(Event::Idle(ids[7], false));
    run(&mut sim, 3, cost, &[]);
    assert_eq!(sim.huge(ids[7]), 1);
}

#[test]
fn a_busy_process_is_not_left_waiting_when_the_crowd_around_it_goes_idle_or_exits() {
    for exits in [false, true] {
        let (mut sim, cost) = (Sim::new(Settings::default()), Duration::from_millis(2));
        let ids = crowd(&mut sim, 2000);
        run(&mut sim, 5, cost, &[]);
        for &id in &ids[1..] {
            if exits { sim.exit(id) } else { sim.send(Event::Idle(id, true)) }
        }
        sim.change(ids[0], 0..1, |region| region.hot_pages = 512);
        run(&mut sim, 5, cost, &[]);
        assert_eq!(sim.huge(ids[0]), 1);
    }
}

#[test]
fn windows_on_a_large_observed_process_keep_to_the_budget() {
    let mut sim = Sim::new(Settings::default());
    let observed = ProcessSettings { mode: Mode::Observe, ..Default::default() };
    sim.admit(observed, SimProcess::new(vec![SimRegion::HOT; 8192], false));
    let mut run = |seconds: u32| {
        let mut total = Duration::ZERO;
        for _ in 0..seconds {
            let before = sim.kernel.regions_cleared;
            sim.run(1.0);
            let cleared = u32::try_from(sim.kernel.regions_cleared - before).unwrap();
            let used = Duration::from_micros(500) * cleared;
            sim.send(Event::CpuUsed(used));
            total += used;
        }
        total.as_secs_f64() / f64::from(seconds)
    };
    run(600);
    let used = run(400);
    assert!((0.005..0.011).contains(&used), "{used} of a core");
}

#[test]
fn no_debt_delays_a_lone_process_past_its_steady_interval() {
    let mut sim = Sim::new(Settings::default());
    sim.spawn([SimRegion::COLD]);
    run(&mut sim, 100, Duration::from_secs(1), &[]);
    assert!(run(&mut sim, 100, Duration::from_secs(1), &[]) >= 0.19);
}

#[test]
fn with_page_idle_a_pause_in_the_first_window_does_not_leave_hot_memory_cold_in_debt() {
    let mut sim = Sim::new(Settings::default());
    sim.kernel.scans_read_bits = false;
    sim.send(Event::CpuUsed(Duration::from_secs(10)));
    let id = sim.spawn([SimRegion::COLD; 200]);
    while sim.bytes_in(id, State::Cold) < Bytes::mib(400) {
        sim.run(0.1);
    }
    sim.change(id, 0..8, |region| region.hot_pages = 512);
    sim.run(20.0);
    assert_eq!(sim.huge(id), 8);

    let cleared = sim.kernel.regions_cleared;
    sim.run(100.0);
    assert!(sim.kernel.regions_cleared - cleared < 50, "cold memory is sampled again and again");
}
