//! Huge pages at first touch, from the zeroed reserve.

use hugepaged_tests::harness::lab::{hardware_page_size, kernel_config, vmstat};
use hugepaged_tests::harness::{Daemon, Subject, eventually};
use hugepaged_tests::order::Order;
use hugepaged_types::{Bytes, Share};

#[test]
#[ignore = "needs the VM lab: ./dev test --kernel"]
fn one_touch_takes_a_zeroed_gigabyte_and_reclaim_gives_its_zeroes_back() {
    let mut subject = Subject::reserving(520);
    let daemon = Daemon::managing(&subject, "promotion.fault = '1GiB'");
    // Under init_on_alloc, the allocator has done the zeroing.
    let is_left_to_us = !kernel_config().contains("CONFIG_INIT_ON_ALLOC_DEFAULT_ON=y");
    let metric = if is_left_to_us { "prezeroed_bytes_total" } else { "reserved_bytes" };
    let is_zeroed = || daemon.metric(metric) == Bytes::GIGABYTE.0;
    assert!(eventually(is_zeroed), "{}", daemon.text("metrics"));
    // The last request is counted as it is sent.
    daemon.wait_for_scans([subject.pid()]);

    subject.order(Order::Touch { regions: 100..101, pages: 1 });
    assert_eq!(subject.gigantic(), Bytes::GIGABYTE);
    subject.order(Order::Touch { regions: 0..520, pages: 1 });
    let size_at = |region| hardware_page_size(subject.pid(), Subject::region(region).start());
    assert_eq!([size_at(0), size_at(519)], ["1G", "2M"]);
    subject.verify();

    daemon.text(&format!("reclaim --pid {} --max 32M", subject.pid()));
    assert!(subject.gigantic() == Bytes::ZERO && subject.anonymous() < Bytes::GIGABYTE);
}

#[test]
#[ignore = "needs the VM lab: ./dev test --kernel"]
fn auto_grants_huge_faults_to_dense_growth_within_the_cap_and_the_lead() {
    let mut subject = Subject::reserving(4096);
    subject.fill(0..128, 512);
    let daemon = Daemon::managing(&subject, "");
    let mut top = 128;
    let zeroed_faults = vmstat("thp_reserve_zeroed_alloc");
    assert!(eventually(|| {
        top += 4;
        subject.order(Order::Touch { regions: top - 4..top, pages: 512 });
        vmstat("thp_reserve_zeroed_alloc") > zeroed_faults + 4
    }));

    // No daemon could see this burst in time. On huge pages it would take 2 GiB.
    let own = Bytes::regions(top) + Bytes::pages(1024u64) + Bytes::mib(1);
    subject.order(Order::Touch { regions: top..top + 1024, pages: 1 });
    let excess = || subject.anonymous().saturating_sub(Share::percent(102).of(own));
    for _ in 0..2 {
        assert!(excess() <= Bytes::mib(16), "{} too much", excess());
        daemon.wait_for_scans([subject.pid()]);
    }
    assert!(eventually(|| excess() <= Bytes::mib(1)), "{} too much", excess());
    subject.order(Order::VerifyData);
}

#[test]
#[ignore = "needs the VM lab: ./dev test --kernel"]
fn case_39_a_dense_heap_finds_huge_pages_at_its_first_touch() {
    let mut subject = Subject::reserving(48);
    let daemon = Daemon::managing(&subject, "");
    // The cap alone allows no huge fault below 100 MiB.
    let mut huge_at_once = 0;
    for start in (0..48).step_by(4) {
        daemon.wait_for_scans([subject.pid()]);
        subject.order(Order::Touch { regions: start..start + 4, pages: 1 });
        huge_at_once += subject.huge_among(start..start + 4).len();
        subject.order(Order::Touch { regions: start..start + 4, pages: 512 });
    }
    assert!(huge_at_once >= 16, "{huge_at_once}");
    subject.verify();
}
