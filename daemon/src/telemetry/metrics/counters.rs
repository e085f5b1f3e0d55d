//! The counters, which also hold the totals that `status` and the summary show.

use std::collections::BTreeMap;

use hugepaged_config::Rule;
use hugepaged_policy::{Action, Cause, GuestRefusal, Notice};
use hugepaged_types::{Bytes, MoveResult, Refusal};
use prometheus::core::Collector;
use prometheus::{Histogram, HistogramOpts, IntCounter, IntCounterVec, Opts, Registry};

use crate::telemetry::action_log::ActionRecord;

pub struct Metrics {
    pub(super) registry: Registry,
    pub promoted: IntCounter,
    pub would_promote: IntCounter,
    pub added: IntCounter,
    demoted: IntCounterVec,
    pub freed: IntCounter,
    pub would_free: IntCounter,
    moved: IntCounterVec,
    attached: IntCounter,
    tables_moved: IntCounter,
    replica_faults: IntCounter,
    replica_flushes: IntCounter,
    coalesced: IntCounterVec,
    prezeroed: IntCounter,
    zeroed_free: IntCounter,
    traded: IntCounter,
    guest_trades: IntCounterVec,
    guest_refusals: IntCounterVec,
    refusals: IntCounterVec,
    /// Counts of actions by rule, and then by action, reason and outcome.
    pub(super) actions: BTreeMap<String, BTreeMap<[&'static str; 3], u64>>,
    promotion_time: Histogram,
    reloads: IntCounterVec,
}

pub(super) fn options(name: &str, help: &str) -> Opts {
    Opts::new(name, help).namespace("hugepaged")
}

pub(super) fn register<C: Collector + Clone + 'static>(
    registry: &Registry,
    metric: prometheus::Result<C>,
) -> C {
    let metric = metric.expect("the name and labels are valid");
    registry.register(Box::new(metric.clone())).expect("the name is unique");
    metric
}

fn by_label(counters: &IntCounterVec) -> BTreeMap<String, u64> {
    let families = counters.collect();
    let labels = families
        .iter()
        .flat_map(|family| family.get_metric())
        .flat_map(|metric| metric.get_label());
    labels
        .map(|label| (label.value().to_owned(), counters.with_label_values(&[label.value()]).get()))
        .collect()
}

impl Metrics {
    pub fn new() -> Self {
        let registry = Registry::new();

        let counter = |name, help| register(&registry, IntCounter::with_opts(options(name, help)));
        let counters = |name, help, labels: &[&str]| {
            register(&registry, IntCounterVec::new(options(name, help), labels))
        };
        let promotion_time = HistogramOpts::from(options(
            "promotion_duration_seconds",
            "Time taken by one attempt.",
        ))
        .buckets(vec![0.001, 0.004, 0.016, 0.064, 0.25, 1.0]);
        let metrics = Self {
            actions: BTreeMap::new(),
            promoted: counter("promoted_bytes_total", "Memory put on huge pages."),
            would_promote: counter("would_promote_bytes_total", "Memory that a dry run chose."),
            added: counter("added_rss_bytes_total", "Holes filled by promotions."),
            demoted: counters("demoted_bytes_total", "Huge memory that was split.", &["cause"]),
            freed: counter("freed_bytes_total", "Zero pages freed by splitting."),
            would_free: counter(
                "would_free_bytes_total",
                "Bloat that a dry run found, as an estimate.",
            ),
            moved: counters("moved_bytes_total", "Memory copied to other frames.", &["cause"]),
            coalesced: counters(
                "coalescing_pages_total",
                "Pages that coalescing dealt with.",
                &["outcome"],
            ),
            tables_moved: counter(
                "migrated_page_tables_total",
                "Page tables moved to another node, or into the pool.",
            ),
            replica_faults: counter(
                "replica_faults_total",
                "Faults that replicas of page tables caused.",
            ),
            replica_flushes: counter(
                "replica_flushes_total",
                "Changes of mappings that replicas followed.",
            ),
            attached: counter("gigantic_promotions_total", "1 GiB pages made by promotion."),
            prezeroed: counter("prezeroed_bytes_total", "Memory zeroed ahead of faults."),
            zeroed_free: counter(
                "zeroed_free_bytes_total",
                "Free memory zeroed for our host to take.",
            ),
            traded: counter(
                "traded_bytes_total",
                "Huge pages that our host moved for a 1 GiB page, with no copy.",
            ),
            guest_trades: counters(
                "guest_trades_total",
                "Blocks that guests asked to trade.",
                &["outcome"],
            ),
            guest_refusals: counters(
                "guest_refusals_total",
                "Connections and messages of guests that were not followed.",
                &["reason"],
            ),
            refusals: counters(
                "refusals_total",
                "Attempts that were not carried out.",
                &["reason"],
            ),
            promotion_time: register(&registry, Histogram::with_opts(promotion_time)),
            reloads: counters("reloads_total", "Config reloads.", &["result"]),
            registry,
        };
        // A series that appears only with its first count hides that count from `increase`.
        for refusal in Refusal::ALL {
            metrics.refusals.with_label_values(&[refusal.name()]);
        }
        for refusal in GuestRefusal::ALL {
            metrics.guest_refusals.with_label_values(&[refusal.name()]);
        }
        metrics.count(&Notice::Traded(Default::default()));
        for result in ["applied", "refused"] {
            metrics.reloads.with_label_values(&[result]);
        }
        metrics
    }

    pub fn count_reload(&self, is_applied: bool) {
        self.reloads.with_label_values(&[if is_applied { "applied" } else { "refused" }]).inc();
    }

    pub fn count_action(&mut self, record: &ActionRecord, rule: &str) {
        let of_rule = self.actions.entry(rule.into()).or_default();
        *of_rule.entry([record.action, record.reason, record.outcome]).or_default() += 1;
    }

    /// Drops the series of removed rules, so that reloads cannot grow the number of series.
    pub fn keep_rules(&mut self, rules: &[Rule]) {
        self.actions
            .retain(|name, _| name.is_empty() || rules.iter().any(|rule| rule.name == *name));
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
                        self.count_move(
                            cause.name(),
                            Bytes::REGION.saturating_sub(Bytes::pages(traded)),
                        );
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
            ("pinned", result.pinned),
            ("unmovable", result.unmovable),
            ("busy", result.busy),
            ("shared", result.shared),
            ("occupied", result.occupied),
        ];
        for (outcome, pages) in outcomes {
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
