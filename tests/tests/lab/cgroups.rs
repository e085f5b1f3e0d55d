//! Cgroups that come and go.

use hugepaged_tests::harness::lab::Cgroup;
use hugepaged_tests::harness::{Launch, Subject};

#[test]
#[ignore = "needs the VM lab: ./dev test --kernel"]
fn a_removed_cgroup_raises_no_alarm() {
    let cgroup = Cgroup::new("removed");
    let subject = Subject::start(cgroup.wrap(&Subject::command())).with_hot_arena(64);
    // With a promotion every half second, one of them finds the process gone before a scan does.
    let config = "promotion.rate = '4MiB/s'\n[[rule]]\ncomm = 'test-subject'";
    let daemon = Launch::service().config(config).start();
    daemon.wait_for_huge(&subject, 1);
    // Until the scans have nothing more to tell.
    daemon.wait_for_scans([subject.pid()]);
    drop(subject);
    drop(cgroup);
    // A limit is reported once it has been unreadable for 4 s, so only time can tell.
    std::thread::sleep(std::time::Duration::from_secs(9));
    assert!(!daemon.log().contains("cannot read the memory limit"));
}
