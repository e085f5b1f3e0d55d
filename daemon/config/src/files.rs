//! Finds config files and turns their bytes into text.

use std::ffi::OsStr;
use std::fs;
use std::path::{Path, PathBuf};

use encoding_rs::{Encoding, UTF_8};

use crate::document::Builder;
use crate::input::{self, Pipes};
use crate::{Config, Error};

pub const SERVICE_CONFIG: &str = "/etc/hugepaged/config.toml";
pub(crate) const MAIN_FILE: &str = "config.toml";
pub(crate) const DROP_IN_FOLDER: &str = "conf.d";
const MAX_DROP_INS: usize = 256;

#[derive(Clone, Debug)]
pub struct Source {
    pub file: PathBuf,
    pub may_be_missing: bool,
}

fn refuse(file: &Path, cause: impl ToString) -> Error {
    Error { file: file.into(), line: None, cause: cause.to_string() }
}

impl Source {
    pub fn file(file: impl Into<PathBuf>) -> Self {
        Self { file: file.into(), may_be_missing: false }
    }

    pub fn load(&self) -> Result<Config, Error> {
        self.build(&self.drop_ins()?, Pipes::Allowed)?.finish()
    }

    /// Refuses a pipe, which would be empty the second time, and so give the defaults.
    pub fn reload(&self) -> Result<Config, Error> {
        self.build(&self.drop_ins()?, Pipes::Refused)?.finish()
    }

    /// `pipes` is for the main file.
    pub(crate) fn build(&self, drop_ins: &DropIns, pipes: Pipes) -> Result<Builder, Error> {
        let mut builder = Builder::default();
        if !self.may_be_missing || self.file.symlink_metadata().is_ok() {
            builder.add(&self.file, &read(&self.file, pipes)?)?;
        }
        for drop_in in &drop_ins.files {
            builder.add(drop_in, &read(drop_in, Pipes::Refused)?)?;
        }
        Ok(builder)
    }

    /// The drop-ins in `conf.d` beside a file named `config.toml`.
    pub(crate) fn drop_ins(&self) -> Result<DropIns, Error> {
        let folder = self.file.with_file_name(DROP_IN_FOLDER);
        if !self.file.ends_with(MAIN_FILE) || matches!(folder.try_exists(), Ok(false)) {
            return Ok(DropIns::default());
        }
        DropIns::list(&folder)
    }
}

/// Both lists are in the order of the names.
#[derive(Default)]
pub(crate) struct DropIns {
    pub files: Vec<PathBuf>,
    /// Visible files whose names do not end in `.toml`.
    pub misnamed: Vec<PathBuf>,
}

impl DropIns {
    pub fn list(folder: &Path) -> Result<Self, Error> {
        let mut found = Self::default();
        for entry in fs::read_dir(folder).map_err(|error| refuse(folder, error))? {
            let entry = entry.map_err(|error| refuse(folder, error))?;
            if is_drop_in_name(&entry.file_name()) {
                found.files.push(entry.path());
            } else if !is_hidden(&entry.file_name()) && found.misnamed.len() < MAX_DROP_INS {
                found.misnamed.push(entry.path());
            }
            if found.files.len() > MAX_DROP_INS {
                return Err(refuse(
                    folder,
                    format!("holds more than the limit of {MAX_DROP_INS} files"),
                ));
            }
        }
        found.files.sort();
        found.misnamed.sort();
        Ok(found)
    }
}

/// Editors keep their locks and drafts under hidden names.
fn is_hidden(name: &OsStr) -> bool {
    name.as_encoded_bytes().starts_with(b".")
}

pub(crate) fn is_drop_in_name(name: &OsStr) -> bool {
    name.as_encoded_bytes().ends_with(b".toml") && !is_hidden(name)
}

fn read(path: &Path, pipes: Pipes) -> Result<String, Error> {
    let bytes = input::read(path, pipes).map_err(|error| refuse(path, error))?;
    // A byte-order mark overrides UTF-8, and is removed.
    let (text, encoding, is_malformed) = UTF_8.decode(&bytes);
    if !is_malformed {
        Ok(text.replace("\r\n", "\n").replace('\r', "\n"))
    } else if encoding == UTF_8 {
        let valid = &bytes[..Encoding::utf8_valid_up_to(&bytes)];
        let line = Some(valid.split(|&byte| byte == b'\n').count());
        Err(Error { line, ..refuse(path, "this is not UTF-8; save the file as UTF-8") })
    } else {
        Err(refuse(path, "is damaged UTF-16; save it as UTF-8"))
    }
}
