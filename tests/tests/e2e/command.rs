//! `hugepaged -- COMMAND`, and the scope of a run.

use std::io::{BufRead, BufReader, Read, Write};
use std::os::unix::net::UnixStream;
use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::process::{Command, Output, Stdio};

use hugepaged_tests::harness::{Daemon, Launch, Subject, eventually, program, smaps_rollup};
use hugepaged_tests::needs_real_kernel;
use hugepaged_tests::order::Order;
use hugepaged_types::Bytes;
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use crate::NOBODY;

pub fn running(words: &[&str]) -> Command {
    // Whatever started the tests may have ignored or blocked signals.
    let mut command = Command::new("env");
    command
        .env_remove("SUDO_UID")
        .arg("--default-signal")
        .arg(program("hugepaged"))
        .arg("--")
        .args(words);
    command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
    command
}

pub fn texts(output: &Output) -> [String; 2] {
    [&output.stdout, &output.stderr].map(|bytes| String::from_utf8_lossy(bytes).into_owned())
}

#[test]
fn the_command_keeps_its_streams_and_gives_its_status() {
    needs_real_kernel!();
    let mut child = running(&["sh", "-c", "cat; echo complaint >&2; exit 7"]).spawn().unwrap();
    child.stdin.take().unwrap().write_all(b"input").unwrap();
    let output = child.wait_with_output().unwrap();
    let [stdout, stderr] = texts(&output);
    assert_eq!((output.status.code(), stdout.as_str()), (Some(7), "input"));
    assert!(
        stderr.contains("complaint\n") && stderr.contains("hugepaged: promoted 0 B"),
        "{stderr}"
    );
}

#[test]
fn a_command_that_cannot_run_gives_a_shells_status() {
    needs_real_kernel!();
    let status = |words: &[&str]| running(words).output().unwrap().status.code();
    assert_eq!(status(&["/no/such/program"]), Some(127));
    assert_eq!(status(&["/etc"]), Some(126));
}

#[test]
fn signals_reach_the_command() {
    needs_real_kernel!();
    for signal in [Signal::SIGTERM, Signal::SIGHUP, Signal::SIGUSR1] {
        let script =
            format!("trap 'exit 42' {}; echo ready; while :; do sleep 0.1; done", signal as i32);
        let mut child = running(&["sh", "-c", &script]).spawn().unwrap();
        BufReader::new(child.stdout.take().unwrap()).read_line(&mut String::new()).unwrap();
        kill(Pid::from_raw(child.id().cast_signed()), signal).unwrap();
        assert_eq!(child.wait().unwrap().code(), Some(42));
    }
}

#[test]
fn under_sudo_the_command_runs_as_the_invoking_user() {
    needs_real_kernel!();
    let mut command = running(&[
        "sh",
        "-c",
        "echo $(id -u) $(id -G) $USER; grep -E 'CapEff|SigBlk' /proc/self/status",
    ]);
    let output = command
        .env("SUDO_UID", NOBODY.to_string())
        .env("SUDO_GID", NOBODY.to_string())
        .output()
        .unwrap();
    assert_eq!(
        texts(&output)[0],
        "65534 65534 nobody\nSigBlk:\t0000000000000000\nCapEff:\t0000000000000000\n"
    );
}

#[test]
fn a_descendant_that_outlives_the_command_is_managed_and_a_stranger_is_not() {
    needs_real_kernel!();
    let stranger = Subject::hot(2);
    let folder = tempfile::tempdir().unwrap();
    let pid_file = folder.path().join("pid");
    let script = format!(
        "exec 3<&0; {} <&3 & echo $! > {}",
        program("test-subject").display(),
        pid_file.display()
    );
    let mut command = running(&["sh", "-c", &script]);
    command.stderr(Stdio::inherit());
    let mut orphan = Subject::start(command).with_hot_arena(4);
    let pid = || std::fs::read_to_string(&pid_file).ok()?.trim().parse().ok();
    assert!(eventually(
        || pid().is_some_and(|pid| smaps_rollup(pid, "AnonHugePages") >= Bytes::regions(4u64))
    ));
    assert_eq!(stranger.huge(), Bytes::ZERO);
    orphan.verify();
    let socket = format!("/run/hugepaged/hugepaged-{}.sock", orphan.pid());
    assert!(UnixStream::connect(&socket).is_ok());
    kill(Pid::from_raw(pid().unwrap()), Signal::SIGKILL).unwrap();
    assert!(eventually(|| !Path::new(&socket).exists()));
}

#[test]
fn a_run_on_a_pid_ends_with_its_processes_and_prints_a_summary() {
    needs_real_kernel!();
    let mut subject = Subject::hot(16);
    let mut daemon = Daemon::managing(&subject, "");
    daemon.wait_for_state(subject.pid(), "huge", Bytes::mib(32));
    let child = i32::try_from(subject.order(Order::Fork)).unwrap();
    assert!(eventually(|| !daemon.row(child).is_null()));
    drop(subject);
    assert!(daemon.exit_status().success());
    assert!(
        daemon.log().contains("promoted 32 MiB") && !daemon.socket().exists(),
        "{}",
        daemon.log()
    );
}

#[test]
fn a_pid_that_is_no_process_is_refused() {
    needs_real_kernel!();
    let mut daemon = Launch::on([i32::MAX]).spawn();
    assert!(
        !daemon.exit_status().success() && daemon.log().contains("there is no process 2147483647")
    );
}

#[test]
fn a_child_that_the_shell_left_us_is_not_waited_for() {
    needs_real_kernel!("bash");
    let mut shell = Command::new("bash");
    shell.args(["-c", "exec \"$0\" -- true > >(cat) 2>/dev/null"]).arg(program("hugepaged"));
    let mut daemon = shell.spawn().unwrap();
    let has_exited = eventually(|| daemon.try_wait().unwrap().is_some());
    let _ = daemon.kill();
    assert!(has_exited && daemon.wait().unwrap().success());
}

#[test]
fn a_terminals_interrupt_reaches_a_command_in_another_process_group() {
    needs_real_kernel!("setsid", "timeout");
    let terminal = nix::pty::openpty(None, None).unwrap();
    let mut command = Command::new("setsid");
    command.arg("--ctty").arg(program("hugepaged")).args([
        "--",
        "timeout",
        "600",
        "sh",
        "-c",
        "echo ready; exec sleep 600",
    ]);
    let mut daemon =
        command.stdin(terminal.slave).stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap();
    BufReader::new(daemon.stdout.take().unwrap()).read_line(&mut String::new()).unwrap();
    nix::unistd::write(&terminal.master, b"\x03").unwrap();
    assert!(eventually(|| daemon.try_wait().unwrap().is_some()));
    assert_eq!(daemon.wait().unwrap().signal(), Some(libc::SIGINT));
}

#[test]
fn case_34_a_server_that_detaches_does_not_keep_the_callers_stderr_open() {
    needs_real_kernel!("setsid");
    // The server ends with its stdin.
    let script = "exec 3<&0; setsid sh -c 'cat <&3 &' >/dev/null 2>&1";
    let mut child = running(&["sh", "-c", script]).spawn().unwrap();
    let (stdin, mut stderr) = (child.stdin.take(), child.stderr.take().unwrap());
    let reader = std::thread::spawn(move || std::io::read_to_string(&mut stderr).unwrap());
    let has_ended = eventually(|| reader.is_finished());
    let socket = format!("/run/hugepaged/hugepaged-{}.sock", child.id());
    let is_managed = UnixStream::connect(&socket).is_ok();
    drop(stdin);
    assert!(child.wait().unwrap().success() && has_ended && is_managed);
    assert!(reader.join().unwrap().contains("hugepaged: promoted 0 B"));
    assert!(eventually(|| !Path::new(&socket).exists()));
}

#[test]
fn quiet_prints_only_errors() {
    needs_real_kernel!();
    let stderr = |program_name: &str| {
        let mut command = Command::new(program("hugepaged"));
        let [_, stderr] = texts(&command.args(["--quiet", "--", program_name]).output().unwrap());
        stderr
    };
    assert_eq!(stderr("true"), "");
    assert_eq!(stderr("/etc"), "hugepaged: cannot run /etc: Permission denied (os error 13)\n");
}

#[test]
fn a_daemon_that_cannot_start_keeps_the_command_from_running() {
    needs_real_kernel!();
    let mut command = Command::new(program("hugepaged"));
    let output = command.args(["--socket", "/etc", "--", "echo", "ran"]).output().unwrap();
    let refusal = "hugepaged: cannot listen on /etc: it exists and is not a socket\n";
    assert_eq!((output.status.code(), texts(&output)), (Some(125), ["".into(), refusal.into()]));
}

#[test]
fn the_summary_reaches_the_terminal_behind_sudos_pty() {
    needs_real_kernel!("setsid", "sudo");
    let terminal = nix::pty::openpty(None, None).unwrap();
    let folder = tempfile::tempdir().unwrap();
    let fifo = folder.path().join("fifo");
    nix::unistd::mkfifo(&fifo, nix::sys::stat::Mode::S_IRWXU).unwrap();
    // The orphan keeps the summary back until sudo has ended.
    let script = format!("trap '' HUP; cat {} &", fifo.display());
    let mut command = Command::new("setsid");
    command.args(["--ctty", "sh", "-c", "trap '' HUP; sudo \"$@\"; echo > $0; read line"]);
    command.arg(&fifo).arg(program("hugepaged")).args(["--", "sh", "-c", &script]);
    let stream = || terminal.slave.try_clone().unwrap();
    let mut shell = command.stdin(stream()).stdout(stream()).stderr(stream()).spawn().unwrap();

    let nonblocking = nix::fcntl::FcntlArg::F_SETFL(nix::fcntl::OFlag::O_NONBLOCK);
    nix::fcntl::fcntl(&terminal.master, nonblocking).unwrap();
    let (mut screen, mut shown) = (std::fs::File::from(terminal.master), String::new());
    let has_summary = eventually(|| {
        let _ = screen.read_to_string(&mut shown);
        shown.contains("hugepaged: promoted 0 B")
    });
    shell.kill().unwrap();
    shell.wait().unwrap();
    assert!(has_summary, "{shown}");
}
