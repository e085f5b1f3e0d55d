//! What this machine is, and whether it can run a comparison. Nothing here changes it.

use std::{env, fs, path::PathBuf, thread};

use anyhow::{Context, Result, ensure};
use hugepaged_tests::harness::knows_collapse;
use nix::unistd::geteuid;
use procfs::{CpuInfo, Current, Meminfo};

use crate::size::HUGE_PAGE;

const THP: &str = "/sys/kernel/mm/transparent_hugepage";
/// Where a container sees its own limit, under cgroup v2 and v1.
const CONTAINER_LIMITS: [&str; 2] =
    ["/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"];

pub struct Host {
    cpu: String,
    kernel: String,
    thp_mode: Option<String>,
    knows_collapse: bool,
    is_root: bool,
}

impl Host {
    pub fn inspect() -> Result<Self> {
        let model = CpuInfo::current()
            .ok()
            .and_then(|info| info.model_name(0).map(str::to_owned))
            .unwrap_or_else(|| env::consts::ARCH.to_owned());
        let kernel = fs::read_to_string("/proc/sys/kernel/osrelease")
            .context("reading the kernel's version from /proc")?;
        let thp_choices = fs::read_to_string(format!("{THP}/enabled")).unwrap_or_default();
        Ok(Self {
            cpu: format!("{model}, {} CPUs", thread::available_parallelism()?),
            kernel: kernel.trim().to_owned(),
            thp_mode: selected_choice(&thp_choices).map(str::to_owned),
            knows_collapse: knows_collapse(),
            is_root: geteuid().is_root(),
        })
    }

    pub fn describe(&self) -> String {
        let thp_mode = self.thp_mode.as_deref().unwrap_or("absent");
        format!("{}; Linux {}; THP {thp_mode}", self.cpu, self.kernel)
    }

    /// Names everything that is missing at once.
    pub fn require(&self, with_daemon: bool) -> Result<()> {
        let mut needs = Vec::new();
        if with_daemon && !self.is_root {
            needs.push("root, to manage another process's memory: run it with sudo".to_owned());
        }
        if with_daemon && !self.knows_collapse {
            needs
                .push(format!("MADV_COLLAPSE, which came with Linux 6.1: this is {}", self.kernel));
        }
        match self.thp_mode.as_deref() {
            None => needs.push("a kernel built with CONFIG_TRANSPARENT_HUGEPAGE".to_owned()),
            Some("never") => needs.push(format!(
                "transparent huge pages, now set to `never`: echo madvise | sudo tee {THP}/enabled"
            )),
            Some(_) => {}
        }
        ensure!(needs.is_empty(), "this needs\n  {}", needs.join("\n  "));
        Ok(())
    }
}

/// `wanted`, or less on a machine where that would take over half of the free memory.
pub fn affordable_size(wanted: u64) -> Result<u64> {
    let memory = Meminfo::current()?;
    let available = CONTAINER_LIMITS
        .iter()
        .filter_map(|path| read_number(path))
        .fold(memory.mem_available.unwrap_or(memory.mem_free), u64::min);
    Ok(wanted.min((available / 2).next_multiple_of(HUGE_PAGE)))
}

/// What khugepaged has collapsed since boot, in all processes. MADV_COLLAPSE is not counted.
pub fn khugepaged_collapsed_bytes() -> Result<u64> {
    let path = format!("{THP}/khugepaged/pages_collapsed");
    Ok(read_number(&path).with_context(|| format!("reading {path}"))? * HUGE_PAGE)
}

/// Finds a binary of this project beside the running one.
pub fn sibling_executable(name: &str) -> Result<PathBuf> {
    let path = env::current_exe()?.with_file_name(name);
    ensure!(path.is_file(), "{} is missing: build it with `cargo build --release`", path.display());
    Ok(path)
}

fn read_number(path: &str) -> Option<u64> {
    fs::read_to_string(path).ok()?.trim().parse().ok()
}

fn selected_choice(choices: &str) -> Option<&str> {
    Some(choices.split_once('[')?.1.split_once(']')?.0)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn host(knows_collapse: bool, thp_choices: &str, is_root: bool) -> Host {
        Host {
            cpu: String::new(),
            kernel: "5.14.0-503.el9".to_owned(),
            knows_collapse,
            thp_mode: selected_choice(thp_choices).map(str::to_owned),
            is_root,
        }
    }

    #[test]
    fn every_missing_need_is_named() {
        let unfit = host(false, "always madvise [never]\n", false);
        let message = unfit.require(true).unwrap_err().to_string();
        for need in ["root", "Linux 6.1", "`never`"] {
            assert!(message.contains(need), "{message}");
        }
    }

    #[test]
    fn a_backport_under_an_old_version_is_accepted() {
        host(true, "[always] madvise never\n", true).require(true).unwrap();
    }

    #[test]
    fn baselines_need_only_huge_pages() {
        assert!(host(false, "[madvise]", false).require(false).is_ok());
        assert!(host(false, "", false).require(false).is_err());
    }
}
