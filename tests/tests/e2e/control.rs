//! The control socket, and the daemon as a long-running service.

use std::io::{BufRead, BufReader, Write};
use std::os::unix::net::{UnixDatagram, UnixStream};
use std::time::{Duration, Instant};

use hugepaged_tests::harness::{
    Collapses, Daemon, Interceptor, Launch, Subject, eventually, lab, patience, smaps_rollup,
};
use hugepaged_tests::mutation::mutants;
use hugepaged_tests::needs_real_kernel;
use hugepaged_tests::order::Order;
use hugepaged_types::Bytes;
use nix::sys::signal::Signal;
use procfs::process::Process;
use serde_json::{Value, json};

use crate::NOBODY;

fn varlink(daemon: &Daemon, request: &[u8]) -> Value {
    let mut stream = UnixStream::connect(daemon.socket()).unwrap();
    // The daemon may hang up before a long request has been sent.
    let _ = stream.write_all(&[request, b"\0"].concat());
    let mut reply = Vec::new();
    BufReader::new(stream).read_until(0, &mut reply).unwrap();
    serde_json::from_slice(reply.strip_suffix(b"\0").unwrap()).unwrap()
}

#[test]
fn a_pause_stops_promotion_and_survives_a_restart() {
    needs_real_kernel!();
    let state = tempfile::tempdir().unwrap();
    let mut subject = Subject::reserving(4);
    let pid = subject.pid();
    let launch = || Launch::on([pid]).flag("--state-dir").flag(state.path()).start();
    launch().text("pause");
    subject.fill(0..4, 512);
    subject.heat(0..4);
    let daemon = launch();
    daemon.wait_for_state(pid, "paused", Bytes::regions(4u64));
    daemon.wait_for_scans([subject.pid()]);
    assert_eq!(subject.huge(), Bytes::ZERO);
    daemon.text("pause --for 1s");
    daemon.wait_for_huge(&subject, 4);
}

#[test]
fn a_pause_or_a_resume_that_is_not_saved_takes_effect_and_fails() {
    needs_real_kernel!();
    let (state, subject) = (tempfile::tempdir().unwrap(), Subject::hot(1));
    let daemon = Launch::on([subject.pid()]).flag("--state-dir").flag(state.path()).start();
    let is_unsaved = |command| {
        let output = daemon.ctl(command);
        assert_eq!(daemon.status()["paused"], command == "pause");
        !output.status.success() && String::from_utf8_lossy(&output.stderr).contains("not saved")
    };
    let draft = state.path().join("pause.new");
    std::fs::create_dir(&draft).unwrap();
    assert!(is_unsaved("pause"));
    assert!(daemon.log().contains("cannot write"));
    // No pause was saved, so a restart would not undo this.
    daemon.text("resume");

    std::fs::write(state.path().join("pause.json"), r#"{"version":1,"paused":true}"#).unwrap();
    assert!(is_unsaved("resume"));

    // Opening it hangs, as on a dead disk.
    std::fs::remove_dir(&draft).unwrap();
    nix::unistd::mkfifo(&draft, nix::sys::stat::Mode::S_IRWXU).unwrap();
    assert!(is_unsaved("pause"));
}

#[test]
fn an_unknown_parameter_is_refused_by_name_and_nothing_is_done() {
    needs_real_kernel!();
    let subject = Subject::hot(2);
    let daemon = Daemon::managing(&subject, "promotion.policy = 'off'");
    assert!(eventually(|| !daemon.row(subject.pid()).is_null()));
    let pid = subject.pid();
    for (method, parameters, name) in [
        ("Promote", json!({ "subject": { "pid": pid }, "dryrun": true }), "dryrun"),
        ("Promote", json!({ "subject": { "pid": pid, "dry_run": true } }), "subject.dry_run"),
        ("Pause", json!({ "secs": 1 }), "secs"),
        ("GetStatus", json!({ "check": true }), "check"),
    ] {
        let method = format!("org.hugepaged.Control.{method}");
        let call = json!({ "method": method, "parameters": parameters, "more": true });
        assert_eq!(
            varlink(&daemon, call.to_string().as_bytes()),
            json!({ "error": "org.varlink.service.InvalidParameter", "parameters": { "parameter": name } })
        );
    }
    assert_eq!(daemon.status()["paused"], false);
    assert_eq!(subject.huge(), Bytes::ZERO);
}

/// If the cost of a reply grew with the square of its length, this one would take minutes.
#[test]
fn the_longest_status_arrives_whole() {
    needs_real_kernel!();
    let (folder, subject) = (tempfile::tempdir().unwrap(), Subject::hot(1));
    let names: Vec<_> = (0..1000).map(|number| format!("{number:x>4096}")).collect();
    std::fs::create_dir(folder.path().join("conf.d")).unwrap();
    for (number, names) in names.chunks(200).enumerate() {
        let rules = names.iter().map(|name| format!("[[rule]]\nname = '{name}'\ncomm = 'a'\n"));
        let drop_in = folder.path().join(format!("conf.d/{number}.toml"));
        std::fs::write(drop_in, rules.collect::<String>()).unwrap();
    }
    let config = folder.path().join("config.toml");
    std::fs::write(&config, "").unwrap();
    let daemon = Launch::on([subject.pid()]).flag("--config").flag(config).start();
    assert!(daemon.status()["unmatched_rules"] == json!(names));
}

#[test]
fn case_10_status_and_pause_answer_while_a_kernel_call_hangs() {
    needs_real_kernel!();
    let mut subject = Subject::reserving(4);
    let (collapses, mut daemon) = Interceptor::start(Launch::on([subject.pid()]));
    collapses.set(Collapses::Hang);
    subject.fill(0..4, 512);
    subject.heat(0..4);
    assert!(eventually(|| collapses.calls() > 0));
    for method in ["GetStatus", "Pause", "Resume"] {
        let asked = Instant::now();
        let reply = varlink(
            &daemon,
            json!({ "method": format!("org.hugepaged.Control.{method}") }).to_string().as_bytes(),
        );
        // Under emulation, any answer shows that it does not wait for the call.
        let is_prompt = lab::kernel().is_some() || asked.elapsed() < Duration::from_secs(1);
        assert!(reply["error"].is_null() && is_prompt, "{reply}");
    }
    assert!(eventually(|| !daemon.ctl("status --check").status.success()));
    assert!(daemon.status()["problems"].to_string().contains("hangs"));
    daemon.signal(Signal::SIGTERM);
    assert!(daemon.exit_status().success());
}

#[test]
fn other_users_read_only_about_their_own_processes_and_change_nothing() {
    needs_real_kernel!();
    let roots = Subject::hot(2);
    let mut sleep = std::process::Command::new("cat");
    std::os::unix::process::CommandExt::uid(&mut sleep, NOBODY);
    let mut theirs = sleep.stdin(std::process::Stdio::piped()).spawn().unwrap();
    let their_pid = theirs.id().cast_signed();
    let daemon = Launch::on([roots.pid(), their_pid]).config("").start();
    assert!(eventually(|| daemon.json("ps")["processes"].as_array().unwrap().len() == 2));

    let list: Value = serde_json::from_slice(&daemon.ctl_as(NOBODY, "ps --json").stdout).unwrap();
    assert_eq!(
        list["processes"].as_array().unwrap().iter().map(|row| &row["pid"]).collect::<Vec<_>>(),
        [their_pid]
    );
    assert!(daemon.ctl_as(NOBODY, &format!("explain --pid {their_pid}")).status.success());
    assert!(!daemon.ctl_as(NOBODY, &format!("explain --pid {}", roots.pid())).status.success());
    for change in ["pause", "resume", "reload"] {
        assert!(
            String::from_utf8_lossy(&daemon.ctl_as(NOBODY, change).stderr).contains("only root")
        );
    }
    assert_eq!(daemon.status()["paused"], false);
    theirs.wait().unwrap();
}

#[test]
fn bad_and_silent_clients_get_errors_and_hold_up_nobody() {
    needs_real_kernel!();
    let subject = Subject::hot(1);
    let daemon = Daemon::managing(&subject, "");
    let mut silent = UnixStream::connect(daemon.socket()).unwrap();
    silent.write_all(b"{\"method\":").unwrap();
    for (request, error) in [
        (&b"\xff\xfe nonsense"[..], "not a Varlink call"),
        (&[b' '; 100_000], "limit of 16384 bytes"),
        (br#"{"method":"org.hugepaged.Control.Dance"}"#, "MethodNotFound"),
        (br#"{"method":"org.hugepaged.Control.Explain"}"#, "InvalidParameter"),
        (
            br#"{"method":"org.hugepaged.Control.Pause","parameters":{"seconds":1e300}}"#,
            "a year at most",
        ),
    ] {
        let reply = varlink(&daemon, request).to_string();
        assert!(reply.contains(error), "{reply}");
    }
    assert_eq!(daemon.status()["paused"], false);
}

#[test]
fn clients_past_the_limit_are_refused_at_once_and_garbled_calls_are_answered() {
    needs_real_kernel!();
    let subject = Subject::hot(1);
    let daemon = Daemon::managing(&subject, "");
    let sample = br#"{"method":"org.hugepaged.Control.GetLog","parameters":{"since":1.5,"pid":12,"unit":"a","limit":3}}"#;
    for mut request in mutants(sample, 300) {
        request.retain(|&byte| byte != 0);
        let reply = varlink(&daemon, &request);
        assert!(reply["error"].is_string() || reply["parameters"]["actions"].is_array(), "{reply}");
    }
    // An earlier client may still hold a place as the crowd comes, and leave it afterwards.
    assert!(eventually(|| {
        let _crowd = [(); 64].map(|()| UnixStream::connect(daemon.socket()).unwrap());
        let is_refused =
            String::from_utf8_lossy(&daemon.ctl("status").stderr).contains("limit of 64");
        is_refused && daemon.ctl_as(NOBODY, "status").status.success()
    }));
    assert!(eventually(|| daemon.ctl("status").status.success()));
}

#[test]
fn the_interface_description_has_every_field_of_the_replies() {
    needs_real_kernel!();
    let subject = Subject::hot(1);
    let daemon = Daemon::managing(&subject, "[[rule]]\nmode = 'manage'");
    daemon.wait_for_state(subject.pid(), "huge", Bytes::REGION);
    let call = json!({ "method": "org.varlink.service.GetInterfaceDescription", "parameters": { "interface": "org.hugepaged.Control" } });
    let description = varlink(&daemon, call.to_string().as_bytes()).to_string();
    let (status, explanation) =
        (daemon.status(), daemon.json(&format!("explain --regions --pid {}", subject.pid())));
    for object in [
        &status,
        &status["rules"][0],
        &explanation,
        &explanation["processes"][0],
        &explanation["regions"][0],
        &explanation["processes"][0]["estimate"],
        &daemon.json("log"),
        &daemon.json("log")["actions"][0],
    ] {
        for field in object.as_object().unwrap().keys() {
            assert!(description.contains(&format!("{field}: ")), "{field}");
        }
    }
}

#[test]
fn systemd_hears_of_readiness_reloads_and_life() {
    needs_real_kernel!();
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("notify");
    let systemd = UnixDatagram::bind(&path).unwrap();
    systemd.set_read_timeout(Some(patience())).unwrap();
    let hear = |wanted: &str| {
        let mut buffer = [0; 256];
        let deadline = Instant::now() + patience();
        while !systemd
            .recv(&mut buffer)
            .is_ok_and(|length| buffer[..length].starts_with(wanted.as_bytes()))
        {
            assert!(Instant::now() < deadline, "never {wanted}");
        }
    };
    let subject = Subject::hot(1);
    let daemon = Launch::on([subject.pid()])
        .config("")
        .env("NOTIFY_SOCKET", &path)
        .env("WATCHDOG_USEC", "3000000")
        .start();
    ["READY=1", "WATCHDOG=1", "WATCHDOG=1"].into_iter().for_each(hear);
    daemon.signal(Signal::SIGHUP);
    ["RELOADING=1", "READY=1"].into_iter().for_each(hear);
    daemon.signal(Signal::SIGTERM);
    hear("STOPPING=1");
}

#[test]
fn a_process_and_a_socket_have_one_daemon() {
    needs_real_kernel!();
    let [subject, other] = [Subject::hot(1), Subject::hot(1)];
    let first = Daemon::managing(&subject, "");
    let mut second = Launch::on([subject.pid()]).spawn();
    assert!(!second.exit_status().success() && second.log().contains("already manages"));

    let mut same_socket =
        std::process::Command::new(hugepaged_tests::harness::program("hugepaged"));
    let refused = same_socket
        .arg(format!("--pid={}", other.pid()))
        .arg("--socket")
        .arg(first.socket())
        .output()
        .unwrap();
    assert!(String::from_utf8_lossy(&refused.stderr).contains("another daemon listens"));
    first.status();
}

#[test]
fn case_18_short_lived_processes_leave_no_trace() {
    needs_real_kernel!();
    let mut subject = Subject::hot(1);
    let daemon = Daemon::managing(&subject, "promotion.policy = 'off'");
    let descriptors = || std::fs::read_dir(format!("/proc/{}/fd", daemon.pid())).unwrap().count();
    subject.order(Order::Churn(600));
    let (log, memory, open) =
        (daemon.log(), smaps_rollup(daemon.pid(), "Anonymous"), descriptors());
    subject.order(Order::Churn(if lab::kernel().is_some() { 1000 } else { 10_000 }));
    assert!(eventually(|| daemon.status()["managed_processes"] == 1 && descriptors() <= open + 2));
    assert_eq!(daemon.log(), log);
    assert!(smaps_rollup(daemon.pid(), "Anonymous") <= memory + Bytes::mib(1));
}

#[test]
fn a_process_with_many_mappings_takes_little_of_the_daemons_memory() {
    needs_real_kernel!();
    let peak_with = |mappings: u64| {
        let mut subject = Subject::reserving(2 + mappings);
        subject.fill(0..2, 512);
        subject.order(Order::UnmapTails { regions: 2..2 + mappings, keep: 1 });
        // This sampler reads `smaps`, which has some 800 bytes for each mapping.
        let daemon = Daemon::managing(&subject, "sampling.sampler = 'residency'");
        daemon.wait_for_scans([subject.pid()]);
        Bytes::kib(Process::new(daemon.pid()).unwrap().status().unwrap().vmhwm.unwrap())
    };
    let (few, many) = (peak_with(1), peak_with(20_000));
    assert!(many <= few + Bytes::mib(12), "{many} against {few}");
}

#[test]
fn case_24_a_hostile_name_stays_text() {
    needs_real_kernel!();
    let mut subject = Subject::hot(2);
    subject.order(Order::Rename(b"a\n\x1b[2J\"\xff) R 1".to_vec()));
    let daemon = Launch::on([subject.pid()])
        .flag("--verbose")
        .config("[[rule]]\nname = 'q\"\\'\nmode = 'manage'")
        .start();
    daemon.wait_for_huge(&subject, 2);
    let spelled = r#"a\n\u{1b}[2J"\xff) R 1"#;
    assert_eq!(daemon.row(subject.pid())["comm"], spelled);
    let [table, metrics] = ["ps", "metrics"].map(|command| daemon.text(command));
    assert!(
        table.lines().take_while(|line| !line.is_empty()).count() == 2 && table.contains(spelled),
        "{table}"
    );
    assert!(metrics.contains(r#"rule="q\"\\""#), "{metrics}");
    for text in
        [table, metrics, daemon.log(), daemon.text(&format!("explain --pid {}", subject.pid()))]
    {
        assert!(!text.contains(|c: char| c.is_control() && c != '\n'), "{text:?}");
    }
}
