//! What is wrong at the moment. Each trouble is logged once, when it begins.

use std::collections::BTreeMap;

use hugepaged_api::Text;

macro_rules! troubles {
    ($($variant:ident $name:literal)*) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
        pub enum Trouble {
            $($variant,)*
        }

        impl Trouble {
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

troubles! {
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

impl Trouble {
    /// Whether it keeps the daemon from its job, and so fails `status --check`.
    fn is_problem(self) -> bool {
        matches!(self, Self::CannotPromote | Self::ThpNever | Self::Unreachable | Self::Stuck)
    }
}

#[derive(Default)]
pub struct Health(BTreeMap<Trouble, Text>);

impl Health {
    /// `None` ends the trouble.
    pub fn set(&mut self, trouble: Trouble, message: Option<String>) {
        let Some(message) = message.map(Text::from) else {
            return drop(self.0.remove(&trouble));
        };
        if self.0.insert(trouble, message.clone()).is_none() {
            // Most virtual machines have no PMU, and nothing can be done about that.
            if trouble == Trouble::NoPmu {
                tracing::info!(event = trouble.name(), "{message}");
            } else {
                tracing::warn!(event = trouble.name(), "{message}");
            }
        }
    }

    pub fn has(&self, trouble: Trouble) -> bool {
        self.0.contains_key(&trouble)
    }

    pub fn problems(&self) -> Vec<Text> {
        self.messages(true)
    }

    pub fn warnings(&self) -> Vec<Text> {
        self.messages(false)
    }

    fn messages(&self, problems: bool) -> Vec<Text> {
        let troubles = self.0.iter().filter(|(trouble, _)| trouble.is_problem() == problems);
        troubles.map(|(_, message)| message.clone()).collect()
    }
}
