//! The caller's standard error, which a command's daemon still writes to after the command has ended.

use std::fs::{self, File};
use std::io::{self, IsTerminal, Write};
use std::os::unix::fs::{FileTypeExt, MetadataExt, OpenOptionsExt};

use hugepaged_kernel::Identity;
use nix::libc::O_NOCTTY;

/// Where the summary goes.
pub enum SummarySink {
    Stderr,
    /// `sudo` runs its command on a pty of its own, and stops relaying that as the command ends.
    /// This is the terminal that it relays to.
    BehindSudo(File),
}

impl SummarySink {
    pub fn for_child_of(parent: i32) -> Self {
        terminal_behind_sudo(parent).map_or(Self::Stderr, Self::BehindSudo)
    }

    pub fn write(&mut self, text: &str) {
        let _ = match self {
            Self::Stderr => io::stderr().write_all(text.as_bytes()),
            // sudo may still have the terminal in raw mode.
            Self::BehindSudo(terminal) => terminal.write_all(text.replace('\n', "\r\n").as_bytes()),
        };
    }
}

/// With a pty, the command's parent is sudo's monitor, which leads the pty's session.
fn terminal_behind_sudo(parent: i32) -> Option<File> {
    let sudo_at = |pid| Identity::read_stat(pid).ok().filter(|stat| stat.comm == "sudo");
    let monitor = sudo_at(parent).filter(|stat| stat.session == parent)?;
    let sudos_stderr = format!("/proc/{}/fd/2", sudo_at(monitor.ppid)?.pid);
    let is_device = fs::metadata(&sudos_stderr).ok()?.file_type().is_char_device();
    if !(is_device && io::stderr().is_terminal()) {
        return None;
    }
    let terminal = File::options().write(true).custom_flags(O_NOCTTY).open(sudos_stderr);
    terminal.ok().filter(File::is_terminal)
}

/// Whether stderr is a pipe or socket that none of the processes has as its stdout or stderr, so
/// that its reader would see EOF but for the daemon.
pub fn is_held_only_by_us(pids: impl IntoIterator<Item = i32>) -> bool {
    let Ok(ours) = fs::metadata("/proc/self/fd/2") else { return false };
    // The journal does not wait for EOF, and the log goes on there.
    let has_reader = (ours.file_type().is_fifo() || ours.file_type().is_socket()) && !is_journal();
    let is_ours = |path: String| {
        fs::metadata(path).is_ok_and(|file| (file.dev(), file.ino()) == (ours.dev(), ours.ino()))
    };
    has_reader
        && !pids.into_iter().any(|pid| (1..=2).any(|fd| is_ours(format!("/proc/{pid}/fd/{fd}"))))
}

pub fn close() {
    if let Ok(null) = File::options().write(true).open("/dev/null") {
        let _ = nix::unistd::dup2_stderr(null);
    }
}

/// Whether stderr is the journal. `JOURNAL_STREAM` alone is not enough: a service's children
/// inherit the variable.
pub fn is_journal() -> bool {
    let stderr =
        fs::metadata("/proc/self/fd/2").map(|file| format!("{}:{}", file.dev(), file.ino()));
    std::env::var("JOURNAL_STREAM")
        .is_ok_and(|journal| stderr.is_ok_and(|stderr| stderr == journal))
}
