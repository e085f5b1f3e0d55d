//! The checks that raise and clear health conditions.

use std::path::Path;

use hugepaged_kernel::host::ThpMode;
use hugepaged_policy::{FaultChoice, GroupSource, Mode};
use hugepaged_types::{Failure, FrameReply};

use crate::context::Context;
use crate::health::{Health, HealthCondition};

pub fn host(health: &mut Health, cx: &Context, clearing_is_harmful: bool) {
    let message = "the host is swapping, so sampling waits: it would send hot pages to swap";
    health.set(HealthCondition::Swapping, clearing_is_harmful.then(|| message.into()));
    let message = "the host's THP mode is never, so nothing is promoted; promotion.override_never overrides it";
    let is_blocked =
        cx.host_thp == Some(ThpMode::Never) && !cx.config.settings.promotion.override_never;
    health.set(HealthCondition::ThpNever, is_blocked.then(|| message.into()));
}

pub fn limits(health: &mut Health, unreadable: Option<String>) {
    let message = unreadable.map(|cause| {
        format!("cannot read the memory limit of {cause}; there, only regions with no holes are promoted")
    });
    health.set(HealthCondition::LimitUnreadable, message);
}

pub fn frames(health: &mut Health, reply: &FrameReply) {
    let cause = match reply {
        FrameReply::Failed(Failure::Other(cause)) => Some(cause.as_str()),
        FrameReply::Failed(_) => Some("access is denied"),
        _ => None,
    };
    let message = cause.map(|cause| format!("cannot work on physical memory: {cause}"));
    health.set(HealthCondition::Frames, message);
}

pub fn processes(health: &mut Health, cx: &Context) {
    let report = cx.engine.report();
    let mut managed = cx.processes.in_mode(Mode::Manage);
    let unreachable = managed.find_map(|(_, entry)| match entry.failure.as_ref()? {
        // The lack of root has been reported already.
        Failure::Denied if !cx.backend.can_promote() && !cx.dry_run => None,
        Failure::Denied => {
            Some("access is denied; this needs root (CAP_SYS_PTRACE and CAP_SYS_NICE)")
        }
        Failure::Other(cause) => Some(cause.as_str()),
        Failure::Gone => None,
    });
    let message = unreachable.map(|cause| format!("cannot access a managed process: {cause}"));
    health.set(HealthCondition::Unreachable, message);
    let stuck = report.stuck_processes();
    let message =
        format!("a kernel call hangs, on {stuck} of the processes; the others are still served");
    health.set(HealthCondition::Stuck, (stuck > 0).then_some(message));
    if !report.is_fragmented() {
        health.set(HealthCondition::Fragmented, None);
    }
}

/// Warns of what the backend lacks. This runs once, at startup.
pub fn capabilities(health: &mut Health, cx: &Context, is_service: bool) {
    let missing = |names: &[&str]| {
        let capabilities = cx.backend.capabilities().iter().filter(|c| names.contains(&c.name));
        let causes: Vec<_> = capabilities
            .filter_map(|c| Some(format!("{}: {}", c.name, c.missing.as_ref()?)))
            .collect();
        (!causes.is_empty()).then(|| causes.join("; "))
    };
    let cannot_promote = if cx.dry_run { None } else { missing(&["promote"]) };
    // Lesser gaps do not matter to a daemon that cannot promote.
    let lesser = |names: &[&str]| if cannot_promote.is_none() { missing(names) } else { None };
    let (overhead, sampler) = match cx.backend.sampler() {
        "residency" => ("is unknown", "residency alone, so hot and cold memory look alike"),
        other => ("is estimated", other),
    };
    let message = lesser(&["pmu"]).map(|cause| format!("{cause}; MMU overhead {overhead}"));
    health.set(HealthCondition::NoPmu, message);
    let message = missing(&["free zero pages"])
        .map(|cause| format!("cannot {cause}; bloat is not recovered"));
    health.set(HealthCondition::CannotFree, message);
    let message =
        lesser(&["shim"]).map(|cause| format!("{cause}; the patched kernel's features are off"));
    health.set(HealthCondition::ShimUnusable, message);
    let message = lesser(&["bpf", "page_idle"])
        .map(|causes| format!("{causes}; sampling falls back to {sampler}"));
    health.set(HealthCondition::SamplerFallback, message);
    let message =
        cannot_promote.map(|cause| format!("cannot {cause}; processes are only observed"));
    health.set(HealthCondition::CannotPromote, message);
    if !is_service && !Path::new("/proc/thread-self/children").exists() {
        let message = "the kernel lacks CONFIG_PROC_CHILDREN, so descendants are not managed";
        health.set(HealthCondition::NoChildrenLists, Some(message.into()));
    }
}

/// Warns of config keys that have no effect on this kernel, or none until a restart.
pub fn config(health: &mut Health, cx: &Context) {
    let Context { config, backend, .. } = cx;
    let settings = &config.settings;
    let mut keys = config.keys_without_effect();
    let needs = [
        (
            settings.promotion.fault != FaultChoice::Auto && !backend.can_override_thp(),
            "promotion.fault without the patched kernel",
        ),
        (
            settings.gigantic.enabled && !backend.has_gigantic_pages(),
            "gigantic.enabled without the patched kernel and a CPU with 1 GiB pages",
        ),
        (
            settings.coalesce.enabled && !backend.can_move(),
            "coalesce.enabled without the patched kernel",
        ),
        (
            config.replicates_tables() && !backend.can_replicate(),
            if backend.has_guest_calls() {
                "page_tables.replicate outside virtual machines, with this kernel's older patch"
            } else {
                "page_tables.replicate without the patched kernel"
            },
        ),
        (
            config.pools_tables() && !backend.can_pool_tables(),
            "page_tables.pool without the patched kernel",
        ),
        (
            settings.guests.trade && !backend.has_guest_calls(),
            "guests.trade without the patched kernel",
        ),
        (
            settings.hypervisor.trade && !backend.has_guest_calls(),
            "hypervisor.trade without the patched kernel",
        ),
        (
            settings.hypervisor.zero_free && !backend.can_zero_free_pages(),
            "hypervisor.zero_free without the patched kernel, or with free pages poisoned",
        ),
        (
            settings.hypervisor.vcpu_groups != GroupSource::Off && backend.has_several_nodes(),
            "hypervisor.vcpu_groups in a guest that is shown several nodes",
        ),
    ];
    keys.extend(needs.into_iter().filter_map(|(is_unmet, key)| is_unmet.then_some(key)));
    let message = format!("these config keys have no effect: {}", keys.join(", "));
    health.set(HealthCondition::KeysWithoutEffect, (!keys.is_empty()).then_some(message));
    let message =
        "the sampler or the PMU events have changed, which takes effect at the next start";
    let has_changed = config.mechanisms != cx.probed_with;
    health.set(HealthCondition::RestartNeeded, has_changed.then(|| message.into()));
}
