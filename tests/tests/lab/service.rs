//! Service mode.

use std::{fs, iter, thread};

use hugepaged_tests::harness::lab::{Cgroup, Setting};
use hugepaged_tests::harness::{Daemon, Launch, Redis, Subject, eventually, smaps_rollup};
use hugepaged_types::Bytes;
use nix::sys::signal::Signal;

#[test]
#[ignore = "needs the VM lab: ./dev test --kernel"]
fn the_service_observes_until_a_drop_in_names_a_unit() {
    let unit = Cgroup::new("system.slice/search.service");
    let mut search = Subject::hot(4);
    let other = Subject::hot(4);
    let daemon = Launch::service().start();
    daemon.wait_for_state(search.pid(), "observed", Bytes::regions(4u64));

    unit.take_in(search.pid());
    fs::create_dir_all("/etc/hugepaged/conf.d").unwrap();
    fs::write("/etc/hugepaged/conf.d/search.toml", "[[rule]]\nunit = 'search.service'").unwrap();
    daemon.text("reload");
    fs::remove_file("/etc/hugepaged/conf.d/search.toml").unwrap();
    daemon.wait_for_huge(&search, 4);
    assert!(eventually(
        || daemon.json("explain --unit search")["bytes_by_state"]["huge"] == search.huge().0
    ));
    assert_eq!(other.huge(), Bytes::ZERO);
    search.verify();
}

#[test]
#[ignore = "needs the VM lab: ./dev test --kernel"]
fn a_scoped_run_takes_its_process_from_the_service_and_gives_it_back() {
    let subject = Subject::hot(4);
    let scoped = Daemon::managing(&subject, "promotion.policy = 'off'");
    let witness = Subject::hot(1);
    let service = Launch::service().config("[[rule]]\ncomm = 'test-subject'").start();
    service.wait_for_huge(&witness, 1);
    service.wait_for_scans([witness.pid()]);
    assert_eq!((service.row(subject.pid()).is_null(), subject.huge()), (true, Bytes::ZERO));
    drop(scoped);
    service.wait_for_huge(&subject, 4);
}

#[test]
#[ignore = "needs the VM lab: ./dev test --kernel"]
fn case_4_redis_is_left_alone_until_it_is_named() {
    let redis = Redis::start(false);
    redis.call(&["DEBUG", "POPULATE", "4000", "key", "4000"]);
    let digest = redis.digest();
    let is_huge = || smaps_rollup(redis.pid(), "AnonHugePages") > Bytes::ZERO;
    // Address order takes cold memory too, so only the rule can keep it off.
    let eager = "promotion.policy = 'sequential'\n";
    let witness = Subject::hot(1);
    let daemon = Launch::service().config(&format!("{eager}[[rule]]\nmode = 'manage'")).start();
    daemon.wait_for_huge(&witness, 1);
    daemon.wait_for_state(redis.pid(), "left-alone", Bytes::mib(8));
    daemon.wait_for_scans([redis.pid()]);
    assert!(!is_huge());
    daemon.reload(&format!("{eager}[[rule]]\ncomm = 'redis-server'"));
    assert!(eventually(is_huge));
    assert_eq!(redis.digest(), digest);
    drop(daemon);

    let by_flag = Redis::start(false);
    by_flag.call(&["DEBUG", "POPULATE", "4000", "key", "4000"]);
    let _daemon = Launch::on([by_flag.pid()]).config(eager).start();
    assert!(eventually(|| smaps_rollup(by_flag.pid(), "AnonHugePages") > Bytes::ZERO));
}

#[test]
#[ignore = "needs the VM lab: ./dev test --kernel"]
fn case_15_a_stranger_with_a_reused_pid_is_not_touched() {
    let use_up_a_pid = || thread::spawn(|| nix::unistd::gettid().as_raw()).join().unwrap();
    // PIDs wrap around to 300.
    while use_up_a_pid() < 400 {}
    let (keeper, subject) = (Subject::hot(1), Subject::hot(4));
    let pid = subject.pid();
    let daemon = Launch::on([pid, keeper.pid()]).config("promotion.max_huge = 0").start();
    daemon.wait_for_state(pid, "max-huge", Bytes::regions(4u64));
    // Stopped, it cannot see the PID unused in between.
    daemon.signal(Signal::SIGSTOP);
    drop(subject);
    let _wrap = Setting::new("/proc/sys/kernel/pid_max", &(pid + 1).to_string());
    let is_next = |tids: &[i32; 2]| tids[1] == pid;
    let mut pairs =
        iter::successors(Some([0, use_up_a_pid()]), |tids| Some([tids[1], use_up_a_pid()]));
    let [previous, _] = pairs.find(is_next).unwrap();
    while use_up_a_pid() != previous {}
    let stranger = Subject::hot(4);
    assert_eq!(stranger.pid(), pid);
    daemon.signal(Signal::SIGCONT);
    daemon.reload("");
    daemon.wait_for_huge(&keeper, 1);
    daemon.wait_for_scans([keeper.pid()]);
    assert_eq!((daemon.row(pid).is_null(), stranger.huge()), (true, Bytes::ZERO));
}

#[test]
#[ignore = "needs the VM lab: ./dev test --kernel"]
fn the_service_works_on_when_it_can_start_no_thread() {
    let unit = Cgroup::new("hugepaged.service");
    let witness = Subject::hot(1);
    let daemon = Launch::service().config("").start();
    daemon.wait_for_state(witness.pid(), "observed", Bytes::REGION);
    unit.take_in(daemon.pid());
    unit.forbid_new_tasks();

    let mut newcomer = Subject::hot(4);
    daemon.reload("[[rule]]\ncomm = 'test-subject'");
    daemon.wait_for_huge(&newcomer, 4);
    let refusal = daemon.ctl("record --for 1s /tmp/refused.rec");
    assert!(String::from_utf8_lossy(&refusal.stderr).contains("cannot start a thread"));
    assert!(!daemon.log().contains("panicked"));
    newcomer.verify();
}
