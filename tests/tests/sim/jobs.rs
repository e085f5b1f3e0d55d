//! An operator's orders, where processes exit or hang.

use hugepaged_policy::{
    Event, JobKind, JobProgress, JobRequest, Mode, Notice, PolicyChoice, ProcessSettings,
};
use hugepaged_tests::sim::{Sim, SimRegion};
use hugepaged_types::{Bytes, ProcessId};

use crate::settings;

fn promote(sim: &mut Sim, processes: &[ProcessId]) {
    let order = JobRequest {
        kind: JobKind::Promote,
        processes: processes.to_vec(),
        max: Bytes::UNLIMITED,
        dry_run: false,
    };
    sim.send(Event::StartJob(order));
}

fn end(sim: &Sim) -> Option<Result<(), &'static str>> {
    sim.notices.iter().find_map(|(_, notice)| {
        if let Notice::Job(JobProgress { end, .. }) = notice { *end } else { None }
    })
}

#[test]
fn observed_processes_are_held_to_the_budget_and_one_that_exits_stops_no_other() {
    let mut sim = Sim::new(settings(PolicyChoice::Auto, 150));
    let observed = ProcessSettings { mode: Mode::Observe, ..Default::default() };
    let unit = [(); 3].map(|()| sim.spawn_with(observed.clone(), false, [SimRegion::COLD; 100]));
    sim.run(1.0);
    promote(&mut sim, &unit);
    sim.exit(unit[0]);
    sim.run(5.0);
    assert_eq!((sim.huge(unit[1]), sim.huge(unit[2]), end(&sim)), (100, 50, Some(Ok(()))));
}

#[test]
fn a_job_that_has_stopped_does_nothing_later() {
    let mut slow = settings(PolicyChoice::Off, 1000);
    slow.promotion.bytes_per_second = Bytes::REGION;
    let mut sim = Sim::new(slow);
    let id = sim.spawn([SimRegion::COLD; 100]);
    promote(&mut sim, &[id]);
    sim.run(1.5);
    sim.kernel.processes.get_mut(&id).unwrap().hangs = true;
    sim.run(20.0);
    assert_eq!(end(&sim), Some(Err("a kernel call on a process hangs")));
    let when_stopped = sim.huge(id);
    sim.run(4000.0);
    assert_eq!(sim.huge(id), when_stopped);
}

#[test]
fn a_region_that_is_unfit_anyway_is_not_blamed_on_a_spent_budget() {
    let mut sim = Sim::new(settings(PolicyChoice::Off, 3));
    let id = sim.spawn([&[SimRegion::COLD; 8][..], &[SimRegion::new(2, 0)]].concat());
    sim.run(2.0);
    promote(&mut sim, &[id]);
    sim.run(2.0);
    let skipped = sim.notices.iter().rev().find_map(|(_, notice)| match notice {
        Notice::Job(progress) => Some(Vec::from_iter(progress.skipped.clone())),
        _ => None,
    });
    assert_eq!(skipped.unwrap(), [("max-huge", Bytes::mib(10)), ("sparse", Bytes::kib(8))]);
}
