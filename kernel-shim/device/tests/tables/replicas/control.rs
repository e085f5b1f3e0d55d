//! Who may replicate what, who pays, and what ends it.

use std::mem::offset_of;
use std::os::unix::process::CommandExt;
use std::process::Command;

use hugepaged_mmshim::Device;
use hugepaged_mmshim::abi::{self, REPLICATE_FILL, REPLICATE_START, REPLICATE_STOP, Status};
use nix::errno::Errno::{self, E2BIG, EBUSY, EFAULT, EINVAL};

use super::UNLIMITED;
use crate::memory::make_and_use_an_ldt;
use crate::support::area::Area;
use crate::support::call::{BAD_POINTERS, Call, FLAGS};
use crate::support::cgroup::Cgroup;
use crate::support::guest::{counter, read, wait_until, write};
use crate::support::process::{Child, Process};
use crate::support::{PAGE, REGION};
use crate::tables::Tables;

fn errno<T: std::fmt::Debug>(result: std::io::Result<T>) -> Errno {
    Errno::from_raw(result.unwrap_err().raw_os_error().unwrap())
}

#[test]
#[ignore = "needs the patched kernel: ./dev test --kernel"]
fn bad_groups_are_refused_and_change_nothing() {
    let (lab, child) = (Tables::enter(), Child::idle());
    lab.replicate(&child);
    let start =
        |nodes: &[i32], groups: &[u8]| lab.device.start_replicas(child.pidfd(), nodes, groups, 9);
    assert_eq!(errno(start(&[], &[])), EINVAL);
    assert_eq!(errno(start(&[-2], &[0])), EINVAL);
    assert_eq!(errno(start(&[i32::from(lab.far) + 1], &[0])), EINVAL);
    assert_eq!(errno(start(&[0], &[0, 1])), EINVAL);
    assert_eq!(errno(start(&[0; abi::MAX_GROUPS as usize + 1], &[0])), E2BIG);
    assert_eq!(errno(start(&[0], &[0; 8193])), E2BIG);
    assert_eq!(errno(lab.device.resize_group_pool(abi::MAX_GROUPS.try_into().unwrap(), 1)), EINVAL);

    let call = Call::replicate(&child);
    for flags in [REPLICATE_STOP | REPLICATE_START, REPLICATE_STOP | REPLICATE_FILL, 1 << 3] {
        call.with(FLAGS, flags).fails(&lab.raw, EINVAL);
    }
    call.with(offset_of!(abi::Replicate, reserved), 1u16).fails(&lab.raw, EINVAL);
    let call = call.with(FLAGS, REPLICATE_START).with(offset_of!(abi::Replicate, nr_cpus), 2u32);
    for pointer in BAD_POINTERS {
        call.with(offset_of!(abi::Replicate, cpus), pointer).fails(&lab.raw, EFAULT);
    }
    assert_eq!(Vec::from_iter(lab.replicas(&child).iter().map(|it| it.node)), lab.all_nodes());
    child.finish();
}

#[test]
#[ignore = "needs the patched kernel: ./dev test --kernel"]
fn another_open_file_may_only_look() {
    let (lab, child, other) = (Tables::enter(), Child::idle(), Device::open().unwrap());
    lab.replicate(&child);
    assert_eq!(errno(other.start_replicas(child.pidfd(), &[0], &[0], 9)), EBUSY);
    assert_eq!(errno(other.fill_replicas(child.pidfd(), hugepaged_types::VirtAddr(0), 9)), EBUSY);
    assert_eq!(errno(other.stop_replicas(child.pidfd())), EBUSY);
    assert_eq!(other.replicas(child.pidfd()).unwrap().len(), lab.cpus().count());
    drop(other);
    assert_eq!(lab.replicas(&child).len(), lab.cpus().count());
    child.finish();
}

#[test]
#[ignore = "needs the patched kernel: ./dev test --kernel"]
fn neither_fork_nor_exec_passes_replicas_on() {
    let lab = Tables::enter();
    let mut child = Child::paused(|parent| {
        parent.pause();
        assert_ne!(lab.replicas(&Process::current()), []);
        Child::spawn(|_| assert_eq!(lab.replicas(&Process::current()), [])).join();
        panic!("{}", Command::new("sleep").arg("600").exec());
    });
    lab.replicate(&child);
    child.resume();
    wait_until("it has run sleep", || read(&child.file("comm")) == "sleep\n");
    assert_eq!(lab.replicas(&child), []);
}

#[test]
#[ignore = "needs the patched kernel: ./dev test --kernel"]
fn an_ldt_ends_replication_and_rules_it_out() {
    let lab = Tables::enter();
    let mut child = Child::paused(|parent| {
        parent.pause();
        make_and_use_an_ldt();
        parent.pause();
    });
    lab.replicate(&child);
    child.step();
    assert_eq!(lab.replicas(&child), []);
    assert_eq!(lab.try_replicate(&child, &lab.all_nodes(), UNLIMITED), Status::Unsuitable);
    child.finish();
}

#[test]
#[ignore = "needs the patched kernel: ./dev test --kernel"]
fn replicas_keep_to_the_cgroup_of_the_process_and_kill_nobody() {
    let (lab, cgroup, mut area) = (Tables::enter(), Cgroup::create(), Area::empty(400));
    let pages = area.all().step_by(REGION);
    let child = Child::paused(|parent| {
        cgroup.join();
        area.write(pages.clone());
        parent.pause();
        area.check(pages.clone());
    });
    write(&cgroup.file("cpuset.mems"), "0");
    assert_eq!(lab.try_replicate(&child, &lab.all_nodes(), UNLIMITED), Status::WrongNode);
    write(&cgroup.file("cpuset.mems"), &format!("0-{}", lab.far));

    let limit = cgroup.usage() + 256 * PAGE;
    write(&cgroup.file("memory.max"), &limit.to_string());
    lab.replicate(&child);
    let replicas = lab.fill(&child, UNLIMITED);
    assert!(replicas.iter().all(|it| it.borrowed > 0 && it.tables < 400), "{replicas:?}");
    assert!(cgroup.usage() > limit - 64 * PAGE);
    assert_eq!(counter(&cgroup.file("memory.events"), "oom"), 0);
    write(&cgroup.file("memory.max"), "max");
    child.finish();
}

#[test]
#[ignore = "needs the patched kernel: ./dev test --kernel"]
fn a_full_cgroup_is_not_asked_for_a_table_at_every_fault() {
    const REGIONS: usize = 400;
    let (lab, cgroup, mut area) = (Tables::enter(), Cgroup::create(), Area::empty(REGIONS));
    let pages = area.all().step_by(REGION);
    let mut child = Child::paused(|parent| {
        cgroup.join();
        area.write(pages.clone());
        parent.pause();
        area.check(pages.clone());
        parent.pause();
    });
    write(&cgroup.file("memory.max"), &(cgroup.usage() + 96 * PAGE).to_string());
    lab.replicate(&child);
    child.step();
    let borrowed: u64 = lab.replicas(&child).iter().map(|it| it.borrowed).sum();
    let refusals = counter(&cgroup.file("memory.events"), "max");
    write(&cgroup.file("memory.max"), "max");
    assert!(borrowed > 0 && (1..REGIONS / 8).contains(&refusals), "{borrowed}, {refusals}");
    child.finish();
}

#[test]
#[ignore = "needs the patched kernel: ./dev test --kernel"]
fn a_refused_start_fills_nothing() {
    let (lab, cgroup, mut area) = (Tables::enter(), Cgroup::create(), Area::empty(100));
    let child = Child::paused(|parent| {
        cgroup.join();
        area.write(area.all().step_by(REGION));
        parent.pause();
    });
    write(&cgroup.file("cpuset.mems"), &lab.far.to_string());
    let on_node_0 = Call::replicate(&child).with(offset_of!(abi::Replicate, max_tables), UNLIMITED);
    let mut allowed = on_node_0.with(FLAGS, REPLICATE_START);
    allowed.items[..4].copy_from_slice(&i32::from(lab.far).to_ne_bytes());
    allowed.succeeds(&lab.raw);
    let before = lab.replicas(&child);

    let refused = on_node_0.with(FLAGS, REPLICATE_START | REPLICATE_FILL).succeeds(&lab.raw);
    assert_eq!(Status::WrongNode, refused.get::<abi::Replicate>(0).status.into());
    assert_eq!(lab.replicas(&child), before);
    child.finish();
}

#[test]
#[ignore = "needs the patched kernel: ./dev test --kernel"]
fn replicas_come_and_go_while_the_process_frees_its_tables() {
    let lab = Tables::enter();
    let without_the_child = lab.settled_counts();
    let child = Child::spawn(|_| {
        for round in 0..150 {
            crate::support::sys::stay_on_cpu(round % 2);
            let mut area = Area::empty(16);
            area.write(area.all().step_by(REGION));
            area.check(area.all().step_by(REGION));
        }
    });
    let mut rounds = 0;
    while lab.device.start_replicas(child.pidfd(), &lab.all_nodes(), &[0, 1], UNLIMITED).is_ok() {
        // These fail once the child has ended.
        let _ = lab.device.start_replicas(child.pidfd(), &lab.all_nodes(), &[1, 0], UNLIMITED);
        let _ = lab.device.stop_replicas(child.pidfd());
        rounds += 1;
    }
    child.join();
    assert!(rounds > 1);
    lab.await_counts(&without_the_child);
}
