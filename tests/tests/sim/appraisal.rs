//! Estimates for observed processes.

use hugepaged_policy::{BENEFIT_ESTIMATE_TIME, Event, Mode, ProcessSettings, Settings};
use hugepaged_tests::sim::{Sim, SimRegion};
use hugepaged_types::{Bytes, Share};

#[test]
fn observed_processes_are_estimated_on_request_and_not_changed() {
    let mut sim = Sim::new(Settings::default());
    let observed = ProcessSettings { mode: Mode::Observe, ..ProcessSettings::default() };
    let mut spawn = |even: SimRegion, odd: SimRegion| {
        sim.spawn_with(
            observed.clone(),
            false,
            (0..1000).map(|n| if n % 2 == 0 { even } else { odd }),
        )
    };
    let ids = [
        spawn(SimRegion::HOT, SimRegion::COLD),
        spawn(SimRegion::HOT.swept(), SimRegion::COLD),
        spawn(SimRegion::bloated(128), SimRegion::bloated(512)),
    ];
    let estimates = |sim: &Sim| ids.map(|id| sim.engine.report().process(id).unwrap().estimate);
    sim.run(20.0);
    assert!(
        estimates(&sim).iter().all(|unasked| unasked.gain.is_none() && unasked.bloat.is_none())
    );

    sim.send(Event::EstimateBenefit(ids.to_vec()));
    sim.run(BENEFIT_ESTIMATE_TIME.as_secs_f64());
    let [walker, streamer, bloated] = estimates(&sim);
    let is_near = |found: Bytes, truth: Bytes| found.0.abs_diff(truth.0) < truth.0 / 4;
    assert!(is_near(walker.hot, Bytes::regions(500u64)), "{walker:?}");
    assert!(
        walker.gain.unwrap().0 > 3 * streamer.gain.unwrap_or(Share::NONE).0,
        "{walker:?} {streamer:?}"
    );
    assert!(is_near(bloated.bloat.unwrap(), Bytes::pages(500 * 384u64)), "{bloated:?}");
    assert_eq!((walker.bloat, bloated.hot), (Some(Bytes::ZERO), Bytes::ZERO));
    assert_eq!(ids.map(|id| sim.huge(id)), [0, 0, 1000]);
}
