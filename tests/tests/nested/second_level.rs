//! vMitosis: a machine's second-level tables follow it to another node.

use hugepaged_tests::harness::lab::{self, Setting, node_meminfo};
use hugepaged_tests::harness::{Subject, eventually, let_the_kernel_settle};
use hugepaged_tests::order::{Order, Work};

use crate::machine::{self, Peer, pin};

fn guest(host: &mut Peer) {
    let mut subject = Subject::reserving(150);
    subject.advise(0..150, libc::MADV_HUGEPAGE);
    subject.order(Order::Touch { regions: 0..150, pages: 1 });
    subject.order(Order::Work(Work::Tap(150)));
    host.meet();
    host.meet();
    subject.order(Order::VerifyData);
}

#[test]
#[ignore = "needs the VM lab: ./dev test --kernel --full"]
fn tables_stay_behind_a_machine_without_the_daemon_and_follow_with_it() {
    let _base_pages = machine::host_on_base_pages();
    pin(std::process::id().cast_signed(), 0);
    machine::run(machine::SMALL, guest, |machine| {
        let _balancing = Setting::new("/proc/sys/kernel/numa_balancing", "0");
        let tables = || [0, 1].map(|node| node_meminfo(node, "SecPageTables").whole_pages());
        machine.guest.meet();
        pin(machine.pid, 1);
        lab::run(&format!("migratepages {} 0 1", machine.pid));
        let_the_kernel_settle();
        assert!(tables()[0] > 150 && tables()[1] < 15, "{:?}", tables());

        let daemon = machine.daemon("");
        let is_local = |[left, moved]: [u64; 2]| moved > 150 && moved * 100 >= (left + moved) * 98;
        assert!(eventually(|| is_local(tables())), "{:?}\n{}", tables(), daemon.text("ps"));
        println!("second-level tables on the old node and the new: {:?}", tables());
        assert!(eventually(|| daemon.text("ps").contains("100% local, node 1")));
        assert!(daemon.metric(r#"second_level_tables{place="local",rule=""}"#) > 0);
        machine.guest.meet();
    });
    lab::run(&format!("taskset --all-tasks --pid ffff {}", std::process::id()));
}
