//! What a program or its operator has set apart stays as it is.

use hugepaged_tests::harness::{
    Daemon, Launch, Subject, eventually, kernel_version, lab, smaps_rollup,
};
use hugepaged_tests::needs_real_kernel;
use hugepaged_tests::order::Order;
use hugepaged_types::Bytes;
use nix::sched::{CpuSet, sched_getaffinity, sched_setaffinity};
use nix::unistd::Pid;

#[test]
fn case_27_only_advised_mappings_are_promoted_under_except_advised() {
    needs_real_kernel!();
    for sampler in ["auto", "residency"] {
        let mut subject = Subject::hot(8);
        subject.advise(6..8, libc::MADV_HUGEPAGE);
        if subject.order(Order::DisableThpExceptAdvised) == 0 {
            return assert!(kernel_version()[..] < [6, 18][..], "this kernel should have the mode");
        }
        let daemon = Daemon::managing(&subject, &format!("sampling.sampler = '{sampler}'"));
        daemon.wait_for_state(subject.pid(), "not-advised", Bytes::regions(6u64));
        daemon.wait_for_huge(&subject, 2);
        daemon.ctl(&format!("promote --pid {}", subject.pid()));
        daemon.wait_for_scans([subject.pid()]);
        assert_eq!(subject.huge_among(0..8), [6, 7], "{sampler}");
    }
}

#[test]
fn case_7_a_stack_whose_guard_is_a_marker_is_a_stack() {
    needs_real_kernel!();
    let mut subject = Subject::reserving(8);
    subject.fill(4..8, 512);
    subject.heat(4..8);
    subject.order(Order::DisableThp(true));
    if subject.order(Order::StackWithMarker(0..4)) == 0 {
        return assert!(
            kernel_version()[..] < [6, 13][..],
            "this kernel should have guard markers"
        );
    }
    subject.order(Order::DisableThp(false));
    let daemon = Daemon::managing(&subject, "");
    daemon.wait_for_huge(&subject, 4);
    daemon.wait_for_state(subject.pid(), "stack", Bytes::mib(7));
    daemon.wait_for_scans([subject.pid()]);
    assert_eq!(subject.huge_among(0..8), [4, 5, 6, 7]);
}

fn allowed_cpus(tid: i32) -> Vec<usize> {
    let set = sched_getaffinity(Pid::from_raw(tid)).unwrap();
    (0..CpuSet::count()).filter(|&cpu| set.is_set(cpu).unwrap()).collect()
}

fn threads(pid: i32) -> impl Iterator<Item = i32> {
    procfs::process::Process::new(pid).unwrap().tasks().unwrap().flatten().map(|task| task.tid)
}

#[test]
fn case_33_a_thread_on_an_isolated_cpu_is_left_in_peace_and_one_that_is_only_pinned_is_served() {
    needs_real_kernel!();
    let [housekeeping, isolated, ..] = allowed_cpus(0)[..] else {
        return hugepaged_tests::harness::skip("two CPUs");
    };
    let [pinned, mut apart] = [housekeeping, isolated].map(|cpu| {
        let (subject, mut set) = (Subject::hot(4), CpuSet::new());
        set.set(cpu).unwrap();
        threads(subject.pid()).for_each(|tid| sched_setaffinity(Pid::from_raw(tid), &set).unwrap());
        subject
    });
    apart.heat([]);
    let referenced = smaps_rollup(apart.pid(), "Referenced");
    let daemon = Launch::on([pinned.pid(), apart.pid()])
        .faking("/sys/devices/system/cpu/isolated", &format!("{isolated}\n"))
        .start();
    daemon.wait_for_huge(&pinned, 4);
    daemon.wait_for_state(apart.pid(), "real-time", Bytes::regions(4u64));
    // Clearing accessed bits is what interrupts a CPU.
    assert!(smaps_rollup(apart.pid(), "Referenced") + Bytes::mib(1) > referenced);
    assert!(threads(daemon.pid()).all(|tid| !allowed_cpus(tid).contains(&isolated)));
}

#[test]
fn without_bpf_shared_memory_is_not_private_and_new_advice_is_seen() {
    needs_real_kernel!();
    let mut subject = Subject::reserving(8);
    subject.order(Order::Share(4..8));
    subject.fill(0..8, 512);
    subject.advise(0..4, libc::MADV_NOHUGEPAGE);
    let daemon = Daemon::managing(&subject, "sampling.sampler = 'residency'");
    daemon.wait_for_state(subject.pid(), "madv-nohugepage", Bytes::regions(4u64));
    daemon.wait_for_pmds(&subject, 4);
    assert_eq!(daemon.row(subject.pid())["shared_bytes"], Bytes::regions(4u64).0);

    subject.advise(0..4, libc::MADV_HUGEPAGE);
    assert!(eventually(|| daemon.bytes_in(subject.pid(), "madv-nohugepage") == Bytes::ZERO));
    // khugepaged may be first, so only the daemon's own view shows that it has noticed.
    daemon.wait_for_state(subject.pid(), "huge", Bytes::regions(8u64));
}

#[test]
fn a_process_whose_main_thread_has_exited_is_seen_and_is_no_trouble() {
    needs_real_kernel!();
    for is_known_before in [false, true] {
        let mut subject = Subject::hot(8);
        let rule = "[[rule]]\nname = 'it'\nexe = '/*/test-subject'\nmode = 'manage'";
        let start = |it: &Subject| Daemon::managing(it, &format!("promotion.max_huge = 0\n{rule}"));
        let early = is_known_before.then(|| start(&subject));
        early.iter().for_each(|it| it.wait_for_state(subject.pid(), "max-huge", Bytes::mib(16)));
        subject.order(Order::ExitMainThread);
        let process = procfs::process::Process::new(subject.pid()).unwrap();
        assert!(eventually(|| process.stat().unwrap().state == 'Z'));
        let daemon = early.unwrap_or_else(|| start(&subject));
        daemon.reload(rule);

        // `process_madvise` finds no address space there, whichever thread it is given.
        let is_shim = lab::kernel().is_some_and(|name| name.starts_with("shim"));
        let state = if is_shim { "huge" } else { "main-thread-exited" };
        daemon.wait_for_state(subject.pid(), state, Bytes::mib(16));
        let thread = threads(subject.pid()).last().unwrap();
        assert_eq!(smaps_rollup(thread, "AnonHugePages") >= Bytes::mib(16), is_shim);
        daemon.wait_for_scans([subject.pid()]);
        daemon.text("status --check");
        assert_eq!(daemon.row(subject.pid())["rule"], "it");
    }
}
