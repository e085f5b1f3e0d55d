//! The guards that apply to a whole process.

use hugepaged_types::{ObjectKind, PAGES_PER_REGION};

use super::budgets::Budgets;
use super::requester::{Requester, Waiver};
use crate::model::{Allowance, Criteria};
use crate::policies::Policy;
use crate::prelude::*;

/// How far a process's accessed bits may be disturbed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum SamplingDepth {
    ScanOnly,
    RandomShare,
    Full,
}

impl HostState {
    /// Why the process gets no huge page for this requester just now, if it does not.
    pub fn blocked_reason(
        &self,
        who: Requester,
        process: &ProcessState,
        budgets: &Budgets,
    ) -> Option<State> {
        if let Some(reason) = self.inactive_reason_for(who, process) {
            return Some(reason);
        }
        if process.is_stuck(self.now) && !who.waives(Waiver::Stuck) {
            return Some(State::Stuck);
        }
        let shortage = self.shortage(who, process, budgets);
        if who.waives(Waiver::Ranking) {
            shortage
        } else if process.mmu.readings == 0 && self.sampling_depth(process) == SamplingDepth::Full {
            // Once the process is on huge pages, its overhead on base pages cannot be measured.
            Some(State::Measuring)
        } else if !matches!(shortage, None | Some(State::Budget | State::RuleBudget)) {
            shortage
        } else {
            match self.yield_reason(process, budgets) {
                Some(State::Budget) => shortage.or(Some(State::Budget)),
                other => other.or(shortage),
            }
        }
    }

    /// Why the policy leaves the process alone, whatever memory and budgets there are.
    pub fn inactive_reason(&self, process: &ProcessState) -> Option<State> {
        self.inactive_reason_for(Requester::Policy, process)
    }

    fn inactive_reason_for(&self, who: Requester, process: &ProcessState) -> Option<State> {
        let heeds_mode = !who.waives(Waiver::Mode);
        let exclusion = if heeds_mode { self.exclusion(process) } else { self.opt_out(process) };
        let is_dry_run = self.settings.dry_run || who.is_rehearsal();
        if exclusion.is_some() {
            exclusion
        } else if heeds_mode && process.settings.mode == Mode::Observe {
            Some(State::Observed)
        } else if self.is_paused() {
            Some(State::Paused)
        } else if process.unreachable || !(self.kernel.can_promote || is_dry_run) {
            Some(State::Unavailable)
        } else if self.policy().is_none() && !who.waives(Waiver::PolicyOff) {
            Some(State::PolicyOff)
        } else {
            None
        }
    }

    /// Why none of the process's memory is promoted, nor are its accessed bits touched.
    pub fn exclusion(&self, process: &ProcessState) -> Option<State> {
        if process.settings.left_alone { Some(State::LeftAlone) } else { self.opt_out(process) }
    }

    /// The exclusions that hold for an operator's job too.
    fn opt_out(&self, process: &ProcessState) -> Option<State> {
        if process.footprint.thp_disabled {
            Some(State::ThpDisabled)
        } else if let Some(reason) = untouchable_reason(process) {
            Some(reason)
        } else if self.kernel.thp_never && !self.settings.promotion.override_never {
            Some(State::ThpNever)
        } else {
            None
        }
    }

    /// What the process lacks for one more huge page: memory, a free huge page, or budget.
    pub fn shortage(
        &self,
        who: Requester,
        process: &ProcessState,
        budgets: &Budgets,
    ) -> Option<State> {
        if let Err(reason) = self.headroom.allowance(&process.cgroups, &self.settings.bloat) {
            Some(reason)
        } else if process.cgroup_full.is_waiting(self.now) {
            Some(State::MemoryPressure)
        } else if self.fragmentation.is_waiting(self.now) && !who.waives(Waiver::Fragmentation) {
            Some(State::Fragmented)
        } else {
            budgets.spent_budget(process)
        }
    }

    /// Why the process must leave huge pages to others, if it must.
    pub fn yield_reason(&self, process: &ProcessState, budgets: &Budgets) -> Option<State> {
        if self.gains_too_little(process, budgets) || self.costs_too_much(process, budgets) {
            Some(State::LowOverhead)
        } else {
            (self.now < process.yields_until).then_some(State::Budget)
        }
    }

    /// Readings are noisy, so a process that has reached `min_overhead` keeps it down to half.
    pub fn min_overhead(&self, process: &ProcessState) -> Share {
        let configured = self.settings.promotion.min_overhead;
        if process.mmu.has_min_overhead { Share(configured.0 / 2) } else { configured }
    }

    fn gains_too_little(&self, process: &ProcessState, budgets: &Budgets) -> bool {
        let min_overhead = self.min_overhead(process);
        self.policy().is_some_and(|policy| !policy.gains_enough(process.mmu.overhead, min_overhead))
            && (budgets.is_scarce(process) || self.is_memory_scarce(process))
            && budgets.below_guarantee(process) == Bytes::ZERO
    }

    /// An object outlives its mappers, so their age says nothing about what it will gain. Nor is a
    /// collapse weighed where 1 GiB pages are asked for, which cost far more.
    fn costs_too_much(&self, process: &ProcessState, budgets: &Budgets) -> bool {
        process.payoff.is_overdrawn(process.footprint.cpu_time, self.now)
            && !(process.id.is_object()
                || self.settings.dry_run
                || self.builds_gigantic_for(process))
            && self.policy().is_some_and(Policy::needs_heat)
            && self.settings.promotion.min_overhead > Share::NONE
            && budgets.below_guarantee(process) == Bytes::ZERO
    }

    /// Whether the host or one of the process's cgroups stalls, or is above the low watermark.
    pub fn is_memory_scarce(&self, process: &ProcessState) -> bool {
        self.headroom.is_scarce(&process.cgroups, &self.settings.bloat)
    }

    /// Whether the host or one of the process's cgroups is in bloat recovery.
    pub fn is_under_pressure(&self, process: &ProcessState) -> bool {
        self.headroom.wanted_back(&process.cgroups, &self.settings.bloat) > Bytes::ZERO
    }

    /// How much bloat is wanted back from the process.
    pub fn wanted_back(&self, process: &ProcessState) -> Bytes {
        if process.id.is_object() {
            // A split frees none of its pages.
            Bytes::ZERO
        } else if process.growth.owes_bloat(self.now) {
            Bytes::UNLIMITED
        } else {
            self.headroom.wanted_back(&process.cgroups, &self.settings.bloat)
        }
    }

    /// Whether a task may read the process's page tables.
    pub fn may_inspect(&self, process: &ProcessState) -> bool {
        !self.is_paused() && !process.unreachable
    }

    /// Whether the daemon may by itself split or move the process's pages, or would in a dry run.
    /// Most reasons against promotion are none against that.
    pub fn may_split(&self, process: &ProcessState) -> bool {
        process.is_managed()
            && self.may_inspect(process)
            && self.kernel.can_promote
            && !process.is_stuck(self.now)
            && untouchable_reason(process).is_none()
    }

    /// As [`Self::may_split`], and this is no dry run.
    pub fn splits(&self, process: &ProcessState) -> bool {
        self.may_split(process) && !self.settings.dry_run
    }

    pub fn coalesces(&self, process: &ProcessState) -> bool {
        self.settings.coalesce.enabled
            && self.kernel.can_move
            && process.is_managed()
            && !(self.settings.dry_run || process.footprint.real_time)
    }

    /// Replicas are made only while memory is plentiful, and stay until some is wanted back.
    pub fn has_room_for_replicas(&self, process: &ProcessState, is_replicated: bool) -> bool {
        if is_replicated {
            !self.is_under_pressure(process)
        } else {
            !self.is_memory_scarce(process)
        }
    }

    /// Whether clearing the process's accessed bits would have reclaim take its hot pages.
    pub fn clearing_is_harmful(&self, process: &ProcessState) -> bool {
        if self.kernel.has_shim() && !process.id.is_object() {
            return false;
        }
        let is_exposed = || match process.footprint.object {
            Some(ObjectKind::File) => self.headroom.is_reclaiming(&process.cgroups),
            _ => self.headroom.may_be_swapping(&process.cgroups),
        };
        self.kernel.clearing_is_harmful || (self.kernel.clearing_deactivates && is_exposed())
    }

    pub fn sampling_depth(&self, process: &ProcessState) -> SamplingDepth {
        if self.clearing_is_harmful(process) || self.is_paused() || process.is_racing() {
            return SamplingDepth::ScanOnly;
        }
        match self.inactive_reason(process) {
            None => SamplingDepth::Full,
            Some(State::Observed | State::PolicyOff) => SamplingDepth::RandomShare,
            Some(_) => SamplingDepth::ScanOnly,
        }
    }

    /// The conditions that the process's regions are judged under.
    pub fn criteria(&self, process: &ProcessState) -> Criteria {
        let mut allowance = Allowance { bytes: process.room_for_holes(), reason: State::AddedRss };
        // With no headroom at all, `shortage` stops the whole process.
        if let Ok(room) = self.headroom.allowance(&process.cgroups, &self.settings.bloat) {
            allowance.tighten(room.bytes, room.reason);
        }
        let min_resident = match process.footprint.object {
            None => process.settings.min_resident.of_region().max(1),
            // Only its owner can punch a hole again, so none is filled.
            Some(ObjectKind::SharedMemory) => PAGES_PER_REGION,
            // A scan counts the mapped pages. The backend refuses unless the rest are cached.
            Some(ObjectKind::File) => {
                allowance.bytes = Bytes::UNLIMITED;
                1
            }
        };
        let is_recovering = self.kernel.splitting_frees && self.wanted_back(process) > Bytes::ZERO;
        Criteria {
            now: self.now,
            min_resident,
            needs_heat: process.footprint.object == Some(ObjectKind::File)
                || self.policy().is_none_or(Policy::needs_heat),
            dry_run: self.settings.dry_run,
            may_reclaim: self.settings.promotion.reclaim && !self.is_memory_scarce(process),
            watch_huge: process.is_managed() && (self.is_contended || is_recovering),
            prove_huge: self.builds_gigantic_for(process) && process.gigabytes.has_unmapped(),
            is_guest: process.guest.is_some(),
            allowance,
        }
    }
}

/// Why nobody may change the process's pages in either direction.
pub(super) fn untouchable_reason(process: &ProcessState) -> Option<State> {
    if process.footprint.real_time {
        Some(State::RealTime)
    } else {
        process.footprint.is_unadvisable.then_some(State::MainThreadExited)
    }
}
