//! Recordings of the simulated kernel, which can also tell what another config really does.

use hugepaged_config::Config;
use hugepaged_policy::{Action, Event, Pause};
use hugepaged_recording::{Comparison, Ending, Error, replay};
use hugepaged_tests::sim::{Sim, SimRegion};
use hugepaged_types::Bytes;

const MANAGE: &str = "defaults.mode = 'manage'\n";

/// One process is half hot and changes phase, one is bloated, and one comes and goes.
fn day(config: &str) -> Sim {
    let mut sim = Sim::recorded(config);
    sim.kernel.host_memory = Bytes(64 << 30);
    let first = sim.spawn((0..200).map(|n| if n < 100 { SimRegion::HOT } else { SimRegion::COLD }));
    sim.spawn([SimRegion::bloated(32); 50]);
    sim.run(60.0);
    sim.change(first, 100..150, |region| region.hot_pages = 512);
    let brief = sim.spawn([SimRegion::HOT; 8]);
    sim.run(60.0);
    sim.exit(brief);
    sim.send(Event::Paused(Pause::UntilResumed));
    sim.run(5.0);
    sim
}

fn compare(sim: &Sim, config: Option<&str>) -> Comparison {
    let config = config.map(|text| Config::parse("test", text).unwrap());
    replay(&sim.tape.as_ref().unwrap().file(), config.as_ref()).unwrap()
}

/// For each PID, the regions acted on in the recording and in the replay.
fn totals(comparison: &Comparison, action: Action) -> Vec<(i32, [u64; 2])> {
    let regions = |tally: &hugepaged_recording::Tally| tally.bytes(action).whole_regions();
    let all = comparison
        .processes
        .iter()
        .map(|(id, _, tallies)| (id.pid, tallies.each_ref().map(regions)));
    all.filter(|(_, counts)| *counts != [0, 0]).collect()
}

#[test]
fn the_same_config_reproduces_every_request_and_decision() {
    let config = format!("{MANAGE}promotion.max_huge = '300MiB'");
    let sim = day(&config);
    for given in [None, Some(config.as_str())] {
        let comparison = compare(&sim, given);
        assert_eq!((&comparison.guesses, &comparison.end), (&None, &Ok(Ending::AsAsked)));
        let promoted: u64 =
            totals(&comparison, Action::Promote).iter().map(|(_, [_, replayed])| replayed).sum();
        assert_eq!(promoted, sim.attempts().len() as u64);
        assert!(promoted >= 100);
    }
}

#[test]
fn a_recording_in_observe_mode_predicts_what_managing_does() {
    let comparison = compare(&day(""), Some(MANAGE));
    assert_eq!(
        totals(&compare(&day(MANAGE), None), Action::Promote),
        [(1, [150, 150]), (3, [8, 8])]
    );
    let predicted = totals(&comparison, Action::Promote);
    // Observe mode samples a share at a time, so it missed some of the 50 regions that turned hot.
    assert!(matches!(predicted[..], [(1, [0, 125..=150]), (3, [0, 8])]), "{predicted:?}");
    let guesses = comparison.guesses.unwrap();
    assert_eq!(guesses.promotions.len() as u64, predicted[0].1[1] + 8);
}

#[test]
fn the_recorded_daemons_own_promotions_are_taken_out() {
    let sim = day(MANAGE);
    let capped = compare(&sim, Some("[[rule]]\ncomm = 'p1'\nmax_huge = '80MiB'"));
    assert_eq!(totals(&capped, Action::Promote), [(1, [150, 40]), (3, [8, 0])]);
    assert!(capped.guesses.unwrap().promotions.is_empty());
    let slower = compare(&sim, Some(&format!("{MANAGE}promotion.rate = '50MiB/s'")));
    assert!(slower.guesses.is_some());
    assert!(
        slower
            .processes
            .iter()
            .all(|(_, _, [recorded, replayed])| recorded.differences(replayed) == 0)
    );
}

/// Process 1 touches `pages` of each region once, `at` seconds in. Process 2 stays hot.
fn burst(config: &str, at: f64, pages: u16) -> Sim {
    let mut sim = Sim::recorded(config);
    let bursty = sim.spawn([SimRegion::COLD.at_rate(1e9); 64]);
    sim.spawn([SimRegion::HOT; 4]);
    sim.run(at);
    sim.change(bursty, 0..64, |region| region.hot_pages = pages);
    sim.run(1e-6);
    sim.change(bursty, 0..64, |region| region.hot_pages = 0);
    sim.run(20.0);
    sim
}

#[test]
fn a_burst_that_one_window_saw_is_not_lasting_heat() {
    let other = format!("{MANAGE}sampling.window = '700ms'");
    let mut mispredicted = Vec::new();
    for at in (0..20).map(|step| 0.1 + 0.7 * f64::from(step)) {
        for pages in [200, 512] {
            assert_eq!(burst(&other, at, pages).attempts().len(), 4, "{at} s, {pages} pages");
            for recorded in ["", MANAGE] {
                let comparison = compare(&burst(recorded, at, pages), Some(&other));
                assert!(comparison.guesses.is_some());
                let predicted = totals(&comparison, Action::Promote);
                if !matches!(predicted[..], [(2, [_, 4])]) {
                    mispredicted.push((recorded, at, pages, predicted));
                }
            }
        }
    }
    assert_eq!(mispredicted, []);
}

#[test]
fn heat_that_a_second_window_confirmed_counts_although_it_ends() {
    for region in [SimRegion::HOT, SimRegion::new(512, 200), SimRegion::HOT.at_rate(1.0)] {
        let mut sim = Sim::recorded("");
        let id = sim.spawn([region; 4]);
        sim.run(2.5);
        sim.change(id, 0..4, |region| region.hot_pages = 0);
        sim.run(60.0);
        let predicted = totals(&compare(&sim, Some(MANAGE)), Action::Promote);
        assert_eq!(predicted, [(1, [0, 4])], "{region:?}");
    }
}

#[test]
fn what_was_never_looked_at_is_owned_up_to() {
    let pressed = format!(
        "{MANAGE}bloat.psi_threshold = '0%'\nbloat.low_watermark = '0%'\nbloat.high_watermark = '0.001%'"
    );
    let unsearched = compare(&day(MANAGE), Some(&pressed));
    assert_eq!(totals(&unsearched, Action::Demote), []);
    assert_eq!(unsearched.guesses.unwrap().contents.len(), 50);
    let searched = compare(&day(&pressed), Some(&format!("{pressed}\nsampling.window = '2s'")));
    assert_eq!(totals(&searched, Action::Demote), [(2, [50, 50])]);
    assert_eq!(
        compare(&day("defaults.mode = 'ignore'"), Some(MANAGE)).guesses.unwrap().unseen.len(),
        3
    );
}

#[test]
fn a_file_that_is_cut_or_damaged_replays_exactly_up_to_there() {
    let file = day(MANAGE).tape.unwrap().file();
    let mut longest = std::time::Duration::ZERO;
    for place in (0..file.len()).step_by(file.len() / 40) {
        let mut flipped = file.clone();
        flipped[place] ^= 0x10;
        for (damaged, is_cut) in [(&file[..place], true), (&flipped, false)] {
            match replay(damaged, None) {
                Err(Error::NotARecording | Error::Empty(_)) => {
                    assert!(longest.is_zero(), "{place}")
                }
                // A gzip header has bytes that mean nothing.
                Ok(Comparison { end: Ok(_), .. }) if !is_cut => {}
                Ok(Comparison { end: Err(damage), length, guesses: None, .. }) => {
                    assert!(
                        length >= longest && (!is_cut || damage.contains("cut off")),
                        "{damage}"
                    );
                    longest = length;
                }
                other => panic!("{place}: {other:?}"),
            }
        }
    }
    assert!(longest.as_secs() > 100);
}

#[test]
fn a_recording_is_compact_and_keeps_to_its_size() {
    let mut sim = Sim::recorded(MANAGE);
    sim.spawn((0..4096).map(|n| if n % 3 == 0 { SimRegion::HOT } else { SimRegion::COLD }));
    sim.run(600.0);
    let tape = sim.tape.unwrap();
    let (whole, limit) = (Bytes(tape.file().len() as u64), Bytes::kib(256));
    println!("ten minutes of 8 GiB take {whole}");
    assert!(whole < Bytes::mib(8));
    let file = tape.file_within(limit.0);
    assert!((limit.0 * 3 / 4..=limit.0).contains(&(file.len() as u64)), "{}", file.len());
    let comparison = replay(&file, None).unwrap();
    assert_eq!((comparison.end, comparison.guesses), (Ok(Ending::SizeLimit), None));
}
