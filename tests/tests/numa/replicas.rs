//! Replicas of a wide process's page tables, and of a wide machine's second-level tables.

use hugepaged_tests::harness::lab::{self, Cgroup, pin, run};
use hugepaged_tests::harness::{Daemon, Launch, Subject, eventually};
use hugepaged_tests::order::{Order, Work};
use hugepaged_types::Bytes;
use nix::sys::signal::Signal;
use serde_json::json;

use crate::{enter, tables_on};

const REGIONS: u64 = 32;
/// In a node's figure, as tables of exited processes linger. An empty replica is larger.
const NOISE: Bytes = Bytes::kib(20);
/// Base pages need the most tables. Those of libraries would migrate, and be taken for replicas.
pub const REPLICATE: &str =
    "page_tables.replicate = true\npage_tables.migrate = false\npromotion.policy = 'off'\n";

/// A process with half its data and its main thread on `node`, and the rest on node 0.
pub struct Spread {
    pub subject: Subject,
    cgroup: Cgroup,
    node: u64,
    /// Before it had any replica.
    on_node: Bytes,
    charged: Bytes,
}

impl Spread {
    pub fn to(node: u64) -> Self {
        let cgroup = Cgroup::new(&format!("spread-to-{node}"));
        let mut subject = Subject::start(cgroup.wrap(&Subject::command()));
        subject.order(Order::Reserve { regions: REGIONS });
        subject.fill(0..REGIONS / 2, 512);
        run(&format!("taskset --pid --cpu-list {node} {}", subject.pid()));
        subject.fill(REGIONS / 2..REGIONS, 512);
        let status = procfs::process::Process::new(subject.pid()).unwrap().status().unwrap();
        // A cgroup's figures lag.
        let mut charged = Bytes::ZERO;
        assert!(eventually(|| {
            charged = cgroup.page_tables();
            charged >= Bytes::kib(status.vmpte.unwrap())
        }));
        Self { subject, cgroup, node, on_node: Bytes::kib(tables_on(node)), charged }
    }

    /// Nothing else of the test has tables on that node.
    fn far_replica(&self) -> Bytes {
        Bytes::kib(tables_on(self.node)).saturating_sub(self.on_node)
    }

    fn all_replicas(&self) -> Bytes {
        self.cgroup.page_tables().saturating_sub(self.charged)
    }

    /// Waits for two that have tables for most of the arena, of which one is on the far node.
    #[track_caller]
    pub fn wait_for_replicas(&self, daemon: &Daemon) {
        let (mut far, mut each) = Default::default();
        let are_full = eventually(|| {
            let all = self.all_replicas();
            (far, each) = (self.far_replica(), Bytes(all.0 / 2));
            // A cgroup's figures lag, so they must also agree with the daemon's.
            each >= Bytes::pages(REGIONS * 3 / 4)
                && far.0.abs_diff(each.0) <= NOISE.0
                && daemon.row(self.subject.pid())["replicas"]["bytes"] == all.0
        });
        assert!(are_full, "{far} and {each}\n{}{}", daemon.text("ps"), daemon.text("log"));
        let rss = self.subject.rss();
        println!("replicas of {each} each, and {far} on the far node, for {rss}");
        assert!(each * 400 <= rss);
    }

    #[track_caller]
    pub fn wait_for_none(&self) {
        assert!(eventually(|| self.far_replica() <= NOISE), "{}", self.far_replica());
    }
}

fn drops(daemon: &Daemon) -> Vec<String> {
    let log = daemon.json("log");
    let drops = log["actions"].as_array().unwrap().iter();
    let drops = drops.filter(|entry| entry["action"] == "drop-table-replicas");
    drops.map(|entry| entry["reason"].as_str().unwrap().into()).collect()
}

#[test]
#[ignore = "needs the VM lab: ./dev test --kernel"]
fn a_wide_process_has_replicas_within_its_limit_while_the_daemon_lives_and_a_thin_one_has_none() {
    let (last, _balancing) = enter();
    let (thin, mut wide) = (Spread::to(0), Spread::to(last));
    let pids = [thin.subject.pid(), wide.subject.pid()];
    let daemon = Launch::on(pids).config(REPLICATE).confined_as_packaged().start();
    wide.wait_for_replicas(&daemon);
    assert_eq!(daemon.row(pids[1])["replicas"]["nodes"], json!([0, last]));
    assert_eq!(daemon.metric(r#"replica_processes{rule="",state="replicated"}"#), 1);
    assert!(daemon.text("status").contains("for 1 of the processes"));
    assert!(daemon.text(&format!("explain --pid {}", pids[0])).contains("thin: it does not span"));
    assert_eq!(thin.all_replicas(), Bytes::ZERO);
    wide.subject.order(Order::VerifyData);
    daemon.signal(Signal::SIGKILL);
    wide.wait_for_none();
}

#[test]
#[ignore = "needs the VM lab: ./dev test --kernel"]
fn replicas_go_under_pressure_return_after_it_and_go_under_churn() {
    let (last, _balancing) = enter();
    let mut wide = Spread::to(last);
    let daemon = Daemon::managing(&wide.subject, REPLICATE);
    wide.wait_for_replicas(&daemon);
    wide.cgroup.limit(Bytes(wide.subject.anonymous().0 * 100 / 90));
    wide.wait_for_none();
    assert_eq!(daemon.row(wide.subject.pid())["replicas"]["state"], "memory-pressure");

    wide.cgroup.limit(Bytes::gib(1));
    wide.wait_for_replicas(&daemon);
    wide.subject.order(Order::Work(Work::Reprotect));
    wide.wait_for_none();
    assert_eq!(drops(&daemon)[..2], ["memory-pressure", "churn"]);
    assert!(daemon.metric("replica_flushes_total") > 0);
    wide.subject.order(Order::VerifyData);
}

#[test]
#[ignore = "needs the VM lab: ./dev test --kernel"]
fn long_replicas_go_at_a_pause_at_a_reload_and_when_the_process_turns_thin() {
    let (last, _balancing) = enter();
    let mut wide = Spread::to(last);
    let daemon = Daemon::managing(&wide.subject, REPLICATE);
    wide.wait_for_replicas(&daemon);
    daemon.text("pause");
    wide.wait_for_none();
    daemon.text("resume");
    wide.wait_for_replicas(&daemon);
    daemon.reload("");
    wide.wait_for_none();
    daemon.reload(REPLICATE);
    wide.subject.order(Order::VerifyData);
    wide.wait_for_replicas(&daemon);
    pin(wide.subject.pid(), 0);
    // A thread that sleeps counts where it ran last.
    wide.subject.order(Order::VerifyData);
    wide.wait_for_none();
    assert_eq!(drops(&daemon), ["paused", "off", "thin"]);
}

#[test]
#[ignore = "needs the VM lab: ./dev test --kernel"]
fn a_wide_machine_gets_replicas_and_loses_them_when_it_becomes_thin() {
    let (last, _balancing) = enter();
    let mut subject = Subject::reserving(200);
    subject.fill(0..200, 1);
    subject.order(Order::RunWideGuest { regions: 200, cpus: vec![0, last] });
    let trees =
        || [0, last].map(|node| lab::node_meminfo(node, "SecPageTables") >= Bytes::pages(200u64));
    let daemon = Daemon::managing(&subject, "page_tables.replicate = true");
    let second_level = || daemon.row(subject.pid())["guest"]["second_level"].clone();
    let has_roots = || second_level()["root_nodes"] == serde_json::json!([0, last]);
    assert!(eventually(|| has_roots() && trees() == [true, true]), "{}", daemon.text("ps"));
    assert!(daemon.text("ps").contains("100% local, replicated"));

    pin(subject.pid(), last);
    let has_left = || lab::node_meminfo(0, "SecPageTables") == Bytes::ZERO;
    assert!(eventually(|| has_left() && trees()[1]), "{}", daemon.text("ps"));
    subject.order(Order::VerifyData);
}
