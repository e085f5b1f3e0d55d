//! Which of the known processes descend from which.

use std::collections::HashMap;
use std::iter;

use hugepaged_types::ProcessId;

use super::table::Entry;

pub struct Lineage<'a>(HashMap<i32, &'a Entry>);

impl<'a> Lineage<'a> {
    pub fn of(processes: impl Iterator<Item = (ProcessId, &'a Entry)>) -> Self {
        Self(processes.map(|(id, entry)| (id.pid, entry)).collect())
    }

    /// The process, then its ancestors up to the first that is not known.
    fn ancestry(&self, pid: i32) -> impl Iterator<Item = (i32, &'a Entry)> {
        let known = |pid| Some((pid, *self.0.get(&pid)?));
        // Parents are read at different times, so a reused PID could close a circle.
        iter::successors(known(pid), move |(_, it)| known(it.description.parent)).take(self.0.len())
    }

    pub fn descends_from(&self, pid: i32, ancestor: i32) -> bool {
        self.ancestry(pid).any(|(pid, _)| pid == ancestor)
    }

    /// The topmost of an unbroken line of ancestors that run the same program.
    pub fn root_of(&self, pid: i32) -> i32 {
        let exe = self.0.get(&pid).map(|entry| &entry.info().exe);
        let alike = self.ancestry(pid).take_while(|(_, entry)| Some(&entry.info().exe) == exe);
        alike.last().map_or(pid, |(root, _)| root)
    }
}
