//! What a process holds beyond its own data: huge pages that it has partly released, and filled holes.

use hugepaged_policy::{Action, Event, Pause, ProcessSettings, Settings, State};
use hugepaged_tests::sim::{Sim, SimRegion};
use hugepaged_types::{Bytes, ProcessId, Share};
use proptest::prelude::*;

fn release_half(region: &mut SimRegion) {
    (region.remnant, region.huge) = (region.remnant || region.huge, false);
    region.resident = region.resident.min(256);
    region.data = region.data.min(256);
    region.hot_pages = region.hot_pages.min(256);
}

fn held(sim: &Sim, id: ProcessId) -> Bytes {
    sim.regions(id)
        .iter()
        .map(|it| if it.remnant { Bytes::REGION } else { Bytes::pages(it.resident) })
        .sum()
}

fn stranded(sim: &Sim, id: ProcessId) -> Bytes {
    sim.engine.report().process(id).unwrap().stranded
}

#[test]
fn case_26_remnants_in_a_large_cold_process_are_split_within_ten_seconds() {
    let mut sim = Sim::new(Settings::default());
    let id = sim.spawn([vec![SimRegion::COLD; 8000], vec![SimRegion::bloated(32); 8]].concat());
    sim.run(10.0);
    sim.change(id, 8000..8008, release_half);
    sim.run(10.0);
    assert_eq!(held(&sim, id), Bytes::mib(16_001));
}

/// A search that is ordered during a scan answers after it, about a page that is no longer huge.
#[test]
fn remnants_are_split_also_when_pressure_starts_during_the_scan_that_finds_them() {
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
    assert_eq!(held(&sim, id), Bytes::mib(1));
}

#[test]
fn remnants_that_are_shared_or_pinned_are_shown_and_seldom_tried_until_they_can_be_split() {
    let obstacles: [fn(&mut SimRegion, bool); 2] =
        [|it, is| it.shared = is, |it, is| it.pinned = is];
    for (set, most_tries, seconds) in [(obstacles[0], 0, 10.0), (obstacles[1], 8 * 8, 130.0)] {
        let mut sim = Sim::new(Settings::default());
        let id = sim.spawn([SimRegion::bloated(32); 8]);
        sim.run(10.0);
        sim.change(id, 0..8, |region| set(region, true));
        sim.change(id, 0..8, release_half);
        sim.run(120.0);
        assert_eq!(stranded(&sim, id), Bytes::mib(8));
        assert!(sim.actions(Action::Demote).len() <= most_tries);
        sim.change(id, 0..8, |region| set(region, false));
        sim.run(seconds);
        assert_eq!((held(&sim, id), stranded(&sim, id)), (Bytes::mib(1), Bytes::ZERO));
    }
}

#[test]
fn case_25_a_region_with_lazily_freed_pages_is_neither_promoted_nor_a_reason_to_fill_holes() {
    let mut sim = Sim::new(Settings::default());
    let mut lazy = SimRegion::new(512, 32);
    lazy.lazy_free = 480;
    let id = sim.spawn([vec![lazy; 1000], vec![SimRegion::new(470, 470); 100]].concat());
    sim.run(60.0);
    assert_eq!(sim.bytes_in(id, State::LazyFree), Bytes::regions(1000u64));
    assert_eq!(sim.huge(id), 100 * 470 * 2 / 100 / 42);
}

#[test]
fn huge_pages_of_unknown_origin_are_audited_only_when_the_cap_holds_something_back() {
    let mut sim = Sim::new(Settings::default());
    let id =
        sim.spawn([vec![SimRegion::bloated(512); 500], vec![SimRegion::new(500, 0); 10]].concat());
    sim.run(60.0);
    assert_eq!(sim.kernel.pages_audited, 0);
    sim.change(id, 500..510, |region| region.hot_pages = 500);
    sim.run(600.0);
    assert_eq!((sim.huge(id), sim.kernel.pages_audited), (510, 500));
}

#[derive(Clone, Debug)]
enum Change {
    Grow {
        regions: usize,
        resident: u16,
    },
    /// The whole heap moves, as under `realloc`.
    Remap,
    Purge {
        one_in: usize,
    },
    Trim {
        percent_kept: usize,
    },
    Pause,
    /// To the engine, a process that it has not seen before.
    Restart,
}

fn change() -> impl Strategy<Value = Change> {
    prop_oneof![
        3 => (1..100usize, prop_oneof![Just(512), 461..512u16]).prop_map(|(regions, resident)| Change::Grow { regions, resident }),
        1 => Just(Change::Remap),
        1 => (1..8usize).prop_map(|one_in| Change::Purge { one_in }),
        1 => (0..100usize).prop_map(|percent_kept| Change::Trim { percent_kept }),
        1 => Just(Change::Pause),
        1 => Just(Change::Restart),
    ]
}

proptest! {
    #![proptest_config(crate::seeded(128))]

    #[test]
    fn case_28_ten_seconds_after_any_change_a_process_holds_its_data_and_the_cap(
        changes in prop::collection::vec(change(), 1..12),
    ) {
        const HALF: usize = 1200;
        let empty = SimRegion::new(0, 0);
        let mut sim = Sim::new(Settings::default());
        let mut id = sim.spawn([empty; 2 * HALF]);
        let mut heap = 0..0;
        for change in changes {
            match change {
                Change::Grow { regions, resident } => {
                    sim.change(id, heap.end..heap.end + regions, |it| *it = SimRegion::new(resident, resident));
                    heap.end += regions;
                }
                Change::Remap => {
                    let moved = HALF - heap.start..HALF - heap.start + heap.len();
                    for (from, to) in heap.zip(moved.clone()) {
                        let region = sim.regions(id)[from];
                        sim.change(id, to..to + 1, |it| *it = region);
                        sim.change(id, from..from + 1, |it| *it = empty);
                    }
                    heap = moved;
                }
                Change::Purge { one_in } => heap.clone().step_by(one_in).for_each(|at| sim.change(id, at..at + 1, release_half)),
                Change::Trim { percent_kept } => {
                    let end = heap.start + heap.len() * percent_kept / 100;
                    sim.change(id, end..heap.end, |it| *it = empty);
                    heap.end = end;
                }
                Change::Pause => [Pause::UntilResumed, Pause::No].into_iter().for_each(|it| sim.send(Event::Paused(it))),
                Change::Restart => {
                    let regions = sim.regions(id).to_vec();
                    sim.exit(id);
                    id = sim.spawn_with(ProcessSettings::default(), false, regions);
                }
            }
            sim.send(Event::Resized(id));
            sim.run(10.0);
            let own = sim.regions(id).iter().map(|region| Bytes::pages(region.data)).sum();
            let most = Share::percent(102).of(own) + Bytes::mib(2);
            prop_assert!(held(&sim, id) <= most, "{} for {} after {:?}", held(&sim, id), own, change);
        }
    }
}
