//! Settings that work against the daemon.

use hugepaged_config::{Config, SERVICE_CONFIG, Source};
use hugepaged_kernel::host::ThpMode;
use hugepaged_policy::Mode;
use hugepaged_types::Bytes;

use super::findings::Findings;
use super::findings::Level::{Note, Problem, Warning};
use super::root::Root;

pub(super) const THP: &str = "sys/kernel/mm/transparent_hugepage";

pub(super) fn check_config(root: &Root<'_>, findings: &mut Findings) -> Config {
    let source =
        Source { file: root.0.join(SERVICE_CONFIG.trim_start_matches('/')), may_be_missing: true };
    match source.load() {
        Ok(config) if config.defaults.mode == Mode::Manage || !config.rules.is_empty() => {
            findings
                .ok("config", format!("{SERVICE_CONFIG} is valid; rules: {}", config.rules.len()));
            config
        }
        Ok(config) => {
            let advice = format!("see `hugepagectl report`, then add a rule to {SERVICE_CONFIG}");
            findings.add(Note, "config", "the service manages no process", advice);
            config
        }
        Err(error) => {
            let found = error.to_string();
            let advice = "correct that: the service will not start with it";
            findings.add(Problem, "config", found, advice);
            Config::default()
        }
    }
}

pub(super) fn check(
    root: &Root<'_>,
    config: &Config,
    clearing_deactivates: bool,
    findings: &mut Findings,
) {
    check_thp(root, config, findings);
    check_memory(root, config, clearing_deactivates, findings);
    if root.number("proc/sys/kernel/yama/ptrace_scope") == Some(3) {
        let found =
            "kernel.yama.ptrace_scope is 3, so not even root may look for zeroes in a process";
        findings.add(Warning, "ptrace", found, "set it to 2 or less, which takes a reboot");
    }
    if !root.0.join("proc/pressure/memory").exists() {
        let found = "without PSI, only the watermarks start bloat recovery";
        let advice = "boot with psi=1";
        findings.add(Note, "pressure", found, advice);
    }
}

fn check_thp(root: &Root<'_>, config: &Config, findings: &mut Findings) {
    let has_own_mode = root
        .choice(format!("{THP}/hugepages-2048kB/enabled"))
        .is_some_and(|mode| mode != "inherit");
    let to_madvise = format!(
        "echo madvise > /{THP}/{}enabled",
        if has_own_mode { "hugepages-2048kB/" } else { "" }
    );
    let mode = ThpMode::read(root.0).ok();
    match mode {
        Some(ThpMode::Madvise) => {
            findings.ok("thp", "madvise, which leaves the choice to hugepaged")
        }
        Some(ThpMode::Always) => {
            let found = "always: the kernel gives huge pages to all memory, hot or not, past our budgets and guards";
            findings.add(Warning, "thp", found, to_madvise)
        }
        Some(ThpMode::Never) if config.settings.promotion.override_never => {
            findings.ok("thp", "never, which the config overrides")
        }
        Some(ThpMode::Never) => findings.add(
            Problem,
            "thp",
            "never, so nothing is promoted",
            to_madvise + ", or set promotion.override_never",
        ),
        None => {}
    }
    if root.choice(format!("{THP}/defrag")).as_deref() == Some("always") {
        let found = "always: a huge fault stalls to compact memory";
        let advice = format!("echo madvise > /{THP}/defrag");
        findings.add(Warning, "defrag", found, advice);
    }
    let khugepaged = |name| root.number(format!("{THP}/khugepaged/{name}"));
    if let (Some(ThpMode::Always), Some(holes @ 52..)) = (mode, khugepaged("max_ptes_none")) {
        let found = format!(
            "it fills up to {holes} of a region's 512 pages with zeroes, which undoes bloat recovery"
        );
        let advice = format!("echo 0 > /{THP}/khugepaged/max_ptes_none");
        findings.add(Warning, "khugepaged", found, advice);
    }
    if let (Some(pages), Some(sleep)) =
        (khugepaged("pages_to_scan"), khugepaged("scan_sleep_millisecs"))
        && pages / sleep.max(1) >= 40
    {
        let found = format!(
            "it scans {pages} pages every {sleep} ms, and so takes free huge pages for cold memory"
        );
        let advice = "go back to pages_to_scan=4096 and scan_sleep_millisecs=10000";
        findings.add(Warning, "khugepaged", found, advice);
    }
    for folder in root.list(THP).iter().filter(|folder| !folder.ends_with("hugepages-2048kB")) {
        if root.choice(folder.join("enabled")).as_deref() == Some("always") {
            let path = folder.join("enabled");
            let found = format!(
                "/{} says always; hugepaged counts such pages as 4 KiB ones and cannot recover their bloat",
                path.display()
            );
            findings.add(Note, "mthp", found, "nothing, unless memory is tight");
        }
    }
}

fn check_memory(
    root: &Root<'_>,
    config: &Config,
    clearing_deactivates: bool,
    findings: &mut Findings,
) {
    for pool in root.list("sys/kernel/mm/hugepages") {
        let [free, promised] = ["free_hugepages", "resv_hugepages"]
            .map(|name| root.number(pool.join(name)).unwrap_or(0));
        let name = pool.to_string_lossy();
        let kib =
            name.rsplit('-').next().and_then(|size| size.strip_suffix("kB")?.parse::<u64>().ok());
        if free > promised {
            let unused = Bytes(Bytes::kib(kib.unwrap_or(0)).0.saturating_mul(free - promised));
            let found = format!("{unused} lie unused in a hugetlb pool, out of every other use");
            let advice = format!("if no program needs them, lower /{name}/nr_hugepages");
            findings.add(Warning, "hugetlb", found, advice);
        }
    }
    if root.number("sys/kernel/mm/ksm/run") == Some(1) {
        let found = "KSM splits the huge pages of programs that opt in to it, and merged regions are not promoted";
        let advice = "where speed matters more than memory, have that program opt out";
        findings.add(Note, "ksm", found, advice);
    }
    if root.number("proc/sys/vm/zone_reclaim_mode") > Some(0) {
        let found = "a promotion may evict memory while another node has some free";
        let advice = "sysctl vm.zone_reclaim_mode=0";
        findings.add(Warning, "zone reclaim", found, advice);
    }
    // That compaction undoes coalescing, so there it is best left off.
    if root.number("proc/sys/vm/compaction_proactiveness") == Some(0)
        && !config.settings.coalesce.enabled
    {
        let found = "nothing is compacted ahead of need, so promotions back off sooner";
        let advice = "sysctl vm.compaction_proactiveness=20";
        findings.add(Note, "compaction", found, advice);
    }
    if clearing_deactivates
        && root.text("proc/swaps").is_some_and(|swaps| swaps.lines().count() > 1)
    {
        let found = "sampling waits whenever the host is swapping";
        let advice =
            "nothing, unless it swaps all the time; then set sampling.sampler = \"page_idle\"";
        findings.add(Note, "swap", found, advice);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::doctor::on_fixture;

    const GOOD: [(&str, &str); 9] = [
        ("THP/enabled", "always [madvise] never"),
        ("THP/defrag", "always [madvise] never"),
        ("THP/khugepaged/max_ptes_none", "511"),
        ("THP/khugepaged/pages_to_scan", "4096"),
        ("THP/khugepaged/scan_sleep_millisecs", "10000"),
        ("sys/kernel/mm/hugepages/hugepages-2048kB/resv_hugepages", "2"),
        ("proc/pressure/memory", ""),
        ("proc/swaps", "Filename"),
        ("etc/hugepaged/config.toml", "defaults.mode = 'manage'"),
    ];

    #[test]
    fn each_bad_setting_is_found_and_a_good_host_has_none() {
        let examine = |root: &Root<'_>, findings: &mut Findings| {
            let config = check_config(root, findings);
            check(root, &config, true, findings)
        };
        assert_eq!(on_fixture(&GOOD, examine), []);
        for (file, text, expected, words) in [
            ("THP/enabled", "[never]", &[("thp", Problem)][..], "nothing is promoted"),
            ("THP/enabled", "[always]", &[("thp", Warning), ("khugepaged", Warning)], "hot or not"),
            ("THP/hugepages-2048kB/enabled", "[never]", &[("thp", Problem)], "never"),
            ("THP/hugepages-64kB/enabled", "[always]", &[("mthp", Note)], "64kB"),
            ("THP/defrag", "[always] defer", &[("defrag", Warning)], "stalls"),
            ("THP/khugepaged/scan_sleep_millisecs", "0", &[("khugepaged", Warning)], "0 ms"),
            (
                "sys/kernel/mm/hugepages/hugepages-2048kB/free_hugepages",
                "7",
                &[("hugetlb", Warning)],
                "10",
            ),
            ("sys/kernel/mm/ksm/run", "1", &[("ksm", Note)], "KSM"),
            ("proc/sys/vm/zone_reclaim_mode", "1", &[("zone reclaim", Warning)], "evict"),
            ("proc/sys/vm/compaction_proactiveness", "0", &[("compaction", Note)], "ahead"),
            ("proc/sys/kernel/yama/ptrace_scope", "3", &[("ptrace", Warning)], "yama"),
            ("proc/swaps", "Filename\n/swap", &[("swap", Note)], "swapping"),
            ("etc/hugepaged/conf.d/a.toml", "\nrule = 1", &[("config", Problem)], "a.toml:2"),
        ] {
            let found = on_fixture(&[&GOOD[..], &[(file, text)]].concat(), examine);
            assert!(
                found.iter().map(|&(topic, level, _)| (topic, level)).eq(expected.iter().copied()),
                "{file}: {found:?}"
            );
            assert!(found[0].2.contains(words), "{found:?}");
        }
    }

    #[test]
    fn background_compaction_may_be_off_on_a_host_that_coalesces() {
        let config = Config::parse("test", "coalesce.enabled = true").unwrap();
        let files = [("proc/sys/vm/compaction_proactiveness", "0")];
        let found =
            on_fixture(&files, |root, findings| check_memory(root, &config, true, findings));
        assert_eq!(found, []);
    }
}
