//! What is wrong at the moment. Each condition is logged once, when it begins.

use std::collections::BTreeMap;

use hugepaged_api::Text;

macro_rules! conditions {
    ($($variant:ident $name:literal)*) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
        pub enum HealthCondition {
            $($variant,)*
        }

        impl HealthCondition {
            pub const ALL: &[Self] = &[$(Self::$variant,)*];

            /// Part of the public interface.
            pub const fn name(self) -> &'static str {
                match self {
                    $(Self::$variant => $name,)*
                }
            }
        }
    };
}

conditions! {
    CannotPromote "cannot-promote"
    ThpNever "thp-never"
    Unreachable "unreachable"
    Stuck "stuck"
    ShimUnusable "shim-unusable"
    SamplerFallback "sampler-fallback"
    NoPmu "no-pmu"
    CannotFree "cannot-free"
    NoChildrenLists "no-children-lists"
    LimitUnreadable "limit-unreadable"
    Fragmented "fragmented"
    Frames "frames"
    Swapping "swapping"
    ReloadRefused "reload-refused"
    KeysWithoutEffect "keys-without-effect"
    RestartNeeded "restart-needed"
    PauseFile "pause-file"
    MetricsEndpoint "metrics-endpoint"
    GuestSocket "guest-socket"
    HypervisorPort "hypervisor-port"
    VcpuNodes "vcpu-nodes"
}

impl HealthCondition {
    /// Whether it keeps the daemon from its job, and so fails `status --check`.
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
            return drop(self.0.remove(&condition));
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
