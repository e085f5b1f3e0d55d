//! The processes of a scoped run: the given ones and their descendants. No other process is read.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::os::fd::OwnedFd;
use std::path::Path;

use anyhow::{Context, bail, ensure};
use hugepaged_config::Scope;
use hugepaged_kernel::claims::Claims;
use hugepaged_kernel::{Identity, exit};
use procfs::process::{Stat, StatFlags};

use super::descendants::Descendants;
use super::description::Description;
use super::listing;
use crate::launch::stderr;

/// A PID and its start time, which together name one process for good.
type ProcessKey = (i32, u64);

#[derive(Default)]
pub struct ProcessTree {
    roots: BTreeSet<ProcessKey>,
    /// Kept between scans, so that a process stays in when its parent exits.
    members: BTreeMap<i32, u64>,
    /// The programs that the roots run. A server that forks into the background is still named.
    programs: BTreeSet<String>,
    descendants: Descendants,
    /// The member whose exit the loop waits for.
    watched: Option<ProcessKey>,
    /// The command, for as long as the daemon keeps its caller's stderr.
    command: Option<ProcessKey>,
}

pub(super) fn children_of(pid: i32) -> Vec<i32> {
    let threads = fs::read_dir(format!("/proc/{pid}/task")).into_iter().flatten().flatten();
    let lists: Vec<String> = threads
        .filter_map(|thread| fs::read_to_string(thread.path().join("children")).ok())
        .collect();
    lists
        .iter()
        .flat_map(|list| list.split_whitespace())
        .filter_map(|pid| pid.parse().ok())
        .collect()
}

fn has_exited(stat: &Stat) -> bool {
    matches!(stat.state, 'Z' | 'X') && stat.num_threads <= 1
}

fn is_us(stat: &Stat) -> bool {
    stat.pid.cast_unsigned() == std::process::id()
}

impl ProcessTree {
    pub fn follow() -> Self {
        Self { descendants: Descendants::follow(), ..Self::default() }
    }

    pub fn add_running(&mut self, pid: i32, claims: Option<&Claims>) -> anyhow::Result<()> {
        let stat = Identity::read_stat(pid).ok().filter(|stat| !has_exited(stat));
        let stat = stat.with_context(|| format!("there is no process {pid}"))?;
        ensure!(stat.flags & StatFlags::PF_KTHREAD.bits() == 0, "{pid} is a kernel thread");
        if stat.exit_signal == Some(-1) {
            bail!("{pid} is a thread; give the PID of its process");
        }
        ensure!(
            claims.is_none_or(|claims| claims.claim(pid)),
            "another hugepaged already manages process {pid}"
        );
        self.add_root(&stat, fs::read_link(format!("/proc/{pid}/exe")).ok().as_deref());
        Ok(())
    }

    /// Adds the launcher, which is about to exec `program`.
    pub fn add_command(
        &mut self,
        pid: i32,
        program: Option<&Path>,
        claims: Option<&Claims>,
    ) -> anyhow::Result<()> {
        let stat = Identity::read_stat(pid)?;
        if let Some(claims) = claims {
            // A command that another scoped run has claimed stays that run's.
            claims.claim(pid);
        }
        self.add_root(&stat, program);
        self.command = Some((pid, stat.starttime));
        Ok(())
    }

    fn add_root(&mut self, stat: &Stat, program: Option<&Path>) {
        self.roots.insert((stat.pid, stat.starttime));
        self.members.insert(stat.pid, stat.starttime);
        self.descendants.add(stat.pid);
        self.programs.extend(program.map(|path| path.to_string_lossy().into_owned()));
    }

    pub(super) fn has_ended(&self) -> bool {
        self.members.is_empty()
    }

    /// A pidfd of the oldest member, once for each such member. The run cannot end before it exits.
    pub(super) fn watch_oldest(&mut self) -> Option<OwnedFd> {
        if self.watched.is_some_and(|member| self.has(member)) {
            return None;
        }
        let (&pid, &start_time) = self.members.iter().min_by_key(|&(_, start_time)| start_time)?;
        let pidfd = exit::pidfd(pid).ok()?;
        self.watched = Some((pid, start_time));
        Some(pidfd)
    }

    /// True once: when the command has ended, and the descendants that live on have closed the pipe
    /// that is its stderr. A caller that reads to the end of it must not wait for the daemon.
    pub(super) fn has_left_stderr(&mut self) -> bool {
        let has_left = self.command.is_some_and(|command| !self.has(command))
            && !self.has_ended()
            && stderr::is_held_only_by_us(self.members.keys().copied());
        if has_left {
            self.command = None;
        }
        has_left
    }

    fn has(&self, (pid, start_time): ProcessKey) -> bool {
        self.members.get(&pid) == Some(&start_time)
    }

    pub(super) fn is_root(&self, stat: &Stat) -> bool {
        self.roots.contains(&(stat.pid, stat.starttime))
    }

    pub(super) fn scope_of(&mut self, stat: &Stat, description: &Description) -> Scope {
        if self.is_root(stat) {
            self.programs.insert(description.info.exe.clone());
        }
        if self.programs.contains(&description.info.exe) { Scope::Named } else { Scope::Descendant }
    }

    pub(super) fn pids(&self) -> impl Iterator<Item = i32> {
        self.members.keys().copied()
    }

    /// Brings the members up to date, and claims them. Returns those that it has read, which are
    /// all but the `unchanged`. Those that cannot be read now join the `unchanged`.
    pub(super) fn update(
        &mut self,
        unchanged: &mut BTreeSet<i32>,
        claims: Option<&Claims>,
    ) -> Vec<Stat> {
        let mut living = self.visit(unchanged);
        // A process that exits during a visit may leave children that the visit has missed.
        while living.is_empty() && !self.descendants.pids().is_subset(unchanged) {
            living = self.visit(unchanged);
        }
        if let Some(claims) = claims {
            let has_gone = |pid: &i32| !(living.contains_key(pid) || unchanged.contains(pid));
            self.pids().filter(has_gone).for_each(|pid| claims.release(pid));
            // A process that another scoped run has claimed stays that run's.
            for &pid in living.keys() {
                claims.claim(pid);
            }
        }
        self.members.retain(|pid, _| unchanged.contains(pid));
        self.members.extend(living.iter().map(|(&pid, stat)| (pid, stat.starttime)));
        living.into_values().collect()
    }

    /// The members that still live, and the descendants that forks and lists of children name.
    fn visit(&mut self, unchanged: &mut BTreeSet<i32>) -> BTreeMap<i32, Stat> {
        self.descendants.update(&BTreeSet::new());
        let due: Vec<_> = self.pids().filter(|pid| !unchanged.contains(pid)).collect();
        let mut alive =
            |pid| listing::read_stat(pid, unchanged).filter(|it| !is_us(it) && !has_exited(it));
        let members = due.into_iter().filter_map(&mut alive);
        let mut unvisited: Vec<_> = members.filter(|it| self.has((it.pid, it.starttime))).collect();
        let others = self.descendants.pids().iter().filter(|pid| !self.members.contains_key(pid));
        let forked: Vec<_> = others.filter_map(|&pid| alive(pid)).collect();
        let mut exited = self.descendants.pids() - unchanged;
        for stat in unvisited.iter().chain(&forked) {
            exited.remove(&stat.pid);
        }
        // This also drops a PID that went to an unrelated process before it was read.
        self.descendants.update(&exited);
        unvisited.extend(forked.into_iter().filter(|it| self.descendants.pids().contains(&it.pid)));

        let mut living = BTreeMap::new();
        while let Some(stat) = unvisited.pop() {
            if !is_us(&stat) && !has_exited(&stat) && !living.contains_key(&stat.pid) {
                let unknown =
                    children_of(stat.pid).into_iter().filter(|it| !self.members.contains_key(it));
                // A listed child may have exited and its PID been reused, so ask each for its parent.
                let children = unknown.filter_map(|child| Identity::read_stat(child).ok());
                unvisited.extend(children.filter(|child| child.ppid == stat.pid));
                self.descendants.add(stat.pid);
                living.insert(stat.pid, stat);
            }
        }
        living
    }
}

#[cfg(test)]
mod tests {
    use std::process::{Command, Stdio};

    use super::*;

    #[test]
    fn an_unchanged_member_stays_in_until_it_is_read() {
        let start = || Command::new("cat").stdin(Stdio::piped()).spawn().unwrap();
        let (children, mut tree) = ([start(), start()], ProcessTree::follow());
        let pids = children.each_ref().map(|child| child.id().cast_signed());
        pids.iter().for_each(|&pid| tree.add_running(pid, None).unwrap());
        let mut unchanged = BTreeSet::from([pids[0]]);
        let read = tree.update(&mut unchanged, None);
        assert_eq!(Vec::from_iter(read.iter().map(|stat| stat.pid)), [pids[1]]);

        children.into_iter().for_each(|mut child| _ = child.wait().unwrap());
        assert!(tree.update(&mut unchanged, None).is_empty());
        assert_eq!(Vec::from_iter(tree.pids()), [pids[0]]);
        tree.update(&mut BTreeSet::new(), None);
        assert!(tree.has_ended());
    }
}
