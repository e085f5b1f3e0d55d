//! Reads config files, and decides which rule a process falls under.

#![forbid(unsafe_code)]

mod check;
mod config;
mod containers;
mod document;
mod environment;
mod error;
mod files;
mod input;
mod keys;
mod pattern;
mod rules;
mod shadowing;
mod values;
mod watch;

pub use check::{Checked, check};
pub use config::{Config, FORMAT_VERSION};
pub use containers::{CONTAINER_LOGS, Container, PodNames, Qos};
pub use environment::Environment;
pub use error::Error;
pub use files::{SERVICE_CONFIG, Source};
pub use rules::{ProcessInfo, Rule, RuleMatch, Scope, is_unit_or_pod};
pub use shadowing::Shadowed;
pub use values::bytes as parse_size;
pub use watch::Watch;
