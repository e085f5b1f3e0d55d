//! The census and migration of page tables.

use hugepaged_types::{TableCensus, TableCursor, TableMove, TablesMoved};

use crate::backend::needs_shim;
use crate::{Backend, Result, Target};

pub(crate) trait Tables: Send + Sync {
    /// The host's nodes are all below `node_limit`.
    fn census(&self, target: &Target, from: TableCursor, node_limit: u16) -> Result<TableCensus>;

    fn migrate(&self, target: &Target, moves: &[TableMove], to_pool: bool) -> Result<TablesMoved>;
}

impl Backend {
    pub fn can_migrate_tables(&self) -> bool {
        self.tables.is_some()
    }

    pub fn has_several_nodes(&self) -> bool {
        self.topology.has_several_nodes()
    }

    pub(crate) fn count_tables(&self, target: &Target, from: TableCursor) -> Result<TableCensus> {
        self.tables.as_ref().ok_or_else(needs_shim)?.census(
            target,
            from,
            self.topology.node_limit(),
        )
    }

    pub(crate) fn migrate_tables(
        &self,
        target: &Target,
        moves: &[TableMove],
        to_pool: bool,
    ) -> Result<TablesMoved> {
        target.ensure_alive()?;
        self.tables.as_ref().ok_or_else(needs_shim)?.migrate(target, moves, to_pool)
    }
}
