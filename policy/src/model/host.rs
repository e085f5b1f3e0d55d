//! What is the same for all processes.

use std::time::Duration;

use hugepaged_types::{Bytes, NodeSet};

use super::cpu_budget::CpuBudget;
use super::headroom::Headroom;
use super::process::ProcessState;
use super::vcpu_groups::VcpuGroups;
use crate::interface::{FaultChoice, GroupSource, Host, Pause, Settings};
use crate::time::{Backoff, Rate, Time};

#[derive(Debug, Default)]
pub(crate) struct HostState {
    pub now: Time,
    pub settings: Settings,
    pub kernel: Host,
    pub pause: Pause,
    /// What a page walk takes on this host. Only forecasts use it.
    pub walk_time: Option<std::time::Duration>,
    pub cpu: CpuBudget,
    pub headroom: Headroom,
    /// The copying for promotions and evacuations, whoever asks for it.
    pub rate: Rate,
    pub zeroing_rate: Rate,
    pub coalescing_rate: Rate,
    pub table_rate: Rate,
    /// The kernel found no free huge page.
    pub fragmentation: Backoff,
    /// Some process's MMU overhead is known well enough to rank by.
    pub has_overhead_signal: bool,
    /// Some process waits for a spent budget.
    pub is_contended: bool,
    /// The nodes where the pool of page tables has blocks.
    pub pool_nodes: NodeSet,
    pub groups: VcpuGroups,
    /// The pool has blocks for each group below this number.
    pub pooled_groups: usize,
}

impl HostState {
    pub fn configure(&mut self, settings: Settings) {
        self.cpu.set(settings.sampling.max_cpu);
        self.rate.set(settings.promotion.bytes_per_second);
        self.zeroing_rate.set(settings.promotion.zeroed_per_second);
        self.coalescing_rate.set(settings.coalesce.bytes_per_second);
        self.table_rate.set(settings.page_tables.bytes_per_second);
        if settings.hypervisor.vcpu_groups != self.settings.hypervisor.vcpu_groups {
            self.groups = VcpuGroups::default();
        }
        self.settings = settings;
    }

    pub fn spend_rate(&mut self, copied: Bytes) {
        self.rate.spend(copied, self.now);
    }

    pub fn is_paused(&self) -> bool {
        self.pause != Pause::No
    }

    pub fn is_acting(&self) -> bool {
        !self.settings.dry_run && !self.is_paused()
    }

    /// The time between two scans of the process while it does not change.
    pub fn steady_interval(&self, process: &ProcessState) -> Duration {
        self.settings.sampling.steady_interval.max(self.cpu.crowded_interval(process.is_idle))
    }

    pub fn builds_gigantic(&self) -> bool {
        self.settings.gigantic.enabled && self.kernel.has_gigantic_pages
    }

    pub fn builds_gigantic_for(&self, process: &ProcessState) -> bool {
        self.builds_gigantic() && self.allows_gigantic(process)
    }

    pub fn allows_gigantic(&self, process: &ProcessState) -> bool {
        let Settings { gigantic, promotion, guests, .. } = &self.settings;
        (gigantic.enabled || promotion.fault == FaultChoice::Gigantic)
            && (process.guest.is_none() || guests.gigantic)
    }

    /// Groups stand in for nodes, so a guest that is shown several nodes has none.
    pub fn group_source(&self) -> GroupSource {
        if self.kernel.can_replicate && !self.kernel.can_migrate_tables {
            self.settings.hypervisor.vcpu_groups
        } else {
            GroupSource::Off
        }
    }

    /// Whether this guest asks its host to exchange blocks rather than copy them.
    pub fn trades(&self) -> bool {
        self.settings.hypervisor.trade && self.kernel.has_guest_calls
    }
}
