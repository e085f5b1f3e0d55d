//! A scarce budget, shared by real processes. Their overhead is measured where there is a PMU.

use std::sync::{Mutex, MutexGuard, PoisonError};

use hugepaged_tests::harness::{Daemon, Launch, Subject, eventually, lab};
use hugepaged_tests::needs_real_kernel;
use hugepaged_tests::order::{Order, Work};
use hugepaged_types::{Bytes, Share};

/// Each of these tests keeps two cores busy.
fn take_turn() -> MutexGuard<'static, ()> {
    static BUSY: Mutex<()> = Mutex::new(());
    BUSY.lock().unwrap_or_else(PoisonError::into_inner)
}

fn regions() -> u64 {
    if lab::kernel().is_some() { 48 } else { 128 }
}

fn budget_for_one() -> String {
    // An emulated CPU is slow enough to look as if it hardly missed the TLB.
    let cost = if lab::kernel().is_some() { 300 } else { 30 };
    format!("overhead.cycles_per_walk = {cost}\npromotion.max_huge = '{}MiB'\n", regions() * 2)
}

/// Both are known from the start, and the second wakes up once the first has all of the budget.
fn first_then_second(
    first: fn(u64) -> Work,
    second: fn(u64) -> Work,
    config: &str,
) -> (Daemon, [Subject; 2]) {
    let (early, mut late) =
        (Subject::working(regions(), first), Subject::working(regions(), |_| Work::Nothing));
    let config = budget_for_one() + config;
    let daemon = Launch::on([early.pid(), late.pid()]).config(&config).start();
    daemon.wait_for_huge(&early, regions());
    late.order(Order::Work(second(regions())));
    (daemon, [early, late])
}

#[track_caller]
fn assert_settles(
    daemon: &Daemon,
    subjects: &mut [Subject; 2],
    percent: [std::ops::RangeInclusive<u32>; 2],
) {
    let holds = |subjects: &[Subject; 2]| {
        subjects.iter().zip(&percent).all(|(subject, range)| {
            let of_budget = |percent: &u32| Share::percent(*percent).of(Bytes::regions(regions()));
            (of_budget(range.start())..=of_budget(range.end())).contains(&subject.huge())
        })
    };
    let has_settled = eventually(|| {
        holds(subjects) && {
            daemon.wait_for_scans(subjects.iter().map(Subject::pid));
            holds(subjects)
        }
    });
    assert!(has_settled, "{}", daemon.text("ps"));
    assert!(subjects[0].huge() + subjects[1].huge() <= Bytes::regions(regions()));
    subjects.iter_mut().for_each(Subject::verify);
}

#[test]
fn equals_that_start_together_share_equally() {
    needs_real_kernel!();
    let _turn = take_turn();
    let mut subjects = [(); 2].map(|()| Subject::working(regions(), Work::Walk));
    let daemon =
        Launch::on([subjects[1].pid(), subjects[0].pid()]).config(&budget_for_one()).start();
    assert_settles(&daemon, &mut subjects, [40..=60, 40..=60]);
}

#[test]
fn an_equal_that_starts_late_gets_its_share() {
    needs_real_kernel!();
    let _turn = take_turn();
    let (daemon, mut subjects) = first_then_second(Work::Walk, Work::Walk, "");
    assert_settles(&daemon, &mut subjects, [40..=60, 40..=60]);
}

#[test]
fn without_a_pmu_a_walker_takes_the_budget_from_a_streamer() {
    needs_real_kernel!();
    let _turn = take_turn();
    let (daemon, mut subjects) =
        first_then_second(Work::Stream, Work::Walk, "overhead.use_pmu = false");
    assert_settles(&daemon, &mut subjects, [0..=15, 85..=100]);
    assert_eq!(daemon.row(subjects[1].pid())["overhead"]["source"], "estimated");
    assert_eq!(
        [&daemon.status()["policy"], &daemon.status()["overhead_source"]],
        ["mmu-overhead", "estimated"]
    );
}

#[test]
fn huge_pages_that_have_gone_cold_make_way() {
    needs_real_kernel!();
    let mut subject = Subject::hot(8);
    subject.heat(0..4);
    let daemon = Daemon::managing(&subject, "promotion.max_huge = '8MiB'");
    daemon.wait_for_huge(&subject, 4);
    subject.heat(4..8);
    assert!(
        eventually(|| subject.huge_among(0..8) == [4, 5, 6, 7]),
        "{:?}",
        subject.huge_among(0..8)
    );
    subject.verify();
}
