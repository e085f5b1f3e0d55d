//! The PMU code, driven by software events, which every kernel has: page faults stand in for walks.

use std::time::Duration;

use hugepaged_kernel::{Backend, Cancel, Options, Target};
use hugepaged_tests::harness::{Daemon, Subject, eventually};
use hugepaged_tests::needs_real_kernel;
use hugepaged_tests::order::{Order, Work};
use hugepaged_types::{Measurement, PerfEvent, Reply, Request, WalkUnit};

const TASK_CLOCK: PerfEvent = PerfEvent { kind: 1, config: 1 };
const PAGE_FAULTS: PerfEvent = PerfEvent { kind: 1, config: 2 };
/// Two clocks: a process seems to walk all the time.
const CLOCKS: &str = "[overhead]\nwalk_events = ['1:0x0']\ncycles_event = '1:0x1'\n";

fn open_counters(pid: i32) -> usize {
    let open = std::fs::read_dir(format!("/proc/{pid}/fd")).unwrap().flatten();
    let links = open.filter_map(|fd| fd.path().read_link().ok());
    links.filter(|link| link.as_os_str() == "anon_inode:[perf_event]").count()
}

#[test]
fn old_and_new_threads_are_counted_and_forked_children_are_not() {
    needs_real_kernel!();
    let options = Options {
        walk_unit: WalkUnit::Walks,
        walk_events: Some(vec![PAGE_FAULTS]),
        cycles_event: TASK_CLOCK,
        ..Options::default()
    };
    let backend = Backend::probe(&options).unwrap();
    let mut subject = Subject::reserving(8);
    let target = Target::open_pid(subject.pid()).unwrap();
    let faults = || {
        let request = Request::MeasureOverhead {
            regions: Vec::new(),
            window: Duration::ZERO,
            no_split: false,
        };
        let Reply::Measured(Measurement::Counted { walks, .. }) =
            backend.execute(&target, &request, &Cancel::default())
        else {
            panic!()
        };
        walks
    };
    faults();
    for (regions, is_new) in [(0..4, false), (4..8, true)] {
        subject.order(Order::FillInThread { regions, is_new });
        let counted = faults();
        assert!((2048..2148).contains(&counted), "{counted}");
    }
    subject.order(Order::Fork);
    faults();
    subject.order(Order::EndFork);
    assert!(faults() < 100);
    assert_eq!(open_counters(Subject::reserving(1).pid()), 0, "they are closed on exec");
}

#[test]
fn raw_events_from_the_config_are_used_within_a_bound_on_descriptors() {
    needs_real_kernel!();
    let mut subject = Subject::working(8, Work::Walk);
    subject.order(Order::Threads { count: 200, deep: 0 });
    let daemon = Daemon::managing(&subject, CLOCKS);
    assert!(
        eventually(|| daemon.row(subject.pid())["overhead"]["percent"].as_f64() > Some(50.0)),
        "{}",
        daemon.text("ps")
    );
    assert!(daemon.text("ps").contains("measured cycles"));
    assert_eq!(daemon.status()["overhead_source"], "measured cycles");
    // A listing that spans a rotation could count old descriptors beside new ones.
    assert!(eventually(|| {
        let open = daemon.while_stopped(|| open_counters(daemon.pid()));
        assert!(open <= 128, "{open}");
        open == 128
    }));
}

#[test]
fn counters_are_closed_by_a_pause_and_when_the_process_is_no_longer_managed() {
    needs_real_kernel!();
    let subject = Subject::working(8, Work::Walk);
    let daemon = Daemon::managing(&subject, CLOCKS);
    let rule =
        |mode| format!("{CLOCKS}[[rule]]\nname = 'it'\ncomm = 'test-subject'\nmode = '{mode}'");
    let assert_closed_by = |stop: &dyn Fn(), what| {
        assert!(eventually(|| open_counters(daemon.pid()) > 0), "none were opened before {what}");
        stop();
        assert!(eventually(|| open_counters(daemon.pid()) == 0), "some stay open after {what}");
    };
    assert_closed_by(&|| _ = daemon.text("pause"), "a pause");
    daemon.text("resume");
    assert_closed_by(&|| daemon.reload(&rule("observe")), "observe");
    daemon.reload(CLOCKS);
    assert_closed_by(&|| daemon.reload(&rule("ignore")), "ignore");
}

#[test]
fn case_19_events_that_do_not_count_fall_back_to_the_estimate() {
    needs_real_kernel!();
    let subject = Subject::working(16, Work::Walk);
    let daemon = Daemon::managing(&subject, "overhead.walk_events = ['9999:0x1']");
    assert!(eventually(|| daemon.row(subject.pid())["overhead"]["source"] == "estimated"));
    assert_eq!(daemon.log().matches("no PMU; MMU overhead is estimated").count(), 1);
    daemon.text("status --check");
}
