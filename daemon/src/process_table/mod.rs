//! The processes that the daemon knows, the rules that they match, and the objects that they map.

mod lineage;
mod matcher;
mod objects;
mod table;

pub use lineage::Lineage;
pub use matcher::{Matched, Matcher};
pub use objects::ObjectTable;
pub use table::{Candidate, Entry, ProcessTable, RuleMatches, update_reachability};
