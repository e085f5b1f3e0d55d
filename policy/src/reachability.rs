//! The one definition of a process that is out of the daemon's reach.

use hugepaged_types::ProcessId;

use crate::Engine;

impl Engine {
    /// Whether the last request for the process's pages failed as a whole.
    pub fn is_unreachable(&self, id: ProcessId) -> bool {
        self.processes.get(&id).is_some_and(|process| process.unreachable)
    }
}
