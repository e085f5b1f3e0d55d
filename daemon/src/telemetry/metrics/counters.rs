//! The counters, which also hold the totals that `status` and the summary show.

use std::collections::BTreeMap;

use hugepaged_config::Rule;
use hugepaged_policy::{Action, Cause, GuestRefusal, Notice};
use hugepaged_types::{Bytes, MoveResult, Named, Refusal};
use prometheus::core::Collector;
use prometheus::{Histogram, IntCounter, IntCounterVec};
use strum::VariantArray;

use super::declare::metric_set;
use crate::telemetry::action_log::ActionRecord;

metric_set!(Metrics {
    promoted: IntCounter = "promoted_bytes_total", "Memory put on huge pages.";
    would_promote: IntCounter = "would_promote_bytes_total", "Memory that a dry run chose.";
    added: IntCounter = "added_rss_bytes_total", "Holes filled by promotions.";
    demoted: IntCounterVec = "demoted_bytes_total" ["cause"], "Huge memory that was split.";
    freed: IntCounter = "freed_bytes_total", "Zero pages freed by splitting.";
    would_free: IntCounter = "would_free_bytes_total",
        "Bloat that a dry run found, as an estimate.";
    moved: IntCounterVec = "moved_bytes_total" ["cause"], "Memory copied to other frames.";
    coalesced: IntCounterVec = "coalescing_pages_total" ["outcome"],
        "Pages that coalescing dealt with.";
    tables_moved: IntCounter = "migrated_page_tables_total",
        "Page tables moved to another node, or into the pool.";
    replica_faults: IntCounter = "replica_faults_total",
        "Faults that replicas of page tables caused.";
    replica_flushes: IntCounter = "replica_flushes_total",
        "Changes of mappings that replicas followed.";
    attached: IntCounter = "gigantic_promotions_total", "1 GiB pages made by promotion.";
    prezeroed: IntCounter = "prezeroed_bytes_total", "Memory zeroed ahead of faults.";
    zeroed_free: IntCounter = "zeroed_free_bytes_total", "Free memory zeroed for our host to take.";
    traded: IntCounter = "traded_bytes_total",
        "Huge pages that our host moved for a 1 GiB page, with no copy.";
    guest_trades: IntCounterVec = "guest_trades_total" ["outcome"],
        "Blocks that guests asked to trade.";
    guest_refusals: IntCounterVec = "guest_refusals_total" ["reason"],
        "Connections and messages of guests that were not followed.";
    refusals: IntCounterVec = "refusals_total" ["reason"], "Attempts that were not carried out.";
    reloads: IntCounterVec = "reloads_total" ["result"], "Config reloads.";
    promotion_time: Histogram = "promotion_duration_seconds", "Time taken by one attempt.";
});

/// Counts of actions by rule, and then by action, reason and outcome.
#[derive(Default)]
pub struct ActionCounts(pub(super) BTreeMap<String, BTreeMap<[&'static str; 3], u64>>);

impl ActionCounts {
    pub fn count(&mut self, record: &ActionRecord, rule: &str) {
        let of_rule = self.0.entry(rule.into()).or_default();
        *of_rule.entry([record.action, record.reason, record.outcome]).or_default() += 1;
    }

    /// Drops the series of removed rules, so that reloads cannot grow the number of series.
    pub fn keep_rules(&mut self, rules: &[Rule]) {
        self.0.retain(|name, _| name.is_empty() || rules.iter().any(|rule| rule.name == *name));
    }
}

fn by_label(counters: &IntCounterVec) -> BTreeMap<String, u64> {
    let families = counters.collect();
    let labels = families.iter().flat_map(|it| it.get_metric()).flat_map(|it| it.get_label());
    labels.map(|it| (it.value().into(), counters.with_label_values(&[it.value()]).get())).collect()
}

impl Default for Metrics {
    fn default() -> Self {
        let metrics = Self::register();
        // A series that appears only with its first count hides that count from `increase`.
        for name in Refusal::all_names() {
            metrics.refusals.with_label_values(&[name]);
        }
        for refusal in GuestRefusal::VARIANTS {
            metrics.guest_refusals.with_label_values(&[refusal.name()]);
        }
        metrics.count(&Notice::Traded(Default::default()));
        for result in ["applied", "refused"] {
            metrics.reloads.with_label_values(&[result]);
        }
        metrics
    }
}

impl Metrics {
    pub fn count_reload(&self, is_applied: bool) {
        self.reloads.with_label_values(&[if is_applied { "applied" } else { "refused" }]).inc();
    }

    pub fn count(&self, notice: &Notice) {
        match *notice {
            Notice::Acted { action, cause, result, .. } => {
                if action == Action::Promote {
                    self.promotion_time.observe(result.took.as_secs_f64());
                }
                match (action, result.outcome) {
                    (Action::Promote, Ok(filled)) => {
                        self.promoted.inc_by(Bytes::REGION.0);
                        self.added.inc_by(Bytes::pages(filled).0);
                    }
                    (Action::Demote, Ok(freed)) => {
                        self.demoted.with_label_values(&[cause.name()]).inc_by(Bytes::REGION.0);
                        self.freed.inc_by(Bytes::pages(freed).0);
                    }
                    (Action::Move, Ok(traded)) => {
                        self.traded.inc_by(Bytes::pages(traded).0);
                        let copied = Bytes::REGION.saturating_sub(Bytes::pages(traded));
                        self.count_move(cause.name(), copied);
                    }
                    (Action::Attach, Ok(_)) => self.attached.inc(),
                    (Action::Detach, Ok(_)) => {}
                    (_, Err(refusal)) => self.count_refusal(refusal),
                }
            }
            Notice::WouldPromote { .. } => self.would_promote.inc_by(Bytes::REGION.0),
            Notice::WouldFree { bytes, .. } => self.would_free.inc_by(bytes.0),
            Notice::Moved { result, .. } => self.count_coalescing(result),
            Notice::TablesMoved { ref result, .. } => {
                self.tables_moved.inc_by(result.tables);
                result.refusals.iter().for_each(|&refusal| self.count_refusal(refusal));
            }
            Notice::ReplicaUpkeep(upkeep) => {
                self.replica_faults.inc_by(upkeep.faults);
                self.replica_flushes.inc_by(upkeep.flushes);
            }
            Notice::MigratedToNode { result, .. } => {
                self.count_move(Cause::GuestTables.name(), Bytes::pages(result.moved))
            }
            Notice::Evacuated(result) => self.count_move("compaction", result.copied),
            Notice::FreePagesZeroed(bytes) => self.zeroed_free.inc_by(bytes.0),
            Notice::Traded(trades) => {
                for (outcome, count) in trades.by_outcome() {
                    self.guest_trades.with_label_values(&[outcome]).inc_by(count);
                }
            }
            Notice::Zeroing(bytes) => self.prezeroed.inc_by(bytes.0),
            Notice::FaultSizeSet { .. }
            | Notice::Fragmented { .. }
            | Notice::RecoveryStarted(_)
            | Notice::RecoveryEnded(_)
            | Notice::SecondLevelPlaced { .. }
            | Notice::Replicas { .. }
            | Notice::VcpusLocated(..)
            | Notice::GuestRefused(..)
            | Notice::Job(_)
            | Notice::Compaction(_)
            | Notice::Resumed => {}
        }
    }

    fn count_coalescing(&self, result: MoveResult) {
        let outcomes = [
            ("moved", result.moved),
            ("exchanged", result.exchanged - result.displaced),
            ("exchanged-own", result.displaced),
        ];
        for (outcome, pages) in outcomes.into_iter().chain(result.obstacles()) {
            self.coalesced.with_label_values(&[outcome]).inc_by(pages.into());
        }
        self.count_move(Cause::Coalescing.name(), Bytes::pages(result.copied()));
    }

    pub fn count_guest_refusal(&self, refusal: GuestRefusal) {
        self.guest_refusals.with_label_values(&[refusal.name()]).inc();
    }

    fn count_refusal(&self, refusal: Refusal) {
        self.refusals.with_label_values(&[refusal.name()]).inc();
    }

    fn count_move(&self, cause: &str, bytes: Bytes) {
        self.moved.with_label_values(&[cause]).inc_by(bytes.0);
    }

    pub fn refusals(&self) -> BTreeMap<String, u64> {
        by_label(&self.refusals).into_iter().filter(|&(_, count)| count > 0).collect()
    }

    pub fn demoted_bytes(&self) -> Bytes {
        Bytes(by_label(&self.demoted).values().sum())
    }
}
