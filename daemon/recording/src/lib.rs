//! Records what the engine is told, and replays that through any config.

#![forbid(unsafe_code)]

mod entry;
mod file;
mod replay;
mod wire;

pub use entry::{Decision, Ending, Entry, Header, RecordedProcess};
pub use file::{
    Encoder, Error, FORMAT_VERSION, MAX_FILE_BYTES, Reader, create_file, parse_size_limit,
};
pub use replay::{Comparison, Guesses, Tally, replay};
