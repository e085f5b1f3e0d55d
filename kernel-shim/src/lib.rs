//! Mechanism: how hugepaged looks at processes and changes their pages. Nothing here decides.

mod actions;
mod affinity;
mod backend;
pub mod claims;
mod error;
pub mod exit;
pub mod forks;
mod frame_flags;
mod frames;
mod guests;
pub mod host;
pub mod launch;
mod layout;
mod locate;
mod nodes;
mod pagemap;
mod paging;
mod partial;
mod pmu;
mod rehome;
mod replicas;
mod sampling;
mod scratch;
mod shim;
mod short_probe;
mod stock;
mod sys;
mod tables;
mod target;
mod transfer;
mod vcpus;

pub use affinity::keep_off_isolated_cpus;
pub use backend::{Backend, Cancel, Capability};
pub use error::{Error, Result};
pub use hugepaged_types::{CounterChoice, Options, SamplerChoice};
pub use target::{Identity, Target};
