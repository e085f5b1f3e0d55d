//! The guards hold whoever asks for a promotion or a split.

use std::collections::BTreeSet;
use std::ops::Range;

use fastrand::Rng;
use hugepaged_policy::{
    Action, AddedRss, Cause, CompactionRequest, Event, Host, JobKind, JobRequest, Mode, Notice,
    Pause, PolicyChoice, ProcessSettings, Settings,
};
use hugepaged_tests::sim::{Memory, Sim, SimProcess, SimRegion};
use hugepaged_types::{
    Bytes, GuestBlock, GuestCensus, Named, Node, NodeShare, ProcessId, Share, WalkUnit,
};

const SEEDS: u64 = 390;
/// These seeds favour 1 GiB pages, which chance alone hardly ever makes.
const GIGANTIC_SEEDS: Range<u64> = 300..330;
/// With these, each process grows into this many empty regions, on a stock kernel.
const GROWING_SEEDS: Range<u64> = 330..SEEDS;
const GROWTH: usize = 200;
const LEAD: Bytes = Bytes::mib(16);
const STEPS: usize = 25;

fn one_in(count: u8, random: &mut Rng) -> bool {
    random.u8(..count) == 0
}

fn random_region(random: &mut Rng) -> SimRegion {
    let resident = if random.bool() { 512 } else { random.u16(400..=512) };
    let mut region = match random.u8(..8) {
        0 => SimRegion::bloated(random.u16(1..=512)),
        1 => SimRegion::new(random.u16(1..400), 1),
        2 => SimRegion::new(resident, 0),
        _ => SimRegion::new(resident, random.u16(..=resident)),
    };
    match random.u8(..20) {
        0 => region.shared = true,
        1 => region.pinned = true,
        2 if !region.huge => region.lazy_free = 1,
        3 if region.resident < 512 => region.remnant = true,
        _ => {}
    }
    region
}

fn random_settings(random: &mut Rng) -> Settings {
    use PolicyChoice::{Auto, Coverage, MmuOverhead, Off, Sequential};
    let policy = random.choice([Auto, Auto, Coverage, MmuOverhead, Sequential, Off]).unwrap();
    let budget = if random.bool() { random.u64(..60) } else { random.u64(500..700) };
    let mut settings = crate::settings(policy, budget);
    settings.gigantic.enabled = random.bool();
    settings.coalesce.enabled = one_in(4, random);
    settings.dry_run = one_in(8, random);
    settings
}

struct Subject {
    id: ProcessId,
    settings: ProcessSettings,
    /// With the regions that it has filled since.
    at_start: Vec<SimRegion>,
    unfilled: Range<usize>,
}

struct Scenario {
    sim: Sim,
    settings: Settings,
    subjects: Vec<Subject>,
    is_paused: bool,
    random: Rng,
}

impl Scenario {
    fn new(seed: u64) -> Self {
        let mut random = Rng::with_seed(seed);
        let mut settings = random_settings(&mut random);
        let (is_gigantic, grows) = (GIGANTIC_SEEDS.contains(&seed), GROWING_SEEDS.contains(&seed));
        if is_gigantic {
            settings.gigantic.enabled = true;
            settings.promotion.max_huge = Bytes::gib(4);
            settings.promotion.bytes_per_second = Bytes::mib(256);
        }
        let mut sim = Sim::new(settings.clone());
        let has_shim = (random.bool() || is_gigantic) && !grows;
        sim.kernel.memory = Memory::new(&[0; 4]);
        sim.kernel.pmu = one_in(3, &mut random).then_some(WalkUnit::Cycles);
        sim.send(Event::Host(Host {
            can_promote: true,
            splitting_frees: true,
            can_override_thp: has_shim,
            can_reserve: has_shim,
            can_move: has_shim,
            can_migrate_tables: has_shim,
            can_replicate: has_shim,
            has_gigantic_pages: has_shim,
            has_guest_calls: has_shim,
            can_prefault: grows,
            ..Host::default()
        }));
        let mut scenario = Self { sim, settings, subjects: Vec::new(), is_paused: false, random };
        for _ in 0..scenario.random.u8(1..=3) {
            scenario.spawn(is_gigantic, if grows { GROWTH } else { 0 });
        }
        scenario
    }

    fn spawn(&mut self, has_gigabyte: bool, empty: usize) {
        let random = &mut self.random;
        let mut regions =
            vec![SimRegion::HOT; if one_in(5, random) || has_gigabyte { 512 } else { 0 }];
        regions.extend((0..random.u8(1..40)).map(|_| random_region(random)));
        let unfilled = regions.len()..regions.len() + empty;
        regions.resize(unfilled.end, SimRegion::EMPTY);
        let settings = ProcessSettings {
            mode: if one_in(5, random) { Mode::Observe } else { Mode::Manage },
            max_added_rss: AddedRss::Share(Share::percent(random.u32(..10))),
            replicates_tables: one_in(4, random),
            ..ProcessSettings::default()
        };
        let mut process = SimProcess::new(regions.clone(), random.bool());
        process.thp_disabled = one_in(8, random);
        process.real_time = one_in(8, random);
        let shares = vec![NodeShare { node: Node(0), tables: 1, roots: 0, vcpus: 1 }];
        process.guest = one_in(3, random).then(|| GuestCensus { shares, ..GuestCensus::default() });
        let id = self.sim.admit(settings.clone(), process);
        self.subjects.push(Subject { id, settings, at_start: regions, unfilled });
    }

    /// Has an operator, a guest, the host or a process do something.
    fn disturb(&mut self) {
        let Self { sim, random, .. } = self;
        let Subject { id, ref at_start, .. } = *random.choice(&self.subjects).unwrap();
        let index = random.usize(..at_start.len());
        match random.u8(..12) {
            0..=2 => {
                let kinds = [JobKind::Promote, JobKind::Demote, JobKind::SplitUnderused];
                sim.send(Event::StartJob(JobRequest {
                    kind: random.choice(kinds).unwrap(),
                    processes: vec![id],
                    max: Bytes::regions(random.u64(1..40)),
                    dry_run: one_in(4, random),
                }));
            }
            3 | 4 => sim.send(Event::GuestTables(id, vec![GuestBlock(index.try_into().unwrap())])),
            5 => {
                self.is_paused = !self.is_paused && random.bool();
                let pause = if self.is_paused { Pause::UntilResumed } else { Pause::No };
                sim.send(Event::Paused(pause));
            }
            6 => sim.kernel.host_stall = Share::percent(if one_in(3, random) { 50 } else { 0 }),
            7 => sim.kernel.cgroup_limit = Bytes::mib(if one_in(3, random) { 64 } else { 8192 }),
            8 => sim.kernel.is_fragmented = one_in(3, random),
            9 => sim.send(Event::EstimateBenefit(vec![id])),
            10 if one_in(4, random) => sim.send(Event::StartCompaction(CompactionRequest {
                gigabytes: Some(1),
                ..CompactionRequest::default()
            })),
            _ => {
                let is_hot = random.bool();
                sim.change(id, index..at_start.len(), |region| {
                    region.hot_pages = if is_hot { region.resident } else { 0 };
                });
            }
        }
    }

    /// Has each process fill its next few empty regions.
    fn grow(&mut self) {
        for Subject { id, at_start, unfilled, .. } in &mut self.subjects {
            for index in unfilled.take(GROWTH / STEPS) {
                self.sim.change(*id, index..index + 1, |region| _ = region.fill(512, 512));
                at_start[index] = SimRegion::COLD;
                self.sim.send(Event::Resized(*id));
                self.sim.run(0.03);
            }
        }
    }

    fn page_sizes(&self) -> Vec<(bool, bool, bool)> {
        let regions = self.subjects.iter().flat_map(|subject| self.sim.regions(subject.id));
        regions.map(|region| (region.huge, region.gigantic, region.remnant)).collect()
    }

    fn managed_huge(&self) -> Bytes {
        let managed = self.subjects.iter().filter(|it| it.settings.mode == Mode::Manage);
        managed.map(|subject| Bytes::regions(self.sim.huge(subject.id) as u64)).sum()
    }

    fn step(&mut self) {
        let (sizes, huge) = (self.page_sizes(), self.managed_huge());
        self.disturb();
        self.grow();
        self.sim.run(self.random.f64() * 4.0);
        if self.is_paused || self.settings.dry_run {
            assert!(self.page_sizes() == sizes, "a page has changed in a pause or a dry run");
        }
        assert!(self.managed_huge() <= huge.max(self.settings.promotion.max_huge));
        for Subject { id, settings, at_start, unfilled } in &self.subjects {
            let AddedRss::Share(share) = settings.max_added_rss else { unreachable!() };
            let own: Bytes = at_start.iter().map(|region| Bytes::pages(region.resident)).sum();
            let lead = if unfilled.is_empty() { Bytes::ZERO } else { LEAD };
            assert!(self.sim.resident(*id) <= own + share.of(own) + lead, "past max_added_rss");
        }
    }

    /// Checks each promotion and split that was tried, and returns the causes of those that worked.
    fn check_actions(&self) -> BTreeSet<(Action, &'static str)> {
        let mut seen = BTreeSet::new();
        for (_, notice) in &self.sim.notices {
            let &Notice::Acted { process, action, cause, result } = notice else { continue };
            let subject = self.subjects.iter().find(|it| it.id == process).unwrap();
            let region = subject.at_start[usize::try_from(result.region.0).unwrap()];
            let process = &self.sim.kernel.processes[&process];
            assert!(!process.real_time && !region.shared, "{notice:?}");
            assert!(subject.settings.mode == Mode::Manage || cause == Cause::Operator);
            if action == Action::Promote {
                assert!(!process.thp_disabled && region.lazy_free == 0, "{notice:?}");
                let is_dense = region.resident >= subject.settings.min_resident.of_region();
                assert!(is_dense || process.guest.is_some(), "{notice:?}");
            }
            if result.outcome.is_ok() {
                seen.insert((action, cause.name()));
            }
        }
        seen
    }
}

#[test]
fn no_requester_gets_past_a_guard() {
    let mut seen = BTreeSet::new();
    for seed in 0..SEEDS {
        println!("seed {seed}");
        let mut scenario = Scenario::new(seed);
        (0..STEPS).for_each(|_| scenario.step());
        seen.append(&mut scenario.check_actions());
    }
    let causes = |wanted| Vec::from_iter(seen.iter().filter(|it| it.0 == wanted).map(|it| it.1));
    assert_eq!(
        causes(Action::Promote),
        [
            "coverage",
            "gigantic",
            "growth",
            "guest-tables",
            "mmu-overhead",
            "operator",
            "sequential"
        ]
    );
    let splits = ["bloat", "cold", "fairness", "growth", "operator", "released"];
    assert_eq!(causes(Action::Demote), splits);
}
