//! Huge pages at first touch, and the zeroed reserve that serves them.

use hugepaged_policy::{AddedRss, Event, FaultChoice, ProcessSettings, Settings};
use hugepaged_tests::sim::{Memory, Sim, SimRegion};
use hugepaged_types::{Bytes, FaultSize, GigabyteId, ProcessId, Share};
use proptest::prelude::*;

struct Grower {
    sim: Sim,
    id: ProcessId,
    top: usize,
}

impl Grower {
    /// With no cap on added RSS, so that every fault is granted.
    fn new(settings: Settings) -> Self {
        Self::capped(settings, AddedRss::Bytes(Bytes::UNLIMITED))
    }

    fn capped(settings: Settings, max_added_rss: AddedRss) -> Self {
        let mut sim = Sim::on_shim(settings, Memory::new(&[0; 8]));
        let limits = ProcessSettings { max_added_rss, ..Default::default() };
        let id = sim.spawn_with(limits, false, [SimRegion::new(0, 0); 4096]);
        sim.run(1.0);
        Self { sim, id, top: 0 }
    }

    fn fault(&self) -> Option<FaultSize> {
        self.sim.kernel.processes[&self.id].governance.fault
    }

    /// What it holds beyond its data and this share of that.
    fn excess(&self, cap: Share) -> Bytes {
        let own: Bytes = self.sim.regions(self.id).iter().map(|it| Bytes::pages(it.data)).sum();
        self.sim.resident(self.id).saturating_sub(own + cap.of(own))
    }

    /// Writes `data` pages of the next region, and returns whether that took a huge fault.
    fn touch(&mut self, data: u16) -> bool {
        let huge = self.sim.kernel.processes.get_mut(&self.id).unwrap().grant_fault();
        let new = if huge { SimRegion::bloated(data) } else { SimRegion::new(data, 0) };
        self.sim.change(self.id, self.top..self.top + 1, |region| *region = new);
        self.top += 1;
        huge
    }

    /// Writes `data` pages of each of so many regions in each tenth of a second.
    fn grow(&mut self, seconds: usize, regions: usize, data: u16) {
        for _ in 0..seconds * 10 {
            (0..regions).for_each(|_| _ = self.touch(data));
            self.sim.send(Event::Resized(self.id));
            self.sim.run(0.1);
        }
    }
}

#[test]
fn dense_growth_earns_a_grant_and_a_reserve_that_end_with_it() {
    let mut grower = Grower::new(Settings::default());
    grower.grow(5, 5, 512);
    assert_eq!(grower.fault(), Some(FaultSize::Huge));
    let loose = grower.sim.kernel.memory.loose;
    assert!(
        (100..=200).contains(&loose.zeroed) && loose.held <= 200,
        "two to four seconds' worth: {loose:?}"
    );
    grower.sim.run(65.0);
    assert_eq!((grower.fault(), grower.sim.kernel.memory.held()), (None, Bytes::ZERO));
}

#[test]
fn sparse_growth_earns_none_and_nor_does_any_near_the_end_of_a_budget() {
    let mut tight = Settings::default();
    tight.promotion.max_huge = Bytes::mib(512);
    for (settings, data) in [(Settings::default(), 480), (tight, 512)] {
        let mut grower = Grower::new(settings);
        grower.grow(10, 5, data);
        assert_eq!((grower.sim.huge(grower.id), grower.sim.kernel.memory.zeroed), (0, Bytes::ZERO));
    }
}

#[test]
fn bloat_ends_the_grant_and_is_taken_back() {
    let mut grower = Grower::new(Settings::default());
    grower.grow(3, 5, 512);
    assert_eq!(grower.fault(), Some(FaultSize::Huge));
    grower.grow(3, 5, 8);
    assert_eq!(grower.fault(), None);
    grower.grow(5, 5, 512);
    assert_eq!(grower.fault(), None, "it is not trusted again at once");
    // As from a fault that came just before the grant ended, and that no scan had seen by then.
    grower.sim.change(grower.id, 4000..4001, |region| *region = SimRegion::bloated(8));
    grower.sim.run(10.0);
    assert_eq!(grower.sim.resident(grower.id), Bytes::pages(400 * 512 + 151 * 8u64));
}

#[test]
fn pressure_ends_the_grant_and_empties_the_reserve() {
    let mut grower = Grower::new(Settings::default());
    grower.grow(3, 5, 512);
    grower.sim.kernel.host_memory = Bytes::mib(500);
    grower.grow(1, 5, 512);
    assert_ne!(grower.fault(), Some(FaultSize::Huge));
    assert_eq!(grower.sim.kernel.memory.held(), Bytes::ZERO);
}

#[test]
fn auto_grants_gigabytes_only_when_enabled_and_after_one_was_filled() {
    for (enabled, last) in [(true, FaultSize::Gigantic), (false, FaultSize::Huge)] {
        let mut settings = Settings::default();
        settings.gigantic.enabled = enabled;
        let mut grower = Grower::new(settings);
        grower.grow(4, 10, 512);
        assert_eq!(grower.fault(), Some(FaultSize::Huge));
        grower.grow(3, 10, 512);
        assert_eq!(grower.fault(), Some(last));
    }
}

#[test]
fn a_spare_gigabyte_is_zeroed_at_the_rate_and_replaced_when_taken() {
    let mut settings = Settings::default();
    settings.promotion.fault = FaultChoice::Gigantic;
    settings.promotion.zeroed_per_second = Bytes::mib(128);
    let Grower { mut sim, .. } = Grower::new(settings.clone());
    sim.run(3.0);
    assert!((Bytes::mib(384)..=Bytes::mib(544)).contains(&sim.kernel.memory.zeroed));
    for zeroed_per_second in [Bytes::kib(64), Bytes::gib(1)] {
        settings.promotion.zeroed_per_second = zeroed_per_second;
        sim.send(Event::Configured { settings: settings.clone(), processes: Vec::new() });
        sim.run(2.0);
    }
    assert_eq!(
        (sim.kernel.memory.held(), sim.kernel.memory.zeroed),
        (Bytes::gib(1), Bytes::gib(1))
    );
    for block in sim.kernel.memory.gigabyte(GigabyteId(0)) {
        assert!(std::mem::take(&mut block.zeroed));
        (block.held, block.movable) = (false, 512);
    }
    sim.run(60.0);
    assert_eq!(
        (sim.kernel.memory.held(), sim.kernel.memory.zeroed),
        (Bytes::gib(1), Bytes::gib(2))
    );
}

#[test]
fn the_limit_on_faults_rises_as_the_granted_pages_prove_full() {
    let mut grower = Grower::capped(Settings::default(), ProcessSettings::default().max_added_rss);
    grower.grow(30, 10, 512);
    let granted = Bytes::regions(grower.sim.kernel.processes[&grower.id].faults_granted);
    let cap = Share::percent(2).of(grower.sim.resident(grower.id));
    assert!(granted > cap * 3, "{granted} under a cap of {cap}");
}

#[test]
fn case_39_most_of_a_steady_fill_takes_huge_faults() {
    // The seconds that a region takes with one fault and with 512, and the most that may take 512.
    for (on_huge, on_base, most) in [(0.0006, 0.0017, 256), (0.002, 0.004, 64), (0.02, 0.02, 20)] {
        let mut grower =
            Grower::capped(Settings::default(), ProcessSettings::default().max_added_rss);
        let mut base_regions = 0;
        for index in 0..1024 {
            let is_huge = grower.touch(512);
            base_regions += u32::from(!is_huge);
            if index % 16 == 0 {
                grower.sim.send(Event::Resized(grower.id));
            }
            grower.sim.run(if is_huge { on_huge } else { on_base });
        }
        assert!(base_regions <= most, "{base_regions} at {on_huge} s");
    }
}

#[test]
fn huge_pages_that_only_moved_do_not_pass_for_granted_faults_that_proved_full() {
    for moved in 64..=100 {
        let mut grower =
            Grower::capped(Settings::default(), ProcessSettings::default().max_added_rss);
        grower.grow(3, 5, 512);
        grower.sim.run(1.0);
        (0..16).for_each(|_| _ = grower.touch(1));
        grower.sim.change(grower.id, 150 - moved..150, |region| *region = SimRegion::new(0, 0));
        grower
            .sim
            .change(grower.id, 2000..2000 + moved, |region| *region = SimRegion::bloated(512));
        grower.sim.send(Event::Resized(grower.id));
        assert!(grower.excess(Share::percent(2)) > Bytes::mib(8));
        grower.sim.run(10.0);
        assert!(grower.excess(Share::percent(2)) <= Bytes::mib(1), "{moved} moved");
    }
}

#[test]
fn growth_in_locked_memory_ends_the_grant_for_good() {
    let mut grower = Grower::new(Settings::default());
    grower.grow(3, 5, 512);
    assert_eq!(grower.fault(), Some(FaultSize::Huge));
    grower.sim.change(grower.id, 2000..2001, |region| {
        *region = SimRegion::bloated(1);
        region.locked = true;
    });
    grower.grow(3, 5, 512);
    assert_eq!(grower.fault(), None);
}

proptest! {
    #![proptest_config(crate::seeded(48))]

    #[test]
    fn granted_faults_never_take_a_process_past_its_cap_and_its_lead(
        (cap, lead) in prop_oneof![Just((1, Bytes::ZERO)), Just((2, Bytes::mib(16)))],
        spurts in prop::collection::vec((1..3usize, 1..12usize, prop_oneof![Just(512), 470..512u16, 1..512u16]), 1..12),
    ) {
        let cap = Share::percent(cap);
        let mut grower = Grower::capped(Settings::default(), AddedRss::Share(cap));
        grower.grow(5, 20, 512);
        for (seconds, regions, data) in spurts {
            grower.grow(seconds, regions, data);
            prop_assert!(grower.excess(cap) <= lead, "{}", grower.excess(cap));
        }
        grower.sim.run(10.0);
        prop_assert!(grower.excess(cap) <= lead.min(Bytes::mib(1)), "{}", grower.excess(cap));
    }
}
