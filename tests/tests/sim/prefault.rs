//! Huge pages ahead of growth, and their bounds.

use hugepaged_policy::{
    Action, AddedRss, Cause, Event, FaultChoice, Host, Mode, Notice, Pause, PolicyChoice,
    ProcessSettings, Settings,
};
use hugepaged_tests::sim::{Sim, SimProcess, SimRegion};
use hugepaged_types::{Bytes, GuestCensus, Node, NodeShare, ProcessId, Share};
use proptest::prelude::*;

const SIZE: usize = 1024;
const LEAD: Bytes = Bytes::mib(16);
/// What the cap's own check lets pass.
const TOLERANCE: Bytes = Bytes::mib(1);
/// The seconds that a program takes for a region, with no fault and with 512.
const FAST: [f64; 2] = [0.0006, 0.0017];
const SLOW: [f64; 2] = [0.1, 0.1];

/// The pages of a region that a program touches, and those of them that it leaves not zero.
type Pattern = (u16, u16);
const DENSE: Pattern = (512, 512);
const ZEROES: Pattern = (512, 0);
const SPARSE: Pattern = (32, 32);

/// A process with one mapping of `SIZE` regions, and what it would hold with no daemon.
struct Program {
    sim: Sim,
    id: ProcessId,
    own: Bytes,
    faults: u64,
    since_resize: f64,
}

impl Program {
    fn new() -> Self {
        Self::with(|_, _, _| ())
    }

    fn with(set_up: impl FnOnce(&mut Settings, &mut ProcessSettings, &mut SimProcess)) -> Self {
        let (mut settings, mut own) = Default::default();
        let mut process = SimProcess::new(vec![SimRegion::EMPTY; SIZE], true);
        set_up(&mut settings, &mut own, &mut process);
        let mut sim = Sim::new(settings);
        sim.send(Event::Host(Host {
            can_promote: true,
            splitting_frees: true,
            can_prefault: true,
            ..Host::default()
        }));
        let id = sim.admit(own, process);
        sim.run(0.01);
        Self { sim, id, own: Bytes::ZERO, faults: 0, since_resize: 0.0 }
    }

    /// Fills the regions in turn, and checks the peak's bound at each. Discovery comes every 20 ms.
    fn fill(&mut self, regions: impl IntoIterator<Item = usize>, pattern: Pattern, pace: [f64; 2]) {
        for index in regions {
            let mut faults = 0;
            self.sim.change(self.id, index..index + 1, |it| faults = it.fill(pattern.0, pattern.1));
            self.own += Bytes::pages(pattern.0);
            self.faults += u64::from(faults);
            let seconds = pace[0] + (pace[1] - pace[0]) * f64::from(faults) / 512.0;
            self.sim.run(seconds);
            self.since_resize += seconds;
            if self.since_resize >= 0.02 {
                self.since_resize = 0.0;
                self.sim.send(Event::Resized(self.id));
            }
            self.assert_holds_at_most(LEAD);
        }
    }

    fn assert_holds_at_most(&self, extra: Bytes) {
        let held = self.sim.resident(self.id);
        assert!(held <= Share::percent(102).of(self.own) + extra, "{held} for {}", self.own);
    }

    fn share_of_faults(&self) -> f64 {
        self.faults as f64 / self.own.whole_pages() as f64
    }

    fn growth_actions(&self, wanted: Action) -> usize {
        let is_wanted = |(_, notice): &&(_, Notice)| matches!(notice, Notice::Acted { action, cause: Cause::Growth, .. } if *action == wanted);
        self.sim.notices.iter().filter(is_wanted).count()
    }
}

#[test]
fn case_39_dense_growth_gets_huge_pages_from_the_first_touch_in_either_direction() {
    for (pace, count) in [(FAST, SIZE), (SLOW, 200)] {
        let [mut up, mut down] = [(); 2].map(|()| Program::new());
        up.fill(0..count, DENSE, pace);
        down.fill((SIZE - count..SIZE).rev(), DENSE, pace);
        for program in [up, down] {
            assert!(program.share_of_faults() < 0.05, "{}", program.share_of_faults());
        }
    }
}

#[test]
fn several_threads_share_the_lead() {
    let mut program = Program::new();
    let in_turns = (0..SIZE / 3).flat_map(|step| [step, SIZE / 3 + 1 + step, SIZE - 1 - step]);
    program.fill(in_turns.take(SIZE - 30), DENSE, FAST);
    assert!(program.share_of_faults() < 0.1, "{}", program.share_of_faults());
}

#[test]
fn blocks_that_are_mapped_downward_and_filled_upward_get_huge_pages() {
    for size in [4, 8] {
        let mut program = Program::new();
        let blocks = (0..SIZE / size).rev().flat_map(|block| block * size..(block + 1) * size);
        program.fill(blocks, DENSE, [0.003, 0.004]);
        assert!(program.share_of_faults() < 0.3, "{size}: {}", program.share_of_faults());
    }
}

#[test]
fn a_heap_that_grows_in_bursts_is_caught_at_each() {
    let mut program = Program::new();
    for burst in 0..SIZE / 64 {
        program.fill(burst * 64..(burst + 1) * 64, DENSE, [0.001, 0.002]);
        program.sim.run(0.4);
    }
    assert!(program.share_of_faults() < 0.1, "{}", program.share_of_faults());
}

#[test]
fn fronts_that_rest_make_way_for_one_that_moves() {
    let mut program = Program::new();
    for start in (0..10).map(|heap| heap * 50) {
        program.fill(start..start + 24, DENSE, [0.002, 0.003]);
    }
    (program.faults, program.since_resize) = (0, 0.0);
    program.fill(700..1000, DENSE, [0.001, 0.002]);
    assert!(program.faults < 60 * 512, "{} regions were faulted in", program.faults / 512);
}

#[test]
fn a_program_that_writes_zeroes_keeps_its_lead_by_base_pages_that_prove_it() {
    let mut program = Program::new();
    program.fill(0..SIZE, ZEROES, FAST);
    assert!(program.share_of_faults() < 0.25, "{}", program.share_of_faults());
    program.sim.run(30.0);
    let splits = program.sim.actions(Action::Demote).len();
    assert!(splits <= 8, "{splits} huge pages of its own zeroes were split");
}

#[test]
fn case_39_what_was_made_and_not_used_is_taken_back() {
    let mut program = Program::new();
    program.fill(0..100, DENSE, FAST);
    program.sim.run(0.5);
    assert!(program.sim.resident(program.id) > program.own);
    program.sim.run(1.0);
    assert_eq!(program.sim.resident(program.id), program.own);
}

#[test]
fn case_39_a_heap_that_turns_sparse_loses_its_lead_and_its_bloat() {
    for before in [DENSE, ZEROES] {
        let mut program = Program::new();
        program.fill(0..100, before, FAST);
        let made = program.growth_actions(Action::Promote);
        program.fill(100..SIZE, SPARSE, [0.00004, 0.0017]);
        assert!(made > 50 && program.growth_actions(Action::Promote) < made + 12);
        program.sim.run(10.0);
        program.assert_holds_at_most(TOLERANCE);
    }
}

#[test]
fn sparse_growth_earns_nothing_and_costs_no_look() {
    let mut program = Program::new();
    program.fill(0..SIZE, (490, 490), FAST);
    assert_eq!((program.growth_actions(Action::Promote), program.sim.kernel.looks), (0, 0));
}

#[test]
fn growth_that_no_search_can_serve_is_seldom_searched() {
    let mut program = Program::new();
    program.fill(0..SIZE, (490, 490), [0.004; 2]);
    assert!(program.sim.kernel.scans < 80, "{}", program.sim.kernel.scans);
}

#[test]
fn a_heap_at_rest_with_room_to_grow_is_looked_at_briefly() {
    let mut program = Program::with(|_, _, process| {
        let regions =
            (0..SIZE).map(|it| if it / 50 == 3 { SimRegion::COLD } else { SimRegion::EMPTY });
        *process = SimProcess::new(regions.collect(), true);
    });
    program.sim.run(60.0);
    assert!((1..8).contains(&program.sim.kernel.looks), "{}", program.sim.kernel.looks);
    assert_eq!(program.growth_actions(Action::Promote), 0);
}

#[test]
fn case_40_buffers_that_live_for_milliseconds_cost_next_to_nothing() {
    let mut program = Program::new();
    for _ in 0..3000 {
        program.fill(0..12, DENSE, FAST);
        program.sim.change(program.id, 0..SIZE, |region| *region = SimRegion::EMPTY);
        program.own = Bytes::ZERO;
    }
    let (made, looks) = (program.growth_actions(Action::Promote), program.sim.kernel.looks);
    assert!(made < 100 && looks < 600, "{made} made, {looks} looks in {:?}", program.sim.now);
}

#[test]
fn every_guard_stops_the_lead() {
    type SetUp = fn(&mut Settings, &mut ProcessSettings, &mut SimProcess);
    let set_ups: [SetUp; _] = [
        |settings, _, _| settings.dry_run = true,
        |settings, _, _| settings.promotion.policy = PolicyChoice::Off,
        |settings, _, _| settings.promotion.fault = FaultChoice::Base,
        |settings, _, _| settings.promotion.max_huge = Bytes::mib(1000),
        |_, own, _| own.mode = Mode::Observe,
        |_, own, _| own.left_alone = true,
        |_, own, _| own.max_added_rss = AddedRss::Share(Share::NONE),
        |_, own, _| own.max_added_rss = AddedRss::Bytes(Bytes::mib(1)),
        |_, _, process| process.thp_disabled = true,
        |_, _, process| process.real_time = true,
        |_, _, process| {
            let shares = vec![NodeShare { node: Node(0), tables: 1, roots: 0, vcpus: 1 }];
            process.guest = Some(GuestCensus { shares, ..GuestCensus::default() });
        },
    ];
    let changes: [fn(&mut Sim); _] = [
        |sim| sim.send(Event::Paused(Pause::UntilResumed)),
        |sim| sim.kernel.cgroup_limit = Bytes::mib(700),
        |sim| sim.kernel.host_memory = Bytes::mib(700),
        |sim| sim.kernel.host_stall = Share::percent(50),
    ];
    let changed = changes.map(|change| {
        let mut program = Program::new();
        change(&mut program.sim);
        program
    });
    for (index, mut program) in set_ups.map(Program::with).into_iter().chain(changed).enumerate() {
        program.sim.run(1.0);
        program.fill(0..200, DENSE, FAST);
        assert_eq!(program.growth_actions(Action::Promote), 0, "guard {index}");
    }
}

#[test]
fn a_lead_ends_well_before_memory_or_the_budget_does() {
    let mut limited = Program::new();
    limited.sim.kernel.cgroup_limit = Bytes::gib(2);
    let budgeted = Program::with(|settings, _, _| settings.promotion.max_huge = Bytes::gib(2));
    for mut program in [limited, budgeted] {
        program.sim.run(1.0);
        program.fill(0..700, DENSE, FAST);
        assert!((300..=513).contains(&program.sim.huge(program.id)));
        assert_eq!(program.sim.resident(program.id), program.own);
    }
}

#[test]
fn a_fast_grower_that_may_have_no_lead_is_still_sampled_and_promoted() {
    let mut program = Program::with(|_, own, _| own.max_added_rss = AddedRss::Share(Share::NONE));
    program.fill(0..8, DENSE, FAST);
    program.sim.change(program.id, 0..8, |region| region.hot_pages = 512);
    program.fill(8..SIZE, DENSE, [0.005, 0.005]);
    assert_eq!(program.sim.huge(program.id), 8);
}

#[test]
fn fragmentation_is_tried_once_and_then_waited_out() {
    let mut program = Program::new();
    program.sim.kernel.is_fragmented = true;
    program.fill(0..500, DENSE, FAST);
    assert!((1..=8).contains(&program.growth_actions(Action::Promote)));
}

proptest! {
    #![proptest_config(crate::seeded(200))]

    #[test]
    fn any_growth_stays_within_the_cap_and_the_lead_and_ends_within_the_cap(
        phases in prop::collection::vec(
            (1..120usize, prop_oneof![Just(512), 1..=512u16], any::<bool>(), 0.0001..0.03f64, 0.0..1.5f64),
            1..8,
        ),
        is_downward in any::<bool>(),
    ) {
        let (mut program, mut start) = (Program::new(), 0);
        for (count, pages, is_zero, seconds, rest) in phases {
            let regions = (start..start + count).map(|it| if is_downward { SIZE - 1 - it } else { it });
            program.fill(regions, (pages, if is_zero { 0 } else { pages }), [seconds, seconds + 0.001]);
            program.sim.run(rest);
            start += count;
        }
        program.sim.run(15.0);
        program.assert_holds_at_most(TOLERANCE);
    }
}
