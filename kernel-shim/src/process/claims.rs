//! Ensures that at most one daemon manages a process.
//!
//! A scoped run locks the byte of a shared file whose offset is the PID. The kernel drops the locks
//! when that daemon dies, so there is nothing to clean up.

use std::fs::{self, File};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use nix::fcntl::{FcntlArg, fcntl};

use crate::{Error, Result};

#[derive(Debug)]
pub struct Claims(File);

fn byte_lock(kind: i32, pid: i32) -> libc::flock {
    libc::flock {
        l_type: i16::try_from(kind).expect("lock types are small"),
        l_whence: 0,
        l_start: pid.into(),
        l_len: 1,
        l_pid: 0,
    }
}

impl Claims {
    pub fn open(folder: &Path) -> Result<Self> {
        fs::create_dir_all(folder).map_err(Error::file(folder))?;
        let path = folder.join("claims");
        let file = File::options().write(true).create(true).truncate(false).mode(0o600).open(&path);
        file.map(Self).map_err(Error::file(path))
    }

    /// Returns false if another daemon has the process.
    pub fn claim(&self, pid: i32) -> bool {
        fcntl(&self.0, FcntlArg::F_OFD_SETLK(&byte_lock(libc::F_WRLCK, pid)))
            != Err(nix::Error::EAGAIN)
    }

    pub fn release(&self, pid: i32) {
        // Unlocking fails only for lack of memory, and the lock then ends with us.
        let _ = fcntl(&self.0, FcntlArg::F_OFD_SETLK(&byte_lock(libc::F_UNLCK, pid)));
    }

    pub fn is_claimed_by_another(&self, pid: i32) -> bool {
        let mut probe = byte_lock(libc::F_WRLCK, pid);
        fcntl(&self.0, FcntlArg::F_OFD_GETLK(&mut probe)).is_ok()
            && i32::from(probe.l_type) != libc::F_UNLCK
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_claim_excludes_others_until_its_owner_ends() {
        let folder = tempfile::tempdir().unwrap();
        let [first, second] = [(); 2].map(|()| Claims::open(folder.path()).unwrap());
        assert!(first.claim(7));
        assert!(!first.is_claimed_by_another(7));
        assert!(second.is_claimed_by_another(7) && !second.claim(7));
        assert!(second.claim(8));
        drop(first);
        assert!(second.claim(7));
    }
}
