//! The calls for a host of virtual machines, and for a guest.

use hugepaged_types::{Block, FreePagesZeroed, GuestCensus, GuestRequest, Node, PooledBlock};

use crate::backend::needs_shim;
use crate::{Backend, Result, Target};

pub(crate) trait Guests: Send + Sync {
    /// `None` if the process has no virtual machine.
    fn visit(&self, target: &Target, order: GuestRequest) -> Result<Option<GuestCensus>>;
}

pub(crate) trait TablePool: Send + Sync {
    /// One call may not get all the way.
    fn resize(&self, node: Node, blocks: u32) -> Result<()>;

    fn blocks(&self) -> Result<Vec<PooledBlock>>;
}

pub(crate) trait Scrubbing: Send + Sync {
    fn scrub(&self, from: Block, blocks: u16) -> Result<FreePagesZeroed>;
}

impl Backend {
    /// Whether second-level tables can be placed, and blocks traded.
    pub fn has_guest_calls(&self) -> bool {
        self.guests.is_some()
    }

    pub fn can_pool_tables(&self) -> bool {
        self.table_pool.is_some()
    }

    pub fn can_zero_free_pages(&self) -> bool {
        self.scrubbing.is_some()
    }

    pub(crate) fn visit_guest(
        &self,
        target: &Target,
        order: GuestRequest,
    ) -> Result<Option<GuestCensus>> {
        target.ensure_alive()?;
        self.guests.as_ref().ok_or_else(needs_shim)?.visit(target, order)
    }

    pub(crate) fn pool_tables(&self, size: Option<(Node, u32)>) -> Result<Vec<PooledBlock>> {
        let pool = self.table_pool.as_ref().ok_or_else(needs_shim)?;
        size.map_or(Ok(()), |(node, blocks)| pool.resize(node, blocks))?;
        pool.blocks()
    }

    pub(crate) fn scrub(&self, from: Block, blocks: u16) -> Result<FreePagesZeroed> {
        self.scrubbing.as_ref().ok_or_else(needs_shim)?.scrub(from, blocks)
    }
}
