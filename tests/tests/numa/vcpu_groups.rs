//! The daemon as a guest that is shown one node. The lab's nodes are hidden from it, so they can
//! stand for the host's, and the test stands in for the host's daemon.

use std::fs::File;
use std::io::{BufRead, BufReader, Write};
use std::os::fd::OwnedFd;
use std::sync::{Arc, Mutex};
use std::thread;

use hugepaged_mmshim::Device;
use hugepaged_tests::harness::{Daemon, Launch, eventually};
use hugepaged_tests::order::Order;
use nix::sys::termios::{self, SetArg};
use serde_json::json;

use crate::enter;
use crate::replicas::{REPLICATE, Spread};

#[derive(Default)]
struct Talk {
    /// With none, it is a host that knows only `tables/1`.
    answer: Option<String>,
    heard: Vec<String>,
}

/// A terminal is a character device, as a virtio port is.
struct Host {
    port: OwnedFd,
    talk: Arc<Mutex<Talk>>,
}

impl Host {
    fn start() -> Self {
        let pty = nix::pty::openpty(None, None).unwrap();
        let mut mode = termios::tcgetattr(&pty.slave).unwrap();
        termios::cfmakeraw(&mut mode);
        termios::tcsetattr(&pty.slave, SetArg::TCSANOW, &mode).unwrap();
        let (master, talk) = (File::from(pty.master), Arc::new(Mutex::new(Talk::default())));
        let host = Self { port: pty.slave, talk: Arc::clone(&talk) };
        thread::spawn(move || {
            for line in BufReader::new(&master).lines().map_while(Result::ok) {
                let mut talk = talk.lock().unwrap();
                if let Some(answer) = talk.answer.as_ref().filter(|_| line.starts_with("homes/1")) {
                    writeln!(&master, "{answer}").unwrap();
                }
                talk.heard.push(line);
            }
        });
        host
    }

    fn config(&self) -> String {
        let port = nix::unistd::ttyname(&self.port).unwrap();
        format!("hypervisor.port = '{}'\nhypervisor.vcpu_groups = 'ask-host'", port.display())
    }

    /// It knows of the first vCPU and the last.
    fn put_vcpus_on(&self, [first, second]: [u16; 2], last: u64) {
        let between = "- ".repeat(usize::try_from(last).unwrap() - 1);
        self.talk.lock().unwrap().answer = Some(format!("vcpus/1 {first} {between}{second}"));
    }

    fn count(&self, line: &str) -> usize {
        self.talk.lock().unwrap().heard.iter().filter(|heard| *heard == line).count()
    }
}

fn guest_daemon(process: &Spread, config: &str) -> Daemon {
    let launch = Launch::on([process.subject.pid()]).config(&format!("{REPLICATE}{config}"));
    launch.hiding("/sys/devices/system/node").start()
}

#[test]
#[ignore = "needs the VM lab: ./dev test --kernel"]
fn groups_come_from_the_host_touch_their_own_blocks_first_and_name_them_to_it() {
    let (last, _balancing) = enter();
    let (host, mut wide) = (Host::start(), Spread::to(last));
    host.put_vcpus_on([7, 4], last);
    let daemon = guest_daemon(&wide, &host.config());
    // A block is on the node of the CPU that asked for it.
    wide.wait_for_replicas(&daemon);
    let groups = json!([{ "cpus": [0], "host_node": 7 }, { "cpus": [last], "host_node": 4 }]);
    assert_eq!(daemon.status()["vcpu_groups"], groups);

    let pool = || Device::open().unwrap().group_pools().unwrap();
    let (mut tables, mut homes) = ("tables/1".to_owned(), "homes/1".to_owned());
    for block in pool() {
        tables += &format!(" {}", block.frame / 512);
        homes += &format!(" {}:{}", block.frame / 512, if block.node == 0 { 7 } else { 4 });
    }
    assert!(pool().len() == 2 && eventually(|| host.count(&tables) > 0 && host.count(&homes) > 0));

    host.put_vcpus_on([4, 4], last);
    wide.wait_for_none();
    assert!(eventually(|| pool().is_empty()));
    wide.subject.order(Order::VerifyData);
}

#[test]
#[ignore = "needs the VM lab: ./dev test --kernel"]
fn long_a_host_that_never_answers_is_still_told_of_tables_and_is_asked_less() {
    let (last, _balancing) = enter();
    let (host, wide) = (Host::start(), Spread::to(last));
    let daemon = guest_daemon(&wide, &host.config());
    assert!(eventually(|| host.count("tables/1") >= 10));
    assert!((5..=7).contains(&host.count("homes/1")));
    assert!(daemon.text("status").contains("the host does not say where the vCPUs are"));
    assert_eq!(daemon.row(wide.subject.pid())["replicas"]["state"], "no-groups");
    host.put_vcpus_on([0, 1], last);
    wide.wait_for_replicas(&daemon);
    assert!(!daemon.text("status").contains("the host does not say"));
}

/// Emulated CPUs are threads of one real machine, so which groups come out means nothing.
#[test]
#[ignore = "needs the VM lab: ./dev test --kernel"]
fn long_timing_puts_every_vcpu_in_a_group_whose_replica_comes_from_the_pool() {
    let (last, _balancing) = enter();
    let mut wide = Spread::to(last);
    let rule = "[[rule]]\nname = 'wide'\ncomm = 'test-subject'\nnuma = 'wide'";
    let daemon = guest_daemon(&wide, &format!("hypervisor.vcpu_groups = 'measure'\n{rule}"));
    let device = Device::open().unwrap();
    let is_in_use = || device.group_pools().unwrap().iter().any(|block| block.free < 512 - 24);
    assert!(eventually(is_in_use), "{}{}", daemon.text("status"), daemon.text("ps"));
    let groups = daemon.status()["vcpu_groups"].as_array().unwrap().clone();
    let grouped = groups.iter().flat_map(|group| group["cpus"].as_array().unwrap());
    assert_eq!(grouped.count() as u64, last + 1);
    wide.subject.order(Order::VerifyData);
}
