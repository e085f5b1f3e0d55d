//! Raw evidence of what address translation costs a process.

use std::time::Duration;

use strum::{IntoStaticStr, VariantArray};

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Measurement {
    /// PMU counts since the last measurement, scaled for multiplexing.
    Counted { unit: WalkUnit, walks: u64, cycles: u64 },
    /// Samples of accessed bits. Empty if the bits say nothing about this process.
    Probed(Vec<ProbeSample>),
}

/// What the CPU can count of its page walks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, IntoStaticStr, VariantArray)]
#[strum(serialize_all = "kebab-case")]
pub enum WalkUnit {
    Cycles,
    Walks,
}

/// A region of base pages, a moment after its accessed bits were cleared.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ProbeSample {
    pub window: Duration,
    pub resident: u16,
    pub touched: u16,
    /// Pairs of adjacent pages of which exactly one was touched.
    pub edges: u16,
}

/// A perf event, by the `type` and `config` of its `perf_event_attr`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PerfEvent {
    pub kind: u32,
    pub config: u64,
}

impl PerfEvent {
    pub const CPU_CYCLES: Self = Self { kind: 0, config: 0 };

    pub const fn raw(config: u64) -> Self {
        Self { kind: 4, config }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct WalkEvents {
    pub unit: WalkUnit,
    /// The counts of these events are added up.
    pub walks: Vec<PerfEvent>,
    pub cycles: PerfEvent,
}
