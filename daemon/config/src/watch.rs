//! Notices that a config's files have changed, by their metadata. Unlike inotify, this follows the
//! links that the kubelet swaps to update a ConfigMap.

use std::mem;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

use crate::{Config, Error, Source};

/// Each file's inode, size and time of change, if the file can be reached.
type Stamps = Vec<(PathBuf, Option<(u64, u64, i64, i64)>)>;

pub struct Watch {
    source: Source,
    /// The files when they were last read, and when they were last looked at.
    read: Stamps,
    seen: Stamps,
}

impl Watch {
    /// Start it before the first read, so that no change is missed.
    pub fn start(source: Source) -> Self {
        let read = stamps(&source);
        Self { source, seen: read.clone(), read }
    }

    pub fn reload(&mut self) -> Result<Config, Error> {
        self.read = stamps(&self.source);
        self.source.reload()
    }

    /// A change counts once two calls have seen it, since a file in mid-write may be valid too.
    pub fn has_changed(&mut self) -> bool {
        let before = mem::replace(&mut self.seen, stamps(&self.source));
        self.seen == before && self.seen != self.read
    }
}

fn stamps(source: &Source) -> Stamps {
    let stamp = |path: PathBuf| {
        let file = path.metadata().ok();
        (path, file.map(|it| (it.ino(), it.size(), it.ctime(), it.ctime_nsec())))
    };
    // Without its drop-ins, the folder is what a refusal names.
    let drop_ins = source.drop_ins().map_or_else(|error| vec![error.file], |found| found.files);
    drop_ins.into_iter().chain([source.file.clone()]).map(stamp).collect()
}
