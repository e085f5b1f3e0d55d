//! Smart selection against sequential selection and hugetlb's allocation at run time.

use std::fs;

use hugepaged_tests::harness::lab::{Setting, vmstat};
use hugepaged_tests::harness::papers::Arm;
use hugepaged_tests::harness::{Daemon, Subject};
use hugepaged_types::Bytes;

use crate::fragmentation::{CachedFile, Census, Occupants, Stage};

const SEED: u64 = 2;
const HUGETLB_POOL: &str = "/sys/kernel/mm/hugepages/hugepages-1048576kB/nr_hugepages";

#[derive(Clone, Copy, Debug, PartialEq)]
enum Method {
    Smart,
    Sequential,
    Hugetlb,
}

#[derive(Clone, Copy)]
struct Trial<'a> {
    name: &'a str,
    stage: &'a Stage,
    wanted: usize,
    /// Hugetlb drops clean cache whatever this says.
    drops_cache: bool,
    /// Builds the same state each time, from a cleared stage.
    fragment: &'a dyn Fn() -> (Vec<Occupants>, Option<CachedFile>),
}

#[derive(Debug)]
struct Outcome {
    made: usize,
    /// The gigabytes that held nothing unmovable.
    candidates: usize,
    copied: Bytes,
    /// For as many as were made.
    least: Bytes,
}

impl Trial<'_> {
    fn run(self, method: Method) -> Outcome {
        let Self { name, wanted, drops_cache, .. } = self;
        self.stage.clear();
        self.stage.make_room_for_kernel();
        let subject = Subject::reserving(1);
        let selection = if method == Method::Sequential { "sequential" } else { "smart" };
        let config = format!("promotion.fault = '4KiB'\ngigantic.compaction = '{selection}'");
        let daemon = Daemon::managing(&subject, &config);
        let (mut occupants, _cache) = (self.fragment)();
        let look = || (Census::of_all(), vmstat("pgmigrate_success"));
        let (before, migrated, made) = if method == Method::Hugetlb {
            let (before, migrated) = look();
            let _pool = Setting::new(HUGETLB_POOL, &wanted.to_string());
            (before, migrated, fs::read_to_string(HUGETLB_POOL).unwrap().trim().parse().unwrap())
        } else {
            let flag = if drops_cache { " --drop-cache" } else { "" };
            // The client maps megabytes, which have to be copied too if they lie in a source.
            let ((before, migrated), output) =
                daemon.ctl_after(&format!("compact --gigabytes {wanted}{flag}"), look);
            let made = Census::of(before.0.keys().copied()).free().len();
            assert_eq!(output.status.success(), made == wanted, "{made} are free: {output:?}");
            (before, migrated, made)
        };
        assert!(before.free().is_empty(), "{before:?}");
        let copied = Bytes::pages((vmstat("pgmigrate_success") - migrated).cast_unsigned());
        occupants.iter_mut().for_each(Occupants::verify);

        let least = before.least_to_copy(made, drops_cache || method == Method::Hugetlb);
        let [copied_mib, least_mib] = [copied, least].map(|bytes| bytes.0 >> 20);
        let candidates = before.0.len();
        println!(
            "| {name} | {method:?} | {candidates} | {made} of {wanted} | {copied_mib} | {least_mib} |"
        );
        if method != Method::Sequential {
            let arm = if method == Method::Smart { Arm::Hugepaged } else { Arm::Stock };
            arm.report(name, copied_mib);
        }
        Outcome { made, candidates, copied, least }
    }

    /// Returns the outcome of smart selection.
    fn compare(self) -> Outcome {
        println!("\n| Pattern | Method | Candidates | Made | MiB copied | Least possible |");
        let [smart, others @ ..] =
            [Method::Smart, Method::Sequential, Method::Hugetlb].map(|method| self.run(method));
        assert!(others.iter().all(|other| smart.made >= other.made), "{smart:?} {others:?}");
        smart.assert_near_least();
        smart
    }
}

impl Outcome {
    /// The least can be nothing, and the daemon maps some more of its own code as it works.
    fn assert_near_least(&self) {
        let most = self.least + Bytes(self.least.0 / 20).max(Bytes::mib(1));
        assert!(self.made > 0 && self.copied <= most, "{self:?}");
    }
}

fn compare_on_occupancy(name: &str, stage: &Stage, percents: &[u8], wanted: usize) {
    let occupy = |(&number, &percent): (&u32, &u8)| {
        let seed = SEED + u64::from(number);
        [Stage::scatter_base_pages, Stage::scatter_huge_pages]
            .map(|it| it(stage, number, percent, seed))
    };
    let fragment = || {
        let occupants = stage.gigabytes.iter().zip(percents).flat_map(occupy).collect();
        stage.release();
        (occupants, None)
    };
    println!("\nGigabytes {:?} are {percents:?} percent full", stage.gigabytes);
    Trial { name, stage, wanted, drops_cache: false, fragment: &fragment }.compare();
}

fn stage() -> Stage {
    let stage = Stage::new();
    assert!(stage.gigabytes.len() >= 4, "only {:?} can be emptied", stage.gigabytes);
    stage
}

/// One for each gigabyte, evenly spaced and then shuffled.
fn spread(stage: &Stage, lowest: usize, highest: usize) -> Vec<u8> {
    let last = stage.gigabytes.len() - 1;
    let percent = |index| u8::try_from(lowest + (highest - lowest) * index / last).unwrap();
    let mut percents: Vec<_> = (0..=last).map(percent).collect();
    fastrand::Rng::with_seed(SEED).shuffle(&mut percents);
    percents
}

#[test]
#[ignore = "needs the VM lab: ./dev test --kernel --full"]
fn long_even_occupancy() {
    let stage = stage();
    compare_on_occupancy("Even", &stage, &spread(&stage, 25, 25), 2);
}

#[test]
#[ignore = "needs the VM lab: ./dev test --kernel --full"]
fn long_occupancy_from_5_to_95_percent() {
    let stage = stage();
    // Both ways round, since the methods that go by address may be lucky in one.
    let mut percents = spread(&stage, 5, 95);
    compare_on_occupancy("5% to 95%", &stage, &percents, 2);
    percents.reverse();
    compare_on_occupancy("Reversed", &stage, &percents, 2);
}

#[test]
#[ignore = "needs the VM lab: ./dev test --kernel --full"]
fn long_page_cache_read_at_random() {
    let stage = stage().tolerating_kernel_memory();
    let fragment = || {
        stage.release();
        let cache = CachedFile::fill_memory();
        cache.read_at_random(30_000, SEED);
        fs::write("/sys/fs/cgroup/memory.reclaim", "2560M").unwrap();
        (vec![Occupants::anywhere(1 << 16)], Some(cache))
    };
    let trial =
        Trial { name: "Cache", stage: &stage, wanted: 2, drops_cache: true, fragment: &fragment };
    // The later methods may have had fewer candidates, so beating them is not enough.
    let smart = trial.compare();
    assert_eq!(smart.made, smart.candidates.min(trial.wanted), "{smart:?}");
    Trial { name: "Cache, kept", drops_cache: false, ..trial }
        .run(Method::Smart)
        .assert_near_least();
}

#[test]
#[ignore = "needs the VM lab: ./dev test --kernel"]
fn a_held_block_in_each_gigabyte_does_not_stop_hugetlb() {
    let stage = stage();
    stage.clear();
    stage.release_but_one_block();
    let _pool = Setting::new(HUGETLB_POOL, "1");
    assert_eq!(fs::read_to_string(HUGETLB_POOL).unwrap().trim(), "1");
}

/// Last by name, since kernel memory may stay behind in the gigabytes that it spoils.
#[test]
#[ignore = "needs the VM lab: ./dev test --kernel --full"]
fn long_scattered_unmovable_pages() {
    let mut stage = stage();
    let percents = spread(&stage, 5, 35);
    let mut emptiest_first: Vec<_> = percents.iter().zip(stage.gigabytes.clone()).collect();
    emptiest_first.sort_unstable();
    stage.clear();
    let spoilt: Vec<_> = emptiest_first.iter().step_by(2).map(|&(_, number)| number).collect();
    spoilt.iter().for_each(|&number| stage.spoil(number));
    println!("\nGigabytes {spoilt:?} hold unmovable pages");
    compare_on_occupancy("Unmovable", &stage, &percents, stage.gigabytes.len());
}
