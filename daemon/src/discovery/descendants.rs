//! Follows forks, so that a descendant is found although its parent has exited before any scan.

use std::collections::BTreeSet;

use hugepaged_kernel::forks::{Fork, Forks};

#[derive(Default)]
pub struct Descendants {
    /// `None` where the kernel does not report forks.
    forks: Option<Forks>,
    /// The PIDs whose children belong to the run. A PID stays until all its forks have been read.
    pids: BTreeSet<i32>,
}

impl Descendants {
    pub fn follow() -> Self {
        let forks = Forks::subscribe().inspect_err(|error| {
            tracing::debug!("{error}; a child whose parent exits at once may be missed")
        });
        Self { forks: forks.ok(), pids: BTreeSet::new() }
    }

    pub fn pids(&self) -> &BTreeSet<i32> {
        &self.pids
    }

    pub fn add(&mut self, pid: i32) {
        self.pids.insert(pid);
    }

    /// Takes in the forks since the last call, then drops `exited`, which had exited before this call.
    pub fn update(&mut self, exited: &BTreeSet<i32>) {
        match self.forks.as_ref().map_or(Some(Vec::new()), Forks::take) {
            Some(forks) => self.apply(&forks, exited.clone()),
            // A lost fork may have given one of the PIDs to an unrelated process.
            None => self.pids.clear(),
        }
    }

    fn apply(&mut self, forks: &[Fork], mut exited: BTreeSet<i32>) {
        for &Fork { parent, child } in forks {
            exited.remove(&child);
            if self.pids.contains(&parent) {
                self.pids.insert(child);
            } else {
                self.pids.remove(&child);
            }
        }
        self.pids.retain(|pid| !exited.contains(pid));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_double_fork_is_followed_and_a_reused_pid_is_not() {
        let mut descendants = Descendants::default();
        descendants.add(10);
        let forks = [(10, 11), (11, 12), (1, 11), (11, 13), (1, 14)];
        let forks = forks.map(|(parent, child)| Fork { parent, child });
        descendants.apply(&forks, BTreeSet::from([10]));
        assert_eq!(*descendants.pids(), BTreeSet::from([12]));
    }
}
