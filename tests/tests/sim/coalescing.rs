//! Making mappings physically contiguous.

use hugepaged_policy::{Blocker, CompactionRequest, Event, Notice, Pause, Settings};
use hugepaged_tests::sim::{Memory, Sim, SimRegion};
use hugepaged_types::{Block, Bytes, GigabyteId, MoveResult, ProcessId};

fn enabled() -> Settings {
    let mut settings = Settings::default();
    settings.coalesce.enabled = true;
    settings
}

fn lying_in(sim: &mut Sim, blocks: &[u64]) -> ProcessId {
    sim.spawn(
        blocks
            .iter()
            .map(|&block| {
                let mut region = SimRegion::COLD;
                region.block = Some(Block(block));
                region
            })
            .collect::<Vec<_>>(),
    )
}

fn blocks(sim: &Sim, id: ProcessId) -> Vec<u64> {
    sim.regions(id).iter().filter_map(|region| Some(region.block?.0)).collect()
}

fn runs(sim: &Sim, id: ProcessId) -> u64 {
    sim.engine.report().process(id).unwrap().contiguity.unwrap().runs
}

fn total(sim: &Sim, pages: fn(&MoveResult) -> u16) -> u64 {
    let of = |(_, notice): &(_, Notice)| match notice {
        Notice::Moved { result, .. } => u64::from(pages(result)),
        _ => 0,
    };
    sim.notices.iter().map(of).sum::<u64>() / 512
}

#[test]
fn figure_6_free_frames_are_moved_into_and_used_ones_exchanged() {
    let mut sim = Sim::on_shim(enabled(), Memory::new(&[0]));
    sim.kernel.memory.blocks.iter_mut().for_each(|block| block.unmovable = 1);
    for block in 4..8 {
        sim.kernel.memory.blocks[block].unmovable = 0;
    }
    // V0 to V3 lie in P2, P9, P7 and P3. P4 is free, and P5 and P6 are another mapping's.
    [5, 6].into_iter().for_each(|block| sim.kernel.memory.blocks[block].movable = 512);
    let id = lying_in(&mut sim, &[2, 9, 7, 3]);
    sim.run(20.0);
    assert_eq!((blocks(&sim, id), runs(&sim, id)), (vec![4, 5, 6, 7], 1));
    assert_eq!((total(&sim, |r| r.moved), total(&sim, |r| r.exchanged)), (1, 3));
}

#[test]
fn a_shuffled_mapping_moves_little_more_than_once_and_then_rests() {
    let mut sim = Sim::on_shim(enabled(), Memory::new(&[0]));
    let mut shuffled: Vec<u64> = (0..512).collect();
    fastrand::Rng::with_seed(1).shuffle(&mut shuffled);
    let id = lying_in(&mut sim, &shuffled[..300]);
    sim.run(30.0);
    assert_eq!(runs(&sim, id), 1);
    let moves = |sim: &Sim| total(sim, |r| r.moved + r.exchanged + r.displaced);
    assert!((290..=330).contains(&moves(&sim)), "{}", moves(&sim));
    let settled = sim.notices.len();
    sim.run(3600.0);
    assert_eq!(sim.notices.len(), settled);
}

#[test]
fn a_cycle_of_its_own_pages_is_broken_by_exchange() {
    let mut sim = Sim::on_shim(enabled(), Memory::new(&[0]));
    let id = lying_in(&mut sim, &[0, 1, 2, 4, 5, 3]);
    sim.run(20.0);
    assert_eq!((blocks(&sim, id), total(&sim, |r| r.displaced)), ((0..6).collect(), 2));
}

#[test]
fn pinned_pages_are_retried_and_shared_ones_and_short_lives_skipped() {
    let mut sim = Sim::on_shim(enabled(), Memory::new(&[0]));
    let id = sim.spawn([SimRegion::COLD; 20]);
    sim.change(id, 3..4, |region| region.pinned = true);
    sim.change(id, 7..8, |region| region.shared = true);
    sim.run(2.5);
    assert_eq!(sim.kernel.memory.copied, Bytes::ZERO);
    sim.run(600.0);
    assert_eq!(blocks(&sim, id).len(), 18);
    assert!(total(&sim, |r| r.pinned) < 20);
    sim.change(id, 3..4, |region| region.pinned = false);
    sim.run(70.0);
    assert_eq!(blocks(&sim, id).len(), 19);
}

#[test]
fn growth_is_followed_and_the_smaller_neighbour_makes_way() {
    let mut sim = Sim::on_shim(enabled(), Memory::new(&[0]));
    let grower = sim.spawn([[SimRegion::COLD; 40], [SimRegion::new(0, 0); 40]].concat());
    sim.run(10.0);
    let neighbour = sim.spawn([SimRegion::COLD; 30]);
    sim.run(10.0);
    assert_eq!(blocks(&sim, neighbour), (40..70).collect::<Vec<_>>());
    sim.change(grower, 40..80, |region| *region = SimRegion::COLD);
    sim.run(20.0);
    assert_eq!(
        [blocks(&sim, grower), blocks(&sim, neighbour)].concat(),
        (0..110).collect::<Vec<_>>()
    );
}

#[test]
fn the_rate_a_pause_and_a_dry_run_are_obeyed() {
    let mut settings = enabled();
    settings.coalesce.bytes_per_second = Bytes::mib(16);
    let mut sim = Sim::on_shim(settings.clone(), Memory::new(&[0]));
    sim.spawn([SimRegion::COLD; 400]);
    sim.run(13.0);
    let copied = sim.kernel.memory.copied;
    assert!((Bytes::mib(128)..=Bytes::mib(176)).contains(&copied), "{copied}");
    sim.send(Event::Paused(Pause::UntilResumed));
    sim.run(60.0);
    assert_eq!(sim.kernel.memory.copied, copied);

    let mut sim = Sim::on_shim(Settings { dry_run: true, ..settings }, Memory::new(&[0]));
    let id = sim.spawn([SimRegion::COLD; 400]);
    sim.run(60.0);
    assert_eq!(sim.kernel.memory.copied, Bytes::ZERO);
    sim.change(id, 100..400, |region| region.resident = 0);
    sim.run(20.0);
    assert_eq!(runs(&sim, id), 100, "it is still measured");
}

#[test]
fn a_coalesced_gigabyte_that_turns_hot_becomes_one_page_with_no_copy() {
    let mut settings = enabled();
    settings.gigantic.enabled = true;
    let mut sim = Sim::on_shim(settings, Memory::new(&[0; 4]));
    let id = sim.spawn([SimRegion::COLD; 520]);
    sim.run(30.0);
    sim.change(id, 0..520, |region| region.hot_pages = 512);
    sim.run(30.0);
    assert_eq!((sim.gigantic(id), sim.huge(id), runs(&sim, id)), (1, 520, 1));
    assert_eq!(sim.kernel.memory.copied, Bytes::regions(520u64));
}

#[test]
fn compaction_and_coalescing_do_not_undo_each_other() {
    let mut sim = Sim::on_shim(enabled(), Memory::new(&[0, 100, 200, 300]));
    let first = sim.spawn([SimRegion::COLD; 20]);
    sim.run(10.0);
    sim.send(Event::StartCompaction(CompactionRequest::default()));
    sim.run(10.0);
    let Some((_, Notice::Compaction(progress))) = sim.notices.last() else { panic!() };
    assert_eq!(progress.made, [1, 2].map(GigabyteId));
    assert_eq!(progress.blocked[&GigabyteId(0)], Blocker::Anchored);
    let second = sim.spawn([SimRegion::COLD; 500]);
    sim.run(30.0);
    assert_eq!((blocks(&sim, first)[0], blocks(&sim, second)[0]), (0, 1536));
}

#[test]
fn a_gigantic_page_that_was_built_away_from_its_anchor_stays() {
    let mut settings = enabled();
    settings.gigantic.enabled = true;
    settings.promotion.bytes_per_second = Bytes::mib(128);
    let mut sim = Sim::on_shim(settings, Memory::new(&[0; 4]));
    let id = sim.spawn([SimRegion::HOT; 512]);
    sim.run(7.0);
    // Kernel memory has come between its anchor's blocks.
    let last = sim.regions(id).iter().rposition(|region| !region.huge).unwrap();
    sim.change(id, last..last + 1, |region| region.block = None);
    sim.kernel.memory.blocks[last] = Default::default();
    sim.kernel.memory.blocks[last].unmovable = 1;
    sim.run(120.0);
    assert_eq!((sim.gigantic(id), runs(&sim, id)), (1, 1));
    assert_ne!(blocks(&sim, id)[0], 0);
}

#[test]
fn a_smaller_anchor_makes_way_for_a_gigantic_page() {
    let mut settings = enabled();
    settings.gigantic.enabled = true;
    let mut sim = Sim::on_shim(settings, Memory::new(&[0; 3]));
    // Only the second gigabyte can be one page.
    for block in [0, 1024, 1535] {
        sim.kernel.memory.blocks[block].unmovable = 1;
    }
    let small = lying_in(&mut sim, &[600, 601, 602]);
    let large = lying_in(&mut sim, &Vec::from_iter((1..512).chain([1100])));
    sim.run(30.0);
    assert_eq!(blocks(&sim, small), [600, 601, 602]);
    sim.change(large, 0..512, |region| region.hot_pages = 512);
    sim.run(120.0);
    assert_eq!((sim.gigantic(large), runs(&sim, small)), (1, 1));
}

#[test]
fn the_kernel_knows_the_anchors_for_as_long_as_they_last() {
    let mut sim = Sim::on_shim(enabled(), Memory::new(&[0]));
    let id = lying_in(&mut sim, &[2, 9, 7, 3]);
    sim.run(20.0);
    let anchored = sim.kernel.memory.anchored.iter().flat_map(|it| it.start.0..it.end.0);
    assert_eq!(Vec::from_iter(anchored), blocks(&sim, id));
    sim.send(Event::Configured { settings: Settings::default(), processes: Vec::new() });
    sim.run(5.0);
    assert_eq!(sim.kernel.memory.anchored, []);
}
