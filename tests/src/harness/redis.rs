//! The system's redis-server, from 6.0 on, on a socket of its own.

use std::path::PathBuf;
use std::process::{Child, Command, Stdio};

use tempfile::TempDir;

use super::eventually;

pub struct Redis {
    server: Child,
    folder: TempDir,
}

/// Redis refuses to start with an option that it does not know.
fn is_at_least(version: [u32; 2]) -> bool {
    let output = Command::new("redis-server").arg("--version").output().unwrap();
    let text = String::from_utf8(output.stdout).unwrap();
    let numbers = text.split_once(" v=").unwrap().1.split('.').take(2);
    numbers.map(|number| number.parse::<u32>().unwrap()).ge(version)
}

impl Redis {
    /// Without `allow_thp` it opts out by itself, from 6.2 on, on a host in `always` mode.
    pub fn start(allow_thp: bool) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let mut server = Command::new("redis-server");
        server.args(["--port", "0", "--save", "", "--unixsocket", "socket"]);
        if is_at_least([7, 0]) {
            server.args(["--enable-debug-command", "yes"]);
        }
        if is_at_least([6, 2]) {
            server.args(["--disable-thp", if allow_thp { "no" } else { "yes" }]);
        }
        let redis = Self {
            server: server.current_dir(&folder).stdout(Stdio::null()).spawn().unwrap(),
            folder,
        };
        assert!(eventually(|| redis.socket().exists()));
        redis
    }

    pub fn pid(&self) -> i32 {
        self.server.id().cast_signed()
    }

    fn socket(&self) -> PathBuf {
        self.folder.path().join("socket")
    }

    pub fn call(&self, words: &[&str]) -> String {
        let output = Command::new("redis-cli")
            .args(["--no-raw", "-s"])
            .arg(self.socket())
            .args(words)
            .output()
            .unwrap();
        // Before 6.2, an error reply cannot set the exit status.
        assert!(output.status.success() && !output.stdout.starts_with(b"(error)"), "{output:?}");
        String::from_utf8(output.stdout).unwrap().trim().into()
    }

    /// Reads every value.
    pub fn digest(&self) -> String {
        self.call(&["DEBUG", "DIGEST"])
    }
}

impl Drop for Redis {
    fn drop(&mut self) {
        let _ = self.server.kill();
        let _ = self.server.wait();
    }
}
