//! HugeGPT: a guest's page tables on the host's huge pages.

use std::fs::File;

use hugepaged_mmshim::Device;
use hugepaged_tests::harness::lab::Cgroup;
use hugepaged_tests::harness::papers::{Arm, at_rest, on_both_machines};
use hugepaged_tests::harness::{Daemon, Subject, eventually};
use hugepaged_tests::order::Order;
use hugepaged_types::Bytes;
use procfs::PhysicalPageFlags;

use crate::machine::{self, Machine, Peer, port, word};

const RAM: Bytes = Bytes::mib(512);
const HOST: &str =
    "promotion.policy = 'off'\npromotion.override_never = true\nguests.table_quota = '4%'";

/// Every page table that is charged to the cgroup.
fn tables_of(cgroup: &Cgroup) -> Vec<u64> {
    let flags = std::fs::read("/proc/kpageflags").unwrap();
    let (owners, inode) = (File::open("/proc/kpagecgroup").unwrap(), cgroup.inode());
    let frames = (0..).zip(flags.as_chunks().0.iter().map(|&bytes| u64::from_ne_bytes(bytes)));
    let tables = frames.filter(|(_, flags)| flags & PhysicalPageFlags::PGTABLE.bits() != 0);
    tables.map(|(frame, _)| frame).filter(|&frame| word(&owners, frame) == inode).collect()
}

/// Waits until the pool fits the process, and tells the host where its tables and data are.
fn report(host: &mut Peer, daemon: &Daemon, subject: &Subject, cgroup: &Cgroup) {
    let device = Device::open().unwrap();
    let mut tables = Vec::new();
    let has_settled = eventually(|| {
        let blocks: Vec<_> = device.pool().unwrap().iter().map(|it| it.frame / 512).collect();
        tables = tables_of(cgroup);
        let pooled = tables.iter().filter(|&frame| blocks.contains(&(frame / 512))).count();
        // A table that moves during the search may be missed.
        let status = procfs::process::Process::new(subject.pid()).unwrap().status().unwrap();
        tables.len() as u64 >= status.vmpte.unwrap() / 4
            && pooled * 100 >= tables.len() * 99
            && blocks.len() * 512 <= tables.len() * 102 / 100 + 512
    });
    assert!(has_settled, "{}\n{:?}", daemon.text("ps"), device.pool());
    println!("{} tables, in a pool of {} blocks", tables.len(), device.pool().unwrap().len());
    assert_eq!(subject.huge(), Bytes::ZERO);
    let data = (0..400).map(|region| subject.frames(region..region + 1)[0]);
    host.tell((tables, Vec::from_iter(data)));
    host.meet();
}

fn pooling_daemon(subject: &Subject) -> Daemon {
    let port = port("org.hugepaged.0");
    let config = format!("page_tables.pool = true\nhypervisor.port = '{}'", port.display());
    Daemon::managing(subject, &config)
}

fn guest(host: &mut Peer) {
    let cgroup = Cgroup::new("chosen");
    let mut subject = Subject::start(cgroup.wrap(&Subject::command()));
    subject.order(Order::Reserve { regions: 2500 });
    subject.fill(0..1200, 1);
    let daemon = pooling_daemon(&subject);
    report(host, &daemon, &subject, &cgroup);

    subject.fill(1200..2500, 1);
    report(host, &daemon, &subject, &cgroup);
    assert!(daemon.text("ps").contains("% pooled"));

    (1200..2500).for_each(|region| _ = subject.order(Order::Unmap(region)));
    report(host, &daemon, &subject, &cgroup);
    subject.order(Order::VerifyData);
}

#[track_caller]
fn wait_for_huge(machine: &Machine, daemon: &Daemon, tables: &[u64]) {
    let is_done = || machine.count_huge(tables) * 100 >= tables.len() * 99;
    assert!(eventually(is_done), "{}", daemon.text(&format!("explain --pid {}", machine.pid)));
    println!("{} of {} tables are on huge pages", machine.count_huge(tables), tables.len());
}

fn split_all(machine: &Machine, tables: &[u64]) {
    for blocks in tables.chunk_by(|a, b| a / 512 == b / 512) {
        machine.split(blocks[0]);
    }
}

#[test]
#[ignore = "needs the VM lab: ./dev test --kernel --full"]
fn tables_lie_on_huge_pages_as_the_pool_grows_and_shrinks_and_after_splits_and_a_restart() {
    let _base_pages = machine::host_on_base_pages();
    machine::run(RAM, guest, |machine| {
        let (tables, data): (Vec<u64>, Vec<u64>) = machine.guest.hear();
        assert!(tables.len() > 1200 && machine.count_huge(&tables) == 0);
        let daemon = machine.daemon(HOST);
        wait_for_huge(machine, &daemon, &tables);
        assert_eq!(machine.count_huge(&data), 0);
        split_all(machine, &tables);
        wait_for_huge(machine, &daemon, &tables);
        machine.guest.meet();

        let (tables, _): (Vec<u64>, Vec<u64>) = machine.guest.hear();
        assert!(tables.len() > 2500);
        wait_for_huge(machine, &daemon, &tables);
        drop(daemon);
        split_all(machine, &tables);
        assert_eq!(machine.count_huge(&tables), 0);
        let daemon = machine.daemon(HOST);
        wait_for_huge(machine, &daemon, &tables);
        machine.guest.meet();

        let (tables, data): (Vec<u64>, Vec<u64>) = machine.guest.hear();
        wait_for_huge(machine, &daemon, &tables);
        assert_eq!(machine.count_huge(&data), 0);
        let guest = || daemon.row(machine.pid)["guest"].clone();
        assert!(eventually(|| guest()["huge_table_block_bytes"] == Bytes::regions(3u64).0));
        assert_eq!((&guest()["ram_bytes"], &guest()["vcpus"]), (&RAM.0.into(), &1.into()));
        machine.guest.meet();
    });
}

/// The guest's half of the benchmark.
fn list_tables(host: &mut Peer) {
    let cgroup = Cgroup::new("chosen");
    let mut subject = Subject::start(cgroup.wrap(&Subject::command()));
    subject.order(Order::Reserve { regions: 1200 });
    subject.fill(0..1200, 1);
    let _daemon = Arm::of_this_kernel().daemon(|| pooling_daemon(&subject));
    while host.hear() {
        host.tell(tables_of(&cgroup));
    }
    subject.order(Order::VerifyData);
}

#[test]
#[ignore = "a benchmark: ./dev bench papers"]
fn bench_percent_of_tables_on_huge_pages() {
    let _base_pages = machine::host_on_base_pages();
    let measure = |arm: Arm| {
        let mut percent = 0;
        machine::run(RAM, list_tables, |machine| {
            let _daemon = arm.daemon(|| machine.daemon(HOST));
            percent = at_rest(|| {
                machine.guest.tell(true);
                let tables: Vec<u64> = machine.guest.hear();
                (machine.count_huge(&tables) * 100 / tables.len()) as u64
            });
            machine.guest.tell(false);
        });
        percent
    };
    if machine::is_guest() {
        measure(Arm::of_this_kernel());
    } else {
        on_both_machines(measure);
    }
}
