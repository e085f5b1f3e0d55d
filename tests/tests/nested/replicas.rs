//! vMitosis: the replica of a guest that is shown one node follows its vCPU between the host's.

use std::fs;

use hugepaged_mmshim::Device;
use hugepaged_tests::harness::lab::{self, Setting};
use hugepaged_tests::harness::{Daemon, Subject, eventually};
use hugepaged_tests::order::Order;
use hugepaged_types::Bytes;

use crate::machine::{self, Machine, Peer, pin, port};

const REGIONS: u64 = 16;
const HOST: &str = "promotion.policy = 'off'\npromotion.override_never = true";

/// With one vCPU there is one group, so only a rule makes the process wide.
fn guest(host: &mut Peer) {
    let mut subject = Subject::reserving(REGIONS);
    subject.fill(0..REGIONS, 512);
    let config = format!(
        "promotion.policy = 'off'\nhypervisor.port = '{}'\nhypervisor.vcpu_groups = 'ask-host'\n\
         [[rule]]\nname = 'wide'\ncomm = 'test-subject'\nnuma = 'wide'\nreplicate_page_tables = true",
        port("org.hugepaged.0").display()
    );
    host.meet();
    let daemon = Daemon::managing(&subject, &config);
    let pool = || Device::open().unwrap().group_pools().unwrap();
    let is_in_use = || pool().iter().any(|block| u64::from(512 - block.free) > REGIONS / 2);
    assert!(eventually(is_in_use), "{}{}", daemon.text("status"), daemon.text("ps"));
    let block = pool()[0].frame;
    host.tell((block, subject.frames(0..1)[0]));
    while let Some(node) = host.hear::<Option<u64>>() {
        assert!(eventually(|| daemon.status()["vcpu_groups"][0]["host_node"] == node));
        subject.order(Order::VerifyData);
        assert!(is_in_use() && pool()[0].frame == block, "{}", daemon.text("log"));
        host.meet();
    }
}

fn first_frame_of_node_1() -> u64 {
    let zones = fs::read_to_string("/proc/zoneinfo").unwrap();
    let lines = zones.lines().skip_while(|line| !line.starts_with("Node 1,"));
    lines
        .filter_map(|line| line.trim().strip_prefix("start_pfn:")?.trim().parse().ok())
        .min()
        .unwrap()
}

fn node_behind(machine: &Machine, guest_frame: u64, boundary: u64) -> Option<u64> {
    machine.backing(guest_frame).map(|frame| (frame >= boundary).into())
}

#[test]
#[ignore = "needs the VM lab: ./dev test --kernel --full"]
fn a_groups_block_follows_its_vcpu_and_is_brought_back_while_the_data_stays() {
    let _base_pages = machine::host_on_base_pages();
    pin(std::process::id().cast_signed(), 0);
    machine::run(Bytes::mib(512), guest, |machine| {
        let _balancing = Setting::new("/proc/sys/kernel/numa_balancing", "0");
        let (daemon, boundary) = (machine.daemon(HOST), first_frame_of_node_1());
        machine.guest.meet();
        let (block, data): (u64, u64) = machine.guest.hear();
        let wait_until_on = |machine: &mut Machine, node| {
            let is_there = |frame| node_behind(machine, frame, boundary) == Some(node);
            let is_done = || (block..block + 512).all(is_there) && machine.is_huge(block);
            assert!(eventually(is_done), "node {node}: {}", daemon.text("log"));
            assert_eq!(node_behind(machine, data, boundary), Some(0));
            machine.guest.tell(Some(node));
            machine.guest.meet();
        };
        wait_until_on(machine, 0);
        pin(machine.pid, 1);
        wait_until_on(machine, 1);
        lab::run(&format!("migratepages {} 1 0", machine.pid));
        wait_until_on(machine, 1);
        let moved = || daemon.metric(r#"moved_bytes_total{cause="guest-tables"}"#);
        assert!(eventually(|| moved() == Bytes::regions(2u64).0), "{}", daemon.text("log"));
        assert_eq!(daemon.row(machine.pid)["guest"]["refusals"], serde_json::json!({}));
        machine.guest.tell(None::<u64>);
    });
    lab::run(&format!("taskset --all-tasks --pid ffff {}", std::process::id()));
}
