//! Promotion just behind growth, where there can be no lead.

use hugepaged_policy::{Event, Settings};
use hugepaged_tests::sim::{Sim, SimRegion};
use hugepaged_types::{Bytes, ProcessId};

const SIZE: usize = 600;

fn start(settings: Settings) -> (Sim, ProcessId) {
    let mut sim = Sim::new(settings);
    let id = sim.spawn([SimRegion::EMPTY; SIZE]);
    sim.run(0.01);
    (sim, id)
}

/// Fills 50 regions a second, which stay hot or are never touched again.
fn grow(sim: &mut Sim, id: ProcessId, regions: impl Iterator<Item = usize>, is_hot: bool) {
    for index in regions {
        sim.change(id, index..index + 1, |region| {
            region.fill(512, 512);
            region.hot_pages = if is_hot { 300 } else { 0 };
        });
        sim.send(Event::Resized(id));
        sim.run(0.02);
    }
}

#[test]
fn memory_that_keeps_proving_hot_is_promoted_as_it_fills_and_mostly_unsampled() {
    for is_downward in [false, true] {
        let (mut sim, id) = start(Settings::default());
        let place = |step| if is_downward { SIZE - 1 - step } else { step };
        grow(&mut sim, id, (0..150).map(place), true);
        let mut behind = 0;
        for step in 150..SIZE {
            grow(&mut sim, id, [place(step)].into_iter(), true);
            behind += step + 1 - sim.huge(id);
        }
        let behind = behind / (SIZE - 150);
        assert!(behind < 50, "{behind} regions behind on average");
    }
}

#[test]
fn cold_growth_gets_nothing_and_after_hot_growth_at_most_three_times_that() {
    for hot in [0, 20, 60] {
        let (mut sim, id) = start(Settings::default());
        grow(&mut sim, id, 0..hot, true);
        sim.run(3.0);
        grow(&mut sim, id, hot..SIZE, false);
        sim.run(10.0);
        assert!((hot..=4 * hot).contains(&sim.huge(id)), "{} for {hot}", sim.huge(id));
    }
}

#[test]
fn a_scarce_budget_goes_only_to_memory_that_has_proved_hot() {
    let mut settings = Settings::default();
    settings.promotion.max_huge = Bytes::mib(80);
    let (mut sim, id) = start(settings);
    grow(&mut sim, id, 0..60, true);
    sim.run(3.0);
    grow(&mut sim, id, 60..200, false);
    sim.run(30.0);
    let regions = sim.kernel.processes[&id].regions();
    assert_eq!((sim.huge(id), regions[60..].iter().filter(|it| it.huge).count()), (40, 0));
}
