//! What the kernel can do.

/// What the kernel allows at the moment.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Host {
    pub can_promote: bool,
    /// Whether splitting a huge page frees its zero-filled base pages.
    pub splitting_frees: bool,
    /// Whether [`crate::Request::OverrideThp`] works.
    pub can_override_thp: bool,
    /// Whether [`crate::FrameRequest::ReserveBlocks`] works.
    pub can_reserve: bool,
    /// Whether [`crate::Request::Move`] and [`crate::FrameRequest::Anchor`] work.
    pub can_move: bool,
    /// Whether page tables can migrate, and there is another node to migrate to.
    pub can_migrate_tables: bool,
    pub has_gigantic_pages: bool,
    pub thp_never: bool,
    /// The host is swapping, and clearing accessed bits would make hot pages candidates for that.
    pub clearing_is_harmful: bool,
    /// Whether [`crate::Request::Guest`] and [`crate::Request::Trade`] work.
    pub has_guest_calls: bool,
    pub can_pool_tables: bool,
    pub can_zero_free_pages: bool,
    pub can_replicate: bool,
    /// Clearing accessed bits makes pages look unused to reclaim. With the shim, only an object's.
    pub clearing_deactivates: bool,
    /// Whether [`crate::Request::Prefault`] and [`crate::Request::WatchGrowth`] work.
    pub can_prefault: bool,
}

impl Host {
    /// Whether the shim samples private memory. Its core does, and also overrides THP modes.
    pub fn has_shim(&self) -> bool {
        self.can_override_thp
    }
}
