//! How full the host and its cgroups are.

use crate::{Bytes, Share};

/// Something that can run out of memory: the host, or one cgroup.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct DomainId(pub u64);

impl DomainId {
    pub const HOST: Self = Self(0);
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Usage {
    /// `used` leaves out the caches that the kernel can reclaim.
    Limited {
        used: Bytes,
        limit: Bytes,
    },
    Unlimited,
    Unreadable,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct MemoryReading {
    pub domain: DomainId,
    pub usage: Usage,
    /// The share of the last ten seconds in which some task waited for memory. `None` without PSI.
    pub stalled: Option<Share>,
    /// For a cgroup, whether its limit sends pages to swap. For the host, whether the host or any
    /// cgroup is swapping.
    pub is_swapping: bool,
    /// Whether the domain has had to reclaim lately, be it only page cache.
    pub is_reclaiming: bool,
}
