//! Objects: shared memory and mapped files. Their pages belong to an inode, not to an address space.
//!
//! The engine treats each object as one more process, whose regions are numbered by file offset.

use crate::ProcessId;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ObjectKind {
    /// Shared anonymous memory, a memfd, a SysV segment, or a file on tmpfs.
    SharedMemory,
    File,
}

impl ProcessId {
    /// The ID of an object that this process was the first to map. `serial` must be positive.
    pub const fn object(self, serial: i32) -> Self {
        Self { pid: -serial, ..self }
    }

    pub const fn is_object(self) -> bool {
        self.pid < 0
    }
}
