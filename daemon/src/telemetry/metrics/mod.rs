//! Prometheus metrics, and the HTTP endpoint that serves them.

mod counters;
mod gauges;
mod http;

pub use counters::Metrics;
pub use gauges::render;
pub use http::{Endpoint, Scrape};
