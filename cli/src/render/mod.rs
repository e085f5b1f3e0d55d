//! Replies as text for people.

mod format;
mod guests;
mod log;
mod physical;
mod processes;
mod report;
mod status;

pub use format::{Column, limit, or_dash, size, table};
pub use log::{log, utc};
pub use physical::{bar, blockers, physical_memory};
pub use processes::{explanation, processes};
pub use report::report;
pub use status::{activity, status};
