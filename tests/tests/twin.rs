//! Real allocators with default settings, each beside a twin that has no daemon.

use std::thread;
use std::time::Duration;

use hugepaged_tests::harness::twin::{self, Allocator, Phase, Twin};
use hugepaged_tests::harness::{Launch, eventually, skip};
use hugepaged_tests::needs_real_kernel;
use hugepaged_types::{Bytes, Share};

const SIZE: Bytes = Bytes::mib(128);
/// What the daemon promises, and not a guess at its speed.
const SETTLING_TIME: Duration = Duration::from_secs(10);

/// Returns each phase's figures, and whether they are right.
fn compare(allocator: Allocator) -> Vec<(String, bool)> {
    let [mut alone, mut managed] = [(); 2].map(|()| Twin::start(allocator.command(SIZE)).unwrap());
    let daemon = Launch::on([managed.pid()]).start();
    let run = |phase: Phase| {
        assert!(alone.go_through(phase) && managed.go_through(phase), "{allocator:?} has died");
        thread::sleep(SETTLING_TIME);
        let (twins, held) = (alone.held(), managed.held());
        let is_huge =
            !phase.is_dense() || eventually(|| managed.huge() >= Share::percent(50).of(SIZE));
        let is_right = is_huge && held <= Share::percent(102).of(twins) + Bytes::mib(4);
        let mut line = format!(
            "{allocator:?} {phase:?}: {twins} alone, {held} managed, {} huge",
            managed.huge()
        );
        if !is_right {
            line +=
                &format!(": WRONG\n{}", daemon.text(&format!("explain --pid {}", managed.pid())));
        }
        (line, is_right)
    };
    Phase::ALL.map(run).into()
}

/// One test, so that the programs do their waiting together.
#[test]
fn each_allocator_holds_what_its_twin_does_and_is_on_huge_pages_where_dense() {
    needs_real_kernel!("java");
    if let Some(needs) = twin::missing() {
        return skip(&needs);
    }
    let runs = Allocator::ALL.map(|allocator| thread::spawn(move || compare(allocator)));
    let results = runs.map(thread::JoinHandle::join);
    twin::clean_up();
    let phases: Vec<_> = results.into_iter().flat_map(Result::unwrap).collect();
    phases.iter().for_each(|(line, _)| println!("{line}"));
    assert!(phases.iter().all(|(_, is_right)| *is_right));
}
