//! Keeps a pause across restarts.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, bail};
use hugepaged_api::Text;
use serde::{Deserialize, Serialize};
use tokio::sync::oneshot;

use crate::worker::Worker;

const FORMAT_VERSION: u32 = 1;

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct SavedPause {
    pub paused: bool,
    /// When the pause ends, in Unix time. Absent for a pause that lasts until `resume`.
    pub until: Option<f64>,
}

#[derive(Serialize, Deserialize)]
struct Contents {
    version: u32,
    #[serde(flatten)]
    pause: SavedPause,
}

/// A worker writes the file, in order, so that a slow disk never blocks the loop.
pub struct PauseFile {
    path: PathBuf,
    writer: Worker,
}

impl PauseFile {
    pub fn open(state_dir: &Path, writer: Worker) -> Self {
        Self { path: state_dir.join("pause.json"), writer }
    }

    pub fn load(&self) -> anyhow::Result<SavedPause> {
        read(&self.path).with_context(|| self.path.display().to_string())
    }

    pub fn save(&self, pause: SavedPause) -> oneshot::Receiver<anyhow::Result<()>> {
        let (done, result) = oneshot::channel();
        let path = self.path.clone();
        self.writer.run(move || {
            let saved = match write(&path, pause) {
                // A resume needs no write if no pause was ever saved.
                Err(_) if !pause.paused && read(&path).is_ok_and(|on_disk| !on_disk.paused) => {
                    Ok(())
                }
                saved => saved.with_context(|| path.display().to_string()),
            };
            // The client may have had its answer already.
            if let Err(error) = &saved {
                tracing::warn!(
                    event = "pause-file",
                    "cannot write {}",
                    Text::from(format!("{error:#}"))
                );
            }
            let _ = done.send(saved);
        });
        result
    }
}

fn read(path: &Path) -> anyhow::Result<SavedPause> {
    match fs::read(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(SavedPause::default()),
        bytes => match serde_json::from_slice(&bytes?)? {
            Contents { version: FORMAT_VERSION, pause } => Ok(pause),
            Contents { version, .. } => {
                bail!("its version is {version}, and this release reads {FORMAT_VERSION}")
            }
        },
    }
}

fn write(path: &Path, pause: SavedPause) -> io::Result<()> {
    let folder = path.parent().unwrap_or(path);
    fs::create_dir_all(folder)?;
    let draft = path.with_extension("new");
    let mut file = File::create(&draft)?;
    file.write_all(&serde_json::to_vec(&Contents { version: FORMAT_VERSION, pause })?)?;
    file.sync_all()?;
    fs::rename(draft, path)?;
    File::open(folder)?.sync_all()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn version_1_opens_and_a_later_one_is_refused() {
        let folder = tempfile::tempdir().unwrap();
        let file = PauseFile::open(folder.path(), Worker::start().unwrap());
        fs::write(&file.path, r#"{"version":1,"paused":true,"until":1800000000.5}"#).unwrap();
        assert_eq!(file.load().unwrap(), SavedPause { paused: true, until: Some(1_800_000_000.5) });
        fs::write(&file.path, r#"{"version":2,"paused":false}"#).unwrap();
        assert!(format!("{:#}", file.load().unwrap_err()).contains("version is 2"));
    }
}
