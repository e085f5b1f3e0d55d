//! A listening Unix socket that anybody may connect to. Dropping it removes its file.

use std::fs::{self, Permissions};
use std::os::unix::fs::{FileTypeExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::ensure;
use tokio::net::{UnixListener, UnixStream};
use tokio::time::sleep;

pub struct Listener {
    socket: UnixListener,
    path: PathBuf,
}

impl Listener {
    pub fn bind(path: &Path) -> anyhow::Result<Self> {
        if let Ok(existing) = path.symlink_metadata() {
            ensure!(existing.file_type().is_socket(), "it exists and is not a socket");
            ensure!(
                std::os::unix::net::UnixStream::connect(path).is_err(),
                "another daemon listens there"
            );
            fs::remove_file(path)?;
        }
        fs::create_dir_all(path.parent().unwrap_or(path))?;
        let listener = Self { socket: UnixListener::bind(path)?, path: path.into() };
        // What a caller may do follows from its credentials.
        fs::set_permissions(path, Permissions::from_mode(0o666))?;
        Ok(listener)
    }

    pub async fn accept(&self) -> UnixStream {
        loop {
            match self.socket.accept().await {
                Ok((stream, _)) => return stream,
                // Out of descriptors, most likely. Do not spin.
                Err(_) => sleep(Duration::from_millis(100)).await,
            }
        }
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.path);
    }
}
