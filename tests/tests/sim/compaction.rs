//! `hugepagectl compact`.

use hugepaged_policy::{Blocker, CompactionProgress, CompactionRequest, Event, Notice, Settings};
use hugepaged_tests::sim::{Memory, Sim};
use hugepaged_types::{Bytes, GigabyteId, Refusal};

fn start(sim: &mut Sim, gigabytes: u32, dry_run: bool) {
    let order = CompactionRequest { gigabytes: Some(gigabytes), dry_run, ..Default::default() };
    sim.send(Event::StartCompaction(order));
}

fn outcome(sim: &mut Sim) -> CompactionProgress {
    sim.run(10.0);
    assert_eq!(sim.kernel.memory.held(), Bytes::ZERO);
    match sim.notices.pop() {
        Some((_, Notice::Compaction(progress))) if progress.end.is_some() => progress,
        other => panic!("{other:?}"),
    }
}

#[test]
fn case_22_four_of_eight_and_what_blocks_the_rest() {
    let mut sim = Sim::on_shim(Settings::default(), Memory::new(&[8, 8, 64, 128, 256, 400, 400]));
    sim.kernel.memory.blocks[0].unmovable = 1;
    sim.kernel.memory.blocks[512].pinned = true;
    start(&mut sim, 8, false);
    let progress = outcome(&mut sim);
    assert_eq!(progress.made, [2, 3, 4, 5].map(GigabyteId));
    assert_eq!(progress.copied, sim.kernel.memory.copied);
    let blockers =
        [(0, Blocker::Unmovable), (1, Blocker::Failed(Refusal::Pinned)), (6, Blocker::NoRoom)];
    assert_eq!(progress.blocked, blockers.map(|(id, blocker)| (GigabyteId(id), blocker)).into());
}

#[test]
fn a_dry_run_foretells_the_real_one() {
    let mut sim = Sim::on_shim(Settings::default(), Memory::new(&[300, 20, 100, 50, 400]));
    start(&mut sim, 2, true);
    let foretold = outcome(&mut sim);
    assert_eq!((foretold.copied, sim.kernel.memory.copied), (Bytes::mib(140), Bytes::ZERO));
    start(&mut sim, 2, false);
    assert_eq!(outcome(&mut sim), foretold);
}

#[test]
fn what_pressure_takes_back_is_not_counted_and_a_cancelled_run_keeps_nothing() {
    let mut sim = Sim::on_shim(Settings::default(), Memory::new(&[0, 250, 250]));
    start(&mut sim, 2, false);
    sim.run(0.2);
    sim.kernel.memory.blocks[5].held = false;
    assert_eq!(outcome(&mut sim).made, [GigabyteId(1)]);

    sim.kernel.memory = Memory::new(&[0, 250, 250]);
    start(&mut sim, 2, false);
    sim.run(0.2);
    sim.send(Event::CancelJob);
    assert_eq!(outcome(&mut sim).end, Some(Err("it was cancelled")));
}
