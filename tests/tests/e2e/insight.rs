//! `doctor`, `explain`, `log` and `report`.

use std::fs;
use std::process::Command;

use hugepaged_tests::harness::{
    Daemon, Launch, Subject, eventually, lab, program, splitting_frees,
};
use hugepaged_tests::needs_real_kernel;
use hugepaged_tests::order::{Order, Work};
use hugepaged_types::Bytes;
use serde_json::Value;

use crate::NOBODY;

#[test]
fn doctor_agrees_with_the_kernel_and_changes_nothing() {
    needs_real_kernel!();
    let settings = || {
        let script = "cd /sys/kernel/mm/transparent_hugepage; grep -r . enabled defrag khugepaged/*_*s[e]* khugepaged/max*";
        Command::new("sh").args(["-c", script]).output().unwrap().stdout
    };
    let before = settings();
    let output = Command::new(program("hugepagectl")).args(["doctor", "--json"]).output().unwrap();
    assert!(output.status.success() && !before.is_empty() && settings() == before, "{output:?}");
    let findings = serde_json::from_slice::<Value>(&output.stdout).unwrap()["findings"].take();
    let findings = findings.as_array().unwrap();
    let is_ok = |topic: &str| {
        findings.iter().find(|finding| finding["topic"] == topic).unwrap()["level"] == "ok"
    };
    let thp = fs::read_to_string("/sys/kernel/mm/transparent_hugepage/enabled").unwrap();
    let has_every_layer =
        fs::exists("/dev/mmshim").unwrap() && lab::kernel().as_deref() != Some("shim-core");
    assert_eq!(
        ["promotion", "recovery", "shim", "thp"].map(is_ok),
        [true, splitting_frees(), has_every_layer, thp.contains("[madvise]")]
    );
    assert!(
        findings.iter().all(|finding| (finding["level"] == "ok") == finding["advice"].is_null())
    );
}

#[test]
fn explain_accounts_for_rss_within_2_percent() {
    needs_real_kernel!();
    let file = tempfile::NamedTempFile::new_in("/dev/shm").unwrap();
    file.as_file().set_len(Bytes::regions(4u64).0).unwrap();
    let mut subject = Subject::reserving(64);
    subject.fill(0..32, 512);
    subject.fill(32..64, 100);
    subject.advise(28..32, libc::MADV_NOHUGEPAGE);
    subject.order(Order::MapShared { path: file.path().into(), regions: 4 });
    subject.order(Order::Threads { count: 50, deep: 2 });
    subject.heat(0..8);
    let daemon = Daemon::managing(&subject, "");
    daemon.wait_for_huge(&subject, 8);
    let explain = || daemon.json(&format!("explain --pid {}", subject.pid()));
    assert!(eventually(|| explain()["bytes_by_state"]["measuring"].is_null()));
    let explanation = explain();
    let states = explanation["bytes_by_state"].as_object().unwrap();
    let total: u64 = states.values().map(|bytes| bytes.as_u64().unwrap()).sum();
    assert!(
        total.abs_diff(subject.rss().0) * 50 <= subject.rss().0,
        "{} {explanation}",
        subject.rss()
    );
    assert_eq!(explanation["processes"][0]["shared_bytes"], Bytes::regions(4u64).0);
    for state in ["huge", "cold", "sparse", "madv-nohugepage", "file", "small-mapping"] {
        assert!(
            states.contains_key(state) && explanation["meanings"][state].is_string(),
            "{state}"
        );
    }
}

#[test]
fn log_lists_each_action_with_its_reason_and_outcome() {
    needs_real_kernel!();
    let (mut subject, other) = (Subject::hot(6), Subject::hot(1));
    subject.order(Order::Pin(2));
    let daemon =
        Launch::on([subject.pid(), other.pid()]).config("promotion.policy = 'coverage'").start();
    daemon.wait_for_state(subject.pid(), "huge", Bytes::regions(5u64));
    daemon.wait_for_state(subject.pid(), "pinned", Bytes::REGION);
    daemon.wait_for_state(other.pid(), "huge", Bytes::REGION);
    daemon.text(&format!("demote --pid {} --max 4M", subject.pid()));

    let log =
        |filter: &str| daemon.json(&format!("log {filter}"))["actions"].as_array().unwrap().clone();
    let actions = log(&format!("--pid {}", subject.pid()));
    let regions = |kind: [&str; 3]| {
        let alike =
            actions.iter().filter(|a| ["action", "reason", "outcome"].map(|key| &a[key]) == kind);
        let addresses = alike.flat_map(|a| {
            (a["start"].as_u64().unwrap()..a["end"].as_u64().unwrap()).step_by(2 << 20)
        });
        addresses
            .map(|address| (address - Subject::region(0).start().0) >> 21)
            .collect::<std::collections::BTreeSet<_>>()
    };
    let (promoted, split) =
        (regions(["promote", "coverage", "done"]), regions(["demote", "operator", "done"]));
    assert!(
        promoted.iter().eq(&[0, 1, 3, 4, 5])
            && regions(["promote", "coverage", "pinned"]).contains(&2),
        "{actions:?}"
    );
    assert!(split.len() == 2 && promoted.difference(&split).eq(&subject.huge_among(0..6)));

    assert!(log("--since 1h").len() > actions.len());
    assert_eq!(
        ["--until 1h", "--since 2999-01-01", "--unit none", "-n 1"].map(|filter| log(filter).len()),
        [0, 0, 0, 1]
    );
    assert!(daemon.text("log").contains("operator"));
    let strangers = daemon.ctl_as(NOBODY, "log");
    assert_eq!(String::from_utf8_lossy(&strangers.stdout).lines().count(), 1);
}

#[test]
fn report_ranks_observed_processes_and_changes_nothing() {
    needs_real_kernel!();
    let (walker, bloated) = (Subject::working(24, Work::Walk), Subject::bloated(16, 128));
    let config = "sampling.steady_interval = '500ms'\n[[rule]]\nmode = 'observe'";
    let daemon = Launch::on([walker.pid(), bloated.pid()]).config(config).start();
    daemon.wait_for_state(walker.pid(), "observed", Bytes::regions(20u64));
    let mut report = Value::Null;
    eventually(|| {
        report = daemon.json("report");
        report["would_gain"][0]["gain_percent"].as_f64() > Some(0.0)
    });
    let (gainer, shrinker) = (&report["would_gain"][0], &report["would_shrink"][0]);
    let has =
        |workload: &Value, pid: i32| workload["pids"].as_array().unwrap().contains(&pid.into());
    assert!(has(gainer, walker.pid()) && gainer["gain_percent"].as_f64() > Some(0.0), "{report}");
    assert!(gainer["hot_bytes"].as_u64() >= Some(Bytes::regions(20u64).0), "{report}");
    let (estimate, truth) =
        (shrinker["bloat_bytes"].as_u64().unwrap(), Bytes::pages(16 * 384u64).0);
    assert!(has(shrinker, bloated.pid()) && estimate.abs_diff(truth) < truth / 5, "{report}");
    assert!(daemon.text("report").starts_with("These are estimates"));
    assert_eq!([walker.huge(), bloated.huge()], [Bytes::ZERO, Bytes::regions(16u64)]);

    if splitting_frees() {
        let outcome = daemon.text(&format!("reclaim --pid {}", bloated.pid()));
        assert_eq!(daemon.json("report")["would_shrink"], serde_json::json!([]), "{outcome}");
    }
}

#[test]
fn each_view_has_the_forecast_in_a_dry_run_and_in_observe_mode() {
    needs_real_kernel!();
    let walker = Subject::working(24, Work::Walk);
    let observing = "sampling.steady_interval = '500ms'\n[[rule]]\nmode = 'observe'";
    let launch = || Launch::on([walker.pid()]);
    for launch in [launch().flag("--dry-run"), launch().config(observing)] {
        let daemon = launch.start();
        let has_forecast = |view: &Value| {
            let range = &view["forecast_range"];
            let shares =
                [&range["low"], &view["forecast_time_saved"], &range["high"]].map(Value::as_f64);
            shares.is_sorted() && shares[1] > Some(0.0) && shares[2] <= Some(1.0)
        };
        daemon.wait_for_scans_until([walker.pid()], |scans, _| scans > 0);
        let explain = format!("explain --pid {}", walker.pid());
        assert!(eventually(|| has_forecast(&daemon.json("report")["would_gain"][0])));
        assert!(has_forecast(&daemon.json(&explain)) && has_forecast(&daemon.row(walker.pid())));
        assert!(has_forecast(&daemon.json("ps --group tree --sort gain")["groups"][0]));
        assert!(daemon.text(&explain).contains("Forecast: promotion would save"));
    }
    assert_eq!(walker.huge(), Bytes::ZERO);
}
