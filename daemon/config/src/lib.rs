//! Reads config files, and decides which rule a process falls under.

#![forbid(unsafe_code)]

mod check;
mod containers;
mod document;
mod error;
mod files;
mod input;
mod keys;
mod pattern;
mod rules;
mod shadowing;
mod values;

use std::net::SocketAddr;
use std::path::PathBuf;

use hugepaged_policy::{GroupSource, Mode, ProcessSettings, Settings};
use hugepaged_types::{CounterChoice, Options, PerfEvent, SamplerChoice, WalkEvents, WalkUnit};

pub use check::{Checked, check};
pub use containers::{CONTAINER_LOGS, Container, PodNames, Qos};
pub use error::Error;
pub use files::{SERVICE_CONFIG, Source};
pub use rules::{Facts, Rule, Scope, Verdict, is_unit_or_pod};
pub use shadowing::Shadowed;
pub use values::{Word, bytes as parse_size};

/// The version of the file format, which a file may state as `version`.
pub const FORMAT_VERSION: i64 = 1;

#[derive(Clone, Debug, PartialEq)]
pub struct Config {
    pub settings: Settings,
    /// For processes that no rule matches, and for what a rule leaves out.
    pub defaults: ProcessSettings,
    pub mechanisms: Mechanisms,
    /// Where a host listens to its guests, and where a guest speaks to its host.
    pub guest_socket: Option<PathBuf>,
    pub hypervisor_port: Option<PathBuf>,
    /// Where metrics are served over HTTP.
    pub metrics_address: Option<SocketAddr>,
    pub rules: Vec<Rule>,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            settings: Settings::default(),
            defaults: ProcessSettings { mode: Mode::Observe, ..ProcessSettings::default() },
            mechanisms: Mechanisms::default(),
            guest_socket: None,
            hypervisor_port: None,
            metrics_address: None,
            rules: Vec::new(),
        }
    }
}

/// What the backend is probed with, at the start only.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Mechanisms {
    pub sampler: SamplerChoice,
    pub use_pmu: bool,
    walk_events: Option<Vec<PerfEvent>>,
    walk_unit: WalkUnit,
    cycles_event: PerfEvent,
}

impl Default for Mechanisms {
    fn default() -> Self {
        Self {
            sampler: SamplerChoice::Auto,
            use_pmu: true,
            walk_events: None,
            walk_unit: WalkUnit::Cycles,
            cycles_event: PerfEvent::CPU_CYCLES,
        }
    }
}

impl Mechanisms {
    pub fn options(&self) -> Options {
        let counters = match self.walk_events() {
            _ if !self.use_pmu => CounterChoice::Off,
            Some(events) => CounterChoice::Events(events),
            None => CounterChoice::Auto,
        };
        Options { sampler: self.sampler, counters }
    }

    /// `None` leaves them to the CPU's model.
    pub fn walk_events(&self) -> Option<WalkEvents> {
        Some(WalkEvents {
            unit: self.walk_unit,
            walks: self.walk_events.clone()?,
            cycles: self.cycles_event,
        })
    }
}

impl Config {
    /// Reads one document. Errors give `name` as its file.
    pub fn parse(name: &str, text: &str) -> Result<Self, Error> {
        let mut builder = document::Builder::default();
        builder.add(name.as_ref(), text)?;
        builder.finish()
    }

    pub fn pools_tables(&self) -> bool {
        self.defaults.pools_tables
            || self.rules.iter().any(|rule| rule.pool_page_tables == Some(true))
    }

    pub fn replicates_tables(&self) -> bool {
        self.defaults.replicates_tables
            || self.rules.iter().any(|rule| rule.replicate_page_tables == Some(true))
    }

    /// The keys that ask for something which cannot be done on any kernel.
    pub fn keys_without_effect(&self) -> Vec<&'static str> {
        let groups = self.settings.hypervisor.vcpu_groups;
        let keys = [
            (
                "hypervisor.vcpu_groups without page_tables.replicate or a rule's replicate_page_tables",
                groups != GroupSource::Off && !self.replicates_tables(),
            ),
            (
                "hypervisor.vcpu_groups = \"ask-host\" without hypervisor.port",
                groups == GroupSource::AskHost && self.hypervisor_port.is_none(),
            ),
        ];
        keys.into_iter().filter_map(|(key, is_set)| is_set.then_some(key)).collect()
    }
}
