//! Second-level tables move to a node, or have a replica on each.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::thread;

use hugepaged_mmshim::Device;
use hugepaged_mmshim::abi::{GUEST_ANYWHERE, GUEST_REPLICATED, Share};

use crate::host::Host;
use crate::support::REGION;
use crate::support::area::Area;
use crate::support::guest::{read, wait_until, write};
use crate::support::lab::Lab;
use crate::support::sys::stay_on_cpu;
use crate::vm::second_level;

const REGIONS: usize = 200;
/// One for each region and for the code, two above those, and one or two more below the root.
const TREE: std::ops::RangeInclusive<u32> = 203..=205;

/// By each node's `SecPageTables`.
fn tables() -> [u32; 2] {
    write("/proc/sys/vm/stat_refresh", "1");
    [0, 1].map(|node| {
        let meminfo = read(&format!("/sys/devices/system/node/node{node}/meminfo"));
        let kib = meminfo.split_once("SecPageTables:").unwrap().1.split_whitespace().next();
        kib.unwrap().parse::<u32>().unwrap() / 4
    })
}

#[track_caller]
fn assert_trees(host: &Host, expected: [bool; 2]) {
    let shares = host.visit(None, None).1;
    for ((Share { tables, roots, .. }, by_kernel), has_tree) in
        shares.into_iter().zip(tables()).zip(expected)
    {
        assert!(if has_tree { TREE.contains(&by_kernel) } else { by_kernel == 0 }, "{by_kernel}");
        assert_eq!((tables, roots), (by_kernel, has_tree.into()));
    }
}

/// Each vCPU counts once in every region, on the node of its number.
fn count_on_both(host: &Host) {
    for (node, cpu) in host.cpus.iter().enumerate() {
        stay_on_cpu(node);
        cpu.count(0..REGIONS);
    }
}

fn replicated(make_memory: fn() -> Area) -> Host {
    let host = Host::new(make_memory);
    host.visit(Some(GUEST_REPLICATED), None);
    count_on_both(&host);
    host
}

#[test]
#[ignore = "needs the patched kernel: ./dev test --kernel"]
fn tables_stay_behind_a_vcpu_until_they_are_placed() {
    stay_on_cpu(0);
    let host = Host::new(|| Area::empty(REGIONS));
    host.cpus[0].count(0..REGIONS);
    stay_on_cpu(1);
    host.cpus[0].count(0..REGIONS);
    assert_trees(&host, [true, false]);
    assert_eq!(host.visit(None, None).0.placement, GUEST_ANYWHERE);

    for node in [1, 0] {
        assert_eq!(host.visit(Some(node), None).0.placement, node);
        host.cpus[0].count(0..REGIONS);
        assert_trees(&host, [node == 0, node == 1]);
    }
    assert!((0..REGIONS).all(|region| host.count_in(region) == 4));
}

#[test]
#[ignore = "needs the patched kernel: ./dev test --kernel"]
fn each_node_has_a_replica_which_a_vcpu_takes_as_it_arrives() {
    let host = Host::new(|| Area::empty(REGIONS));
    host.visit(Some(GUEST_REPLICATED), None);
    for (node, expected) in [(1, [false, true]), (0, [true, true])] {
        stay_on_cpu(node);
        host.cpus[0].count(0..REGIONS);
        assert_trees(&host, expected);
    }
    count_on_both(&host);
    assert_trees(&host, [true, true]);
    assert!(host.visit(None, None).1.iter().all(|share| share.vcpus == 1));

    host.visit(Some(1), None);
    count_on_both(&host);
    assert_trees(&host, [false, true]);
    drop(host);
    wait_until("the tables are freed", || tables() == [0, 0]);
}

#[test]
#[ignore = "needs the patched kernel: ./dev test --kernel"]
fn unmapping_reaches_every_replica() {
    let mut host = replicated(|| Area::empty(REGIONS));
    host.memory.purge(0..REGIONS / 2 * REGION);
    count_on_both(&host);
    let expected = |region| if region < REGIONS / 2 { 2 } else { 4 };
    (0..REGIONS).for_each(|region| assert_eq!(host.count_in(region), expected(region)));
}

#[test]
#[ignore = "needs the patched kernel: ./dev test --kernel"]
fn dirty_logging_reaches_every_replica_and_splits_huge_entries_on_their_own_node() {
    let host = replicated(|| {
        let mut memory = Area::empty(REGIONS);
        memory.advise(0..32 * REGION, libc::MADV_HUGEPAGE);
        memory.write((0..32).map(|region| region * REGION));
        memory
    });
    assert_eq!(second_level()[1], 2 * 32);
    host.machine.log_writes(true);
    assert_trees(&host, [true, true]);
    for _ in 0..2 {
        for (node, regions) in [(0, 10..40), (1, 20..50)] {
            stay_on_cpu(node);
            host.cpus[node].count(regions.clone());
            assert_eq!(host.machine.written(), Vec::from_iter(regions.map(|it| it * REGION)));
        }
    }
}

#[test]
#[ignore = "needs the patched kernel: ./dev test --kernel"]
fn running_vcpus_lose_no_write_while_they_and_their_tables_move() {
    let (host, stop) = (Host::new(|| Area::empty(32)), AtomicBool::new(false));
    let cpus = &host.cpus;
    let passes = thread::scope(|scope| {
        let workers = [0, 1].map(|id| {
            let stop = &stop;
            scope.spawn(move || {
                let passes = (0..).take_while(|_| !stop.load(Relaxed));
                let work = |pass: &usize| {
                    stay_on_cpu((pass / 3 + id) % 2);
                    cpus[id].count(id * 16..id * 16 + 16);
                };
                passes.inspect(work).count()
            })
        });
        for placement in [GUEST_REPLICATED, 0, 1, GUEST_ANYWHERE].repeat(10) {
            let counted = [0, 16].map(|region| host.count_in(region));
            host.visit(Some(placement), None);
            wait_until("both run", || {
                host.count_in(0) > counted[0] && host.count_in(16) > counted[1]
            });
        }
        stop.store(true, Relaxed);
        workers.map(|worker| u32::try_from(worker.join().unwrap()).unwrap())
    });
    (0..32).for_each(|region| assert_eq!(host.count_in(region), passes[region / 16]));
}

#[test]
#[ignore = "needs the patched kernel: ./dev test --kernel"]
fn a_visit_needs_a_machine_a_node_and_a_credit_that_fits() {
    let refusal = |lab: &Lab, placement, credit| {
        lab.device.guest(lab.me.pidfd(), placement, credit).unwrap_err().raw_os_error()
    };
    assert_eq!(refusal(&Lab::enter(), None, None), Some(libc::ENODEV));
    let host = Host::new(|| Area::empty(1));
    for placement in [-3, 2, 31, i32::MAX, i32::MIN] {
        assert_eq!(refusal(&host.lab, Some(placement), None), Some(libc::EINVAL));
    }
    assert_eq!(refusal(&host.lab, None, Some(1 << 31)), Some(libc::EINVAL));
}

#[test]
#[ignore = "needs the patched kernel: ./dev test --kernel"]
fn placement_and_credit_belong_to_one_open_file_and_end_with_it() {
    let (host, manager) = (Host::new(|| Area::empty(REGIONS)), Device::open().unwrap());
    manager.guest(host.lab.me.pidfd(), Some(GUEST_REPLICATED), Some(9)).unwrap();
    count_on_both(&host);
    assert_trees(&host, [true, true]);
    let rival = host.lab.device.guest(host.lab.me.pidfd(), Some(0), None);
    assert_eq!(rival.unwrap_err().raw_os_error(), Some(libc::EBUSY));

    drop(manager);
    wait_until("the replicas are gone", || tables() == [0, 0]);
    let guest = host.visit(None, None).0;
    assert_eq!((guest.placement, guest.credit), (GUEST_ANYWHERE, 0));
    count_on_both(&host);
    assert!(TREE.contains(&tables().iter().sum()), "{:?}", tables());
    assert!((0..REGIONS).all(|region| host.count_in(region) == 4));
}
