//! The processes that the daemon knows: who they are, their verdicts and their handles.

use std::collections::BTreeMap;
use std::sync::{Arc, OnceLock};

use hugepaged_config::{Config, Scope, Verdict};
use hugepaged_kernel::host::{MemoryCgroup, MemoryHierarchy};
use hugepaged_kernel::{Backend, Cancel, Identity, Target};
use hugepaged_policy::{Event, GuestRefusal, Mode, ProcessSettings};
use hugepaged_recording::Sighting;
use hugepaged_types::{Bytes, DomainId, Failure, ProcessId, ReplicaRequest, Reply, Request};

use crate::discovery::Description;
use crate::matcher::Candidate;
use crate::monitor::Cgroups;

pub type Verdicts = Vec<(ProcessId, Verdict)>;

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

pub struct Member {
    pub description: Arc<Description>,
    pub verdict: Verdict,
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

impl Member {
    pub fn mode(&self) -> Mode {
        self.verdict.settings.mode
    }

    pub fn rule_name<'a>(&self, config: &'a Config) -> Option<&'a str> {
        Some(&config.rules.get(self.verdict.rule?)?.name)
    }

    pub fn sighting(&self, id: ProcessId) -> Sighting {
        Sighting {
            id,
            facts: self.description.facts.clone(),
            scope: self.scope,
            cgroups: self.cgroups.clone(),
        }
    }

    pub fn event(&self, id: ProcessId) -> Event {
        Event::Process {
            id,
            settings: self.verdict.settings.clone(),
            cgroups: self.cgroups.clone(),
        }
    }
}

#[derive(Default)]
pub struct Roster {
    pub members: BTreeMap<ProcessId, Member>,
    hierarchy: MemoryHierarchy,
    domains: BTreeMap<MemoryCgroup, DomainId>,
    domains_made: u64,
    /// A member has been removed since `cgroups_to_watch`.
    has_shrunk: bool,
}

impl Roster {
    pub fn new(hierarchy: MemoryHierarchy) -> Self {
        Self { hierarchy, ..Self::default() }
    }

    /// Adds or updates a member. Returns the event for the engine, if it needs one.
    pub fn describe(
        &mut self,
        id: ProcessId,
        Candidate { identity, scope, description }: Candidate,
        verdict: Verdict,
    ) -> Option<Event> {
        let lineage = self.hierarchy.lineage(&description.membership);
        let cgroups = lineage.into_iter().map(|cgroup| self.domain_of(cgroup)).collect();
        let Some(member) = self.members.get_mut(&id) else {
            let handle = Handle::new(identity);
            let member = Member {
                description,
                verdict,
                resident: Bytes::ZERO,
                handle,
                cancel: None,
                failure: None,
                guest_refusals: BTreeMap::new(),
                scope,
                cgroups,
            };
            return Some(self.members.entry(id).or_insert(member).event(id));
        };
        // A new title alone must not cancel work.
        let matters = member.verdict != verdict || member.cgroups != cgroups;
        (member.description, member.verdict, member.scope, member.cgroups) =
            (description, verdict, scope, cgroups);
        matters.then(|| member.event(id))
    }

    pub fn remove(&mut self, id: ProcessId) -> Option<Member> {
        self.has_shrunk = true;
        self.members.remove(&id)
    }

    pub fn has_shrunk(&self) -> bool {
        self.has_shrunk
    }

    pub fn count(&self, mode: Mode) -> u64 {
        self.members.values().filter(|member| member.mode() == mode).count() as u64
    }

    fn domain_of(&mut self, cgroup: MemoryCgroup) -> DomainId {
        *self.domains.entry(cgroup).or_insert_with(|| {
            self.domains_made += 1;
            DomainId(self.domains_made)
        })
    }

    /// Returns the settings of every member, and an event for each that is no longer ignored.
    pub fn replace_verdicts(
        &mut self,
        verdicts: Verdicts,
    ) -> (Vec<(ProcessId, ProcessSettings)>, Vec<Event>) {
        let mut returning = Vec::new();
        let settings = verdicts.into_iter().filter_map(|(id, verdict)| {
            let member = self.members.get_mut(&id)?;
            let was_ignored = member.mode() == Mode::Ignore;
            member.verdict = verdict;
            returning
                .extend((was_ignored && member.mode() != Mode::Ignore).then(|| member.event(id)));
            Some((id, member.verdict.settings.clone()))
        });
        (settings.collect(), returning)
    }

    /// The cgroups of managed processes and of `others`. Also forgets those that no member is in.
    pub fn cgroups_to_watch(&mut self, others: &[ProcessId]) -> Cgroups {
        self.has_shrunk = false;
        let mut is_watched = BTreeMap::<DomainId, bool>::new();
        for (id, member) in &self.members {
            for &domain in &member.cgroups {
                *is_watched.entry(domain).or_default() |=
                    member.mode() == Mode::Manage || others.contains(id);
            }
        }
        self.domains.retain(|_, domain| is_watched.contains_key(domain));
        let watched = self.domains.iter().filter(|(_, domain)| is_watched[domain]);
        watched.map(|(cgroup, &domain)| (domain, cgroup.clone())).collect()
    }
}
