//! Reads the bytes of a config file, within limits of size and time.

use std::fs::File;
use std::io::{self, ErrorKind, Read};
use std::os::fd::AsFd;
use std::os::unix::fs::{FileTypeExt, OpenOptionsExt};
use std::path::Path;
use std::time::{Duration, Instant};

use nix::errno::Errno;
use nix::fcntl::OFlag;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};

const MAX_FILE_BYTES: u64 = 1 << 20;
/// For a writer that is started together with us to open a FIFO.
const WRITER_TIMEOUT: Duration = Duration::from_secs(2);
const READ_TIMEOUT: Duration = Duration::from_secs(30);

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Pipes {
    Allowed,
    Refused,
}

pub(crate) fn read(path: &Path, pipes: Pipes) -> io::Result<Vec<u8>> {
    // Without O_NONBLOCK, opening a FIFO waits for a writer for ever.
    let flags = OFlag::O_NONBLOCK | OFlag::O_NOCTTY;
    let file = File::options().read(true).custom_flags(flags.bits()).open(path)?;
    let is_pipe = file.metadata()?.file_type().is_fifo();
    if is_pipe && pipes == Pipes::Refused {
        return Err(io::Error::other("is a pipe; a drop-in or a reload needs a regular file"));
    }
    // A FIFO with no writer reads as empty, which is a valid config.
    let is_silent = is_pipe && !wait_for_input(&file, Instant::now() + WRITER_TIMEOUT)?;
    let mut bytes = Vec::new();
    if is_silent && (&file).take(1).read_to_end(&mut bytes).is_ok_and(|length| length == 0) {
        return Err(io::Error::other("is a FIFO that nothing writes to"));
    }
    read_rest(&file, bytes, READ_TIMEOUT)
}

fn read_rest(file: &File, mut bytes: Vec<u8>, timeout: Duration) -> io::Result<Vec<u8>> {
    let deadline = Instant::now() + timeout;
    let mut input = file.take(MAX_FILE_BYTES + 1 - bytes.len() as u64);
    while let Err(error) = input.read_to_end(&mut bytes) {
        if error.kind() != ErrorKind::WouldBlock {
            return Err(error);
        }
        if !wait_for_input(file, deadline)? {
            return Err(io::Error::other(format!("did not end within the limit of {timeout:?}")));
        }
    }
    if bytes.len() as u64 > MAX_FILE_BYTES {
        return Err(io::Error::other("is larger than the limit of 1 MiB"));
    }
    Ok(bytes)
}

/// Returns false if by the deadline there is no data, and no writer has hung up.
fn wait_for_input(file: &File, deadline: Instant) -> io::Result<bool> {
    loop {
        let left = deadline.saturating_duration_since(Instant::now());
        let timeout = PollTimeout::try_from(left).unwrap_or(PollTimeout::MAX);
        match poll(&mut [PollFd::new(file.as_fd(), PollFlags::POLLIN)], timeout) {
            Err(Errno::EINTR) => {}
            ready => return Ok(ready? > 0),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use super::*;

    #[test]
    fn a_pipe_that_never_ends_is_refused() {
        let (reader, writer) = nix::unistd::pipe2(OFlag::O_NONBLOCK).unwrap();
        let mut writer = File::from(writer);
        writer.write_all(b"version = 1\n").unwrap();
        let error = read_rest(&reader.into(), Vec::new(), Duration::from_millis(10)).unwrap_err();
        assert_eq!(error.to_string(), "did not end within the limit of 10ms");
    }
}
