//! A running `hugepaged`, driven through `hugepagectl`.

use std::ffi::OsString;
use std::fs::{self, File, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus, Output, Stdio};

use hugepaged_types::Bytes;
use nix::sys::signal::{Signal, kill};
use nix::sys::wait::{WaitPidFlag, WaitStatus, waitpid};
use nix::unistd::Pid;
use serde_json::Value;
use tempfile::TempDir;

use super::{Subject, eventually, lab, program};

/// A Perl program that prints how many children it can have at once.
pub const COUNT_FORKS: &str =
    "$n = 0; $n++ while defined($pid = fork) && ($pid or exec 'true'); 1 while wait > 0; print $n";

/// A daemon that is yet to start.
pub struct Launch {
    folder: TempDir,
    arguments: Vec<OsString>,
    environment: Vec<(&'static str, OsString)>,
    /// Mount commands that only the daemon sees the effect of.
    prelude: String,
    user: Option<u32>,
    /// As `setpriv` spells them.
    capabilities: Option<String>,
    /// The command that starts it in a container.
    runtime: Option<Command>,
}

/// A copy that any user may run, wherever the checkout is.
pub fn public_copy(name: &str, folder: &Path) -> PathBuf {
    let copy = folder.join(name);
    if !copy.exists() {
        // In another process, so that no fork of ours holds the file open for writing.
        assert!(Command::new("cp").arg(program(name)).arg(&copy).status().unwrap().success());
    }
    copy
}

impl Launch {
    fn new() -> Self {
        let folder = tempfile::tempdir().unwrap();
        fs::set_permissions(&folder, Permissions::from_mode(0o1777)).unwrap();
        Self {
            folder,
            arguments: Vec::new(),
            environment: Vec::new(),
            prelude: String::new(),
            user: None,
            capabilities: None,
            runtime: None,
        }
    }

    pub fn on(pids: impl IntoIterator<Item = i32>) -> Self {
        let launch =
            pids.into_iter().fold(Self::new(), |launch, pid| launch.flag(format!("--pid={pid}")));
        assert!(!launch.arguments.is_empty());
        launch
    }

    pub fn service() -> Self {
        lab::require();
        Self::new()
    }

    pub fn flag(mut self, flag: impl Into<OsString>) -> Self {
        self.arguments.push(flag.into());
        self
    }

    pub fn config(self, text: &str) -> Self {
        let path = self.folder.path().join("test.toml");
        fs::write(&path, text).unwrap();
        self.flag("--config").flag(path)
    }

    pub fn env(mut self, name: &'static str, value: impl Into<OsString>) -> Self {
        self.environment.push((name, value.into()));
        self
    }

    pub fn as_user(mut self, uid: u32) -> Self {
        self.user = Some(uid);
        self
    }

    /// Leaves it only the capabilities that the packaged unit does.
    pub fn confined_as_packaged(mut self) -> Self {
        let unit = include_str!("../../../packaging/hugepaged.service");
        let names =
            unit.lines().find_map(|line| line.strip_prefix("CapabilityBoundingSet=")).unwrap();
        self.capabilities =
            Some(format!("-all,{}", names.to_lowercase().replace("cap_", "+").replace(' ', ",")));
        self
    }

    /// As in a DaemonSet: it sees the host's processes and files, and has a cgroup namespace of its own.
    pub fn in_container(mut self, cgroup: &lab::Cgroup) -> Self {
        self.runtime = Some(cgroup.wrap(Command::new("unshare").args(["--cgroup", "--mount"])));
        self
    }

    /// Shows the daemon an empty folder there.
    pub fn hiding(mut self, folder: &str) -> Self {
        self.prelude += &format!("! [ -d {folder} ] || mount -t tmpfs none {folder}; ");
        self
    }

    /// Shows the daemon this text in that file.
    pub fn faking(mut self, file: &str, text: &str) -> Self {
        let fixture = self.folder.path().join(file.replace('/', "_"));
        fs::write(&fixture, text).unwrap();
        self.prelude += &format!("! [ -e {file} ] || mount --bind {} {file}; ", fixture.display());
        self
    }

    pub fn limiting_open_files(mut self, limit: u32) -> Self {
        self.prelude += &format!("ulimit -n {limit}; ");
        self
    }

    /// Does not wait for it to listen.
    pub fn spawn(self) -> Daemon {
        let folder = self.folder.path();
        let mut command = if let Some(uid) = self.user {
            let mut command = Command::new(public_copy("hugepaged", folder));
            command.uid(uid).gid(uid);
            command
        } else if let Some(capabilities) = &self.capabilities {
            let mut command = Command::new("setpriv");
            command
                .args(["--no-new-privs", "--bounding-set", capabilities])
                .arg(program("hugepaged"));
            command
        } else if let Some(mut command) = self.runtime {
            command.arg(program("hugepaged"));
            command
        } else if self.prelude.is_empty() {
            Command::new(program("hugepaged"))
        } else {
            let mut command = Command::new("unshare");
            command
                .args(["--mount", "sh", "-ec", &format!("{}exec \"$@\"", self.prelude), "sh"])
                .arg(program("hugepaged"));
            command
        };
        command
            .arg("--socket")
            .arg(folder.join("socket"))
            .args(&self.arguments)
            .envs(self.environment);
        let child = command.stderr(File::create(folder.join("log")).unwrap()).spawn().unwrap();
        Daemon { child, folder: self.folder }
    }

    pub fn start(self) -> Daemon {
        let mut daemon = self.spawn();
        let socket = daemon.socket();
        eventually(|| {
            UnixStream::connect(&socket).is_ok() || daemon.child.try_wait().unwrap().is_some()
        });
        daemon.status();
        daemon
    }
}

pub struct Daemon {
    child: Child,
    folder: TempDir,
}

impl Daemon {
    pub fn managing(subject: &Subject, config: &str) -> Self {
        Launch::on([subject.pid()]).config(config).start()
    }

    pub fn pid(&self) -> i32 {
        self.child.id().cast_signed()
    }

    pub fn socket(&self) -> PathBuf {
        self.folder.path().join("socket")
    }

    pub fn log(&self) -> String {
        fs::read_to_string(self.folder.path().join("log")).unwrap()
    }

    pub fn signal(&self, signal: Signal) {
        kill(Pid::from_raw(self.pid()), signal).unwrap();
    }

    /// For a look at what /proc cannot show in one read.
    pub fn while_stopped<T>(&self, look: impl FnOnce() -> T) -> T {
        self.signal(Signal::SIGSTOP);
        // The parent is told once every thread has stopped.
        let status = waitpid(Pid::from_raw(self.pid()), Some(WaitPidFlag::WUNTRACED));
        assert!(matches!(status, Ok(WaitStatus::Stopped(..))), "{status:?}");
        let seen = look();
        self.signal(Signal::SIGCONT);
        seen
    }

    pub fn has_exited(&mut self) -> bool {
        self.child.try_wait().unwrap().is_some()
    }

    pub fn exit_status(&mut self) -> ExitStatus {
        assert!(eventually(|| self.has_exited()), "the daemon does not exit");
        self.child.wait().unwrap()
    }

    pub fn write_config(&self, text: &str) {
        fs::write(self.folder.path().join("test.toml"), text).unwrap();
    }

    pub fn reload(&self, text: &str) {
        self.write_config(text);
        self.json("reload");
    }

    /// The arguments are split at spaces.
    pub fn ctl(&self, arguments: &str) -> Output {
        self.addressed(Command::new(program("hugepagectl")), arguments).output().unwrap()
    }

    pub fn ctl_as(&self, uid: u32, arguments: &str) -> Output {
        let mut command = Command::new(public_copy("hugepagectl", self.folder.path()));
        command.uid(uid).gid(uid);
        self.addressed(command, arguments).output().unwrap()
    }

    /// Calls `look` once the client has connected, and before the daemon sees its request.
    pub fn ctl_after<T>(&self, arguments: &str, look: impl FnOnce() -> T) -> (T, Output) {
        let (seen, client) = self.while_stopped(|| {
            let mut command = self.addressed(Command::new(program("hugepagectl")), arguments);
            let client = command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
            assert!(eventually(|| self.has_waiting_client()), "hugepagectl did not connect");
            (look(), client)
        });
        (seen, client.wait_with_output().unwrap())
    }

    /// Until it is accepted, a connection is listed as `SS_CONNECTING`, with its listener's path.
    fn has_waiting_client(&self) -> bool {
        let sockets = fs::read_to_string("/proc/net/unix").unwrap();
        sockets.lines().any(|line| {
            let fields: Vec<_> = line.split_whitespace().collect();
            matches!(fields[5..], ["02", _, path] if self.socket() == Path::new(path))
        })
    }

    fn addressed(&self, mut command: Command, arguments: &str) -> Command {
        command.args(arguments.split(' ')).arg("--socket").arg(self.socket());
        command
    }

    pub fn text(&self, arguments: &str) -> String {
        let output = self.ctl(arguments);
        assert!(
            output.status.success(),
            "{arguments}: {}",
            String::from_utf8_lossy(&output.stderr)
        );
        String::from_utf8(output.stdout).unwrap()
    }

    pub fn json(&self, arguments: &str) -> Value {
        serde_json::from_str(&self.text(&format!("--json {arguments}"))).unwrap()
    }

    pub fn status(&self) -> Value {
        self.json("status")
    }

    /// The sample with this name and these labels, or zero.
    pub fn metric(&self, name: &str) -> u64 {
        let text = self.text("metrics");
        let value =
            |line: &str| line.strip_prefix("hugepaged_")?.strip_prefix(name)?.trim().parse().ok();
        text.lines().find_map(value).unwrap_or(0)
    }

    /// The process's row of `ps`, or null.
    pub fn row(&self, pid: i32) -> Value {
        let list = self.json("ps");
        list["processes"]
            .as_array()
            .unwrap()
            .iter()
            .find(|row| row["pid"] == pid)
            .cloned()
            .unwrap_or_default()
    }

    /// Zero while the daemon does not know the process.
    pub fn bytes_in(&self, pid: i32, state: &str) -> Bytes {
        let output = self.ctl(&format!("explain --json --pid {pid}"));
        let explanation: Value = serde_json::from_slice(&output.stdout).unwrap_or_default();
        Bytes(explanation["bytes_by_state"][state].as_u64().unwrap_or(0))
    }

    #[track_caller]
    pub fn wait_for_state(&self, pid: i32, state: &str, at_least: Bytes) {
        let reached = eventually(|| self.bytes_in(pid, state) >= at_least);
        assert!(
            reached,
            "never {at_least} {state}:\n{}",
            self.text(&format!("explain --regions --pid {pid}"))
        );
    }

    /// Waits until a daemon that wrongly wanted to act on these processes would have done so: for a
    /// whole scan of each, with its windows, and then until its scans have slowed down.
    #[track_caller]
    pub fn wait_for_scans(&self, pids: impl IntoIterator<Item = i32>) {
        /// A process that keeps changing never slows them.
        const ENOUGH: u64 = 6;
        self.wait_for_scans_until(pids, |scans, is_steady| {
            scans >= if is_steady { 2 } else { ENOUGH }
        });
    }

    /// `is_done` is given each process's scans since this call, and whether they have slowed down.
    #[track_caller]
    pub fn wait_for_scans_until(
        &self,
        pids: impl IntoIterator<Item = i32>,
        is_done: impl Fn(u64, bool) -> bool,
    ) {
        let scans = |row: &Value| row["scans"].as_u64().unwrap_or(0);
        let before: Vec<_> = pids.into_iter().map(|pid| (pid, scans(&self.row(pid)))).collect();
        for (pid, before) in before {
            let has_come = eventually(|| {
                let row = self.row(pid);
                is_done(scans(&row).saturating_sub(before), row["steady"] == true)
            });
            assert!(has_come, "process {pid} is not scanned:\n{}", self.text("ps"));
        }
    }

    /// By the kernel's count.
    #[track_caller]
    pub fn wait_for_huge(&self, subject: &Subject, regions: u64) {
        let reached = eventually(|| subject.huge() >= Bytes::regions(regions));
        assert!(
            reached,
            "never {regions} huge:\n{}",
            self.text(&format!("explain --regions --pid {}", subject.pid()))
        );
    }

    /// As [`Self::wait_for_huge`], for shared memory or a file.
    #[track_caller]
    pub fn wait_for_pmds(&self, subject: &Subject, regions: u64) {
        let reached = eventually(|| subject.pmd_mapped() >= Bytes::regions(regions));
        let explain = || self.text(&format!("explain --regions --pid {}", subject.pid()));
        assert!(reached, "{} of {regions} regions are huge:\n{}", subject.pmd_mapped(), explain());
    }
}

impl Drop for Daemon {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
        if std::thread::panicking() {
            eprintln!("The daemon's log:\n{}", self.log());
        }
    }
}
