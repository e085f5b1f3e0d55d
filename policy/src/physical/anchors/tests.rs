//! The paper's figures have a page where these have a region.

use std::collections::BTreeSet;

use hugepaged_types::{Census, Gigabyte, GigabyteId, Node, NodeRange, Region, Span};
use proptest::prelude::*;

use super::*;

fn owner(pid: i32) -> ProcessId {
    ProcessId { generation: pid.unsigned_abs().into(), pid }
}

fn census(blocks: Range<u64>, unmovable_blocks: &[u64]) -> Census {
    let mut gigabytes = vec![Gigabyte::default(); 8];
    for &block in unmovable_blocks {
        let block = usize::try_from(block).unwrap();
        gigabytes[block / 512].unmovable_blocks[block % 512 / 64] |= 1 << (block % 64);
    }
    let zone = NodeRange { node: Node(0), blocks: Block(blocks.start)..Block(blocks.end) };
    Census { gigabytes, zones: vec![zone] }
}

fn map(blocks: Range<u64>, unmovable_blocks: &[u64]) -> PhysMap {
    PhysMap::new(&census(blocks, unmovable_blocks), &BTreeSet::new(), Vec::new())
}

fn full(regions: Range<u64>) -> Mapping {
    let span = Span { start: Region(regions.start), end: Region(regions.end) };
    Mapping {
        extent: span,
        occupied: span.length(),
        pages: span.length() * 512,
        regions_by_node: [(Node(0), span.length())].into(),
        ..Mapping::new(span, span.start)
    }
}

/// So many of its regions lie in order from `first` on.
fn lying_at(first: u64, regions: u64, mapping: Mapping) -> Mapping {
    let offset = Offset::between(mapping.span.start, Block(first));
    Mapping { offsets: [(offset, regions * 512)].into(), ..mapping }
}

impl Anchors {
    /// Returns the first region and the blocks of each anchor.
    fn follow(&mut self, pid: i32, mappings: &[Mapping], map: &PhysMap) -> Vec<(u64, Range<u64>)> {
        self.reconcile(owner(pid), mappings, |_| true, map);
        self.iter().map(|a| (a.span.start.0, a.first.0..a.blocks().end.0)).collect()
    }
}

#[test]
fn figure_7_a_second_anchor_keeps_clear_of_the_first() {
    // Its own pages would suggest P6, which overlaps P4 to P7.
    let mappings = [full(0..4), lying_at(6, 1, full(12..16))];
    let mut anchors = Anchors::default();
    anchors.follow(1, &mappings[..1], &map(4..14, &[]));
    assert_eq!(anchors.follow(1, &mappings, &map(4..14, &[])), [(0, 4..8), (12, 8..12)]);
}

#[test]
fn figure_8_growth_relocates_the_smaller_and_shrinking_frees_its_blocks() {
    let (map, mut anchors) = (map(4..24, &[]), Anchors::default());
    anchors.follow(1, &[full(0..4)], &map);
    anchors.follow(2, &[full(12..16)], &map);
    assert_eq!(anchors.follow(1, &[full(0..7)], &map), [(0, 4..11)]);
    assert_eq!(anchors.follow(2, &[full(12..16)], &map), [(0, 4..11), (12, 11..15)]);
    // Now it is the smaller that grows into the larger.
    assert_eq!(anchors.follow(2, &[full(11..16)], &map), [(0, 4..11), (11, 11..16)]);

    assert_eq!(anchors.follow(1, &[full(0..2)], &map)[0], (0, 4..6));
    assert_eq!(anchors.follow(3, &[full(40..45)], &map)[1], (40, 6..11));
}

#[test]
fn the_fit_that_moves_least_wins_unless_it_is_spoilt() {
    let mapping = [lying_at(100, 4, full(0..10))];
    let place =
        |unmovable_blocks| Anchors::default().follow(1, &mapping, &map(0..200, unmovable_blocks));
    assert_eq!(place(&[]), [(0, 100..110)]);
    assert_eq!(place(&[3, 105]), [(0, 4..14)]);
}

#[test]
fn a_mapping_with_a_whole_gigabyte_is_aligned_to_one_if_that_fits() {
    let place = |blocks| Anchors::default().follow(1, &[full(500..1100)], &map(blocks, &[]));
    assert_eq!(place(3..2048), [(500, 500..1100)]);
    assert_eq!(place(3..1000), [(500, 3..603)]);
}

#[test]
fn with_no_room_the_smallest_is_evicted_or_the_mapping_skipped() {
    let (map, mut anchors) = (map(0..20, &[]), Anchors::default());
    anchors.follow(1, &[full(0..5), full(10..18), full(20..22)], &map);
    let after = [(10, 0..8), (0, 8..13), (30, 13..19)];
    assert_eq!(anchors.follow(2, &[full(30..36)], &map), after);
    assert_eq!(anchors.follow(1, &[full(0..5), full(10..18), full(20..22)], &map), after);
}

#[test]
fn young_sparse_and_interleaved_mappings_and_other_nodes_get_none() {
    let sparse = Mapping { occupied: 2, ..full(0..9) };
    let on = |nodes: &[(u16, u64)], regions| Mapping {
        regions_by_node: nodes.iter().map(|&(node, regions)| (Node(node), regions)).collect(),
        ..full(regions)
    };
    let mappings = [sparse, on(&[(0, 5), (1, 5)], 10..20), on(&[(1, 10)], 20..30), full(30..40)];
    let mut anchors = Anchors::default();
    anchors.reconcile(owner(1), &mappings, |m| m.span.start.0 < 30, &map(0..100, &[]));
    assert_eq!(anchors.iter().count(), 0);
}

#[test]
fn what_compaction_made_or_holds_and_other_gigantic_pages_are_left_alone() {
    let mut census = census(0..4096, &[]);
    census.gigabytes[0].is_mapped = true;
    let map = PhysMap::new(&census, &[GigabyteId(1)].into(), vec![GigabyteId(2)]);
    let place = |mapping| Anchors::default().follow(1, &[mapping], &map)[0].1.start;
    assert_eq!((place(full(0..10)), place(full(0..512))), (1536, 1024));
    let leaves = [(Block(0), Offset(0))].into();
    assert_eq!(place(Mapping { leaves, ..lying_at(0, 512, full(0..512)) }), 0);
}

fn mappings() -> impl Strategy<Value = Vec<Mapping>> {
    prop::collection::vec((0..20u64, 1..300u64, 0..1000u64, 0..=8u64), 0..5).prop_map(|shapes| {
        let mut end = 0;
        let mapping = |(gap, length, first, eighths)| {
            end += gap + length;
            lying_at(first, length * eighths / 8, full(end - length..end))
        };
        shapes.into_iter().map(mapping).collect()
    })
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: proptest::test_runner::RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn anchors_never_overlap_and_come_to_rest(
        changes in prop::collection::vec((0..4i32, mappings()), 1..20),
        unmovable_blocks in prop::collection::vec(0..1200u64, 0..40),
    ) {
        let (map, mut anchors) = (map(7..1200, &unmovable_blocks), Anchors::default());
        for (pid, mappings) in &changes {
            let all = anchors.follow(*pid, mappings, &map);
            prop_assert!(all.is_sorted_by(|a, b| a.1.end <= b.1.start));
            prop_assert!(all.iter().all(|(_, blocks)| blocks.start >= 7 && blocks.end <= 1200));
        }
        let latest: BTreeMap<_, _> = changes.into_iter().collect();
        let mut lap = || latest.iter().map(|(pid, m)| anchors.follow(*pid, m, &map)).collect::<Vec<_>>();
        let laps: Vec<_> = (0..12).map(|_| lap()).collect();
        prop_assert!(laps[11].iter().all(|state| *state == laps[10][0]));
    }
}
