//! The guards that apply to a whole process, for every policy.

use hugepaged_types::{Bytes, NodeSet, Share};

use crate::backoff::Backoff;
use crate::headroom::{Allowance, Headroom};
use crate::ledger::Ledger;
use crate::policies::{self, Policy};
use crate::process::Process;
use crate::rate::Rate;
use crate::regions::Criteria;
use crate::replicas::Groups;
use crate::sampling::Depth;
use crate::tables::Leave;
use crate::{FaultChoice, GroupSource, Host, Mode, Pause, Settings, State, Time};

/// What is the same for all processes.
#[derive(Debug, Default)]
pub(crate) struct Conditions {
    pub now: Time,
    pub settings: Settings,
    pub host: Host,
    pub pause: Pause,
    pub headroom: Headroom,
    pub rate: Rate,
    pub zeroing_rate: Rate,
    pub coalescing_rate: Rate,
    pub table_rate: Rate,
    pub fragmentation: Backoff,
    /// Some process's MMU overhead is known well enough to rank by.
    pub has_overhead_signal: bool,
    /// Some process waits for a spent budget.
    pub is_contended: bool,
    /// Where the pool of page tables has blocks.
    pub pool_nodes: NodeSet,
    pub groups: Groups,
    /// The pool has blocks for each group below this number.
    pub stocked_groups: usize,
}

impl Conditions {
    pub fn policy(&self) -> Option<&'static dyn Policy> {
        policies::select(self.settings.promotion.policy, self.has_overhead_signal)
    }

    pub fn configure(&mut self, settings: Settings) {
        self.rate.set(settings.promotion.bytes_per_second);
        self.zeroing_rate.set(settings.promotion.zeroed_per_second);
        self.coalescing_rate.set(settings.coalesce.bytes_per_second);
        self.table_rate.set(settings.page_tables.bytes_per_second);
        if settings.hypervisor.vcpu_groups != self.settings.hypervisor.vcpu_groups {
            self.groups = Groups::default();
        }
        self.settings = settings;
    }

    /// Takes copying from the rate that all policies share.
    pub fn spend_rate(&mut self, copied: Bytes) {
        self.rate.spend(copied, self.now);
    }

    pub fn is_acting(&self) -> bool {
        !self.settings.dry_run && self.pause == Pause::No
    }

    pub fn builds_gigantic(&self) -> bool {
        self.settings.gigantic.enabled && self.host.has_gigantic_pages
    }

    pub fn coalesces(&self, process: &Process) -> bool {
        self.settings.coalesce.enabled
            && self.host.can_move
            && process.is_managed()
            && !(self.settings.dry_run || process.footprint.real_time)
    }

    pub fn leave_for_tables(&self, process: &Process) -> Leave {
        let may_move = self.is_acting() && self.may_demote(process);
        Leave {
            migrate: may_move && self.settings.page_tables.migrate,
            pool: (may_move && process.governed.pools_tables).then_some(self.pool_nodes),
        }
    }

    /// Replicas come only while memory is plentiful, and stay until some is wanted back.
    pub fn has_room_for_replicas(&self, process: &Process, is_replicated: bool) -> bool {
        if is_replicated {
            self.headroom.wanted_back(&process.cgroups, &self.settings.bloat) == Bytes::ZERO
        } else {
            !self.headroom.is_scarce(&process.cgroups, &self.settings.bloat)
        }
    }

    /// Groups stand in for nodes, so a guest that is shown several has none.
    pub fn group_source(&self) -> GroupSource {
        if self.host.can_replicate && !self.host.can_migrate_tables {
            self.settings.hypervisor.vcpu_groups
        } else {
            GroupSource::Off
        }
    }

    pub fn trades(&self) -> bool {
        self.settings.hypervisor.trade && self.host.has_guest_calls
    }

    pub fn allows_gigantic(&self) -> bool {
        self.settings.gigantic.enabled || self.settings.promotion.fault == FaultChoice::Gigantic
    }

    /// How much bloat is wanted back from the process.
    pub fn wanted_back(&self, process: &Process) -> Bytes {
        if process.growth.owes_bloat(self.now) {
            return Bytes::UNLIMITED;
        }
        self.headroom.wanted_back(&process.cgroups, &self.settings.bloat)
    }

    fn recovers_from(&self, process: &Process) -> bool {
        self.host.splitting_frees && self.wanted_back(process) > Bytes::ZERO
    }

    /// A reason to promote none of the process's memory, nor to touch its accessed bits.
    pub fn exclusion(&self, process: &Process) -> Option<State> {
        if process.settings.left_alone { Some(State::LeftAlone) } else { self.opt_out(process) }
    }

    /// The exclusions that even an operator's order respects.
    pub fn opt_out(&self, process: &Process) -> Option<State> {
        if process.footprint.thp_disabled {
            Some(State::ThpDisabled)
        } else if process.footprint.real_time {
            Some(State::RealTime)
        } else if process.footprint.is_unadvisable {
            Some(State::MainThreadExited)
        } else if self.host.thp_never && !self.settings.promotion.override_never {
            Some(State::ThpNever)
        } else {
            None
        }
    }

    /// A reason not to promote the process that does not depend on memory or budgets.
    pub fn inaction(&self, process: &Process) -> Option<State> {
        if let Some(exclusion) = self.exclusion(process) {
            Some(exclusion)
        } else if process.settings.mode == Mode::Observe {
            Some(State::Observed)
        } else if self.pause != Pause::No {
            Some(State::Paused)
        } else if process.unreachable || !(self.host.can_promote || self.settings.dry_run) {
            Some(State::Unavailable)
        } else if self.policy().is_none() {
            Some(State::PolicyOff)
        } else {
            None
        }
    }

    /// Whether huge pages may be taken from the process. What bars promotion mostly does not bar that.
    pub fn may_demote(&self, process: &Process) -> bool {
        process.is_managed()
            && self.pause == Pause::No
            && self.host.can_promote
            && !(process.unreachable || process.is_stuck(self.now))
            && !(process.footprint.real_time || process.footprint.is_unadvisable)
    }

    /// The same, and not only in a dry run's imagination.
    pub fn splits(&self, process: &Process) -> bool {
        self.may_demote(process) && !self.settings.dry_run
    }

    /// Whether filled holes can be taken back from it.
    pub fn gives_back(&self, process: &Process) -> bool {
        self.splits(process) && self.host.splitting_frees
    }

    /// Whether clearing its accessed bits would send its hot pages to swap.
    pub fn clearing_is_harmful(&self, process: &Process) -> bool {
        self.host.clearing_is_harmful
            || (self.host.clearing_deactivates && self.headroom.may_be_swapping(&process.cgroups))
    }

    pub fn sampling_depth(&self, process: &Process) -> Depth {
        match self.inaction(process) {
            _ if self.clearing_is_harmful(process) || self.pause != Pause::No => Depth::ScanOnly,
            None => Depth::Full,
            Some(State::Observed | State::PolicyOff) => Depth::RandomShare,
            Some(_) => Depth::ScanOnly,
        }
    }

    /// What the process lacks for one more huge page, whoever asks for it.
    pub fn shortage(&self, process: &Process, ledger: &Ledger) -> Option<State> {
        if let Err(reason) = self.headroom.allowance(&process.cgroups, &self.settings.bloat) {
            Some(reason)
        } else if process.cgroup_full.holds(self.now) {
            Some(State::MemoryPressure)
        } else if self.fragmentation.holds(self.now) {
            Some(State::Fragmented)
        } else {
            ledger.spent_budget(process)
        }
    }

    /// Why the process's queued regions must wait, if they must.
    pub fn hold(&self, process: &Process, ledger: &Ledger) -> Option<State> {
        if let Some(reason) = self.inaction(process) {
            return Some(reason);
        }
        let shortage = self.shortage(process, ledger);
        if process.is_stuck(self.now) {
            Some(State::Stuck)
        } else if !process.meter.has_tried() && self.sampling_depth(process) == Depth::Full {
            // Once it is huge, what it would suffer without that can no longer be seen.
            Some(State::Measuring)
        } else if !matches!(shortage, None | Some(State::Budget | State::RuleBudget)) {
            shortage
        } else {
            match self.deference(process, ledger) {
                Some(State::Budget) => shortage.or(Some(State::Budget)),
                other => other.or(shortage),
            }
        }
    }

    /// Why it must leave huge pages to others, if it must.
    pub fn deference(&self, process: &Process, ledger: &Ledger) -> Option<State> {
        if self.gains_too_little(process, ledger) {
            Some(State::LowOverhead)
        } else {
            (self.now < process.yields_until).then_some(State::Budget)
        }
    }

    /// Readings are noisy, so a process that has reached `min_overhead` keeps it down to half.
    pub fn min_overhead(&self, process: &Process) -> Share {
        let configured = self.settings.promotion.min_overhead;
        if process.has_min_overhead { Share(configured.0 / 2) } else { configured }
    }

    fn gains_too_little(&self, process: &Process, ledger: &Ledger) -> bool {
        let min_overhead = self.min_overhead(process);
        self.policy()
            .is_some_and(|policy| !policy.gains_enough(process.meter.overhead(), min_overhead))
            && (ledger.is_scarce(process)
                || self.headroom.is_scarce(&process.cgroups, &self.settings.bloat))
            && ledger.below_guarantee(process).0 == 0
    }

    pub fn criteria(&self, process: &Process) -> Criteria {
        let mut allowance = Allowance { bytes: process.room_for_holes(), reason: State::AddedRss };
        // With no headroom at all, `shortage` stops the whole process.
        if let Ok(room) = self.headroom.allowance(&process.cgroups, &self.settings.bloat) {
            allowance.tighten(room.bytes, room.reason);
        }
        Criteria {
            now: self.now,
            min_resident: process.settings.min_resident.of_region().max(1),
            needs_heat: self.policy().is_none_or(Policy::needs_heat),
            dry_run: self.settings.dry_run,
            may_reclaim: self.settings.promotion.reclaim
                && !self.headroom.is_scarce(&process.cgroups, &self.settings.bloat),
            watch_huge: process.is_managed() && (self.is_contended || self.recovers_from(process)),
            prove_huge: self.builds_gigantic() && process.ranges.has_unmapped(),
            keeps_holes: process.guest.is_some(),
            allowance,
        }
    }
}
