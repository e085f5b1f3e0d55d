//! Which mechanisms a backend is asked to use.

use crate::WalkEvents;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum SamplerChoice {
    /// The best that works.
    #[default]
    Auto,
    /// This and the next ones select the stock backend, also on the patched kernel.
    Bpf,
    PageIdle,
    Residency,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum CounterChoice {
    /// By the CPU's model.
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
