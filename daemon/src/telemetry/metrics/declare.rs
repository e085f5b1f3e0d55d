//! Declares a set of metrics, so that each metric's field, name, labels and help are written once.

use prometheus::core::{Atomic, Collector, GenericCounterVec};
use prometheus::{GaugeVec, Histogram, HistogramOpts, IntCounter, Opts, Registry};

/// Each entry is `field: Type = "name" ["label", ...], "help";`.
macro_rules! metric_set {
    ($set:ident { $($field:ident: $kind:ty = $name:literal $([$($label:literal),+])?, $help:literal;)* }) => {
        pub struct $set {
            pub registry: prometheus::Registry,
            $(pub $field: $kind,)*
        }

        impl $set {
            fn register() -> Self {
                let registry = prometheus::Registry::new();
                Self {
                    $($field: super::declare::register(&registry, $name, $help, &[$($($label),+)?]),)*
                    registry,
                }
            }
        }
    };
}
pub(super) use metric_set;

pub trait Metric: Collector + Clone + 'static {
    fn create(options: Opts, labels: &[&str]) -> prometheus::Result<Self>;
}

impl Metric for IntCounter {
    fn create(options: Opts, _: &[&str]) -> prometheus::Result<Self> {
        Self::with_opts(options)
    }
}

impl<P: Atomic + 'static> Metric for GenericCounterVec<P> {
    fn create(options: Opts, labels: &[&str]) -> prometheus::Result<Self> {
        Self::new(options, labels)
    }
}

impl Metric for GaugeVec {
    fn create(options: Opts, labels: &[&str]) -> prometheus::Result<Self> {
        Self::new(options, labels)
    }
}

/// The buckets are for durations, in seconds.
impl Metric for Histogram {
    fn create(options: Opts, _: &[&str]) -> prometheus::Result<Self> {
        let buckets = vec![0.001, 0.004, 0.016, 0.064, 0.25, 1.0];
        Self::with_opts(HistogramOpts::from(options).buckets(buckets))
    }
}

pub fn register<M: Metric>(registry: &Registry, name: &str, help: &str, labels: &[&str]) -> M {
    let options = Opts::new(name, help).namespace("hugepaged");
    let metric = M::create(options, labels).expect("the name and labels are valid");
    registry.register(Box::new(metric.clone())).expect("the name is unique");
    metric
}
