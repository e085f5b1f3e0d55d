//! Shared memory under cgroups and under the host's `shmem_enabled`.

use hugepaged_tests::harness::lab::{Cgroup, Setting};
use hugepaged_tests::harness::{Daemon, Launch, Segment, Subject, eventually, smaps_rollup};
use hugepaged_tests::order::{Mapped, Order};
use hugepaged_types::Bytes;

const SHMEM_ENABLED: &str = "/sys/kernel/mm/transparent_hugepage/shmem_enabled";
const REGIONS: u64 = 8;

fn mapper_in(cgroup: &Cgroup, segment: &Segment) -> Subject {
    let mut subject = Subject::start(cgroup.wrap(&Subject::command()));
    let (path, how) = (segment.path(), Mapped::Writable);
    subject.order(Order::MapObject { path, regions: REGIONS, first_page: 0, how });
    subject
}

#[test]
#[ignore = "needs the VM lab: ./dev test --kernel"]
fn a_promotion_moves_no_charge_under_another_cgroups_limit() {
    let [payer, reader] = ["payer", "reader"].map(Cgroup::new);
    reader.limit(Bytes::mib(100));
    let segment = Segment::new(REGIONS);
    let mut loader = mapper_in(&payer, &segment);
    loader.fill(0..REGIONS, 512);
    drop(loader);
    let mut subject = mapper_in(&reader, &segment);
    subject.adopt(0..REGIONS, 512);
    subject.heat(0..REGIONS);
    let before = reader.usage();

    let daemon = Daemon::managing(&subject, "");
    daemon.wait_for_state(subject.pid(), "other-cgroup", Bytes::regions(REGIONS));
    assert_eq!(subject.pmd_mapped(), Bytes::ZERO);
    drop(daemon);

    // With a mapper in the cgroup that pays, the collapse goes through that one.
    let idle = mapper_in(&payer, &segment);
    let daemon = Launch::on([subject.pid(), idle.pid()]).start();
    daemon.wait_for_pmds(&subject, REGIONS);
    assert!(reader.usage() < before + Bytes::REGION, "{} after {before}", reader.usage());
    assert!(payer.usage() >= Bytes::regions(REGIONS));
    subject.verify();
}

#[test]
#[ignore = "needs the VM lab: ./dev test --kernel"]
fn case_8_a_segment_in_a_nearly_full_cgroup_waits_for_room() {
    let (cgroup, segment) = (Cgroup::new("full-of-shmem"), Segment::new(REGIONS));
    cgroup.forbid_swap();
    let mut subject = mapper_in(&cgroup, &segment);
    subject.fill(0..REGIONS, 512);
    subject.heat(0..REGIONS);
    cgroup.limit(cgroup.usage() + Bytes::mib(1));
    let daemon = Daemon::managing(&subject, "");
    daemon.wait_for_state(subject.pid(), "memory-pressure", Bytes::regions(REGIONS));
    assert_eq!(subject.pmd_mapped(), Bytes::ZERO);
    cgroup.limit(Bytes::mib(100));
    daemon.wait_for_pmds(&subject, REGIONS);
}

#[test]
#[ignore = "needs the VM lab: ./dev test --kernel"]
fn case_37_shmem_enabled_advise_aligns_a_segment_and_the_daemon_promotes_it() {
    let _advise = Setting::new(SHMEM_ENABLED, "advise");
    let mut subject = Subject::start(Subject::command());
    subject.order(Order::MapAnywhere { regions: 4, is_sysv: false });
    let huge = || smaps_rollup(subject.pid(), "ShmemPmdMapped");
    assert_eq!(huge(), Bytes::ZERO);
    let _daemon = Daemon::managing(&subject, "promotion.policy = 'sequential'");
    assert!(eventually(|| huge() == Bytes::regions(4u64)));
}

#[test]
#[ignore = "needs the VM lab: ./dev test --kernel"]
fn under_shmem_enabled_deny_nothing_is_tried() {
    let _deny = Setting::new(SHMEM_ENABLED, "deny");
    let segment = Segment::new(REGIONS);
    let subject = segment.hot_mapper();
    let daemon = Daemon::managing(&subject, "");
    daemon.wait_for_state(subject.pid(), "shared-memory", Bytes::mib(12));
    daemon.wait_for_scans([subject.pid()]);
    assert_eq!(daemon.status()["refusals"], serde_json::json!({}));
    assert_eq!(subject.pmd_mapped(), Bytes::ZERO);
}
