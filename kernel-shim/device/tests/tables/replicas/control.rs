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
