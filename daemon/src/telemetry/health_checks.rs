//! The checks that raise and clear health conditions.

use std::path::Path;

use hugepaged_kernel::host::ThpMode;
use hugepaged_kernel::{Probe, SamplerKind};
use hugepaged_policy::{FaultChoice, GroupSource, Hypervisor, Mode};
use hugepaged_types::{Failure, FrameReply, Named};

use crate::context::Context;
use crate::health::{Health, HealthCondition};

pub fn host(health: &mut Health, cx: &Context, clearing_is_harmful: bool) {
    let message = if cx.backend.is_stock() {
        "the host is swapping, so sampling waits: it would send hot pages to swap"
    } else {
        "the host is swapping, so shared memory and files are not sampled: that would send hot pages to swap"
    };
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
    let is_managed = |id| cx.entry(id).is_some_and(|entry| entry.mode() == Mode::Manage);
    let of_objects = cx.objects.iter().filter(|&(id, _)| is_managed(id)).map(|(_, it)| &it.failure);
    let mut failures =
        cx.processes.in_mode(Mode::Manage).map(|(_, it)| &it.failure).chain(of_objects);
    let unreachable = failures.find_map(|failure| match failure.as_ref()? {
        // The lack of root has been reported already.
        Failure::Denied if !cx.backend.features.can_promote && !cx.dry_run => None,
        Failure::Denied => {
            Some("access is denied; this needs root (CAP_SYS_PTRACE and CAP_SYS_NICE), and no seccomp or security profile in the way")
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
    let missing =
        |probe: Probe| Some(format!("{}: {}", probe.name(), cx.backend.probes.failure(probe)?));
    let cannot_promote = if cx.dry_run { None } else { missing(Probe::Promote) };
    // Lesser gaps do not matter to a daemon that cannot promote.
    let lesser = |probe| if cannot_promote.is_none() { missing(probe) } else { None };
    let (overhead, sampler) = match cx.backend.sampler() {
        SamplerKind::Residency => {
            ("is unknown", "residency alone, so hot and cold memory look alike")
        }
        other => ("is estimated", other.name()),
    };
    let mut warn = |condition, cause: Option<String>, effect: &str| {
        health.set(condition, cause.map(|cause| format!("{cause}; {effect}")));
    };
    let cannot = |cause: Option<String>| cause.map(|cause| format!("cannot {cause}"));
    let samplers = [Probe::Bpf, Probe::PageIdle].into_iter().filter_map(lesser);
    let samplers = samplers.reduce(|first, second| format!("{first}; {second}"));
    warn(HealthCondition::NoPmu, lesser(Probe::Pmu), &format!("MMU overhead {overhead}"));
    warn(
        HealthCondition::CannotFree,
        cannot(missing(Probe::FreeZeroPages)),
        "bloat is not recovered",
    );
    warn(
        HealthCondition::ShimUnusable,
        lesser(Probe::Shim),
        "the patched kernel's features are off",
    );
    warn(HealthCondition::SamplerFallback, samplers, &format!("sampling falls back to {sampler}"));
    warn(HealthCondition::CannotPromote, cannot(cannot_promote), "processes are only observed");
    if !is_service && !Path::new("/proc/thread-self/children").exists() {
        let message = "the kernel lacks CONFIG_PROC_CHILDREN, so descendants are not managed";
        health.set(HealthCondition::NoChildrenLists, Some(message.into()));
    }
}

/// Warns of config keys that have no effect on this kernel, or none until a restart.
pub fn config(health: &mut Health, cx: &Context) {
    let Context { config, backend, .. } = cx;
    let (settings, kernel) = (&config.settings, backend.features);
    let mut keys = config.keys_without_effect();
    let mut needs =
        |is_set: bool, is_met: bool, key| keys.extend((is_set && !is_met).then_some(key));
    let sets_faults = match settings.promotion.fault {
        FaultChoice::Auto => false,
        // On a stock kernel, this stops prefaulting.
        FaultChoice::Base => !kernel.can_prefault,
        FaultChoice::Huge | FaultChoice::Gigantic => true,
    };
    needs(sets_faults, kernel.can_override_thp, "promotion.fault without the patched kernel");
    let key =
        "gigantic.enabled without the patched kernel's gigantic layer and a CPU with 1 GiB pages";
    needs(settings.gigantic.enabled, kernel.has_gigantic_pages, key);
    let key = "coalesce.enabled without the patched kernel's coalesce layer";
    needs(settings.coalesce.enabled, kernel.can_move, key);
    let key = "page_tables.replicate without the patched kernel's replicas layer";
    needs(config.replicates_tables(), kernel.can_replicate, key);
    let key = "page_tables.pool without the patched kernel's table_pool layer";
    needs(config.pools_tables(), kernel.can_pool_tables, key);
    let key = "guests.trade without the patched kernel's guests layer";
    needs(settings.guests.trade, kernel.has_guest_calls, key);
    let Hypervisor { trade, zero_free, vcpu_groups } = settings.hypervisor;
    let key = "hypervisor.trade without the patched kernel's guests layer";
    needs(trade, kernel.has_guest_calls, key);
    let key = "hypervisor.zero_free without the patched kernel's guests layer, or with free pages poisoned";
    needs(zero_free, kernel.can_zero_free_pages, key);
    let key = "hypervisor.vcpu_groups in a guest that is shown several nodes";
    needs(vcpu_groups != GroupSource::Off, !backend.has_several_nodes(), key);
    let message = format!("these config keys have no effect: {}", keys.join(", "));
    health.set(HealthCondition::KeysWithoutEffect, (!keys.is_empty()).then_some(message));
    let message =
        "the sampler or the PMU events have changed, which takes effect at the next start";
    let has_changed = config.mechanisms != backend.options;
    health.set(HealthCondition::RestartNeeded, has_changed.then(|| message.into()));
}
