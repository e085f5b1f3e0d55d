//! What a scoped run prints as it ends.

mod sharing;
mod snapshot;

use std::time::Duration;

use hugepaged_policy::{Engine, Mode};
use hugepaged_types::{Bytes, Named, ProcessId, Reply};

use super::accounting::Ledger;
use super::metrics::Metrics;
use crate::context::Context;
use crate::launch::stderr::SummarySink;
pub use sharing::Sharing;
use snapshot::Snapshot;

pub struct Summary {
    sink: SummarySink,
    pub sharing: Sharing,
    snapshot: Snapshot,
    /// The engine has taken a reply since the last snapshot.
    is_stale: bool,
}

impl Summary {
    pub fn new(sink: SummarySink) -> Self {
        Self { sink, sharing: Sharing::default(), snapshot: Snapshot::default(), is_stale: false }
    }

    pub fn on_reply(&mut self, id: ProcessId, reply: &Reply, engine: &Engine) {
        self.is_stale = true;
        if let Reply::Scanned(scan) = reply {
            self.sharing.on_scan(id, scan, engine);
        }
    }

    /// Call this periodically, and before the engine forgets a process.
    pub fn update(&mut self, cx: &Context) {
        if std::mem::take(&mut self.is_stale) {
            let ledger = Ledger::of(cx);
            let managed = cx.processes.in_mode(Mode::Manage);
            let scanned = managed.filter_map(|(id, _)| Some((id, ledger.scanned(id)?.process)));
            self.snapshot.consider(self.sharing.total(scanned), cx.now());
        }
    }

    pub fn print(mut self, metrics: &Metrics, ran_for: Duration, dry_run: bool) {
        let seconds = ran_for.as_secs_f64();
        let mut text = if dry_run {
            format!(
                "hugepaged: dry run: would have promoted {} in {seconds:.1} s\n",
                Bytes(metrics.would_promote.get())
            )
        } else {
            let [promoted, added] =
                [&metrics.promoted, &metrics.added].map(|counter| Bytes(counter.get()));
            format!("hugepaged: promoted {promoted} in {seconds:.1} s, adding {added} of RSS\n")
        };
        match (metrics.demoted_bytes(), Bytes(metrics.would_free.get())) {
            (Bytes::ZERO, Bytes::ZERO) => {}
            (Bytes::ZERO, bloat) => {
                text += &format!("hugepaged: would have freed an estimated {bloat}\n")
            }
            (split, _) => {
                text +=
                    &format!("hugepaged: split {split}, freeing {}\n", Bytes(metrics.freed.get()))
            }
        }
        for (state, bytes) in self.snapshot.largest_states() {
            text += &format!("hugepaged: {bytes:>11} {}: {}\n", state.name(), state.meaning());
        }
        self.sink.write(&text);
    }
}
