//! 1 GiB pages by promotion.

use hugepaged_tests::harness::lab::{Cgroup, hardware_page_size, vmstat};
use hugepaged_tests::harness::{Daemon, Subject, eventually};
use hugepaged_tests::order::Order;
use hugepaged_types::Bytes;

use crate::fragmentation::CachedFile;

/// A hot gigabyte and eight more regions, of which some start on base pages and most on huge ones.
fn mixed(cgroup: &Cgroup) -> Subject {
    let mut subject = Subject::start(cgroup.wrap(&Subject::command()));
    subject.order(Order::Reserve { regions: 520 });
    subject.advise(0..520, libc::MADV_HUGEPAGE);
    subject.order(Order::Touch { regions: 32..512, pages: 512 });
    subject.fill(0..520, 512);
    subject.heat(0..520);
    subject
}

#[track_caller]
fn wait_for_gigantic(daemon: &Daemon, subject: &Subject, expected: Bytes) {
    let is_reached = eventually(|| subject.gigantic() == expected);
    assert!(is_reached, "{}", daemon.text(&format!("explain --pid {}", subject.pid())));
}

fn reserved() -> Bytes {
    Bytes::pages(vmstat("nr_kernel_misc_reclaimable").cast_unsigned())
}

#[test]
#[ignore = "needs the VM lab: ./dev test --kernel"]
fn a_killed_daemon_loses_nothing_and_the_next_makes_one_page_of_the_gigabyte() {
    let cgroup = Cgroup::new("gigantic");
    let mut subject = mixed(&cgroup);
    let charged = cgroup.usage();
    assert!(subject.huge() < Bytes::GIGABYTE);

    let slow = Daemon::managing(&subject, "gigantic.enabled = true\npromotion.rate = '64MiB/s'");
    let is_under_way = || slow.text("metrics").contains(r#"moved_bytes_total{cause="gigantic"}"#);
    assert!(eventually(is_under_way), "{}", slow.text(&format!("explain --pid {}", subject.pid())));
    assert!(reserved() > Bytes::mib(128));
    drop(slow);
    assert!(eventually(|| reserved() == Bytes::ZERO));
    assert_eq!(subject.gigantic(), Bytes::ZERO);

    let daemon = Daemon::managing(&subject, "gigantic.enabled = true");
    wait_for_gigantic(&daemon, &subject, Bytes::GIGABYTE);
    daemon.wait_for_huge(&subject, 520);
    let size_at = |region| hardware_page_size(subject.pid(), Subject::region(region).start());
    assert_eq!([size_at(0), size_at(511), size_at(512)], ["1G", "1G", "2M"]);
    assert!(eventually(|| daemon.row(subject.pid())["gigantic_bytes"] == Bytes::GIGABYTE.0));
    assert!(cgroup.usage().0.abs_diff(charged.0) < Bytes::mib(4).0);
    assert!(eventually(|| reserved() == Bytes::ZERO));
    subject.verify();

    let frames = subject.frames(0..512);
    subject.order(Order::Fork);
    assert_eq!(subject.gigantic(), Bytes::ZERO);
    subject.order(Order::EndFork);
    wait_for_gigantic(&daemon, &subject, Bytes::GIGABYTE);
    assert!(subject.frames(0..512) == frames, "it comes back in place");

    daemon.reload("");
    wait_for_gigantic(&daemon, &subject, Bytes::ZERO);
    assert!(subject.huge() >= Bytes::regions(520u64));
    subject.verify();
}

#[test]
#[ignore = "needs the VM lab: ./dev test --kernel --full"]
fn long_a_coalesced_gigabyte_becomes_one_page_with_no_further_copy() {
    let cgroup = Cgroup::new("coalesced");
    let mut subject = mixed(&cgroup);
    subject.heat([]);
    let daemon = Daemon::managing(&subject, "coalesce.enabled = true\npromotion.policy = 'off'");
    assert!(eventually(|| subject.contiguity(0..512, 1).0 == 1), "{}", daemon.text("ps"));
    let frames = subject.frames(0..512);
    subject.heat(0..520);
    daemon.reload("coalesce.enabled = true\ngigantic.enabled = true");
    wait_for_gigantic(&daemon, &subject, Bytes::GIGABYTE);
    assert!(subject.frames(0..512) == frames);
    assert_eq!(hardware_page_size(subject.pid(), Subject::region(7).start()), "1G");
    subject.verify();
}

#[test]
#[ignore = "needs the VM lab: ./dev test --kernel --full"]
fn long_a_gigabyte_is_made_also_when_page_cache_fills_memory() {
    let cgroup = Cgroup::new("beside-cache");
    let mut subject = mixed(&cgroup);
    subject.heat([]);
    let daemon = Daemon::managing(&subject, "gigantic.enabled = true");
    let _cache = CachedFile::fill_memory();
    assert!(Bytes::pages(vmstat("nr_free_pages").cast_unsigned()) < Bytes::mib(256));
    subject.heat(0..520);
    wait_for_gigantic(&daemon, &subject, Bytes::GIGABYTE);
    subject.verify();
}
