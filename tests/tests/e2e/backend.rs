//! What every backend and sampler must do, without the daemon.

use std::path::Path;
use std::thread::available_parallelism;

use hugepaged_kernel::{Backend, Cancel, Options, SamplerChoice, SamplerKind, Target};
use hugepaged_tests::harness::{
    Subject, eventually, outwait_compaction, smaps_rollup, splitting_frees,
};
use hugepaged_tests::needs_real_kernel;
use hugepaged_tests::order::Order;
use hugepaged_types::{
    Access, Bytes, Destination, Failure, Named, PromotionRequest, Refusal, Region, RegionSample,
    Reply, Request, VmaExclusion,
};

struct Bench {
    backend: Backend,
    target: Target,
}

/// Runs the test for each distinct way of sampling that this kernel has.
fn with_each_backend(regions: u64, test: impl Fn(&Bench, &mut Subject)) {
    let mut tried = Vec::new();
    for sampler in
        [SamplerChoice::Auto, SamplerChoice::Bpf, SamplerChoice::PageIdle, SamplerChoice::Residency]
    {
        let backend = Backend::probe(&Options { sampler, ..Options::default() }).unwrap();
        if !tried.contains(&backend.sampler()) {
            println!("the {} backend, sampling by {}", backend.name(), backend.sampler().name());
            tried.push(backend.sampler());
            let mut subject = Subject::reserving(regions);
            test(
                &Bench { backend, target: Target::open_pid(subject.pid()).unwrap() },
                &mut subject,
            );
        }
    }
}

fn order(index: u64, max_holes: u16) -> PromotionRequest {
    PromotionRequest {
        region: Subject::region(index),
        max_holes,
        may_reclaim: true,
        may_move_charge: false,
        site: Destination::Anywhere,
    }
}

impl Bench {
    fn ask(&self, request: Request) -> Reply {
        self.backend.execute(&self.target, &request, &Cancel::default())
    }

    /// The arena's regions, and the number of requests that it took.
    fn scan(&self, limit: usize) -> (Vec<RegionSample>, usize) {
        let (mut from, mut samples, mut requests) = (Region::FIRST, Vec::new(), 0);
        while from != Region::END {
            let Reply::Scanned(scan) = self.ask(Request::Scan { from, limit }) else { panic!() };
            samples.extend(
                scan.regions
                    .iter()
                    .filter(|s| (Subject::region(0)..Subject::region(1 << 24)).contains(&s.region)),
            );
            (from, requests) = (scan.span.end, requests + 1);
        }
        (samples, requests)
    }

    fn promote(
        &self,
        regions: impl IntoIterator<Item = u64>,
        max_holes: u16,
    ) -> Vec<Result<u16, Refusal>> {
        let send = |orders| -> Vec<_> {
            let Reply::Promoted(results) = self.ask(Request::Promote(orders)) else { panic!() };
            results.iter().map(|result| result.outcome).collect()
        };
        let orders: Vec<_> = regions.into_iter().map(|index| order(index, max_holes)).collect();
        let is_pinned = |outcome: &Result<_, _>| *outcome == Err(Refusal::Pinned);
        let mut outcomes = send(orders.clone());
        for (outcome, order) in outcomes.iter_mut().zip(orders).filter(|(it, _)| is_pinned(it)) {
            *outcome = outwait_compaction(|| send(vec![order])[0], is_pinned);
        }
        outcomes
    }
}

#[test]
fn the_best_sampler_that_the_kernel_has_is_chosen() {
    needs_real_kernel!();
    let expected = match ["/dev/mmshim", "/sys/kernel/btf/vmlinux", "/sys/kernel/mm/page_idle"]
        .map(|path| Path::new(path).exists())
    {
        [true, ..] => "shim",
        [_, true, _] => "bpf",
        [_, _, true] => "page_idle",
        _ => "residency",
    };
    let backend = Backend::probe(&Options::default()).unwrap();
    assert_eq!(backend.sampler().name(), expected, "{:?}", backend.probes);
}

#[test]
fn a_scan_counts_pages_and_takes_the_zero_page_for_a_hole() {
    needs_real_kernel!();
    with_each_backend(6, |bench, subject| {
        subject.fill(0..2, 512);
        subject.fill(3..5, 100);
        subject.order(Order::ReadHoles(4..6));
        subject.advise(1..2, libc::MADV_COLLAPSE);
        for limit in [1, 4096] {
            let found: Vec<_> = bench
                .scan(limit)
                .0
                .iter()
                .map(|s| (s.region, s.resident, s.huge, s.shared))
                .collect();
            let expected = [(0, 512, false), (1, 512, true), (3, 100, false), (4, 100, false)];
            assert_eq!(
                found,
                expected.map(|(index, resident, huge)| (Subject::region(index), resident, huge, 0))
            );
        }
    });
}

#[test]
fn the_huge_zero_page_is_a_hole_too() {
    needs_real_kernel!();
    with_each_backend(2, |bench, subject| {
        subject.advise(0..2, libc::MADV_HUGEPAGE);
        let memory = std::fs::File::open(format!("/proc/{}/mem", subject.pid())).unwrap();
        std::os::unix::fs::FileExt::read_exact_at(&memory, &mut [0], Subject::region(0).start().0)
            .unwrap();
        assert_eq!(bench.scan(4096).0, []);
    });
}

#[test]
fn accesses_are_counted_page_by_page() {
    needs_real_kernel!();
    with_each_backend(3, |bench, subject| {
        subject.fill(0..2, 512);
        subject.fill(2..3, 200);
        // So few pages fit in the TLB, where an access sets no bit. A fork flushes it, and page_idle does not.
        subject.order(Order::Fork);
        subject.order(Order::EndFork);
        let regions: Vec<_> = (0..3).map(Subject::region).collect();
        let read = || {
            let Reply::Read(samples) = bench.ask(Request::ReadAccessed(regions.clone())) else {
                panic!()
            };
            samples.iter().map(|sample| sample.access).collect::<Vec<_>>()
        };
        if bench.backend.sampler() == SamplerKind::Residency {
            return assert_eq!(read(), [Access::Unknowable; 3]);
        }
        // New pages resist clearing until they reach an LRU list. Each CPU holds back up to 31.
        let slack = 31 * u16::try_from(available_parallelism().unwrap().get().min(4)).unwrap();
        let is_near = |expected: [u16; 3]| {
            read().iter().zip(expected).all(
                |(access, pages)| matches!(access, Access::Touched(n) if n.abs_diff(pages) <= slack),
            )
        };
        // So do pages that compaction is moving.
        let is_cleared = eventually(|| {
            let reply = bench.ask(Request::ClearAccessed(regions.clone()));
            reply == Reply::Cleared(regions.clone()) && is_near([0, 0, 0])
        });
        assert!(is_cleared, "{:?}", read());
        subject.heat([1, 2]);
        assert!(eventually(|| is_near([0, 512, 200])), "{:?}", read());
    });
}

#[test]
fn an_idle_huge_page_reads_as_untouched() {
    needs_real_kernel!();
    with_each_backend(1, |bench, subject| {
        subject.fill(0..1, 512);
        subject.advise(0..1, libc::MADV_COLLAPSE);
        let regions = vec![Subject::region(0)];
        let read = || match bench.ask(Request::ReadAccessed(regions.clone())) {
            Reply::Read(samples) => samples[0].access,
            other => panic!("{other:?}"),
        };
        if bench.backend.sampler() != SamplerKind::Residency {
            bench.ask(Request::ClearAccessed(regions.clone()));
            assert_eq!(read(), Access::Touched(0));
            subject.verify();
            assert_eq!(read(), Access::Touched(512));
        }
    });
}

#[test]
fn case_25_lazily_freed_pages_are_holes_and_are_never_made_dirty() {
    needs_real_kernel!();
    with_each_backend(3, |bench, subject| {
        subject.fill(0..2, 512);
        bench.scan(4096);
        subject.order(Order::FreeLazily { regions: 0..2, keep: 112 });
        let lazy_free = smaps_rollup(subject.pid(), "LazyFree");
        assert_eq!(bench.promote(0..2, 512), [Err(Refusal::LazyFree); 2]);
        assert!(smaps_rollup(subject.pid(), "LazyFree") >= lazy_free);
        let counts = || bench.scan(4096).0.first().map(|it| (it.resident, it.lazy_free));
        assert!(eventually(|| counts() == Some((112, 400))), "{:?}", counts());

        subject.fill(0..2, 512);
        assert!(eventually(|| counts() == Some((512, 0))), "{:?}", counts());
        assert_eq!(bench.promote(0..2, 0), [Ok(0); 2]);
        subject.verify();
    });
}

#[test]
fn case_11_each_region_of_a_batch_gets_its_own_outcome() {
    needs_real_kernel!();
    with_each_backend(5, |bench, subject| {
        subject.fill(0..4, 512);
        subject.fill(4..5, 500);
        bench.scan(4096);
        subject.order(Order::Pin(1));
        subject.advise(2..3, libc::MADV_COLLAPSE);
        subject.order(Order::Unmap(3));
        let expected = [
            Ok(0),
            Err(Refusal::Pinned),
            Err(Refusal::AlreadyHuge),
            Err(Refusal::Unmapped),
            Ok(12),
        ];
        assert_eq!(bench.promote(0..5, 12), expected);
        assert_eq!(subject.huge_among(0..5), [0, 2, 4]);
        subject.verify();
    });
}

#[test]
fn a_region_that_has_changed_since_its_sample_is_refused() {
    needs_real_kernel!();
    with_each_backend(4, |bench, subject| {
        subject.fill(0..4, 512);
        bench.scan(4096);
        subject.order(Order::Purge { regions: 0..1, keep: 400 });
        subject.advise(1..2, libc::MADV_NOHUGEPAGE);
        assert_eq!(
            bench.promote(0..2, 50),
            [Err(Refusal::TooSparse), Err(Refusal::Excluded(VmaExclusion::NoHugePage))]
        );
        subject.order(Order::DisableThp(true));
        assert_eq!(bench.promote([2], 0), [Err(Refusal::ThpDisabled)]);
        subject.order(Order::DisableThp(false));
        subject.order(Order::Fork);
        assert_eq!(bench.promote([3], 0), [Err(Refusal::Shared)]);
        assert_eq!(subject.huge(), Bytes::ZERO);
    });
}

#[test]
fn a_cancelled_batch_changes_nothing_more() {
    needs_real_kernel!();
    with_each_backend(1, |bench, subject| {
        subject.fill(0..1, 512);
        let cancel = Cancel::default();
        cancel.cancel();
        let request = Request::Promote(vec![order(0, 0)]);
        let Reply::Promoted(results) = bench.backend.execute(&bench.target, &request, &cancel)
        else {
            panic!()
        };
        assert_eq!((results[0].outcome, subject.huge()), (Err(Refusal::Cancelled), Bytes::ZERO));
    });
}

#[test]
fn case_15_nothing_is_done_to_the_address_space_that_exec_made() {
    needs_real_kernel!();
    with_each_backend(1, |bench, subject| {
        subject.fill(0..1, 512);
        bench.scan(4096);
        subject.order(Order::Exec);
        subject.order(Order::Reserve { regions: 1 });
        subject.fill(0..1, 512);
        assert_eq!(bench.ask(Request::Promote(vec![order(0, 0)])), Reply::Failed(Failure::Gone));
        assert_eq!(subject.huge(), Bytes::ZERO);
    });
}

#[test]
fn case_20_a_scan_of_16_tib_costs_what_is_resident() {
    needs_real_kernel!();
    let regions = 16 << 19;
    let mut subject = Subject::reserving(regions);
    let touched = [0, regions / 3, regions - 1];
    touched.into_iter().for_each(|index| subject.fill(index..index + 1, 512));
    let bench = Bench {
        backend: Backend::probe(&Options::default()).unwrap(),
        target: Target::open_pid(subject.pid()).unwrap(),
    };
    let (samples, requests) = bench.scan(4096);
    assert_eq!(
        samples.iter().map(|sample| sample.region).collect::<Vec<_>>(),
        touched.map(Subject::region)
    );
    assert_eq!(requests, 1);
}

#[test]
fn zeroes_are_counted_and_a_split_reports_what_it_freed() {
    needs_real_kernel!();
    with_each_backend(6, |bench, subject| {
        subject.fill(0..1, 512);
        subject.fill(1..5, 128);
        subject.advise(0..4, libc::MADV_COLLAPSE);
        subject.order(Order::Pin(2));
        subject.order(Order::Lock(3..4));
        bench.scan(4096);
        let regions: Vec<_> = (0..6).map(Subject::region).collect();
        let before = subject.anonymous();
        let Reply::Zeroes(counts) = bench.ask(Request::CountZeroes(regions.clone())) else {
            panic!()
        };
        let counts: Vec<_> = counts.iter().map(|count| count.pages).collect();
        assert_eq!(
            counts,
            [
                Ok(0),
                Ok(384),
                Ok(384),
                Err(Refusal::Locked),
                Err(Refusal::NotHuge),
                Err(Refusal::NotHuge)
            ]
        );
        assert_eq!(subject.anonymous(), before);

        let Reply::Demoted(results) = bench.ask(Request::Demote(regions[..5].to_vec())) else {
            panic!()
        };
        let freed: u16 = if splitting_frees() { 384 } else { 0 };
        let outcomes: Vec<_> = results.iter().map(|result| result.outcome).collect();
        assert_eq!(
            outcomes,
            [Ok(0), Ok(freed), Err(Refusal::Pinned), Err(Refusal::Locked), Err(Refusal::NotHuge)]
        );
        assert_eq!(
            (subject.huge_among(0..6), subject.anonymous() + Bytes::pages(freed)),
            (vec![2, 3], before)
        );
        subject.verify();
    });
}

#[test]
fn pages_shared_by_a_fork_are_neither_searched_nor_split() {
    needs_real_kernel!();
    with_each_backend(2, |bench, subject| {
        subject.fill(0..2, 32);
        subject.advise(0..2, libc::MADV_COLLAPSE);
        let child = i32::try_from(subject.order(Order::Fork)).unwrap();
        let before = smaps_rollup(child, "Pss_Anon");
        let regions = vec![Subject::region(0)];
        let Reply::Zeroes(counts) = bench.ask(Request::CountZeroes(regions.clone())) else {
            panic!()
        };
        let Reply::Demoted(results) = bench.ask(Request::Demote(regions)) else { panic!() };
        assert_eq!([counts[0].pages, results[0].outcome], [Err(Refusal::Shared); 2]);
        assert!(smaps_rollup(child, "Pss_Anon") <= before + Bytes::kib(64));
        assert_eq!(subject.huge(), Bytes::regions(2u64));
    });
}
