//! Other software that decides about huge pages, or that resets the settings for them.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use super::findings::Findings;
use super::findings::Level::{Note, Warning};
use super::root::Root;

/// Each tuner's process name, what it does, and what to do about that.
const DAEMONS: [(&str, &str, &str); 3] = [
    (
        "tuned",
        "many of its profiles set the THP mode",
        "use a profile with transparent_hugepages=madvise under [vm]",
    ),
    (
        "numad",
        "it moves memory between nodes, and retunes khugepaged",
        "start it with -H 10000, or use the kernel's NUMA balancing",
    ),
    (
        "ksmtuned",
        "it switches KSM on when memory is short, which splits huge pages",
        "stop it, unless this host overcommits guests",
    ),
];
/// Where a setting is made at boot.
const BOOT_FOLDERS: [&str; 4] =
    ["etc/systemd/system", "etc/tmpfiles.d", "etc/sysfs.d", "etc/init.d"];
const BOOT_FILES: [&str; 3] = ["proc/cmdline", "etc/rc.local", "etc/sysfs.conf"];

pub(super) fn check(root: &Root<'_>, findings: &mut Findings) {
    let before = findings.findings.len();
    let names: BTreeSet<_> =
        root.list("proc").iter().filter_map(|process| root.text(process.join("comm"))).collect();
    for (name, effect, advice) in DAEMONS.into_iter().filter(|(name, ..)| names.contains(*name)) {
        findings.add(Warning, "tuners", format!("{name} runs: {effect}"), advice);
    }
    check_damon(root, findings);
    let files = BOOT_FOLDERS
        .iter()
        .flat_map(|folder| root.list(folder))
        .chain(BOOT_FILES.map(PathBuf::from));
    for file in files {
        if let Some(mode) = root.text(&file).as_deref().and_then(thp_mode_set_by) {
            let found = format!("/{} sets THP to {mode} at boot", file.display());
            findings.add(Warning, "tuners", found, "have it say madvise");
        }
    }
    if findings.findings.len() == before {
        findings.ok("tuners", "no other was found");
    }
}

fn thp_mode_set_by(text: &str) -> Option<&'static str> {
    let mut lines = text.lines().filter(|line| !line.trim_start().starts_with(['#', ';']));
    lines.find_map(|line| {
        ["never", "always"].into_iter().find(|mode| {
            line.contains(&format!("transparent_hugepage={mode}"))
                || (line.contains("transparent_hugepage/enabled") && line.contains(mode))
        })
    })
}

fn check_damon(root: &Root<'_>, findings: &mut Findings) {
    let is_on = |kdamond: &&PathBuf| root.text(kdamond.join("state")).as_deref() == Some("on");
    for kdamond in root.list("sys/kernel/mm/damon/admin/kdamonds").iter().filter(is_on) {
        let schemes = root
            .list(kdamond.join("contexts"))
            .into_iter()
            .flat_map(|context| root.list(context.join("schemes")));
        let mut actions = schemes.filter_map(|scheme| root.text(scheme.join("action")));
        let advice =
            format!("if it covers managed processes, echo off > /{}/state", kdamond.display());
        match actions.find(|action| action.ends_with("hugepage") || action == "collapse") {
            Some(action) => {
                findings.add(Warning, "tuners", format!("a DAMON scheme applies {action}"), advice)
            }
            None => findings.add(
                Note,
                "tuners",
                "DAMON clears accessed bits too, so some hot pages may be missed",
                advice,
            ),
        }
    }
    for module in ["damon_reclaim", "damon_lru_sort"] {
        let switch = Path::new("sys/module").join(module).join("parameters/enabled");
        if root.text(&switch).as_deref() == Some("Y") {
            let found =
                format!("{module} goes by accessed bits, which hugepaged's sampling clears");
            let advice = format!("if hot memory gets paged out, echo N > /{}", switch.display());
            findings.add(Note, "tuners", found, advice);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::doctor::on_fixture;

    #[test]
    fn daemons_schemes_and_boot_scripts_are_named() {
        let found = on_fixture(
            &[
                ("proc/7/comm", "tuned\n"),
                ("proc/8/comm", "tunedly\n"),
                ("proc/cmdline", "quiet transparent_hugepage=madvise always"),
                ("sys/kernel/mm/damon/admin/kdamonds/0/state", "on"),
                ("sys/kernel/mm/damon/admin/kdamonds/0/contexts/0/schemes/1/action", "nohugepage"),
                ("sys/kernel/mm/damon/admin/kdamonds/1/state", "off"),
                ("etc/rc.local", "# echo never > /sys/kernel/mm/transparent_hugepage/enabled"),
                (
                    "etc/systemd/system/no-thp.service",
                    "ExecStart=sh -c 'echo never >/sys/kernel/mm/transparent_hugepage/enabled'",
                ),
            ],
            check,
        );
        let expected = ["tuned runs", "applies nohugepage", "no-thp.service sets THP to never"];
        assert_eq!(found.len(), expected.len(), "{found:?}");
        assert!(
            found.iter().zip(expected).all(|((.., text), words)| text.contains(words)),
            "{found:?}"
        );
    }
}
