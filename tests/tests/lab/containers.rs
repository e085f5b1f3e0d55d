//! Pods as the kubelet lays them out, in real namespaces. No cluster runs.

use std::fs;
use std::process::Command;

use hugepaged_tests::harness::lab::Cgroup;
use hugepaged_tests::harness::{Launch, Subject, eventually, smaps_rollup};
use hugepaged_types::Bytes;

struct Container {
    subject: Subject,
    /// As the host sees it. In the container it is 1.
    pid: i32,
    cgroup: Cgroup,
}

fn id(digit: char) -> String {
    digit.to_string().repeat(64)
}

/// Like a runtime, it enters the cgroup before it takes a view of cgroups of its own.
fn run(path: &str) -> Container {
    let cgroup = Cgroup::new(path);
    let mut command = Command::new("unshare");
    command
        .args(["--pid", "--cgroup", "--mount-proc", "--kill-child"])
        .arg(Subject::command().get_program());
    let subject = Subject::start(cgroup.wrap(&command)).with_hot_arena(4);
    let children =
        fs::read_to_string(format!("/proc/{0}/task/{0}/children", subject.pid())).unwrap();
    let pid = children.trim().parse().unwrap();
    assert_eq!(
        procfs::process::Process::new(pid).unwrap().status().unwrap().nspid,
        Some(vec![pid, 1])
    );
    Container { subject, pid, cgroup }
}

#[test]
#[ignore = "needs the VM lab: ./dev test --kernel"]
fn a_daemon_in_a_pod_matches_other_pods_and_keeps_to_their_limits() {
    let systemd = "kubepods.slice/kubepods-burstable.slice/kubepods-burstable-pod";
    let mut named = run(&format!("{systemd}a_1.slice/cri-containerd-{}.scope", id('1')));
    let sidecar = run(&format!("{systemd}a_1.slice/cri-containerd-{}.scope", id('2')));
    let by_uid = run(&format!("kubepods/besteffort/podb-2/{}", id('3')));
    let guaranteed = run(&format!("kubepods/podc-3/crio-{}", id('4')));
    let full = run(&format!("kubepods/podd-4/crio-{}", id('5')));
    full.cgroup.limit(Bytes(full.cgroup.usage().0 * 100 / 95));
    fs::create_dir_all("/var/log/containers").unwrap();
    for (container, digit) in [("server", '1'), ("proxy", '2')] {
        fs::write(format!("/var/log/containers/search-0_prod_{container}-{}.log", id(digit)), "")
            .unwrap();
    }

    let rules = "[[rule]]\npod = 'prod/search-*'\ncontainer = 'server'\n[[rule]]\npod = 'b-2'\n[[rule]]\nqos = 'guaranteed'";
    let own = Cgroup::new(&format!("{systemd}e_5.slice/cri-containerd-{}.scope", id('6')));
    let daemon = Launch::service().config(rules).in_container(&own).start();
    let huge = |container: &Container| smaps_rollup(container.pid, "AnonHugePages");
    for container in [&named, &by_uid, &guaranteed] {
        assert!(eventually(|| huge(container) == Bytes::regions(4u64)), "{}", daemon.text("ps"));
    }
    daemon.wait_for_state(full.pid, "memory-pressure", Bytes::REGION);
    daemon.wait_for_scans([named.pid, full.pid]);
    assert_eq!([huge(&sidecar), huge(&full)], [Bytes::ZERO; 2]);
    named.subject.verify();

    assert_eq!(
        [&daemon.row(named.pid)["pod"], &daemon.row(by_uid.pid)["pod"]],
        ["prod/search-0", "b-2"]
    );
    let actions = daemon.json("log --unit prod/search-0")["actions"].take();
    assert!(
        actions[0].is_object()
            && actions.as_array().unwrap().iter().all(|action| action["pid"] == named.pid)
    );
    assert_eq!(daemon.metric("unit_huge_bytes{unit=\"prod/search-0\"}"), huge(&named).0);
    assert!(eventually(|| daemon.log().contains("prod/search-0: promoted")), "{}", daemon.log());
}
