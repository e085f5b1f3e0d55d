//! The processes that the daemon knows: who they are, their rule_matches and their handles.

pub mod matcher;

use std::collections::BTreeMap;
use std::sync::{Arc, OnceLock};

use hugepaged_config::{Config, Scope, Verdict};
use hugepaged_kernel::host::{MemoryCgroup, MemoryHierarchy};
use hugepaged_kernel::{Backend, Cancel, Identity, Target};
use hugepaged_policy::{Event, GuestRefusal, Mode, ProcessSettings};
use hugepaged_recording::Sighting;
use hugepaged_types::{Bytes, DomainId, Failure, ProcessId, ReplicaRequest, Reply, Request};

use crate::discovery::Description;
use crate::monitor::Cgroups;
use crate::process_table::matcher::Candidate;

pub type RuleMatches = Vec<(ProcessId, Verdict)>;

/// Opens its process at first use, on the worker's thread. An ignored process never is.
pub struct Handle {
    identity: Identity,
    target: OnceLock<Target>,
}

impl Handle {
    fn new(identity: Identity) -> Arc<Self> {
        Arc::new(Self { identity, target: OnceLock::new() })
    }

    /// Gives the process back to the host's settings, if we ever had it.
    pub fn release(&self, backend: &Backend) {
        if let Some(target) = self.target.get() {
            backend.execute(target, &Request::OverrideThp(Default::default()), &Cancel::default());
            if backend.can_replicate() {
                backend.execute(
                    target,
                    &Request::Replicate(ReplicaRequest::Stop),
                    &Cancel::default(),
                );
            }
        }
    }

    pub fn execute(&self, backend: &Backend, request: &Request, cancel: &Cancel) -> Reply {
        let target = match self.target.get() {
            Some(target) => Ok(target),
            None => Target::open(self.identity).map(|target| self.target.get_or_init(|| target)),
        };
        match target {
            Ok(target) => backend.execute(target, request, cancel),
            Err(error) => Reply::Failed(error.into()),
        }
    }
}

pub struct Entry {
    pub description: Arc<Description>,
    pub rule_match: Verdict,
    /// As discovery last saw it.
    pub resident: Bytes,
    pub handle: Arc<Handle>,
    /// Set while a request is outstanding.
    pub cancel: Option<Cancel>,
    /// Why the engine takes it for unreachable, if it does.
    pub failure: Option<Failure>,
    pub guest_refusals: BTreeMap<GuestRefusal, u64>,
    pub scope: Scope,
    cgroups: Vec<DomainId>,
}

impl Entry {
    pub fn mode(&self) -> Mode {
        self.rule_match.settings.mode
    }

    pub fn rule_name<'a>(&self, config: &'a Config) -> Option<&'a str> {
        Some(&config.rules.get(self.rule_match.rule?)?.name)
    }

    pub fn sighting(&self, id: ProcessId) -> Sighting {
        Sighting {
            id,
            facts: self.description.info.clone(),
            scope: self.scope,
            cgroups: self.cgroups.clone(),
        }
    }

    pub fn event(&self, id: ProcessId) -> Event {
        Event::Process {
            id,
            settings: self.rule_match.settings.clone(),
            cgroups: self.cgroups.clone(),
        }
    }
}

#[derive(Default)]
pub struct ProcessTable {
    pub entries: BTreeMap<ProcessId, Entry>,
    hierarchy: MemoryHierarchy,
    domains: BTreeMap<MemoryCgroup, DomainId>,
    domains_made: u64,
    /// A entry has been removed since `cgroups_to_watch`.
    has_shrunk: bool,
}

impl ProcessTable {
    pub fn new(hierarchy: MemoryHierarchy) -> Self {
        Self { hierarchy, ..Self::default() }
    }

    /// Adds or updates a entry. Returns the event for the engine, if it needs one.
    pub fn describe(
        &mut self,
        id: ProcessId,
        Candidate { identity, scope, description }: Candidate,
        rule_match: Verdict,
    ) -> Option<Event> {
        let lineage = self.hierarchy.lineage(&description.membership);
        let cgroups = lineage.into_iter().map(|cgroup| self.domain_of(cgroup)).collect();
        let Some(entry) = self.entries.get_mut(&id) else {
            let handle = Handle::new(identity);
            let entry = Entry {
                description,
                rule_match,
                resident: Bytes::ZERO,
                handle,
                cancel: None,
                failure: None,
                guest_refusals: BTreeMap::new(),
                scope,
                cgroups,
            };
            return Some(self.entries.entry(id).or_insert(entry).event(id));
        };
        // A new title alone must not cancel work.
        let matters = entry.rule_match != rule_match || entry.cgroups != cgroups;
        (entry.description, entry.rule_match, entry.scope, entry.cgroups) =
            (description, rule_match, scope, cgroups);
        matters.then(|| entry.event(id))
    }

    pub fn remove(&mut self, id: ProcessId) -> Option<Entry> {
        self.has_shrunk = true;
        self.entries.remove(&id)
    }

    pub fn has_shrunk(&self) -> bool {
        self.has_shrunk
    }

    pub fn count(&self, mode: Mode) -> u64 {
        self.entries.values().filter(|entry| entry.mode() == mode).count() as u64
    }

    fn domain_of(&mut self, cgroup: MemoryCgroup) -> DomainId {
        *self.domains.entry(cgroup).or_insert_with(|| {
            self.domains_made += 1;
            DomainId(self.domains_made)
        })
    }

    /// Returns the settings of every entry, and an event for each that is no longer ignored.
    pub fn replace_rule_matches(
        &mut self,
        rule_matches: RuleMatches,
    ) -> (Vec<(ProcessId, ProcessSettings)>, Vec<Event>) {
        let mut returning = Vec::new();
        let settings = rule_matches.into_iter().filter_map(|(id, rule_match)| {
            let entry = self.entries.get_mut(&id)?;
            let was_ignored = entry.mode() == Mode::Ignore;
            entry.rule_match = rule_match;
            returning
                .extend((was_ignored && entry.mode() != Mode::Ignore).then(|| entry.event(id)));
            Some((id, entry.rule_match.settings.clone()))
        });
        (settings.collect(), returning)
    }

    /// The cgroups of managed processes and of `others`. Also forgets those that no entry is in.
    pub fn cgroups_to_watch(&mut self, others: &[ProcessId]) -> Cgroups {
        self.has_shrunk = false;
        let mut is_watched = BTreeMap::<DomainId, bool>::new();
        for (id, entry) in &self.entries {
            for &domain in &entry.cgroups {
                *is_watched.entry(domain).or_default() |=
                    entry.mode() == Mode::Manage || others.contains(id);
            }
        }
        self.domains.retain(|_, domain| is_watched.contains_key(domain));
        let watched = self.domains.iter().filter(|(_, domain)| is_watched[domain]);
        watched.map(|(cgroup, &domain)| (domain, cgroup.clone())).collect()
    }
}
