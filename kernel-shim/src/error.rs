//! Errors that name the file or call behind them.

use std::io;
use std::path::PathBuf;

use hugepaged_types::{Failure, Refusal};

pub type Result<T, E = Error> = std::result::Result<T, E>;

/// The result for one region, by default a count of pages. An error, unlike a refusal, concerns the
/// whole process.
pub(crate) type Outcome<T = u16> = Result<T, Refusal>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("the process has exited or called exec")]
    Gone,
    #[error("{}: {cause}", path.display())]
    File { path: PathBuf, cause: io::Error },
    #[error("{}: no valid {expected}", path.display())]
    Format { path: PathBuf, expected: &'static str },
    #[error("{call}: {cause}")]
    Call { call: &'static str, cause: io::Error },
    #[error("{0}")]
    Unsupported(String),
}

impl Error {
    pub(crate) fn file(path: impl Into<PathBuf>) -> impl FnOnce(io::Error) -> Self {
        move |cause| Self::File { path: path.into(), cause }
    }

    pub(crate) fn call<E: Into<io::Error>>(call: &'static str) -> impl FnOnce(E) -> Self {
        move |cause| Self::Call { call, cause: cause.into() }
    }

    pub(crate) fn format(path: impl Into<PathBuf>, expected: &'static str) -> Self {
        Self::Format { path: path.into(), expected }
    }

    fn io_kind(&self) -> Option<io::ErrorKind> {
        match self {
            Self::File { cause, .. } | Self::Call { cause, .. } => Some(cause.kind()),
            Self::Gone | Self::Format { .. } | Self::Unsupported(_) => None,
        }
    }

    pub fn is_denied(&self) -> bool {
        self.io_kind() == Some(io::ErrorKind::PermissionDenied)
    }

    /// A lack of descriptors or memory, which says nothing about the file or process that was asked for.
    pub fn is_shortage(&self) -> bool {
        matches!(self, Self::File { cause, .. } | Self::Call { cause, .. }
            if matches!(cause.raw_os_error(), Some(libc::EMFILE | libc::ENFILE | libc::ENOMEM)))
    }

    pub fn is_not_found(&self) -> bool {
        self.io_kind() == Some(io::ErrorKind::NotFound)
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        match error {
            Error::Gone => Self::Gone,
            error if error.is_denied() => Self::Denied,
            error => Self::Other(error.to_string()),
        }
    }
}
