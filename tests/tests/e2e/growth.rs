//! Huge pages ahead of a heap that grows, where the kernel can make them, and just behind it.

use std::fs;

use hugepaged_tests::harness::{Daemon, Launch, Subject, eventually, lab};
use hugepaged_tests::needs_real_kernel;
use hugepaged_tests::order::Order;
use hugepaged_types::{Bytes, Share};

const REGIONS: u64 = 1024;

/// A subject that fills its arena one region at a time, in either direction.
struct Heap {
    subject: Subject,
    daemon: Daemon,
    is_downward: bool,
    steps: u64,
    /// What it would hold with no daemon.
    own: Bytes,
}

/// Whether this kernel collapses an empty region on the right node, by a trial of our own.
fn kernel_allows_a_lead() -> bool {
    let mut subject = Subject::reserving(2);
    subject.fill(0..1, 1);
    subject.order(Order::ReadHoles(1..2));
    let has_one_node = !fs::exists("/sys/devices/system/node/node1").unwrap();
    subject.order(Order::TryCollapse(1)) != 0 && has_one_node && lab::kernel().is_none()
}

impl Heap {
    /// `None` where there can be no lead, once the daemon has said so too.
    fn start(is_downward: bool) -> Option<Self> {
        let subject = Subject::reserving(REGIONS);
        let daemon = Launch::on([subject.pid()]).start();
        let status = daemon.status();
        let has_lead = kernel_allows_a_lead() && status["sampler"] == "bpf";
        assert_eq!(status["capabilities"]["prefault"] == "available", has_lead, "{status}");
        // Under THP `always`, the kernel is there first.
        let own = subject.anonymous();
        (has_lead && status["host_thp"] == "madvise").then_some(Self {
            subject,
            daemon,
            is_downward,
            steps: 0,
            own,
        })
    }

    fn next(&self) -> u64 {
        if self.is_downward { REGIONS - 1 - self.steps } else { self.steps }
    }

    fn is_next_huge(&self) -> bool {
        !self.subject.huge_among(self.next()..self.next() + 1).is_empty()
    }

    fn grow(&mut self, pages: u64) {
        self.subject.order(Order::Touch { regions: self.next()..self.next() + 1, pages });
        self.steps += 1;
        self.own += Bytes::pages(pages);
        assert!(self.excess() <= Bytes::mib(16), "{} too much", self.excess());
    }

    /// What it holds beyond the cap on added memory.
    fn excess(&self) -> Bytes {
        self.subject.anonymous().saturating_sub(Share::percent(102).of(self.own))
    }

    fn grow_until_it_has_a_lead(&mut self) {
        let has_lead = eventually(|| {
            self.grow(512);
            self.steps > 16 && self.is_next_huge()
        });
        assert!(has_lead, "{}", self.daemon.log());
    }
}

#[test]
fn case_39_a_dense_heap_finds_huge_pages_ahead_and_unused_ones_are_taken_back() {
    needs_real_kernel!();
    for mut heap in [false, true].into_iter().filter_map(Heap::start) {
        heap.grow_until_it_has_a_lead();
        // This uses one huge page, and leaves another unused.
        heap.grow_until_it_has_a_lead();
        assert!(eventually(|| heap.subject.anonymous() <= heap.own + Bytes::mib(1)));
        assert!(heap.subject.huge() >= Bytes::REGION && !heap.is_next_huge());
        heap.subject.verify();
    }
}

#[test]
fn case_39_a_heap_that_turns_sparse_ends_within_the_cap() {
    needs_real_kernel!();
    let Some(mut heap) = Heap::start(false) else { return };
    heap.grow_until_it_has_a_lead();
    let mut on_base_pages = 0;
    assert!(eventually(|| {
        on_base_pages = if heap.is_next_huge() { 0 } else { on_base_pages + 1 };
        heap.grow(32);
        on_base_pages == 16
    }));
    assert!(eventually(|| heap.excess() <= Bytes::mib(1)), "{} too much", heap.excess());
    heap.subject.verify();
}

#[test]
fn without_a_lead_what_continues_hot_growth_is_promoted_unsampled() {
    needs_real_kernel!();
    let mut subject = Subject::reserving(32);
    let daemon = Daemon::managing(&subject, "promotion.fault = '4KiB'");
    daemon.wait_for_scans([subject.pid()]);
    daemon.json("pause");
    subject.fill(0..8, 512);
    subject.heat(0..8);
    daemon.json("resume");
    daemon.wait_for_huge(&subject, 8);
    daemon.wait_for_scans([subject.pid()]);

    // Neither part is ever touched again.
    subject.fill(8..12, 512);
    subject.fill(20..24, 512);
    daemon.wait_for_huge(&subject, 12);
    daemon.wait_for_state(subject.pid(), "cold", Bytes::mib(8));
    assert_eq!(subject.huge_among(0..32), Vec::from_iter(0..12));
    subject.verify();
}
