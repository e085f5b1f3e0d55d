//! Reads settings from the files under a root folder.

use std::fs::{self, File};
use std::io::Read;
use std::path::{Path, PathBuf};

const MAX_FILE_BYTES: u64 = 64 << 10;

/// The host's files, or a test's.
pub struct Root<'a>(pub &'a Path);

impl Root<'_> {
    pub fn text(&self, path: impl AsRef<Path>) -> Option<String> {
        // Opening a pipe would wait for a writer.
        let path = Some(self.0.join(path)).filter(|path| path.is_file())?;
        let mut bytes = Vec::new();
        File::open(path).ok()?.take(MAX_FILE_BYTES).read_to_end(&mut bytes).ok()?;
        Some(String::from_utf8_lossy(&bytes).trim().into())
    }

    pub fn number(&self, path: impl AsRef<Path>) -> Option<u64> {
        self.text(path)?.parse().ok()
    }

    /// The selected word of a sysfs file such as `always [madvise] never`.
    pub fn choice(&self, path: impl AsRef<Path>) -> Option<String> {
        Some(self.text(path)?.split_once('[')?.1.split_once(']')?.0.into())
    }

    /// The folder's entries, sorted by name.
    pub fn list(&self, folder: impl AsRef<Path>) -> Vec<PathBuf> {
        let entries = fs::read_dir(self.0.join(&folder)).into_iter().flatten().flatten();
        let mut paths: Vec<_> =
            entries.map(|entry| folder.as_ref().join(entry.file_name())).collect();
        paths.sort();
        paths
    }
}
