//! A refusal, with its place.

use std::path::PathBuf;

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{}{}: {cause}", file.display(), line.map_or(String::new(), |it| format!(":{it}")))]
pub struct Error {
    pub file: PathBuf,
    pub line: Option<usize>,
    pub cause: String,
}
