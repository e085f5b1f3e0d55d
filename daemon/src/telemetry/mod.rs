//! Logs, metrics, health, recordings and the summary of a scoped run.

pub mod accounting;
pub mod action_log;
pub mod digest;
pub mod health;
pub mod health_checks;
pub mod logging;
pub mod metrics;
pub mod recorder;
pub mod summary;
