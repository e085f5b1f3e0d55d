//! What is wrong at the moment. Each condition is logged once, when it begins.

use std::collections::BTreeMap;

use hugepaged_api::Text;
use hugepaged_types::Named;
use strum::{IntoStaticStr, VariantArray};

/// The names are part of the public interface, as log events and as metric labels.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, IntoStaticStr, VariantArray)]
#[strum(serialize_all = "kebab-case")]
pub enum HealthCondition {
    CannotPromote,
    ThpNever,
    Unreachable,
    Stuck,
    ShimUnusable,
    SamplerFallback,
    NoPmu,
    CannotFree,
    NoChildrenLists,
    LimitUnreadable,
    Fragmented,
    Frames,
    Swapping,
    ReloadRefused,
    KeysWithoutEffect,
    RestartNeeded,
    PauseFile,
    MetricsEndpoint,
    GuestSocket,
    HypervisorPort,
    VcpuNodes,
}

impl HealthCondition {
    /// Whether the condition keeps the daemon from its job, and so fails `status --check`.
    fn is_problem(self) -> bool {
        matches!(self, Self::CannotPromote | Self::ThpNever | Self::Unreachable | Self::Stuck)
    }
}

#[derive(Default)]
pub struct Health(BTreeMap<HealthCondition, Text>);

impl Health {
    /// `None` ends the condition.
    pub fn set(&mut self, condition: HealthCondition, message: Option<String>) {
        let Some(message) = message.map(Text::from) else {
            self.0.remove(&condition);
            return;
        };
        if self.0.insert(condition, message.clone()).is_none() {
            // Most virtual machines have no PMU, and nothing can be done about that.
            if condition == HealthCondition::NoPmu {
                tracing::info!(event = condition.name(), "{message}");
            } else {
                tracing::warn!(event = condition.name(), "{message}");
            }
        }
    }

    /// As [`Self::set`], for the result of a new attempt: a repeated failure is logged again.
    pub fn renew(&mut self, condition: HealthCondition, message: Option<String>) {
        self.0.remove(&condition);
        self.set(condition, message);
    }

    pub fn has(&self, condition: HealthCondition) -> bool {
        self.0.contains_key(&condition)
    }

    pub fn problems(&self) -> Vec<Text> {
        self.messages(true)
    }

    pub fn warnings(&self) -> Vec<Text> {
        self.messages(false)
    }

    fn messages(&self, problems: bool) -> Vec<Text> {
        let conditions = self.0.iter().filter(|(condition, _)| condition.is_problem() == problems);
        conditions.map(|(_, message)| message.clone()).collect()
    }
}
