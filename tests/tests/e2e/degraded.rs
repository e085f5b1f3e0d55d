//! Machines that lack something. The daemon sees fixtures, in a mount namespace of its own.

use std::process::Command;
use std::time::Duration;

use hugepaged_tests::harness::{
    Daemon, Launch, Subject, eventually, public_copy, splitting_frees, without_madv_collapse,
};
use hugepaged_tests::needs_real_kernel;
use hugepaged_tests::order::Order;
use hugepaged_types::Bytes;

use crate::NOBODY;

fn lines_with(daemon: &Daemon, words: &str) -> usize {
    daemon.log().lines().filter(|line| line.contains(words)).count()
}

#[test]
fn case_19_without_btf_or_page_idle_residency_serves_and_says_so() {
    needs_real_kernel!("unshare");
    let mut subject = Subject::hot(4);
    subject.order(Order::Purge { regions: 3..4, keep: 10 });
    let launch = Launch::on([subject.pid()]).faking("/dev/mmshim", "");
    let daemon = launch.hiding("/sys/kernel/btf").hiding("/sys/kernel/mm/page_idle").start();
    daemon.wait_for_huge(&subject, 3);
    assert_eq!(subject.huge_among(0..4), [0, 1, 2]);
    assert_eq!(daemon.status()["sampler"], "residency");
    assert_eq!(
        [lines_with(&daemon, "no BTF"), lines_with(&daemon, "falls back to residency")],
        [1, 1]
    );
    assert!(daemon.text(&format!("explain --regions --pid {}", subject.pid())).contains("unknown"));
    daemon.text("status --check");
    subject.verify();
}

#[test]
fn case_19_under_unreadable_limits_no_memory_is_added() {
    needs_real_kernel!("unshare");
    let mut subject = Subject::hot(8);
    subject.order(Order::Purge { regions: 7..8, keep: 500 });
    let daemon = Launch::on([subject.pid()]).hiding("/sys/fs/cgroup").start();
    daemon.wait_for_huge(&subject, 7);
    daemon.wait_for_state(subject.pid(), "limit-unreadable", Bytes::pages(500u64));
    assert!(eventually(|| lines_with(&daemon, "cannot read the memory limit") > 0));
    daemon.wait_for_scans([subject.pid()]);
    assert_eq!(
        (lines_with(&daemon, "cannot read the memory limit"), subject.huge()),
        (1, Bytes::regions(7u64))
    );
}

#[test]
fn case_19_without_privileges_the_check_fails_and_names_root() {
    needs_real_kernel!();
    let subject = Subject::hot(2);
    let daemon = Launch::on([subject.pid()]).as_user(NOBODY).start();
    daemon.wait_for_state(subject.pid(), "unavailable", Bytes::regions(2u64));
    let paste = daemon.advice_on(subject.pid(), "unavailable").paste;
    let advised = daemon.text(paste.strip_prefix("hugepagectl ").unwrap());
    assert!(advised.contains("needs root"), "{advised}");
    let check = daemon.ctl("status --check");
    assert!(
        !check.status.success() && String::from_utf8_lossy(&check.stderr).contains("needs root")
    );
    daemon.wait_for_scans([subject.pid()]);
    assert_eq!(lines_with(&daemon, "needs root"), 1, "{}", daemon.log());
}

#[test]
fn case_21_another_huge_page_size_is_refused() {
    needs_real_kernel!("unshare");
    let subject = Subject::hot(1);
    let launch = Launch::on([subject.pid()])
        .faking("/sys/kernel/mm/transparent_hugepage/hpage_pmd_size", "33554432\n");
    let mut daemon = launch.spawn();
    assert!(!daemon.exit_status().success());
    assert!(
        daemon.log().contains("only 2 MiB huge pages are supported, and this kernel's are 32 MiB")
    );
}

#[test]
fn the_units_capabilities_suffice_for_another_users_process() {
    needs_real_kernel!("setpriv");
    let folder = tempfile::tempdir().unwrap();
    std::fs::set_permissions(&folder, std::os::unix::fs::PermissionsExt::from_mode(0o755)).unwrap();
    let mut command = std::process::Command::new(public_copy("test-subject", folder.path()));
    std::os::unix::process::CommandExt::uid(&mut command, NOBODY);
    let mut subject = Subject::start(command).with_hot_arena(4);
    subject.order(Order::Purge { regions: 3..4, keep: 32 });
    subject.advise(3..4, libc::MADV_COLLAPSE);
    let unconfined = Daemon::managing(&subject, "promotion.policy = 'off'").status();

    let daemon = Launch::on([subject.pid()]).confined_as_packaged().start();
    assert_eq!(daemon.status()["capabilities"], unconfined["capabilities"]);
    daemon.wait_for_huge(&subject, 4);
    if splitting_frees() {
        daemon.text(&format!("reclaim --pid {}", subject.pid()));
        assert_eq!(subject.huge_among(0..4), [0, 1, 2]);
    }
    subject.verify();
}

#[test]
fn out_of_descriptors_it_names_the_limit_and_loses_no_process() {
    needs_real_kernel!("unshare");
    let subjects: Vec<_> = (0..32).map(|_| Subject::reserving(1)).collect();
    let daemon = Launch::on(subjects.iter().map(Subject::pid)).limiting_open_files(80).start();
    assert!(eventually(|| daemon.log().contains("the limit of 80 open files")), "{}", daemon.log());
    subjects.iter().for_each(|subject| assert_eq!(daemon.row(subject.pid())["pid"], subject.pid()));
}

#[test]
fn a_process_that_cannot_be_read_for_a_while_has_not_exited() {
    needs_real_kernel!("prlimit");
    let subject = Subject::hot(4);
    let mut daemon = Daemon::managing(&subject, "promotion.policy = 'off'");
    daemon.wait_for_scans([subject.pid()]);
    let pid = daemon.pid().to_string();
    let limit_open_files = |limit: u32| {
        let arguments = ["--pid", &pid, &format!("--nofile={limit}:")];
        assert!(Command::new("prlimit").args(arguments).status().unwrap().success());
    };

    limit_open_files(0);
    // Nothing can ask the daemon meanwhile. Discovery reads the process at least twice a second.
    std::thread::sleep(Duration::from_secs(2));
    assert!(!daemon.has_exited(), "{}", daemon.log());
    limit_open_files(1024);
    daemon.reload("");
    daemon.wait_for_huge(&subject, 4);
}

/// `setarch` has the kernel call itself 2.6, as one with backports has an old number.
#[test]
fn the_setup_judges_a_kernel_by_what_it_can_do_and_not_by_its_version() {
    needs_real_kernel!("setarch");
    let mut setup = Command::new("setarch");
    setup.args(["--uname-2.6", "bash", "-c", "uname -r; . scripts/setup.sh; need_kernel"]);
    setup.current_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/.."));
    let backported = setup.output().unwrap();
    assert!(
        backported.status.success() && backported.stdout.starts_with(b"2.6."),
        "{backported:?}"
    );
    let lacking = without_madv_collapse(&mut setup);
    let message = String::from_utf8_lossy(&lacking.stderr);
    assert!(!lacking.status.success() && message.contains("needs MADV_COLLAPSE"), "{lacking:?}");
}
