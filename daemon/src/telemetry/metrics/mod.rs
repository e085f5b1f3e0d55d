//! Prometheus metrics, and the HTTP endpoint that serves them.

mod counters;
mod declare;
mod gauges;
mod http;

pub use counters::{ActionCounts, Metrics};
pub use gauges::render;
pub use http::{Endpoint, Scrape};
