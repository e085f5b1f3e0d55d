//! `hugepaged -- COMMAND` in a cgroup with a tight `pids.max`.

use std::fs;
use std::process::Command;

use hugepaged_tests::harness::lab::Cgroup;
use hugepaged_tests::harness::{COUNT_FORKS, Subject, eventually, program};
use hugepaged_types::Bytes;

fn limited(name: &str, tasks: u32) -> Cgroup {
    let cgroup = Cgroup::new(name);
    cgroup.limit_tasks(tasks);
    cgroup
}

/// The children that a command could have, and the daemon's log.
fn count_forks(cgroup: &Cgroup, mut launcher: Command) -> (u32, String) {
    let output = cgroup.wrap(launcher.args(["--", "perl", "-e", COUNT_FORKS])).output().unwrap();
    assert!(output.status.success(), "{output:?}");
    let [stdout, stderr] = [output.stdout, output.stderr].map(|it| String::from_utf8(it).unwrap());
    (stdout.parse().unwrap(), stderr)
}

#[test]
#[ignore = "needs the VM lab: ./dev test --kernel"]
fn case_34_the_command_has_all_of_a_tight_pids_max_and_is_managed() {
    let cgroup = limited("few-tasks", 4);
    let (forks, log) = count_forks(&cgroup, Command::new(program("hugepaged")));
    assert!(forks == 3 && log.contains("hugepaged: promoted"), "{forks}: {log}");

    let mut launcher = Command::new(program("hugepaged"));
    let subject = Subject::start(cgroup.wrap(launcher.arg("--").arg(program("test-subject"))));
    let subject = subject.with_hot_arena(4);
    assert!(eventually(|| subject.huge() >= Bytes::regions(4u64)));
    let membership = fs::read_to_string(format!("/proc/{}/cgroup", subject.pid())).unwrap();
    assert!(membership.contains("/few-tasks"), "{membership}");
}

#[test]
#[ignore = "needs the VM lab: ./dev test --kernel"]
fn case_34_a_command_runs_unmanaged_where_the_daemon_has_no_room() {
    let (forks, log) = count_forks(&limited("one-task", 1), Command::new(program("hugepaged")));
    assert!(forks == 0 && log.contains("runs unmanaged"), "{forks}: {log}");

    // As in a container, from which the daemon cannot move out.
    let mut launcher = Command::new("unshare");
    let read_only = "for mount in /sys/fs/cgroup /sys/fs/cgroup/memory; do
                         ! mountpoint -q $mount || mount -o remount,bind,ro $mount
                     done; exec \"$@\"";
    launcher.args(["--mount", "sh", "-ec", read_only, "sh"]).arg(program("hugepaged"));
    let (forks, log) = count_forks(&limited("contained", 12), launcher);
    assert!(forks == 11 && log.contains("runs unmanaged"), "{forks}: {log}");
}
