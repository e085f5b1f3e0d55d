//! Gives a wide process a replica of its page tables on each of its nodes or, in a guest that is
//! shown none, for each group of vCPUs (section 3.3 of vMitosis).

mod balance;
pub(crate) mod grouping;
mod groups;
mod replicator;
mod state;
mod wish;

use hugepaged_types::{Bytes, ProcessId, ReplicaLayout, ReplicaRequest, Reply, ScanResult};

pub use balance::ReplicaUpkeep;
pub(crate) use groups::Groups;
pub use groups::VcpuGroup;
pub(crate) use replicator::Replicator;
pub use state::ReplicaState;
pub(crate) use wish::bar;

use crate::guards::Conditions;
use crate::process::Process;
use crate::{Command, Engine, GroupSource, Notice, Time};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ReplicaChange {
    Made,
    /// Also in a dry run.
    Refused(ReplicaState),
    Dropped(ReplicaState),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ReplicaReport {
    pub state: ReplicaState,
    pub layout: Option<ReplicaLayout>,
    /// Of all its replicas together.
    pub size: Bytes,
    pub limit_of_each: Bytes,
}

pub(crate) fn due(process: &Process, conditions: &Conditions) -> Option<Time> {
    Some(process.replicator.as_ref()?.next(process, conditions)?.0)
}

/// The order that is due, if one is.
pub(crate) fn order(process: &mut Process, conditions: &Conditions) -> Option<ReplicaRequest> {
    let replicator = process.replicator.as_ref()?;
    let (_, order) = replicator.next(process, conditions).filter(|it| it.0 <= conditions.now)?;
    let verdict = replicator.verdict(process, conditions);
    process.replicator.as_mut()?.doom(verdict);
    Some(order)
}

impl Engine {
    /// `Off` also where the config's choice has no effect.
    pub fn group_source(&self) -> GroupSource {
        self.conditions.group_source()
    }

    /// By number. Empty unless this is a guest that has grouped its vCPUs.
    pub fn vcpu_groups(&self) -> &[VcpuGroup] {
        self.conditions.groups.all()
    }

    pub(crate) fn note_for_replicas(&mut self, id: ProcessId, scan: &ScanResult) {
        let Self { conditions, processes, commands, .. } = self;
        let Some(process) = processes.get_mut(&id) else { return };
        if !process.settings.replicates_tables && !process.is_replicated() {
            return process.replicator = None;
        }
        let mut replicator = process.replicator.take().unwrap_or_default();
        replicator.note(scan, conditions.now);
        let is_chosen = matches!(replicator.wish(process, conditions), Err(ReplicaState::DryRun));
        if replicator.is_newly_chosen(is_chosen) {
            let change = ReplicaChange::Refused(ReplicaState::DryRun);
            commands.push(Command::Emit(Notice::Replicas {
                process: id,
                change,
                size: Bytes::ZERO,
            }));
        }
        process.replicator = Some(replicator);
    }

    pub(crate) fn take_replicas(&mut self, id: ProcessId, order: &ReplicaRequest, reply: &Reply) {
        let Self { conditions, processes, commands, physical, .. } = self;
        let Some(process) = processes.get_mut(&id) else { return };
        let Some(mut replicator) = process.replicator.take() else { return };
        let census = if let Reply::Replicas(census) = reply { Some(census) } else { None };
        let notices = replicator.take(id, order, census, process, conditions);
        process.replicator = Some(replicator);
        commands.extend(notices.into_iter().map(Command::Emit));
        if !conditions.groups.all().is_empty() {
            physical.check_table_pool(conditions.now);
        }
    }

    /// Memory or the groups have changed.
    pub(crate) fn review_replicas(&mut self) {
        if self.conditions.host.can_replicate {
            let concerned = self.processes.iter().filter(|(_, it)| it.replicator.is_some());
            let ids: Vec<_> = concerned.map(|(&id, _)| id).collect();
            ids.into_iter().for_each(|id| self.set_timer(id));
        }
    }
}
