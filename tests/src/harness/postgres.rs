//! The system's PostgreSQL, on a socket of its own, with pgbench's tables in its shared buffers.

use std::os::unix::fs::chown;
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::{env, fs};

use hugepaged_types::Bytes;
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use tempfile::TempDir;

use super::eventually;

/// PostgreSQL refuses to run as root.
const NOBODY: u32 = 65534;
const AS_NOBODY: [&str; 4] = ["setpriv", "--reuid=65534", "--regid=65534", "--clear-groups"];
/// What a unit of pgbench's scale adds to the accounts and their index.
const BYTES_PER_SCALE: Bytes = Bytes::mib(15);

pub struct Postgres {
    server: Child,
    folder: TempDir,
    /// The size of the table and index that `pgbench -S` reads.
    pub data: Bytes,
}

/// Debian keeps these programs out of the `PATH`.
fn tool(name: &str) -> Option<PathBuf> {
    let versions = fs::read_dir("/usr/lib/postgresql").into_iter().flatten().flatten();
    let path = env::var_os("PATH").unwrap_or_default();
    let folders = versions.map(|version| version.path().join("bin")).chain(env::split_paths(&path));
    folders
        .filter(|folder| folder.join("initdb").exists())
        .map(|it| it.join(name))
        .find(|it| it.exists())
}

fn run(command: &mut Command) -> String {
    let output = command.output().unwrap();
    assert!(output.status.success(), "{command:?}: {output:?}");
    String::from_utf8(output.stdout).unwrap()
}

impl Postgres {
    pub fn is_installed() -> bool {
        ["postgres", "pgbench", "pg_amcheck"].into_iter().all(|name| tool(name).is_some())
    }

    /// `wrapper` is a command that calls `exec` on its arguments, or nothing.
    pub fn start(size: Bytes, wrapper: &[String]) -> Self {
        let folder = tempfile::tempdir_in("/var/tmp").unwrap();
        chown(&folder, Some(NOBODY), Some(NOBODY)).unwrap();
        let as_nobody = |wrapper: &[String], name| {
            let mut words = wrapper.iter().map(String::as_str).chain(AS_NOBODY);
            let mut command = Command::new(words.next().unwrap());
            command.args(words).arg(tool(name).expect("PostgreSQL is installed"));
            command.args(["-D", "data"]).current_dir(&folder);
            command
        };
        run(as_nobody(&[], "initdb").args(["--no-sync", "--no-locale", "--username=postgres"]));
        let server = as_nobody(wrapper, "postgres")
            .args(["--listen_addresses=", "--huge_pages=off", "--fsync=off", "--autovacuum=off"])
            .arg(format!("--shared_buffers={}B", (size + Bytes::mib(32)).0))
            .arg(format!("--unix_socket_directories={}", folder.path().display()))
            .stderr(fs::File::create(folder.path().join("log")).unwrap())
            .spawn()
            .unwrap();
        let mut postgres = Self { server, folder, data: Bytes::ZERO };
        let is_up = eventually(|| postgres.client("pg_isready").output().unwrap().status.success());
        assert!(is_up, "{}", fs::read_to_string(postgres.folder.path().join("log")).unwrap());
        postgres.load(size.0 / BYTES_PER_SCALE.0);
        postgres
    }

    fn load(&mut self, scale: u64) {
        run(self.client("pgbench").args([
            "--initialize",
            "--unlogged-tables",
            &format!("--scale={scale}"),
        ]));
        let warm =
            "select 8192 * (pg_prewarm('pgbench_accounts') + pg_prewarm('pgbench_accounts_pkey'))";
        let bytes =
            run(self.client("psql").args(["-qAtc", "create extension pg_prewarm", "-c", warm]));
        self.data = Bytes(bytes.trim().parse().unwrap());
    }

    fn client(&self, name: &str) -> Command {
        let mut command = Command::new(tool(name).unwrap());
        command.env("PGHOST", self.folder.path()).env("PGUSER", "postgres").stdin(Stdio::null());
        command
    }

    pub fn pid(&self) -> i32 {
        self.server.id().cast_signed()
    }

    /// A `pgbench -S` that runs until it is ended.
    pub fn selects(&self, clients: u16) -> Command {
        let mut command = self.client("pgbench");
        command.args(["--select-only", "--no-vacuum", "--protocol=prepared", "--time=86400"]);
        command.arg(format!("--client={clients}"));
        command
    }

    /// Panics unless `pg_amcheck` finds every table and index sound.
    pub fn check(&self) {
        run(self.client("pg_amcheck").args(["--install-missing", "--heapallindexed"]));
    }
}

impl Drop for Postgres {
    fn drop(&mut self) {
        // An immediate shutdown, which also ends the backends and removes their shared memory.
        let _ = kill(Pid::from_raw(self.pid()), Signal::SIGQUIT);
        let _ = self.server.wait();
    }
}
