//! Measures a process's MMU overhead, with the PMU or from accessed bits.

mod events;
pub mod meter;
pub mod pmu;
