//! Page tables that follow a thin process.

use std::fs;
use std::process::Command;

use hugepaged_tests::harness::lab::{Setting, pin, run};
use hugepaged_tests::harness::{Daemon, Launch, Memcached, Subject, eventually};
use hugepaged_tests::order::Order;

use crate::{BALANCING, enter, pages_on, tables_on};

/// One page in each makes as many tables, at little cost.
const REGIONS: u64 = 2000;
const MIGRATED: &str = "migrated_page_tables_total";

fn kib_after(key: &str, path: &str) -> u64 {
    let text = fs::read_to_string(path).unwrap();
    let mut words = text.split_whitespace().skip_while(|word| *word != key);
    words.nth(1).unwrap().parse().unwrap()
}

/// Follows how much of a process's tables has come to a node.
struct Arrivals {
    pid: i32,
    node: u64,
    before: u64,
}

impl Arrivals {
    fn watch(pid: i32, node: u64) -> Self {
        Self { pid, node, before: tables_on(node) }
    }

    fn percent(&self) -> f64 {
        let all = kib_after("VmPTE:", &format!("/proc/{}/status", self.pid));
        tables_on(self.node).saturating_sub(self.before) as f64 * 100.0 / all as f64
    }

    #[track_caller]
    fn wait(&self, daemon: &Daemon, what: &str) {
        assert!(
            eventually(|| self.percent() >= 98.0),
            "{}%\n{}",
            self.percent(),
            daemon.text("ps")
        );
        println!("{what}: {:.1}% of the tables are on node {}", self.percent(), self.node);
    }
}

#[test]
#[ignore = "needs the VM lab: ./dev test --kernel"]
fn after_migratepages_the_tables_stay_without_the_daemon_and_follow_with_it() {
    let (node, _balancing) = enter();
    let mut subject = Subject::reserving(REGIONS);
    subject.fill(0..REGIONS, 1);
    // Huge pages have tables too, as deposits.
    subject.advise(0..64, libc::MADV_COLLAPSE);
    let arrivals = Arrivals::watch(subject.pid(), node);
    pin(subject.pid(), node);
    run(&format!("migratepages {} 0 {node}", subject.pid()));
    assert!(pages_on(&subject, 0) == 0 && arrivals.percent() < 1.0);

    let daemon = Daemon::managing(&subject, "");
    arrivals.wait(&daemon, "migratepages");
    assert_eq!(daemon.status()["page_tables"], "migrating");
    let is_shown =
        || daemon.row(subject.pid())["page_tables"]["percent_local"].as_f64() >= Some(98.0);
    assert!(eventually(is_shown));
    assert!(daemon.metric(r#"page_tables{place="local",rule=""}"#) > REGIONS);

    // The threads stay, so only the data tells of this move.
    run(&format!("migratepages {} {node} 0", subject.pid()));
    assert!(eventually(|| arrivals.percent() < 2.0), "{}", arrivals.percent());
    subject.order(Order::VerifyData);
}

#[test]
#[ignore = "needs the VM lab: ./dev test --kernel"]
fn after_automatic_balancing_the_tables_follow() {
    let (node, _balancing) = enter();
    let mut subject = Subject::reserving(REGIONS);
    subject.fill(0..REGIONS, 1);
    let arrivals = Arrivals::watch(subject.pid(), node);
    let _eager = eager_balancing();
    pin(subject.pid(), node);
    subject.heat(0..REGIONS);
    assert!(eventually(|| pages_on(&subject, node) > REGIONS / 4), "balancing does not start");
    assert!(arrivals.percent() < 1.0);
    arrivals.wait(&Daemon::managing(&subject, ""), "balancing");
    subject.order(Order::VerifyData);
}

fn eager_balancing() -> [Setting; 4] {
    let tunable = |name, value| {
        Setting::new(&format!("/sys/kernel/debug/sched/numa_balancing/{name}"), value)
    };
    [
        tunable("scan_period_min_ms", "20"),
        tunable("scan_period_max_ms", "100"),
        tunable("scan_delay_ms", "20"),
        Setting::new(BALANCING, "1"),
    ]
}

/// As in section 4.3 of vMitosis: the scheduler moves a server that is in use, and balancing follows.
#[test]
#[ignore = "needs the VM lab: ./dev test --kernel"]
fn memcached_serves_correct_values_while_its_data_and_tables_migrate() {
    const KEYS: u64 = 600;
    let (node, _balancing) = enter();
    let mut server = Memcached::start(Command::new("env"));
    (0..KEYS).for_each(|key| server.set(key));
    let daemon = Launch::on([server.pid()]).config("promotion.policy = 'off'").start();
    let arrivals = Arrivals::watch(server.pid(), node);
    let _eager = eager_balancing();
    pin(server.pid(), node);
    let mut serves_until = |percent| {
        eventually(|| {
            (0..KEYS).for_each(|key| server.verify(key));
            arrivals.percent() >= percent
        })
    };
    // Balancing leaves what is never touched, and the libraries that others map too.
    assert!(serves_until(50.0), "{}%", arrivals.percent());
    println!("memcached, balancing: {:.1}%", arrivals.percent());
    // The libraries' pages lie wherever they were first read.
    run(&format!("migratepages {} 0-{} {node}", arrivals.pid, node - 1));
    assert!(serves_until(98.0), "{}%\n{}", arrivals.percent(), daemon.text("ps"));
    println!("memcached, then migratepages: {:.1}%", arrivals.percent());
}

#[test]
#[ignore = "needs the VM lab: ./dev test --kernel"]
fn a_wide_process_causes_no_ping_pong() {
    let (node, _balancing) = enter();
    let mut subject = Subject::reserving(REGIONS);
    let main_thread_to = |pid, node| run(&format!("taskset --pid --cpu-list {node} {pid}"));
    subject.fill(0..REGIONS / 2, 1);
    main_thread_to(subject.pid(), node);
    subject.fill(REGIONS / 2..REGIONS, 1);
    let daemon = Daemon::managing(&subject, "sampling.steady_interval = '500ms'");
    let numa = || daemon.row(subject.pid())["page_tables"]["numa"].clone();
    assert!(eventually(|| numa() == "wide"));
    let before = tables_on(node);
    // The main thread drags parts of the memory to and fro.
    let (low, high) = (0..REGIONS / 4, REGIONS * 3 / 4..REGIONS);
    for (part, to) in [(&low, node), (&high, 0), (&low, 0), (&high, node)] {
        main_thread_to(subject.pid(), to);
        subject.order(Order::Purge { regions: part.clone(), keep: 0 });
        subject.fill(part.clone(), 1);
        // This sets the pace: the thread is back on each node before the daemon forgets it there.
        std::thread::sleep(std::time::Duration::from_secs(3));
    }
    assert_eq!((daemon.metric(MIGRATED), tables_on(node)), (0, before));
}

#[test]
#[ignore = "needs the VM lab: ./dev test --kernel"]
fn cpuless_nodes_get_no_tables_however_much_data_they_get() {
    let (node, _balancing) = enter();
    let mut subject = Subject::reserving(REGIONS);
    subject.fill(0..REGIONS, 1);
    let arrivals = Arrivals::watch(subject.pid(), node);
    run(&format!("migratepages {} 0 {node}", subject.pid()));
    assert_eq!(pages_on(&subject, node), REGIONS);

    let daemon = Daemon::managing(&subject, "");
    let percent_local = || daemon.row(subject.pid())["page_tables"]["percent_local"].as_f64();
    assert!(eventually(|| percent_local().is_some()));
    assert!(percent_local() >= Some(98.0) && arrivals.percent() < 1.0, "{}", daemon.text("ps"));
    // The libraries' tables may follow their pages, which lie wherever they were first read.
    assert!(daemon.metric(MIGRATED) < REGIONS / 100);
}
