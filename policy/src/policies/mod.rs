//! The promotion policies. A policy only ranks: guards, budgets and back-off are in `admission`.

mod coverage;
mod mmu_overhead;
mod policy;
mod sequential;

use crate::interface::PolicyChoice;
use crate::model::HostState;

pub(crate) use policy::{Candidate, Policy, next_in_line};

impl HostState {
    /// The configured policy, or the one that `auto` stands for just now.
    pub fn policy_choice(&self) -> PolicyChoice {
        match self.settings.promotion.policy {
            PolicyChoice::Auto if self.has_overhead_signal => PolicyChoice::MmuOverhead,
            PolicyChoice::Auto => PolicyChoice::Coverage,
            named => named,
        }
    }

    /// The policy in force. `None` if promotion is off.
    pub fn policy(&self) -> Option<&'static dyn Policy> {
        match self.policy_choice() {
            PolicyChoice::Auto | PolicyChoice::Coverage => Some(&coverage::Coverage),
            PolicyChoice::MmuOverhead => Some(&mmu_overhead::MmuOverhead),
            PolicyChoice::Sequential => Some(&sequential::Sequential),
            PolicyChoice::Off => None,
        }
    }
}
