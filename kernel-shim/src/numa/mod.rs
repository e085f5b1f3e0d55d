//! The NUMA placement of pages and page tables.

pub mod cache_latency;
pub mod migrate;
pub mod page_tables;
pub mod replicas;
pub mod table_pool;
