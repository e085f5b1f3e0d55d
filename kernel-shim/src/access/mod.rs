//! Samples the residency and accessed bits of regions, through BPF, `page_idle` or the shim.

pub mod bpf;
pub mod bpf_reader;
pub mod page_idle;
pub mod pagemap;
mod residency;
pub mod sampler;
pub mod scanner;
mod shim;
