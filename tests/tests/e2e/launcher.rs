//! To its caller, the command of `hugepaged -- COMMAND` is as if run directly.

use std::fs::{self, Permissions};
use std::io::{BufRead, BufReader, Read, Write};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::UnixStream;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::Path;
use std::process::{Child, Command, Stdio};

use hugepaged_tests::harness::{
    COUNT_FORKS, Subject, eventually, program, public_copy, smaps_rollup,
};
use hugepaged_tests::needs_real_kernel;
use hugepaged_tests::order::Order;
use hugepaged_types::Bytes;
use nix::sys::signal::{Signal, kill, killpg};
use nix::sys::socket::{getsockopt, sockopt};
use nix::sys::wait::{WaitPidFlag, WaitStatus, waitpid};
use nix::unistd::Pid;

use crate::command::{running, texts};

/// Runs `setup`, which execs its further arguments, on the command alone and under the launcher.
/// Both must print the same, which is returned.
#[track_caller]
fn twins(setup: &[&str], words: &[&str]) -> String {
    let launcher = program("hugepaged");
    let [alone, launched] = [&[][..], &[launcher.to_str().unwrap(), "--"]].map(|prefix| {
        let mut command = Command::new(setup[0]);
        command.env_remove("SUDO_UID").args(&setup[1..]).args(prefix).args(words);
        let output = command.output().unwrap();
        assert!(output.status.success(), "{output:?}");
        let [stdout, _] = texts(&output);
        stdout
    });
    assert_eq!(launched, alone);
    alone
}

fn pid_of(child: &Child) -> Pid {
    Pid::from_raw(child.id().cast_signed())
}

fn daemon_at(socket: impl AsRef<Path>) -> i32 {
    getsockopt(&UnixStream::connect(socket).unwrap(), sockopt::PeerCredentials).unwrap().pid()
}

fn daemon_of(command: i32) -> i32 {
    daemon_at(format!("/run/hugepaged/hugepaged-{command}.sock"))
}

/// A daemon that sees nothing for as long as this lives.
struct Stopped(Pid);

impl Stopped {
    fn new(daemon: i32) -> Self {
        kill(Pid::from_raw(daemon), Signal::SIGSTOP).unwrap();
        let process = procfs::process::Process::new(daemon).unwrap();
        let threads = || process.tasks().unwrap().flatten();
        assert!(eventually(|| threads().all(|thread| thread.stat().unwrap().state == 'T')));
        Self(Pid::from_raw(daemon))
    }
}

impl Drop for Stopped {
    fn drop(&mut self) {
        let _ = kill(self.0, Signal::SIGCONT);
    }
}

fn first_line(child: &mut Child) -> String {
    BufReader::new(child.stdout.as_mut().unwrap()).lines().next().unwrap().unwrap()
}

#[test]
fn case_34_the_callers_child_is_the_command() {
    needs_real_kernel!();
    let child = running(&["sh", "-c", "echo $$ $PPID"]).spawn().unwrap();
    let expected = format!("{} {}\n", child.id(), std::process::id());
    assert_eq!(texts(&child.wait_with_output().unwrap())[0], expected);
}

#[test]
fn case_34_death_by_a_signal_stays_death_by_that_signal() {
    needs_real_kernel!();
    for signal in [libc::SIGINT, libc::SIGKILL, libc::SIGPIPE, 40] {
        let output = running(&["sh", "-c", &format!("kill -{signal} $$")]).output().unwrap();
        assert_eq!(output.status.signal(), Some(signal));
        assert!(texts(&output)[1].contains("hugepaged: promoted"), "{output:?}");
    }
}

#[test]
fn case_34_a_signal_to_the_group_reaches_only_the_command() {
    needs_real_kernel!();
    let mut child = running(&["sh", "-c", "echo; exec cat"]).process_group(0).spawn().unwrap();
    first_line(&mut child);
    let daemon = Pid::from_raw(daemon_of(pid_of(&child).as_raw()));
    assert_eq!(nix::unistd::getsid(Some(daemon)), nix::unistd::getpgid(Some(daemon)));
    assert_ne!(nix::unistd::getpgid(Some(daemon)), Ok(pid_of(&child)));
    killpg(pid_of(&child), Signal::SIGKILL).unwrap();
    let output = child.wait_with_output().unwrap();
    assert!(texts(&output)[1].contains("hugepaged: promoted"), "{output:?}");
}

#[test]
fn case_34_the_caller_sees_the_command_stop_and_continue() {
    needs_real_kernel!();
    let mut child = running(&["sh", "-c", "kill -STOP $$; exit 3"]).spawn().unwrap();
    let (pid, flags) = (pid_of(&child), WaitPidFlag::WUNTRACED | WaitPidFlag::WNOHANG);
    let has_stopped =
        eventually(|| waitpid(pid, Some(flags)) == Ok(WaitStatus::Stopped(pid, Signal::SIGSTOP)));
    kill(pid, if has_stopped { Signal::SIGCONT } else { Signal::SIGKILL }).unwrap();
    assert_eq!((has_stopped, child.wait().unwrap().code()), (true, Some(3)));
}

#[test]
fn case_34_closed_streams_stay_closed_and_other_descriptors_open() {
    needs_real_kernel!();
    let list = "for fd in 0 1 2 7; do ! [ -e /proc/$$/fd/$fd ] || open=\"$open $fd\"; done
                echo $open >&7";
    for (closing, open) in [("<&-", "1 2 7"), (">&-", "0 2 7"), ("<&- >&- 2>&-", "7")] {
        let setup = format!("exec \"$@\" 7>&1 {closing}");
        assert_eq!(twins(&["sh", "-c", &setup, "sh"], &["sh", "-c", list]).trim(), open);
    }
}

#[test]
fn case_34_the_command_gets_no_descriptor_of_the_daemons() {
    needs_real_kernel!("perl");
    let setup = "use POSIX; POSIX::close($_) for 3..1023; exec @ARGV";
    // The last is the listing's own.
    assert_eq!(twins(&["perl", "-e", setup], &["ls", "/proc/self/fd"]), "0\n1\n2\n3\n");
}

#[test]
fn case_34_signal_dispositions_the_mask_limits_and_the_umask_are_as_given() {
    needs_real_kernel!();
    let pattern = "^(Sig(Pnd|Blk|Ign)|ShdPnd|Umask|Max )";
    let words = ["grep", "-hE", pattern, "/proc/self/status", "/proc/self/limits"];
    for signals in [
        "--default-signal",
        "--ignore-signal=PIPE,CHLD,INT,HUP",
        "--default-signal --block-signal=CHLD,TERM,PIPE",
    ] {
        let setup =
            format!("umask 027; ulimit -Sn 200; exec prlimit --nproc=500: env {signals} \"$@\"");
        assert!(twins(&["sh", "-c", &setup, "sh"], &words).contains("Umask:\t0027"));
    }
}

#[test]
fn case_34_the_daemon_holds_none_of_the_callers_pipes_but_stderr() {
    needs_real_kernel!();
    let mut command = Command::new("sh");
    command.args(["-c", "exec \"$0\" -- sh -c 'exec cat >/dev/null 7>&-' 7>&1"]);
    command.arg(program("hugepaged")).stdin(Stdio::piped()).stdout(Stdio::piped());
    let mut child = command.stderr(Stdio::null()).spawn().unwrap();
    let mut stdout = child.stdout.take().unwrap();
    let reader = std::thread::spawn(move || stdout.read(&mut [0]).unwrap());
    let has_ended = eventually(|| reader.is_finished());
    let is_running = child.try_wait().unwrap().is_none();
    assert!(child.wait().unwrap().success() && has_ended && is_running);
}

#[test]
fn case_34_the_command_has_no_child_even_as_a_subreaper_or_as_init() {
    needs_real_kernel!("perl", "unshare");
    let (prctl, get) = (libc::SYS_prctl, libc::PR_GET_CHILD_SUBREAPER);
    let report = format!(
        "$flag = pack 'i', 0; syscall {prctl}, {get}, $flag; print waitpid(-1, 1), ' ', unpack 'i', $flag"
    );
    let words = ["perl", "-e", &report];
    assert_eq!(twins(&["env"], &words), "-1 0");
    let subreaper = format!("syscall {prctl}, {}, 1; exec @ARGV", libc::PR_SET_CHILD_SUBREAPER);
    assert_eq!(twins(&["perl", "-e", &subreaper], &words), "-1 1");
    // The daemon dies with the namespace, so its socket must not be in the host's /run.
    let private_run = "mount -t tmpfs none /run; exec \"$@\"";
    let init = ["unshare", "--pid", "--fork", "--mount-proc", "sh", "-ec", private_run, "sh"];
    assert_eq!(twins(&init, &words), "-1 0");
}

#[test]
fn case_27_the_thp_mode_is_handed_on_and_the_daemon_can_still_promote() {
    needs_real_kernel!("perl");
    let (prctl, set, get) = (libc::SYS_prctl, libc::PR_SET_THP_DISABLE, libc::PR_GET_THP_DISABLE);
    let report = format!(
        "print syscall({prctl}, {get}, 0, 0, 0, 0); $socket = \"/run/hugepaged/hugepaged-$$.sock\";
         exit(-e $socket && system('{} status --check --socket ' . $socket . ' >&2') != 0)",
        program("hugepagectl").display()
    );
    let setup =
        |flags| format!("syscall({prctl}, {set}, 1, {flags}, 0, 0) == 0 or exit 1; exec @ARGV");
    assert_eq!(twins(&["perl", "-e", &setup(0)], &["perl", "-e", &report]), "1");
    // PR_THP_DISABLE_EXCEPT_ADVISED came with Linux 6.18.
    if Command::new("perl").args(["-e", &setup(2), "true"]).status().unwrap().success() {
        assert_eq!(twins(&["perl", "-e", &setup(2)], &["perl", "-e", &report]), "3");
    }
}

#[test]
fn case_34_a_tight_rlimit_nproc_is_left_to_the_command() {
    needs_real_kernel!("perl");
    let folder = tempfile::tempdir().unwrap();
    fs::set_permissions(&folder, Permissions::from_mode(0o1777)).unwrap();
    // No other process has this user.
    let uid = 1_000_000 + std::process::id();
    let forks_under = |limit: u32| {
        let mut command = Command::new("prlimit");
        command.arg(format!("--nproc={limit}")).arg(public_copy("hugepaged", folder.path()));
        command.args(["--", "perl", "-e", COUNT_FORKS]);
        let output = command.uid(uid).gid(uid).env("TMPDIR", folder.path()).output().unwrap();
        assert!(output.status.success(), "{output:?}");
        let [stdout, stderr] = texts(&output);
        (stdout.parse::<u32>().unwrap(), stderr)
    };
    for limit in [1, 2, 8, 40] {
        let (forks, stderr) = forks_under(limit);
        assert!(forks == limit - 1 && stderr.contains("runs unmanaged"), "{forks}: {stderr}");
    }
    let (forks, stderr) = forks_under(60);
    assert!(forks >= 59 - 11 && stderr.contains("hugepaged: promoted"), "{forks}: {stderr}");
}

#[test]
fn case_34_the_daemon_has_ten_threads_at_most_and_ends_with_the_command() {
    needs_real_kernel!();
    let mut command = running(&[program("test-subject").to_str().unwrap()]);
    command.stderr(Stdio::null());
    let mut subject = Subject::start(command).with_hot_arena(8);
    let daemon = procfs::process::Process::new(daemon_of(subject.pid())).unwrap();
    assert!(eventually(|| subject.huge() >= Bytes::regions(8u64)));
    // They are all found in one scan, and scanned at once.
    let children: Vec<_> = (0..40).map(|_| subject.order(Order::Fork)).collect();
    let socket = format!("/run/hugepaged/hugepaged-{}.sock", subject.pid());
    assert!(eventually(|| {
        let mut ps = Command::new(program("hugepagectl"));
        let output = ps.args(["ps", "--socket", &socket]).output().unwrap();
        texts(&output)[0].contains(&children[39].to_string())
    }));
    let threads = daemon.stat().unwrap().num_threads;
    assert!(threads <= 11, "{threads}");
    drop(subject);
    assert!(eventually(|| !daemon.is_alive()));
}

#[test]
fn a_server_that_forks_twice_between_two_scans_is_managed() {
    needs_real_kernel!("setsid");
    let script = "echo; read line; exec 3<&0; (setsid \"$0\" <&3 >/dev/null & echo $!)";
    let mut command = running(&["sh", "-c", script, program("test-subject").to_str().unwrap()]);
    let mut child = command.spawn().unwrap();
    first_line(&mut child);
    let mut orders = child.stdin.take().unwrap();
    let stopped = Stopped::new(daemon_of(pid_of(&child).as_raw()));
    writeln!(orders).unwrap();
    let server = first_line(&mut child).parse().unwrap();
    assert!(child.wait().unwrap().success());
    drop(stopped);

    let fill = Order::Fill { regions: 0..4, pages: 512 };
    for order in [Order::Reserve { regions: 4 }, fill, Order::Heat((0..4).collect())] {
        writeln!(orders, "{}", serde_json::to_string(&order).unwrap()).unwrap();
    }
    assert!(eventually(|| smaps_rollup(server, "AnonHugePages") >= Bytes::regions(4u64)));
}

#[test]
fn a_command_waits_for_the_last_ones_daemon_to_give_up_the_socket() {
    needs_real_kernel!();
    let folder = tempfile::tempdir().unwrap();
    let socket = folder.path().join("socket");
    let start = |script| {
        let mut command = Command::new(program("hugepaged"));
        command.arg("--socket").arg(&socket).args(["--quiet", "--", "sh", "-c", script]);
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap()
    };
    // The listener, and the daemon's end of each connection.
    let ends = || {
        let all = fs::read_to_string("/proc/net/unix").unwrap();
        all.matches(socket.to_str().unwrap()).count()
    };
    let mut first = start("echo; exec cat");
    first_line(&mut first);
    let stopped = Stopped::new(daemon_at(&socket));
    assert!(first.wait().unwrap().success());
    let before = ends();
    let mut second = start("exit 3");
    assert!(eventually(|| ends() > before));
    drop(stopped);
    assert_eq!(second.wait().unwrap().code(), Some(3));
}
