//! The engine against the simulated kernel, where minutes and terabytes are cheap.

mod admission;
mod appraisal;
mod bloat;
mod block_homes;
mod coalescing;
mod compaction;
mod cpu_budget;
mod fairness;
mod first_touch;
mod gigantic;
mod governance;
mod guards;
mod guests;
mod held;
mod jobs;
mod objects;
mod payoff;
mod policies;
mod prefault;
mod properties;
mod replay;
mod replicas;
mod reuse;
mod sampling;
mod scale;
mod tables;
mod vcpu_groups;

use hugepaged_policy::{PolicyChoice, Settings};
use hugepaged_types::Bytes;
use proptest::prelude::ProptestConfig;
use proptest::test_runner::RngSeed;

fn seeded(cases: u32) -> ProptestConfig {
    let rng_seed = RngSeed::Fixed(1);
    ProptestConfig { cases, rng_seed, failure_persistence: None, ..ProptestConfig::default() }
}

fn settings(policy: PolicyChoice, max_huge_regions: u64) -> Settings {
    let mut settings = Settings::default();
    settings.promotion.policy = policy;
    settings.promotion.max_huge = Bytes::regions(max_huge_regions);
    settings
}
