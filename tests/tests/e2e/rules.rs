//! Rules, modes and reloads.

use std::io::{BufRead, BufReader};
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};

use hugepaged_tests::harness::{Daemon, Launch, Subject, eventually, program};
use hugepaged_tests::needs_real_kernel;
use hugepaged_types::Bytes;
use nix::sys::signal::Signal;
use serde_json::json;

#[test]
fn case_16_arguments_tell_processes_apart_and_a_replaced_binary_still_matches() {
    needs_real_kernel!();
    let folder = tempfile::tempdir().unwrap();
    let java = folder.path().join("java");
    assert!(Command::new("cp").arg(program("test-subject")).arg(&java).status().unwrap().success());
    let [search, index, batch] = ["search.jar", "index.jar", "batch.jar"].map(|jar| {
        let mut command = Command::new(&java);
        command.args(["-jar", jar]);
        Subject::start(command).with_hot_arena(4)
    });
    std::fs::remove_file(&java).unwrap();
    let config = format!(
        "[[rule]]\nname = 'search'\nexe = '{}'\ncmdline = '-jar search.jar'\nmax_huge = '6MiB'\n\
         [[rule]]\nname = 'index'\ncmdline = 'index.jar'\nmode = 'observe'\n\
         [[rule]]\nname = 'typo'\ncomm = 'jvaa'\n\
         [[rule]]\nname = 'rest'\nmode = 'ignore'",
        java.display()
    );
    let daemon = Launch::on([search.pid(), index.pid(), batch.pid()]).config(&config).start();
    daemon.wait_for_huge(&search, 3);
    daemon.wait_for_state(search.pid(), "rule-max-huge", Bytes::REGION);
    daemon.wait_for_state(index.pid(), "observed", Bytes::regions(4u64));
    daemon.wait_for_state(batch.pid(), "ignored", Bytes::regions(4u64));
    assert_eq!(
        [search.huge(), index.huge(), batch.huge()],
        [Bytes::mib(6), Bytes::ZERO, Bytes::ZERO]
    );
    assert_eq!(daemon.status()["unmatched_rules"], json!(["typo"]));
    assert!(
        daemon
            .text("status")
            .lines()
            .any(|line| line.starts_with("typo") && line.contains("matches nothing"))
    );

    daemon.reload("");
    [search, index, batch].iter().for_each(|subject| daemon.wait_for_huge(subject, 4));
}

#[test]
fn case_17_a_bad_file_changes_nothing() {
    needs_real_kernel!();
    let subject = Subject::hot(8);
    let daemon = Daemon::managing(&subject, "promotion.max_huge = '4MiB'");
    daemon.wait_for_huge(&subject, 2);
    for (text, complaint) in [
        ("[promotion]\nmax_huge = \"1G", "test.toml:2:"),
        ("[promotion]\nmax_huge = '1G'\nrat = 1", "test.toml:3:"),
    ] {
        daemon.write_config(text);
        let refused = daemon.ctl("reload");
        assert!(
            !refused.status.success()
                && String::from_utf8_lossy(&refused.stderr).contains(complaint),
            "{refused:?}"
        );
    }
    daemon.write_config("[promotion]\n\n\nmax_huge = 'lots'");
    daemon.signal(Signal::SIGHUP);
    assert!(eventually(|| daemon.log().contains("test.toml:4:")));
    daemon.wait_for_scans([subject.pid()]);
    assert_eq!(subject.huge(), Bytes::mib(4));
    assert_eq!(daemon.status()["max_huge_bytes"], Bytes::mib(4).0);
}

#[test]
fn case_17_sighup_swaps_the_policy_and_keeps_the_history() {
    needs_real_kernel!();
    let mut subject = Subject::hot(8);
    let daemon = Daemon::managing(&subject, "[promotion]\npolicy = 'coverage'\nmax_huge = 0");
    daemon.wait_for_state(subject.pid(), "max-huge", Bytes::regions(8u64));
    // While paused nothing is sampled, so whatever it knows afterwards it has kept.
    daemon.text("pause");
    daemon.write_config("promotion.policy = 'sequential'");
    daemon.signal(Signal::SIGHUP);
    assert!(eventually(|| daemon.status()["policy"] == "sequential"));
    let explanation = daemon.json(&format!("explain --regions --pid {}", subject.pid()));
    assert!(explanation["regions"][0]["coverage"].as_u64() > Some(100), "{explanation}");
    daemon.text("resume");
    daemon.wait_for_huge(&subject, 8);
    subject.verify();
}

#[test]
fn case_17_a_reload_cancels_the_queue_of_an_excluded_process() {
    needs_real_kernel!();
    let mut subject = Subject::hot(48);
    let daemon = Daemon::managing(&subject, "promotion.rate = '4MiB/s'");
    daemon.wait_for_huge(&subject, 1);
    daemon.reload("[[rule]]\ncomm = 'test-subject'\nmode = 'observe'");
    let at_reload = subject.huge();
    daemon.wait_for_scans([subject.pid()]);
    assert!(subject.huge() <= at_reload + Bytes::REGION && at_reload < Bytes::regions(40u64));
    subject.verify();
}

/// A process, and a config that takes many minutes to match against it: each rule's literals occur
/// in its arguments, and yet the rule fails only at its end, from every start.
fn slow_to_match() -> (Subject, String) {
    let mut command = Subject::command();
    command.arg("a".repeat(120 << 10)).arg("cb");
    let rule = format!("[[rule]]\ncmdline = '{}c?b'\n", "a?".repeat(2000));
    (Subject::start(command).with_hot_arena(1), rule.repeat(250))
}

/// Returns once the daemon has used a second of CPU time, which only matching does.
fn wait_until_matching(daemon: &Daemon) {
    let used = || procfs::process::Process::new(daemon.pid()).unwrap().stat().unwrap().utime;
    let before = used();
    assert!(eventually(|| used() >= before + procfs::ticks_per_second()));
}

#[test]
fn status_and_pause_answer_while_a_new_process_is_matched() {
    needs_real_kernel!();
    let (subject, config) = slow_to_match();
    let daemon = Daemon::managing(&subject, &config);
    wait_until_matching(&daemon);
    daemon.text("pause");
    let status = daemon.json("status --check");
    assert_eq!((&status["paused"], &status["managed_processes"]), (&json!(true), &json!(0)));
}

#[test]
fn status_and_pause_answer_while_a_reload_is_matched() {
    needs_real_kernel!();
    let (subject, config) = slow_to_match();
    let daemon = Daemon::managing(&subject, "");
    daemon.wait_for_huge(&subject, 1);
    daemon.write_config(&config);
    daemon.signal(Signal::SIGHUP);
    wait_until_matching(&daemon);
    daemon.text("pause");
    let status = daemon.json("status --check");
    assert_eq!((&status["paused"], &status["rules"]), (&json!(true), &json!([])));
}

#[test]
fn each_reload_covers_the_processes_that_are_found_meanwhile() {
    needs_real_kernel!();
    // More than one batch, and slow enough to match that the first reload comes in between.
    // They only block, since the timers of so many subjects would take all of an emulated CPU.
    let name = format!("subject{}", "a".repeat(1000));
    let start = |_| Command::new("cat").arg0(&name).stdin(Stdio::piped()).spawn().unwrap();
    let mut subjects: Vec<_> = (0..70).map(start).collect();
    let decoys = "[[rule]]\ncmdline = 's?b?e?c?t'\n".repeat(900);
    let rule = "[[rule]]\nname = 'all'\nmode = 'observe'\n";
    let configs = [format!("{decoys}{rule}"), format!("{rule}{decoys}")];
    let daemon =
        Launch::on(subjects.iter().map(|it| it.id().cast_signed())).config(&configs[0]).start();
    assert!(eventually(|| {
        configs.iter().rev().all(|config| {
            daemon.reload(config);
            let list = daemon.json("ps");
            let rows = list["processes"].as_array().unwrap();
            assert!(rows.iter().all(|row| row["rule"] == "all"), "{list}");
            rows.len() == subjects.len()
        })
    }));
    // Waiting closes their input, which ends them.
    assert!(subjects.iter_mut().all(|it| it.wait().unwrap().success()));
}

fn is_refused(daemon: &Daemon) -> bool {
    daemon.text("metrics").contains("trouble{kind=\"reload-refused\"} 1")
}

#[test]
fn a_refusal_ends_once_the_file_is_mended_and_only_a_reload_applies_it() {
    needs_real_kernel!();
    let subject = Subject::reserving(1);
    let daemon = Daemon::managing(&subject, "");
    daemon.write_config("[no such");
    assert!(!daemon.ctl("reload").status.success() && is_refused(&daemon));
    daemon.write_config("promotion.policy = 'off'");
    assert!(eventually(|| !is_refused(&daemon)));
    assert_eq!(daemon.status()["configured_policy"], "auto");
}

#[test]
fn a_watched_config_is_reloaded_and_a_bad_one_leaves_the_last_in_force() {
    needs_real_kernel!();
    let subject = Subject::reserving(1);
    let daemon = Launch::on([subject.pid()]).flag("--watch").config("").start();
    let policy = || daemon.status()["configured_policy"].clone();
    daemon.write_config("promotion.policy = 'off'");
    assert!(eventually(|| policy() == "off"));
    daemon.write_config("promotion.policy = 'of'");
    assert!(eventually(|| is_refused(&daemon)));
    assert_eq!(policy(), "off");
    daemon.write_config("promotion.policy = 'sequential'");
    assert!(eventually(|| policy() == "sequential" && !is_refused(&daemon)));
    assert!(daemon.text("metrics").contains("reloads_total{result=\"refused\"} 1\n"));
}

#[test]
fn a_reload_refuses_a_fifo_and_the_next_one_works() {
    needs_real_kernel!();
    let (folder, subject) = (tempfile::tempdir().unwrap(), Subject::hot(1));
    let path = folder.path().join("a.toml");
    std::fs::write(&path, "").unwrap();
    let daemon = Launch::on([subject.pid()]).flag("--config").flag(&path).start();
    std::fs::remove_file(&path).unwrap();
    nix::unistd::mkfifo(&path, nix::sys::stat::Mode::S_IRWXU).unwrap();
    assert!(String::from_utf8_lossy(&daemon.ctl("reload").stderr).contains("a.toml: is a pipe"));
    std::fs::remove_file(&path).unwrap();
    std::fs::write(&path, "promotion.policy = 'sequential'").unwrap();
    daemon.text("reload");
    assert_eq!(daemon.status()["policy"], "sequential");
}

#[test]
fn a_process_opts_in_by_its_environment_which_is_never_written_down() {
    needs_real_kernel!();
    let [opted_in, opted_out, silent] = [("HUGE", "on-hunter2"), ("HUGE", "off"), ("LATER", "")]
        .map(|(name, value)| {
            let mut command = Subject::command();
            command.env(name, value).env("PASSWORD", "hunter2");
            Subject::start(command).with_hot_arena(4)
        });
    let folder = tempfile::tempdir().unwrap();
    let recording = folder.path().join("recording");
    let config = |matcher| format!("[[rule]]\nenv = '{matcher}'\n[[rule]]\nmode = 'observe'");
    let mut daemon = Launch::on([opted_in.pid(), opted_out.pid(), silent.pid()])
        .config(&config("HUGE=on*"))
        .flag("--verbose")
        .flag("--record")
        .flag(&recording)
        .start();
    daemon.wait_for_huge(&opted_in, 4);
    daemon.wait_for_scans([opted_out.pid(), silent.pid()]);
    assert_eq!([opted_out.huge(), silent.huge()], [Bytes::ZERO; 2]);

    daemon.reload(&config("LATER"));
    daemon.wait_for_huge(&silent, 4);
    assert_eq!(opted_out.huge(), Bytes::ZERO);

    let mut written = ["ps --json", "log --json", "metrics"].map(|it| daemon.text(it)).concat();
    daemon.signal(Signal::SIGTERM);
    daemon.exit_status();
    let mut unpack = Command::new("sh");
    let unpacked = unpack.args(["-c", "tail -n +2 $0 | gzip -dc"]).arg(recording).output().unwrap();
    assert!(String::from_utf8_lossy(&unpacked.stdout).contains("test-subject"));
    written += &(daemon.log() + &String::from_utf8_lossy(&unpacked.stdout));
    assert!(!written.contains("hunter2"));
}

#[test]
fn a_fork_that_has_overwritten_its_environment_is_matched_by_its_parents() {
    needs_real_kernel!("perl");
    // Perl's title is as long as the arguments and the environment together.
    let script = r#"$| = 1; $big = "x" x 8e6; $pid = fork; $0 = "y" x 1e5 unless $pid; print "$$\n" unless $pid; <STDIN>"#;
    let mut perl = Command::new("perl");
    perl.args(["-e", script]).env("HUGE", "1").stdin(Stdio::piped()).stdout(Stdio::piped());
    let mut perl = perl.spawn().unwrap();
    let mut line = String::new();
    BufReader::new(perl.stdout.take().unwrap()).read_line(&mut line).unwrap();
    let child: i32 = line.trim().parse().unwrap();
    assert!(!std::fs::read_to_string(format!("/proc/{child}/environ")).unwrap().contains("HUGE"));

    let config = "[[rule]]\nname = 'in'\nenv = 'HUGE'\n[[rule]]\nmode = 'observe'";
    let daemon = Launch::on([perl.id().cast_signed()]).config(config).start();
    assert!(eventually(|| daemon.row(child)["rule"] == "in"), "{}", daemon.text("ps"));
    perl.wait().unwrap();
}
