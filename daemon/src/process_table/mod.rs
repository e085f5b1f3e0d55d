//! The processes that the daemon knows, and the rules that they match.

mod matcher;
mod table;

pub use matcher::{Matched, Matcher};
pub use table::{Candidate, Entry, ProcessTable, RuleMatches, update_reachability};
