//! Real allocators under a limit just above the lowest that they survive without the daemon.

use hugepaged_tests::harness::lab::Cgroup;
use hugepaged_tests::harness::twin::{Allocator, Phase, Twin};
use hugepaged_tests::harness::{Launch, eventually};
use hugepaged_types::{Bytes, Share};

const SIZE: Bytes = Bytes::mib(64);

fn start_under(limit: Bytes, allocator: Allocator) -> (Option<Twin>, Cgroup) {
    let cgroup = Cgroup::new(&format!("twin-{allocator:?}-{}", limit.0));
    cgroup.limit(limit);
    cgroup.forbid_swap();
    (Twin::start(cgroup.wrap(&allocator.command(SIZE))), cgroup)
}

/// A child that is killed makes the next phase fail, or the one after it.
fn survives_alone(limit: Bytes, allocator: Allocator) -> bool {
    let (twin, _cgroup) = start_under(limit, allocator);
    twin.is_some_and(|mut twin| Phase::ALL.into_iter().all(|phase| twin.go_through(phase)))
}

/// The most that it holds after any phase. This also brings its files into the host's cache.
fn peak(allocator: Allocator) -> Bytes {
    let mut twin = Twin::start(allocator.command(SIZE)).unwrap();
    let held = Phase::ALL.map(|phase| twin.go_through(phase).then(|| twin.held()).unwrap());
    held.into_iter().max().unwrap()
}

/// A limit that kills it, within 1% of one that it survives.
fn highest_fatal_limit(allocator: Allocator) -> Bytes {
    let mut fatal = peak(allocator);
    let mut survived = Share::percent(104).of(fatal);
    while !survives_alone(survived, allocator) {
        (fatal, survived) = (survived, Share::percent(108).of(survived));
    }
    while survives_alone(fatal, allocator) {
        (fatal, survived) = (Share::percent(96).of(fatal), fatal);
    }
    while survived > Share::percent(101).of(fatal) {
        let middle = Bytes(fatal.0.midpoint(survived.0));
        *(if survives_alone(middle, allocator) { &mut survived } else { &mut fatal }) = middle;
    }
    fatal
}

fn survives_with_the_daemon(allocator: Allocator) {
    let fatal = highest_fatal_limit(allocator);
    let (twin, _cgroup) = start_under(Share::percent(105).of(fatal), allocator);
    let mut twin = twin.unwrap();
    let daemon = Launch::on([twin.pid()]).start();
    let explanation = format!("explain --pid {}", twin.pid());
    for phase in Phase::ALL {
        assert!(twin.go_through(phase), "it dies in {phase:?} under 105% of {fatal}");
        if phase == Phase::Grow {
            assert!(
                eventually(|| twin.huge() >= Share::percent(50).of(SIZE)),
                "{}",
                daemon.text(&explanation)
            );
        }
        // A region that has lost pages is sampled again only once it has been stable for a while.
        for _ in 0..if phase == Phase::Shrink { 2 } else { 1 } {
            daemon.wait_for_scans([twin.pid()]);
        }
    }
    println!("{allocator:?} dies alone under {fatal}, and lives with the daemon under 5% more");
}

macro_rules! twins {
    ($($test:ident: $allocator:ident,)*) => {$(
        #[test]
        #[ignore = "needs the VM lab: ./dev test --kernel"]
        fn $test() {
            survives_with_the_daemon(Allocator::$allocator);
        }
    )*};
}

twins! {
    long_glibc: Glibc,
    long_jemalloc: Jemalloc,
    jemalloc_that_purges_lazily: LazyJemalloc,
    long_tcmalloc: Tcmalloc,
    long_mimalloc: Mimalloc,
    long_go: Go,
    long_jvm: Jvm,
}
