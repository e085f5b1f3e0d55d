//! Which mechanisms a backend is asked to use.

use smart_default::SmartDefault;
use strum::{IntoStaticStr, VariantArray};

use crate::{PerfEvent, WalkEvents, WalkUnit};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, IntoStaticStr, VariantArray)]
#[strum(serialize_all = "snake_case")]
pub enum SamplerChoice {
    /// The best sampler that works on this kernel.
    #[default]
    Auto,
    /// Every choice but `Auto` selects the stock backend, even on the patched kernel.
    Bpf,
    PageIdle,
    Residency,
}

/// What a backend is probed with, at the start only.
#[derive(Clone, Debug, PartialEq, Eq, SmartDefault)]
pub struct Options {
    pub sampler: SamplerChoice,
    #[default(true)]
    pub use_pmu: bool,
    /// `None` means that the CPU's model decides the events.
    pub walk_events: Option<Vec<PerfEvent>>,
    #[default(WalkUnit::Cycles)]
    pub walk_unit: WalkUnit,
    #[default(PerfEvent::CPU_CYCLES)]
    pub cycles_event: PerfEvent,
}

impl Options {
    pub fn events(&self) -> Option<WalkEvents> {
        let walks = self.walk_events.clone()?;
        Some(WalkEvents { unit: self.walk_unit, walks, cycles: self.cycles_event })
    }
}
