//! The promotion policies. A policy only ranks: guards, budgets and back-off are in `admission`.

mod coverage;
mod mmu_overhead;
mod policy;
mod sequential;

use self::coverage::Coverage;
use self::mmu_overhead::MmuOverhead;
use self::sequential::Sequential;
use crate::interface::PolicyChoice;
use crate::model::HostState;

pub(crate) use policy::{Candidate, Policy, next_in_line};

impl HostState {
    /// The policy in force. `None` if promotion is off.
    pub fn policy(&self) -> Option<&'static dyn Policy> {
        match self.settings.promotion.policy {
            PolicyChoice::Auto if self.has_overhead_signal => Some(&MmuOverhead),
            PolicyChoice::MmuOverhead => Some(&MmuOverhead),
            PolicyChoice::Auto | PolicyChoice::Coverage => Some(&Coverage),
            PolicyChoice::Sequential => Some(&Sequential),
            PolicyChoice::Off => None,
        }
    }
}
