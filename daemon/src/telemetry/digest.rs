//! The service's log lines about its work: at most one a minute for each unit that it worked on.

use std::collections::BTreeMap;
use std::mem;
use std::time::{Duration, Instant};

use hugepaged_api::Text;
use hugepaged_policy::Action;
use hugepaged_types::{Bytes, Named};

use super::action_log::{ActionRecord, DONE};

/// The first line waits this long, so that it covers a whole burst of work.
const DELAY: Duration = Duration::from_secs(5);
const INTERVAL: Duration = Duration::from_secs(60);

#[derive(Default)]
struct Work {
    promoted: Bytes,
    split: Bytes,
    rss_change: i64,
}

#[derive(Default)]
pub struct Digest {
    /// The work not logged yet, by unit or pod and by rule.
    work: BTreeMap<(Option<Text>, String), Work>,
    due: Option<Instant>,
}

impl Digest {
    pub fn add(&mut self, record: &ActionRecord, workload: Option<String>, rule: &str) {
        let promotes = record.action == Action::Promote.name();
        if record.outcome != DONE || !(promotes || record.action == Action::Demote.name()) {
            return;
        }
        if self.work.is_empty() {
            self.due = self.due.max(Some(Instant::now() + DELAY));
        }
        let work = self.work.entry((workload.map(Text::from), rule.into())).or_default();
        if promotes {
            work.promoted += record.bytes;
        } else {
            work.split += record.bytes;
        }
        work.rss_change += record.rss_change;
    }

    pub fn log_if_due(&mut self) {
        if self.work.is_empty() || self.due > Some(Instant::now()) {
            return;
        }
        self.due = Some(Instant::now() + INTERVAL);
        for ((workload, rule), Work { promoted, split, rss_change }) in mem::take(&mut self.work) {
            tracing::info!(
                event = "work",
                unit = workload.as_ref().map(tracing::field::display),
                rule = Some(rule).filter(|rule| !rule.is_empty()),
                promoted_bytes = promoted.0,
                split_bytes = split.0,
                rss_change_bytes = rss_change,
                "{}: promoted {promoted}, split {split}",
                workload.as_ref().unwrap_or(&"outside any unit".into())
            );
        }
    }
}
