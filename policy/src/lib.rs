//! Every decision that hugepaged makes. Events go in and commands come out: there is no I/O, clock
//! or thread here, so the same events always give the same commands.
//!
//! A module imports only from those above it in this list.

#![forbid(unsafe_code)]

mod time;

mod interface;

mod model;

mod task;

mod prelude;

mod policies;

mod admission;

mod monitor;
mod physical;
mod thp;

mod numa;
mod virt;

mod engine;

pub use engine::{Engine, GuestReport, ProcessReport, RangeReport, RegionReport, Report};
pub use interface::*;
pub use model::{Contiguity, Overhead, OverheadSource, VcpuGroup};
pub use monitor::{BENEFIT_ESTIMATE_TIME, BenefitEstimate};
pub use numa::{Locality, ReplicaReport};
pub use time::Time;
