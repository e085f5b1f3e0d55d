//! Keeps a pause across restarts.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, bail};
use serde::{Deserialize, Serialize};
use tokio::sync::oneshot;

use crate::aside::Aside;

const FORMAT_VERSION: u32 = 1;

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct SavedPause {
    pub paused: bool,
    /// Unix time. Absent for a pause that lasts until `resume`.
    pub until: Option<f64>,
}

#[derive(Serialize, Deserialize)]
struct Contents {
    version: u32,
    #[serde(flatten)]
    pause: SavedPause,
}

/// Writes aside, in order, so that a slow disk holds up nothing.
pub struct PauseFile {
    path: PathBuf,
    writer: Aside,
}

impl PauseFile {
    pub fn open(state_dir: &Path, writer: Aside) -> Self {
        Self { path: state_dir.join("pause.json"), writer }
    }

    pub fn load(&self) -> anyhow::Result<SavedPause> {
        let read = || match fs::read(&self.path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(SavedPause::default()),
            bytes => match serde_json::from_slice(&bytes?)? {
                Contents { version: FORMAT_VERSION, pause } => Ok(pause),
                Contents { version, .. } => {
                    bail!("its version is {version}, and this release reads {FORMAT_VERSION}")
                }
            },
        };
        read().with_context(|| self.path.display().to_string())
    }

    pub fn save(&self, pause: SavedPause) -> oneshot::Receiver<anyhow::Result<()>> {
        let (done, result) = oneshot::channel();
        let path = self.path.clone();
        self.writer.run(move || {
            let _ = done.send(write(&path, pause).with_context(|| path.display().to_string()));
        });
        result
    }
}

fn write(path: &Path, pause: SavedPause) -> io::Result<()> {
    fs::create_dir_all(path.parent().unwrap_or(path))?;
    let draft = path.with_extension("new");
    let mut file = File::create(&draft)?;
    file.write_all(&serde_json::to_vec(&Contents { version: FORMAT_VERSION, pause })?)?;
    file.sync_all()?;
    fs::rename(draft, path)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn version_1_opens_and_a_later_one_is_refused() {
        let folder = tempfile::tempdir().unwrap();
        let file = PauseFile::open(folder.path(), Aside::start().unwrap());
        fs::write(&file.path, r#"{"version":1,"paused":true,"until":1800000000.5}"#).unwrap();
        assert_eq!(file.load().unwrap(), SavedPause { paused: true, until: Some(1_800_000_000.5) });
        fs::write(&file.path, r#"{"version":2,"paused":false}"#).unwrap();
        assert!(format!("{:#}", file.load().unwrap_err()).contains("version is 2"));
    }
}
