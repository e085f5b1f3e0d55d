//! Matches processes against the rules on a thread of its own, as that costs the number of rules
//! times the length of the command lines.
//!
//! One batch is in flight at a time, so every rule_match is for the config that is in force when it
//! arrives, and a reload's batch misses no process.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use hugepaged_config::{Config, Scope, Verdict};
use hugepaged_kernel::Identity;
use hugepaged_policy::Event;
use hugepaged_types::{Bytes, ProcessId};

use crate::discovery::Description;
use crate::event_loop::{Daemon, Message};
use crate::process_table::RuleMatches;
use crate::worker::Worker;

/// Bounds the loop's work for one batch, and how long a reload waits for its turn.
const BATCH_PROCESSES: usize = 64;

/// A process as it was described at one time.
#[derive(Clone)]
pub struct Candidate {
    pub identity: Identity,
    pub scope: Scope,
    pub description: Arc<Description>,
}

pub enum Matched {
    Processes(Vec<(ProcessId, Candidate, Verdict)>),
    /// With a rule_match for every entry of the process table.
    Reload(Arc<Config>, RuleMatches),
}

pub struct Matcher {
    thread: Worker,
    is_busy: bool,
    /// The latest description of each process that awaits a rule_match. It is in `queue`, or in flight.
    pending: BTreeMap<ProcessId, Candidate>,
    queue: VecDeque<ProcessId>,
    /// Of pending processes that are not in the process table yet.
    sizes: BTreeMap<ProcessId, Bytes>,
    next_config: Option<Arc<Config>>,
}

impl Matcher {
    pub fn new(thread: Worker) -> Self {
        Self {
            thread,
            is_busy: false,
            pending: BTreeMap::new(),
            queue: VecDeque::new(),
            sizes: BTreeMap::new(),
            next_config: None,
        }
    }

    pub fn enqueue(&mut self, id: ProcessId, candidate: Candidate) {
        if self.pending.insert(id, candidate).is_none() {
            self.queue.push_back(id);
        }
    }

    pub fn forget(&mut self, id: ProcessId) {
        self.pending.remove(&id);
        self.sizes.remove(&id);
    }

    fn next_batch(&mut self) -> Vec<(ProcessId, Candidate)> {
        let ids = std::iter::from_fn(|| self.queue.pop_front());
        let living = ids.filter_map(|id| Some((id, self.pending.get(&id)?.clone())));
        living.take(BATCH_PROCESSES).collect()
    }

    /// Notes that `matched` has its rule_match. Returns false if the process has gone meanwhile.
    fn settle(&mut self, id: ProcessId, matched: &Candidate) -> bool {
        let Some(latest) = self.pending.get(&id) else { return false };
        if Arc::ptr_eq(&latest.description, &matched.description) {
            self.pending.remove(&id);
        } else {
            self.queue.push_back(id);
        }
        true
    }
}

impl Daemon {
    /// Has `config` take over once every entry has been matched against it.
    pub fn match_for_reload(&mut self, config: Config) {
        self.matcher.next_config = Some(Arc::new(config));
        self.match_next_batch();
    }

    pub fn match_next_batch(&mut self) {
        if self.matcher.is_busy {
            return;
        }
        if let Some(config) = self.matcher.next_config.take() {
            let members = self.processes.entries.iter();
            let batch: Vec<_> =
                members.map(|(&id, it)| (id, Arc::clone(&it.description), it.scope)).collect();
            self.run_matcher(move || {
                let rule_matches = batch
                    .into_iter()
                    .map(|(id, description, scope)| (id, config.judge(&description.info, scope)))
                    .collect();
                Matched::Reload(config, rule_matches)
            });
            return;
        }
        let (batch, config) = (self.matcher.next_batch(), Arc::clone(&self.config));
        if !batch.is_empty() {
            self.run_matcher(move || {
                let rule_matches = batch.into_iter().map(|(id, candidate)| {
                    let rule_match = config.judge(&candidate.description.info, candidate.scope);
                    (id, candidate, rule_match)
                });
                Matched::Processes(rule_matches.collect())
            });
        }
    }

    fn run_matcher(&mut self, batch: impl FnOnce() -> Matched + Send + 'static) {
        self.matcher.is_busy = true;
        let mailbox = self.mailbox.clone();
        self.matcher.thread.run(move || drop(mailbox.send(Message::Matched(batch()))));
    }

    pub fn take_matched(&mut self, matched: Matched) {
        match matched {
            Matched::Reload(config, rule_matches) => self.finish_reload(Ok((config, rule_matches))),
            Matched::Processes(batch) => {
                for (id, candidate, rule_match) in batch {
                    if self.matcher.settle(id, &candidate) {
                        self.enrol(id, candidate, rule_match);
                    }
                }
                self.focus_watchers();
            }
        }
        self.matcher.is_busy = false;
        self.match_next_batch();
    }

    fn enrol(&mut self, id: ProcessId, candidate: Candidate, rule_match: Verdict) {
        match self.processes.describe(id, candidate, rule_match) {
            Some(event) => self.step(event),
            None => self.record_renaming(id),
        }
        if let Some(resident) = self.matcher.sizes.remove(&id) {
            self.resize(id, resident);
        }
    }

    pub fn resize(&mut self, id: ProcessId, resident: Bytes) {
        if let Some(entry) = self.processes.entries.get_mut(&id) {
            entry.resident = resident;
            self.step(Event::Resized(id));
        } else if self.matcher.pending.contains_key(&id) {
            self.matcher.sizes.insert(id, resident);
        }
    }
}
