//! What the kernel and the CPU allow, by the daemon's own probes.

use hugepaged_config::Config;
use hugepaged_kernel::{Backend, Probe, SamplerKind, host};
use hugepaged_types::{Named, SamplerChoice, WalkUnit};
use nix::unistd::Uid;

use super::findings::Findings;
use super::findings::Level::{Note, Problem, Warning};
use super::root::Root;

const UNSET_SAMPLER: &str = "unless you meant that, set sampling.sampler = \"auto\"";

/// Returns whether sampling makes pages look unused to reclaim.
pub(super) fn check(root: &Root<'_>, config: &Config, findings: &mut Findings) -> bool {
    let release = root.text("proc/sys/kernel/osrelease").unwrap_or_default();
    if let Err(error) = host::require_supported(root.0, std::env::consts::ARCH) {
        let found = error.to_string();
        let advice = "use a distribution's kernel for x86-64";
        findings.add(Problem, "kernel", found, advice);
        return false;
    }
    findings.ok("kernel", format!("Linux {release}, with 2 MiB transparent huge pages"));
    if !Uid::effective().is_root() {
        let found = "without root, promotion, sampling and the PMU cannot be tried";
        findings.add(Warning, "privileges", found, "run this with sudo");
        return false;
    }
    // An inherited PR_SET_THP_DISABLE would fail the probes, and says nothing about a service.
    let _ = nix::sys::prctl::set_thp_disable(false);
    match Backend::probe(&config.mechanisms) {
        Ok(backend) => {
            check_paging(&backend, findings);
            check_sampling(&backend, config, findings);
            check_shim(root, &backend, config, findings);
            backend.sampler() == SamplerKind::Bpf
        }
        Err(error) => {
            let found = error.to_string();
            let advice = "mount /proc, from a kernel with CONFIG_PROC_PAGE_MONITOR";
            findings.add(Problem, "kernel", found, advice);
            false
        }
    }
}

fn check_paging(backend: &Backend, findings: &mut Findings) {
    if let Some(cause) = backend.probes.failure(Probe::Promote) {
        let advice =
            "use Linux 6.1 or later; in a container, grant CAP_SYS_NICE and CAP_SYS_PTRACE";
        return findings.add(Problem, "promotion", cause, advice);
    }
    findings.ok("promotion", "hot memory can be put on huge pages");
    match backend.probes.failure(Probe::FreeZeroPages) {
        None => findings.ok("recovery", "splitting a huge page frees its zeroes"),
        Some(cause) => findings.add(
            Warning,
            "recovery",
            format!("bloat cannot be recovered: {cause}"),
            "use Linux 6.12 or later, or keep min_resident high",
        ),
    }
    match backend.probes.failure(Probe::Prefault) {
        None => findings.ok("growth", "a heap that grows densely gets huge pages at first touch"),
        Some(cause) => findings.add(
            Note,
            "growth",
            format!("new memory gets huge pages only once it has proved hot: {cause}"),
            "for short jobs, set GLIBC_TUNABLES=glibc.malloc.hugetlb=1",
        ),
    }
}

/// A sampler that the config names passes over the better ones, and over the shim.
fn chosen_sampler(config: &Config) -> Option<String> {
    let sampler = config.mechanisms.sampler;
    (sampler != SamplerChoice::Auto).then(|| format!("sampling.sampler is {}", sampler.name()))
}

fn check_sampling(backend: &Backend, config: &Config, findings: &mut Findings) {
    let failure =
        |probe: Probe| Some(format!("{}: {}", probe.name(), backend.probes.failure(probe)?));
    let causes = [Probe::Bpf, Probe::PageIdle].map(failure);
    let advice = match causes {
        [None, None] => UNSET_SAMPLER,
        _ => "use a kernel with CONFIG_DEBUG_INFO_BTF, and without lockdown=confidentiality",
    };
    let causes = chosen_sampler(config).into_iter().chain(causes.into_iter().flatten());
    let causes = causes.collect::<Vec<_>>().join("; ");
    match backend.sampler() {
        SamplerKind::Residency => findings.add(
            Warning,
            "sampling",
            format!("hot and cold memory look alike ({causes})"),
            advice,
        ),
        SamplerKind::PageIdle => findings.add(
            Note,
            "sampling",
            format!("by page_idle, which costs more than BPF ({causes})"),
            advice,
        ),
        sampler => findings
            .ok("sampling", format!("hot and cold memory are told apart, by {}", sampler.name())),
    }
    match backend.walk_unit() {
        Some(WalkUnit::Cycles) => {
            findings.ok("overhead", "the PMU measures the cycles of page walks")
        }
        Some(WalkUnit::Walks) => findings.ok("overhead", "the PMU counts page walks"),
        None if !config.mechanisms.use_pmu => {
            findings.ok("overhead", "the PMU is left to others, as overhead.use_pmu says")
        }
        None => findings.add(
            Note,
            "overhead",
            format!(
                "the cost of page walks is not measured: {}",
                backend.probes.failure(Probe::Pmu).unwrap_or_default()
            ),
            "in a virtual machine, pass the PMU through; on a new CPU, set overhead.walk_events",
        ),
    }
}

fn check_shim(root: &Root<'_>, backend: &Backend, config: &Config, findings: &mut Findings) {
    let is_wanted = config.settings.gigantic.enabled || config.settings.coalesce.enabled;
    if let Some(cause) = backend.probes.failure(Probe::Shim) {
        let advice = "build the kernel and hugepaged from the same release";
        findings.add(Warning, "shim", cause, advice);
    } else if let Some(choice) = chosen_sampler(config)
        && root.0.join("dev/mmshim").exists()
    {
        let found = format!("the kernel is patched, but {choice}, which selects the stock backend");
        findings.add(if is_wanted { Warning } else { Note }, "shim", found, UNSET_SAMPLER);
    } else if !backend.features.can_override_thp {
        let found = "this kernel is not patched, so there are no 1 GiB pages, pre-zeroing, coalescing or moving page tables";
        let advice = "if you want those, install the patched kernel";
        findings.add(if is_wanted { Warning } else { Note }, "shim", found, advice);
    } else {
        check_layers(backend, config, findings);
    }
}

fn check_layers(backend: &Backend, config: &Config, findings: &mut Findings) {
    let names = |is_present: bool| {
        let layers = backend.shim_layers().into_iter().filter(|layer| layer.1 == is_present);
        Vec::from_iter(layers.map(|(name, _)| name)).join(", ")
    };
    let (present, missing) = (names(true), names(false));
    if missing.is_empty() {
        return findings.ok("shim", format!("the patched kernel, with every layer: {present}"));
    }
    let (settings, features) = (&config.settings, &backend.features);
    let is_wanted = (settings.gigantic.enabled && !features.has_gigantic_pages)
        || (settings.coalesce.enabled && !features.can_move);
    findings.add(
        if is_wanted { Warning } else { Note },
        "shim",
        format!("the patched kernel, with the layers {present}, and without {missing}"),
        "if you want one, set its CONFIG_MMSHIM_ option; gigantic also needs the CPU flag pdpe1gb",
    );
}
