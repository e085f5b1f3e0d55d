//! `trial`. The metric is the kernel's count of huge pages, so no verdict depends on speed.

use std::fs;
use std::process::{Child, Command, Output, Stdio};

use hugepaged_tests::harness::{Daemon, Launch, Subject, eventually, program};
use hugepaged_tests::needs_real_kernel;
use hugepaged_tests::order::Order;
use hugepaged_types::Bytes;
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde_json::Value;

use crate::NOBODY;

const OBSERVE: &str = "[[rule]]\nmode = 'observe'";

fn huge_kib(subject: &Subject) -> String {
    format!("awk '/AnonHugePages/ {{ print $2 + 1 }}' /proc/{}/smaps_rollup", subject.pid())
}

fn start(daemon: &Daemon, subject: &Subject, metric: &str, flags: &[&str]) -> Child {
    let mut command = Command::new(program("hugepagectl"));
    command.args(["trial", "--settle=0s", "--metric", metric]).args(flags);
    command.arg(format!("--pid={}", subject.pid())).arg("--socket").arg(daemon.socket());
    command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap()
}

fn json(output: &Output) -> Value {
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    serde_json::from_slice(&output.stdout).unwrap()
}

#[track_caller]
fn assert_fails(output: &Output, words: &str) {
    let errors = String::from_utf8_lossy(&output.stderr);
    assert!(!output.status.success() && output.stdout.is_empty(), "{output:?}");
    assert!(errors.contains(words), "{errors}");
}

/// Regions 0 to 7 are hot, and 8 to 11 cold. The program has made 1 and 9 huge by itself.
fn service(config: &str) -> (Subject, Daemon) {
    let mut subject = Subject::reserving(12);
    subject.fill(0..12, 512);
    subject.advise(1..2, libc::MADV_COLLAPSE);
    subject.advise(9..10, libc::MADV_COLLAPSE);
    subject.heat(0..8);
    let daemon = Daemon::managing(&subject, config);
    daemon.wait_for_scans_until([subject.pid()], |scans, _| scans > 0);
    (subject, daemon)
}

const AS_MANAGED: [u64; 9] = [0, 1, 2, 3, 4, 5, 6, 7, 9];

/// Returns once the trial has stopped in a run for which `condition` holds.
fn start_and_hang(daemon: &Daemon, subject: &Subject, condition: &str) -> Child {
    let flag = daemon.socket().with_extension("hangs");
    let (count, path) = (huge_kib(subject), flag.display());
    let hang = format!(": >{path}; while [ -e {path} ]; do sleep 0.2; done");
    let trial = start(
        daemon,
        subject,
        &format!("if [ $({count}) {condition} ]; then {hang}; fi; echo 1"),
        &[],
    );
    assert!(eventually(|| flag.exists()));
    trial
}

#[test]
fn an_observed_service_is_switched_in_turns_and_left_as_it_was_found() {
    needs_real_kernel!();
    let (mut subject, daemon) = service(OBSERVE);
    let trial = start(&daemon, &subject, &huge_kib(&subject), &["--json"]);
    let output = trial.wait_with_output().unwrap();
    let outcome = json(&output);
    assert_eq!(
        (&outcome["verdict"], &outcome["rounds"]),
        (&"faster".into(), &8.into()),
        "{outcome}"
    );
    for bound in ["low", "median", "high"] {
        assert_eq!(outcome["speedup"][bound], (9.0 * 2048.0 + 1.0) / 4097.0, "{outcome}");
    }
    for (arm, huge) in [(0, 2u64), (1, 9)] {
        assert_eq!(outcome["arms"][arm]["huge_bytes"], Bytes::regions(huge).0);
        let held = outcome["arms"][arm]["held_bytes"].as_u64().unwrap();
        assert!(held.abs_diff(subject.rss().0) < Bytes::REGION.0, "{held}");
    }
    assert!(String::from_utf8_lossy(&output.stderr).contains("Round 8 of 15"));
    daemon.wait_for_scans_until([subject.pid()], |scans, _| scans > 0);
    assert_eq!(subject.huge_among(0..12), [1, 9]);
    subject.verify();

    // An operator who is convinced adds a rule, and must not have to wait.
    daemon.reload("");
    daemon.wait_for_huge(&subject, 9);
}

#[test]
fn a_managed_service_is_compared_with_base_pages_and_gets_its_own_back() {
    needs_real_kernel!();
    let (subject, daemon) = service("");
    daemon.wait_for_huge(&subject, 9);
    let trial = start(&daemon, &subject, &huge_kib(&subject), &["--lower-is-better", "--rounds=6"]);
    let text = String::from_utf8(trial.wait_with_output().unwrap().stdout).unwrap();
    assert!(text.starts_with("Verdict: slower."), "{text}");
    assert!(
        text.contains("unmanaged  |O ") && text.contains(" O|\n") && text.contains("<- better"),
        "{text}"
    );
    assert_eq!(subject.huge_among(0..12), AS_MANAGED);
}

#[test]
fn a_trial_that_is_interrupted_or_killed_has_no_verdict_and_is_undone() {
    needs_real_kernel!();
    for (config, condition, found) in
        [(OBSERVE, "-gt 9000", &[1, 9][..]), ("", "-eq 1", &AS_MANAGED)]
    {
        let (mut subject, daemon) = service(config);
        daemon.wait_for_huge(&subject, found.len() as u64);
        for signal in [Signal::SIGINT, Signal::SIGKILL] {
            let trial = start_and_hang(&daemon, &subject, condition);
            assert_fails(
                &daemon.ctl(&format!("demote --pid {}", subject.pid())),
                "a trial is running",
            );
            kill(Pid::from_raw(trial.id().cast_signed()), signal).unwrap();
            let output = trial.wait_with_output().unwrap();
            if signal == Signal::SIGINT {
                assert_fails(&output, "interrupted");
            } else {
                let idle = format!("demote --dry-run --pid {}", subject.pid());
                assert!(eventually(|| daemon.ctl(&idle).status.success()));
            }
            assert_eq!(subject.huge_among(0..12), found, "{signal}");
            fs::remove_file(daemon.socket().with_extension("hangs")).unwrap();
        }
        subject.verify();
    }
}

#[test]
fn pages_that_a_pause_or_a_fork_keeps_huge_are_split_afterwards() {
    needs_real_kernel!();
    let (mut subject, daemon) = service(OBSERVE);
    let trial = start_and_hang(&daemon, &subject, "-gt 18000");
    subject.order(Order::Fork);
    daemon.json("pause");
    let warned = || daemon.log().contains("the trial is cut short: the daemon has been paused");
    assert!(eventually(warned));
    daemon.json("resume");
    daemon.wait_for_scans_until([subject.pid()], |scans, _| scans > 0);
    assert_eq!(subject.huge_among(0..12), AS_MANAGED);
    subject.order(Order::EndFork);
    assert_fails(&trial.wait_with_output().unwrap(), "paused");
    assert_eq!(subject.huge_among(0..12), [1, 9]);
}

#[test]
fn a_reload_that_ignores_the_service_ends_the_trial_and_spares_the_programs_own_pages() {
    needs_real_kernel!();
    let (mut subject, daemon) = service(OBSERVE);
    let trial = start_and_hang(&daemon, &subject, "-gt 18000");
    subject.advise(10..11, libc::MADV_COLLAPSE);
    daemon.reload("[[rule]]\nmode = 'ignore'");
    assert_fails(&trial.wait_with_output().unwrap(), "ignore");
    // The patched kernel gives a managed process huge faults, which look like its own.
    let is_stock = daemon.status()["backend"] == "stock";
    assert_eq!(subject.huge_among(0..12), [1, 9, 10][..if is_stock { 3 } else { 2 }]);
    daemon.wait_for_state(subject.pid(), "ignored", Bytes::regions(12u64));
}

#[test]
fn a_bad_metric_is_an_error_and_a_constant_one_is_no_difference() {
    needs_real_kernel!();
    let (subject, daemon) = service(OBSERVE);
    let once_huge = format!("[ $({}) -lt 9000 ] && echo 1", huge_kib(&subject));
    for (metric, words) in [
        ("echo 1; echo refused >&2; exit 3", "the metric failed (exit status: 3): refused"),
        ("echo fast", "`fast`, which is not one number"),
        ("echo 0", "above zero"),
        ("yes", "more than the limit of 4096 bytes"),
        (&once_huge, "the metric failed"),
    ] {
        assert_fails(&start(&daemon, &subject, metric, &[]).wait_with_output().unwrap(), words);
        assert_eq!(subject.huge_among(0..12), [1, 9]);
    }
    let trial = start(&daemon, &subject, "echo 7", &["--json"]);
    assert_eq!(json(&trial.wait_with_output().unwrap())["verdict"], "no-difference");
}

#[test]
fn a_trial_that_could_not_be_undone_or_would_change_nothing_is_refused() {
    needs_real_kernel!();
    let mut subject = Subject::hot(4);
    let trial = format!("trial --metric true --pid {}", subject.pid());
    let dry = Launch::on([subject.pid()]).flag("--dry-run").start();
    dry.wait_for_scans_until([subject.pid()], |scans, _| scans > 0);
    assert_fails(&dry.ctl(&trial), "dry run");
    assert_fails(&dry.ctl_as(NOBODY, &trial), "only root");
    drop(dry);

    subject.order(Order::Lock(0..4));
    let daemon = Daemon::managing(&subject, OBSERVE);
    daemon.wait_for_scans_until([subject.pid()], |scans, _| scans > 0);
    assert_fails(&daemon.ctl(&trial), "locks 8");
    assert_eq!(subject.huge(), Bytes::ZERO);
}

fn try_command(flags: &[&str], script: &str) -> Output {
    let mut command = Command::new(program("hugepagectl"));
    command.args(["--json", "trial", "--rounds=6"]).args(flags).args(["--", "sh", "-c", script]);
    command.output().unwrap()
}

#[test]
fn a_command_runs_once_in_each_arm_of_each_round_in_a_shuffled_order() {
    needs_real_kernel!();
    let folder = tempfile::tempdir().unwrap();
    let (log, config) = (folder.path().join("log"), folder.path().join("config"));
    fs::write(&config, "promotion.policy = 'sequential'").unwrap();
    let orders = [Order::Reserve { regions: 16 }, Order::Fill { regions: 0..16, pages: 512 }];
    let [reserve, fill] = orders.map(|order| serde_json::to_string(&order).unwrap());
    // Each run waits until the subject is huge or its daemon ignores it, and logs which.
    let script = format!(
        r#"mkfifo {log}.$$; {subject} <{log}.$$ & exec 3>{log}.$$
        echo '{reserve}' >&3; echo '{fill}' >&3
        until grep -q '^Anonymous: *3[0-9]\{{4\}} ' /proc/$!/smaps_rollup; do sleep 0.1; done
        until grep -q '^AnonHugePages: *32768' /proc/$!/smaps_rollup && arm=managed; do
            {ctl} --socket /run/hugepaged/hugepaged-$$.sock explain --pid $! | grep -q ignored && break
            sleep 0.1
        done
        sleep 0.3
        case $GLIBC_TUNABLES in *hugetlb=1) arm=all-huge ;; esac
        echo ${{arm:-unmanaged}} >>{log}; exec 3>&-; wait"#,
        log = log.display(),
        subject = program("test-subject").display(),
        ctl = program("hugepagectl").display(),
    );
    let outcome =
        json(&try_command(&["--all-huge", "--config", config.to_str().unwrap()], &script));
    let log = fs::read_to_string(log).unwrap();
    let runs: Vec<_> = log.lines().collect();
    assert_eq!((runs[0], runs.len()), ("managed", 1 + 6 * 3));
    // All six rounds have one order in one trial of 7,776.
    assert!(runs[1..].chunks(3).any(|round| round != &runs[1..4]), "{runs:?}");
    for (index, name) in ["unmanaged", "managed", "all-huge"].into_iter().enumerate() {
        assert!(runs[1..].chunks(3).all(|round| round.contains(&name)), "{runs:?}");
        let arm = &outcome["arms"][index];
        let held = arm["runs"].as_array().unwrap().iter().map(|run| run["held_bytes"].as_u64());
        assert!(arm["name"] == name && held.max().unwrap() > Some(Bytes::mib(32).0), "{outcome}");
    }
    assert_eq!(outcome["arms"][0]["huge_bytes"], 0);
    assert!(outcome["arms"][2]["speedup"]["low"].is_f64());
}

#[test]
fn a_peak_between_two_samples_counts_as_held() {
    needs_real_kernel!();
    let orders = [Order::Reserve { regions: 16 }, Order::Fill { regions: 0..16, pages: 512 }];
    let [reserve, fill] = orders.map(|order| serde_json::to_string(&order).unwrap());
    let subject = program("test-subject");
    let script = format!("printf '%s\\n' '{reserve}' '{fill}' | {}", subject.display());
    let outcome = json(&try_command(&[], &script));
    for arm in outcome["arms"].as_array().unwrap() {
        let held = arm["runs"].as_array().unwrap().iter().map(|run| run["held_bytes"].as_u64());
        assert!(held.min().unwrap() > Some(Bytes::mib(32).0), "{outcome}");
    }
}

#[test]
fn a_command_that_fails_in_any_run_is_an_error() {
    needs_real_kernel!();
    let count = tempfile::NamedTempFile::new().unwrap();
    let path = count.path().display();
    let script =
        format!("echo >>{path}; [ $(wc -l <{path}) != 5 ] || {{ echo full >&2; exit 4; }}");
    assert_fails(&try_command(&[], &script), "the command failed (exit status: 4): full");
    assert_fails(&try_command(&[], "kill -9 $$"), "SIGKILL");
    assert_fails(&try_command(&["--config=/none"], "true"), "/none");
}
