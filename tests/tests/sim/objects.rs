//! Shared memory and files. The simulated kernel panics at a request that is for private memory.

use hugepaged_policy::{
    AddedRss, Event, FaultChoice, Host, JobKind, JobRequest, Mode, Notice, Pause, PolicyChoice,
    ProcessSettings, Settings, State,
};
use hugepaged_tests::sim::{Memory, Sim, SimProcess, SimRegion};
use hugepaged_types::{Bytes, ObjectKind, ProcessId, Share};
use proptest::prelude::*;

use crate::{seeded, settings};

fn add(
    sim: &mut Sim,
    kind: ObjectKind,
    settings: ProcessSettings,
    regions: &[SimRegion],
) -> ProcessId {
    let mut object = SimProcess::new(regions.to_vec(), true);
    object.object = Some(kind);
    sim.admit(settings, object)
}

fn segment(sim: &mut Sim, regions: &[SimRegion]) -> ProcessId {
    add(sim, ObjectKind::SharedMemory, ProcessSettings::default(), regions)
}

#[test]
fn an_object_shares_the_budget_with_processes_and_frees_it_when_it_goes() {
    let mut sim = Sim::new(settings(PolicyChoice::Coverage, 40));
    let (object, process) =
        (segment(&mut sim, &[SimRegion::HOT; 50]), sim.spawn([SimRegion::HOT; 50]));
    sim.run(30.0);
    assert_eq!(sim.huge(object) + sim.huge(process), 40);
    assert!((19..=21).contains(&sim.huge(object)), "{}", sim.huge(object));
    sim.exit(object);
    sim.run(10.0);
    assert_eq!(sim.huge(process), 40);
}

#[test]
fn a_full_cgroup_stops_an_objects_promotion_and_splits_none_of_its_pages() {
    let mut sim = Sim::new(Settings::default());
    sim.kernel.cgroup_limit = Bytes::mib(42);
    let object = segment(&mut sim, &[[SimRegion::HOT; 10], [SimRegion::bloated(1); 10]].concat());
    sim.run(30.0);
    assert_eq!(
        (sim.huge(object), sim.bytes_in(object, State::MemoryPressure)),
        (10, Bytes::mib(20))
    );
}

#[test]
fn a_file_needs_heat_under_every_policy_and_is_not_sampled_during_reclaim() {
    let mut sim = Sim::new(settings(PolicyChoice::Sequential, 100));
    sim.send(Event::Host(Host {
        can_promote: true,
        clearing_deactivates: true,
        ..Host::default()
    }));
    sim.kernel.is_reclaiming = true;
    sim.run(1.0);
    let regions = [[SimRegion::HOT; 4], [SimRegion::COLD; 4]].concat();
    let file = add(&mut sim, ObjectKind::File, ProcessSettings::default(), &regions);
    sim.run(20.0);
    assert_eq!(
        (sim.kernel.regions_cleared, sim.bytes_in(file, State::HostSwapping)),
        (0, Bytes::mib(16))
    );
    sim.kernel.is_reclaiming = false;
    sim.run(20.0);
    assert_eq!((sim.huge(file), sim.bytes_in(file, State::Cold)), (4, Bytes::mib(8)));
}

#[test]
fn beside_the_shim_swapping_stops_the_sampling_of_objects_alone() {
    let mut sim = Sim::new(Settings::default());
    sim.send(Event::Host(Host {
        can_promote: true,
        can_override_thp: true,
        clearing_deactivates: true,
        clearing_is_harmful: true,
        ..Host::default()
    }));
    let process = sim.spawn([SimRegion::HOT; 10]);
    let object = segment(&mut sim, &[SimRegion::HOT; 4]);
    sim.run(30.0);
    assert_eq!((sim.huge(process), sim.bytes_in(object, State::HostSwapping)), (10, Bytes::mib(8)));
}

#[test]
fn remapping_heeds_the_guards_and_backs_off_where_it_fails() {
    let mut left_behind = SimRegion::bloated(512);
    left_behind.is_pte_mapped = true;
    let mut sim = Sim::new(Settings::default());
    let observed = ProcessSettings { mode: Mode::Observe, ..ProcessSettings::default() };
    add(&mut sim, ObjectKind::SharedMemory, observed, &[left_behind; 40]);
    sim.send(Event::Paused(Pause::UntilResumed));
    let object = segment(&mut sim, &[left_behind; 40]);
    sim.run(20.0);
    assert_eq!(sim.kernel.remaps, 0);
    sim.send(Event::Paused(Pause::No));
    sim.run(20.0);
    assert!(sim.regions(object).iter().all(|region| !region.is_pte_mapped));
    assert_eq!(sim.kernel.remaps, 3);

    sim.change(object, 0..40, |region| (region.is_pte_mapped, region.pinned) = (true, true));
    sim.run(600.0);
    assert!((4..20).contains(&sim.kernel.remaps), "{}", sim.kernel.remaps);
}

proptest! {
    #![proptest_config(seeded(40))]

    #[test]
    fn no_setting_and_no_job_fills_a_hole_of_shared_memory(
        shapes in prop::collection::vec((prop::sample::select(vec![1, 470, 511, 512, 512]), any::<bool>(), any::<bool>()), 1..40),
        policy in prop::sample::select(vec![PolicyChoice::Auto, PolicyChoice::Sequential, PolicyChoice::Off]),
    ) {
        let mut settings = settings(policy, 1000);
        settings.promotion.fault = FaultChoice::Huge;
        (settings.gigantic.enabled, settings.coalesce.enabled) = (true, true);
        let mut sim = Sim::on_shim(settings, Memory::default());
        let eager = ProcessSettings {
            min_resident: Share::NONE,
            max_added_rss: AddedRss::Bytes(Bytes::UNLIMITED),
            ..ProcessSettings::default()
        };
        let region = |&(resident, is_hot, is_huge): &(u16, bool, bool)| match is_huge {
            true => SimRegion::bloated(resident),
            false => SimRegion::new(resident, if is_hot { resident } else { 0 }),
        };
        let regions: Vec<_> = shapes.iter().map(region).collect();
        let object = add(&mut sim, ObjectKind::SharedMemory, eager, &regions);
        let before = sim.resident(object);
        sim.run(10.0);
        let job = JobRequest { kind: JobKind::Promote, processes: vec![object], max: Bytes::UNLIMITED, dry_run: false };
        sim.send(Event::StartJob(job));
        sim.send(Event::EstimateBenefit(vec![object]));
        sim.run(10.0);
        let has_ended = |(_, notice): &(_, Notice)| matches!(notice, Notice::Job(it) if it.end == Some(Ok(())));
        prop_assert!(sim.notices.iter().any(has_ended));
        prop_assert_eq!(sim.resident(object), before);
        prop_assert_eq!(sim.huge(object), regions.iter().filter(|it| it.resident == 512).count());
    }
}
