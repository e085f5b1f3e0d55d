//! Promotion, coalescing and the reserve keep to a process's nodes.

use hugepaged_tests::harness::{Daemon, Subject, eventually, lab};
use hugepaged_tests::order::Order;
use hugepaged_types::Bytes;

use crate::{enter, pages_on};

#[test]
#[ignore = "needs the VM lab: ./dev test --kernel"]
fn promotion_coalescing_and_the_reserve_keep_to_a_bound_node() {
    let (node, _balancing) = enter();
    let mut subject = Subject::under_numactl(&format!("--membind={node}"));
    subject.order(Order::Reserve { regions: 64 });
    subject.fill(0..16, 512);
    subject.heat(0..8);
    let daemon = Daemon::managing(&subject, "coalesce.enabled = true\npromotion.fault = '2MiB'");
    daemon.wait_for_huge(&subject, 8);
    assert!(eventually(|| subject.contiguity(0..16, 1).0 == 1), "{}", daemon.text("ps"));
    let (zeroed_faults, mut top) = (lab::vmstat("thp_reserve_zeroed_alloc"), 16);
    assert!(eventually(|| {
        top += 1;
        subject.order(Order::Touch { regions: top - 1..top, pages: 1 });
        lab::vmstat("thp_reserve_zeroed_alloc") > zeroed_faults
    }));
    assert_eq!(Bytes::pages(pages_on(&subject, node)), Bytes::regions(top));
    subject.verify();
}

#[test]
#[ignore = "needs the VM lab: ./dev test --kernel"]
fn interleaved_memory_stays_interleaved() {
    let (node, _balancing) = enter();
    let mut subject = Subject::under_numactl(&format!("--interleave=0,{node}")).with_hot_arena(16);
    let daemon = Daemon::managing(&subject, "coalesce.enabled = true");
    daemon.wait_for_huge(&subject, 16);
    (0..2).for_each(|_| daemon.wait_for_scans([subject.pid()]));
    assert_eq!([pages_on(&subject, 0), pages_on(&subject, node)], [8 * 512; 2]);
    subject.verify();
}
