//! Which mechanisms a backend is asked to use.

use crate::WalkEvents;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum SamplerChoice {
    /// The best sampler that works on this kernel.
    #[default]
    Auto,
    /// Every choice but `Auto` selects the stock backend, even on the patched kernel.
    Bpf,
    PageIdle,
    Residency,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum CounterChoice {
    /// Choose the PMU events by the CPU's model.
    #[default]
    Auto,
    Events(WalkEvents),
    Off,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Options {
    pub sampler: SamplerChoice,
    pub counters: CounterChoice,
}
