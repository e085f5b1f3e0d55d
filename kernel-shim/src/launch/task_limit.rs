//! Keeps the daemon's threads from using up the command's limits on tasks: a cgroup's `pids.max`,
//! and `RLIMIT_NPROC`.

use std::fs::{self, File};
use std::io::Write;
use std::path::{Path, PathBuf};

use nix::errno::Errno;
use nix::sys::resource::{RLIM_INFINITY, Resource, getrlimit, setrlimit};
use procfs::process::Process;

/// The daemon leaves a cgroup that has room for fewer tasks, if it may. systemd gives every unit a
/// wider limit by default, and there the daemon stays, to be accounted and stopped with the unit.
const MIN_FREE_PIDS: u64 = 1024;
/// The daemon shares a limit only if the command can still start this many tasks.
const LEFT_FOR_COMMAND: u64 = 32;

/// Runs before the daemon is forked. Either this call or that fork fails with `EAGAIN` if the
/// daemon would leave the command too few tasks.
pub(super) fn reserve_tasks(daemon_tasks: u64) -> nix::Result<()> {
    let needed = daemon_tasks + LEFT_FOR_COMMAND;
    let lineage = pids_cgroups().unwrap_or_default();
    if let Some(outermost) = lineage.iter().rposition(|cgroup| free_pids(cgroup) < MIN_FREE_PIDS) {
        // In cgroup v2, a cgroup that hands controllers to its children takes no process.
        let has_left = lineage[outermost + 1..].iter().any(|cgroup| enter(cgroup).is_ok());
        if !has_left && lineage.iter().any(|cgroup| free_pids(cgroup) < needed) {
            return Err(Errno::EAGAIN);
        }
    }
    // Only the kernel knows how many tasks the user has, and it tells by refusing a fork. It never
    // refuses root, whose tasks do not count against the user that `sudo` leaves the command to.
    let (soft, hard) = getrlimit(Resource::RLIMIT_NPROC)?;
    if soft != RLIM_INFINITY {
        setrlimit(Resource::RLIMIT_NPROC, soft.saturating_sub(needed), hard)?;
    }
    Ok(())
}

/// Undoes the lowering of `RLIMIT_NPROC`, in the daemon.
pub(super) fn raise_nproc_limit() {
    let _ = getrlimit(Resource::RLIMIT_NPROC)
        .and_then(|(_, hard)| setrlimit(Resource::RLIMIT_NPROC, hard, hard));
}

/// The folders of our cgroup and its ancestors, innermost first, in the hierarchy that has the
/// pids controller.
fn pids_cgroups() -> Option<Vec<PathBuf>> {
    let us = Process::myself().ok()?;
    let cgroups = us.cgroups().ok()?.0;
    let v1 = cgroups.iter().find(|cgroup| cgroup.controllers.iter().any(|name| name == "pids"));
    let cgroup = v1.or_else(|| cgroups.iter().find(|cgroup| cgroup.hierarchy == 0))?;
    us.mountinfo().ok()?.into_iter().find_map(|mount| {
        let has_pids = match v1 {
            Some(_) => mount.fs_type == "cgroup" && mount.super_options.contains_key("pids"),
            None => mount.fs_type == "cgroup2",
        };
        let below = Path::new(&cgroup.pathname).strip_prefix(&mount.root).ok()?;
        has_pids.then(|| below.ancestors().map(|path| mount.mount_point.join(path)).collect())
    })
}

/// How many more tasks the cgroup's own limit allows.
fn free_pids(cgroup: &Path) -> u64 {
    let number = |file| fs::read_to_string(cgroup.join(file)).ok()?.trim().parse::<u64>().ok();
    match (number("pids.max"), number("pids.current")) {
        (Some(max), Some(current)) => max.saturating_sub(current),
        _ => u64::MAX,
    }
}

fn enter(cgroup: &Path) -> std::io::Result<()> {
    File::options().write(true).open(cgroup.join("cgroup.procs"))?.write_all(b"0")
}
