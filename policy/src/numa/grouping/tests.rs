use std::time::Duration;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;

/// Table 4 of vMitosis, in nanoseconds. Row n has the times from vCPU n to those above it.
const TABLE_4: [&[u32]; 8] = [
    &[125, 125, 126, 50, 125, 126, 126, 55, 125, 125, 126],
    &[125, 126, 126, 50, 125, 125, 125, 52, 126, 125],
    &[126, 125, 126, 62, 126, 125, 125, 55, 125],
    &[125, 125, 126, 50, 125, 126, 125, 55],
    &[125, 125, 126, 62, 126, 125, 125],
    &[125, 126, 125, 55, 125, 126],
    &[126, 126, 126, 50, 125],
    &[125, 126, 125, 52],
];
const SEEDS: u64 = 500;

pub(crate) fn seeded(cases: u32) -> ProptestConfig {
    let rng_seed = RngSeed::Fixed(1);
    ProptestConfig { cases, rng_seed, failure_persistence: None, ..ProptestConfig::default() }
}

fn cpus(count: u16) -> Vec<Cpu> {
    (0..count).map(Cpu).collect()
}

fn transfer(between: [Cpu; 2], nanoseconds: u32) -> Transfer {
    Transfer { between, time: Some(Duration::from_nanos(nanoseconds.into())) }
}

fn table_4() -> Vec<Transfer> {
    let row = |(first, times): (u16, &'static [u32])| {
        (first + 1..)
            .zip(times)
            .map(move |(second, &time)| transfer([Cpu(first), Cpu(second)], time))
    };
    (0..).zip(TABLE_4).flat_map(row).collect()
}

/// What a round times on a machine with these nanoseconds between its CPUs.
fn timed(
    count: u16,
    known: &VcpuGroups,
    seed: u64,
    time: impl Fn(u16, u16) -> u32,
) -> Vec<Transfer> {
    let pairs = pairs_to_time(&cpus(count), known, &mut fastrand::Rng::with_seed(seed));
    pairs.into_iter().map(|pair| transfer(pair, time(pair[0].0, pair[1].0))).collect()
}

/// Each time is off by up to 15%.
fn with_noise(mut transfers: Vec<Transfer>, seed: u64) -> Vec<Transfer> {
    let mut random = fastrand::Rng::with_seed(seed);
    for time in transfers.iter_mut().filter_map(|transfer| transfer.time.as_mut()) {
        *time = time.mul_f64(0.85 + 0.3 * random.f64());
    }
    transfers
}

/// So many pairs are 2 to 50 times too slow, 3 times too quick, or missing.
fn with_outliers(mut transfers: Vec<Transfer>, count: usize, seed: u64) -> Vec<Transfer> {
    let mut random = fastrand::Rng::with_seed(seed);
    random.shuffle(&mut transfers);
    for transfer in &mut transfers[..count] {
        transfer.time = transfer.time.and_then(|time| match random.u8(..4) {
            0 => None,
            1 => Some(time / 3),
            _ => Some(time * random.u32(2..=50)),
        });
    }
    transfers
}

fn by_node(count: u16, node_of: impl Fn(u16) -> u16) -> Vec<Vec<Cpu>> {
    let mut sets = BTreeMap::<u16, Vec<Cpu>>::new();
    cpus(count).into_iter().for_each(|cpu| sets.entry(node_of(cpu.0)).or_default().push(cpu));
    let mut sets: Vec<_> = sets.into_values().collect();
    sets.sort();
    sets
}

#[test]
fn table_4_has_four_groups_also_with_noise() {
    let expected = [[0, 4, 8], [1, 5, 9], [2, 6, 10], [3, 7, 11]].map(|set| set.map(Cpu));
    assert_eq!(group_by_latency(&cpus(12), &table_4()), expected);
    for seed in 0..SEEDS {
        assert_eq!(
            group_by_latency(&cpus(12), &with_noise(table_4(), seed)),
            expected,
            "seed {seed}"
        );
    }
}

/// A vCPU there has only two peers, so two false times can cut it off from them.
#[test]
fn table_4_has_four_groups_with_outliers_too_and_few_vcpus_are_misplaced() {
    let expected = by_node(12, |cpu| cpu % 4);
    let (mut exact, mut mixed) = (0, 0);
    for seed in 0..SEEDS {
        let groups =
            group_by_latency(&cpus(12), &with_outliers(with_noise(table_4(), seed), 3, seed));
        exact += u64::from(groups == expected);
        mixed += u64::from(groups.iter().any(|set| set.iter().any(|it| it.0 % 4 != set[0].0 % 4)));
    }
    println!("{exact} exact, {mixed} mixed");
    assert!(exact * 100 >= SEEDS * 95 && mixed * 100 <= SEEDS, "{exact} exact, {mixed} mixed");
}

#[test]
fn a_uniform_machine_has_one_group_also_with_noise_outliers_and_smt_siblings() {
    for (count, sibling, other) in [
        (1, 50, 50),
        (2, 50, 50),
        (4, 15, 50),
        (8, 50, 50),
        (12, 15, 55),
        (32, 25, 110),
        (192, 15, 60),
    ] {
        for seed in 0..SEEDS / u64::from(count) + 1 {
            let time = |a, b| if a / 2 == b / 2 { sibling } else { other };
            let exact = timed(count, &VcpuGroups::default(), seed, time);
            let noisy = with_noise(exact.clone(), seed);
            let unmovable_blocks = with_outliers(noisy.clone(), exact.len() / 20, seed);
            for transfers in [exact, noisy, unmovable_blocks] {
                assert_eq!(
                    group_by_latency(&cpus(count), &transfers),
                    [cpus(count)],
                    "{count}, seed {seed}"
                );
            }
        }
    }
}

#[test]
fn sockets_are_found_above_cores_and_cache_clusters() {
    let time = |a: u16, b: u16| match a ^ b {
        1 => 12,
        2..8 => 25,
        8..32 => 100,
        _ => 210,
    };
    for seed in 0..20 {
        let transfers = with_noise(timed(64, &VcpuGroups::default(), seed, time), seed);
        assert_eq!(
            group_by_latency(&cpus(64), &transfers),
            by_node(64, |cpu| cpu / 32),
            "seed {seed}"
        );
    }
}

#[test]
fn a_large_machine_times_a_third_of_its_pairs_and_finds_a_small_group_by_the_second_round() {
    let node_of = |cpu| if cpu >= 190 { 4 } else { cpu % 4 };
    let time = |a, b| if node_of(a) == node_of(b) { 55 } else { 125 };
    for seed in 0..10 {
        let mut known = VcpuGroups::default();
        for round in 0..2 {
            let transfers = with_noise(timed(192, &known, seed + round, time), seed);
            assert!(transfers.len() < 192 * 191 / 2 / 3);
            known.follow_measurement(group_by_latency(&cpus(192), &transfers));
        }
        let mut sets: Vec<_> = known.all().iter().map(|group| group.cpus.clone()).collect();
        sets.sort();
        assert_eq!(sets, by_node(192, node_of), "seed {seed}");
    }
}

proptest! {
    #![proptest_config(seeded(200))]

    #[test]
    fn any_layout_of_nodes_is_recovered_through_noise_and_outliers(
        sizes in prop::collection::vec(6..12usize, 1..5),
        near in 40..90u32,
        percent_farther in 90..300u32,
        seed: u64,
    ) {
        let mut nodes: Vec<u16> = (0..).zip(sizes).flat_map(|(node, size)| vec![node; size]).collect();
        fastrand::Rng::with_seed(seed).shuffle(&mut nodes);
        let (count, node_of) = (nodes.len().try_into().unwrap(), |cpu| nodes[usize::from(cpu)]);
        let far = near + near * percent_farther / 100;
        let time = |a, b| if node_of(a) == node_of(b) { near } else { far };
        let noisy = with_noise(timed(count, &VcpuGroups::default(), seed, time), seed);
        let outliers = noisy.len() / 40;
        prop_assert_eq!(group_by_latency(&cpus(count), &with_outliers(noisy, outliers, seed)), by_node(count, node_of));
    }

    #[test]
    fn whatever_the_times_groups_are_few_and_no_cpu_is_in_two(
        count in 0..40u16,
        times in prop::collection::vec((0..45u16, 0..45u16, prop::sample::select(&[0, 20, 60, 200, u32::MAX])), 0..600),
    ) {
        let transfers: Vec<_> = times.iter().map(|&(a, b, time)| transfer([Cpu(a), Cpu(b)], time)).collect();
        let groups = group_by_latency(&cpus(count), &transfers);
        let mut members = groups.concat();
        members.sort();
        prop_assert!(members.is_sorted_by(|a, b| a < b) && members.iter().all(|cpu| cpu.0 < count));
        prop_assert!(groups.len() <= MAX_GROUPS && groups.is_empty() == (count == 0));
        prop_assert!(groups.iter().all(|set| set.is_sorted() && !set.is_empty()));
    }
}
