//! Runs a command in the very process that the caller started, with the daemon forked off first.

mod account;
mod detach;
mod exec;
mod task_limit;

pub use account::Account;
pub use detach::{Side, detach};
pub use exec::exec;
