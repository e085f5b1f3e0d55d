//! Weighs what replicas cost against an estimate of what they save.

use hugepaged_types::Replica;

use crate::interface::ReplicaUpkeep;
use crate::model::MmuLoad;
use crate::prelude::*;

const FAULT_SECONDS: f64 = 1e-6;
const FLUSH_SECONDS: f64 = 1e-7;
/// The share of the time in page walks that replicas save. With half of them remote, each 1.7 times as long, a quarter goes.
const SAVED_OF_WALKS: f64 = 0.25;
/// Taken where the overhead is unknown or reads less: an estimate misses walks for huge pages.
const MIN_OVERHEAD: Share = Share::percent(2);
/// A cost below this share of one CPU is not worth a change.
const NEGLIGIBLE: f64 = 1e-4;
/// A fork, a promotion or our own sampling costs a burst of faults, which must not count as churn.
const MIN_LOSING_TIME: Duration = Duration::from_secs(5);

impl ReplicaUpkeep {
    pub(super) fn between(before: &[Replica], after: &[Replica]) -> Self {
        let growth = |of: fn(&Replica) -> u64| {
            let sum = |replicas: &[Replica]| replicas.iter().map(of).fold(0, u64::saturating_add);
            sum(after).saturating_sub(sum(before))
        };
        Self { faults: growth(|it| it.faults), flushes: growth(|it| it.flushes) }
    }

    fn seconds(self) -> f64 {
        self.faults as f64 * FAULT_SECONDS + self.flushes as f64 * FLUSH_SECONDS
    }
}

#[derive(Debug)]
pub(super) struct CostBalance {
    /// Since the last weighing.
    cost: f64,
    weighed_at: Time,
    /// The start of an unbroken run of periods that lost.
    losing_since: Option<Time>,
}

impl CostBalance {
    pub fn new(now: Time) -> Self {
        Self { cost: 0.0, weighed_at: now, losing_since: None }
    }

    pub fn charge(&mut self, upkeep: ReplicaUpkeep) {
        self.cost += upkeep.seconds();
    }

    /// Ends a period. Returns whether the replicas have been losing for too long.
    pub fn weigh(&mut self, mmu: &MmuLoad, now: Time) -> bool {
        let overhead = mmu.overhead.map_or(MIN_OVERHEAD, |it| it.current.max(MIN_OVERHEAD));
        let saving = mmu.busy().as_secs_f64() * overhead.fraction() * SAVED_OF_WALKS;
        let loses = self.cost > saving.max(NEGLIGIBLE) * now.since(self.weighed_at).as_secs_f64();
        // One period is no trend, however long a delayed look has made it.
        let is_lasting = self.losing_since.is_some_and(|since| now.since(since) >= MIN_LOSING_TIME);
        let losing_since = loses.then(|| self.losing_since.unwrap_or(self.weighed_at));
        *self = Self { losing_since, ..Self::new(now) };
        loses && is_lasting
    }
}
